"""The tiles of a scan: a grid over its independent axes, in which one fold carries the state in scratch.

Pointwise ops and views that are fused before and after it are computed inside the step, an element at a time.
But steps that lie side by side in memory, as those of `x.cumsum(-1)` do, are taken in blocks. A block is read
and written with its steps in the vector lanes, and transposed for the fold, which has rows there.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial

from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import I64
from shapewise.dialects.glue import ConcatOp, PadOp
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.pointwise import FUNCTIONS, ElementwiseOp
from shapewise.dialects.scan import ScanOp
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Formula, Index, clamp, select, unravel
from shapewise.dialects.tile.types import free_axes
from shapewise.lowering.fusion.anatomy import after_scan
from shapewise.lowering.fusion.axes import Axes, reshape_groups
from shapewise.lowering.fusion.body import Body, Point, pointwise
from shapewise.lowering.fusion.nodes import REDUCTIONS, Node, Nodes, nominal_size
from shapewise.lowering.fusion.scan_axes import ROWS, Axis, StepAxes, links, rows_per_task
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.indices import identical
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.kernels import Kernels, formula

_STEPS_AHEAD = 4
_BLOCK_OF_STEPS = 32
Store = Callable[[SSAValue, Node, Point], None]
"""Is given a result, what it is made of, and the step if it is stacked."""


def tile_scan(
    values: Values, nodes: Nodes, op: ScanOp, members: Sequence[Node], outputs: Mapping[Node, View]
) -> None:
    """`members` are the kernel's nodes outside the step."""
    assert op.plan
    task = _Scan(Kernels(values.b), values, nodes, op, members)
    t, blocks = task.t, task.axes.blocks(values.b.lanes, op.plan.threads)
    length = formula(values.shapes[op.given[op.states]][0])
    if task.lane in blocks and task.lies_along_time(nodes[op.given[op.states]]):
        blocks[task.lane] = rows_per_task(task.axes.length(task.lane), values.b.lanes)
    sizes = {f"i{n}": ceil_div(task.size_of(axis), block) for n, (axis, block) in enumerate(blocks.items())}
    elements = math.prod(blocks.get(axis) or task.size_of(axis) for axis in task.axes.largest)
    work = length * (elements * 8 + 64)
    order = after_scan(members)

    def store(result: SSAValue, value: Node, when: Point) -> None:
        point = task.begin(value)
        if _ranges_in(when):
            t.lanes_last(*_ranges_in((*point, *when)))
        task.held[nodes[result]] = lambda _: task.get(value, point)
        for node, view in outputs.items():
            if order[node][0] is nodes[result]:
                moved = tuple((*when, *point)[axis] for axis in order[node][1])
                t.store(task.get(node, moved), t.memory(view)[moved])

    task.along_time = {
        order[node][0].value
        for node, view in outputs.items()
        if order[node][0].value in op.results[op.states :]
        and identical(view.strides[order[node][1].index(0)], 1)
    } | {x for x in op.given[op.states :][: op.inputs] if task.lies_along_time(nodes[x])}
    with t.grid("scan", sizes, op.plan.threads, work) as numbers:
        task.enter(dict(zip(blocks, zip(numbers, blocks.values()))))
        task.fold(op, store)


