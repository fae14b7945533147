"""Emitting the steps of a task. A sweep is a nest of loops that stores some values and reduces others."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from shapewise.dialects.panels import ceil_div
from shapewise.lowering.fusion.axes import Axes, Axis, wide
from shapewise.lowering.fusion.body import Known, Lanes, monoid
from shapewise.lowering.fusion.nodes import Node
from shapewise.lowering.fusion.steps import Step, Store, Sweep, is_short
from shapewise.lowering.fusion.task import Point, Stretch, Task, coordinates
from shapewise.lowering.kernels.ports import line_through
from shapewise.lowering.kernels.product.activations import quantize_row, quantized_words
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.copying import store_interleaved
from shapewise.lowering.loops.indices import Size, identical, product
from shapewise.lowering.loops.lanes import across_lanes
from shapewise.lowering.loops.pointwise import narrow, widen
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View

_SIBLINGS = 4  # reductions of one row that fit in half the registers
_TERMS_ALONG, _TERMS_ACROSS = 4096, 256  # longer sums go in two levels, to bound the rounding error
_BYTES_AHEAD, _MOST_ROWS_AHEAD = 16384, 64


def run_steps(
    task: Task, steps: Sequence[Step], multiply: Callable[[Task, Node], None] | None = None
) -> None:
    """A product takes all the task's rows at once. The steps between two products go run by run."""
    for node, others in groupby(steps, _as_product):
        if node and multiply:
            multiply(task, node)
            continue
        with task.each_run():
            for step in others:
                if isinstance(step, Sweep):
                    _SweepEmitter(task, step).emit()
                else:
                    _quantize(task, step)


def _as_product(step: Step) -> Node | None:
    return step if isinstance(step, Node) and step.kind == "product" else None


