"""Arguments and results that are lists, tuples and dicts of arrays."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shapewise.runtime.arguments import as_array
from shapewise.runtime.calls.dispatch import LAYOUT
from shapewise.tracing.packing import PackedWeights

_SEQUENCES = (tuple, list)
_SCALARS = {np.int32, np.int64, np.float32}  # the usual ones take a short cut


def is_array(value: Any) -> bool:
    """NumPy's scalars count, and other libraries' arrays. Python's numbers do not."""
    return hasattr(type(value), "__array__") or isinstance(value, memoryview)


def flatten(values: Iterable[Any], key: list[Any], arrays: list[Any]) -> None:
    """Collect the arrays, and all that their launch depends on. Every call runs this."""
    for value in values:
        kind = type(value)
        if kind is np.ndarray:
            key.append(LAYOUT(value))
            arrays.append(value)
        elif kind is PackedWeights:
            key.append(value._signature)
            arrays += value._arrays
        elif isinstance(value, _SEQUENCES):
            key += kind, len(value)
            flatten(value, key, arrays)
        elif isinstance(value, dict):
            key += kind, tuple(value)
            flatten(value.values(), key, arrays)
        elif kind in _SCALARS:
            key.append(kind)
            arrays.append(np.asarray(value))
        elif is_array(value):
            flatten([plain_array(value, "?")], key, arrays)
        else:
            key += static_key(value)


def plain_array(value: Any, name: str) -> Any:
    return np.asarray(value, np.float32) if type(value) is np.float64 else np.asarray(as_array(value, name))


def static_key(value: Any) -> tuple[Any, ...]:
    """1, 1.0 and True are equal, and so are 0.0 and -0.0, but they compile to different programs."""
    return type(value), value.hex() if type(value) is float else value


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
    return kind(*items) if hasattr(value, "_fields") else items if isinstance(value, list) else tuple(items)
