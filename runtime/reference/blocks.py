"""Working a block at a time, so that no operand is ever widened to float64 whole."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shapewise.dialects.elements import Array

BLOCK = 1 << 20
"""The most elements in a temporary."""

Index: TypeAlias = tuple[slice, ...]
Load: TypeAlias = Callable[[Index], Array]
"""Gives a block of an operand, in float64."""


class Piece(NamedTuple):
    """A part of an op's result. Whatever no block covers is zero."""

    where: Any
    values: Array
    sums: Array
    """The sum of the absolute products behind each value."""


def spans(size: int, step: int) -> list[slice]:
    step = max(1, step)
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def tiles(shape: tuple[int, ...], weight: int = 1) -> Iterator[Index]:
    """Cover a shape, each cell of which stands for `weight` elements."""
    if 0 not in shape:
        inner = [max(1, weight) * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        yield from product(*(spans(size, BLOCK // cells) for size, cells in zip(shape, inner)))


def positions(span: slice) -> Array:
    return np.arange(span.start, span.stop)


def take(array: Array, index: Index) -> Array:
    """The block of an array that broadcasts, by NumPy's rule, to the shape being indexed."""
    own = index[len(index) - array.ndim :]
    return np.asarray(
        array[tuple(slice(None) if size == 1 else span for size, span in zip(array.shape, own))]
    )


def loader(array: Array) -> Load:
    return lambda index: take(array, index).astype(np.float64)


def multiply(a: Load, b: Load, shape: tuple[int, ...], depth: int) -> Iterator[Piece]:
    """a `[..., M, K]` times b `[..., N, K]` transposed, whose result has the given shape."""
    *batch, rows, columns = shape
    depth_step = max(1, min(depth, BLOCK))
    column_step = max(1, min(columns, BLOCK // depth_step))
    row_step = max(1, min(rows, BLOCK // max(depth_step, column_step)))
    weight = max(row_step * column_step, max(row_step, column_step) * depth_step)
    for outer in tiles(tuple(batch), weight):
        for n, m in product(spans(columns, column_step), spans(rows, row_step)):
            where = (*outer, m, n)
            values, sums = np.zeros((2, *(span.stop - span.start for span in where)))
            for k in spans(depth, depth_step):
                left, right = a((*outer, m, k)), b((*outer, n, k)).swapaxes(-1, -2)
                values += left @ right
                sums += np.abs(left) @ np.abs(right)
            yield Piece(where, values, sums)


def largest(array: Array) -> float:
    """The largest absolute value that is finite."""
    found = 0.0
    for index in tiles(array.shape):
        block = np.abs(loader(array)(index))
        found = max(found, float(np.max(block, initial=0, where=np.isfinite(block))))
    return found
