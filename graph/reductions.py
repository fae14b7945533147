"""NumPy's reductions and sorts, over any axes. Narrow floats are summed in f32."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from shapewise.dialects.elements import BOOL, F32, F64, I32, I64, U8, U32, U64, Element, computed_in
from shapewise.dialects.glue import GatherOp, ReshapeOp
from shapewise.dialects.pointwise import ArgsortOp, ReduceOp
from shapewise.graph.pointwise import astype, elementwise, where
from shapewise.graph.shapes import axes_of, made_by, moveaxis, reshape, squeeze
from shapewise.graph.tensor import Size, Tensor, implements


def _axes(x: Tensor, axis: Any) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else axes_of(x, axis)


def reduced(kind: str, x: Tensor, axis: Any, keepdims: bool, element: Element) -> Tensor:
    """`sw.reduce` takes the last axis, so each in turn is moved there."""
    axes = _axes(x, axis)
    for one in sorted(axes, reverse=True):
        x = moveaxis(x.graph.add(ReduceOp, moveaxis(x, one, -1), kind=kind, dtype=element), -1, one)
    return astype(x if keepdims else squeeze(x, axes), element)


def terms(a: Tensor, dtype: Any) -> Tensor:
    """In the type that NumPy sums them in."""
    if dtype is not None or a.element.is_float:
        return astype(a, a.element if dtype is None else dtype)
    return astype(a, U64 if a.element.kind == "unsigned" else I64)


@implements(np.sum)
def total(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    a = terms(a, dtype)
    if a.element is BOOL:
        return any_of(a, axis, keepdims=keepdims)
    return astype(reduced("sum", a, axis, keepdims, computed_in(a.element)), a.element)


def _float_result(a: Tensor, dtype: Any) -> Any:
    return dtype or (a.element if a.element.is_float else F64)


def _wide(a: Tensor, dtype: Any) -> Element:
    """What a mean or a variance is taken in."""
    return computed_in(a.element) if a.element.is_float and dtype not in (F64, np.float64, float) else F64


def _count(a: Tensor, axis: Any) -> Any:
    return math.prod(a.shape[one] for one in _axes(a, axis))


@implements(np.mean)
def mean(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    result = _mean_in(_wide(a, dtype), a, axis, keepdims, _float_result(a, dtype))
    if a.ndim - 1 in _axes(a, axis):  # NumPy too takes more care along the last axis
        a.graph.known["to subtract", result.value] = partial(_mean_in, F64, a, axis, keepdims, result.element)
    return result


def _mean_in(wide: Element, a: Tensor, axis: Any, keepdims: bool, dtype: Any) -> Tensor:
    sums = reduced("sum", astype(a, F64) if wide is F64 else a, axis, keepdims, wide)
    return astype(sums / _count(a, axis), dtype)


@implements(np.subtract)
def _subtract(a: Any, b: Any) -> Tensor:
    """A mean that is subtracted is summed in f64, or a row of equal values would be left with its error."""
    if isinstance(b, Tensor):
        _, source = made_by(b, ReshapeOp)
        if exact := b.graph.known.get(("to subtract", b.value)) or b.graph.known.get(
            ("to subtract", source.value)
        ):
            b = reshape(exact(), b.shape)
    return elementwise("sub", a, b)


@implements(np.var)
def variance(
    a: Tensor, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Tensor:
    wide = astype(a, _wide(a, dtype))
    centred = wide - _mean_in(F64, wide, axis, True, wide.element)
    squares = total(centred * centred, axis, keepdims=keepdims)
    freedom = _count(a, axis) - ddof
    divisor = max(freedom, 0) if isinstance(freedom, int | float) else np.maximum(freedom, 0)
    return astype(squares / divisor, _float_result(a, dtype))


@implements(np.std)
def deviation(
    a: Tensor, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False
) -> Tensor:
    root = elementwise("sqrt", variance(a, axis, _wide(a, dtype), ddof=ddof, keepdims=keepdims))
    return astype(root, _float_result(a, dtype))


@implements(np.max, np.amax)
def greatest(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    if a.graph.sizes.is_equal(_count(a, axis), 0):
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


def _position_of(extreme: Callable[..., Tensor], a: Tensor, axis: Any, keepdims: bool) -> Tensor:
    """The first place that holds the extreme, or a NaN."""
    if axis is None:
        first = _position_of(extreme, reshape(a, -1), 0, False)
        return reshape(first, (1,) * a.ndim) if keepdims else first
    (axis,) = axes_of(a, axis)
    size = a.shape[axis]
    positions = reshape(a.graph.iota(0, size), (size, *[1] * (a.ndim - 1 - axis)))
    is_extreme = (a == extreme(a, axis, keepdims=True)) | (a != a)
    return least(where(is_extreme, positions, size), axis, keepdims=keepdims)


@implements(np.argmax)
def argmax(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return _position_of(greatest, a, axis, keepdims)


@implements(np.argmin)
def argmin(a: Tensor, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    return _position_of(least, a, axis, keepdims)


def _along(a: Tensor, axis: int | None, of_rows: Callable[[Tensor], Tensor]) -> Tensor:
    """A function of the last axis, on another one. Without an axis, the array is flattened."""
    if axis is None or not a.ndim:
        return of_rows(reshape(a, -1))
    return moveaxis(of_rows(moveaxis(a, axis, -1)), -1, axis)


def _order(x: Tensor, descending: bool = False, first: int | None = None) -> Tensor:
    """`sw.argsort` takes 32 bits, so wider values are sorted by their low parts, then by their high ones."""
    if x.element is F64:
        high = astype(x, F32)
        middle = astype(rest := x - astype(high, F64), F32)
        order = _order(astype(rest - astype(middle, F64), F32), descending)
        order = _picked(order, _order(_picked(middle, order), descending))
        return _picked(order, _order(_picked(high, order), descending, first))
    if x.element.bits == 64:
        order = _order(astype(x, U32), descending)
        high = astype(_picked(x, order) // 2**32, U32 if x.element is U64 else I32)
        return _picked(order, _order(high, descending, first))
    keys = astype(x, U8) if x.element is BOOL else x
    return x.graph.add(ArgsortOp, keys, dtype=I64, descending=descending, first=first)


def _picked(x: Tensor, positions: Tensor) -> Tensor:
    """Of each row, the elements at positions that are known to lie in it."""
    *rows, length = x.shape
    starts = reshape(x.graph.iota(0, math.prod(rows)), (*rows, 1)) * length
    return x.graph.add(GatherOp, reshape(x, x.size), starts + positions)


@implements(np.argsort)
def argsort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    """Always stable, which every `kind` allows."""
    return _along(a, axis, _order)


@implements(np.sort)
def sort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    return _along(a, axis, lambda rows: _picked(rows, _order(rows)))


def top_k(x: Tensor, k: Any) -> tuple[Tensor, Tensor]:
    if isinstance(k, Size):
        k = x.graph.sizes.fixed(k)
    if isinstance(k, bool) or not isinstance(k, Integral) or k < 0:
        raise x.graph.error(f"k must be an integer that is not negative, not {k!r}")
    if not x.ndim:
        raise x.graph.error("top_k needs an array of rank 1 or more")
    positions = _order(x, descending=True, first=int(k))
    return _picked(x, positions), positions
