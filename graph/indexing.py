"""`x[...]`: slices, new axes, integers and arrays of ids, by NumPy's rules."""

import math
import operator
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from shapewise.dialects.elements import INTEGERS
from shapewise.dialects.glue import GatherOp, SliceOp
from shapewise.dialects.sizes import Dim
from shapewise.graph.pointwise import tensor_in, where
from shapewise.graph.shapes import arange, axes_of, concatenate, full, moveaxis, reshape, steps_between
from shapewise.graph.tensor import Size, Tensor, implements, symbol_of

_ALL = slice(None)


@implements(operator.getitem)
def index(x: Tensor, key: Any) -> Tensor:
    given = key if isinstance(key, tuple) else (key,)
    items = _one_for_each_axis(x, [_item(x.graph, item) for item in given])
    x = _sliced(x, [_window(x, axis, i) for axis, i in enumerate(i for i in items if i is not None)])
    sizes = iter(x.shape)
    kept = [(item, 1 if item is None else next(sizes)) for item in items]
    kept = [(item, size) for item, size in kept if not isinstance(item, int | Size)]
    x = reshape(x, [size for _, size in kept])
    ids = {axis: item for axis, (item, _) in enumerate(kept) if isinstance(item, Tensor)}
    if not ids:
        return x
    result = _gathered(moveaxis(x, list(ids), range(len(ids))), list(ids.values()))
    # The ids' axes stay in place unless a slice stands between them; integers count as ids.
    places = [at for at, item in enumerate(given) if not isinstance(item, slice | None) and item is not ...]
    rank, first = result.ndim - x.ndim + len(ids), min(ids) if places[-1] - places[0] < len(places) else 0
    return moveaxis(result, range(rank), range(first, first + rank))


def _item(graph: Any, item: Any) -> Any:
    if item is ... or isinstance(item, slice | Size | None):
        return item
    if isinstance(item, Integral) and not isinstance(item, bool):
        return int(item)
    if (ids := tensor_in(graph, item)).element not in INTEGERS:
        raise graph.error(f"an index must hold integers, not {ids.element}; for a mask, use numpy.where")
    return ids


def _one_for_each_axis(x: Tensor, items: list[Any]) -> list[Any]:
    ellipses = [at for at, item in enumerate(items) if item is ...]
    missing = x.ndim - sum(item is not None for item in items) + len(ellipses)
    if missing < 0 or len(ellipses) > 1:
        raise x.graph.error(f"too many indices for an array of shape {list(x.shape)}")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[_ALL] * missing, *items[at + 1 :]]


def _window(x: Tensor, axis: int, item: Any) -> tuple[Dim, Dim, int]:
    """The start, length and step on one axis. Without a call at hand, bounds are checked and not clamped."""
    size, at_least = x.shape[axis], x.graph.sizes.at_least

    def position(bound: Any) -> Dim:
        is_natural = at_least(bound, 0)
        is_from_end = at_least(0, bound) if is_natural is None else not is_natural
        return size + bound if is_from_end else bound

    def clamped(bound: Any, low: Dim, high: Dim) -> Dim:
        place = position(bound)
        if at_least(place, low) is False:
            return low
        return high if at_least(high, place) is False else place

    if isinstance(item, Tensor):
        return 0, size, 1
    if not isinstance(item, slice):
        if isinstance(size, int) and isinstance(item, int) and not -size <= item < size:
            raise x.graph.error(f"index {item} is out of range for axis {axis}, which has size {size}")
        return position(item), 1, 1
    bounds, step = (item.start, item.stop), 1 if item.step is None else item.step
    if (
        not all(isinstance(b, Integral | Size | None) for b in bounds)
        or not isinstance(step, Integral)
        or not step
    ):
        raise x.graph.error(
            "a slice takes integers and sizes, and a step that is not 0; "
            "for a traced start, index with start + numpy.arange(length)"
        )
    if not any(isinstance(n, Size) for n in (size, *bounds)):
        span = range(size)[item]
        return (span.start, len(span), span.step) if span else (0, 0, 1)
    ends = (0, size) if int(step) > 0 else (size - 1, -1)
    limits = ends if int(step) > 0 else ends[::-1]
    start, stop = (end if bound is None else clamped(bound, *limits) for bound, end in zip(bounds, ends))
    length = steps_between(start, stop, step)
    return (0, 0, 1) if symbol_of(length) == 0 else (start, length, int(step))


