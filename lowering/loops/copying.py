"""Going through arrays element by element, and moving vectors to and from rows that are only a few wide."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shapewise.dialects.panels import ceil_div
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, identical, product
from shapewise.lowering.loops.lanes import pick
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View

_ELEMENTS_PER_TASK = 8192


def element_work(operations: float) -> int:
    """What an element costs, in the multiply-adds that the thread pool counts in."""
    return 8 + int(operations)


def elements_per_task(operations: float) -> int:
    """Few enough to stay in the first cache and, if each is costly, to give every thread some."""
    return max(512, min(_ELEMENTS_PER_TASK, 16 * _ELEMENTS_PER_TASK // element_work(operations))) // 64 * 64


def merged(views: Sequence[View]) -> list[View]:
    """Views of one shape, with as few axes as all of them allow, and at least one."""
    axes: list[tuple[Size, list[Size]]] = []
    for axis, size in enumerate(views[0].shape):
        strides = [view.strides[axis] for view in views]
        if identical(size, 1):
            continue
        if axes and all(identical(outer, size * inner) for outer, inner in zip(axes[-1][1], strides)):
            axes[-1] = (axes[-1][0] * size, strides)
        else:
            axes.append((size, strides))
    axes = axes or [(1, [1 for _ in views])]
    shape = tuple(size for size, _ in axes)
    return [replace(view, shape=shape, strides=tuple(s[i] for _, s in axes)) for i, view in enumerate(views)]


def each_vector(
    b: Builder, kernel: str, views: Sequence[View], operations: float, threads: int
) -> Iterator[tuple[list[View], Size]]:
    """A kernel over views of one shape. Yields the line of each from a vector on, and the vector's count."""
    views = merged(views)
    *rows, width = views[0].shape
    count, span = product(rows), max(1, min(b.range(width).high, elements_per_task(operations)))
    height = max(1, elements_per_task(operations) // span)
    work = b.min(count, height) * b.min(width, span) * element_work(operations)
    with (
        b.parallel(kernel, (ceil_div(count, height), ceil_div(width, span)), threads, work) as (
            down,
            across,
        ),
        b.loop(down * height, b.min((down + 1) * height, count)) as row,
    ):
        lines = [view[b.unravel(row, rows)].after(across * span) for view in views]
        for at, lanes in b.tiles(b.min(span, width - across * span), b.lanes):
            yield [line.window((at,), (b.lanes,)) for line in lines], lanes


def copy(b: Builder, source: View | None, out: View, kernel: str = "copy") -> None:
    """Without a source, it writes zeros."""
    for (into, line), count in each_vector(b, kernel, [out, source or out], 0, 1):
        into.store(0, load_spaced(line, count if source else 0), count)


def load_spaced(line: View, count: Size) -> Vec:
    """Elements that lie close together are picked from whole vectors, which is quicker than one by one."""
    lanes, stride = line.b.lanes, line.strides[0]
    if not isinstance(stride, int) or not 2 <= stride <= lanes // 2 or line.b.range(count).high < stride:
        return line.raw(0, count)
    dense, span = replace(line, shape=(lanes * stride,), strides=(1,)), (count - 1) * stride + 1
    starts = list(range(0, lanes * stride, lanes))
    if identical(count, lanes):
        starts[-1] -= stride - 1  # so that the last load is whole too
    places = [lane * stride for lane in range(lanes)]
    vectors = [dense.raw(start, span - start) for start in starts]
    return pick(vectors, [(at // lanes, at - starts[at // lanes]) for at in places])


def store_interleaved(line: View, columns: Sequence[Vec], count: Size) -> None:
    """Dense rows from the start of the line. Each vector holds one column of `count` rows."""
    lanes, width = line.b.lanes, len(columns)
    dense = replace(line, shape=(lanes * width,), strides=(1,))
    for start in range(0, lanes * width, lanes):
        vector = pick(columns, [(at % width, at // width) for at in range(start, start + lanes)])
        dense.store(start, vector, count * width - start)
