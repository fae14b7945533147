"""The tiles of one task: its share of the rows and the columns, and its steps.

A moving axis is a range that runs on past the axis's end. With 3 heads of 64 columns, a task that has the
columns from 32 to 160 has that range of the head's axis too, cut at 64: `%column floordiv 64` is the head.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from typing import NamedTuple

from xdsl.ir import SSAValue

from shapewise.dialects.elements import I32
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Formula, Index, atom_of, ravel
from shapewise.dialects.tile.types import axes_of
from shapewise.lowering.fusion.anatomy import Anatomy
from shapewise.lowering.fusion.axes import Axes, Axis, Extent, Space, amount, in_task, wide
from shapewise.lowering.fusion.body import Body, Point
from shapewise.lowering.fusion.nodes import Node
from shapewise.lowering.fusion.steps import Step, Store, Sweep
from shapewise.lowering.kernels.product.activations import quantized_words
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.indices import identical
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.kernels import Kernels, formula

Place = Callable[[Point], Formula]
"""Gives the subscript of a point."""
_BYTES_AHEAD, _MOST_ROWS_AHEAD = 16384, 64


class Share(NamedTuple):
    """Up to `most` granules of a space, from `start` on in the stretch of `length` that begins at `base`."""

    base: Index
    start: Index
    length: Index
    most: int
    scattered: Callable[[Index], Index] | None = None
    """An expert's rows do not lie together. This gives the number of each."""


