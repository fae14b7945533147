"""The analytic cost model: price what work.py counts, with a few constants.

The constants were fitted on one AVX2 core (see docs/performance.md). Only their ratios decide a plan.
"""

import math
from typing import NamedTuple

from shapewise.dialects.plan import WORK_PER_CLAIM, Plan
from shapewise.dialects.target import Target
from shapewise.passes.planning.problem import Problem
from shapewise.passes.planning.work import Kernel, kernels_of

NANOSECONDS = {
    "multiply": 0.17,  # a vector multiply-add
    "byte_dot": 0.3,  # a vector of byte products
    "load": 0.2,  # a vector of weights or keys, read in place
    "decode": 0.2,  # the same, widened from integers or narrow floats
    "stage_weight": 0.5,  # a vector of weights, widened into scratch
    "move": 0.4,  # a vector copied, or added to a sum in memory
    "transpose": 1.0,  # a vector through a transposition
    "score": 1.8,  # a vector of scores through the softmax
    "lane_sum": 0.5,  # the sum of a vector's lanes
    "row_block": 15.0,  # the running maximum and total of one row, once
    "tile": 8.0,  # starting and storing a register tile
    "row": 2.0,  # finding a row of a product, and storing it
    "task": 20.0,  # starting a task
    "kernel": 100.0,  # starting a kernel
}
HANDOFF_NANOSECONDS = 2500.0
"""Sharing a kernel with other threads, and waiting for the last."""
BYTES_PER_NANOSECOND = {"l2": 60.0, "l3": 30.0, "memory": 16.0}
"""For one core, by where the data fits."""


class Cost(NamedTuple):
    estimate: float
    waste: float


def estimate(problem: Problem, target: Target, plan: Plan) -> Cost:
    kernels = kernels_of(problem, target, plan)
    computed = sum(kernel.computed for kernel in kernels)
    waste = max(0, 1 - sum(kernel.useful for kernel in kernels) / computed) if computed else 0
    return Cost(sum(_nanoseconds(kernel, target, plan.threads) for kernel in kernels) / 1e9, waste)


def _nanoseconds(kernel: Kernel, target: Target, threads: int) -> float:
    claims = max(1, math.ceil(kernel.tasks / max(1, WORK_PER_CLAIM // max(1, kernel.task_size))))
    workers = min(threads, target.cores, claims)
    arithmetic = sum(NANOSECONDS[name] * count for name, count in kernel.counts.items())
    fits_l2, fits_l3 = kernel.footprint <= target.l2_bytes, kernel.footprint <= target.l3_bytes / 2
    memory = kernel.traffic / BYTES_PER_NANOSECOND["l2" if fits_l2 else "l3" if fits_l3 else "memory"]
    # The two overlap, but never entirely.
    alone = math.hypot(arithmetic, memory)
    if workers == 1:
        return NANOSECONDS["kernel"] + alone + (threads > 1)
    # The slowest thread has a whole number of claims; with many, it still ends half a claim after the others.
    share = max(math.ceil(claims / workers), claims / workers + 0.25) / claims
    return NANOSECONDS["kernel"] + HANDOFF_NANOSECONDS + alone * share
