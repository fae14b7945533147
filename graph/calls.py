"""Calls of one traced function from another, so that it is compiled once for all of them."""

import operator
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import MemRefType
from xdsl.dialects.func import CallOp

from shapewise.dialects.signature import infer_shapes, returned
from shapewise.dialects.symbols import Symbol, value_of
from shapewise.graph.builder import Graph
from shapewise.graph.tensor import Tensor


class Callee:
    """Declare its arguments with `like`, build on them, then `finish` it and `call` it at will."""

    def __init__(self, caller: Graph) -> None:
        self._caller = caller
        self.graph = type(caller)(follows_python=caller.follows_python, assume_equal=caller.assume_equal)
        self.graph.location, self.graph.callees = caller.location, caller.callees
        self.results: Any = None
        self.given: list[Any] = []
        """For its front end to keep what the function returned, and what it was given."""
        self._shapes: dict[Any, Any] = {}

    def like(self, name: str, outer: Tensor) -> Tensor:
        sizes = [str(size) if isinstance(size, Symbol) else size for size in outer.symbols]
        example = list(map(outer.graph.sizes.example, outer.symbols))
        is_cache = isinstance(outer.value.type, MemRefType)
        return self.graph.argument(name, sizes, outer.element if is_cache else outer.value.type, example)

    def finish(self, name: str, outputs: Sequence[Any]) -> None:
        taken = {"main", *(callee.function.sym_name.data for callee in self._caller.callees.values())}
        while name in taken:
            name += "_"
        self.function = self.graph.function(name, outputs)

    def call(self, caller: Graph, given: Sequence[Any]) -> list[Tensor]:
        """What the callee captured, its caller captures and passes on."""
        inner = self.graph
        captured = inner.captures.passed_by(caller)
        operands = [
            caller.cache(outer) if isinstance(argument.value.type, MemRefType) else caller.constant(outer)
            for outer, argument in zip([*given, *captured], inner.arguments.values(), strict=True)
        ]
        self._pass_on_guards(caller, operands)
        symbols = tuple(operand.symbols for operand in operands)
        if (caller, symbols) not in self._shapes:
            shapes = infer_shapes(self.function, symbols, caller.sizes)
            self._shapes[caller, symbols] = [shapes[value] for value in returned(self.function)]
        types = self.function.function_type.outputs.data
        op = caller.append(CallOp(self.function.sym_name.data, [x.value for x in operands], types))
        return list(map(caller.tensor, op.results, self._shapes[caller, symbols]))

    def _pass_on_guards(self, caller: Graph, operands: Sequence[Tensor]) -> None:
        """The caller is asked what the callee was, so that its guards cover both."""
        guards = self.graph.sizes.guards
        outer = {name: operands[argument].symbols[axis] for argument, axis, name in guards.axes}
        for size, test in guards.answers:
            if test is operator.ge:
                caller.sizes.at_least(value_of(size, outer), 0)
            else:
                caller.sizes.is_equal(value_of(size, outer), 0)
        for name, size in outer.items():
            caller.sizes.meet(size, value_of(self.graph.sizes.resolved(Symbol.named(name)), outer))
