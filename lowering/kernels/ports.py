"""Where a product or attention meets the ops that are fused with it, without knowing them."""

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
    epilogue: Callable[[Sequence[Size], int, Size, Sequence[Vec]], None] | None = None

    def point(self, row: Size) -> list[Size]:
        """The leading coordinates of a row, given its number among all."""
        return self.b.unravel(row, self.shape[:-1])

    def store(self, point: Sequence[Size], axis: int, count: Size, *vectors: Vec) -> None:
        """One f32 vector for each result, whose first `count` lanes run along `axis` from `point`."""
        if self.epilogue:
            self.epilogue(point, axis % max(1, len(point)), count, vectors)
        elif self.view:
            line_through(self.view, point, axis).store(0, vectors[0], count)


@dataclass(frozen=True)
class Source:
    """Gives a kernel the rows of an operand."""

    shape: tuple[Size, ...]
    view: View | None
    """The operand in memory; None under a prologue."""
    write_row: Callable[[Size, View], None]
    """Takes a row's number among all, and writes it as f32 to a view of rank 1."""


def line_through(view: View, point: Sequence[Size], axis: int | None) -> View:
    """The elements from a point on, along one axis. Without an axis, that one element over and over."""
    if axis is None or not point:
        return View(view.b, view.buffer, view.element, (view.b.lanes,), (0,), view[point].offset)
    return View(
        view.b, view.buffer, view.element, (view.shape[axis],), (view.strides[axis],), view[point].offset
    )
