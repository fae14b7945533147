"""Compiled programs, as their users call them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.symbols import Guards
from shapewise.passes.planning.policies import PolicySpec
from shapewise.runtime.arguments import admit
from shapewise.runtime.calls.dispatch import Dispatcher
from shapewise.runtime.calls.variants import Variants, remember

if TYPE_CHECKING:
    from shapewise.runtime.native import KernelTime


class Traced(NamedTuple):
    module: ModuleOp
    constants: dict[str, Array]
    """The arguments to bind, by name."""
    caches: dict[str, Array]
    """Captured arrays that it reads or updates where they lie. They follow the declared arguments."""
    guards: Guards = Guards()
    """Which sizes of the declared arguments it serves."""


class Program:
    """What `compile` returns. Call it with arrays, by position or by name."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._variants = dispatcher, dispatcher.variants
        self.module, self.arguments = self._variants.module, dispatcher.arguments
        self._indices = {i for i, a in enumerate(self.arguments) if not a.shape and not a.element.is_float}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """One array, or a tuple of them if the function does not have exactly one result."""
        if kwargs or len(args) != len(self.arguments):
            args = self._in_order(args, kwargs)
        if indices := self._indices:
            args = tuple(
                [np.asarray(v) if type(v) is int and i in indices else v for i, v in enumerate(args)]
            )
        results = self._dispatcher(args)
        return results[0] if len(results) == 1 else tuple(results)

    def profile(self, /, *args: Any, **kwargs: Any) -> list["KernelTime"]:
        """Run once, and return each kernel's name, source location and seconds."""
        return self._dispatcher.profile(self._in_order(args, kwargs))

    def _in_order(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        names = [argument.name for argument in self.arguments]
        if len(args) > len(names):
            raise ShapewiseError(
                f"the program takes {len(names)} arguments ({', '.join(names)}), not {len(args)}"
            )
        for name in kwargs:
            if name in names[: len(args)]:
                raise ShapewiseError(f"argument '{name}' is given twice")
            if name not in names and any(argument.name == name for argument in self._variants.arguments):
                raise ShapewiseError(f"argument '{name}' is bound as a constant")
            if name not in names:
                raise ShapewiseError(unknown_name("argument", name, names))
        if missing := [name for name in names[len(args) :] if name not in kwargs]:
            raise ShapewiseError(f"argument '{missing[0]}' is missing")
        return (*args, *[kwargs[name] for name in names[len(args) :]])


def dispatcher_of(
    traced: Traced,
    backend: str = "native",
    policy: PolicySpec = None,
    threads: int | None = None,
    target: str = "host",
    known: dict[Any, Variants] | None = None,
) -> Dispatcher:
    """For a finished graph, which is verified already. Its constants must not change afterwards.

    They are not copied, and one that several programs need packed is packed once. Graphs that come out equal
    are planned and compiled once too, if they are given the same `known`.
    """
    variants = Variants(traced.module, backend, target)
    if known is not None:
        key = (variants.fingerprint, *traced.constants)
        variants = known.get(key) or remember(known, key, variants, limit=64)
    bound = {
        index: admit(argument, traced.constants[argument.name])
        for index, argument in enumerate(variants.arguments)
        if argument.name in traced.constants
    }
    return Dispatcher(variants, policy, threads, bound, shares=True)
