"""Matrices that NumPy worked out from positions while tracing, turned back into ops on indices.

A mask such as `np.tri(n)`, or a distance such as `abs(i[:, None] - i)`, has one number on each diagonal, so
it is a function of `column - row`. As ops it takes no memory, and a kernel can see which keys it hides.
"""

from typing import Any

import numpy as np

from shapewise.dialects.elements import BOOL, I32, Array, Element
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.graph.constants import element_named

_LEAST_SIDE = 128
_LARGEST_DISTANCE = 2**24


def unless_banded(graph: Any, value: Any, element: Element | None = None) -> Any:
    """The value, or a tensor for it if it is a mask or a distance."""
    if type(value) is not np.ndarray or value.ndim < 2 or min(value.shape[-2:]) < _LEAST_SIDE:
        return value
    rows, columns = value.shape[-2:]
    if value.size != rows * columns or value.dtype.char not in "?efdilq":
        return value
    matrix = value.reshape(rows, columns)
    diagonals, bits = np.concatenate([matrix[:0:-1, 0], matrix[0]]), matrix.view(f"u{value.itemsize}")
    element = element or element_named(value.dtype)
    build = _mask if _is_mask(diagonals, element) else _distance if _is_distance(diagonals) else None
    if not build or (bits[1:, 1:] != bits[:-1, :-1]).any():
        return value
    row = graph.iota(0, rows).reshape((*value.shape[:-2], rows, 1))
    return build(graph, diagonals, row, graph.iota(0, columns), element)


def _changes(diagonals: Array) -> Array:
    bits = diagonals.view(f"u{diagonals.itemsize}")
    return np.flatnonzero(bits[1:] != bits[:-1]) + 1


def _is_mask(diagonals: Array, element: Element) -> bool:
    """Whether it holds one number on a band of diagonals and another off it."""
    changes = _changes(diagonals)
    is_band = len(changes) == 1 or (len(changes) == 2 and not len(_changes(diagonals[[0, -1]])))
    return is_band and (element is BOOL or element.is_float)


def _mask(graph: Any, diagonals: Array, row: Any, column: Any, element: Element) -> Any:
    apart, changes = column - row, _changes(diagonals)
    first, *end = (int(change) - (row.size - 1) for change in changes)
    is_on = (apart >= first) & (apart < end[0]) if end else apart >= first
    on, off = diagonals[[changes[0], 0]]
    if element is BOOL and bool(on) != bool(off):
        return is_on if on else ~is_on
    sides = (graph.literal(number.item(), element, False) for number in (on, off))
    return graph.add(ElementwiseOp, is_on, *sides, kind="where", dtype=element)


def _is_distance(diagonals: Array) -> bool:
    """Whether they are whole numbers that lie on a line, with at most two bends. -0 is no whole number."""
    if diagonals.dtype == bool or not (np.abs(diagonals.astype(float)) < _LARGEST_DISTANCE).all():
        return False
    whole = diagonals.astype(np.int32)
    is_whole = whole.astype(diagonals.dtype).tobytes() == diagonals.tobytes()
    return bool(is_whole and np.diff(whole).any() and np.count_nonzero(np.diff(whole, 2)) <= 2)


def _distance(graph: Any, diagonals: Array, row: Any, column: Any, element: Element) -> Any:
    """In i32, which any CPU makes floats of quickly. A sum that wraps on the way still ends right."""
    whole, number = diagonals.astype(np.int32), column.astype(I32) - (row - (row.size - 1)).astype(I32)
    total, bends = number * int(whole[1] - whole[0]) + int(whole[0]), np.diff(whole, 2)
    for place in np.flatnonzero(bends).tolist():
        total = total + np.maximum(number - (place + 1), 0) * int(bends[place])
    return total.astype(element)
