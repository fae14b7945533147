"""One task of a kernel: its share of the rows and columns, and where its values lie."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shapewise.dialects.elements import I32
from shapewise.lowering.fusion.anatomy import Anatomy
from shapewise.lowering.fusion.axes import Axes, Axis, Extent, Space, wide
from shapewise.lowering.fusion.body import Body
from shapewise.lowering.fusion.nodes import Node
from shapewise.lowering.kernels.product.activations import quantized_words
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.indices import Size, product, static
from shapewise.lowering.loops.staging import Rows
from shapewise.lowering.loops.views import View, row_major

Point = dict[Axis, Size]


class Share(NamedTuple):
    """The granules of a space that a task has."""

    first: Size
    size: Size
    most: int
    """A bound on the size."""
    scattered: Callable[[Size], Size] | None = None
    """An expert's rows do not lie together. This gives the number of each."""


class Stretch(NamedTuple):
    """What one run has of a space, or of an axis."""

    start: Size
    size: Size
    place: Size = 0
    """Where that lies in scratch."""


def coordinates(axes: Axes, point: Point) -> tuple[Size, ...]:
    return tuple(point.get(axis, 0) if axis else 0 for axis in axes)


@dataclass
class Task:
    values: Values
    anatomy: Anatomy
    in_memory: dict[Node, View]
    """Inputs that are no values of the function, and the outputs that it has written so far."""
    outputs: dict[Node, View]
    shares: dict[Space, Share] = field(default_factory=dict)
    held: dict[Node, View] = field(default_factory=dict)
    rows: dict[Node, Rows] = field(default_factory=dict)
    """The held values that a product reads, by the task's rows."""
    _stretches: dict[Axis, Stretch] = field(default_factory=dict)

    def given(self, space: Space, share: Share, partials: Mapping[Node, View]) -> Task:
        """A copy that knows its share of one more space."""
        shares, outputs = {**self.shares, space: share}, {**self.outputs, **partials}
        return Task(
            self.values, self.anatomy, dict(self.in_memory), outputs, shares, dict(self.held), dict(self.rows)
        )

    def size_of(self, axis: Axis) -> Size:
        return axis.size_in(self.values.shapes)

    def stretch(self, axis: Axis) -> Stretch:
        return Stretch(0, self.size_of(axis)) if axis.role == "inner" else self._stretches[axis]

    def bound(self, axis: Axis) -> int:
        """The most that it has of an axis."""
        if axis.role == "moving" and axis.space:
            return self.shares[axis.space].most * axis.scale
        return 1 if axis.role == "outer" else static(self.values.b.range(self.size_of(axis)).high)

    @contextmanager
    def each_run(self) -> Iterator[None]:
        """Cuts the task's share into runs, each of which is a box in every value."""
        with ExitStack() as loops:
            for space, share in self.shares.items():
                run = loops.enter_context(self._runs(space, share))
                self._stretches |= {a: self._of_axis(space, a, run) for a in space.axes if a.role != "inner"}
            yield

    @contextmanager
    def _runs(self, space: Space, share: Share) -> Iterator[Stretch]:
        b = self.values.b
        if share.scattered:
            with b.loop(0, share.size) as row:
                yield Stretch(share.scattered(row), 1, row)
        elif space.is_one_run:
            yield Stretch(share.first, share.size)
        else:
            period, end = self._granules(space, space.period), share.first + share.size
            with b.loop(share.first // period, (end - 1) // period + 1) as number:
                start = b.max(share.first, number * period)
                size = b.clamp(b.min(end, (number + 1) * period) - start, 0, share.most)
                yield Stretch(start, size, start - share.first)

    def _granules(self, space: Space, extent: Extent) -> Size:
        return self.values.b.max(1, space.in_granules(extent, self.size_of))

    def _of_axis(self, space: Space, axis: Axis, run: Stretch) -> Stretch:
        start = run.start if space.ends_at(axis.extent) else run.start % self._granules(space, axis.extent)
        if axis.role == "outer":
            return Stretch(start // self._granules(space, axis.unit), 1)
        return Stretch(start * axis.scale, run.size * axis.scale, run.place * axis.scale)

    @contextmanager
    def each_point(self, axes: Sequence[Axis], around: Point | None = None) -> Iterator[Point]:
        """Loops over what the present run has of these axes."""
        point = dict(around or {})
        with ExitStack() as loops:
            for axis in axes:
                start, size, _ = self.stretch(axis)
                point[axis] = start + loops.enter_context(self.values.b.loop(0, size))
            yield point

    def room_for(self, node: Node, order: Sequence[Axis]) -> View:
        """Scratch for the task's share of a node, with its axes in this order in memory."""
        own = wide(self.anatomy.loops.axes[node])
        stored = [axis for axis in order if axis in own]
        bounds = [self.bound(axis) for axis in stored]
        buffer = scratch(self.values.b, "held", max(1, static(product(bounds))), element=node.element)
        return self._as_node(node, buffer, dict(zip(stored, row_major(bounds))))

    def hold(self, node: Node, order: Sequence[Axis]) -> None:
        axes = self.anatomy.loops.axes[node]
        if node not in self.anatomy.steps.in_order and node.kind != "concat":
            self.held[node] = self.room_for(node, order)
            return
        view = self.held[node] = self.room_for(node, wide(axes))
        length = product(map(self.bound, wide(axes[-1:])))
        self.rows[node] = lambda row: replace(view, shape=(length,), strides=(1,), offset=row * length)

    def hold_rows(self, node: Node, matrix: View, row_axes: int) -> None:
        """A node whose first axes, flattened, are the rows of a matrix in scratch."""
        shape, axes = node.shape_in(self.values.shapes), self.anatomy.loops.axes[node]
        strides = [*(stride * matrix.strides[0] for stride in row_major(shape[:row_axes])), matrix.strides[1]]
        self.held[node] = self._as_node(node, matrix, {a: stride for a, stride in zip(axes, strides) if a})
        self.rows[node] = lambda row: matrix[row]

    def hold_quantized(self, node: Node) -> None:
        *leading, _ = self.anatomy.loops.axes[node]
        rows = static(product(map(self.bound, wide(leading))))
        words = scratch(self.values.b, "quantized", rows, quantized_words(node.op.layout), element=I32)
        self.hold_rows(node, words, len(leading))

    def _as_node(self, node: Node, buffer: View, strides: Mapping[Axis, Size]) -> View:
        axes = self.anatomy.loops.axes[node]
        own = tuple(strides[axis] if axis and axis.role != "outer" else 0 for axis in axes)
        return replace(buffer, shape=node.shape_in(self.values.shapes), strides=own)

    def placed(self, node: Node, view: View) -> View:
        """A view of scratch, moved so that the coordinates of the present run fall in it."""
        for axis, stride in zip(self.anatomy.loops.axes[node], view.strides):
            if axis and axis.role == "moving":
                start, _, place = self._stretches[axis]
                view = replace(view, offset=view.offset + (place - start) * stride)
        return view

    def body(self) -> Body:
        held = {node: self.placed(node, view) for node, view in self.held.items()}
        return Body(self.values, self.anatomy.loops.axes, self.in_memory | held)
