"""The variants of a program: one for each layout of its arguments and each plan that their sizes lead to."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from shapewise.dialects import signature
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, location_of, unknown_name
from shapewise.dialects.signature import Argument, annotate_argument
from shapewise.dialects.sizes import UNKNOWN, Shape
from shapewise.lowering.kernels.problem import bucket
from shapewise.machine.target import find_target
from shapewise.passes.pipeline import loop_passes, tensor_passes
from shapewise.passes.plan import plan_module
from shapewise.passes.planning.policies import Policy
from shapewise.runtime.arguments import strides_to_compile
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


class Variants:
    def __init__(self, module: ModuleOp, backend: str, policy: Policy, target: str) -> None:
        if backend not in BACKENDS:
            raise ShapewiseError(unknown_name("backend", backend, BACKENDS))
        self.module, self.backend, self.policy = module, backend, policy
        self.function = signature.entry_function(module)
        self.arguments = signature.arguments_of(self.function)
        # IR that names a target keeps its tiles, but runs on the instructions that this machine has.
        self._machine, self._target = find_target(target), None if target == "host" else target
        self._by_bucket: dict[object, Variant] = {}
        self._by_text: dict[str, Variant] = {}

    def find(self, arrays: Sequence[Array], constants: Collection[int], threads: int | None) -> Variant:
        """Planning is cheap and happens for each bucket of sizes. Code is generated only for a new plan."""
        pairs = list(zip(self.arguments, arrays))
        strides = tuple(strides_to_compile(argument, array) for argument, array in pairs)
        shapes = [argument.shape if argument.panels else array.shape for argument, array in pairs]
        buckets = [
            bucket(size)
            for argument, shape in zip(self.arguments, shapes)
            for size, declared in zip(shape, argument.shape)
            if declared is UNKNOWN
        ]
        if (key := (threads, strides, *buckets)) not in self._by_bucket:
            module = self._specialized(strides, constants, shapes, threads)
            if (text := _fingerprint(module)) not in self._by_text:
                self._by_text[text] = self._build(module, text)
            self._by_bucket[key] = self._by_text[text]
        return self._by_bucket[key]

    def _specialized(
        self,
        strides: Sequence[Shape | None],
        constants: Collection[int],
        shapes: Sequence[Shape],
        threads: int | None,
    ) -> ModuleOp:
        """A copy of the entry function alone, planned and taken through the tensor passes."""
        function = self.function.clone()
        module = ModuleOp([function], dict(self.module.attributes))
        if signature.LOOPS in function.attributes:
            return module
        for index, (argument, layout) in enumerate(zip(self.arguments, strides)):
            annotate_argument(function, index, signature.NAME, argument.name)
            if layout is not None:
                annotate_argument(
                    function, index, signature.STRIDES, [-1 if s is UNKNOWN else s for s in layout]
                )
            if index in constants:
                annotate_argument(function, index, signature.CONSTANT, True)
        plan_module(module, self.policy, threads, self._target, shapes)
        for op in function.body.block.ops:
            op.attributes.pop("reason", None)  # its estimates would make equal code look different
        for stage in tensor_passes():
            stage.apply(Context(), module)
        return module

    def _build(self, module: ModuleOp, text: str) -> Variant:
        def lowered() -> FuncOp:
            for stage in loop_passes() if signature.tensor_functions(module) else ():
                stage.apply(Context(), module)
            return signature.entry_function(module)

        arguments = signature.arguments_of(signature.entry_function(module))
        if self.backend == "numpy":
            from shapewise.runtime.checked import CheckedCode

            return Variant(CheckedCode(lowered()), arguments)
        from shapewise.runtime.native import NativeCode

        return Variant(NativeCode(text, lowered, self._machine), arguments)


def _fingerprint(module: ModuleOp) -> str:
    """All that the generated code depends on, the locations in its messages included."""
    return print_module(module) + "\n".join(map(location_of, signature.entry_function(module).body.block.ops))
