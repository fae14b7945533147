"""A program as an object file and a header, which a C program links with no Python."""

from collections.abc import Mapping, Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import Argument, arguments_of
from shapewise.dialects.sizes import UNKNOWN, Shape, shape_of
from shapewise.dialects.symbols import Guards
from shapewise.lowering.llvm.module import emit_module
from shapewise.machine.memory import require_memory
from shapewise.machine.target import find_target
from shapewise.passes.planning.policies import PolicySpec, load_policy
from shapewise.runtime import jit
from shapewise.runtime.arguments import Layout, admit, conform
from shapewise.runtime.calls.variants import Variants, lowered, tiled
from shapewise.runtime.export.entry import entry_text
from shapewise.runtime.export.header import header_text
from shapewise.runtime.export.interface import Interface

MAX_BOUND_BYTES = 1 << 30  # code reaches its data by 32-bit offsets
_MEMORY_PER_BOUND_BYTE = 16  # they pass through LLVM as text


def export(
    module: ModuleOp,
    name: str,
    constants: Mapping[str, Array],
    shapes: Sequence[Shape],
    guards: Guards,
    policy: PolicySpec = None,
    threads: int | None = None,
    target: str = "host",
) -> tuple[bytes, str]:
    """The object code and the header. It is planned for `shapes`, and runs at any that pass the `guards`."""
    variants, machine = Variants(module, "native", target), find_target(target)
    bound = {i: admit(a, constants[a.name]) for i, a in enumerate(variants.arguments) if a.name in constants}
    for index, argument in enumerate(variants.arguments):
        _check_passable(argument, index in bound)
    layouts = [Layout(shape, argument.strides) for shape, argument in zip(shapes, variants.arguments)]
    rule = load_policy(policy, threads)
    function = lowered(tiled(variants.specialized(layouts, bound, rule, threads), rule))

    arguments = arguments_of(function)
    stored = {i: np.asarray(conform(arguments[i], array), order="C") for i, array in bound.items()}
    if (size := sum(array.nbytes for array in stored.values())) > MAX_BOUND_BYTES:
        raise ShapewiseError(f"an object file holds up to 1 GiB of bound inputs, not {size:,} bytes")
    require_memory(size * _MEMORY_PER_BOUND_BYTE, "writing the bound inputs")

    text, manifest = emit_module(function, machine, "internal")
    result_shapes = [shape_of(result) for result in function.function_type.outputs]
    interface = Interface(name, machine, arguments, stored, result_shapes, manifest, guards)
    return jit.object_code(entry_text(interface, text), machine), header_text(interface)


def _check_passable(argument: Argument, is_bound: bool) -> None:
    problem, dense = "", 1
    for size, stride in reversed(list(zip(argument.shape, argument.strides or ()))):
        if stride is not UNKNOWN and size != 1 and stride != dense:
            problem = "has strides fixed in the IR, but an export takes dense arrays"
        dense = dense * size
    if is_bound and argument.is_updated:
        problem = "is updated in place, so it cannot be bound"
    if argument.panels and not is_bound:
        problem = "is packed, so it must be bound with --inputs"
    if problem:
        raise ShapewiseError(f"argument '{argument.name}' {problem}")