def _quantize(task: Task, node: Node) -> None:
    *leading, last = task.anatomy.loops.axes[node]
    layout, source = node.op.layout, task.body().view(node.operands[0])
    start, size, _ = task.stretch(last) if last and last.role == "moving" else Stretch(0, layout.padded_depth)
    results = [task.outputs[node]] if node in task.outputs else []
    if node in task.anatomy.steps.held:
        task.hold_quantized(node)
        results.append(task.placed(node, task.held[node]))
    with task.each_point(wide(leading)) as point:
        row = coordinates(tuple(leading), point)
        for out in results:
            words = replace(out[row], shape=(quantized_words(layout),), strides=(1,))
            quantize_row(out.b, source[row], words, layout, start // layout.block, size // layout.block)


class _SweepEmitter:
    def __init__(self, task: Task, sweep: Sweep) -> None:
        self.task, self.sweep, self.b, self.loops = task, sweep, task.values.b, task.anatomy.loops
        self.body = task.body()  # before this sweep's own results count as held
        self.lane = sweep.axes[-1] if sweep.axes else None
        self.along = [node for node in sweep.reductions if self.loops.reduced_axis(node) is self.lane]
        self.across = [node for node in sweep.reductions if node not in self.along]
        self.held: dict[Node, View] = {}
        for node in (*sweep.reductions, *(store.into for store in sweep.stores)):
            is_unwritten = node not in task.held
            if is_unwritten and node in task.anatomy.steps.held:
                task.hold(node, sweep.axes)
            if node in task.held and (is_unwritten or node.kind == "concat"):
                self.held[node] = task.placed(node, task.held[node])
        self.recent: dict[Node, View] = {}
        """Of a long sum across rows, the part since it was last added to the total."""
        self.ahead = list(self._inputs_ahead())

    def _inputs_ahead(self) -> Iterator[tuple[View, Axes]]:
        """Large inputs, moved on to what is read soon. Hardware alone fetches too late beside arithmetic."""
        if not self.lane:
            return
        b, task = self.b, self.task
        for node, axes, is_read_again in task.anatomy.steps.streamed(self.sweep):
            view = self.body.view(node)
            is_large = b.range(product(view.shape)).high * view.element.size > b.target.l2_bytes
            if not is_large or not identical(view.strides[axes.index(self.lane)], 1):
                continue
            distance: Size = _BYTES_AHEAD // view.element.size
            if row := next((axis for axis in self.sweep.axes[-2::-1] if axis in axes), None):
                rows = task.bound(row) if is_read_again else ceil_div(distance, max(1, task.bound(self.lane)))
                if is_read_again or self.lane.role == "moving":
                    distance = min(rows, _MOST_ROWS_AHEAD) * view.strides[axes.index(row)]
            yield replace(view, offset=view.offset + distance), axes

    def emit(self) -> None:
        task, outer = self.task, self.sweep.axes[:-1]
        for node in self.across:
            self._start_across(node)
        has_short_rows = bool(outer) and is_short(outer[-1], self.b.lanes) and outer[-1].role == "inner"
        short = outer.pop() if has_short_rows and not self.sweep.reductions else None
        with task.each_point(outer) as row:
            if self.along:
                self._reduce_along(row)
            else:
                for point, count in self._vectors(row):
                    if short:
                        self._short_rows(point, count, short)
                    else:
                        self._vector(point, count)
        for store in self.sweep.stores:
            if store.into in task.outputs and store.into not in task.anatomy.splits:
                task.in_memory[store.into] = task.outputs[store.into]

    def _vectors(self, row: Point, part: Stretch | None = None) -> Iterator[tuple[Point, Size]]:
        if self.lane is None:
            yield row, 1
            return
        start, size, _ = part or self.task.stretch(self.lane)
        for at, count in self.b.tiles(size, self.b.lanes):
            yield row | {self.lane: start + at}, count

    def _lanes(self, axes: Axes, point: Point, count: Size) -> Lanes:
        axis = axes.index(self.lane) if self.lane and self.lane in axes else None
        return Lanes(coordinates(axes, point), axis, count)

    def _line(self, view: View, axes: Axes, point: Point) -> View:
        lanes = self._lanes(axes, point, 1)
        return line_through(view, lanes.point, lanes.axis)

    def _destinations(self, store: Store) -> list[View]:
        views = [place[store.into] for place in (self.held, self.task.outputs) if store.into in place]
        if store.into.kind != "concat":
            return views
        axis = store.into.op.axis
        offset = sum(self.body.shape(part)[axis] for part in store.after)
        return [view.window([*[0] * axis, offset], view.shape) for view in views]

    def _results(self, point: Point, count: Size, known: Known) -> list[tuple[Axes, View, Vec]]:
        """All are computed before any is stored."""
        results = []
        for store in self.sweep.stores:
            vector = self.body.get(store.node, self._lanes(store.axes, point, count), known)
            results += [
                (store.axes, view, narrow(vector, store.into.element)) for view in self._destinations(store)
            ]
        return results

    def _term(self, reduction: Node, point: Point, count: Size, known: Known) -> Vec:
        lanes = self._lanes(self.loops.source_axes(reduction), point, count)
        return self.body.get(reduction.operands[0], lanes, known)

    def _vector(self, point: Point, count: Size) -> Known:
        known: Known = {}
        for view, axes in self.ahead:
            self._line(view, axes, point).prefetch(0, level=2)
        for axes, view, vector in self._results(point, count, known):
            self._line(view, axes, point).store(0, vector, count)
        for node in self.across:
            self._add_across(node, point, count, self._term(node, point, count, known))
        return known

    def _short_rows(self, rows: Point, count: Size, short: Axis) -> None:
        """A vector of rows, a column at a time. Dense rows are stored whole, once all columns are known."""
        waiting = []
        with self.task.each_point([short], rows) as point:
            for axes, view, vector in self._results(point, count, {}):
                line = self._line(view, axes, point)
                if identical(view.strides[axes.index(short)], 1) and identical(line.strides[0], short.size):
                    columns = scratch(self.b, "columns", short.size, self.b.lanes, element=vector.element)
                    columns[point[short]].store(0, vector)
                    waiting.append((self._line(view, axes, rows), columns))
                else:
                    line.store(0, vector, count)
        for line, columns in waiting:
            store_interleaved(line, [columns[index].raw(0) for index in range(short.size)], count)

    def _reduce_along(self, row: Point) -> None:
        """The order of a row's sums depends on nothing but its length."""
        assert self.lane
        b, (first, size, _) = self.b, self.task.stretch(self.lane)
        longest, monoids = b.range(size).high, {node: monoid(b, node) for node in self.along}
        # Several partial sums run side by side, to hide the adder's latency.
        ways = b.target.registers // (2 * _SIBLINGS) if ceil_div(longest, b.lanes) > 2 else 1
        totals = {node: Variable(neutral) for node, (neutral, _) in monoids.items()}
        with b.loop(0, size, _TERMS_ALONG) as start:
            parts = {node: [Variable(neutral) for _ in range(ways)] for node, (neutral, _) in monoids.items()}
            for point, count in self._vectors(row, Stretch(first + start, b.min(_TERMS_ALONG, size - start))):
                known = self._vector(point, count)
                for node, (neutral, combine) in monoids.items():
                    term = self._term(node, point, count, known)
                    if not identical(count, b.lanes):
                        term = (b.lane_numbers() < count).where(term, neutral)
                    # The sums take turns by rotating, which costs no copy of the body.
                    oldest, *others = (part.value for part in parts[node])
                    for part, following in zip(parts[node], [*others, combine(oldest, term)]):
                        part.value = following
            for node, (_, combine) in monoids.items():
                sums = [part.value for part in parts[node]]
                while len(sums) > 1:
                    sums = list(map(combine, sums[::2], sums[1::2]))
                totals[node].value = (
                    combine(totals[node].value, sums[0]) if longest > _TERMS_ALONG else sums[0]
                )
        for node, (_, combine) in monoids.items():
            total = narrow(across_lanes(totals[node].value, combine), node.element)
            self._line(self.held[node], self.loops.axes[node], row).store(0, total, 1)

    def _start_across(self, node: Node) -> None:
        """Its running results lie in scratch, so that the terms can be read in the order of memory."""
        task, reduced, views = self.task, self.loops.reduced_axis(node), [self.held[node]]
        assert reduced
        if node.kind == "reduce_sum" and node.element.is_float and task.bound(reduced) > 2 * _TERMS_ACROSS:
            self.recent[node] = task.placed(node, task.room_for(node, self.sweep.axes))
            views.append(self.recent[node])
        neutral = narrow(monoid(self.b, node)[0], node.element)
        with task.each_point([axis for axis in self.sweep.axes[:-1] if axis is not reduced]) as row:
            for point, count in self._vectors(row):
                for view in views:
                    self._line(view, self.loops.axes[node], point).store(0, neutral, count)

    def _add_across(self, node: Node, point: Point, count: Size, term: Vec) -> None:
        b, axes, reduced = self.b, self.loops.axes[node], self.loops.reduced_axis(node)
        neutral, combine = monoid(b, node)

        def add(view: View, term: Vec) -> Vec:
            line = self._line(view, axes, point)
            total = combine(widen(line.raw(0, count), node.element), term)
            line.store(0, narrow(total, node.element), count)
            return total

        total = add(self.recent.get(node, self.held[node]), term)
        if node in self.recent and reduced:
            start, size, _ = self.task.stretch(reduced)
            done = point[reduced] - start + 1
            with b.when(b.equal(done % _TERMS_ACROSS, 0) | (done >= size)):
                add(self.held[node], total)
                self._line(self.recent[node], axes, point).store(0, neutral, count)
