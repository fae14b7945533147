"""Checks on the values of index operands. All run before the first kernel, so an error writes nothing."""

from shapewise.dialects.attention import AttentionOp, CachedAttentionOp, HeadMatmulOp, MaskedSoftmaxOp
from shapewise.dialects.base import SwOp
from shapewise.dialects.products import GroupedMatmulOp
from shapewise.lowering.indices import Size
from shapewise.lowering.values import Values


def guard(values: Values, op: SwOp) -> None:
    shapes = values.shapes
    match op:
        case AttentionOp():
            _each_within(values, op, "kv_lengths", 0, shapes[op.k][2])
        case HeadMatmulOp():
            _each_within(values, op, "kv_lengths", 0, shapes[op.b][2])
        case MaskedSoftmaxOp():
            _each_within(values, op, "kv_lengths", 0, shapes[op.scores][3])
        case GroupedMatmulOp():
            _each_within(values, op, "group_ids", -1, shapes[op.w][0] - 1)
            _each_within(values, op, "row_counts", 0, shapes[op.x][1])
        case CachedAttentionOp():
            _guard_cache(values, op)


def _each_within(values: Values, op: SwOp, name: str, low: int, high: Size) -> None:
    if (operand := op.named_operands.get(name)) is None:
        return
    b, view = values.b, values[operand]
    with b.loop(0, view.shape[0]) as i:
        entry = view.load_index(i)
        b.check(
            (entry >= low) & (entry <= high),
            f"{op.name}: {name}[{{}}] is {{}}, outside {low}..{{}}",
            i,
            entry,
            high,
        )


def _guard_cache(values: Values, op: CachedAttentionOp) -> None:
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
