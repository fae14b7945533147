"""The timer and its intervals, on a simulated machine. No test depends on how long anything really takes."""

import itertools
import math
import random
import statistics
from dataclasses import replace
from functools import partial

import pytest

from shapewise.lab.compiled import Compiled
from shapewise.lab.grids import grid_subjects
from shapewise.lab.timing import Ratio, Timing, compare, race, rounds
from shapewise.runtime import native


@pytest.fixture(autouse=True)
def seeded_order():
    random.seed(0)


class Machine:
    """A clock that calls advance by their cost, with noise, on a machine whose speed jumps and drifts."""

    def __init__(self, seed):
        self.now, self.random, self.load = 0.0, random.Random(seed), 1

    def call(self, cost):
        if self.random.random() < 0.02:
            self.load = self.random.choice([1, 2])
        self.now += cost * self.random.lognormvariate(0, 0.1) * (1 + self.now / 2) * self.load

    def compare(self, *costs):
        return compare({i: partial(self.call, cost) for i, cost in enumerate(costs)}, 6, lambda: self.now)

    def race(self, costs, seeded):
        return race(range(len(costs)), seeded, lambda i: partial(self.call, costs[i]), 1, lambda: self.now)


def test_a_speedup_is_taken_round_by_round():
    drift = [1, 2, 4, 4, 4, 8, 16]
    found = Timing.of([t / 2 for t in drift], drift).as_json()
    assert (found["seconds"], found["quartiles"], found["spread"]) == (2, (1.5, 3), 0.75)
    assert (found["speedup"], found["speedup_interval"], found["verdict"]) == (
        2,
        (2 / 1.005, 2 * 1.005),
        "faster",
    )


@pytest.mark.parametrize("count", [*range(6, 60), 1000])
def test_the_interval_misses_the_median_at_most_once_in_twenty(count):
    _, low, high = Ratio.median_of(range(count))
    missed = 2 * sum(math.comb(count, below) for below in range(low + 1)) / 2**count
    assert low == count - 1 - high and 0.005 < missed <= 0.05


def test_equal_rivals_are_seldom_told_apart_and_five_percent_nearly_always_is():
    found = [Machine(seed).compare(3e-3, 3e-3, 3.15e-3) for seed in range(60)]
    assert [timings[1].speedup.verdict for timings in found].count("no difference found") >= 52
    assert [timings[2].speedup.verdict for timings in found].count("slower") >= 50


def test_errors_that_were_measured_apart_add_in_quadrature():
    mean = Ratio.product([Ratio(2, 2 / 1.1, 2.2), Ratio(8, 8 / 1.1, 8.8)] * 2, 1 / 4)
    assert mean == pytest.approx((4, 4 / 1.1**0.5, 4 * 1.1**0.5))


def test_a_race_finds_the_winner_and_the_true_ratio():
    timings = Machine(0).race([2e-3] * 10 + [1e-3, 3e-3], [11])
    assert max(timings, key=lambda key: timings[key].speedup) == 10
    assert timings[10].speedup.value / timings[11].speedup.value == pytest.approx(3, rel=0.2)


def test_noise_among_many_equal_plans_is_not_taken_for_regret():
    # The best of the forty from the heats alone would seem some 15% faster.
    races = [Machine(seed).race([1e-3] * 40, [0]) for seed in range(20)]
    assert statistics.geometric_mean(max(t.speedup.value for t in race.values()) for race in races) < 1.08


def test_no_rival_always_follows_the_same_one():
    order = []
    rounds({key: partial(order.append, key) for key in "abc"}, 100, itertools.count().__next__)
    assert len({pair for pair in itertools.pairwise(order) if len(set(pair)) == 2}) == 6


def test_rivals_share_their_weights_and_a_layer_of_a_model_goes_round_copies_of_them(monkeypatch):
    seen = []
    monkeypatch.setattr(native.Launch, "__call__", lambda self, arrays: seen.append(arrays))
    (warm,) = grid_subjects("qmatmul", ["n=256", "k=256"])
    for subject, copies in ((warm, 1), (replace(warm, model_bytes=5 * 256 * 256), 5)):
        seen.clear()
        for policy in ("default", "never"):
            call = Compiled(subject, policy, threads=1).call()
            for _ in range(10):
                call()
        assert [len({arrays[i].ctypes.data for arrays in seen}) for i in (0, 1)] == [1, copies]
