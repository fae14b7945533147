"""Checking what a caller passes, and bringing it into the form that compiled code expects."""

import math
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from shapewise.dialects.elements import BOOL, I4, U4, Array, Element
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import Argument
from shapewise.dialects.sizes import UNKNOWN, Dim, Shape, is_one
from shapewise.lowering.formats.registry import pack_array, unpack_array
from shapewise.machine.memory import require_memory

NIBBLES = {"int4": I4, "uint4": U4}


class PanelArray(np.ndarray):
    """Marks an array that is already stored in panels."""


def as_array(value: Any, name: str) -> Array:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise ShapewiseError(f"argument '{name}' is a masked array, whose mask would be ignored")
    if issubclass(type(value), np.ndarray) and not isinstance(value, np.matrix):  # and no stand-in for one
        return value
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ShapewiseError(f"argument '{name}' does not fit in 64 bits")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ShapewiseError(f"argument '{name}' is not an array: {error}") from None
    if array.dtype.kind in "OSU":
        raise ShapewiseError(f"argument '{name}' must be an array of numbers, not {type(value).__name__}")
    return array


def admit(argument: Argument, value: Any) -> Array:
    """The value as an array of the argument's dtype and shape: the same array, wherever that is possible."""
    name, element = argument.name, argument.element
    if isinstance(value, PanelArray) and argument.panels:
        return value
    array = as_array(value, name)
    if element.is_float and isinstance(value, Real) and not isinstance(value, bool):
        array = array.astype(element.dtype)
    if argument.signless and array.dtype == np.uint8:
        array = array.view(np.int8)
    _check_shape(argument, array)
    is_native = array.dtype == element.dtype and not math.gcd(*array.strides) % array.itemsize
    if argument.is_updated:
        _check_updatable(value, is_native, argument)
    elif not is_native:
        array = _converted(array, element, name)
    if element.bits == 4:
        _check_range(array, element, name)
    return array


def _check_updatable(value: Any, is_native: bool, argument: Argument) -> None:
    if not (isinstance(value, np.ndarray) and value.flags.writeable):
        problem = "must be a writable NumPy array"
    elif value.dtype != argument.element.dtype:
        problem = f"must hold native {argument.element.dtype}, not {value.dtype}"
    elif not is_native:
        problem = "needs strides of whole elements"
    elif (
        0 in value.strides and value.size and any(n > 1 and not s for n, s in zip(value.shape, value.strides))
    ):
        problem = "cannot be a broadcast view"
    else:
        return
    raise ShapewiseError(f"argument '{argument.name}' is updated in place, so it {problem}")


def _check_shape(argument: Argument, array: Array) -> None:
    wanted = argument.shape[::-1] if argument.transposed else argument.shape
    if len(wanted) != array.ndim or [n for n, size in zip(array.shape, wanted) if size not in (UNKNOWN, n)]:
        raise ShapewiseError(
            f"argument '{argument.name}' has shape {list(array.shape)}, but must be {list(wanted)}"
        )


def _converted(array: Array, element: Element, name: str) -> Array:
    """Other byte orders and strides are converted, and so are integers that fit. No float is ever rounded."""
    if array.dtype.newbyteorder("=") != element.dtype:
        # An empty list becomes float64.
        is_integer = array.dtype.kind in "iu" or array.dtype.name in NIBBLES or not array.size
        if element.is_float or element is BOOL or not is_integer:
            raise ShapewiseError(
                f"argument '{name}' has dtype {array.dtype}, but must be {element.dtype} ({element})"
            )
        _check_range(array, element, name)
    require_memory(array.size * element.size, f"converting argument '{name}'")
    return array.astype(element.dtype)


def _check_range(array: Array, element: Element, name: str) -> None:
    low, high = element.limits
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not low <= extreme <= high:
            raise ShapewiseError(
                f"argument '{name}' holds {extreme}, outside {low}..{high}, the range of {element}"
            )


@lru_cache(256)
def _row_major(shape: Shape) -> Shape:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return tuple(strides[: len(shape)])


def _fits(array: Array, strides: Shape) -> bool:
    pairs = zip(array.shape, array.strides, strides)
    return not array.size or all(
        size == 1 or s is UNKNOWN or s * array.itemsize == given for size, given, s in pairs
    )


def _strides_to_compile(argument: Argument, array: Array) -> Shape | None:
    """Which strides to build into the code: those that the static sizes imply, and a stride of one.

    The others are passed at each call, so that slices of any length share one compile.
    """
    if argument.panels or argument.strides is not None:
        return argument.strides
    dense = _row_major(argument.shape)
    if array.flags.c_contiguous:
        return dense if UNKNOWN in dense else None
    if UNKNOWN not in dense and _fits(array, dense):
        return None
    # The strides of a whole array with its axes in another order follow from its sizes too.
    is_static = UNKNOWN not in argument.shape
    is_transposed = is_static and array.transpose(np.argsort(array.strides)[::-1]).flags.c_contiguous

    def built_in(size: int, stride: int, implied: Dim) -> Dim:
        if implied is not UNKNOWN and (size == 1 or not array.size or stride == implied * array.itemsize):
            return implied
        if is_transposed:
            return stride // array.itemsize
        is_innermost = size > 1 and stride == array.itemsize != array.strides[-1]
        return 1 if is_innermost else UNKNOWN

    return tuple(map(built_in, array.shape, array.strides, dense))


class Layout(NamedTuple):
    """What a variant is chosen by."""

    shape: Shape
    strides: Shape | None


def layout_of(argument: Argument, array: Array) -> Layout:
    return Layout(argument.shape if argument.panels else array.shape, _strides_to_compile(argument, array))


def unpacked(argument: Argument, array: Array) -> Array:
    """The inverse of `conform`."""
    if not (argument.panels and isinstance(array, PanelArray)):
        return array
    plain = unpack_array(argument.panels, argument.element, np.asarray(array), argument.shape)
    return plain.T if argument.transposed else plain


def conform(argument: Argument, array: Array) -> Array:
    """The array in the layout that was compiled for. Only packing, or IR that fixes its strides, copies."""
    if panels := argument.panels:
        if isinstance(array, PanelArray):
            return array
        if panels.format:
            from shapewise.runtime.calls.loading import repacked  # late, since it brings LLVM

            return repacked(panels, array).view(PanelArray)
        size = math.prod(argument.stored_shape) * argument.stored_element.size
        require_memory(size, f"packing '{argument.name}'")
        return pack_array(panels, argument.element, array.T if argument.transposed else array).view(
            PanelArray
        )
    strides = _row_major(array.shape) if argument.strides is None else argument.strides
    return array if _fits(array, strides) else _with_strides(array, strides, argument.name)


def _with_strides(array: Array, strides: Shape, name: str) -> Array:
    require_memory(array.nbytes, f"copying argument '{name}'")
    unit = [axis for axis, stride in enumerate(strides) if is_one(stride)][-1:]
    order = [axis for axis in range(array.ndim) if axis not in unit] + unit
    copy = np.array(array.transpose(order), order="C").transpose(np.argsort(order))
    if not _fits(copy, strides):
        given = [stride // array.itemsize for stride in array.strides]
        raise ShapewiseError(
            f"argument '{name}' has strides {given}, but the IR fixes them as {list(strides)}"
        )
    return copy
