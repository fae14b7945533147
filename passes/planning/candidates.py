"""The legal plans for a problem, each with the cost model's estimate."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from shapewise.dialects.elements import ELEMENTS
from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.dialects.target import Target
from shapewise.passes.planning.cost import estimate
from shapewise.passes.planning.problem import Problem

FIXED_ROW_TILE = 128
"""What kernel libraries align each expert's rows to. It is a candidate so that its cost can be measured."""
_FEW_ROWS = 32  # beyond this, kernels that re-read their operands for each row tile never win
_KEY_BLOCK = 96
_BLOCKS_PER_SUM = 512  # more key blocks than this, added in turn, could round worse than --check allows
_STREAMED_KEY_BYTES = (
    4096  # decoding alternates between keys and values this often, so that both streams keep flowing
)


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
    return [replace(plan, threads=count) for count in sorted(counts) for plan in plans]


def _even_tile(rows: int, most: int) -> int:
    """The height that covers the rows in the fewest equal tiles."""
    return int(ceil_div(rows, ceil_div(rows, most)))


def _attention_plans(problem: Problem, target: Target, threads: int) -> Iterator[Plan]:
    sizes = problem.sizes
    rows = max(1, sizes["heads"] // sizes["kv_heads"] * sizes["queries"])
    keys = sizes["keys"]
    for vectors in range(1, 4 if target.registers <= 16 else 5):
        tile = vectors * target.lanes
        for tiles in (1, 4):
            if tile * tiles < rows + tile or tile * tiles == target.lanes:
                yield Plan(
                    True,
                    1,
                    "queries",
                    tile,
                    tile * tiles,
                    _KEY_BLOCK * (1 if keys <= _KEY_BLOCK * _BLOCKS_PER_SUM else 4),
                )
    if rows <= _FEW_ROWS:
        tile = _even_tile(rows, target.registers // 4)
        key_bytes = sizes["head_size"] * ELEMENTS[problem.types["k"]].size
        block = min(64, round_up(ceil_div(_STREAMED_KEY_BYTES, key_bytes), target.lanes))
        least = next((n for n in (1, 16) if keys <= n * block * _BLOCKS_PER_SUM), 256)
        for splits in sorted({least, max(least, threads)}):
            yield Plan(
                True, 1, "head", tile, min(round_up(rows, tile), 4 * tile), block, splits, pad=target.lanes
            )
    if problem.op == "attention":
        yield from _tilings(False, rows, target, [256], [256])


def _tilings(fused: bool, rows: int, target: Target, blocked: list[int], direct: list[int]) -> Iterator[Plan]:
    """The plans of a product, given the column blocks to try with each kernel."""
    height = target.tile_height(2)
    for tiles in [8] if rows <= 8 * height else [8, 24]:
        yield from (Plan(fused, 1, "blocked", height, tiles * height, columns) for columns in blocked)
    if rows <= _FEW_ROWS:
        tile = _even_tile(rows, target.registers // 4)
        yield from (
            Plan(fused, 1, "direct", tile, tile if rows == tile else _FEW_ROWS, columns) for columns in direct
        )


def _product_plans(problem: Problem, target: Target) -> Iterator[Plan]:
    rows, columns = max(1, problem.sizes["m"]), problem.sizes["n"]
    blocked = [block for block in (64, 256) if block == 64 or columns > 64]
    if problem.op == "grouped_matmul":
        height = target.tile_height(2)
        for block in blocked:
            yield Plan(True, 1, "adaptive", height, 24 * height, block)
            yield Plan(True, 1, "blocked", height, FIXED_ROW_TILE, block, align_rows=FIXED_ROW_TILE)
        return
    # Weights that are read once are read fastest in long runs: up to one for each core.
    longest = 4096 if problem.options["weights"] == "along_n" else 512
    direct = sorted({*blocked, min(longest, max(64, round_up(ceil_div(columns, target.cores), 32)))})
    can_fuse = problem.op == "qmatmul" or problem.options.get("separate_bias", False)
    yield from _tilings(can_fuse, rows, target, blocked, direct)
    if can_fuse:
        yield from _tilings(False, rows, target, blocked[-1:], direct[-1:])
    if problem.options.get("activations") == "int8" and rows > _FEW_ROWS:
        yield from (Plan(True, 1, "direct", target.registers // 4, 64, block) for block in blocked)
