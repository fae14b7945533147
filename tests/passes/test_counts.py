"""What a policy is told of repeated work is what the checked runtime executes."""

import random
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from test_partition import decided

import shapewise as sw
from shapewise.dialects import simd
from shapewise.lowering.fusion.nodes import operations
from shapewise.passes.fusing import pricing
from shapewise.runtime import checked

X = np.ones((24, 240), np.float32)


def executed(function, partition):
    """The square roots and the additions, in lanes."""
    lanes = dict.fromkeys(["sqrt", "add"], 0)

    def count_lanes(kind, result):
        lanes[kind] += np.size(result) * (result.dtype == np.float32)
        return result

    kinds = {simd.SqrtOp: "sqrt", simd.AddOp: "add"}
    counting = {op: f"np.count_lanes('{kind}', {checked.EXPRESSIONS[op]})" for op, kind in kinds.items()}
    text = sw.jit(lambda x: function(x)).ir(X)
    with patch.dict(checked.EXPRESSIONS, counting), patch.object(np, "count_lanes", count_lanes, create=True):
        result = sw.compile(text, "numpy", SimpleNamespace(partition=partition), target="avx2")(X)
    np.testing.assert_allclose(result, function(X), rtol=1e-5)
    return lanes


def smoothed(y):
    return y[:, :-2] + y[:, 1:-1] + y[:, 2:]


@pytest.fixture
def without_halos(monkeypatch):
    monkeypatch.setattr(pricing, "stencil_of", lambda nodes, outputs: None)


def root_last(told):
    def partition(graph, target):
        while joins := [fusion for fusion in graph.fusions() if not fusion.duplicates]:
            told.append(min(joins, key=lambda fusion: "sqrt" in fusion.ops))
            graph = graph.apply(told[-1])
        return graph

    return partition


def test_a_value_that_is_held_with_its_halo_is_read_three_times_and_computed_once():
    roots = executed(lambda x: smoothed(np.sqrt(x)), root_last(told := []))["sqrt"]
    assert roots == X.size and told[-1].extra_flops == 0 and told[-1].reuse == pytest.approx(3, rel=0.02)


@pytest.mark.usefixtures("without_halos")
@pytest.mark.parametrize(
    ("consumer", "times"),
    [
        (smoothed, 3),
        (lambda y: smoothed(smoothed(y)), 5),
        (lambda y: y + y[::-1], 2),
        (lambda y: np.concatenate([y[:, 16:], y[:, :16]], 1) + y, 2),
        (lambda y: y[:12] + y[:12] + y[:12], 1 / 2),
        (lambda y: y[:, :120] + y[:, 120:], 1),
        (lambda y: y[:, ::2] + y[:, 1::2], 1),
    ],
)
def test_a_value_is_computed_once_for_each_shift_of_it(consumer, times):
    roots = executed(lambda x: consumer(np.sqrt(x)), root_last(told := []))["sqrt"]
    assert roots == pytest.approx(times * X.size, rel=0.02)
    assert told[-1].reuse == pytest.approx(max(1, times), rel=0.02)
    assert told[-1].extra_flops == pytest.approx(max(0, roots - X.size) * operations("sqrt"), rel=0.03)


def random_function(seed):
    """Shifts are whole vectors, so that no lane is padding."""
    steps = [
        np.sqrt,
        np.sqrt,
        lambda y: y[:, :-8] + y[:, 8:],
        lambda y: y[:-2] + y[1:-1] + y[2:],
        lambda y: y + y[::-1],
        lambda y: y + np.sqrt(y[:1]),
        lambda y: np.sqrt(y + y.sum(1, keepdims=True)),
        lambda y: np.sqrt(y.reshape(len(y), -1, 8)[:, ::-1]).reshape(y.shape) + y,
    ]

    chosen = random.Random(seed).choices(steps, k=5)

    def function(x):
        for step in chosen:
            x = step(x)
        return x

    return function


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 40))]
)
def test_the_flops_of_random_fusions_are_those_that_run(seed):
    rng, told = random.Random(seed), []

    def flops(graph):
        return sum(kernel.flops for kernel in graph.kernels)

    def partition(graph, target):
        while (fusions := graph.fusions()) and rng.random() < 0.95:
            before, graph = graph, graph.apply(fusion := rng.choice(fusions))
            assert fusion.extra_flops == max(0, flops(graph) - flops(before))
        told.append(flops(graph))
        return graph

    lanes = executed(random_function(seed), partition)
    assert told[-1] == pytest.approx(sum(operations(kind) * lanes[kind] for kind in lanes), rel=0.05)


def test_slices_of_slices_are_not_offered_as_one_body_of_millions_of_terms():
    def halved(x):
        while len(x) > 1:
            x = x[::2] + x[1::2]
        return x

    def partition(graph, target):
        while fusions := graph.fusions():
            graph = graph.apply(fusions[0])
        sizes.extend(len(kernel.ops) for kernel in graph.kernels)
        return graph

    sizes = []
    decided(halved, [np.ones(1 << 20, np.float32)], partition)
    assert 1 < max(sizes) <= 10
