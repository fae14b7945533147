"""Compiled programs.

A call looks its arrays' shapes, strides and dtypes up among the launches that it has made. Only a
miss checks them, plans for their bucket and, if the plan is new, generates code.
"""

import os
from collections.abc import Mapping, Sequence
from itertools import combinations
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from shapewise import variants
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.plan import MAX_THREADS
from shapewise.dialects.signature import Argument, arguments_of, entry_function
from shapewise.dialects.sizes import UNKNOWN, Shape
from shapewise.dialects.target import available_cores, find_target
from shapewise.passes.plan import checked_threads
from shapewise.passes.planning.policies import PolicySpec, load_policy
from shapewise.passes.planning.problem import bucket
from shapewise.runtime.arguments import (
    PanelArray,
    admit,
    check_no_overlap,
    conform,
    overlap,
    strides_to_compile,
)
from shapewise.runtime.memory import require_memory
from shapewise.source import read_module, verify_program
from shapewise.variants import BACKENDS, Launch, Variant

if TYPE_CHECKING:
    from shapewise.runtime.native import KernelTime

MAX_LAUNCHES = 4096
LAYOUT = attrgetter("shape", "strides", "dtype")


class Settings:
    threads: int | None = None


def set_num_threads(n: int) -> None:
    """Bound the threads of the functions, and of programs compiled without `threads`."""
    Settings.threads = checked_threads(n)


def remember(launches: dict[Any, Any], key: Any, launch: Any) -> None:
    if len(launches) >= MAX_LAUNCHES:
        launches.clear()
    launches[key] = launch


