"""How Python and NumPy values enter a graph: their elements, and small ones as `arith.constant`."""

from functools import lru_cache
from typing import Any

import numpy as np
from xdsl.dialects import builtin
from xdsl.dialects.arith import ConstantOp
from xdsl.ir import Operation

from shapewise.dialects.elements import ELEMENTS, F32, I32, I64, Array, Element
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Shape, ir_shape

# Reversed, so that i8 and i64 win over i4 and index, which share their dtypes.
_BY_DTYPE = {element.dtype_name: element for element in reversed(ELEMENTS.values())}
_known: dict[Any, Element] = {}


def element_named(dtype: Any) -> Element:
    """The element for anything that `numpy.dtype` takes."""
    if isinstance(dtype, Element):
        return dtype
    if dtype not in _known:
        try:
            _known[dtype] = _BY_DTYPE[np.dtype(dtype).name]
        except (KeyError, TypeError):
            name = getattr(dtype, "__name__", dtype)
            raise ShapewiseError(
                f"dtype {name} is not supported; floats are f32, f16, bf16 and f64"
            ) from None
    return _known[dtype]


def tensor_type(element: Element, shape: Shape) -> builtin.TensorType[Any]:
    """Equal types are mostly one object, since xDSL is slow to make and to compare them."""
    return _tensor_type(element, tuple(ir_shape(shape)))


@lru_cache(4096)
def _tensor_type(element: Element, sizes: tuple[int, ...]) -> builtin.TensorType[Any]:
    return builtin.TensorType(element.type, sizes)


def number_as(number: Any, element: Element) -> Array:
    try:
        with np.errstate(over="ignore"):
            return np.array(float(number) if element.is_float else number, element.dtype)
    except (OverflowError, ValueError):
        raise ShapewiseError(f"{number} does not fit in {element}") from None


def constant_op(array: Array, element: Element, as_scalar: bool) -> Operation:
    """A constant of rank 0. A scalar reads better, where the op takes one and arith has the type."""
    if as_scalar and element is F32 and np.isfinite(array):
        return ConstantOp(builtin.FloatAttr(float(array), builtin.f32))
    if as_scalar and element in (I32, I64):
        return ConstantOp(builtin.IntegerAttr(int(array), element.bits))
    return ConstantOp(
        builtin.DenseIntOrFPElementsAttr(tensor_type(element, ()), builtin.BytesAttr(array.tobytes()))
    )
