"""`sw.scan`: a Python function as the step of a recurrence."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shapewise.dialects.elements import F32
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Graph, Tensor, scans
from shapewise.graph.pointwise import tensor_in
from shapewise.graph.precision import narrowed
from shapewise.graph.shapes import broadcast_to
from shapewise.tracing.aliases import new_array
from shapewise.tracing.jit import jit
from shapewise.tracing.tracing import TRACING
from shapewise.tracing.trees import mapped

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(step: Step, first: Any, inputs: Any) -> tuple[Any, Any]:
    """Runs `state, output = step(state, x)` for each x along the first axis of `inputs`.

    Returns the last state, and the outputs stacked along a new first axis. Each may be a tuple of arrays.
    """
    if not callable(step):
        raise ShapewiseError(f"scan takes a function as its step, not a {type(step).__name__}")
    if (graph := TRACING.get()) is None:
        if not all(map(np.ndim, leaves := _leaves(inputs))) or not leaves:
            raise ShapewiseError(_NO_INPUTS)
        return _on_arrays(step, mapped(_as_array, first), inputs)
    states, xs = ([tensor_in(graph, leaf) for leaf in _leaves(tree)] for tree in (first, inputs))
    if not xs or not all(x.ndim for x in xs):
        raise graph.error(_NO_INPUTS)
    outputs = None

    def flat_step(states: list[Tensor], xs: list[Tensor]) -> list[Tensor]:
        nonlocal outputs
        outer, graph.step = graph.step, object()
        returned = step(_filled(first, states), _filled(inputs, xs))
        graph.step = outer
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise _fault(graph, "must return its next state and its output, which may be None")
        following, outputs = returned
        if _form(following) != _form(first):
            raise _fault(graph, f"changes its state from {_form(first)} to {_form(following)}")
        checked = [_next_state(graph, *pair) for pair in zip(states, _leaves(following))]
        return checked + [tensor_in(graph, leaf) for leaf in _leaves(outputs)]

    results = scans.scan(flat_step, states, xs)
    return _filled(first, results), _filled(outputs, results[len(states) :])


_NO_INPUTS = "scan needs an input, and each input a first axis to walk along"
_on_arrays = jit(scan, dynamic={"inputs": [0]})


def _as_array(name: str, leaf: Any) -> Any:
    """So that a new first value needs no compile."""
    return (
        np.float32(leaf) if isinstance(leaf, float) else np.asarray(leaf) if isinstance(leaf, int) else leaf
    )


def _leaves(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    mapped(lambda _, leaf: leaf is None or leaves.append(leaf), tree)  # type: ignore[func-returns-value]
    return leaves


def _filled(tree: Any, tensors: list[Tensor]) -> Any:
    following = iter(tensors)
    return mapped(lambda _, leaf: None if leaf is None else new_array(next(following), False), tree)


def _form(tree: Any) -> str:
    return repr(mapped(lambda _, leaf: None if leaf is None else "array", tree)).replace("'array'", "array")


def _next_state(graph: Graph, old: Tensor, returned: Any) -> Tensor:
    new = tensor_in(graph, narrowed(returned) if old.element is F32 else returned)
    if (new.element, new.shape) != (old.element, old.shape):
        before, after = (f"{x.dtype}{list(x.shape)}" for x in (old, new))
        raise _fault(graph, f"changes its state from {before} to {after}")
    return broadcast_to(new, old.shape)  # in case only one of them is dynamic


def _fault(graph: Graph, problem: str) -> ShapewiseError:
    return graph.error(f"the step of a scan {problem}")
