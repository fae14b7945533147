"""Arguments and results that are lists, tuples and dicts of arrays."""

from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any

import numpy as np

from shapewise.runtime.arguments import as_array
from shapewise.runtime.calls.dispatch import LAYOUT
from shapewise.tracing.packing import PackedWeights

VALUES = (int, float, complex, str, bytes, NoneType, np.generic, np.dtype)
"""What never changes, and refers to nothing."""
_ARRAY, _BUILT_IN, _SEQUENCES = np.ndarray, {int, float, bool, str}, (tuple, list)
_SCALARS = {np.int32, np.int64, np.float32}  # the usual ones take a short cut


def is_array(value: Any) -> bool:
    """NumPy's scalars count, and other libraries' arrays. Python's numbers do not, nor does a float64."""
    return (hasattr(type(value), "__array__") and type(value) is not np.float64) or isinstance(
        value, memoryview
    )


def flatten(values: Iterable[Any], key: list[Any], arrays: list[Any], objects: list[Any]) -> None:
    """Sort out a call's arguments. `key` gets their structure, numbers and layouts. Every call runs this."""
    for value in values:
        if value is None:
            key.append(None)
        elif (kind := type(value)) is _ARRAY:
            key.append(LAYOUT(value))
            arrays.append(value)
        elif kind in _BUILT_IN:
            key += kind, value or str(value)  # 0.0 equals -0.0
        elif kind is PackedWeights:
            key.append(value._signature)
            arrays += value._arrays
        elif kind in _SCALARS:
            key.append(kind)
            arrays.append(np.asarray(value))
        elif isinstance(value, _SEQUENCES):
            key += kind, len(value)
            flatten(value, key, arrays, objects)
        elif isinstance(value, dict):
            key += kind, (tuple(value),)
            flatten(value.values(), key, arrays, objects)
        elif is_array(value):
            key.append(kind)
            flatten([np.asarray(as_array(value, "?"))], key, arrays, objects)
        elif isinstance(value, VALUES):
            key += static_key(value)
        else:
            key.append(object)
            objects.append(value)


def without_layouts(key: Iterable[Any]) -> tuple[Any, ...]:
    """A layout is the only triple that `flatten` adds."""
    return tuple([_ARRAY if type(part) is tuple and len(part) == 3 else part for part in key])


def static_key(value: Any) -> tuple[Any, ...]:
    """1, 1.0 and True are equal, and so are 0.0 and -0.0, but they compile to different programs."""
    kind = type(value)
    if issubclass(kind, int | str | bytes) or kind.__eq__ is object.__eq__:
        return kind, value
    return kind, value == value and value, repr(value)


def identities(value: Any) -> list[Any]:
    key: list[Any] = []
    mapped(lambda _, leaf: key.append(id(leaf)), value, key=key)
    return key


def mapped(
    change: Callable[[str, Any], Any], value: Any, name: str = "", key: list[Any] | None = None
) -> Any:
    """The same containers around `change(name, leaf)`, in the order of `flatten`. `key` gets their shape."""
    if not isinstance(value, list | tuple | dict):
        return change(name, value)
    kind: Any = type(value)
    labels = tuple(value if isinstance(value, dict) else getattr(value, "_fields", range(len(value))))
    if key is not None:
        key += kind, labels
    parts = value.values() if isinstance(value, dict) else value
    items = [
        mapped(change, part, f"{name}.{label}".removeprefix("."), key) for label, part in zip(labels, parts)
    ]
    if isinstance(value, dict):
        return dict(zip(labels, items))
    if hasattr(value, "_fields"):
        return kind(*items)
    return items if isinstance(value, list) else tuple(items)
