"""Computing nodes on demand, a vector at a time.

Asking for a node at some lanes asks for its operands at the lanes that those come from, down to what lies in
memory or in scratch. `Body.sources` is the one place that maps an index through a view.
"""

import math
import operator
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace

from shapewise.dialects.glue import IotaOp, SliceOp, TransposeOp
from shapewise.dialects.pointwise import FUNCTIONS, SoftmaxOp
from shapewise.dialects.sizes import is_one
from shapewise.lowering.fusion.axes import reshape_groups
from shapewise.lowering.fusion.nodes import REDUCTIONS, Node
from shapewise.lowering.kernels.ports import line_through
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.copying import load_spaced
from shapewise.lowering.loops.elementary import softmax_exp
from shapewise.lowering.loops.indices import Size, identical, size_key
from shapewise.lowering.loops.pointwise import compute, in_registers, literal, widen
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View, row_major

_MOST_UNROLLED = 4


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


Known = dict[tuple[Node, Hashable], Vec]
"""What has been computed for the present vector."""


def apply(node: Node, operands: list[Vec]) -> Vec:
    if node.kind == "exp" and isinstance(node.op, SoftmaxOp):
        return softmax_exp(*operands)
    return compute(node.kind, operands, node.computes_on, node.element)


def monoid(b: Builder, reduction: Node) -> tuple[Vec, Callable[[Vec, Vec], Vec]]:
    """What a reduction starts from, and how it joins two vectors."""
    element = reduction.element
    if reduction.kind == "reduce_sum":
        return b.splat(0, in_registers(element)), operator.add
    least = literal(b, -math.inf if element.is_float else element.limits[0], element)
    return least, lambda total, term: compute("max", [total, term], element, element)


