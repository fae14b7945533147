"""Which axes of a scan's step run together, and along which of them its tasks are independent.

Take `S = S * decay + k[:, :, None] * v[:, None, :]`, with the output `(S * q[:, :, None]).sum(1)`. The
state has the axes (head, key, value) and the output (head, value). The sum needs all the keys, so that
axis is *whole*. No element needs one of another head or value, so tasks divide those two.
"""

import math
from collections.abc import Iterator, Mapping

from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.glue import (
    ConcatOp,
    GatherOp,
    IotaOp,
    LayoutOp,
    PadOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
)
from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.pointwise import ReduceOp, SoftmaxOp
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.scan import ScanOp
from shapewise.dialects.sizes import Shape, is_one, shape_of
from shapewise.lowering.fusion.axes import reshape_groups
from shapewise.lowering.fusion.nodes import nominal_size

Axis = tuple[SSAValue, int]
"""One axis of one value stands for all those that run together with it."""
Link = tuple[SSAValue, SSAValue, list[int | None]]
"""Two values and, for each axis of the first, the axis of the second that it becomes, if any."""
HELD_OPS = (ReduceOp, SoftmaxOp, MatmulOp, ConcatOp, PadOp, ScanOp)
"""Their results lie in scratch. All else is computed where it is needed."""
ROWS = 4  # that share the loads of a product's weights
_VECTORS, _LONGEST_ROW = 4, 1024
"""What a task has along the lanes: vectors if its state has a whole axis too, and otherwise elements."""


def links(op: SwOp, shapes: Mapping[SSAValue, Shape]) -> Iterator[Link]:
    if isinstance(op, ScanOp):
        for value, argument in zip(op.given, op.body.block.args):
            yield value, argument, [*[None] * op.is_input(argument.index), *range(len(shapes[argument]))]
        for number, (value, result) in enumerate(zip(op.yielded, op.results)):
            yield value, result, [axis + (number >= op.states) for axis in range(len(shapes[value]))]
        return
    for place, value in enumerate(op.operands[: 1 if isinstance(op, LayoutOp) else None]):
        yield value, op.output, _becomes(op, place, shapes[value], shapes[op.output])


def _becomes(op: SwOp, place: int, source: Shape, result: Shape) -> list[int | None]:
    axes, rank = range(len(source)), len(result)
    match op:
        case TransposeOp():
            return [op.permutation.index(axis) for axis in axes]
        case ReshapeOp():
            kept = {
                old[0]: new[0] for old, new in reshape_groups(source, result) if len(old) == len(new) == 1
            }
            return [kept.get(axis) for axis in axes]
        case SliceOp():
            return [axis if op.spacing[axis] == 1 else None for axis in axes]
        case ConcatOp():
            return [None if axis == op.axis else axis for axis in axes]
        case ReduceOp() | SoftmaxOp():
            return [*axes[:-1], None]
        case GatherOp():
            return [*axes] if place else [None, *range(rank - len(source) + 1, rank)]
        case IotaOp():
            return [None for _ in axes]
        case MatmulOp() if place < 2:
            rows, columns = (len(shape_of(x.type)) > 1 for x in op.operands[:2])
            end = rank - rows - columns
            own: list[int | None] = [rank - 1 if place else end, None] if len(source) > 1 else [None]
            return [*range(end - len(source[:-2]), end), *own[:: -1 if place and not op.transpose_b else 1]]
    return [*range(rank - len(source), rank)]


def rows_per_task(rows: int, lanes: int) -> int:
    """If steps lie side by side. Rows that fill half a vector or less are not worth transposing."""
    return lanes if 2 * rows > lanes else 1


