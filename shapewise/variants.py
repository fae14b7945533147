"""Specialising a module for the layouts and sizes of a call, and getting it ready for a back end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from shapewise.dialects import signature
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import location_of
from shapewise.dialects.signature import Argument
from shapewise.dialects.sizes import UNKNOWN, Shape
from shapewise.dialects.target import Target
from shapewise.passes.pipeline import loop_passes, tensor_passes
from shapewise.passes.plan import plan_module
from shapewise.passes.planning.policies import Policy
from shapewise.source import print_module

BACKENDS = ("native", "numpy", "reference")
Launch = Callable[[tuple[Array, ...]], list[Array]]


class Code(Protocol):
    def bind(self, arrays: Sequence[Array], threads: int) -> Launch: ...


@dataclass(frozen=True)
class Variant:
    code: Code
    arguments: list[Argument]
    """As the code wants them: with their strides, and packed if they are constant weights."""


def specialized(
    module: ModuleOp,
    strides: Sequence[Shape | None],
    constants: Sequence[bool],
    shapes: Sequence[Shape],
    policy: Policy,
    threads: int | None,
    target: Target | None,
) -> ModuleOp:
    """A copy of the entry function alone, planned and taken through the tensor passes."""
    function = signature.entry_function(module).clone()
    copy = ModuleOp([function], dict(module.attributes))
    if signature.LOOPS in function.attributes:
        return copy
    for index, argument in enumerate(signature.arguments_of(signature.entry_function(module))):
        signature.annotate_argument(function, index, signature.NAME, argument.name)
        if (layout := strides[index]) is not None:
            signature.annotate_argument(
                function, index, signature.STRIDES, [-1 if s is UNKNOWN else s for s in layout]
            )
        if constants[index]:
            signature.annotate_argument(function, index, signature.CONSTANT, True)
    plan_module(copy, policy, threads, target, shapes)
    for op in function.body.block.ops:
        op.attributes.pop("reason", None)  # it quotes estimates, which would make equal code look different
    for stage in tensor_passes():
        stage.apply(Context(), copy)
    return copy


def fingerprint(module: ModuleOp) -> str:
    """All that the generated code depends on, the locations in its messages included."""
    return print_module(module) + "\n".join(map(location_of, signature.entry_function(module).body.block.ops))


def build(module: ModuleOp, text: str, backend: str, machine: Target) -> Variant:
    """`text` is the module's fingerprint, and `machine` gives the instructions that native code may use."""

    def lowered() -> FuncOp:
        if signature.tensor_functions(module):
            for stage in loop_passes():
                stage.apply(Context(), module)
        return signature.entry_function(module)

    arguments = signature.arguments_of(signature.entry_function(module))
    if backend == "numpy":
        from shapewise.runtime.checked import CheckedCode

        return Variant(CheckedCode(lowered()), arguments)
    from shapewise.runtime.native import NativeCode

    return Variant(NativeCode(text, lowered, machine), arguments)


def run_reference(function: FuncOp, arrays: Sequence[Array]) -> list[Array]:
    from shapewise.runtime.reference import evaluate

    arguments = signature.arguments_of(function)
    return evaluate(function, [a.T if argument.transposed else a for a, argument in zip(arrays, arguments)])
