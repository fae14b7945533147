"""Emitting the steps of one task, on its share of the rows and columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from shapewise.dialects.elements import I32
from shapewise.dialects.glue import ConcatOp
from shapewise.dialects.products import QuantizeOp
from shapewise.lowering.fusion.anatomy import Anatomy
from shapewise.lowering.fusion.axes import Axes, Axis, Extent, Space
from shapewise.lowering.fusion.body import Body, Known, Lanes, monoid
from shapewise.lowering.fusion.nodes import Node
from shapewise.lowering.fusion.splits import reduced_axis
from shapewise.lowering.fusion.steps import Step, Store, Sweep, is_short
from shapewise.lowering.kernels.ports import line_through
from shapewise.lowering.kernels.product.activations import quantize_row, quantized_words
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.copying import store_interleaved
from shapewise.lowering.loops.indices import Size, identical, product, static
from shapewise.lowering.loops.lanes import across_lanes
from shapewise.lowering.loops.pointwise import narrow, widen
from shapewise.lowering.loops.staging import Rows
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View, row_major

_SUMS = 4  # running side by side, to hide the adder's latency
_TERMS_ALONG, _TERMS_ACROSS = 4096, 256  # longer sums go in two levels, to bound the rounding error


class Share(NamedTuple):
    """The granules of a space that a task has."""

    first: Size
    count: Size
    most: int
    """A bound on the count."""
    scattered: Callable[[Size], Size] | None = None
    """An expert's rows do not lie together. This gives the number of each."""


class Range(NamedTuple):
    """What a run has of one axis."""

    start: Size
    size: Size
    place: Size = 0
    """Where that lies in scratch."""


Point = dict[Axis, Size]


