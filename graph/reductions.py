"""NumPy's reductions, over any axes. Floats are summed in f32."""

import math
from typing import Any

import numpy as np

from shapewise.dialects.elements import BOOL, F32, I64, U8, U64, Element
from shapewise.dialects.pointwise import ReduceOp
from shapewise.graph.pointwise import astype, elementwise, where
from shapewise.graph.shapes import axes_of, moveaxis, reshape, squeeze
from shapewise.graph.tensor import Tensor, implements


def _axes(x: Tensor, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else axes_of(x, axis)


def reduced(kind: str, x: Tensor, axis: Any, keepdims: bool, element: Element) -> Tensor:
    """`sw.reduce` takes the last axis, so each in turn is moved there."""
    axes = _axes(x, axis)
    for one in sorted(axes, reverse=True):
        x = moveaxis(x.graph.add(ReduceOp, moveaxis(x, one, -1), kind=kind, dtype=element), -1, one)
    return astype(x if keepdims else squeeze(x, axes), element)


@implements(np.sum)
def total(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    if dtype is not None:
        a = astype(a, dtype)
    elif not a.element.is_float:
        a = astype(a, U64 if a.element.kind == "unsigned" else I64)
    return astype(reduced("sum", a, axis, keepdims, F32 if a.element.is_float else a.element), a.element)


def _float_result(a: Tensor, dtype: Any) -> Any:
    return dtype or (a.element if a.element.is_float else F32)


def _count(a: Tensor, axis: Any) -> Any:
    return math.prod(a.shape[one] for one in _axes(a, axis))


@implements(np.mean)
def mean(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    sums = reduced("sum", a if a.element.is_float else astype(a, F32), axis, keepdims, F32)
    return astype(sums / _count(a, axis), _float_result(a, dtype))


@implements(np.var)
def variance(
    a: Tensor, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Tensor:
    centred = astype(a, F32) - mean(a, axis, F32, keepdims=True)
    squares = total(centred * centred, axis, keepdims=keepdims)
    return astype(squares / (_count(a, axis) - ddof), _float_result(a, dtype))


@implements(np.std)
def deviation(
    a: Tensor, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Tensor:
    root = elementwise("sqrt", variance(a, axis, F32, ddof=ddof, keepdims=keepdims))
    return astype(root, _float_result(a, dtype))


@implements(np.max, np.amax)
def greatest(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    if _count(a, axis) == 0:
        raise a.graph.error("an axis of size 0 has no greatest or least element")
    return (
        any_of(a, axis, keepdims=keepdims)
        if a.element is BOOL
        else reduced("max", a, axis, keepdims, a.element)
    )


@implements(np.min, np.amin)
def least(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    mirror = "neg" if a.element.is_float else "not"
    return elementwise(mirror, greatest(elementwise(mirror, a), axis, keepdims=keepdims))


@implements(np.any)
def any_of(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return astype(reduced("max", astype(astype(a, BOOL), U8), axis, keepdims, U8), BOOL)


@implements(np.all)
def all_of(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    return ~any_of(~astype(a, BOOL), axis, keepdims=keepdims)


@implements(np.argmax)
def argmax(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    if axis is None:
        return reshape(argmax(reshape(a, -1), 0), [1] * a.ndim * keepdims)
    size = a.shape[(axis := axes_of(a, axis)[0])]
    positions = reshape(a.graph.iota(0, size), (size, *[1] * (a.ndim - 1 - axis)))
    is_greatest = (a == greatest(a, axis, keepdims=True)) | (a != a)
    return least(where(is_greatest, positions, size), axis, keepdims=keepdims)
