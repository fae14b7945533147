"""The legal plans for a problem, each with the cost model's estimate."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.dialects.target import Target
from shapewise.passes.planning.cost import estimate
from shapewise.passes.planning.problem import Problem

FIXED_ROW_TILE = 128
"""What kernel libraries align each expert's rows to. It is a candidate so that its cost can be measured."""
_FEW_ROWS = 32  # beyond this, kernels that re-read their operands for each row tile never win
_KEY_BLOCK = 96


@dataclass(frozen=True)
class Candidate(Plan):
    estimate: float = 0
    """Seconds, by the cost model."""
    waste: float = 0
    """The share of its arithmetic that goes to padding."""
    reason: str = ""

    @property
    def plan(self) -> Plan:
        return Plan(**self.as_dict())

    def because(self, reason: str) -> Self:
        """The same candidate, with a reason that `explain` and the IR will show."""
        return replace(self, reason=str(reason))


def priced(problem: Problem, target: Target, plans: list[Plan]) -> list[Candidate]:
    """The distinct plans, cheapest first."""
    candidates = [
        Candidate(**plan.as_dict(), **estimate(problem, target, plan)._asdict())
        for plan in dict.fromkeys(plans)
    ]
    return sorted(candidates, key=lambda candidate: candidate.estimate)


def legal_plans(problem: Problem, target: Target, threads: int) -> list[Plan]:
    if problem.is_attention:
        plans = list(_attention_plans(problem, target, threads))
    elif problem.is_product:
        plans = list(_product_plans(problem, target))
    else:
        plans = [Plan(False, 1, "rowwise")]
    counts = {1, threads, *(4**power for power in range(1, 5) if 4**power < threads)}
    return [
        replace(plan, threads=count)
        for count in sorted(counts)
        for plan in plans
        if plan.splits in (1, count)
    ]


def _even_tile(rows: int, most: int) -> int:
    """The height that covers the rows in the fewest equal tiles."""
    return int(ceil_div(rows, ceil_div(rows, most)))


def _attention_plans(problem: Problem, target: Target, threads: int) -> Iterator[Plan]:
    sizes = problem.sizes
    rows = max(1, sizes["heads"] // sizes["kv_heads"] * sizes["queries"])
    for vectors in range(1, 4 if target.registers <= 16 else 5):
        tile = vectors * target.lanes
        for tiles in (1, 4):
            if tile * tiles < rows + tile or tile * tiles == target.lanes:
                yield Plan(True, 1, "queries", tile, tile * tiles, _KEY_BLOCK)
    if rows <= _FEW_ROWS:
        tile = _even_tile(rows, target.registers // 4)
        for splits in {1, threads}:
            yield Plan(
                True, 1, "head", tile, min(round_up(rows, tile), 4 * tile), 32, splits, pad=target.lanes
            )
    if problem.op == "attention":
        yield from _tilings(False, rows, max(sizes["keys"], sizes["value_size"]), target, few_shapes=True)


def _tilings(
    fused: bool, rows: int, columns: int, target: Target, few_shapes: bool = False
) -> Iterator[Plan]:
    height = target.tile_height(2)
    all_rows = (
        [8 * height]
        if rows <= 8 * height
        else [16 * height, 44 * height]
        if rows > 16 * height
        else [16 * height]
    )
    for block_rows in all_rows[:1] if few_shapes else all_rows:
        for block_columns in (256,) if few_shapes or columns <= 64 else (64, 256):
            yield Plan(fused, 1, "blocked", height, block_rows, block_columns)
    if rows <= _FEW_ROWS:
        tile = _even_tile(rows, target.registers // 4)
        for block_columns in (256,) if few_shapes or columns <= 64 else (64, 512):
            yield Plan(fused, 1, "direct", tile, tile if rows == tile else _FEW_ROWS, block_columns)


def _product_plans(problem: Problem, target: Target) -> Iterator[Plan]:
    rows, columns = max(1, problem.sizes["m"]), problem.sizes["n"]
    if problem.op == "grouped_matmul":
        height = target.tile_height(2)
        for block_columns in (64, 256):
            yield Plan(True, 1, "adaptive", height, 24 * height, block_columns)
            yield Plan(True, 1, "blocked", height, FIXED_ROW_TILE, block_columns, align_rows=FIXED_ROW_TILE)
        return
    can_fuse = problem.op == "qmatmul" or problem.options.get("separate_bias", False)
    yield from _tilings(can_fuse, rows, columns, target)
    if can_fuse:
        yield from _tilings(False, rows, columns, target, few_shapes=True)
    if problem.options.get("activations") == "int8" and rows > _FEW_ROWS:
        for block_columns in (64, 256):
            yield Plan(True, 1, "direct", target.registers // 4, 64, block_columns)
