"""Running a Python function on tensors: as a program of its own, or inside another trace."""

import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Graph, Size, Tensor, Weights
from shapewise.graph.calls import Callee
from shapewise.graph.captures import StandIn
from shapewise.graph.places import Place
from shapewise.tracing.aliases import Link, TracedArray, new_array
from shapewise.tracing.packing import PackedWeights
from shapewise.tracing.reach import Reach
from shapewise.tracing.trees import is_array, mapped, static_key

TRACING: ContextVar[Graph | None] = ContextVar("tracing", default=None)
Run = Callable[[dict[str, Any]], Any]
"""Calls the user's function with its arguments by name."""


class Results:
    """What a function returned, with a gap for each tensor; and which of its arguments it updated."""

    reach: Reach
    """Of a function that another calls: what it reached before it was traced."""

    def __init__(self, graph: Graph, returned: Any, given: Sequence[Any]) -> None:
        """`given` is what the function got for each of the graph's first arguments."""
        self.leaves: list[Any] = []
        self._tree = mapped(self._gap, returned)
        self.is_one_array = self._tree == 0
        self.count, self.location = len(self.leaves), graph.error("").location
        declared = zip(given, graph.arguments.values())
        self.updated = [i for i, (x, argument) in enumerate(declared) if graph.constant(x) is not argument]
        """Their new values follow the results."""
        self.leaves += [given[i] for i in self.updated]

    def _gap(self, _: str, leaf: Any) -> int | None:
        if leaf is None:
            return None
        self.leaves.append(leaf)
        return len(self.leaves) - 1

    def filled(self, values: Sequence[Any]) -> Any:
        if self.is_one_array:
            return values[0]
        if type(self._tree) is tuple and self._tree == tuple(range(len(values))):
            return tuple(values)
        return mapped(lambda _, gap: None if gap is None else values[gap], self._tree)


def traced(graph: Graph, function: Any, run: Callable[[], Any], given: Sequence[Any]) -> Results:
    token = TRACING.set(graph)
    try:
        returned = run()
    except (IndexError, TypeError, ValueError) as error:
        # NumPy hides some of our refusals behind an error of its own.
        if isinstance(refusal := error.__cause__ or error.__context__, ShapewiseError):
            raise refusal from None
        raise
    finally:
        TRACING.reset(token)
    if graph.follows_python:
        # From here on the place is the function's own: that of one of its callers would enter the code.
        graph.follows_python, graph.location = False, place_of(function)
    return Results(graph, returned, given)


def place_of(function: Any) -> Place | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code and (code.co_filename, code.co_firstlineno, 1)


def inlined(graph: Graph, run: Run, arguments: dict[str, Any]) -> Any:
    def entered(_: str, leaf: Any) -> Any:
        """As in a call from outside, an array or packed weights can be indexed by a traced value."""
        if type(leaf) is np.ndarray:
            return StandIn(leaf, None)
        return graph.constant(leaf) if isinstance(leaf, PackedWeights) else leaf

    return run(mapped(entered, arguments))


def called(graph: Graph, function: Any, run: Run, arguments: dict[str, Any]) -> Any:
    """A `func.call` of the function, which is traced once for each signature."""
    key: list[Any] = [function]
    operands: list[Any] = []
    roots = [function]

    def visit(_: str, leaf: Any) -> Any:
        if not (is_array(leaf) or isinstance(leaf, PackedWeights | Weights | Size)):
            key.append(static_key(leaf) if isinstance(leaf, Hashable) else object())
            roots.append(leaf)
            return leaf
        if isinstance(value := graph.constant(leaf), Weights):
            operands.extend(value.operands.values())
            key.append((value.options, *((name, x.value.type) for name, x in value.operands.items())))
            return value
        operands.append(leaf)
        key.append((value.element, value.symbols, *map(graph.sizes.example, value.symbols)))
        return value

    arguments = mapped(visit, arguments, key=key)
    while (callee := graph.callees.get(tuple(key))) and not _is_unchanged(callee.results.reach):
        key.append(None)
    if callee is None:
        reach = Reach(roots)
        callee = graph.callees[tuple(key)] = _callee(graph, function, run, arguments)
        callee.results.reach = reach
    outputs, results = callee.call(graph, operands), callee.results
    for number, new in zip(results.updated, outputs[results.count :]):
        arrays = [x for x in operands if isinstance(x, TracedArray)]
        array = operands[number]
        if not isinstance(array, TracedArray) or sum(x.owner is array.owner for x in arrays) > 1:
            raise graph.error("this call updates an argument that is captured, or that another one overlaps")
        array.update(new)
    return results.filled([_result(callee, operands, *pair) for pair in zip(results.leaves, outputs)])


def _is_unchanged(reach: Reach) -> bool:
    loans = [x._loan for x in reach.identified if isinstance(x, StandIn) and x._loan]
    return reach.is_current() and not reach.is_open and not any(loan.has_changed() for loan in loans)


def _callee(graph: Graph, function: Any, run: Run, arguments: dict[str, Any]) -> Callee:
    callee = Callee(graph)

    def declared(name: str, leaf: Any) -> Any:
        if isinstance(leaf, Weights):
            parts = {part: callee.like(f"{name}.{part}", x) for part, x in leaf.operands.items()}
            callee.given += parts.values()
            return Weights(callee.graph, leaf.shape, parts, leaf.options)
        if not isinstance(leaf, Tensor):
            return leaf
        callee.given.append(new_array(callee.like(name, leaf), False))
        return callee.given[-1]

    inner = mapped(declared, arguments)
    callee.results = traced(callee.graph, function, lambda: run(inner), callee.given)
    name = re.sub(r"\W", "", getattr(function, "__name__", ""), flags=re.ASCII)
    callee.finish(name or "callee", callee.results.leaves)
    return callee


def _result(callee: Callee, operands: Sequence[Any], returned: Any, output: Tensor) -> Any:
    """It may be one of the call's arguments, or a view of one."""
    if not isinstance(returned, TracedArray):
        return new_array(output, False)
    for inner, outer in zip(callee.given, operands):
        if returned.owner is inner and isinstance(outer, TracedArray):
            return outer if returned is inner else TracedArray(output, False, Link(outer))
    return new_array(output, returned.is_dense)
