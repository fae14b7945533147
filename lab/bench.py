"""Whole programs under several policies: an IR file, an ONNX model or a language model."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import shapewise as sw
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.signature import arguments_of, entry_function
from shapewise.lab.cases import Case, Shapes
from shapewise.lab.samples import with_own_caches
from shapewise.lab.timing import Call, rounds
from shapewise.machine.memory import require_memory
from shapewise.passes.planning.policy import Policy

LEAST_ROUNDS = 5
_ASSUMED_LENGTH = 128


@dataclass(frozen=True)
class Measure:
    """One thing that was timed: a call, or a model's prefill or decoding."""

    name: str
    seconds: Mapping[str, Sequence[float]]
    """For each policy, its time in each round."""
    tokens: int = 0

    def summary(self, policy: str) -> dict[str, Any]:
        """Rounds are paired, so that the ratio to the first policy holds while the machine drifts."""
        times, first = self.seconds[policy], next(iter(self.seconds.values()))
        low, median, high = statistics.quantiles(times, method="inclusive")
        slower, ratio, faster = statistics.quantiles(
            [a / b for a, b in zip(first, times)], method="inclusive"
        )
        rate = {"tokens_per_second": self.tokens / median} if self.tokens else {}
        return {
            "seconds": median,
            "quartiles": [low, high],
            "spread": (high - low) / median,
            **rate,
            "speedup": ratio,
            "speedup_quartiles": [slower, faster],
            "rounds": len(times),
        }


def time_calls(calls: Mapping[str, Call], seconds: float) -> list[Measure]:
    for call in calls.values():
        call()  # compiles
    return [Measure("call", rounds(calls, seconds, LEAST_ROUNDS, time.perf_counter))]


def program_call(case: Case, inputs: Mapping[str, Array], policy: Policy, threads: int | None) -> Call:
    constants = {a.name: inputs[a.name] for a in arguments_of(entry_function(case.module)) if a.constant}
    program = sw.compile(case.module, policy=policy, threads=threads, constants=constants)
    return partial(program, *with_own_caches(program.arguments, inputs).values())


def onnx_calls(
    path: Path,
    given: Mapping[str, Array],
    shapes: Shapes,
    policies: Mapping[str, Policy],
    threads: int | None,
) -> tuple[dict[str, Call], dict[str, Array]]:
    """Also returns the inputs."""
    from shapewise.onnx import Backend
    from shapewise.onnx.files import load_model

    model = load_model(path)
    prepared = {
        name: Backend.prepare(model, policy=policy, threads=threads) for name, policy in policies.items()
    }
    inputs = _onnx_inputs(model.graph, given, shapes)
    return {name: partial(ready.run, inputs) for name, ready in prepared.items()}, inputs


def _onnx_inputs(graph: Any, given: Mapping[str, Array], shapes: Shapes) -> dict[str, Array]:
    """An open size follows its namesake; or else it is 1 on the first axis, and a length on any other."""
    from onnx.helper import tensor_dtype_to_np_dtype

    weights = {tensor.name for tensor in graph.initializer}
    types = {value.name: value.type.tensor_type for value in graph.input if value.name not in weights}
    shapes = {**shapes, **{name: array.shape for name, array in given.items()}}
    named: dict[object, int] = {}
    for name, shape in shapes.items():
        if name not in types:
            raise ShapewiseError(unknown_name("input", name, types))
        named |= {axis.dim_param: size for axis, size in zip(types[name].shape.dim, shape) if axis.dim_param}
    inputs, rng = dict(given), np.random.default_rng(0)
    for name in [name for name in types if name not in given]:
        shape = shapes.get(name) or tuple(
            axis.dim_value or named.setdefault(axis.dim_param or (name, at), _ASSUMED_LENGTH if at else 1)
            for at, axis in enumerate(types[name].shape.dim)
        )
        require_memory(8 * int(np.prod(shape, dtype=object)), f"making up input {name!r}")
        dtype = tensor_dtype_to_np_dtype(types[name].elem_type)
        # 0 is an id of every table, and 1 in a mask hides nothing.
        whole = np.full(shape, dtype.kind == "b" or "mask" in name.lower())
        inputs[name] = (whole if dtype.kind in "biu" else rng.standard_normal(shape)).astype(dtype)
    return inputs


def time_models(
    models: Mapping[str, Any], prompt: int, new_tokens: int, seconds: float, report: Callable[[str], None]
) -> list[Measure]:
    """The same random prompt for all. Prefill lasts until the first new token, and decoding from then on."""
    ids = np.random.default_rng(0).integers(0, next(iter(models.values())).config.vocabulary, prompt)

    def generate(model: Any, count: int) -> tuple[float, float]:
        start = time.perf_counter()
        marks = [time.perf_counter() for _ in model.generate(ids, count + 1, stop_at_eos=False)]
        return marks[0] - start, marks[-1] - marks[0]

    for name, model in models.items():
        report(f"compiling under {name}")
        generate(model, new_tokens)
    report("timing")
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in models}
    order, deadline = list(models), time.perf_counter() + seconds
    while len(times[order[0]]) < LEAST_ROUNDS or time.perf_counter() < deadline:
        for name in order:
            times[name].append(generate(models[name], new_tokens))
        order.append(order.pop(0))
    return [
        Measure(phase, {name: [pair[at] for pair in pairs] for name, pairs in times.items()}, tokens)
        for at, (phase, tokens) in enumerate((("prefill", prompt), ("decode", new_tokens)))
    ]
