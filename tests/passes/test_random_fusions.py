"""Random graphs, under random fusion decisions, agree on the three executors."""

import os
import random

import pytest
from random_graphs import RandomGraph
from support import EXECUTORS, run_checked

import shapewise as sw

FIRST = int(os.environ.get("SHAPEWISE_TEST_SEED", 0))


def run(seed, steps=None):
    """Returns the kinds of fusion that were taken."""
    graph, taken = RandomGraph(seed, steps), set()

    def fuse(fusion, target):
        wanted = random.Random(f"{seed}{fusion.key}").random() < (0.5, 0.8, 1)[seed % 3]
        taken.update([fusion.kind] * wanted)
        return wanted

    print(graph.text)
    calls = [graph.inputs(seed + call) for call in range(2 if "?" in graph.text else 1)]
    constants = {name: calls[0][name] for name in graph.constants}
    for backend in EXECUTORS:
        program = sw.compile(graph.text, backend, fuse, constants=constants)
        for inputs in calls:
            run_checked(program, inputs | constants)
    return taken


def test_a_few_graphs_take_every_kind_of_fusion():
    assert set().union(*map(run, range(8))) == {"chain", "epilogue", "prologue", "siblings"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(FIRST + 8, FIRST + 68))
def test_a_random_graph(seed):
    run(seed)
