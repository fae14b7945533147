"""The analytic cost model: count a plan's instructions and bytes, and price them with a few constants."""

from typing import NamedTuple

from shapewise.dialects.plan import Plan
from shapewise.dialects.target import Target
from shapewise.passes.planning.problem import Problem


class Cost(NamedTuple):
    estimate: float
    waste: float


def estimate(problem: Problem, target: Target, plan: Plan) -> Cost:
    s = problem.sizes
    rows = s["heads"] // s["kv_heads"] * s["queries"] if problem.is_attention else s.get("m", 1)
    factor = {"queries": 1 if rows > 6 else 3, "head": 2, "blocked": 1 if rows > 4 else 3, "direct": 2}.get(
        plan.kernel, 1
    )
    factor *= (
        (1 if plan.fused else 4) * (2 if plan.align_rows > 1 else 1) * (0.9 if plan.tile_rows == 16 else 1)
    )
    return Cost(
        problem.flops
        * factor
        / 9e10
        / min(plan.threads, target.cores)
        / (1 + plan.block_rows / 1e4 + plan.block_columns / 1e5)
        + (plan.threads > 1) * 2e-6,
        0,
    )
