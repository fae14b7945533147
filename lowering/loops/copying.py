"""Going through arrays element by element, and moving vectors to and from rows that are only a few wide."""

from collections.abc import Sequence
from dataclasses import replace

from shapewise.lowering.loops.indices import Size, identical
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
