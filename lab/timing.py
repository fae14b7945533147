"""Timing rivals fairly on a machine whose speed drifts, and saying how sure the result is.

Rivals take turns in short rounds, in a new order each time, so that drift hits them alike. That leaves what
is fixed within a process and differs in the next: where its arrays lie, and where its threads run. So a run
is many sittings, each arranged afresh, in eight stretches of time. A speedup is the median of the stretches'
own, and its interval is their range, which holds the median of eight more about 95 times in 100.
"""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

K = TypeVar("K")
Call = Callable[[], object]
Clock = Callable[[], float]
Arrange = Callable[[], Mapping[K, Call]]
"""Gives the rivals' calls for one sitting."""

STRETCHES = 8
_SITTING_SECONDS = 0.03
_SAMPLE_SECONDS = 1e-3  # short calls are repeated for this long, so that the clock's cost vanishes
_LONG_CALL_SECONDS = 2e-3
_FRONT_RUNNERS = 3
_RESOLUTION = 1.005  # the same code, loaded at another address, can differ by nearly this
_DRIFT, _MOST_DRIFT = 0.2, 1.06
"""This share of a difference comes and goes with the machine's state, too slowly for one run to see."""
BUSY = 0.2  # threads that wait for a core for this share of the time have no times to trust


class Ratio(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, ratios: Sequence[float]) -> "Ratio":
        """With the range of the stretches' ratios as its interval."""
        least_margin = _RESOLUTION * min(max(value, 1 / value) ** _DRIFT, _MOST_DRIFT)
        return cls(value, min(*ratios, value / least_margin), max(*ratios, value * least_margin))

    @classmethod
    def mean_of(cls, ratios: Sequence["Ratio"]) -> "Ratio":
        """Geometric. One process measured them all, so their errors may not cancel."""
        return cls(*map(statistics.geometric_mean, zip(*ratios)))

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
    times: tuple[float, ...] = ()
    """Of each round."""
    speedups: tuple[float, ...] = ()
    """Of each stretch."""
    waiting: float = 0
    """The time for which threads waited for a core, over the time of the run."""
    stage: int = 0
    """The last that it reached in a race."""

    def __post_init__(self) -> None:
        if not all(0 < number < math.inf for number in (self.seconds, *self.speedup)):
            raise ValueError("times and their ratios are positive")

    @classmethod
    def of(cls, stretches: Sequence[Sequence[float]], baseline: Sequence[Sequence[float]]) -> "Timing":
        """From the times of the rounds in each stretch."""
        times, ratios = np.concatenate(stretches), [np.divide(*pair) for pair in zip(baseline, stretches)]
        low, median, high = np.quantile(times, (0.25, 0.5, 0.75)).tolist()
        slower, faster = np.quantile(np.concatenate(ratios), (0.25, 0.75)).tolist()
        speedups = tuple(float(np.median(own)) for own in ratios)
        speedup = EQUAL if stretches is baseline else Ratio.around(statistics.median(speedups), speedups)
        return cls(
            median, (low, high), speedup, (slower, faster), len(times), tuple(times.tolist()), speedups
        )

    def over(self, other: "Timing") -> Ratio:
        """Its speedup over another rival of the same baseline."""
        ratios = np.divide(self.speedups, other.speedups).tolist()
        return EQUAL if other is self else Ratio.around(self.speedup.value / other.speedup.value, ratios)

    @property
    def spread(self) -> float:
        return (self.quartiles[1] - self.quartiles[0]) / self.seconds

    def repeated(self, count: int) -> "Timing":
        (low, high), times = self.quartiles, tuple(count * each for each in self.times)
        return replace(self, seconds=count * self.seconds, quartiles=(count * low, count * high), times=times)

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
            "times": self.times,
            "waiting": self.waiting,
        }


def _waited() -> float:
    """The seconds for which Linux has kept this process's threads waiting for a core."""
    seconds = 0.0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            seconds += int(path.read_text().split()[1]) / 1e9
    return seconds


def _stretches(arrange: Arrange[K], seconds: float, clock: Clock) -> dict[K, list[list[float]]]:
    """Each rival's time in each round of each stretch."""

    def sample(call: Call, repeats: int, warmed: bool) -> float:
        if warmed:
            call()
        start = clock()
        for _ in range(repeats):
            call()
        return max(clock() - start, 1e-9) / repeats

    first = {key: sample(call, 1, warmed=True) for key, call in arrange().items()}
    # The rival before leaves its own data in the caches. Only a short call feels that.
    warmed = min(first.values()) < _LONG_CALL_SECONDS
    samples: dict[K, list[list[float]]] = {key: [[] for _ in range(STRETCHES)] for key in first}
    order, start, sitting_end = list(first), clock(), -math.inf
    for stretch in range(STRETCHES):
        while not samples[order[0]][stretch] or clock() < start + seconds * (stretch + 1) / STRETCHES:
            if (now := clock()) >= sitting_end or not samples[order[0]][stretch]:
                calls = arrange()
                sitting_end = clock() + max(_SITTING_SECONDS, 3 * (clock() - now))
            random.shuffle(order)
            for key in order:
                samples[key][stretch].append(
                    sample(calls[key], math.ceil(_SAMPLE_SECONDS / first[key]), warmed)
                )
    return samples


def compare(
    calls: Mapping[K, Call] | Arrange[K], seconds: float, clock: Clock = time.perf_counter
) -> dict[K, Timing]:
    """The first call is the baseline. Calls that are given as they are keep their memory in every sitting."""
    start, waited, collecting = time.perf_counter(), _waited(), gc.isenabled()
    gc.disable()
    try:
        samples = _stretches(calls if callable(calls) else lambda: calls, seconds, clock)
    finally:
        if collecting:
            gc.enable()
    # A brief run would take one interruption for a busy machine.
    waiting = max(0, _waited() - waited) / max(time.perf_counter() - start, 0.25) if seconds else 0
    baseline = next(iter(samples.values()))
    return {key: replace(Timing.of(own, baseline), waiting=waiting) for key, own in samples.items()}


def race(
    rivals: Sequence[K], seeded: Collection[K], time_some: Callable[[Sequence[K]], Mapping[K, Timing]]
) -> dict[K, Timing]:
    """A heat, a final of the front-runners, and a rematch of its winner with the first and the `seeded`.

    The least of many noisy times is too low, and would make every other look bad. So the winner is judged
    on fresh rounds, where the luck that picked it no longer counts.
    """
    timings = last = dict(time_some(rivals))
    for stage, places in enumerate((_FRONT_RUNNERS, 1), 1):
        ahead = sorted(last, key=lambda key: last[key].speedup, reverse=True)[:places]
        fresh = time_some([*dict.fromkeys([rivals[0], *ahead, *(seeded if places == 1 else ())])])
        last = {key: replace(timing, stage=stage) for key, timing in fresh.items()}
        timings = timings | last
    return timings
