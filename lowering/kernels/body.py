"""A pointwise body: ops that are computed on demand, a vector at a time, and never stored.

Asking for a value at some lanes asks for its operands at the lanes that those come from, down to
what is in memory. Chains, epilogues, prologues and attention's modifiers are all such bodies.
"""

from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import element_of
from shapewise.dialects.glue import BroadcastOp, ConcatOp, GatherOp, IotaOp, ReshapeOp, SliceOp, TransposeOp
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.sizes import is_one
from shapewise.lowering.kernels.ports import line_through
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.indices import Size, identical, static
from shapewise.lowering.loops.pointwise import compute, in_registers, literal, widen
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View, row_major


@dataclass(frozen=True)
class Lanes:
    """`count` elements from `point` on, `step` apart along `axis`. With no axis, all lanes are that point."""

    point: tuple[Size, ...]
    axis: int | None
    count: Size
    step: Size = 1

    @property
    def key(self) -> Hashable:
        return self.axis, *map(size_key, (self.step, *self.point))


def size_key(size: Size) -> Hashable:
    return size if isinstance(size, int) else (size.constant, frozenset(size.terms.items()))


Known = dict[tuple[SSAValue, Hashable], Vec]


class Body:
    def __init__(self, values: Values, ops: Iterable[SwOp]) -> None:
        self.b, self.values, self.shapes = values.b, values, ChainMap({}, values.shapes)
        self.ops: dict[SSAValue, SwOp] = {op.output: op for op in ops}
        self.views: dict[SSAValue, View] = {}
        """Inputs that are to be read otherwise than `values` has them."""
        self.known: Known = {}
        """What was computed outside the loops that are being built."""

    def at(
        self,
        value: SSAValue,
        point: Sequence[Size],
        axis: int,
        count: Size,
        given: Mapping[SSAValue, Vec] | None = None,
    ) -> Vec:
        """`given` has values of the same shape, at the same lanes."""
        lanes = Lanes(tuple(point), axis % len(point) if point else None, count)
        return self.get(value, lanes, self.knowing(given or {}, lanes))

    def knowing(self, given: Mapping[SSAValue, Vec], lanes: Lanes) -> Known:
        return self.known | {(value, self.simplest(value, lanes).key): vec for value, vec in given.items()}

    def simplest(self, value: SSAValue, lanes: Lanes) -> Lanes:
        if lanes.axis is not None and not is_one(self.shapes[value][lanes.axis]):
            return lanes
        point = (0 if is_one(size) else at for size, at in zip(self.shapes[value], lanes.point))
        return Lanes(tuple(point), None, lanes.count, 0)

    def get(self, value: SSAValue, lanes: Lanes, known: Known) -> Vec:
        lanes = self.simplest(value, lanes)
        if (key := (value, lanes.key)) not in known:
            op = self.ops.get(value)
            known[key] = self.evaluate(op, lanes, known) if op else self._load(value, lanes)
        return known[key]

    def evaluate(self, op: SwOp, lanes: Lanes, known: Known) -> Vec:
        operands = [self.get(value, at, known) for value, at in self.sources(op, lanes)]
        match op:
            case ElementwiseOp():
                return compute(op.kind, operands, op.element, element_of(op.result))
            case IotaOp():
                first, element = (
                    op.first([self.shapes[v] for v in op.operands]),
                    in_registers(element_of(op.result)),
                )
                start = self.b.splat(first + lanes.point[0], element)
                return start if lanes.axis is None else self.b.lane_numbers(element) * lanes.step + start
            case GatherOp():
                return self._gather(op, lanes)
        return operands[0]

    def sources(self, op: SwOp, lanes: Lanes) -> list[tuple[SSAValue, Lanes]]:
        """The operands that these lanes of an op are computed from, each with its own lanes."""
        point, axis = lanes.point, lanes.axis
        match op:
            case ElementwiseOp():
                return [(value, self._before_broadcast(op, value, lanes)) for value in op.operands]
            case BroadcastOp():
                return [(op.source, self._before_broadcast(op, op.source, lanes))]
            case TransposeOp():
                moved = tuple(at for _, at in sorted(zip(op.permutation, point), key=lambda pair: pair[0]))
                return [
                    (
                        op.source,
                        replace(lanes, point=moved, axis=None if axis is None else op.permutation[axis]),
                    )
                ]
            case SliceOp():
                starts = op.start(self.shapes[op.source])
                moved = tuple(start + at * step for start, at, step in zip(starts, point, op.spacing))
                return [(op.source, replace(lanes, point=moved, step=lanes.step * op.spacing[axis or 0]))]
            case ReshapeOp():
                return [(op.source, self._before_reshape(op, lanes))]
            case ConcatOp():
                return [self._part(op, lanes)]
        return []

    def _before_broadcast(self, op: SwOp, value: SSAValue, lanes: Lanes) -> Lanes:
        b, shape, full = self.b, self.shapes[value], self.shapes[op.output]
        added = len(full) - len(shape)
        # A dynamic size may turn out to be 1.
        moves = [
            1 if identical(size, whole) else b.select(b.equal(size, 1), 0, 1)
            for size, whole in zip(shape, full[added:])
        ]
        point = tuple(at * move for at, move in zip(lanes.point[added:], moves))
        if lanes.axis is None or lanes.axis < added:
            return Lanes(point, None, lanes.count, 0)
        return Lanes(point, lanes.axis - added, lanes.count, lanes.step * moves[lanes.axis - added])

    def _before_reshape(self, op: ReshapeOp, lanes: Lanes) -> Lanes:
        """Lanes that differ run along the last axis that is not 1, which the reshape leaves whole."""
        source, result = self.shapes[op.source], self.shapes[op.result]
        rest: tuple[Size, ...]
        if lanes.axis is None:
            outer, axis, rest = len(result), len(source), ()
        else:
            outer, axis = lanes.axis, max((i for i, size in enumerate(source) if not is_one(size)), default=0)
            rest = (lanes.point[outer], *[0] * (len(source) - axis - 1))
        moving = [(at, size) for at, size in zip(lanes.point[:outer], result) if not is_one(size)]
        wide = [size for size in source[:axis] if not is_one(size)]
        if len(wide) == len(moving) and all(identical(size, own) for (_, size), own in zip(moving, wide)):
            leading = [0 if is_one(size) else moving.pop(0)[0] for size in source[:axis]]
        else:
            flat = sum(at * stride for at, stride in zip(lanes.point, row_major(result[:outer])))
            leading = self.b.unravel(flat, source[:axis])
        return replace(lanes, point=(*leading, *rest), axis=axis if rest and source else None)

    def _part(self, op: ConcatOp, lanes: Lanes) -> tuple[SSAValue, Lanes]:
        """Loops are cut where the parts meet, so the range of the first lane tells its part."""
        *leading, column = lanes.point
        for part in op.parts[:-1]:
            if self.b.range(column).low < (size := static(self.shapes[part][-1])):
                return part, replace(lanes, point=(*leading, column))
            column -= size
        return op.parts[-1], replace(lanes, point=(*leading, column))

    def _load(self, value: SSAValue, lanes: Lanes) -> Vec:
        if (array := constant_array(value)) is not None and array.size == 1:
            return literal(self.b, array.item(), element_of(value))
        return widen(read(self.views.get(value) or self.values[value], lanes), element_of(value))

    def _gather(self, op: GatherOp, lanes: Lanes) -> Vec:
        b, table, ids, element = self.b, self.values[op.table], self.values[op.ids], element_of(op.result)
        rank, rows = len(ids.shape), table.shape[0]
        line = line_through(ids, lanes.point[:rank], lanes.axis if lanes.axis in range(rank) else None)

        def row(lane: Size) -> View:
            # The guard has checked the id; the clamp lets range analysis know.
            given = b.clamp(line.load_index(lane * lanes.step), -rows, rows - 1)
            return table[b.select(given < 0, given + rows, given)]

        if lanes.axis not in range(rank):
            axis = None if lanes.axis is None else lanes.axis - rank
            return widen(read(row(0), replace(lanes, point=lanes.point[rank:], axis=axis)), element)
        each = Lanes(lanes.point[rank:], None, 1)
        found = [widen(read(row(b.min(lane, lanes.count - 1)), each), element) for lane in range(b.lanes)]
        while len(found) > 1:
            half = len(found) // 2
            picks = [lane + b.lanes * (lane // half % 2) for lane in range(b.lanes)]
            found = [low.shuffle(picks, high) for low, high in zip(found[:half], found[half:])]
        return found[0]


def read(view: View, lanes: Lanes) -> Vec:
    line = line_through(view, lanes.point, lanes.axis).spaced(lanes.step)
    return line.raw_splat(0) if identical(line.strides[0], 0) else line.raw(0, lanes.count)
