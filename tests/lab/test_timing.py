"""The timer and its intervals, on a simulated machine. No test depends on how long anything really takes."""

import itertools
import math
import random
import statistics
from functools import partial

import pytest

from shapewise.lab.timing import Ratio, Timing, compare, race, rounds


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

    def race(self, costs, seeded, heat_size=100):
        def prepare(key):
            return partial(self.call, costs[key])

        return race(range(len(costs)), seeded, prepare, 1, heat_size, lambda: self.now)


def test_a_speedup_is_taken_round_by_round():
    drift = [1, 2, 4, 4, 4, 8, 16]
    found = Timing.of([t / 2 for t in drift], drift).as_json()
    assert (found["seconds"], found["quartiles"], found["spread"]) == (2, (1.5, 3), 0.75)
    assert (found["speedup"], found["speedup_interval"], found["verdict"]) == (2, (2, 2), "faster")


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


@pytest.mark.parametrize("heat_size", [4, 100])
def test_a_race_finds_the_winner_and_the_true_ratio(heat_size):
    timings = Machine(0).race([2e-3] * 10 + [1e-3, 3e-3], [11], heat_size)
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
