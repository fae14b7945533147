"""The variants of a program: one for each layout of its arguments and each plan that their sizes lead to."""

import os
import pickle
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn, Protocol, TypeVar

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp, StringAttr, UnitAttr
from xdsl.dialects.func import CallOp, FuncOp

from shapewise.dialects import signature
from shapewise.dialects.calls import callee_of
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.options import to_attribute
from shapewise.dialects.signature import Argument
from shapewise.dialects.sizes import UNKNOWN, Dim
from shapewise.dialects.symbols import Symbol, SymbolicSizes, value_of
from shapewise.lowering.kernels.problem import bucket
from shapewise.machine.host import is_posix
from shapewise.machine.memory import collecting_seldom
from shapewise.machine.target import find_target
from shapewise.passes.decisions import is_heard
from shapewise.passes.planning.policies import Policy, is_built_in
from shapewise.runtime import cache
from shapewise.runtime.arguments import Layout
from shapewise.runtime.calls.fingerprints import Fingerprint, fingerprint

BACKENDS = ("native", "numpy", "reference")
Launch = Callable[[tuple[Array, ...]], list[Array]]
T = TypeVar("T")

COMPILING = threading.RLock()
"""Held while tracing, compiling or packing, so that of several threads one does it, and across a fork."""
if is_posix():
    os.register_at_fork(
        before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release
    )


def remember(known: dict[Any, T], key: Any, value: T, limit: int = 4096) -> T:
    if len(known) >= limit:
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
        self.is_lowered = signature.LOOPS in self.function.attributes
        self._by_bucket: dict[object, Variant] = {}
        self._by_code: dict[Fingerprint, Variant] = {}

    def find(
        self, layouts: Sequence[Layout], constants: Collection[int], policy: Policy, threads: int | None
    ) -> Variant:
        """Each bucket of sizes is planned, unless an earlier run did that. Only a new plan gets new code."""
        key = (policy, threads, *[layout.strides for layout in layouts], *self._sizes.buckets(layouts))
        if variant := self._by_bucket.get(key):
            return variant
        with COMPILING, collecting_seldom():
            if variant := self._by_bucket.get(key):
                return variant
            stored = self._stored_under(policy, threads, sorted(constants), *key[2:])
            if stored and (entry := cache.load(stored)):
                code, places, arguments = pickle.loads(entry)
                moved = dict(zip(places, self.fingerprint.places))
                code = code._replace(places=tuple(moved.get(place, place) for place in code.places))
                with suppress(_Evicted):
                    return remember(self._by_bucket, key, self._variant(code, arguments, _evicted))
            module = self.specialized(layouts, constants, policy, threads)
            if policy.tile_passes or _has_own_ops(module):  # code that the key must not miss
                tiled(module, policy)
            code, arguments = fingerprint(module), signature.arguments_of(signature.entry_function(module))
            variant = self._variant(code, arguments, lambda: lowered(module))
            if stored:
                # An element is known by its identity, so the copies leave out those that were looked up.
                cache.store(
                    stored, pickle.dumps((code, self.fingerprint.places, list(map(replace, arguments))))
                )
            return remember(self._by_bucket, key, variant)

    def _stored_under(self, policy: Policy, threads: int | None, *call: object) -> list[str] | None:
        """All that the passes read. A user's policy or op is code that may read anything, so it must run."""
        if self.backend != "native" or is_heard() or not is_built_in(policy, threads) or self._has_own_ops:
            return None
        host = find_target("host", threads)
        machine = self._target, threads, host, host.features, host.profile
        names = [argument.name for argument in self.arguments]
        return ["plan", self.fingerprint.digest, policy.name, repr(machine), repr(names), repr(call)]

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.module)

    @cached_property
    def _has_own_ops(self) -> bool:
        return _has_own_ops(self.module)

    @cached_property
    def _sizes(self) -> "_DynamicSizes":
        return _DynamicSizes(self.function, [] if self.is_lowered else self.arguments)

    def specialized(
        self, layouts: Sequence[Layout], constants: Collection[int], policy: Policy, threads: int | None
    ) -> ModuleOp:
        """A copy of the entry function and its callees, planned and taken through the tensor passes."""
        from shapewise.passes.pipeline import LowerToTilesPass, run_pipeline  # late: a warm start needs none

        *callees, function = (original.clone() for original in with_callees(self.function))
        module = ModuleOp([*callees, function], dict(self.module.attributes))
        if self.is_lowered:
            return module
        annotate(function, self.arguments, layouts, constants)
        signature.set_examples(function, [layout.shape for layout in layouts])
        run_pipeline(module, policy, threads, self._target, stop=LowerToTilesPass)
        # The sizes and the estimates would make equal code look different.
        signature.set_examples(signature.entry_function(module), None)
        for op in module.walk():
            op.attributes.pop("reason", None)
            op.attributes.pop("kinds", None)  # of a fusion: the steps that led to it
        return module

    def _variant(self, code: Fingerprint, arguments: list[Argument], loops: Callable[[], FuncOp]) -> Variant:
        if code not in self._by_code:
            self._by_code[code] = Variant(self._build(code, loops), arguments)
        return self._by_code[code]

    def _build(self, code: Fingerprint, loops: Callable[[], FuncOp]) -> Code:
        if self.backend == "numpy":
            from shapewise.runtime.checked import CheckedCode

            return CheckedCode(loops())
        from shapewise.runtime.codegen import native_code

        return native_code(code.digest, loops, self._machine, code.places)


def _has_own_ops(module: ModuleOp) -> bool:
    return not all(type(op).__module__.startswith(("shapewise.", "xdsl.")) for op in module.walk())


class _Evicted(Exception):
    """The cache has a plan, but no longer its code."""


def _evicted() -> NoReturn:
    raise _Evicted


class _DynamicSizes:
    """Those of every value, since a plan depends on them all: the rest of a slice may be 1 or not."""

    def __init__(self, function: FuncOp, arguments: Sequence[Argument]) -> None:
        self._axes = [
            (signature.size_name(index, axis), index, axis)
            for index, argument in enumerate(arguments)
            for axis, size in enumerate(argument.shape)
            if size is UNKNOWN
        ]
        self._sizes: list[Dim] = []
        rules = SymbolicSizes()
        if self._axes:
            shapes = signature.symbolic_shapes(function, rules).values()
            self._sizes = list(dict.fromkeys(n for shape in shapes for n in shape if isinstance(n, Symbol)))
        self._choices = [(str(name), *pair) for pair, name in rules.choices.items()]

    def buckets(self, layouts: Sequence[Layout]) -> list[int]:
        values = {name: layouts[index].shape[axis] for name, index, axis in self._axes}
        for name, a, b in self._choices:
            first = value_of(a, values)
            values[name] = value_of(b, values) if first == 1 else first
        return [bucket(value_of(size, values)) for size in self._sizes]


def tiled(module: ModuleOp, policy: Policy) -> ModuleOp:
    """A specialized module, taken in place to tiles and through the policy's passes on those."""
    from shapewise.passes.pipeline import LowerToLoopsPass, LowerToTilesPass, run_pipeline

    run_pipeline(module, policy, start=LowerToTilesPass, stop=LowerToLoopsPass)
    return module


def lowered(module: ModuleOp) -> FuncOp:
    """The entry function of a specialized module, which is taken to the loop level in place."""
    from shapewise.dialects.tile.ops import has_tiles
    from shapewise.passes.pipeline import LowerToLoopsPass, run_pipeline

    if signature.tensor_functions(module) or has_tiles(signature.entry_function(module)):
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
