"""The analytic cost model: a plan's work, at the prices of the machine's profile."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shapewise.dialects.plan import WORK_PER_CLAIM, Plan
from shapewise.lowering.kernels.families import family_for
from shapewise.lowering.kernels.problem import Problem
from shapewise.lowering.kernels.work import Work
from shapewise.machine.target import Target

_LEVELS = ("l2", "l3", "memory")
_OWN_SHARE_OF_L3 = 0.5
"""The rest is taken to be other programs'."""
_UNFETCHED_SLOWDOWN = 2
"""Of memory that nothing asks for ahead of its use."""
_LAST_THREAD_LAG = 0.15
"""In claims. However many there are, one thread ends a little after the others."""
_IDLE_THREADS_NANOSECONDS = 1
"""So that threads which get no work lose a tie."""


class Cost(NamedTuple):
    estimate: float
    waste: float


def estimate(problem: Problem, target: Target, plan: Plan, program_bytes: int = 0) -> Cost:
    """Weights come from as far away as all of a program's together must, though each alone would fit."""
    kernels = family_for(problem).work(problem, target, plan)
    computed = sum(kernel.computed for kernel in kernels)
    waste = max(0, 1 - sum(kernel.useful for kernel in kernels) / computed) if computed else 0
    return Cost(priced_seconds(kernels, target, plan.threads, program_bytes), waste)


def priced_seconds(kernels: Sequence[Work], target: Target, threads: int, least_bytes: int = 0) -> float:
    """Of kernels that run in turn. `least_bytes` are all the weights of their program."""
    footprint = sum(min(kernel.footprint, kernel.working_set) for kernel in kernels)
    per_weight_byte = _per_byte(max(least_bytes, footprint), target, threads)
    per_byte, per_swept_byte = (price(footprint, target, threads) for price in (_per_byte, _per_swept_byte))
    nanoseconds = 0.0
    for kernel in kernels:
        others = kernel.footprint - kernel.weights - kernel.bytes_apart + kernel.rereads
        waiting = kernel.weights * per_weight_byte + others * (
            per_swept_byte if kernel.only_sweeps else per_byte
        )
        alone = _on_one_thread(kernel, target, waiting) + kernel.bytes_apart * per_swept_byte
        nanoseconds += _shared(kernel, alone, target, threads)
    return nanoseconds / 1e9


def _beyond(capacity: float, footprint: float) -> float:
    """The share of the bytes that do not fit in a cache, and so come from the next level."""
    return max(0, 1 - capacity / max(1, footprint))


def _per_byte(footprint: float, target: Target, threads: int) -> float:
    """Nanoseconds. A byte pays for each level that it comes through."""
    prices = target.profile.nanoseconds_per_byte
    crowding = target.profile.rates.crowding("memory", min(threads, target.cores))
    through_l3 = prices["l3"] * _beyond(target.l2_bytes, footprint)
    through_memory = prices["memory"] * crowding * _beyond(_OWN_SHARE_OF_L3 * target.l3_bytes, footprint)
    return prices["l2"] + through_l3 + through_memory


def _per_swept_byte(footprint: float, target: Target, threads: int) -> float:
    """Nanoseconds, at the rates of a plain read. A sweep has too little arithmetic to hide its caches."""
    rates, workers = target.profile.rates, min(threads, target.cores)
    l2, l3, memory = (1e9 * rates.crowding(level, workers) / rates.per_second[level][0] for level in _LEVELS)
    # Threads claim tasks as they come, so most of what the last kernel left lies in another core's L2.
    past_l2 = max(_beyond(target.l2_bytes, footprint), 1 - 1 / workers)
    past_l3 = _beyond(_OWN_SHARE_OF_L3 * target.l3_bytes, footprint)
    return l2 + (l3 - l2) * past_l2 + (memory - l3) * past_l3


def _on_one_thread(kernel: Work, target: Target, waiting: float) -> float:
    """Nanoseconds. Arithmetic and memory that overlap take a little longer than the longer of the two."""
    prices = target.profile.nanoseconds
    computing = prices["task"] * kernel.tasks + sum(prices[unit] * n for unit, n in kernel.counts.items())
    both = math.hypot(computing, waiting) if kernel.overlaps else computing + _UNFETCHED_SLOWDOWN * waiting
    return both + sum(prices[unit] * n for unit, n in kernel.counts_apart.items())


def _shared(kernel: Work, alone: float, target: Target, threads: int) -> float:
    """Nanoseconds until the last thread ends. Threads claim tasks in batches.

    Of 3 claims, one of 2 threads takes two, so the kernel takes 2/3 of its time alone, and a handoff.
    """
    prices = target.profile.nanoseconds
    tasks_per_claim = max(1, WORK_PER_CLAIM // max(1, kernel.task_size))
    claims = max(1, kernel.tasks * kernel.fill / tasks_per_claim)
    workers = min(threads, target.cores, math.ceil(claims))
    if workers == 1:
        return prices["kernel"] + alone + (_IDLE_THREADS_NANOSECONDS if threads > 1 else 0)
    slowest = max(math.ceil(int(claims) / workers), claims / workers + _LAST_THREAD_LAG)
    return prices["kernel"] + prices["handoff"] + alone * slowest / claims
