"""Checking what a caller passes, and bringing it into the form that compiled code expects."""

import numbers
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from shapewise.dialects.elements import INTEGERS, Array, Element
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import Argument
from shapewise.dialects.sizes import UNKNOWN, Shape, is_one
from shapewise.runtime.memory import require_memory

_NIBBLES = (np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4))


class PanelArray(np.ndarray):
    """Marks an array that is already stored in panels."""


def as_array(value: Any, name: str) -> Array:
    if isinstance(value, np.ma.MaskedArray):
        raise ShapewiseError(f"argument '{name}' is a masked array, whose mask would be ignored")
    if isinstance(value, np.ndarray):
        return value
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
    if argument.is_updated and not (isinstance(value, np.ndarray) and value.flags.writeable):
        raise ShapewiseError(f"argument '{name}' is updated in place, so it must be a writable NumPy array")
    array = as_array(value, name)
    if (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and element.is_float
        and not argument.shape
    ):
        array = array.astype(element.dtype)
    _check_shape(argument, array)
    if array.dtype != element.dtype or any(stride % array.itemsize for stride in array.strides):
        if argument.is_updated:
            raise ShapewiseError(
                f"argument '{name}' is updated in place, so it must hold native {element.dtype}, not {array.dtype}"
            )
        array = _converted(array, element, name)
    if element.bits == 4:
        check_range(array, element, name)
    if (
        argument.is_updated
        and array.size
        and any(n > 1 and not s for n, s in zip(array.shape, array.strides))
    ):
        raise ShapewiseError(f"argument '{name}' is updated in place, so it cannot be a broadcast view")
    return array


def _check_shape(argument: Argument, array: Array) -> None:
    wanted = argument.shape[::-1] if argument.transposed else argument.shape
    if len(wanted) != array.ndim or any(
        size not in (UNKNOWN, given) for size, given in zip(wanted, array.shape)
    ):
        raise ShapewiseError(
            f"argument '{argument.name}' has shape {list(array.shape)}, but must be {list(wanted)}"
        )


def _converted(array: Array, element: Element, name: str) -> Array:
    """Another byte order or stride is converted, and so are indices that fit. A float is never rounded silently."""
    is_integer = array.dtype.kind in "iu" or array.dtype in _NIBBLES or not array.size
    if array.dtype.newbyteorder("=") != element.dtype:
        if not (element in INTEGERS and is_integer) and not (element.bits == 4 and array.dtype in _NIBBLES):
            raise ShapewiseError(
                f"argument '{name}' has dtype {array.dtype}, but must be {element.dtype} ({element})"
            )
        check_range(array, element, name)
    require_memory(array.size * element.size, f"converting argument '{name}'")
    return array.astype(element.dtype)


def check_range(array: Array, element: Element, name: str) -> None:
    low, high = element.limits
    for extreme in (int(array.min()), int(array.max())) if array.size else ():
        if not low <= extreme <= high:
            raise ShapewiseError(
                f"argument '{name}' holds {extreme}, outside {low}..{high}, the range of {element}"
            )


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


def strides_to_compile(argument: Argument, array: Array) -> Shape | None:
    """Which strides to build into the code: those that the static sizes imply, and a stride of one.

    The others are passed at each call, so that slices of any length share one compile.
    """
    if argument.panels or argument.strides is not None:
        return argument.strides
    dense = _row_major(argument.shape)
    if UNKNOWN not in argument.shape[1:] and _fits(array, dense):
        return None
    return tuple(
        implied if implied is not UNKNOWN and (size == 1 or not array.size or stride == implied * array.itemsize)
        else 1 if stride == array.itemsize and size > 1 and array.strides[-1] != stride
        else UNKNOWN
        for size, stride, implied in zip(array.shape, array.strides, dense)
    )  # fmt: skip


def conform(argument: Argument, array: Array) -> Array:
    """The array in the layout that was compiled for. Only packing, or IR that fixes its strides, copies."""
    if argument.panels:
        if isinstance(array, PanelArray):
            return array
        _check_packable(argument, array)
        return argument.panels.pack(array.T if argument.transposed else array, argument.element).view(
            PanelArray
        )
    strides = _row_major(array.shape) if argument.strides is None else argument.strides
    if _fits(array, strides):
        return array
    return _with_strides(array, strides, argument.name)


def _check_packable(argument: Argument, array: Array) -> None:
    require_memory(
        int(np.prod(argument.stored_shape, dtype=object)) * argument.stored_element.size,
        f"packing '{argument.name}'",
    )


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


def check_no_overlap(arguments: Sequence[Argument], arrays: Sequence[Array]) -> None:
    updated = [(argument.name, array) for argument, array in zip(arguments, arrays) if argument.is_updated]
    for i, (name, array) in enumerate(updated):
        for other_name, other in updated[:i]:
            if np.may_share_memory(array, other) and array.ctypes.data == other.ctypes.data:
                raise ShapewiseError(
                    f"arguments '{other_name}' and '{name}' are both updated, so they cannot be one array"
                )
