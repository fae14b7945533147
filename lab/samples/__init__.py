"""Seeded, valid inputs for the arguments that a user did not give."""

import math
import mmap
import sys
from collections.abc import Mapping, Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from shapewise.dialects.attention import CachedAttentionOp
from shapewise.dialects.calls import flattened
from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, location_of, unknown_name
from shapewise.dialects.signature import LOOPS, Argument, arguments_of, entry_function
from shapewise.dialects.sizes import UNKNOWN, Shape
from shapewise.lab.samples.sizes import ValueShapes, choose_sizes
from shapewise.lab.samples.values import Draw, drawer
from shapewise.machine.memory import require_memory
from shapewise.runtime.arguments import PanelArray

NamedShapes = Mapping[str, tuple[int, ...]]

# A large array repeats this many values. It is a prime, so the rows still differ, and an index that
# wraps around at a power of two lands on another value.
_PERIOD = 4_194_301
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def make_inputs(
    module: ModuleOp,
    given: Mapping[str, Array] | None = None,
    shapes: NamedShapes | None = None,
    seed: int = 0,
    off_centre: bool = False,
) -> dict[str, Array]:
    """An array for every argument, in order: the given one, or a made-up one, of `shapes` if it is there."""
    given, declared = given or {}, arguments_of(entry_function(module))
    if not shapes and given.keys() == {argument.name for argument in declared}:
        return {a.name: _with_declared_strides(given[a.name], a) for a in declared}
    function = flattened(entry_function(module))
    arguments = dict(zip(function.args, arguments_of(function)))
    solved = _solve(function, given, shapes or {})
    missing = {value: argument for value, argument in arguments.items() if argument.name not in given}
    needed = sum(math.prod(solved[value]) * argument.element.size for value, argument in missing.items())
    try:
        require_memory(needed, "making up the inputs")
    except ShapewiseError as error:
        raise ShapewiseError(error.message, location_of(function)) from None

    inputs = {}
    for value, argument in arguments.items():
        if value in missing:
            rng = np.random.default_rng([seed, value.index])
            draw = drawer(value, argument.element, solved, rng, off_centre)
            array = _filled(_as_passed(solved[value], argument), argument, draw)
        else:
            array = given[argument.name]
        inputs[argument.name] = _with_declared_strides(array, argument)
    return inputs


