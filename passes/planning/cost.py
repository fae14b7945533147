"""The analytic cost model: price a plan's work, with a few constants.

The constants were fitted on one AVX2 core (see docs/performance.md). Only their ratios decide a plan.
"""

import math
from typing import NamedTuple

from shapewise.dialects.plan import WORK_PER_CLAIM, Plan
from shapewise.lowering.kernels.families import family_for
from shapewise.lowering.kernels.problem import Problem
from shapewise.lowering.kernels.work import Work
from shapewise.machine.target import Target

NANOSECONDS = {
    "multiply": 0.19,  # a vector multiply-add
    "broadcast": 0.065,  # an element of the other operand, spread over a vector
    "byte_dot": 0.21,  # a vector of byte products
    "load": 0.16,  # a vector of weights or keys, read in place
    "fetch": 0.04,  # the same, brought into L1 for a block of rows
    "decode": 0.88,  # a vector of weights, widened from integers or narrow floats
    "stage": 0.84,  # a vector of an operand, widened into scratch
    "move": 0.65,  # a vector copied, or added to a sum in memory
    "transpose": 1.0,  # a vector through a transposition
    "score": 2.8,  # a vector of scores through the softmax
    "lane_sum": 1.7,  # the sum of a vector's lanes
    "row_block": 0.66,  # the running maximum and total of one row, once
    "tile": 1.4,  # starting and storing a register tile
    "row": 0.59,  # finding a row of a product, and storing it
    "task": 1.9,  # starting a task
    "kernel": 56.0,  # starting a kernel
    "handoff": 4200.0,  # sharing a kernel with other threads, and waiting for the last
}
NANOSECONDS_PER_BYTE = {"l2": 0.01, "l3": 0.006, "memory": 0.045}
"""For one core. A byte pays for each level that it has to come through."""


class Cost(NamedTuple):
    estimate: float
    waste: float


def estimate(problem: Problem, target: Target, plan: Plan) -> Cost:
    kernels = family_for(problem).work(problem, target, plan)
    computed = sum(kernel.computed for kernel in kernels)
    waste = max(0, 1 - sum(kernel.useful for kernel in kernels) / computed) if computed else 0
    per_byte = _per_byte(sum(kernel.footprint for kernel in kernels), target)
    return Cost(sum(_nanoseconds(kernel, target, plan.threads, per_byte) for kernel in kernels) / 1e9, waste)


def _per_byte(footprint: float, target: Target) -> float:
    """What does not fit in one cache comes from the next. Half of L3 is taken to be others'."""
    capacities = {"l2": 0, "l3": target.l2_bytes, "memory": target.l3_bytes / 2}
    return sum(
        NANOSECONDS_PER_BYTE[level] * max(0, 1 - before / max(1, footprint))
        for level, before in capacities.items()
    )


def _nanoseconds(kernel: Work, target: Target, threads: int, per_byte: float) -> float:
    claims = max(1, kernel.tasks * kernel.fill / max(1, WORK_PER_CLAIM // max(1, kernel.task_size)))
    workers = min(threads, target.cores, math.ceil(claims))
    arithmetic = NANOSECONDS["task"] * kernel.tasks
    arithmetic += sum(NANOSECONDS[name] * count for name, count in kernel.counts.items())
    memory = (kernel.footprint + kernel.rereads) * per_byte
    alone = math.hypot(arithmetic, memory) if kernel.overlaps else arithmetic + 2 * memory
    if workers == 1:
        return NANOSECONDS["kernel"] + alone + (threads > 1)  # threads that get no work must not win a tie
    # The slowest thread has a whole number of claims; with many, it still ends a little after the others.
    share = max(math.ceil(int(claims) / workers), claims / workers + 0.15) / claims
    return NANOSECONDS["kernel"] + NANOSECONDS["handoff"] + alone * share