class StepAxes:
    def __init__(self, op: ScanOp, shapes: Mapping[SSAValue, Shape]) -> None:
        self._shapes, self._whole, self._same_as = shapes, list[Axis](), dict[Axis, Axis]()
        self._work = {value: self._size(value) for value in op.yielded}
        """Of each value that is held or stored: the terms behind it."""
        self._varying: set[SSAValue] = set()
        """Those that are held, or come from one that is. Any other can be read along any axes."""
        self._visit(op)
        largest = max(op.yielded[: op.states] or op.yielded, key=self._size)
        self._op, self.largest = op, [axis for axis in self.of(largest) if axis]
        for axes in map(self.of, {*self._varying, *self._work}):
            self._whole += [axis for axis in axes if axis and axes.count(axis) > 1]
        whole = set(map(self._find, self._whole))
        self.independent = [axis for axis in self.largest if axis not in whole and self._divides(axis)]

    def of(self, value: SSAValue) -> list[Axis | None]:
        """None for a size of 1."""
        return [
            None if is_one(size) else self._find((value, n)) for n, size in enumerate(self._shapes[value])
        ]

    def lane(self, lanes: int) -> Axis | None:
        """The state's last axis. If that is short, an independent one, so that no sum is across the lanes."""
        if not self.largest:
            return None
        last, others = self.largest[-1], [axis for axis in self.independent if self.length(axis) >= lanes]
        inputs = self._op.body.block.args[self._op.states :][: self._op.inputs]
        is_read_along = any(len(list(filter(None, self.of(x)))) == len(self.largest) for x in inputs)
        is_long = self.length(last) >= (lanes if is_read_along else _VECTORS * lanes + 1)
        return last if is_long or not others else others[-1]

    def blocks(self, lanes: int, threads: int) -> dict[Axis, int]:
        """How much of each independent axis a task has."""
        blocks, lane = dict.fromkeys(self.independent, 1), self.lane(lanes)
        others = [axis for axis in blocks if axis != lane]
        if lane in blocks and len(blocks) < len(self.largest):
            blocks[lane] = _VECTORS * lanes
        elif lane in blocks:
            tasks = ceil_div(threads, math.prod(map(self.length, others)))
            blocks[lane] = min(_LONGEST_ROW, round_up(ceil_div(self.length(lane), tasks), lanes))
        elif others and any(isinstance(op, MatmulOp) for op in self._op.step):
            blocks[others[-1]] = min(ROWS, ceil_div(self.length(others[-1]), threads))
        return blocks

    def length(self, axis: Axis) -> int:
        return max(1, nominal_size((self._shapes[axis[0]][axis[1]],)))

    def _size(self, value: SSAValue) -> int:
        return nominal_size(self._shapes[value])

    def _find(self, axis: Axis) -> Axis:
        while axis in self._same_as:
            axis = self._same_as[axis]
        return axis

    def _link(
        self, source: SSAValue, result: SSAValue, becomes: list[int | None], is_filled: bool = False
    ) -> None:
        """A result that `is_filled` from its parts, or its sums, needs all of each axis that changes."""
        for axis, (size, other) in enumerate(zip(self._shapes[source], becomes)):
            if other is None or size != self._shapes[result][other]:
                self._whole += [(source, axis), (result, axis)] if is_filled else [(source, axis)]
            elif source in self._varying and (own := self._find((result, other))) != self._find(
                (source, axis)
            ):
                self._same_as[own] = self._find((source, axis))

    def _visit(self, scan: ScanOp) -> None:
        states = scan.body.block.args[: scan.states]
        self._varying.update((*states, *scan.yielded))
        for op in scan.step:
            if isinstance(op, ScanOp):
                self._varying.update(
                    x for x, given in zip(op.body.block.args, op.given) if given in self._varying
                )
                self._visit(op)
                self._whole += [(result, 0) for result in op.results[op.states :]]
            if isinstance(op, HELD_OPS) or not self._varying.isdisjoint(op.operands):
                self._varying.update(op.results)
            if isinstance(op, HELD_OPS):
                depth = self._shapes[op.operands[0]][-1:] if isinstance(op, ReduceOp | MatmulOp) else ()
                self._work |= {result: self._size(result) * nominal_size(depth) for result in op.results}
            for link in links(op, self._shapes):
                self._link(*link, is_filled=isinstance(op, ConcatOp | PadOp | SoftmaxOp))
        for state, following in zip(states, scan.yielded):
            self._link(state, following, [*range(len(self._shapes[state]))])

    def _divides(self, axis: Axis) -> bool:
        """Each task repeats the work that lacks the axis, so there must be little of it, and some task."""
        size = self._shapes[axis[0]][axis[1]]
        lacking = sum(work for value, work in self._work.items() if axis not in self.of(value))
        if not isinstance(size, int) or not size:
            return not lacking
        return lacking * size <= 4 * sum(self._work.values())
