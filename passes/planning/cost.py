"""The analytic cost model: a plan's work, at the prices of the machine's profile."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from shapewise.dialects.plan import WORK_PER_CLAIM, Plan
from shapewise.lowering.kernels.families import family_for
from shapewise.lowering.kernels.problem import Problem
from shapewise.lowering.kernels.work import Work
from shapewise.machine.target import Target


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
    footprint = sum(min(kernel.footprint, kernel.working_set) for kernel in kernels)
    near, far = (_per_byte(size, target, threads) for size in (footprint, max(least_bytes, footprint)))
    return sum(_nanoseconds(kernel, target, threads, near, far) for kernel in kernels) / 1e9


def _per_byte(footprint: float, target: Target, threads: int = 1) -> float:
    """What does not fit in one cache comes from the next. Half of L3 is taken to be others'."""
    capacities = {"l2": 0, "l3": target.l2_bytes, "memory": target.l3_bytes / 2}
    prices = dict(target.profile.nanoseconds_per_byte)
    prices["memory"] *= target.profile.rates.crowding("memory", min(threads, target.cores))
    return sum(prices[level] * max(0, 1 - before / max(1, footprint)) for level, before in capacities.items())


def _nanoseconds(kernel: Work, target: Target, threads: int, near: float, far: float) -> float:
    prices = target.profile.nanoseconds
    claims = max(1, kernel.tasks * kernel.fill / max(1, WORK_PER_CLAIM // max(1, kernel.task_size)))
    workers = min(threads, target.cores, math.ceil(claims))
    arithmetic = prices["task"] * kernel.tasks
    arithmetic += sum(prices[name] * count for name, count in kernel.counts.items())
    memory = (kernel.footprint - kernel.weights + kernel.rereads) * near + kernel.weights * far
    alone = math.hypot(arithmetic, memory) if kernel.overlaps else arithmetic + 2 * memory
    alone += sum(prices[name] * count for name, count in kernel.counts_apart.items())
    if workers == 1:
        return prices["kernel"] + alone + (threads > 1)  # threads that get no work must not win a tie
    # The slowest thread has a whole number of claims; with many, it still ends a little after the others.
    share = max(math.ceil(int(claims) / workers), claims / workers + 0.15) / claims
    return prices["kernel"] + prices["handoff"] + alone * share
