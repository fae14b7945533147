"""Running a Python function on tensors: as a program of its own, or inside another trace."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from shapewise.dialects.elements import element_for
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Graph, Size, Tensor, Weights
from shapewise.graph.calls import Callee
from shapewise.runtime.calls.program import Traced
from shapewise.tracing.packing import PackedWeights
from shapewise.tracing.trees import is_array, mapped, plain_array, static_key

TRACING: ContextVar[Graph | None] = ContextVar("tracing", default=None)
Run = Callable[[dict[str, Any]], Any]
"""Calls the user's function with its arguments by name."""


@contextmanager
def _tracing(graph: Graph) -> Iterator[None]:
    token = TRACING.set(graph)
    try:
        yield
    except (IndexError, TypeError, ValueError) as error:
        # NumPy hides some of our refusals behind an error of its own.
        if isinstance(refusal := error.__cause__ or error.__context__, ShapewiseError):
            raise refusal from None
        raise
    finally:
        TRACING.reset(token)


class Results:
    """What a function returned, with a gap for each tensor."""

    def __init__(self, graph: Graph, function: Any, returned: Any) -> None:
        # From here on the place is the function's own: that of one of its callers would enter the code.
        code = getattr(inspect.unwrap(function), "__code__", None)
        graph.follows_python, graph.location = False, code and (code.co_filename, code.co_firstlineno, 1)
        self.tensors: list[Tensor] = []
        self._tree = mapped(lambda _, leaf: self._gap(graph, leaf), returned)

    def _gap(self, graph: Graph, leaf: Any) -> int | None:
        if leaf is None:
            return None
        self.tensors.append(graph.constant(leaf))
        return len(self.tensors) - 1

    def filled(self, values: Sequence[Any]) -> Any:
        if self._tree == 0:
            return values[0]
        if type(self._tree) is tuple and self._tree == tuple(range(len(values))):
            return tuple(values)
        return mapped(lambda _, gap: None if gap is None else values[gap], self._tree)


class Slot(NamedTuple):
    """An argument of a trace: an array, with None for each dynamic size."""

    shape: tuple[int | None, ...]
    element: Any


def _hashable(name: str, value: Any) -> tuple[Any, ...]:
    try:
        hash(value)
    except TypeError:
        raise ShapewiseError(
            f"argument '{name}' is a {type(value).__name__}: neither an array, nor a list, tuple or dict, "
            "nor a hashable value to compile in"
        ) from None
    return static_key(value)


class Signature:
    """What a trace depends on, of the arguments of one call."""

    def __init__(self, arguments: dict[str, Any], dynamic: Mapping[str, Sequence[int]]) -> None:
        self._arguments, self._dynamic = arguments, dynamic
        self._slots: dict[str, Slot] = {}
        self._parts: list[Any] = []
        self.arrays: list[Any] = []
        mapped(self._visit, arguments, key=self._parts)
        self.key = tuple(self._parts)

    def _visit(self, name: str, leaf: Any) -> None:
        if isinstance(leaf, PackedWeights):
            self._parts.append(leaf._signature)
            self.arrays += leaf._arrays
        elif is_array(leaf):
            self.arrays.append(array := plain_array(leaf, name))
            axes = [
                a for key, axes in self._dynamic.items() if f"{name}.".startswith(f"{key}.") for a in axes
            ]
            if any(not -array.ndim <= axis < array.ndim for axis in axes):
                raise ShapewiseError(f"dynamic names axes {axes} of '{name}', which has rank {array.ndim}")
            shape = (None if i in axes or i - array.ndim in axes else n for i, n in enumerate(array.shape))
            self._slots[name] = Slot(tuple(shape), element_for(array, name))
            self._parts.append(self._slots[name])
        else:
            self._parts += _hashable(name, leaf)

    def trace(self, function: Any, run: Run) -> tuple[Traced, Results]:
        graph = Graph(follows_python=True)

        def declared(name: str, leaf: Any) -> Any:
            if isinstance(leaf, PackedWeights):
                return graph.weights(name, leaf)
            return graph.argument(name, *self._slots[name], np.shape(leaf)) if is_array(leaf) else leaf

        with _tracing(graph):
            results = Results(graph, function, run(mapped(declared, self._arguments)))
        return graph.finish(results.tensors), results


def _entered(graph: Graph, name: str, leaf: Any) -> Any:
    """An argument of a nested call, as the traced value that it would be in a call from outside."""
    if isinstance(leaf, PackedWeights | Tensor | Weights):
        return graph.constant(leaf)
    if isinstance(leaf, Size) or not is_array(leaf):
        return leaf
    return graph.captures.borrowed(leaf if isinstance(leaf, np.ndarray) else plain_array(leaf, name))


def inlined(graph: Graph, run: Run, arguments: dict[str, Any]) -> Any:
    return run(mapped(lambda name, leaf: _entered(graph, name, leaf), arguments))


def called(graph: Graph, function: Any, run: Run, arguments: dict[str, Any]) -> Any:
    """A `func.call` of the function, which is traced once for each signature."""
    key: list[Any] = [function]
    operands: list[Tensor] = []

    def visit(name: str, leaf: Any) -> Any:
        leaf = graph.constant(leaf) if isinstance(leaf, Size) else _entered(graph, name, leaf)
        if isinstance(leaf, Weights):
            operands.extend(leaf.operands.values())
            key.append((leaf.options, *((name, x.value.type) for name, x in leaf.operands.items())))
        elif isinstance(leaf, Tensor):
            operands.append(leaf)
            key.append((leaf.element, leaf.symbols, *map(graph.sizes.example, leaf.symbols)))
        else:
            key.extend(_hashable(name, leaf))
        return leaf

    arguments = mapped(visit, arguments, key=key)
    if (callee := graph.callees.get(tuple(key))) is None:
        callee = Callee(graph)

        def declared(name: str, leaf: Any) -> Any:
            if isinstance(leaf, Weights):
                parts = {part: callee.like(f"{name}.{part}", x) for part, x in leaf.operands.items()}
                return Weights(callee.graph, leaf.shape, parts, leaf.options)
            return callee.like(name, leaf) if isinstance(leaf, Tensor) else leaf

        with _tracing(callee.graph):
            callee.results = Results(callee.graph, function, run(mapped(declared, arguments)))
        callee.finish(
            re.sub(r"\W", "", getattr(function, "__name__", ""), flags=re.ASCII) or "callee",
            callee.results.tensors,
        )
        graph.callees[tuple(key)] = callee
    return callee.results.filled(callee.call(graph, operands))