class Task(Body):
    def __init__(self, t: Kernels, values: Values, anatomy: Anatomy, given: dict[Node, View]) -> None:
        """`given` are inputs that are no values of the function."""
        super().__init__(t, values, anatomy.loops.axes, dict(given))
        self.anatomy = anatomy
        self.outputs: dict[Node, View] = {}
        self.partials: dict[Node, Place] = {}
        """Where it writes its part of each split reduction."""
        self.shares: dict[Space, Share] = {}
        self._ranges: dict[object, Formula] = {}
        self._scratch: dict[Node, Place] = {}
        self._moving: dict[Space | None, Axis] = {}
        """Those of the present sweep."""

    def given(self, space: Space, share: Share, partials: Mapping[Node, Place]) -> Task:
        """A copy that knows its share of one more space."""
        task = copy(self)
        task.views, task.held, task._ranges = dict(self.views), dict(self.held), dict(self._ranges)
        task.shares, task.partials = {**self.shares, space: share}, {**self.partials, **partials}
        return task

    def size_of(self, axis: Axis) -> Index:
        return formula(axis.size_in(self.values.shapes))

    def _granules(self, space: Space, extent: Extent) -> Index:
        return space.in_granules(extent, self.size_of)

    def share_range(self, space: Space, scale: int) -> Formula:
        """Its share of a space, with so many indices to a granule."""
        if (space, scale) not in self._ranges:
            share = self.shares[space]
            cut = 0 if space.is_one_run or share.scattered else self._granules(space, space.period) * scale
            self._ranges[space, scale] = self.t.range(
                self._name(space), share.start * scale, share.length * scale, share.most * scale, cut=cut
            )
        return self._ranges[space, scale]

    def range_of(self, axis: Axis) -> Formula:
        if axis.role == "moving" and axis.space:
            return self.share_range(axis.space, axis.scale)
        if axis not in self._ranges:
            self._ranges[axis] = self.t.range(self._name(axis.space), 0, self.size_of(axis))
        return self._ranges[axis]

    def _name(self, space: Space | None) -> str:
        if space is None:
            return "inner"
        return "row" if space is self.anatomy.rows else "column"

    def ranges_of(self, axes: Iterable[Axis | None]) -> list[Formula]:
        return [self.range_of(axis) for axis in wide(axes) if axis.role != "outer"]

    def point(self, axes: Axes) -> Point:
        return tuple(self.range_of(axis) if axis and axis.role != "outer" else 0 for axis in axes)

    def axes_read(self, node: Node | None, place: int, operand: Node) -> Axes:
        loops = self.anatomy.loops
        return loops.reads[node][place][1] if node else loops.axes[operand]

    def load(self, node: Node, point: Point) -> Tile:
        return self.t.read(self.view(node), point, node.name)

    def in_whole(self, axis: Axis | None, index: Index) -> Index:
        if not axis or not axis.space or axis.role == "inner":
            return index
        space, share, moving = axis.space, self.shares[axis.space], self._moving.get(axis.space)
        period, extent = (self._granules(space, extent) for extent in (space.period, axis.extent))
        passed: Index = 0
        """The granules of the stretch that lie before the present run."""
        if share.scattered and moving:
            first = share.scattered(index if axis.role == "moving" else self.range_of(moving))
        else:
            if moving and not space.is_one_run:
                passed = self.range_of(moving) // (period * moving.scale) * period
            first = share.base + passed
        if not space.ends_at(axis.extent):
            is_at_start = extent == period and not share.scattered
            is_at_start &= not space.is_one_run or amount(space.aligned_to) == amount(space.period)
            first = 0 if is_at_start else first % extent
        if axis.role == "outer":
            return first // self._granules(space, axis.unit)
        return first if share.scattered else index + (first - passed) * axis.scale

    def run(self, steps: Sequence[Step], multiply: Callable[[Task, Node], None] | None = None) -> None:
        for place, step in enumerate(steps):
            self.known = {}
            if isinstance(step, Sweep):
                alike = (x for x in steps[place + 1 :] if isinstance(x, Sweep) and x.axes == step.axes)
                self._sweep(step, next(alike, None))
            elif step.kind == "product" and multiply:
                multiply(self, step)
            else:
                self._quantize(step)

    def _begin(self, axes: Iterable[Axis | None]) -> list[Formula]:
        self._moving = {axis.space: axis for axis in wide(axes) if axis.role == "moving"}
        self.t.lanes_last(*(ranges := self.ranges_of(axes)))
        return ranges

    def _sweep(self, sweep: Sweep, following: Sweep | None) -> None:
        """Its own results count as held only after it. `following` is the next with the same loops."""
        t, loops, ranges = self.t, self.anatomy.loops, self._begin(sweep.axes)
        self._prefetch(sweep)
        if following:
            self._prefetch_results(following)
        held = [self._store(store) for store in sweep.stores]
        for node in sweep.reductions:
            axes = loops.source_axes(node)
            term = self.operand(node, 0, self.point(axes)).to(node.element)
            kind, over = node.kind.removeprefix("reduce_"), self.range_of(wide(axes)[-1])
            total = t.reduce(kind, term, over, node.name, ranges)
            if node in self.anatomy.steps.joined:
                held.append((node, total))
            else:
                self._keep(node, total, [axis for axis in sweep.axes if axis is not axes[-1]])
        for node, tile in filter(None, held):
            self._hold(node, tile, sweep)
        for store in sweep.stores:
            if store.into in self.outputs:
                self.views[store.into] = self.outputs[store.into]

    def _store(self, store: Store) -> tuple[Node, Tile] | None:
        """Returns what is left to hold."""
        t, node, point = self.t, store.into, self.point(store.axes)
        tile = self.get(store.node, point, store.axes)
        if node.kind == "concat":
            offset = sum(self.shape(part)[node.op.axis] for part in store.after)
            point = tuple(at + offset if axis == node.op.axis else at for axis, at in enumerate(point))
        if node in self.partials:
            t.store(tile, self.partials[node](self.in_memory(store.axes, point)))
        elif node in self.outputs:
            t.write(tile, self.outputs[node], self.in_memory(store.axes, point))
        if node not in self.anatomy.steps.held:
            return None
        if node.kind != "concat":
            return None if node in self.held else (node, tile)
        t.store(tile, self._scratch_for(node)(point))
        return None

    def _hold(self, node: Node, tile: Tile, sweep: Sweep) -> None:
        if node in self.anatomy.steps.joined:
            self.t.store(tile, self._scratch_for(node)(self.point(self.anatomy.loops.axes[node])))
        else:
            self._keep(node, self.t.hold(tile, node.name, self.ranges_of(sweep.axes)), sweep.axes)

    def _keep(self, node: Node, tile: Tile, order: Sequence[Axis]) -> None:
        axes = self.anatomy.loops.axes[node]
        places = [axes.index(axis) for axis in order if axis.role != "outer"]
        self.read_from(node, tile, lambda point: [point[place] for place in places])

    def read_from(self, node: Node, tile: Tile, indices: Callable[[Point], list[Index]]) -> None:
        """From now on the node is this held tile, at the indices that each of its points gives."""
        own = [(axis,) for axis in tile.axes]

        def read(point: Point) -> Tile:
            at = indices(point)
            is_same = [axes_of(x) if isinstance(x, SSAValue) else None for x in map(atom_of, at)] == own
            return tile if is_same else self.t.load(tile[at], node.name)

        self.held[node] = read

    def _scratch_for(self, node: Node) -> Place:
        """Row-major and with one axis if a reshape joins some of its own."""
        if node not in self.held:
            t, axes = self.t, self.anatomy.loops.axes[node]
            places = [place for place, _ in in_task(axes)]
            ranges = self.ranges_of(axes)
            bounds = [axes_of(index.atom)[0].bound or 0 for index in ranges]
            is_flat = node in self.anatomy.steps.joined
            layout = [t.range("flat", 0, math.prod(bounds))] if is_flat else ranges
            tile = t.scratch(layout, node.element, node.name)

            def indices(point: Point) -> list[Index]:
                own = [point[place] for place in places]
                return [_flat_index(own, ranges, bounds)] if is_flat else own

            self._scratch[node] = lambda point: tile[indices(point)]
            self.read_from(node, tile, indices)
        return self._scratch[node]

    def _prefetch(self, sweep: Sweep) -> None:
        """Large inputs, moved on to what is read soon. Hardware alone fetches too late beside arithmetic."""
        lane = sweep.lane
        for node, axes, is_read_again in self.anatomy.steps.streamed(sweep) if lane else ():
            view, point = self.view(node), list(self.in_memory(axes, self.point(axes)))
            if not self._is_streamed(view, axes, sweep):
                continue
            along, distance = lane, _BYTES_AHEAD // view.element.size
            row = next((axis for axis in sweep.axes[-2::-1] if axis in axes), None)
            if row and lane and (is_read_again or lane.role == "moving"):
                rows = self._bound(row) if is_read_again else ceil_div(distance, self._bound(lane))
                along, distance = row, min(rows, _MOST_ROWS_AHEAD)
            point[axes.index(along)] += distance
            self.t.prefetch(self.t.memory(view)[point], ordered=True)

    def _prefetch_results(self, sweep: Sweep) -> None:
        """A store must first read its line, which the sweep before can ask for."""
        for store in sweep.stores:
            view = self.outputs.get(store.into)
            if view and store.into.kind != "concat" and self._is_streamed(view, store.axes, sweep):
                point = self.in_memory(store.axes, self.point(store.axes))
                self.t.prefetch(self.t.memory(view)[point], ordered=True)

    def _is_streamed(self, view: View, axes: Axes, sweep: Sweep) -> bool:
        """Whether it is large, and lies along the sweep's lanes."""
        lane = sweep.lane
        return (
            view.is_large
            and lane is not None
            and lane in axes
            and identical(view.strides[axes.index(lane)], 1)
        )

    def _bound(self, axis: Axis) -> int:
        return 1 if axis.role == "outer" else axes_of(self.range_of(axis).atom)[0].bound or _MOST_ROWS_AHEAD

    def _quantize(self, node: Node) -> None:
        t, axes, layout = self.t, self.anatomy.loops.axes[node], node.op.layout
        rows, last = self._begin(axes), axes[-1]
        along = rows.pop() if last else t.range("column", 0, 1)
        point = self.point(axes)
        source = self.operand(node, 0, point)
        at = self.in_whole(last, along.first if last and last.role == "moving" else 0)
        if node in self.outputs:
            row_starts = t.memory(self.outputs[node])[*self.in_memory(axes, point)[:-1], 0]
            t.quantize(source, row_starts, along, at, layout)
        if node in self.anatomy.steps.held:
            words = t.scratch([*rows, t.range("word", 0, quantized_words(layout))], I32, "quantized")
            t.quantize(source, words[*rows, 0], along, at, layout)
            places = [place for place, _ in in_task(axes[:-1])]
            self.read_from(node, words, lambda point: [*(point[place] for place in places), point[-1]])


def _flat_index(indices: Sequence[Index], ranges: Sequence[Formula], bounds: Sequence[int]) -> Index:
    """Only the first of a row-major tile's ranges, or its last, may start anywhere but at 0."""
    starts = [0 if index.atom.owner.clause()[0] == 0 else index.first for index in ranges]
    return ravel([at - start for at, start in zip(indices, starts)], bounds)
