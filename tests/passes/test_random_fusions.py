"""Random graphs, under random fusion decisions, agree on the three executors."""

import os
import random
from dataclasses import replace
from types import SimpleNamespace
from typing import get_args

import pytest
from random_graphs import RandomGraph
from support import EXECUTORS, run_checked

import shapewise as sw
from shapewise.dialects.printer import print_module
from shapewise.lowering.fusion import anatomy, grid
from shapewise.mlir import read_module
from shapewise.passes.fusing.graph import KernelGraph
from shapewise.passes.fusing.moves import FusionKind
from shapewise.passes.lower_to_tiles import LowerToTilesPass
from shapewise.passes.pipeline import run_pipeline

FIRST = int(os.environ.get("SHAPEWISE_TEST_SEED", 0))


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    """So that these small graphs have split reductions, and many tasks."""
    monkeypatch.setattr(anatomy, "_LONGEST_WHOLE", dict.fromkeys(anatomy._LONGEST_WHOLE, 20))
    monkeypatch.setattr(anatomy, "_SMALL_BOX", 20)
    for name, size in (
        ("elements_per_task", lambda _: 64),
        ("_LEAST_RUN", 16),
        ("_RUN_ACROSS", 16),
        ("_LEAST_TERMS", 5),
    ):
        monkeypatch.setattr(grid, name, size)


def run(seed, steps=None):
    """Returns the kinds of fusion that were taken."""
    graph, taken = RandomGraph(seed, steps), set()

    def partition(kernels, target):
        rng = random.Random(seed)
        while (fusions := kernels.fusions()) and rng.random() < (0.9, 0.98, 1)[seed % 3]:
            assert {f.id for f in fusions} <= {f.id for f in KernelGraph(kernels.grouping).fusions()} | {
                f.id for f in fusions if f.kind == "siblings"
            }
            weights = [1 + seed % 2 * 4 * fusion.duplicates for fusion in fusions]
            taken.add((fusion := rng.choices(fusions, weights)[0]).kind)
            kernels = kernels.apply(fusion)
        return kernels

    print(graph.text)
    calls = [graph.inputs(seed + call) for call in range(2 if "?" in graph.text else 1)]
    constants = {name: calls[0][name] for name in graph.constants}
    for backend in EXECUTORS:
        program = sw.compile(
            graph.text, backend, "default" if seed % 7 == 6 else partition, constants=constants
        )
        for inputs in calls:
            run_checked(program, inputs | constants)
    return taken


def walk(graph, rng):
    """Steps at random to the end, mostly copies. Each graph on the way must be one that can run."""
    while fusions := graph.fusions():
        step = rng.choices(fusions, [1 + 6 * fusion.duplicates for fusion in fusions])[0]
        after = graph.apply(step)
        # A graph keeps the steps of the one before it. Any other graph works a step out again.
        assert after == KernelGraph(replace(graph.grouping)).apply(step)
        graph, stored = after, set()
        for group in graph.grouping.groups:
            assert stored.issuperset(value for value in group.reads if value.owner in group.flow.reads)
            assert group.needed_for(value.owner for value in group.outputs) == group.ops
            for value in group.outputs:
                assert value not in stored
                assert (
                    graph.grouping.readers(value)
                    or value in group.flow.returned
                    or not group.flow.users[value]
                )
            stored.update(group.outputs)
    return graph


def planned_at_random(seed):
    module, rng = read_module(RandomGraph(seed).text), random.Random(seed)
    policy = SimpleNamespace(partition=lambda graph, target: walk(graph, rng))
    run_pipeline(module, policy, 2, "avx2", stop=LowerToTilesPass)
    read_module(print_module(module))  # the parser refuses a value that is used before its definition


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(FIRST + n, marks=pytest.mark.slow) for n in range(4, 50))]
)
def test_any_offered_steps_give_a_program(seed):
    planned_at_random(seed)


def test_a_few_graphs_take_every_kind_of_fusion():
    assert set().union(*map(run, range(6))) == set(get_args(FusionKind)) - {
        "stream"
    }  # their rows are short; see test_streams.py


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST + 6, FIRST + 80))
def test_a_random_graph(seed):
    run(seed)
