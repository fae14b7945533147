"""What one task does, in order: sweeps over its share of some values, and products.

A value is computed on demand, in registers, in each sweep that needs it. It is held in scratch only if it
must be, or if that saves work.

A node's *level* is the number of held values that must be finished, one after another, before it. Nodes of
one level and the same axes share a sweep. In `e = exp(x - x.max(-1)); e / e.sum(-1)`, the maximum is swept at
level 0, the sum at 1 and the quotient at 2. Two sweeps want the costly `e`, so the first keeps it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from shapewise.lowering.fusion.axes import Axes, Axis, Branch, Loops, closest_axis, reshape_groups, wide
from shapewise.lowering.fusion.nodes import REDUCTIONS, VIEWS, Node, nominal_size, operations
from shapewise.lowering.fusion.positions import Position, operand_positions, position_at

MOST_HELD = 1 << 20
"""The elements of scratch that the least share of a task may need."""
_MOST_KEPT = 1 << 16
"""Likewise for one value that need not be held."""
_WORTH_KEEPING = 8  # operations; fewer are quicker to do again than to store and load
_ROW_ACCESS = 4  # operations, to load and store one short row
_PICK = 2  # operations, to pick a column's lanes out of one vector of short rows


class Illegal(Exception):
    """Says why ops cannot be one kernel."""


class Untileable(Illegal):
    """The ops suit each other, but their sizes give tasks no shares that they could hold."""


def require(condition: object, why_not: str) -> None:
    if not condition:
        raise Illegal(why_not)


def is_short(axis: Axis | None, lanes: int) -> bool:
    """Whether it would leave half of a vector empty. Rows then go in the lanes, and it becomes a loop."""
    return axis is None or (isinstance(axis.size, int) and axis.size <= lanes // 2)


class Store(NamedTuple):
    """A sweep computes `node` at `axes`, and puts it in the place of `into`: itself, or a concat."""

    node: Node
    axes: Axes
    into: Node
    after: tuple[Node, ...] = ()
    """The parts of a concat that come before it."""


@dataclass(eq=False)
class Sweep:
    axes: list[Axis]
    """Its loops, outermost first. The last is in the lanes."""
    stores: list[Store] = field(default_factory=list)
    reductions: list[Node] = field(default_factory=list)

    @property
    def lane(self) -> Axis | None:
        return self.axes[-1] if self.axes else None


Step = Sweep | Node
"""The node is a product, or the quantizing of its rows."""


class Steps:
    def __init__(
        self,
        nodes: Sequence[Node],
        stored: Sequence[Node],
        loops: Loops,
        branches: Sequence[Branch],
        lanes: int,
    ) -> None:
        self._nodes, self._inside, self._stored = nodes, set(nodes), set(stored)
        self._loops, self._branches, self._lanes = loops, branches, lanes
        self.held: set[Node] = set()
        self.joined: set[Node] = set()
        """Those whose axes a reshape joins. They lie row-major, and the others as their sweeps run."""
        self._hold_what_must_be()
        self._hoist()
        self._waited_for = {
            node for node in nodes if node in self.held or node.kind in ("concat", "quantize")
        }
        self._levels: dict[Node, int] = {}
        for node in nodes:
            self._levels[node] = max(map(self._ready, node.operands), default=0)
        self._steps: dict[tuple[int, Branch | None, object], Step] = {}
        self._place()
        self.of: dict[Branch | None, list[Step]] = {branch: [] for branch in (None, *branches)}
        """Each branch's steps. Those of None come before any product."""
        for (_, branch, _), step in sorted(self._steps.items(), key=lambda item: item[0][0]):
            self.of[branch].append(step)
            if isinstance(step, Sweep):
                self._choose_lanes(step)
        if sum(map(self.room, self.held)) > MOST_HELD:
            raise Untileable("a task would have to hold too much, or an axis whose size is dynamic")

    @property
    def sweeps(self) -> list[Sweep]:
        return [step for steps in self.of.values() for step in steps if isinstance(step, Sweep)]

    @property
    def _boxes(self) -> list[Sequence[Axis]]:
        return [sweep.axes for sweep in self.sweeps] or [wide(self._loops.axes[self._nodes[-1]])]

    @property
    def lane_axis(self) -> Axis | None:
        """That of the largest sweep."""
        largest = max(self._boxes, key=lambda axes: nominal_size(tuple(axis.size for axis in axes)))
        return largest[-1] if largest else None

    @cached_property
    def crosswise(self) -> set[Axis]:
        """The axes along which an input or a result lies, if the lanes do not. Such arrays are transposed."""
        loops, lane = self._loops, self.lane_axis
        arrays = [read for node in self._nodes for read in loops.reads[node] if read[0] not in self._inside]
        arrays += [(node, loops.axes[node]) for node in self._stored]
        closest = wide(closest_axis(node, axes) for node, axes in arrays if lane and lane in axes)
        return {axis for axis in closest if axis.role != "outer" and not is_short(axis, self._lanes)} - {lane}

    @property
    def least_elements(self) -> int:
        """What the largest sweep has in one granule of each space."""
        return max(1, *(nominal_size(tuple(axis.least_size for axis in axes)) for axes in self._boxes))

    def room(self, node: Node) -> float:
        """The elements that it has in one granule of each space."""
        sizes = [axis.least_size for axis in wide(self._loops.axes[node])]
        return math.prod(sizes) if all(isinstance(size, int) for size in sizes) else math.inf

    def is_loop(self, node: Node) -> bool:
        """Whether it is a reduction that a sweep makes. A short one is computed on demand."""
        return node.kind in REDUCTIONS and not is_short(self._loops.reduced_axis(node), self._lanes)

    def _hold_what_must_be(self) -> None:
        for node in self._nodes:
            is_unstored_concat = node.kind == "concat" and node not in self._stored
            if node.kind == "product" or self.is_loop(node) or is_unstored_concat:
                self.held.add(node)
            if node.kind in ("product", "quantize"):
                self.held |= self._inside.intersection(node.operands)
            if node.kind == "reshape" and self._joins_axes(node, node.operands[0]):
                require(node.operands[0] in self._inside, "a reshape of an input stands between them")
                self.joined.add(node.operands[0])
        self.held |= self.joined
        if not all(map(self._has_own_place, self.held)):
            raise Untileable("a value of several rows would be needed again after a product")

    def _joins_axes(self, reshape: Node, source: Node) -> bool:
        """Whether a vector may cross the end of an axis of its source."""
        axes = self._loops.source_axes(reshape)
        groups = [[axes[index] for index in old] for old, _ in reshape_groups(source.shape, reshape.shape)]
        if source.kind == "product" and any(len(group) > 1 and axes[-1] in group for group in groups):
            raise Illegal("a reshape would join a product's rows and columns")
        return any(axis and axis.role == "inner" for group in groups for axis in group[1:])

    def _has_own_place(self, node: Node) -> bool:
        """Around products, a task's share is swept in several runs, which are held side by side."""
        axes = wide(self._loops.axes[node])
        lacking = {a.space for a in axes if a.role == "outer"} - {a.space for a in axes if a.role == "moving"}
        return all(space.is_one_run for space in lacking if space)

    def _hoist(self) -> None:
        """What is broadcast is computed once, in a sweep of its own, where its rows can fill the lanes."""
        broadcast = set()
        for node in reversed(self._nodes):
            for operand, axes in self._loops.reads[node]:
                lacks_axes = len(wide(axes)) < len(wide(self._loops.axes[node]))
                is_repeated = lacks_axes and node.kind not in ("reshape", "concat")
                if is_repeated or (node.kind in VIEWS and node in broadcast):
                    broadcast.add(operand)
        self._costs: dict[Node, float] = {}
        """Of computing each node from what is held."""
        for node in self._nodes:
            own = _WORTH_KEEPING if node.kind in REDUCTIONS else operations(node.kind)
            cost = own + sum(self._costs.get(operand, 0) for operand in node.operands)
            is_computed = node.kind not in (*VIEWS, "concat", "iota")
            if node in broadcast and is_computed and cost > 1 and self._may_keep(node):
                self.held.add(node)
            self._costs[node] = 0 if node in self.held else cost

    def _may_keep(self, node: Node) -> bool:
        across = any(axis and axis.role == "moving" and axis.depth[1] == 0 for axis in self._loops.axes[node])
        return self.room(node) * (self._lanes if across else 1) <= _MOST_KEPT and self._has_own_place(node)

    def _ready(self, node: Node) -> int:
        """The first level at which a sweep can read it."""
        level = self._levels.get(node, 0)
        return level + 1 if node in self._waited_for else level

    def _branch_of(self, node: Node, axes: Axes) -> Branch | None:
        spaces = {axis.space for axis in axes if axis and axis.role != "inner"}
        return next((b for b in self._branches if node in b.nodes or b.columns in spaces), None)

    def _sweep(self, node: Node, axes: Axes, level: int) -> Sweep:
        key = (level, self._branch_of(node, axes), frozenset(wide(axes)))
        sweep = self._steps.setdefault(key, Sweep(list(wide(axes))))
        assert isinstance(sweep, Sweep)
        return sweep

    def _place(self) -> None:
        """Backwards, so that a costly value knows all the sweeps that want it, with their levels."""
        wanted: dict[Node, dict[Sweep, int]] = defaultdict(dict)
        for node in reversed(self._nodes):
            level = self._levels[node]
            sweeps = dict.fromkeys(self._own_sweeps(node, level), level)
            if not sweeps and node not in self._waited_for:
                sweeps = self._kept(node, wanted[node])
            for operand in node.operands:
                wanted[operand] |= sweeps

    def _own_sweeps(self, node: Node, level: int) -> list[Sweep]:
        """Adds the steps that a node needs for itself. Returns the sweeps that compute its operands."""
        axes, sweeps = self._loops.axes[node], []
        if node.kind in ("product", "quantize"):
            self._steps[level, self._branch_of(node, axes), node] = node
        elif self.is_loop(node):
            sweeps.append(self._sweep(node, self._loops.source_axes(node), level))
            sweeps[0].reductions.insert(0, node)
        elif node.kind == "concat":
            for place, (part, part_axes) in enumerate(self._loops.reads[node]):
                sweeps.append(self._sweep(node, part_axes, level))
                sweeps[-1].stores.append(Store(part, part_axes, node, node.operands[:place]))
        elif node in self.held or node in self._stored:
            sweeps.append(self._sweep(node, axes, level))
            sweeps[0].stores.append(Store(node, axes, node))
        if node in self._stored and (node.kind == "product" or self.is_loop(node)):
            self._sweep(node, axes, level + 1).stores.append(Store(node, axes, node))
        return sweeps

    def _kept(self, node: Node, sweeps: dict[Sweep, int]) -> dict[Sweep, int]:
        """The sweeps that compute it. If it is costly, the first leaves it for the later ones."""
        is_costly = self._costs[node] >= _WORTH_KEEPING and node.kind not in VIEWS
        if len(sweeps) < 2 or not is_costly or not self._may_keep(node):
            return sweeps
        first, axes = min(sweeps, key=sweeps.__getitem__), self._loops.axes[node]
        if set(first.axes) != set(wide(axes)):
            return sweeps
        self.held.add(node)
        first.stores.append(Store(node, axes, node))
        return {sweep: level for sweep, level in sweeps.items() if level == sweeps[first]}

    @cached_property
    def _axis_order(self) -> list[Axis]:
        """For axes that memory does not order. Sweeps must agree, or they read held values crosswise."""
        boxes = [wide(self._loops.axes[node]) for node in self._nodes]
        boxes += [wide(axes) for node in self._nodes for _, axes in self._loops.reads[node]]
        return [axis for box in sorted(boxes, key=len, reverse=True) for axis in box]

    def _choose_lanes(self, sweep: Sweep) -> None:
        """The lanes follow memory, unless that axis is so short that it pays to turn the rows into them."""
        sweep.axes.sort(key=lambda axis: (axis.role != "outer", -axis.depth[1], self._axis_order.index(axis)))
        long = [axis for axis in sweep.axes if axis.role != "outer" and not is_short(axis, self._lanes)]
        if not long or long[-1] is sweep.axes[-1]:
            return
        size = math.prod(axis.size for axis in sweep.axes[sweep.axes.index(long[-1]) + 1 :])
        work = sum(self._costs.get(store.node, 0) or _WORTH_KEEPING for store in sweep.stores)
        # The operations for as many short rows as there are lanes.
        row_by_row = (work + _ROW_ACCESS) * self._lanes
        column_by_column = (work + _PICK * size) * size
        if sweep.reductions or row_by_row > column_by_column:
            sweep.axes.remove(long[-1])
            sweep.axes.append(long[-1])

    def evaluated(self, sweep: Sweep, available: set[Node]) -> Iterator[tuple[Node, Position]]:
        """What a sweep computes or reads for each vector: each node, once for each position of it."""
        pending = [(store.node, position_at(store.axes)) for store in sweep.stores]
        pending += [(n.operands[0], position_at(self._loops.source_axes(n))) for n in sweep.reductions]
        seen = set()
        while pending:
            node, position = entry = pending.pop()
            if entry in seen:
                continue
            seen.add(entry)
            is_on_demand = node.kind not in ("gather", "iota", "product") and node not in available
            if node in self._inside and is_on_demand and not self.is_loop(node):
                pending += operand_positions(node, position)
            yield node, position

    def streamed(self, sweep: Sweep) -> Iterator[tuple[Node, Axes, bool]]:
        """The inputs that a sweep should fetch ahead, each with its axes and whether other sweeps read it.

        Of the sweeps that read an input, the one with the most arithmetic hides the wait best.
        """
        works = {other: self._work_and_inputs(other) for other in self.sweeps}
        for node, axes in works[sweep][1].items():
            readers = [other for other, (_, inputs) in works.items() if node in inputs]
            if sweep is max(readers, key=lambda other: works[other][0]):
                yield node, axes, len(readers) > 1

    def _work_and_inputs(self, sweep: Sweep) -> tuple[int, dict[Node, Axes]]:
        """Its operations for each vector, and the inputs that vary along all its loops."""
        earlier = self.held - {store.node for store in sweep.stores}
        computed = [node for node, _ in self.evaluated(sweep, earlier) if node in self._inside - earlier]
        inputs = {
            operand: axes
            for node in (*computed, *sweep.reductions)
            for operand, axes in self._loops.reads[node]
            if operand not in self._inside and node.kind != "gather" and set(wide(axes)) == set(sweep.axes)
        }
        return sum(operations(node.kind) for node in computed), inputs
