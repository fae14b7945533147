"""A sort and then a slice at one end of each row is a top-k, which need not sort the rest."""

from xdsl.ir import SSAValue

from shapewise.dialects.glue import GatherOp, ReshapeOp, SliceOp, TransposeOp
from shapewise.dialects.pointwise import ArgsortOp, ElementwiseOp
from shapewise.dialects.rewriting import Rewrite, operands_of, producer
from shapewise.dialects.sizes import UNKNOWN, is_one, shape_of
from shapewise.passes.raising.matching import KnownShapes


def raise_top_k(cut: SliceOp, shapes: KnownShapes) -> None:
    """A sort along another axis than the last ends in a transpose, which the slice is moved before."""
    view = producer(cut.source, TransposeOp) if cut.source.has_one_use() else None
    source, order = (view.source, view.permutation) if view else (cut.source, range(len(cut.corner)))
    if not order or cut.sizes:
        return
    (*kept, count), (*corner, start), (*steps, step) = (
        [given[order.index(axis)] for axis in sorted(order)]
        for given in (shape_of(cut.result.type), cut.corner, cut.spacing)
    )
    *rows, length = shape_of(source.type)
    if UNKNOWN in (length, count) or count >= length or not count or rows != kept:
        return
    start += length if start < 0 else 0
    places = range(start, start + count * step, step)
    if any(corner) or set(steps) - {1} or abs(step) != 1 or (min(places) != 0 and max(places) != length - 1):
        return
    rewrite, is_from_end = Rewrite(cut), min(places) != 0
    if not (top := _first(source, count, is_from_end, rewrite)):
        return rewrite.discard_unused()
    if (step > 0) == is_from_end:
        top = rewrite.add(
            SliceOp, top, shape=(*rows, count), offsets=(*corner, count - 1), steps=(*steps, -1)
        )
    shapes.replace(rewrite, rewrite.transposed(top, order))


def _first(value: SSAValue, count: int, is_from_end: bool, rewrite: Rewrite) -> SSAValue | None:
    """The first few of each row of a sorted value, or the last few, backwards."""
    if not all(isinstance(use.operation, SliceOp) for use in value.uses) and not value.has_one_use():
        return None
    if sort := producer(value, ArgsortOp):
        # The earlier of equal values comes first in either direction, so the last positions would differ.
        return (
            None
            if is_from_end
            else rewrite.copy(sort, first=count, shape=(*shape_of(value.type)[:-1], count))
        )
    if (op := producer(value, ElementwiseOp)) and len(op.inputs) == 1:
        inner = _first(op.a, count, is_from_end, rewrite)
        return inner and rewrite.copy(op, a=inner, shape=shape_of(inner.type))
    if not (gather := producer(value, GatherOp)) or len(shape_of(gather.table.type)) != 1:
        return None
    starts, positions = operands_of(gather.ids, "add") or (None, gather.ids)
    sort, flat = producer(positions, ArgsortOp), producer(gather.table, ReshapeOp)
    is_own = sort and sort.source is (flat.source if flat else gather.table) and not sort.first
    if not sort or not is_own or (starts and not all(map(is_one, shape_of(starts.type)[-1:]))):
        return None
    shape = (*shape_of(positions.type)[:-1], count)
    ids = rewrite.copy(sort, first=count, descending=sort.descending != is_from_end, shape=shape)
    return rewrite.add(GatherOp, gather.table, rewrite.elementwise("add", starts, ids) if starts else ids)
