"""The variants of a program: one for each layout of its arguments and each plan that their sizes lead to."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, StringAttr, UnitAttr
from xdsl.dialects.func import CallOp, FuncOp

from shapewise.dialects import signature
from shapewise.dialects.calls import callee_of
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, location_of, unknown_name
from shapewise.dialects.options import to_attribute
from shapewise.dialects.printer import print_module
from shapewise.dialects.signature import Argument
from shapewise.dialects.sizes import UNKNOWN
from shapewise.lowering.kernels.problem import bucket
from shapewise.machine.target import find_target
from shapewise.passes.lower_to_loops import LowerToLoopsPass
from shapewise.passes.pipeline import run_pipeline
from shapewise.passes.planning.policies import Policy
from shapewise.runtime.arguments import Layout

BACKENDS = ("native", "numpy", "reference")
Launch = Callable[[tuple[Array, ...]], list[Array]]
T = TypeVar("T")
_MAX_REMEMBERED = 4096


def remember(known: dict[Any, T], key: Any, value: T) -> T:
    if len(known) >= _MAX_REMEMBERED:
        known.clear()
    known[key] = value
    return value


class Code(Protocol):
    def bind(self, arrays: Sequence[Array], threads: int) -> Launch: ...


@dataclass(frozen=True)
class Variant:
    code: Code
    arguments: list[Argument]
    """As the code wants them: with their strides, and packed if they are constant weights."""


class Variants:
    def __init__(self, module: ModuleOp, backend: str, target: str) -> None:
        if backend not in BACKENDS:
            raise ShapewiseError(unknown_name("backend", backend, BACKENDS))
        self.module, self.backend = module, backend
        self.function = signature.entry_function(module)
        self.arguments = signature.arguments_of(self.function)
        # IR that names a target keeps its tiles, but runs on the instructions that this machine has.
        self._machine, self._target = find_target(target), None if target == "host" else target
        self._is_lowered = signature.LOOPS in self.function.attributes
        self._is_dynamic = not self._is_lowered and any(UNKNOWN in a.shape for a in self.arguments)
        self._by_bucket: dict[object, Variant] = {}
        self._by_text: dict[str, Variant] = {}

    def find(
        self, layouts: Sequence[Layout], constants: Collection[int], policy: Policy, threads: int | None
    ) -> Variant:
        """Planning is cheap and happens for each bucket of sizes. Code is generated only for a new plan."""
        key = (policy, threads, *(layout.strides for layout in layouts), *self._buckets(layouts))
        if variant := self._by_bucket.get(key):
            return variant
        module = self.specialized(layouts, constants, policy, threads)
        if (text := _fingerprint(module)) not in self._by_text:
            self._by_text[text] = self._build(module, text)
        return remember(self._by_bucket, key, self._by_text[text])

    def _buckets(self, layouts: Sequence[Layout]) -> Iterator[int]:
        """Of every value, since a plan depends on them all: the rest of a slice may be 1 or not."""
        if self._is_dynamic:
            shapes = signature.infer_shapes(self.function, [layout.shape for layout in layouts])
            yield from (bucket(size) for shape in shapes.values() for size in shape)

    def specialized(
        self, layouts: Sequence[Layout], constants: Collection[int], policy: Policy, threads: int | None
    ) -> ModuleOp:
        """A copy of the entry function and its callees, planned and taken through the tensor passes."""
        *callees, function = (original.clone() for original in with_callees(self.function))
        module = ModuleOp([*callees, function], dict(self.module.attributes))
        if self._is_lowered:
            return module
        annotate(function, self.arguments, layouts, constants)
        signature.set_examples(function, [layout.shape for layout in layouts])
        run_pipeline(module, policy, threads, self._target, stop=LowerToLoopsPass)
        # The sizes and the estimates would make equal code look different.
        signature.set_examples(signature.entry_function(module), None)
        for op in module.walk():
            op.attributes.pop("reason", None)
        return module

    def _build(self, module: ModuleOp, text: str) -> Variant:
        arguments = signature.arguments_of(signature.entry_function(module))
        if self.backend == "numpy":
            from shapewise.runtime.checked import CheckedCode

            return Variant(CheckedCode(lowered(module)), arguments)
        from shapewise.runtime.codegen import native_code

        return Variant(native_code(text, lambda: lowered(module), self._machine), arguments)


def lowered(module: ModuleOp) -> FuncOp:
    """The entry function of a specialized module, which is taken to the loop level in place."""
    if signature.tensor_functions(module):
        run_pipeline(module, "default", start=LowerToLoopsPass)
    return signature.entry_function(module)


def with_callees(entry: FuncOp) -> list[FuncOp]:
    """The functions that it calls, however indirectly, each before its callers; then itself."""
    callees = dict.fromkeys(callee_of(op) for op in entry.body.block.ops if isinstance(op, CallOp))
    return [*dict.fromkeys(function for callee in callees for function in with_callees(callee)), entry]


def annotate(
    function: FuncOp, arguments: Sequence[Argument], layouts: Sequence[Layout], constants: Collection[int]
) -> None:
    """Write into the arguments' attributes what a call knows of them."""
    everything = [dict(signature.argument_attributes(function, i)) for i in range(len(arguments))]
    for attributes, argument, (_, strides) in zip(everything, arguments, layouts):
        attributes[signature.NAME] = StringAttr(argument.name)
        if strides is not None:
            attributes[signature.STRIDES] = to_attribute([-1 if s is UNKNOWN else s for s in strides])
    for index in constants:
        everything[index][signature.CONSTANT] = UnitAttr()
    function.arg_attrs = ArrayAttr(map(DictionaryAttr, everything))


def _fingerprint(module: ModuleOp) -> str:
    """All that the generated code depends on, the locations in its messages included."""
    return print_module(module) + "\n".join(map(location_of, module.walk()))