def with_own_caches(arguments: Sequence[Argument], inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The inputs in order, with a copy of each cache, so that a call leaves the originals as they are."""
    arrays = {argument.name: inputs[argument.name] for argument in arguments}
    for cache in (argument for argument in arguments if argument.is_updated):
        require_memory(arrays[cache.name].nbytes, f"a copy of the cache '{cache.name}'")
        arrays[cache.name] = _with_declared_strides(np.copy(arrays[cache.name]), cache)
    return arrays


def solve_inputs(module: ModuleOp, given: Mapping[str, Array], shapes: NamedShapes) -> list[Shape]:
    """The shape of each argument in the IR."""
    solved = _solve(function := flattened(entry_function(module)), given, shapes)
    return [solved[value] for value in function.args]


def _solve(function: FuncOp, given: Mapping[str, Array], shapes: NamedShapes) -> ValueShapes:
    """The shape of each argument and, unless the function is loops, of each other value."""
    arguments = dict(zip(function.args, arguments_of(function)))
    names = [argument.name for argument in arguments.values()]
    for name in (*given, *shapes):
        if name not in names:
            raise ShapewiseError(unknown_name("argument", name, names))
    if not shapes and not any(a.name in given and UNKNOWN in a.shape for a in arguments.values()):
        shapes = {argument.name: argument.example for argument in arguments.values() if argument.example}
    known: ValueShapes = {
        value: _known_shape(argument, given, shapes) for value, argument in arguments.items()
    }
    if LOOPS in function.attributes:
        return _guess_for_loops(known, [argument.shape for argument in arguments.values()])
    arrays: dict[object, Array] = {x: given[a.name] for x, a in arguments.items() if a.name in given}
    offsets = [
        arrays.get(op.offset, constant_array(op.offset))
        for op in function.body.ops
        if isinstance(op, CachedAttentionOp)
    ]
    largest = max((int(offset.max(initial=0)) for offset in offsets if offset is not None), default=None)
    return choose_sizes(function, known, largest)


def _guess_for_loops(known: ValueShapes, declared: list[Shape]) -> ValueShapes:
    """Loops have no shape rules to ask. A `?` takes the first size given for one on its axis, or else 1."""
    by_axis: dict[int, int] = {}
    for shape, pattern in zip(known.values(), declared):
        for axis, (size, static) in enumerate(zip(shape, pattern)):
            if static is UNKNOWN and size is not UNKNOWN:
                by_axis.setdefault(axis, size)
    return {
        value: tuple(by_axis.get(axis, 1) if size is UNKNOWN else size for axis, size in enumerate(shape))
        for value, shape in known.items()
    }


def _known_shape(argument: Argument, given: Mapping[str, Array], shapes: NamedShapes) -> Shape:
    name, declared = argument.name, _as_passed(argument.shape, argument)
    shape = given[name].shape if name in given else shapes.get(name)
    if shape is None or isinstance(given.get(name), PanelArray):
        return argument.shape
    if tuple(shapes.get(name, shape)) != tuple(shape):
        raise ShapewiseError(
            f"argument '{name}' has shape {list(shape)}, but --shape says {list(shapes[name])}"
        )
    if len(shape) != len(declared) or any(
        wanted not in (UNKNOWN, size) for size, wanted in zip(shape, declared)
    ):
        raise ShapewiseError(f"argument '{name}' has shape {list(shape)}, but its type is {argument.type}")
    if math.prod(size or 1 for size in shape) > sys.maxsize // 8:
        raise ShapewiseError(f"argument '{name}' has shape {list(shape)}, which no array can have")
    return _as_passed(tuple(shape), argument)


def _as_passed(shape: Shape, argument: Argument) -> Shape:
    return shape[::-1] if argument.transposed else shape


def _filled(shape: Shape, argument: Argument, draw: Draw) -> Array:
    flat = np.empty(math.prod(shape), argument.element.dtype)
    period = draw(min(len(flat), _PERIOD)).astype(flat.dtype)
    for start in range(0, len(flat), max(1, len(period))):
        flat[start : start + len(period)] = period[: len(flat) - start]
    return flat.reshape(shape)


def _with_declared_strides(array: Array, argument: Argument) -> Array:
    """The array as `sw.strides` lays it out. Of the gaps between its rows, no page is ever committed."""
    if not argument.strides or not array.size:
        return array
    declared = [stride * array.itemsize for stride in argument.strides]
    if all(wanted in (UNKNOWN, stride) for wanted, stride in zip(declared, array.strides)):
        return array
    span = array.itemsize + sum(
        (n - 1) * step for n, step in zip(array.shape, declared) if step is not UNKNOWN
    )
    for axis in reversed(range(array.ndim)):
        if declared[axis] is UNKNOWN:
            declared[axis], span = span, span * array.shape[axis]
    rows = array.size // (array.shape[-1] if declared[-1] == array.itemsize else 1)
    require_memory(min(span, array.nbytes + rows * mmap.PAGESIZE), f"laying out argument '{argument.name}'")
    try:
        if hasattr(mmap, "MAP_PRIVATE"):
            memory = mmap.mmap(-1, span, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        else:  # Windows sets memory aside for the gaps too
            memory = mmap.mmap(-1, span)
        strided = np.ndarray(array.shape, array.dtype, memory, strides=declared)
    except (OSError, OverflowError, ValueError):
        message = f"its strides span {span:,} bytes, more than this process can have"
        raise ShapewiseError(f"argument '{argument.name}': {message}") from None
    strided[...] = array
    return strided
