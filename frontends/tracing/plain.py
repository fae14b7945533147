"""The programs behind the `sw` functions on plain arrays: which sizes and numbers each compiles in."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from shapewise.dialects.elements import I32, I64, Array, element_for
from shapewise.graph import Graph, attention, layers, products
from shapewise.runtime.calls.dispatch import Dispatcher
from shapewise.runtime.calls.program import dispatcher_of
from shapewise.tracing.closures import with_arrays
from shapewise.tracing.packing import PackedWeights

Function = Callable[..., Any]
_MAX_PROGRAMS = 256
_FEW, _FEW_PAIRS = 4, 24
_INDICES = ("kv_lengths", "beams", "group_ids", "row_counts", "offset")
_programs: dict[Hashable, Dispatcher] = {}
_seen: dict[Hashable, set[Hashable]] = {}


def _is_one_of_few(kind: Hashable, value: Hashable, few: int = _FEW) -> bool:
    """The first few values of a kind are compiled in. One program serves all later ones."""
    if len(_seen) > _MAX_PROGRAMS**2:
        _seen.clear()
    if len(seen := _seen.setdefault(kind, set())) < few:
        seen.add(value)
    return value in seen


def _static_sizes_of_b(b: Array) -> tuple[bool, bool]:
    """Whether to compile in K and N. They are a model's, unless they keep changing, as a length does."""
    k, n = b.shape[0], b.shape[1] if b.ndim == 2 else None
    static = _is_one_of_few(("k", b.dtype, n), k), _is_one_of_few(("n", b.dtype, k), n)
    return (False, False) if all(static) and not _is_one_of_few(b.dtype, (k, n), _FEW_PAIRS) else static


def _static_axes(function: Function, name: str, arrays: Mapping[str, Array]) -> list[int]:
    """The sizes to compile in: what a model fixes, and a one that broadcasts or means decoding."""
    shape = arrays[name].shape
    ones, last = [axis for axis, size in enumerate(shape) if size == 1], len(shape) - 1
    if function is products.matmul and name != "bias" and arrays["b"].ndim not in (1, 2):
        return ones
    match name:
        case "q" | "k" | "v":
            is_decoding = 2 in ones and (name == "q" or function is attention.cached_attention)
            return [1, 2, 3] if is_decoding else [1, 3]
        case "keys" | "values":
            return [2, 3]
        case "mask":
            return [axis for axis in ones if axis != last]
        case "a":
            return [last] * _static_sizes_of_b(arrays["b"])[0]
        case "b":
            return [axis for axis, is_static in enumerate(_static_sizes_of_b(arrays["b"])) if is_static]
        case "bias" if function is products.matmul and arrays["b"].ndim == 2 and len(shape) == 1:
            return [0] * _static_sizes_of_b(arrays["b"])[1]
        case "x" | "gain" | "bias" if function.__module__ == layers.__name__:
            return [last] if _is_one_of_few(function, arrays["x"].shape[-1:]) else ones
        case "bias" if len(shape) == 1:
            return [0]
        case "x" | "row_scales":
            return [last]
    return []


def _run_time_value(name: str, value: Any) -> Array | None:
    """An option of attention as an operand, once it has had many values. The op refuses what is amiss."""
    if name == "window" and isinstance(value, tuple) and len(value) == 2:
        is_valid = all(isinstance(side, int | np.integer) and -1 <= side < 2**62 for side in value)
        dtype: Any = np.int64
    else:
        is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
        is_valid = is_number and (name == "scale" or (name == "softcap" and value >= 1e-30))
        is_valid, dtype = is_valid and abs(value) < 3e38, np.float32
    return np.array(value, dtype) if is_valid and not _is_one_of_few(name, value) else None


def _slot(function: Function, name: str, arrays: Mapping[str, Array]) -> tuple[Any, ...]:
    array, static = arrays[name], _static_axes(function, name, arrays)
    element = (I32 if array.dtype == I32.dtype else I64) if name in _INDICES else element_for(array, name)
    shape = tuple(size if axis in static else None for axis, size in enumerate(array.shape))
    return name, shape, element


def program_for(
    function: Function, arrays: Mapping[str, Array], options: Mapping[str, Any], packed: PackedWeights | None
) -> tuple[Dispatcher, tuple[Array, ...]]:
    """Its arguments are the arrays, those that the options refer to, the weights, and those returned."""
    slots = [_slot(function, name, arrays) for name in arrays]
    late = {
        name: array for name, value in options.items() if (array := _run_time_value(name, value)) is not None
    }
    mods = {name: value for name, value in options.items() if callable(value)}
    options = {name: value for name, value in options.items() if name not in late and name not in mods}
    parts: list[Any] = []
    tables: list[Array] = []
    with_arrays(options, lambda _: parts.append(object()), parts)
    with_arrays(mods, lambda table: tables.append(np.asarray(table)), parts)
    table_slots = [
        (f"table{i}", tuple(size if size == 1 else None for size in table.shape), element_for(table, "table"))
        for i, table in enumerate(tables)
    ]
    key = (function, *slots, *table_slots, *late, packed and packed._signature, *parts)
    if key not in _programs:
        graph = Graph()
        operands: dict[str, Any] = {slot[0]: graph.argument(*slot) for slot in slots}
        declared = iter([graph.argument(*slot) for slot in table_slots])
        operands |= options | with_arrays(mods, lambda _: next(declared), [])
        operands |= {"packed": graph.weights("", packed)} if packed else {}
        operands |= {name: graph.argument(name, array.shape, array.dtype) for name, array in late.items()}
        if len(_programs) >= _MAX_PROGRAMS:
            del _programs[next(iter(_programs))]
        results = function(**operands)
        _programs[key] = dispatcher_of(graph.finish(results if isinstance(results, tuple) else [results]))
    return _programs[key], tuple(late.values())
