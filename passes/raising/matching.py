"""What the idioms share: the sweep, what is known of sizes, and saying why a near miss is one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.errors import location_of
from shapewise.dialects.rewriting import Rewrite
from shapewise.dialects.signature import symbolic_shapes, tensor_functions
from shapewise.dialects.sizes import UNKNOWN, Shape, shape_of
from shapewise.passes.decisions import Note, report
from shapewise.passes.planning.describe import real_shapes


class NearMiss(Exception):
    """Says why ops that look like an idiom stay as they are."""


def require(condition: object, why_not: str) -> None:
    if not condition:
        raise NearMiss(why_not)


@contextmanager
def noting_misses(op: SwOp, idiom: str) -> Iterator[None]:
    try:
        yield
    except NearMiss as why:
        report(Note(location_of(op), f"not fused as {idiom}: {why}"))


class KnownShapes:
    """The shapes in a function. Nothing is inferred until a value with a `?` is asked about."""

    def __init__(self, module: ModuleOp, function: FuncOp) -> None:
        self._module, self._function = module, function

    @cached_property
    def _symbolic(self) -> dict[SSAValue, Shape]:
        return symbolic_shapes(self._function)

    @cached_property
    def _real(self) -> dict[SSAValue, Shape]:
        real = dict(real_shapes(self._module))
        return real if real.keys() >= set(self._function.args) else self._symbolic

    def __getitem__(self, value: SSAValue) -> Shape:
        """In symbols: sizes that are equal here are equal at every call."""
        return declared if UNKNOWN not in (declared := shape_of(value.type)) else self._symbolic[value]

    def at_call(self, value: SSAValue) -> Shape:
        """At the call being compiled, if there is one. Its whole bucket shares only which sizes are 1."""
        return declared if UNKNOWN not in (declared := shape_of(value.type)) else self._real[value]

    def record(self, value: SSAValue, shape: Shape) -> SSAValue:
        if UNKNOWN in shape_of(value.type):
            self._symbolic.setdefault(value, shape)
        return value

    def replace(self, rewrite: Rewrite, value: SSAValue) -> None:
        """Finish a rewrite, and hand the old result's shapes on to the new one."""
        old = rewrite.old.output
        symbolic, real = self[old], self.at_call(old)
        if UNKNOWN in shape_of((value := rewrite.finish(value)).type):
            self._real[value], self._symbolic[value] = real, symbolic


def sweep(module: ModuleOp, *idioms: tuple[type[SwOp], Callable[[Any, KnownShapes], None]]) -> None:
    """Try each idiom in turn, once at every op of the type that it starts from."""
    for function in tensor_functions(module):
        shapes = KnownShapes(module, function)
        for op_type, raise_idiom in idioms:
            for op in [op for op in function.body.block.ops if isinstance(op, op_type)]:
                if op.parent:
                    raise_idiom(op, shapes)


def users_of(value: SSAValue) -> set[Any]:
    return {use.operation for use in value.uses}


def steering(ops: Sequence[SwOp]) -> dict[str, Any]:
    """The first `policy` and the first `plan` among a group's ops, for the op that replaces them."""
    named: dict[str, Any] = {"policy": next((op.policy for op in ops if op.policy), None)}
    if planned := next((op for op in ops if op.pinned), None):
        named |= {"plan": planned.pinned, "reason": planned.reason or None}
    return named
