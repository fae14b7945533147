"""Where attention meets its epilogue, without knowing it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View


@dataclass(frozen=True)
class Sink:
    """Takes the results of a kernel, a vector at a time. Giving the same lanes twice does no harm."""

    b: Builder
    shape: tuple[Size, ...]
    view: View | None
    """The plain destination; None if an epilogue follows."""
    epilogue: Callable[[Sequence[Size], int, Size, Vec], None] | None = None

    def store(self, point: Sequence[Size], axis: int, count: Size, vector: Vec) -> None:
        """An f32 vector, whose first `count` lanes run along `axis` from `point`."""
        if self.epilogue:
            self.epilogue(point, axis, count, vector)
        elif self.view:
            line_through(self.view, point, axis).store(0, vector, count)


def line_through(view: View, point: Sequence[Size], axis: int | None) -> View:
    """The elements from a point on, along one axis. Without an axis, that one element over and over."""
    if axis is None or not point:
        return View(view.b, view.buffer, view.element, (view.b.lanes,), (0,), view[point].offset)
    return View(
        view.b, view.buffer, view.element, (view.shape[axis],), (view.strides[axis],), view[point].offset
    )