def _sliced(x: Tensor, windows: list[tuple[Dim, Dim, int]]) -> Tensor:
    offsets, shape, steps = [], [], []
    for axis, (start, length, step) in enumerate(windows):
        from_end = start - x.shape[axis]
        if isinstance(start, Size) and not (isinstance(from_end, int) and from_end < 0):
            # A slice's offset is a constant, so this one is a gather. A negative id must not wrap around.
            ids = arange(start, start + length * step, step, like=x)
            x = take(x, where(ids < 0, x.shape[axis], ids), axis)
            x, start, length, step = x, 0, x.shape[axis], 1
        offsets.append(from_end if isinstance(start, Size) else int(start))
        shape.append(length)
        steps.append(step)
    shape = list(map(symbol_of, shape))
    if tuple(shape) == x.symbols and set(steps) <= {1}:
        return x
    named = {
        "offsets": tuple(offsets) if any(offsets) else None,
        "steps": tuple(steps) if set(steps) != {1} else None,
    }
    takes_the_rest = all(
        isinstance(length, int) or (step == 1 and length == size - offset)
        for size, offset, length, step in zip(x.symbols, offsets, shape, steps)
    )
    return (x.graph.add if takes_the_rest else x.graph.add_sized)(SliceOp, x, shape=tuple(shape), **named)


def assigned(x: Tensor, key: Any, value: Any) -> Tensor:
    """What x is after `x[key] = value`, for a key of integers and slices."""
    items = _one_for_each_axis(
        x, [_item(x.graph, item) for item in (key if isinstance(key, tuple) else (key,))]
    )
    windows = [_window(x, axis, item) for axis, item in enumerate(i for i in items if i is not None)]
    part = full(index(x, key).shape, value, x.dtype, like=x)
    return _with_part(x, windows, reshape(part, [length for _, length, _ in windows]), 0)


def _with_part(x: Tensor, windows: list[tuple[Dim, Dim, int]], part: Tensor, axis: int) -> Tensor:
    """The windows before `axis` have been cut out of x already."""
    if axis == x.ndim:
        return part
    (start, length, step), size = windows[axis], x.shape[axis]

    def cut(*window: Any) -> Tensor:
        return _sliced(x, [window if i == axis else (0, n, 1) for i, n in enumerate(x.shape)])

    band = _with_part(cut(start, length, step), windows, part, axis + 1)
    if step == 1:
        around = ((0, start, 1), (start + length, size - start - length, 1))
        before, after = ([cut(*window)] if symbol_of(window[1]) != 0 else [] for window in around)
        return concatenate([*before, band, *after], axis)
    if length == 0:
        return x
    apart = x.graph.iota(0, size) - start
    numbers = apart // step
    is_inside = (apart % step == 0) & (numbers >= 0) & (numbers < length)
    spread = take(band, where(is_inside, numbers, 0), axis)
    return where(reshape(is_inside, (size, *[1] * (x.ndim - 1 - axis))), spread, x)


def _gathered(table: Tensor, ids: Sequence[Tensor]) -> Tensor:
    """`table[*ids]`. Looking an id up among its axis's positions checks it, and wraps a negative one."""
    graph, leading = table.graph, table.shape[: len(ids)]
    flat = ids[0]
    if len(ids) > 1:
        flat, *others = (graph.add(GatherOp, graph.iota(0, n), i) for n, i in zip(leading, ids))
        for size, position in zip(leading[1:], others):
            flat = flat * size + position
        table = reshape(table, (math.prod(leading), *table.shape[len(ids) :]))
    return graph.add(GatherOp, table, flat)


@implements(np.take)
def take(a: Tensor, indices: Any, axis: int | None = None) -> Tensor:
    if axis is None:
        return index(reshape(a, -1), (indices,))
    return index(a, (*[_ALL] * axes_of(a, axis)[0], indices))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Tensor:
    x = arr if isinstance(arr, Tensor) else tensor_in(indices.graph, arr)
    grid = [reshape(x.graph.iota(0, n), (n, *[1] * (x.ndim - 1 - i))) for i, n in enumerate(x.shape)]
    grid[axes_of(x, axis)[0]] = indices
    return index(x, tuple(grid))


@implements(np.split)
def split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    (axis,), cuts = axes_of(ary, axis), indices_or_sections
    if isinstance(cuts, Integral):
        size, count = ary.shape[axis], int(cuts)
        if count < 1 or (isinstance(size, int) and size % count):
            raise ary.graph.error(f"an axis of size {size} cannot be split into {count} equal parts")
        parts = reshape(ary, (*ary.shape[:axis], count, size // count, *ary.shape[axis + 1 :]))
        if isinstance(size, Size):  # the reshape checks that it divides
            return [take(parts, number, axis) for number in range(count)]
        cuts = [size // count * number for number in range(1, count)]
    return [index(ary, (*[_ALL] * axis, slice(*bounds))) for bounds in pairwise([None, *cuts, None])]


@implements(np.flip)
def flip(m: Tensor, axis: Any = None) -> Tensor:
    axes = range(m.ndim) if axis is None else axes_of(m, axis)
    return index(m, tuple(slice(None, None, -1) if i in axes else _ALL for i in range(m.ndim)))
