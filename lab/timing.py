"""Timing rivals fairly on a machine whose speed drifts, and saying how sure the result is.

Rivals take turns in short rounds, in a new order each time, so that drift hits them alike. A speedup is the
median of the rounds' ratios. Its interval is the sign test's, which assumes nothing about the noise.
"""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

K = TypeVar("K")
Call = Callable[[], object]
Clock = Callable[[], float]

LEAST_ROUNDS = 6  # the fewest that give a 95% interval
_SAMPLE_SECONDS = 1e-3  # short calls are repeated for this long, so that the clock's cost vanishes
_LONG_CALL_SECONDS = 2e-3
_FRONT_RUNNERS = 3
_RESOLUTION = 1.005  # the same code, loaded at another address, can differ by nearly this


class Ratio(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def median_of(cls, ratios: Sequence[float]) -> "Ratio":
        ordered, count = sorted(ratios), len(ratios)
        outside = int((count - 1.96 * math.sqrt(count) - 1) / 2)
        return cls(statistics.median(ordered), ordered[outside], ordered[-1 - outside])

    @classmethod
    def product(cls, ratios: Sequence["Ratio"], power: float = 1) -> "Ratio":
        """Of ratios that were measured apart, so that their errors add in quadrature."""
        middle = sum(math.log(ratio.value) for ratio in ratios)
        below = math.hypot(*(math.log(ratio.value / ratio.low) for ratio in ratios))
        above = math.hypot(*(math.log(ratio.high / ratio.value) for ratio in ratios))
        return cls(*(math.exp(power * log) for log in (middle, middle - below, middle + above)))

    @property
    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, 1 / self.high, 1 / self.low)

    @property
    def is_clear(self) -> bool:
        return not self.low <= 1 <= self.high

    @property
    def verdict(self) -> str:
        """Of a speedup."""
        return "no difference found" if not self.is_clear else "faster" if self.value > 1 else "slower"

    @property
    def brief(self) -> str:
        return f"{self.value:.2f} ±{max(self.high / self.value, self.value / self.low) - 1:.0%}"

    def __str__(self) -> str:
        digits = 3 if self.high - self.low < 0.05 else 2
        return "{1:.{0}f} [{2:.{0}f}, {3:.{0}f}]".format(digits, *self)


EQUAL = Ratio(1, 1, 1)


@dataclass(frozen=True)
class Timing:
    """One rival's time, and its speedup over the baseline."""

    seconds: float
    quartiles: tuple[float, float] = (0, 0)
    speedup: Ratio = EQUAL
    speedup_quartiles: tuple[float, float] = (1, 1)
    rounds: int = 0

    def __post_init__(self) -> None:
        if not all(0 < number < math.inf for number in (self.seconds, *self.speedup)):
            raise ValueError("times and their ratios are positive")

    @classmethod
    def of(cls, times: Sequence[float], baseline: Sequence[float]) -> "Timing":
        ratios = [theirs / own for theirs, own in zip(baseline, times)]
        low, median, high = np.quantile(times, (0.25, 0.5, 0.75)).tolist()
        slower, faster = np.quantile(ratios, (0.25, 0.75)).tolist()
        value, least, most = speedup = Ratio.median_of(ratios)
        if times is not baseline:
            speedup = Ratio(value, min(least, value / _RESOLUTION), max(most, value * _RESOLUTION))
        return cls(median, (low, high), speedup, (slower, faster), len(times))

    @property
    def spread(self) -> float:
        return (self.quartiles[1] - self.quartiles[0]) / self.seconds

    def repeated(self, count: int) -> "Timing":
        low, high = self.quartiles
        return replace(self, seconds=count * self.seconds, quartiles=(count * low, count * high))

    def as_json(self) -> dict[str, object]:
        return {
            "seconds": self.seconds,
            "quartiles": self.quartiles,
            "spread": self.spread,
            "speedup": self.speedup.value,
            "speedup_interval": self.speedup[1:],
            "speedup_quartiles": self.speedup_quartiles,
            "verdict": self.speedup.verdict,
            "rounds": self.rounds,
        }


def rounds(calls: Mapping[K, Call], seconds: float, clock: Clock = time.perf_counter) -> dict[K, list[float]]:
    """Each call's time in each round."""

    def sample(call: Call, repeats: int, warmed: bool) -> float:
        if warmed:
            call()
        start = clock()
        for _ in range(repeats):
            call()
        return max(clock() - start, 1e-9) / repeats

    first = {key: sample(call, 1, warmed=True) for key, call in calls.items()}
    # The rival before leaves its own data in the caches. Only a short call feels that.
    warmed = min(first.values()) < _LONG_CALL_SECONDS
    samples: dict[K, list[float]] = {key: [] for key in calls}
    order, deadline, collecting = list(calls), clock() + seconds, gc.isenabled()
    gc.disable()
    try:
        while len(samples[order[0]]) < LEAST_ROUNDS or clock() < deadline:
            random.shuffle(order)
            for key in order:
                samples[key].append(sample(calls[key], math.ceil(_SAMPLE_SECONDS / first[key]), warmed))
    finally:
        if collecting:
            gc.enable()
    return samples


def compare(calls: Mapping[K, Call], seconds: float, clock: Clock = time.perf_counter) -> dict[K, Timing]:
    """The first call is the baseline."""
    samples = rounds(calls, seconds, clock)
    return {key: Timing.of(times, next(iter(samples.values()))) for key, times in samples.items()}


def race(
    rivals: Sequence[K],
    seeded: Collection[K],
    prepare: Callable[[K], Call],
    seconds: float,
    clock: Clock = time.perf_counter,
) -> dict[K, Timing]:
    """A heat of all, and then a final of the first, the front-runners and the `seeded`.

    The least of many noisy times is too low, and would make every other look bad. So the winner's time
    always comes from the final, where its luck in the heat no longer counts.
    """

    def ranking(timings: Mapping[K, Timing]) -> list[K]:
        return sorted(timings, key=lambda key: timings[key].speedup, reverse=True)

    calls = {key: prepare(key) for key in rivals}
    heat = compare(calls, seconds / 2, clock)
    finalists = [rivals[0], *ranking(heat)[:_FRONT_RUNNERS], *seeded]
    while True:
        final = compare({key: calls[key] for key in finalists}, seconds / 2, clock)
        # The others are placed by how far they were behind the finalists.
        luck = statistics.median(t.speedup.value / heat[key].speedup.value for key, t in final.items())
        placed = {key: replace(t, speedup=Ratio(*(luck * x for x in t.speedup))) for key, t in heat.items()}
        if (winner := ranking(placed | final)[0]) in final:
            return placed | final
        finalists.append(winner)
