"""A `score_mod` or `mask_mod`, taken apart into its code and the values that it refers to.

So a fresh lambda finds the program of an earlier one, and the arrays that it closes over are read
at each call, and can be indexed by traced positions.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from numbers import Number
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from shapewise.tracing.trees import is_array, static_key

_UNCHANGING = (Number, str, NoneType, ModuleType, BuiltinFunctionType, np.ufunc, np.dtype, type(np.where))


@lru_cache(1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    """With attribute names among them, which does no harm."""
    inner = (name for const in code.co_consts if isinstance(const, CodeType) for name in _global_names(const))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def _is_a_librarys(value: Any) -> bool:
    return isinstance(value, FunctionType) and str(value.__module__).startswith(
        ("shapewise.tracing.", "numpy")
    )


def _contents(cell: CellType) -> Iterator[Any]:
    try:
        yield cell.cell_contents
    except ValueError:  # not assigned yet
        return


def with_arrays(
    value: Any, change: Callable[[Any], Any], key: list[Any], within: tuple[Any, ...] = ()
) -> Any:
    """The value with `change(array)` for each array that it reaches. `key` gets all the rest.

    An object that may have changed unseen adds a part that equals no other.
    """

    def inner(part: Any) -> Any:
        return with_arrays(part, change, key, (*within, value))

    if isinstance(value, type) or any(value is outer for outer in within):
        key.append(value if isinstance(value, type) else "recursion")
    elif is_array(value) and not isinstance(value, np.generic):
        key.append(np.ndarray)
        return change(value)
    elif isinstance(value, _UNCHANGING) or _is_a_librarys(value):
        key += static_key(value)
    elif type(value) in (tuple, list):
        key.append(len(value))
        return type(value)(map(inner, value))
    elif type(value) is dict:
        key.append(tuple(value))
        return {name: inner(part) for name, part in value.items()}
    elif type(value) is partial:
        return partial(inner(value.func), *inner(value.args), **inner(value.keywords))
    elif isinstance(value, FunctionType):
        key.append(code := value.__code__)
        scope = value.__globals__
        names = inner({name: scope[name] for name in _global_names(code) if name in scope})
        names["__builtins__"] = scope["__builtins__"]
        cells = tuple(CellType(*map(inner, _contents(cell))) for cell in value.__closure__ or ())
        copy = FunctionType(code, names, value.__name__, inner(value.__defaults__), cells)
        copy.__kwdefaults__ = inner(value.__kwdefaults__)
        return copy
    else:
        key.append(object())
    return value