class Program:
    """What `compile` returns. Call it with arrays, by position or by name."""

    def __init__(
        self,
        module: ModuleOp,
        backend: str = "native",
        policy: PolicySpec = "default",
        threads: int | None = None,
        constants: Mapping[str, Any] | None = None,
        target: str = "host",
    ) -> None:
        if backend not in BACKENDS:
            raise ShapewiseError(unknown_name("backend", backend, BACKENDS))
        self.module, self._function, self._backend = module, entry_function(module), backend
        self._threads = None if threads is None else checked_threads(threads)
        self._policy, self._machine = load_policy(policy, self._threads), find_target(target)
        self._target = None if target == "host" else self._machine
        self._all = arguments_of(self._function)
        self._constants = self._bind(constants or {})
        self.arguments = [argument for i, argument in enumerate(self._all) if i not in self._constants]
        self._indices = {i for i, a in enumerate(self.arguments) if not a.shape and not a.element.is_float}
        self._launches: dict[Any, Launch] = {}
        self._by_bucket: dict[Any, Variant] = {}
        self._by_text: dict[str, Variant] = {}
        self._conformed: dict[Argument, Array] = {}

    def _bind(self, constants: Mapping[str, Any]) -> dict[int, Array]:
        if not isinstance(constants, Mapping):
            raise ShapewiseError(
                f"constants must map argument names to arrays, not be a {type(constants).__name__}"
            )
        index_of, bound = {argument.name: i for i, argument in enumerate(self._all)}, {}
        for name, value in constants.items():
            if name not in index_of:
                raise ShapewiseError(unknown_name("argument", name, index_of))
            argument = self._all[index_of[name]]
            if argument.is_updated:
                raise ShapewiseError(f"argument '{name}' is updated in place, so it cannot be a constant")
            require_memory((array := admit(argument, value)).nbytes, f"copying constant '{name}'")
            bound[index_of[name]] = np.array(array, order="C")
        return bound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """One array, or a tuple of them if the function does not have exactly one result."""
        if kwargs or len(args) != len(self.arguments):
            args = self._in_order(args, kwargs)
        if self._indices:
            args = tuple(
                [np.asarray(v) if type(v) is int and i in self._indices else v for i, v in enumerate(args)]
            )
        if (launch := self._known_launch(args)) is None:
            launch, args = self._launch_for(args)
        results = launch(args)
        return results[0] if len(results) == 1 else tuple(results)

    def profile(self, /, *args: Any, **kwargs: Any) -> list["KernelTime"]:
        """Run once, and return each kernel's name, source location and seconds."""
        if self._backend != "native":
            raise ShapewiseError(f"only the native backend has a profile, not {self._backend}")
        arrays = self._admitted(self._in_order(args, kwargs))
        variant, threads = self._variant(arrays), self._thread_limit()
        ready = self._ready(variant, arrays)
        return variant.code.bind(ready, threads).profile(ready)  # type: ignore[attr-defined]

    def _key(self, arrays: Sequence[Array]) -> Any:
        return Settings.threads, *map(type, arrays), *map(LAYOUT, arrays)

    def _known_launch(self, arrays: Sequence[Any]) -> Launch | None:
        try:
            return self._launches.get(self._key(arrays))
        except (AttributeError, TypeError):  # not arrays
            return None

    def _in_order(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        names = [argument.name for argument in self.arguments]
        if len(args) > len(names):
            raise ShapewiseError(
                f"the program takes {len(names)} arguments ({', '.join(names)}), not {len(args)}"
            )
        for name in kwargs:
            if name not in names:
                is_bound = any(argument.name == name for argument in self._all)
                raise ShapewiseError(
                    f"argument '{name}' is bound as a constant"
                    if is_bound
                    else unknown_name("argument", name, names)
                )
            if name in names[: len(args)]:
                raise ShapewiseError(f"argument '{name}' is given twice")
        if missing := [name for name in names[len(args) :] if name not in kwargs]:
            raise ShapewiseError(f"argument '{missing[0]}' is missing")
        return (*args, *[kwargs[name] for name in names[len(args) :]])

    def _admitted(self, values: Sequence[Any]) -> tuple[Array, ...]:
        arrays = tuple(map(admit, self.arguments, values))
        check_no_overlap(self.arguments, arrays)
        return arrays

    def _launch_for(self, values: Sequence[Any]) -> tuple[Launch, tuple[Array, ...]]:
        arrays = self._admitted(values)
        if launch := self._known_launch(arrays):
            return launch, arrays
        if self._backend == "reference":
            return lambda given: variants.run_reference(self._function, self._with_constants(given)), arrays
        variant = self._variant(arrays)
        ready = self._ready(variant, arrays)
        bound = variant.code.bind(ready, self._thread_limit())
        free = [i for i in range(len(ready)) if i not in self._constants]
        if any(ready[i] is not array for i, array in zip(free, arrays)):
            return lambda given: self._run_on_copies(bound, ready, given), arrays
        constants = {i: ready[i] for i in self._constants}
        launch = _with_bound(bound, constants) if constants else bound
        launch = _rechecking(launch, self.arguments)
        remember(self._launches, self._key(arrays), launch)
        return launch, arrays

    def _run_on_copies(
        self, launch: Launch, ready: tuple[Array, ...], given: tuple[Array, ...]
    ) -> list[Array]:
        results = launch(ready)
        for argument, copy, original in zip(self._all, ready, self._with_constants(given)):
            if argument.is_updated and copy is not original:
                original[...] = copy
        return results

    def _thread_limit(self) -> int:
        return self._threads or min(Settings.threads or MAX_THREADS, available_cores())

    def _with_constants(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        return _merged(arrays, self._constants)

    def _ready(self, variant: Variant, arrays: Sequence[Array]) -> tuple[Array, ...]:
        for index, array in self._constants.items():
            if variant.arguments[index] not in self._conformed:
                self._conformed[variant.arguments[index]] = conform(variant.arguments[index], array)
        return tuple(
            self._conformed[argument] if index in self._constants else conform(argument, array)
            for index, (argument, array) in enumerate(zip(variant.arguments, self._with_constants(arrays)))
        )

    def _variant(self, free: Sequence[Array]) -> Variant:
        arrays = self._with_constants(free)
        strides = tuple(map(strides_to_compile, self._all, arrays))
        shapes: list[Shape] = [a.shape if a.panels else array.shape for a, array in zip(self._all, arrays)]
        dynamic = [
            size for a, shape in zip(self._all, shapes) for size, s in zip(shape, a.shape) if s is UNKNOWN
        ]
        threads = self._threads or (Settings.threads and min(Settings.threads, available_cores()))
        key = (threads, strides, *map(bucket, dynamic))
        if key not in self._by_bucket:
            constants = [index in self._constants for index in range(len(arrays))]
            module = variants.specialized(
                self.module, strides, constants, shapes, self._policy, threads, self._target
            )
            if (text := variants.fingerprint(module)) not in self._by_text:
                self._by_text[text] = variants.build(module, text, self._backend, self._machine)
            remember(self._by_bucket, key, self._by_text[text])
        return self._by_bucket[key]


def _merged(arrays: Sequence[Array], constants: Mapping[int, Array]) -> tuple[Array, ...]:
    merged = list(arrays)
    for index in sorted(constants):
        merged.insert(index, constants[index])
    return tuple(merged)


def _rechecking(launch: Launch, arguments: Sequence[Argument]) -> Launch:
    """Adds the checks that arrays of one layout may pass at one call and fail at the next."""
    updated = [i for i, argument in enumerate(arguments) if argument.is_updated]
    nibbles = [i for i, argument in enumerate(arguments) if argument.element.bits == 4]
    pairs = list(combinations(updated, 2))

    def checked(arrays: tuple[Array, ...]) -> list[Array]:
        for i in updated:
            if not arrays[i].flags.writeable:
                admit(arguments[i], arrays[i])
        for i, j in pairs:
            if overlap(arrays[i], arrays[j]):
                check_no_overlap(arguments, arrays)
        for i in nibbles:
            if type(arrays[i]) is not PanelArray:
                admit(arguments[i], arrays[i])
        return launch(arrays)

    return checked if updated or nibbles else launch


def _with_bound(launch: Launch, constants: Mapping[int, Array]) -> Launch:
    return lambda arrays: launch(_merged(arrays, constants))


def compile(
    path_or_text: str | os.PathLike[str] | ModuleOp,
    backend: str = "native",
    policy: PolicySpec = "default",
    threads: int | None = None,
    constants: Mapping[str, Any] | None = None,
    target: str = "host",
) -> Program:
    """Read and verify IR from any stage. Its code is generated at the first call with each kind of shape."""
    if isinstance(path_or_text, ModuleOp):
        verify_program(module := path_or_text)
    else:
        module = read_module(path_or_text)
    return Program(module, backend, policy, threads, constants, target)
