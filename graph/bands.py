"""Masks that NumPy worked out while tracing, as from `np.tri(n)`, turned back into comparisons of indices.

They then take no memory, and a kernel can see which keys they hide.
"""

from typing import Any

import numpy as np

from shapewise.dialects.elements import BOOL, Element
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.graph.constants import element_named

_LEAST_SIDE = 128


def unless_banded(graph: Any, value: Any, element: Element | None = None) -> Any:
    """The value, or a tensor for it if it holds one number on a band of diagonals and another off it."""
    if type(value) is not np.ndarray or value.ndim < 2 or min(value.shape[-2:]) < _LEAST_SIDE:
        return value
    rows, columns = value.shape[-2:]
    if value.size != rows * columns or value.dtype.name not in ("bool", "float16", "float32", "float64"):
        return value
    element = element or element_named(value.dtype)
    matrix = value.reshape(rows, columns)
    bits = matrix.view(f"u{value.itemsize}")
    diagonals = np.concatenate([bits[:0:-1, 0], bits[0]])
    changes = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1 - (rows - 1)
    if not 1 <= len(changes) <= 2 or len(np.unique(diagonals)) > 2 or (bits[1:, 1:] != bits[:-1, :-1]).any():
        return value
    apart = graph.iota(0, columns) - graph.iota(0, rows).reshape((*value.shape[:-2], rows, 1))
    is_on = apart >= int(changes[0])
    is_on = is_on & (apart < int(changes[1])) if len(changes) == 2 else is_on
    on, off = diagonals[[changes[0] + rows - 1, 0]].view(value.dtype)
    if element is not BOOL and not element.is_float:
        return value
    if element is BOOL and bool(on) != bool(off):
        return is_on if on else ~is_on
    sides = (graph.literal(number.item(), element, False) for number in (on, off))
    return graph.add(ElementwiseOp, is_on, *sides, kind="where", dtype=element)
