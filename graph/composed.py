"""NumPy's functions that are a few lines of its other ones."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from shapewise.dialects.elements import BOOL, computed_in
from shapewise.graph.indexing import take
from shapewise.graph.pointwise import alike, astype, elementwise, tensor_in, where
from shapewise.graph.shapes import axes_of, concatenate, listed, moveaxis
from shapewise.graph.tensor import RULES, Tensor, graph_of, implements


@implements(np.logaddexp)
def _logaddexp(*operands: Any) -> Tensor:
    given = alike(*operands, to_float=True)
    a, b = (astype(x, computed_in(x.element)) for x in given)
    gap = where(a == b, 0, abs(a - b))  # of equal infinities too
    return astype(elementwise("max", a, b) + np.log1p(np.exp(-gap)), given[0].element)


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    a = tensor_in(graph_of(a, prepend, append), a)
    if not isinstance(n, Integral) or n < 0:
        raise a.graph.error(f"diff takes an order that is not negative, not {n!r}")
    (axis,) = axes_of(a, axis)
    edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
    parts = alike(*(x for x in (prepend, a, append) if x is not None and (n or x is a)))
    a = moveaxis(concatenate([x if x.ndim else np.broadcast_to(x, edge) for x in parts], axis), axis, 0)
    for _ in range(n):
        a = a[1:] != a[:-1] if a.element is BOOL else a[1:] - a[:-1]
    return moveaxis(a, 0, axis)


@implements(np.roll)
def _roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    shifts, axes = listed(shift), listed(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise a.graph.error("roll needs one shift, or one for each axis")
    for by, one in zip(shifts * len(axes) if len(shifts) == 1 else shifts, axes * len(shifts)):
        size = a.shape[one := axes_of(a, one)[0]]
        if isinstance(by, Integral) and isinstance(size, int):
            a = concatenate(np.split(a, [-int(by) % max(size, 1)], one)[::-1], one)
        else:
            a = take(a, (a.graph.iota(0, size) - by) % size, one)
    return a


@implements(np.diagonal)
def _diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    a = moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    places = a.graph.iota(0, np.minimum(*a.shape[-2:]))
    return a[..., places, places]


@implements(np.trace)
def _trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return _diagonal(a, offset, axis1, axis2).sum(-1)


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    graph = graph_of(a, b)
    a, b = tensor_in(graph, a), tensor_in(graph, b)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, Integral) else axes
    of_a, of_b = axes_of(a, pair[0]), axes_of(b, pair[1])
    summed = [a.shape[axis] for axis in of_a]
    if summed != [b.shape[axis] for axis in of_b]:
        raise graph.error(f"tensordot: axes {of_a} of {list(a.shape)} are unlike {of_b} of {list(b.shape)}")
    a, b = moveaxis(a, of_a, range(-len(summed), 0)), moveaxis(b, of_b, range(len(summed)))
    rows, columns, depth = a.shape[: a.ndim - len(summed)], b.shape[len(summed) :], math.prod(summed)
    return (a.reshape(*rows, depth) @ b.reshape(depth, math.prod(columns))).reshape((*rows, *columns))


@implements(np.linalg.norm)
def _norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    element = x.element if x.element.is_float else np.float64
    x = astype(x, computed_in(x.element) if x.element.is_float else element)
    axes = tuple(range(x.ndim)) if axis is None else axes_of(x, axis)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        result = np.sqrt((x * x).sum(axes, keepdims=True))
    elif len(axes) == 1 and ord in (np.inf, -np.inf):
        result = (np.max if ord > 0 else np.min)(abs(x), axes, keepdims=True)
    elif len(axes) == 1 and isinstance(ord, int | float):
        result = (abs(x) ** ord if ord else x != 0).sum(axes, keepdims=True) ** (1 / (ord or 1))
    elif len(axes) == 2 and ord in (1, -1, np.inf, -np.inf):
        sums = abs(x).sum(axes[abs(ord) != 1], keepdims=True)
        result = (np.max if ord > 0 else np.min)(sums, axes, keepdims=True)
    else:
        raise x.graph.error(f"the norm of order {ord!r} over {len(axes)} axes cannot be traced")
    return astype(result if keepdims else result.squeeze(axes), element)


RULES[np.outer] = lambda a, b: np.ravel(a)[:, None] * np.ravel(b)
