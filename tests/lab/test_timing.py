"""The timer and its intervals, on a simulated machine. No test depends on how long anything really takes."""

import itertools
import random
import statistics
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from front_door import pretended_timings

from shapewise.lab.compiled import Compiled, arranged_afresh
from shapewise.lab.grids import grid_subjects
from shapewise.lab.timing import Ratio, Timing, compare, race
from shapewise.runtime import native


@pytest.fixture(autouse=True)
def seeded_order():
    random.seed(0)


class Machine:
    """A clock that calls advance by their cost, with noise, on a machine whose speed jumps and drifts."""

    def __init__(self, seed, noise=0.1):
        self.noise = noise
        self.now, self.random, self.load = 0.0, random.Random(seed), 1

    def call(self, cost):
        if self.random.random() < 0.02:
            self.load = self.random.choice([1, 2])
        self.now += cost * self.random.lognormvariate(0, self.noise) * (1 + self.now / 2) * self.load

    def compare(self, *costs):
        return compare({i: partial(self.call, cost) for i, cost in enumerate(costs)}, 10, lambda: self.now)

    def race(self, costs, seeded):
        def time_some(rivals):
            return compare({i: partial(self.call, costs[i]) for i in rivals}, 0.3, lambda: self.now)

        return race(range(len(costs)), seeded, time_some)


def test_a_speedup_is_taken_round_by_round():
    drift = [[1, 2, 4], [4, 4], [8, 16]]
    found = Timing.of([[t / 2 for t in stretch] for stretch in drift], drift).as_json()
    assert (found["seconds"], found["quartiles"], found["spread"]) == (2, (1.5, 3), 0.75)
    assert (found["speedup"], found["verdict"], found["times"]) == (2, "faster", (0.5, 1, 2, 2, 2, 4, 8))


def test_an_interval_holds_what_a_second_run_finds():
    rng = np.random.default_rng(0)
    first, second = rng.lognormal(0, 0.3, (2, 2000, 8)).tolist()
    intervals = [Ratio.around(statistics.median(ratios), ratios) for ratios in first]
    held = [low <= statistics.median(again) <= high for (_, low, high), again in zip(intervals, second)]
    assert 0.93 < statistics.mean(held) < 0.98


def test_an_interval_holds_across_processes_whose_arrays_lie_well_or_badly():
    def run(seed):
        machine = Machine(seed)

        def arrange():
            cost = machine.random.choice([1e-3, 1.15e-3])
            return {"first": partial(machine.call, 1.5e-3), "second": partial(machine.call, cost)}

        return compare(arrange, 1, lambda: machine.now)["second"].speedup

    found = [run(seed) for seed in range(24)]
    median = statistics.median(ratio.value for ratio in found)
    assert sum(ratio.low <= median <= ratio.high for ratio in found) >= 21


def test_equal_rivals_are_seldom_told_apart_and_five_percent_nearly_always_is():
    found = [Machine(seed, 0.05).compare(3e-3, 3e-3, 3.15e-3) for seed in range(60)]
    assert [timings[1].speedup.verdict for timings in found].count("no difference found") >= 52
    assert [timings[2].speedup.verdict for timings in found].count("slower") >= 50


def test_many_results_with_no_difference_found_do_not_add_up_to_one():
    unclear = Ratio.around(1.004, [1.004] * 8)
    assert Ratio.mean_of([unclear] * 11) == pytest.approx(unclear) and not unclear.is_clear


def test_a_race_finds_the_winner_and_the_true_ratio():
    timings = Machine(0).race([2e-3] * 10 + [1e-3, 3e-3], [11])
    assert max(timings, key=lambda key: timings[key].speedup) == 10
    assert timings[10].speedup.value / timings[11].speedup.value == pytest.approx(3, rel=0.2)


def test_noise_among_many_equal_plans_is_taken_neither_for_regret_nor_for_a_winner():
    races = [Machine(seed).race([1e-3] * 12, [0]) for seed in range(30)]
    best = [max(t.speedup for t in timings.values() if t.stage == 2) for timings in races]
    assert statistics.geometric_mean(ratio.value for ratio in best) < 1.02
    assert sum(ratio.is_clear for ratio in best) == 0


def test_a_winner_is_judged_only_on_rounds_that_did_not_pick_it():
    lucky = iter([0.5, 0.5, 1])

    def time_some(rivals):
        times = {"default": 1, "lucky": next(lucky), "slow": 2}
        return pretended_timings({rival: times[rival] for rival in rivals})

    assert not race(["default", "slow", "lucky"], [], time_some)["lucky"].speedup.is_clear


def test_no_rival_always_follows_the_same_one():
    order = []
    compare({key: partial(order.append, key) for key in "abc"}, 100, itertools.count().__next__)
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


@pytest.mark.parametrize("left_behind", [0, native.KEPT_ARENA_BYTES])
def test_each_sitting_has_the_same_values_on_other_memory(monkeypatch, left_behind):
    monkeypatch.setattr(native.arenas, "arena", np.empty(left_behind, np.uint8))
    (subject,) = grid_subjects("layer", ["weights=i4", "width=64", "rows=3"])
    rivals = {policy: Compiled(subject, policy, threads=1) for policy in ("never", "default")}
    expected, places = rivals["never"].call()(), set()
    for _ in range(8):
        calls = arranged_afresh(rivals)
        assert np.array_equal(calls["never"](), expected)
        (first, *_), (same, *_) = (call.args[0] for call in calls.values())
        assert first is same
        places |= {first.ctypes.data, native.arenas.arena.ctypes.data}
    assert len(places) > 12
