"""Random graphs, under random fusion decisions, agree on the three executors."""

import os
import random
from typing import get_args

import pytest
from random_graphs import RandomGraph
from support import EXECUTORS, run_checked

import shapewise as sw
from shapewise.lowering.fusion import anatomy, grid
from shapewise.passes.fusing.graph import KernelGraph
from shapewise.passes.fusing.moves import FusionKind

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
            taken.add((fusion := rng.choice(fusions)).kind)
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


def test_a_few_graphs_take_every_kind_of_fusion():
    assert set().union(*map(run, range(6))) == set(get_args(FusionKind))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST + 6, FIRST + 80))
def test_a_random_graph(seed):
    run(seed)