class Body:
    def __init__(self, values: Values, nodes: Collection[Node], views: dict[Node, View]) -> None:
        """Of the nodes, those in `views` are read from there. Any other is one of the function's values."""
        self.b, self.values, self.nodes, self.views = values.b, values, nodes, views

    def shape(self, node: Node) -> tuple[Size, ...]:
        return node.shape_in(self.values.shapes)

    def view(self, node: Node) -> View:
        assert node.value
        return self.views.get(node) or self.values[node.value]

    def simplest(self, node: Node, lanes: Lanes) -> Lanes:
        if lanes.axis is not None and not is_one(node.shape[lanes.axis]):
            return lanes
        return Lanes(
            tuple(0 if is_one(n) else at for n, at in zip(node.shape, lanes.point)), None, lanes.count, 0
        )

    def get(self, node: Node, lanes: Lanes, known: Known) -> Vec:
        lanes = self.simplest(node, lanes)
        if (key := (node, lanes.key)) not in known:
            known[key] = self._evaluate(node, lanes, known)
        return known[key]

    def _evaluate(self, node: Node, lanes: Lanes, known: Known) -> Vec:
        if node.kind == "constant":
            return literal(self.b, node.number, node.element)
        if node in self.views or node not in self.nodes:
            return widen(read(self.view(node), lanes), node.element)
        if node.kind in REDUCTIONS:
            return self._short_reduction(node, lanes, known)
        if node.kind == "gather":
            return self._gather(node, lanes)
        if isinstance(node.op, IotaOp):
            element = in_registers(node.element)
            first = node.op.first([self.values.shapes[value] for value in node.op.operands])
            start = self.b.splat(first + lanes.point[0], element)
            return start if lanes.axis is None else self.b.lane_numbers(element) * lanes.step + start
        operands = [self.get(operand, self.sources(node, operand, lanes), known) for operand in node.operands]
        return apply(node, operands) if node.kind in FUNCTIONS else operands[0]

    def sources(self, node: Node, operand: Node, lanes: Lanes) -> Lanes:
        """The lanes of an operand that these lanes of a node are computed from."""
        point, axis = lanes.point, lanes.axis
        match node.op:
            case TransposeOp(permutation=order):
                moved = tuple(point[order.index(own)] for own in range(len(point)))
                return replace(lanes, point=moved, axis=None if axis is None else order[axis])
            case SliceOp(spacing=steps):
                starts = node.op.start(self.shape(operand))
                moved = tuple(start + at * step for start, at, step in zip(starts, point, steps))
                return replace(lanes, point=moved, step=lanes.step * steps[axis or 0] if steps else 0)
        if node.kind == "reshape":
            return self._before_reshape(node, operand, lanes)
        return self._before_broadcast(node, operand, lanes)

    def _before_broadcast(self, node: Node, operand: Node, lanes: Lanes) -> Lanes:
        b, added = self.b, len(node.shape) - len(operand.shape)
        # A dynamic size may turn out to be 1.
        moves = [
            1 if symbol == whole else b.select(b.equal(size, 1), 0, 1)
            for size, symbol, whole in zip(self.shape(operand), operand.shape, node.shape[added:])
        ]
        point = tuple(at * move for at, move in zip(lanes.point[added:], moves))
        if lanes.axis is None or lanes.axis < added:
            return Lanes(point, None, lanes.count, 0)
        return Lanes(point, lanes.axis - added, lanes.count, lanes.step * moves[lanes.axis - added])

    def _before_reshape(self, node: Node, operand: Node, lanes: Lanes) -> Lanes:
        """If lanes can run past the end of an axis of the operand, that lies row-major in scratch."""
        source, result = self.shape(operand), self.shape(node)
        point: list[Size] = [0] * len(source)
        axis, step = None, lanes.step
        for old, new in reshape_groups(operand.shape, node.shape):
            strides = dict(zip(new, row_major([result[index] for index in new])))
            flat = sum(lanes.point[index] * stride for index, stride in strides.items())
            for index, at in zip(old, self.b.unravel(flat, [source[index] for index in old])):
                point[index] = at
            if lanes.axis in strides and old:
                axis, step = old[-1], step * strides[lanes.axis]
        return Lanes(tuple(point), axis, lanes.count, step)

    def _short_reduction(self, node: Node, lanes: Lanes, known: Known) -> Vec:
        """Its terms are taken in order, for a vector of rows at once."""
        (source,), (neutral, combine) = node.operands, monoid(self.b, node)

        def term(at: Size, known: Known) -> Vec:
            return self.get(source, replace(lanes, point=(*lanes.point[:-1], at)), known)

        length = source.shape[-1]
        total = Variable(term(0, known) if length and node.kind == "reduce_max" else neutral)
        first = int(node.kind == "reduce_max")
        if length <= _MOST_UNROLLED:
            for at in range(first, length):
                total.value = combine(total.value, term(at, known))
        else:
            with self.b.loop(first, length) as place:
                total.value = combine(total.value, term(place, dict(known)))
        return compute("cast", [total.value], node.element, node.element)

    def _gather(self, node: Node, lanes: Lanes) -> Vec:
        b, (table, ids) = self.b, map(self.view, node.operands)
        rank, rows = len(ids.shape), table.shape[0]
        line = line_through(ids, lanes.point[:rank], lanes.axis if lanes.axis in range(rank) else None)

        def row(lane: Size) -> View:
            # The guard has checked the id; the clamp lets range analysis know.
            given = b.clamp(line.load_index(lane * lanes.step), -rows, rows - 1)
            return table[b.select(given < 0, given + rows, given)]

        if lanes.axis not in range(rank):
            axis = None if lanes.axis is None else lanes.axis - rank
            return widen(read(row(0), replace(lanes, point=lanes.point[rank:], axis=axis)), node.element)
        each = Lanes(lanes.point[rank:], None, 1)
        found = [
            widen(read(row(b.min(lane, lanes.count - 1)), each), node.element) for lane in range(b.lanes)
        ]
        while len(found) > 1:
            half = len(found) // 2
            picks = [lane + b.lanes * (lane // half % 2) for lane in range(b.lanes)]
            found = [low.shuffle(picks, high) for low, high in zip(found[:half], found[half:])]
        return found[0]


def read(view: View, lanes: Lanes) -> Vec:
    line = line_through(view, lanes.point, lanes.axis)
    line = replace(line.spaced(lanes.step), shape=(view.b.lanes,))
    return line.raw_splat(0) if identical(line.strides[0], 0) else load_spaced(line, lanes.count)
