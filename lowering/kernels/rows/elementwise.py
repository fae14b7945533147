"""Kernels that touch each element once: arithmetic, copies and fills."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shapewise.dialects.panels import ceil_div
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, identical
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View

_ELEMENTS_PER_TASK = 8192
_WORK_PER_ELEMENT = 8


def _merged(views: Sequence[View]) -> list[View]:
    """The views with as few axes as all of them allow, and at least two."""
    axes: list[tuple[Size, list[Size]]] = []
    for axis, size in enumerate(views[0].shape):
        strides = [view.strides[axis] for view in views]
        if axes and all(identical(outer, size * inner) for outer, inner in zip(axes[-1][1], strides)):
            axes[-1] = (axes[-1][0] * size, strides)
        elif not identical(size, 1):
            axes.append((size, strides))
    while len(axes) < 2:
        axes.insert(0, (1, [1 for _ in views]))
    shape = tuple(size for size, _ in axes)
    return [replace(view, shape=shape, strides=tuple(s[i] for _, s in axes)) for i, view in enumerate(views)]


def _for_each_vector(
    b: Builder,
    kernel: str,
    views: Sequence[View],
    threads: int,
    visit: Callable[[list[View], Size, Size], None],
) -> None:
    views = _merged(views)
    *outer, rows, columns = views[0].shape
    span = max(1, min(b.range(columns).high, _ELEMENTS_PER_TASK))
    height = max(1, _ELEMENTS_PER_TASK // span) if isinstance(columns, int) else 1
    grid = (*outer, ceil_div(rows, height), ceil_div(columns, span))
    work = b.min(rows, height) * b.min(columns, span) * _WORK_PER_ELEMENT
    with b.parallel(kernel, grid, threads, work) as (*point, row_block, column_block):
        first, start = row_block * height, column_block * span
        with b.loop(first, b.min(first + height, rows)) as row:
            lines = [view[(*point, row)].after(start) for view in views]
            for at, count in b.tiles(b.min(span, columns - start), b.lanes):
                visit(lines, at, count)


def elementwise(
    b: Builder, operation: Callable[[Vec, Vec], Vec], x: View, y: View, out: View, threads: int
) -> None:
    def visit(lines: list[View], at: Size, count: Size) -> None:
        lines[0].store(
            at, operation(lines[1].load_broadcast(at, count), lines[2].load_broadcast(at, count)), count
        )

    _for_each_vector(b, "elementwise", [out, x.broadcast(out.shape), y.broadcast(out.shape)], threads, visit)


def copy(b: Builder, source: View, out: View, kernel: str = "copy") -> None:
    def visit(lines: list[View], at: Size, count: Size) -> None:
        lines[0].store(at, lines[1].raw(at, count), count)

    _for_each_vector(b, kernel, [out, source], 1, visit)


def fill_with_zeros(b: Builder, out: View) -> None:
    def visit(lines: list[View], at: Size, count: Size) -> None:
        lines[0].store(at, lines[0].raw(at, count=0), count)

    _for_each_vector(b, "fill", [out], 1, visit)