class _Scan(Body):
    def __init__(self, t: Kernels, values: Values, nodes: Nodes, op: ScanOp, members: Sequence[Node]) -> None:
        inside = [node for inner in op.body.walk() for node in nodes.parts.get(inner, ())]
        super().__init__(t, values, {*members, *inside}, {})
        self.op, self.all, self.axes = op, nodes, StepAxes(op, nodes.shapes)
        self._ranges: dict[tuple[Axis | None, int], Index] = {}
        self._outside, self._ahead = t, list[Formula]()
        self.lane = self.axes.lane(t.b.lanes)
        self.along_time: set[SSAValue | None] = set()
        """The inputs and the results whose steps lie side by side."""
        self._block: tuple[Kernels, Formula] | None = None
        """What builds before a block's first step, and its range."""

    def size_of(self, axis: Axis) -> Index:
        return formula(self.values.shapes[axis[0]][axis[1]])

    def lies_along_time(self, node: Node) -> bool:
        axis = 0
        while node in self.nodes and node.kind in (*FUNCTIONS, "transpose", "slice"):
            source = max(node.operands, key=lambda x: nominal_size(x.shape))
            axis = node.op.permutation[axis] if node.kind == "transpose" else axis
            node, axis = source, axis - len(node.shape) + len(source.shape)
        if node in self.nodes or axis < 0:
            return axis == len(node.shape) - 1
        return identical(self.view(node).strides[axis], 1)

    def enter(self, shares: Mapping[Axis, tuple[Index, int]]) -> None:
        self._outside = copy(self.t)
        for axis, (number, block) in shares.items():
            name = "lane" if axis == self.lane else "row"
            self._ranges[axis, 0] = (
                number if block == 1 else self.t.range(name, number * block, self.size_of(axis), block)
            )

    def _range(self, axis: Axis, occurrence: int) -> Index:
        """A square state has one axis twice."""
        if (axis, occurrence) not in self._ranges:
            size, bound = self.values.shapes[axis[0]][axis[1]], None
            if not isinstance(size, int):
                message = f"sw.scan: its step needs all {{}} of an axis, but longest is {self.op.longest}"
                self.t.b.check(size <= (bound := self.op.longest), message, size)
            self._ranges[axis, occurrence] = self._outside.range("inner", 0, formula(size), bound)
        return self._ranges[axis, occurrence]

    def begin(self, node: Node, *summed: Axis | None) -> Point:
        """The ranges of a node, and then of its terms. They become the loops of the next ops."""
        axes = [None if size == 1 else axis for size, axis in zip(node.shape, self.axes.of(node.value))]  # type: ignore[arg-type]
        axes += summed
        point = tuple(self._range(axis, axes[:n].count(axis)) if axis else 0 for n, axis in enumerate(axes))
        self.t.lanes_last(*self._loops(point))
        return point

    def _loops(self, point: Iterable[Index]) -> list[Formula]:
        return sorted(_ranges_in(point), key=lambda index: index == self._ranges.get((self.lane, 0)))

    def _keep(self, node: Node, tile: Tile, own: Point) -> None:
        places = {axis: place for place, index in enumerate(own) for axis in free_axes(index)}

        def read(point: Point) -> Tile:
            is_same = all(point[places[axis]] == own[places[axis]] for axis in tile.axes)
            return tile if is_same else self.t.load(tile[[point[places[axis]] for axis in tile.axes]])

        self.held[node] = read

    def _scratch(self, node: Node) -> Callable[[Point], Formula]:
        point = self.begin(node)
        layout = self._loops(point)
        self._keep(node, tile := self.t.scratch(layout, node.element, node.name), point)
        return lambda at: tile[[at[point.index(index)] for index in layout]]

    def fold(self, op: ScanOp, store: Store) -> None:
        states, init, layouts = [self.all[x] for x in op.body.block.args[: op.states]], [], []
        for state, first in zip(states, op.given):
            init.append(self.get(self.all[first], point := self.begin(state)))
            layouts.append(self._loops(point))
        length = self.shape(self.all[op.given[op.states]])[0]
        if op is self.op and self.along_time:
            known = dict(self.known)
            with self.t.fold("steps", 0, length, _BLOCK_OF_STEPS, init, layouts=layouts) as blocks:
                blocks.yields(*self._block_of_steps(store, blocks.index, blocks.state, layouts))
            self.known, tiles = known, blocks.results
        else:
            tiles = self._steps(op, store, (0, length), init, layouts)
        for result, state, tile in zip(op.results, states, tiles):
            self._keep(last := replace(state), tile, self.begin(state))
            store(result, last, ())

    def _steps(
        self, op: ScanOp, store: Store, bounds: Point, init: Sequence[Tile], layouts: Sequence[list[Formula]]
    ) -> list[Tile]:
        arguments, given, yielded = (
            [self.all[x] for x in xs] for xs in (op.body.block.args, op.given, op.yielded)
        )
        t, known = self.t, dict(self.known)
        with t.fold("step", bounds[0], bounds[1], None, init, layouts=layouts) as fold:
            for state, tile in zip(arguments, fold.state):
                self._keep(state, tile.named("state"), self.begin(state))
            for number in range(op.states, len(given)):
                step = (fold.index,) if op.is_input(number) else ()
                is_staged = step and op is self.op and given[number].value in self.along_time
                read = self._read_from_block if is_staged else self._read
                self.held[arguments[number]] = partial(read, given[number], step)
            for inner in op.step:
                self._run(inner, yielded[: op.states])
            for result, node in list(zip(op.results, yielded))[op.states :]:
                store(result, node, (fold.index,))
            following = zip(arguments, yielded[: op.states])
            fold.yields(*(self.get(node, self.begin(state)) for state, node in following))
            while self._ahead:
                t.prefetch(self._ahead.pop())
        self.known = known
        return fold.results

    def _block_of_steps(
        self, store: Store, steps: Formula, init: Sequence[Tile], layouts: Sequence[list[Formula]]
    ) -> list[Tile]:
        t, before = self.t, copy(self.t)
        self._block, kept = (before, steps), list[tuple[SSAValue, Node, Tile]]()

        def keep(result: SSAValue, node: Node, step: Point) -> None:
            rows = self._loops(point := self.begin(node))
            if result not in self.along_time or len(rows) > 1:
                return store(result, node, step)
            kept.append((result, node, tile := before.scratch([steps, *rows], node.element, node.name)))
            t.store(self.get(node, point), tile[[*step, *rows]])

        states = self._steps(self.op, keep, (steps.first, steps.end), init, layouts)
        for result, node, scratch in kept:
            rows, tile = self._loops(self.begin(node)), t.tile(scratch.value)
            if rows:
                tile = t.hold(tile, node.name, [*rows, steps], transposes=True)
            self.held[whole := replace(node)] = lambda _, tile=tile: tile  # type: ignore[misc]
            store(result, whole, (steps,))
        return states

    def _is_fixed(self, point: Point) -> bool:
        """Whether it is the same at every step."""
        return all(isinstance(at, int) or at in self._ranges.values() for at in point)

    def _read_from_block(self, node: Node, step: Point, point: Point) -> Tile:
        if len(rows := _ranges_in(point)) > 1 or not self._is_fixed(point):
            return self._read(node, step, point)
        assert self._block
        (before, steps), inside = self._block, (self.t, self.known)
        self.t, self.known = before, {}
        before.lanes_last(*rows, steps)
        block = self.get(node, (steps, *point))
        block = before.hold(block, node.name, [steps, *rows], transposes=bool(rows))
        self.t, self.known = inside
        return self.t.load(block[[*step, *rows]], node.name)

    def _read(self, node: Node, step: Point, point: Point) -> Tile:
        """An input is fetched a few steps ahead. What every step reads across its rows is staged, once."""
        t, ranges = self.t, _ranges_in(point)
        is_loaded = node not in self.nodes and node.value in self.op.given and node.kind != "constant"
        if is_loaded and ranges and self._is_fixed(point):
            view = self.view(node)
            lane = max(reversed(ranges), key=lambda index: free_axes(index)[0].name in t.order[-1:])
            is_along = identical(view.strides[len(step) + point.index(lane)], 1)
            if step and is_along and view.is_large:
                self._ahead.append(t.broadcast(view, (step[0] + _STEPS_AHEAD, *point)))
            elif not step and not is_along:
                self._outside.order = t.order
                return t.tile(
                    self._outside.hold(self._outside.load(t.broadcast(view, point)), node.name).value
                )
        return self.get(node, (*step, *point))

    def _run(self, op: SwOp, next_states: Sequence[Node]) -> None:
        """Holds what must be held, and a next state that the step goes on to use."""
        t = self.t
        if isinstance(op, ScanOp):
            places = {self.all[result]: self._scratch(self.all[result]) for result in op.results}

            def store(result: SSAValue, node: Node, step: Point) -> None:
                t.store(self.get(node, point := self.begin(node)), places[self.all[result]]((*step, *point)))

            return self.fold(op, store)
        for node in self.all.parts[op]:
            if node.kind in (*REDUCTIONS, "product"):
                self._sum(node)
            elif isinstance(op, ConcatOp | PadOp):
                self._join(node, op)
            elif node in next_states and not op.output.has_one_use() and node.kind in FUNCTIONS:
                tile = self.get(node, point := self.begin(node))
                if loops := self._loops(point):
                    self.known.pop((node, point))
                    self._keep(node, t.hold(tile, node.name, loops), point)

    def _sum(self, node: Node) -> None:
        t, first = self.t, node.operands[0] if node.kind in REDUCTIONS else self.all[node.op.operands[0]]
        *point, terms = self.begin(node, self.axes.of(first.value)[-1])  # type: ignore[arg-type]
        terms = t.range("term", 0, 1) if isinstance(terms, int) else terms
        if node.kind in REDUCTIONS:
            term = self.get(first, (*point[:-1], terms)).to(node.element)
            total = t.reduce(node.kind.removeprefix("reduce_"), term, terms, node.name)
        else:
            factors = []
            for value, _, axes in list(links(node.op, self.all.shapes))[:2]:
                sizes = zip(axes, self.shape(factor := self.all[value]), factor.shape)
                at = [
                    terms if n is None else point[n] * (own == node.shape[n] or select(size <= 1, 0, 1))
                    for n, size, own in sizes
                ]
                factors.append(self.get(factor, tuple(at)).to(node.element))
            ranges = self._loops(point)
            if ranges and sum(free_axes(ranges[-1])[0] in factor.axes for factor in factors) == 1:
                total = t.dot(factors[0], factors[1], terms, node.name, ranges, rows=ROWS)
            else:
                total = t.reduce("sum", factors[0] * factors[1], terms, node.name)
        self._keep(node, total, tuple(point))

    def _join(self, node: Node, op: ConcatOp | PadOp) -> None:
        t, place, whole = self.t, self._scratch(node), self.begin(node)
        corner: list[Index] = list(op.corner) if isinstance(op, PadOp) else [0] * len(whole)
        if isinstance(op, PadOp):
            t.store(t.constant(0, node.element), place(whole))
        for value, _, _ in links(op, self.all.shapes):
            part, point = self.all[value], list(whole)
            for axis in (axis for axis, size in enumerate(part.shape) if size != node.shape[axis]):
                point[axis] = self._range((value, axis), -1)
            t.lanes_last(*self._loops(point))
            t.store(self.get(part, tuple(point)), place(tuple(map(operator.add, corner, point))))
            if isinstance(op, ConcatOp):
                corner[op.axis] += self.shape(part)[op.axis]

    def _compute(self, node: Node, point: Point, axes: Axes) -> Tile:
        if node.kind == "gather" and self.op.is_ancestor(node.op):
            (table, ids), rows = node.operands, self.shape(node.operands[0])[0]
            held = self.t.hold(self.get(ids, point[: len(ids.shape)]).to(I64))
            given = clamp(held[[self._named(axis.name) for axis in held.axes]], -rows, rows - 1)
            return self.get(table, (select(given < 0, given + rows, given), *point[len(ids.shape) :]))
        if node.kind not in FUNCTIONS:
            return super()._compute(node, point, axes)
        places = range(len(node.operands))
        operands = [self.operand(node, place, self._sources(node, place, point, axes)) for place in places]
        rank = len({axis for tile in operands for axis in tile.axes})
        for place, tile in enumerate(operands):  # what is broadcast is computed once
            if len(tile.axes) < rank and isinstance(tile.value.owner, ElementwiseOp):
                operands[place] = self.t.hold(tile)
                self.known |= {key: operands[place] for key, own in self.known.items() if own is tile}
        return pointwise(self.t, node, operands)

    def _named(self, name: str) -> Formula:
        return next(x for x in _ranges_in(self._ranges.values()) if free_axes(x)[0].name == name)

    def _before_reshape(self, node: Node, point: Point, axes: Axes, theirs: Axes) -> Point:
        before, after = self.shape(node.operands[0]), self.shape(node)
        source: dict[int, Index] = {}
        for old, new in reshape_groups(node.operands[0].shape, node.shape):
            flat = sum(point[axis] * math.prod(after[n] for n in new if n > axis) for axis in new)
            source |= zip(old, unravel(flat, [before[axis] for axis in old]))
        return tuple(source.get(axis, 0) for axis in range(len(before)))


def _ranges_in(point: Iterable[Index]) -> list[Formula]:
    return [index for index in point if isinstance(index, Formula) and free_axes(index)]
