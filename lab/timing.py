"""Timing rivals fairly on a machine whose speed drifts."""

import gc
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

K = TypeVar("K")
Call = Callable[[], object]
Clock = Callable[[], float]

_SAMPLE_SECONDS = 1e-3  # short calls are repeated for this long, so that the clock's cost vanishes
_FRONT_RUNNERS = 3
_HEAT_ROUNDS, _FINAL_ROUNDS = 3, 7  # at least, however long they take


def _sample(call: Call, repeats: int, clock: Clock) -> float:
    # The rival before left its own data in the caches, and its workers awake or asleep.
    call()
    start = clock()
    for _ in range(repeats):
        call()
    return max(clock() - start, 1e-9) / repeats


def interleave(calls: Mapping[K, Call], seconds: float, least_rounds: int, clock: Clock) -> dict[K, float]:
    return {
        key: statistics.median(times) for key, times in rounds(calls, seconds, least_rounds, clock).items()
    }


def rounds(calls: Mapping[K, Call], seconds: float, least_rounds: int, clock: Clock) -> dict[K, list[float]]:
    """Each call's time in each round. All take a turn in a round, so that drift hits them alike."""
    samples: dict[K, list[float]] = {key: [] for key in calls}
    order, shuffler, collecting = list(calls), random.Random(0), gc.isenabled()
    gc.disable()
    try:
        deadline = clock() + seconds
        repeats = {key: math.ceil(_SAMPLE_SECONDS / _sample(call, 1, clock)) for key, call in calls.items()}
        while len(samples[order[0]]) < least_rounds or clock() < deadline:
            shuffler.shuffle(order)
            for key in order:
                samples[key].append(_sample(calls[key], repeats[key], clock))
    finally:
        if collecting:
            gc.enable()
    return samples


def race(
    rivals: Sequence[K],
    seeded: Collection[K],
    prepare: Callable[[K], Call],
    seconds: float,
    heat_size: int,
    clock: Clock = time.perf_counter,
) -> dict[K, float]:
    """The time of each rival, from heats and then a final of the front-runners and the `seeded`.

    The least of many noisy times is too low, and would make every other look bad. So the winner's time
    always comes from the final, where its luck in the heats no longer counts.
    """
    ready: dict[K, Call] = {}

    def run(field: Sequence[K], seconds: float, least_rounds: int) -> dict[K, float]:
        # Each rival holds its own copy of the weights, so only those in this race are kept.
        for key in ready.keys() - field:
            del ready[key]
        ready.update({key: prepare(key) for key in field if key not in ready})
        return interleave(ready, seconds, least_rounds, clock)

    heats: dict[K, float] = {}
    for start in range(0, len(rivals), heat_size):
        field = rivals[start : start + heat_size]
        heats |= run(field, seconds / 2 * len(field) / len(rivals), _HEAT_ROUNDS)
    finalists = list(dict.fromkeys([*sorted(heats, key=heats.__getitem__)[:_FRONT_RUNNERS], *seeded]))
    while True:
        final = run(finalists, seconds / 2, _FINAL_ROUNDS)
        drift = statistics.median(final[key] / heats[key] for key in final)
        times = {key: final.get(key, heats[key] * drift) for key in rivals}
        if (winner := min(times, key=times.__getitem__)) in final:
            return times
        finalists.append(winner)