class Task:
    def __init__(
        self, values: Values, anatomy: Anatomy, given: Mapping[Node, View], shares: dict[Space, Share]
    ) -> None:
        """`given` has the views of inputs that are no values of the function."""
        self.b, self.values, self.anatomy, self.shares = values.b, values, anatomy, shares
        self.outputs: dict[Node, View] = {}
        self.rows: dict[Node, Rows] = {}
        """The task's rows of what a product reads."""
        self._in_memory = dict(given)
        self._held: dict[Node, View] = {}
        self._ranges: dict[Axis, Range] = {}
        self._nodes = set(anatomy.nodes)

    def branched(self) -> "Task":
        """For steps that only some tasks take."""
        other = Task(self.values, self.anatomy, self._in_memory, dict(self.shares))
        other.outputs, other.rows, other._held = dict(self.outputs), dict(self.rows), dict(self._held)
        return other

    def join(self, other: "Task") -> None:
        self.shares |= other.shares
        self.outputs |= other.outputs

    def size_of(self, axis: Axis) -> Size:
        return axis.node.shape_in(self.values.shapes)[axis.index]

    def run(self, steps: Sequence[Step], multiply: Callable[["Task", Node], View] | None = None) -> None:
        """`multiply` gives the sums of a product, for all the task's rows at once."""
        for is_product, together in groupby(
            steps, lambda step: isinstance(step, Node) and step.kind == "product"
        ):
            if is_product:
                for node in together:
                    assert multiply and isinstance(node, Node)
                    self._hold_sums(node, multiply(self, node))
                continue
            with self._each_run():
                for step in together:
                    self._sweep(step) if isinstance(step, Sweep) else self._quantize(step)

    @contextmanager
    def _each_run(self) -> Iterator[None]:
        """Cuts the task's share into boxes."""
        with ExitStack() as loops:
            for space, share in self.shares.items():
                first, count, place = loops.enter_context(self._runs(space, share))
                for axis in space.axes:
                    self._ranges[axis] = self._range(space, axis, first, count, place)
            yield

    def _granules(self, space: Space, extent: Extent) -> Size:
        return self.b.max(1, space.in_granules(extent, self.size_of))

    @contextmanager
    def _runs(self, space: Space, share: Share) -> Iterator[Range]:
        b = self.b
        if share.scattered:
            with b.loop(0, share.count) as i:
                yield Range(share.scattered(i), 1, i)
        elif space.is_one_run:
            yield Range(share.first, share.count)
        else:
            period, end = self._granules(space, space.period), share.first + share.count
            with b.loop(share.first // period, (end - 1) // period + 1) as number:
                start = b.max(share.first, number * period)
                yield Range(
                    start,
                    b.clamp(b.min(end, (number + 1) * period) - start, 0, share.most),
                    start - share.first,
                )

    def _range(self, space: Space, axis: Axis, first: Size, count: Size, place: Size) -> Range:
        if axis.role == "inner":
            return Range(0, self.size_of(axis))
        if not space.ends_at(axis.extent):
            first %= self._granules(space, axis.extent)
        if axis.role == "outer":
            return Range(first // self._granules(space, axis.unit), 1)
        scale = space.scale(axis)
        return Range(first * scale, count * scale, place * scale)

    def _range_of(self, axis: Axis) -> Range:
        return Range(0, self.size_of(axis)) if axis.role == "inner" else self._ranges[axis]

    def _bound(self, axis: Axis) -> int:
        if axis.role == "moving" and axis.space:
            return self.shares[axis.space].most * axis.space.scale(axis)
        return 1 if axis.role == "outer" else self.b.range(self.size_of(axis)).high

    def _scratch(self, node: Node, order: Sequence[Axis]) -> View:
        """Room for the task's share of a node, with its axes in this order in memory."""
        axes = self.anatomy.loops.axes[node]
        in_order = node in self.anatomy.steps.in_order or node.kind == "concat"
        stored = [axis for axis in (axes if in_order else order) if axis and axis in axes]
        bounds = [self._bound(axis) for axis in stored]
        buffer = scratch(self.b, "held", max(1, static(product(bounds))), element=node.element)
        strides = {axis: stride for axis, stride in zip(stored, row_major(bounds)) if axis.role != "outer"}
        view = replace(
            buffer, shape=node.shape_in(self.values.shapes), strides=tuple(strides.get(a, 0) for a in axes)
        )  # type: ignore[arg-type]
        if in_order and axes:
            length = self._bound(axes[-1]) if axes[-1] else 1
            self.rows[node] = lambda row: buffer.window((row * length,), view.shape[-1:])
        return view

    def _hold_sums(self, node: Node, sums: View) -> None:
        batch, matrix, columns = self.anatomy.rows_and_columns(node)
        shape, rows = node.shape_in(self.values.shapes), len(batch) + len(matrix)
        strides = [stride * sums.strides[0] for stride in row_major(shape[:rows])] + [sums.strides[1]] * len(
            columns
        )
        kept = (
            0 if axis and axis.role == "outer" else s
            for axis, s in zip(self.anatomy.loops.axes[node], strides)
        )
        self._held[node] = replace(sums, shape=shape, strides=tuple(kept))
        self.rows[node] = lambda row: sums[row].window((), shape[-1:])

    def _placed(self, node: Node, view: View) -> View:
        """A view of scratch, moved so that the coordinates of the present run fall in it."""
        for axis, stride in zip(self.anatomy.loops.axes[node], view.strides):
            if axis and axis.role == "moving":
                start, _, place = self._ranges[axis]
                view = replace(view, offset=view.offset + (place - start) * stride)
        return view

    def _body(self) -> Body:
        held = {node: self._placed(node, view) for node, view in self._held.items()}
        return Body(self.values, self._nodes, self._in_memory | held)

    @contextmanager
    def _each(self, axes: Sequence[Axis | None], point: Point | None = None) -> Iterator[Point]:
        point = dict(point or {})
        with ExitStack() as loops:
            for axis in filter(None, axes):
                start, size, _ = self._range_of(axis)
                point[axis] = start + loops.enter_context(self.b.loop(0, size))
            yield point

    def _vectors(
        self, lane: Axis | None, point: Point, part: Range | None = None
    ) -> Iterator[tuple[Point, Size]]:
        if lane is None:
            yield point, 1
            return
        start, size, _ = part or self._range_of(lane)
        for at, count in self.b.tiles(size, self.b.lanes):
            yield point | {lane: start + at}, count

    def _sweep(self, sweep: Sweep) -> None:
        *outer, lane = sweep.axes or [None]
        body, steps = self._body(), self.anatomy.steps
        new = [*sweep.reductions, *(store.into for store in sweep.stores if store.into in steps.held)]
        for node in new:
            if node not in self._held:
                self._held[node] = self._scratch(node, sweep.axes)
        emitter = _SweepEmitter(
            self, body, sweep, {node: self._placed(node, self._held[node]) for node in new}
        )
        along = [node for node in sweep.reductions if reduced_axis(self.anatomy.loops, node) is lane]
        across = [node for node in sweep.reductions if node not in along]
        for node in across:
            emitter.start_across(node)
        if lane and along:
            with self._each(outer) as point:
                emitter.reduce_along(point, along, across)
        elif outer and not across and is_short(outer[-1], self.b.lanes) and outer[-1].role == "inner":
            with self._each(outer[:-1]) as point:
                for at, count in self._vectors(lane, point):
                    emitter.short_rows(at, count, outer[-1])
        else:
            with self._each(outer) as point:
                for at, count in self._vectors(lane, point):
                    emitter.vector(at, count, across)
        self._in_memory |= {
            s.into: self.outputs[s.into]
            for s in sweep.stores
            if s.into in self.outputs and s.into not in self.anatomy.splits
        }

    def _quantize(self, node: Node) -> None:
        assert isinstance(node.op, QuantizeOp)
        *leading, last = self.anatomy.loops.axes[node]
        layout, source = node.op.layout, self._body().view(node.operands[0])
        start, size, _ = (
            self._range_of(last) if last and last.role == "moving" else Range(0, layout.padded_depth)
        )
        results = [self.outputs[node]] if node in self.outputs else []
        if node in self.anatomy.steps.held:
            bounds = [self._bound(axis) if axis else 1 for axis in leading]
            words = scratch(self.b, "quantized", *bounds, quantized_words(layout), element=I32)
            strides = (0 if a and a.role == "outer" else s for a, s in zip([*leading, None], words.strides))
            results.append(self._placed(node, replace(words, strides=tuple(strides))))
            self.rows[node] = replace(
                words, shape=(product(bounds), words.shape[-1]), strides=(words.shape[-1], 1)
            ).__getitem__
        with self._each(leading) as point:
            row = _coordinates(tuple(leading), point)
            for out in results:
                quantize_row(
                    self.b, source[row], out[row], layout, start // layout.block, size // layout.block
                )


def _coordinates(axes: Axes, point: Point) -> tuple[Size, ...]:
    return tuple(point.get(axis, 0) if axis else 0 for axis in axes)


class _SweepEmitter:
    def __init__(self, task: Task, body: Body, sweep: Sweep, held: dict[Node, View]) -> None:
        self.task, self.b, self.body, self.sweep, self.held = task, task.b, body, sweep, held
        self.loops, self.lane = task.anatomy.loops, sweep.axes[-1] if sweep.axes else None
        self._recent: dict[Node, View] = {}
        """Of a long sum across rows, the part since it was last added to the total."""

    def _lanes(self, axes: Axes, point: Point, count: Size) -> Lanes:
        return Lanes(
            _coordinates(axes, point),
            axes.index(self.lane) if self.lane and self.lane in axes else None,
            count,
        )

    def _line(self, view: View, axes: Axes, point: Point) -> View:
        lanes = self._lanes(axes, point, 1)
        return line_through(view, lanes.point, lanes.axis)

    def _destinations(self, store: Store) -> list[View]:
        into = store.into
        is_copy = store.node is into and into in self.body.views
        views = [
            view for view in (None if is_copy else self.held.get(into), self.task.outputs.get(into)) if view
        ]
        if isinstance(into.op, ConcatOp):
            corner: list[Size] = [0] * len(into.shape)
            corner[into.op.axis] = sum(self.body.shape(part)[into.op.axis] for part in store.after)
            return [view.window(corner, view.shape) for view in views]
        return views

    def _results(self, point: Point, count: Size, known: Known) -> list[tuple[Store, View, Vec]]:
        """All are computed before any is stored."""
        return [
            (
                store,
                view,
                narrow(
                    self.body.get(store.node, self._lanes(store.axes, point, count), known),
                    store.into.element,
                ),
            )
            for store in self.sweep.stores
            for view in self._destinations(store)
        ]

    def _term(self, reduction: Node, point: Point, count: Size, known: Known) -> Vec:
        source, axes = self.loops.reads[reduction][0]
        return self.body.get(source, self._lanes(axes, point, count), known)

    def vector(self, point: Point, count: Size, across: Sequence[Node]) -> Known:
        known: Known = {}
        for store, view, vec in self._results(point, count, known):
            self._line(view, store.axes, point).store(0, vec, count)
        for node in across:
            self._add_across(node, point, count, self._term(node, point, count, known))
        return known

    def short_rows(self, point: Point, count: Size, short: Axis) -> None:
        """A vector of rows, a column at a time. Dense rows are stored whole, once all their columns are known."""
        waiting: list[tuple[View, View]] = []
        with self.task._each([short], point) as inner:
            for store, view, vec in self._results(inner, count, {}):
                line, step = self._line(view, store.axes, inner), view.strides[store.axes.index(short)]
                if identical(step, 1) and identical(line.strides[0], short.size):
                    columns = scratch(self.b, "columns", short.size, self.b.lanes, element=vec.element)
                    columns[inner[short]].store(0, vec)
                    waiting.append((self._line(view, store.axes, point), columns))
                else:
                    line.store(0, vec, count)
        for line, columns in waiting:
            store_interleaved(line, [columns[index].raw(0) for index in range(short.size)], count)

    def reduce_along(self, point: Point, along: Sequence[Node], across: Sequence[Node]) -> None:
        """One row. The order of its sums depends on nothing but its length."""
        assert self.lane
        b, (first, size, _) = self.b, self.task._range_of(self.lane)
        monoids = {node: monoid(b, node) for node in along}
        totals = {node: Variable(neutral) for node, (neutral, _) in monoids.items()}
        with b.loop(0, size, _TERMS_ALONG) as start:
            ways = min(_SUMS, max(1, -(-b.range(size).high // b.lanes)))
            parts = {node: [Variable(neutral) for _ in range(ways)] for node, (neutral, _) in monoids.items()}
            for at, count in self.task._vectors(
                self.lane, point, Range(first + start, b.min(_TERMS_ALONG, size - start))
            ):
                known = self.vector(at, count, across)
                for node, (neutral, combine) in monoids.items():
                    term = self._term(node, at, count, known)
                    term = (
                        term if identical(count, b.lanes) else (b.lane_numbers() < count).where(term, neutral)
                    )
                    # The sums take turns by rotating, which costs no copy of the body.
                    oldest, *others = (part.value for part in parts[node])
                    for part, following in zip(parts[node], [*others, combine(oldest, term)]):
                        part.value = following
            for node, (_, combine) in monoids.items():
                sums = [part.value for part in parts[node]]
                while len(sums) > 1:  # in pairs from the end, where the latest are
                    sums = sums[: len(sums) % 2] + list(
                        map(combine, sums[len(sums) % 2 :: 2], sums[len(sums) % 2 + 1 :: 2])
                    )
                is_only = b.range(size).high <= _TERMS_ALONG
                totals[node].value = sums[0] if is_only else combine(totals[node].value, sums[0])
        for node, (_, combine) in monoids.items():
            total = narrow(across_lanes(totals[node].value, combine), node.element)
            self._line(self.held[node], self.loops.axes[node], point).store(0, total, 1)

    def start_across(self, node: Node) -> None:
        """Its running results lie in scratch, so that the terms can be read in the order of memory."""
        axis, axes = reduced_axis(self.loops, node), self.loops.axes[node]
        assert axis
        views = [self.held[node]]
        if node.kind == "reduce_sum" and node.element.is_float and self.task._bound(axis) > 2 * _TERMS_ACROSS:
            rows = self.task.rows.get(node)
            views.append(
                self._recent.setdefault(
                    node, self.task._placed(node, self.task._scratch(node, self.sweep.axes))
                )
            )
            self.task.rows |= {node: rows} if rows else {}
        with self.task._each([own for own in self.sweep.axes[:-1] if own is not axis]) as point:
            for at, count in self.task._vectors(self.lane, point):
                for view in views:
                    self._line(view, axes, at).store(0, narrow(monoid(self.b, node)[0], node.element), count)

    def _add_across(self, node: Node, point: Point, count: Size, term: Vec) -> None:
        b, (neutral, combine), axes = self.b, monoid(self.b, node), self.loops.axes[node]

        def add(view: View, term: Vec) -> Vec:
            line = self._line(view, axes, point)
            line.store(
                0,
                narrow(total := combine(widen(line.raw(0, count), node.element), term), node.element),
                count,
            )
            return total

        total = add(self._recent.get(node, self.held[node]), term)
        if node in self._recent and (axis := reduced_axis(self.loops, node)):
            start, size, _ = self.task._range_of(axis)
            done = point[axis] - start + 1
            with b.when(b.equal(done % _TERMS_ACROSS, 0) | (done >= size)):
                add(self.held[node], total)
                self._line(self._recent[node], axes, point).store(0, neutral, count)
