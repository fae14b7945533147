"""The KV cache: checking a call against it, appending to it, and following beams through it."""

from shapewise.dialects.attention import CachedAttentionOp
from shapewise.dialects.elements import F32, I64
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.staging import vectors
from shapewise.lowering.loops.views import View

_WORK_PER_ELEMENT = 8


def guard_cache(values: Values, op: CachedAttentionOp) -> None:
    b, offset = values.b, values[op.offset].with_unit_axis(0).load_index(0)
    (positions, slots, *_), queries = values.shapes[op.keys], values.shapes[op.q][2]
    b.check(offset >= 0, f"{op.name}: offset is {{}}, which is negative", offset)
    message = f"{op.name}: the cache is full: offset {{}} and {{}} new keys exceed its {{}} positions"
    b.check(offset <= positions - queries, message, offset, queries, positions)
    if op.mask and (mask := values.shapes[op.mask]):
        fits = b.equal(mask[-1], 1) | b.equal(mask[-1], offset + queries)
        b.check(
            fits, f"{op.name}: mask covers {{}} keys, but offset + Lq is {{}}", mask[-1], offset + queries
        )
    if op.beams:
        with b.loop(0, offset) as position, b.loop(0, slots) as row:
            slot = values[op.beams][position].load_index(row)
            message = f"{op.name}: beams[{{}}, {{}}] is {{}}, outside 0..{{}}"
            b.check((slot >= 0) & (slot < slots), message, position, row, slot, slots - 1)


def append(b: Builder, offset: Size, threads: int, *pairs: tuple[View, View]) -> None:
    """Write each array of new keys or values to its cache; both are [B, Hkv, L, D]."""
    batch, heads, count, _ = pairs[0][0].shape
    work = heads * sum(new.shape[3] for new, _ in pairs) * _WORK_PER_ELEMENT
    with b.parallel("append", (count, batch), threads, work) as (i, row), b.loop(0, heads) as head:
        for new, cache in pairs:
            for at, lanes in vectors(b, new.shape[3]):
                raw = new[row, head, i].raw(at, lanes)
                cache[row, head, offset + i].store(
                    at, raw if new.element is cache.element else raw.to(F32), lanes
                )


def trace_beams(b: Builder, beams: View, offset: Size, length: Size) -> View:
    """For each batch row and position, the slot that holds its key."""
    positions, batch = beams.shape
    slots = temporary(b, (batch, positions + 1), I64)
    with b.parallel("trace beams", (batch,), 1, 1) as (row,):
        with b.loop(offset, length + 1) as position:
            slots[row].store_index(position, row)
        with b.loop(0, offset) as back:
            position = offset - 1 - back
            slots[row].store_index(position, beams[position].load_index(slots[row].load_index(position + 1)))
    return slots
