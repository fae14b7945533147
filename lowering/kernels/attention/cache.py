"""The KV cache: checking a call against it, appending to it, and following beams through it."""

from shapewise.dialects.attention import CachedAttentionOp
from shapewise.dialects.elements import I64
from shapewise.dialects.tile.formulas import clamp
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.kernels import Kernels, formula, formulas

_WORK_PER_ELEMENT = 8


def offsets_of(values: Values, op: CachedAttentionOp) -> View:
    """One for each batch row, whether or not they share it."""
    return values[op.offset].broadcast(values.shapes[op.q][:1])


def guard_cache(values: Values, op: CachedAttentionOp) -> None:
    b, given, offsets = values.b, values[op.offset], offsets_of(values, op)
    positions, slots = values.shapes[op.keys][:2]
    queries, mask = values.shapes[op.q][2], values.shapes[op.mask] if op.mask else ()
    with b.loop(0, slots if given.shape else 1) as row:
        offset = offsets.load_index(row)
        b.check(offset >= 0, f"{op.name}: offset is {{}}, which is negative", offset)
        message = f"{op.name}: the cache is full: offset {{}} and {{}} new keys exceed its {{}} positions"
        b.check(offset <= positions - queries, message, offset, queries, positions)
        if mask:
            length = offset + queries
            covers = mask[-1] >= length if given.shape else b.equal(mask[-1], length)
            message = f"{op.name}: mask covers {{}} keys, but offset + Lq is {{}}"
            b.check(b.equal(mask[-1], 1) | covers, message, mask[-1], length)
    if op.beams:
        with b.loop(0, slots) as row, b.loop(0, offsets.load_index(row)) as position:
            slot = values[op.beams][position].load_index(row)
            message = f"{op.name}: beams[{{}}, {{}}] is {{}}, outside 0..{{}}"
            b.check((slot >= 0) & (slot < slots), message, position, row, slot, slots - 1)


def lengths_after(b: Builder, offset: View, queries: Size, positions: Size) -> tuple[Size, View | None]:
    """How many keys the fullest batch row will have; and how many each will, if they may differ."""
    if not offset.shape:
        return b.clamp(offset.with_unit_axis(0).load_index(0), 0, positions) + queries, None
    (batch,) = offset.shape
    lengths, longest = temporary(b, (batch,), I64), temporary(b, (1,), I64)
    longest.store_index(0, 0)
    with b.loop(0, batch) as row:
        lengths.store_index(row, length := offset.load_index(row) + queries)
        longest.store_index(0, b.max(longest.load_index(0), length))
    return b.clamp(longest.load_index(0), 0, positions), lengths


def append(t: Kernels, offsets: View, threads: int, *pairs: tuple[View, View]) -> None:
    """Write each array of new keys or values to its cache; both are [B, Hkv, L, D]."""
    batch, heads, count, _ = formulas(pairs[0][0].shape)
    work = heads * sum(formula(new.shape[3]) for new, _ in pairs) * _WORK_PER_ELEMENT
    with t.grid("append", {"i": count, "b": batch}, threads, work) as (i, row):
        position = clamp(t.memory(offsets)[row], 0, formula(pairs[0][1].shape[2]) - count) + i
        head, position = t.range("h", 0, heads), t.index("position", position)
        for new, cache in pairs:
            d = t.range("d", 0, formula(new.shape[3]))
            t.store(t.load(t.memory(new)[row, head, i, d]), t.memory(cache)[row, head, position, d])


def trace_beams(b: Builder, beams: View, offsets: View, length: Size) -> View:
    """For each batch row and position, the slot that holds its key."""
    positions, batch = beams.shape
    slots = temporary(b, (batch, positions + 1), I64)
    with b.parallel("trace beams", (batch,), 1, 1) as (row,):
        offset = b.clamp(offsets.load_index(row), 0, positions)
        with b.loop(offset, length + 1) as position:
            slots[row].store_index(position, row)
        with b.loop(0, offset) as back:
            position = offset - 1 - back
            slot = slots[row].load_index(position + 1)
            is_written = position < offsets.load_index(slot)
            slots[row].store_index(position, b.select(is_written, beams[position].load_index(slot), slot))
    return slots
