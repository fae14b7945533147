"""The legal plans of attention."""

from collections.abc import Iterator
from dataclasses import replace

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.attention.describe import heads_of
from shapewise.lowering.kernels.attention.schedule import (
    BLOCKS_PER_SUM,
    INVARIANT_BLOCK,
    Heads,
    streamed_keys,
)
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.product.plans import even_tile, tilings
from shapewise.lowering.kernels.product.tiling import FEW_ROWS
from shapewise.machine.target import Target

KEY_BLOCK = 96
_MAX_TASK_ROWS = 128


def attention_plans(problem: Problem, target: Target, threads: int) -> Iterator[Plan]:
    heads = heads_of(problem)
    rows = max(1, heads.group * problem.sizes["queries"])
    block = KEY_BLOCK * (1 if problem.sizes["keys"] <= KEY_BLOCK * BLOCKS_PER_SUM else 4)
    for vectors in range(1, 4 if target.registers <= 16 else 5):
        tile = vectors * target.lanes
        for tiles in (1, 4):
            if tile * tiles < rows + tile or tile * tiles == target.lanes:
                yield Plan(True, 1, "queries", tile, tile * tiles, block)
    if rows > target.lanes:
        tile = min(round_up(rows, target.lanes), 3 * target.lanes)
        yield Plan(True, 1, "queries", tile, 4 * tile, INVARIANT_BLOCK)
    if rows <= FEW_ROWS:
        # A cache is never copied, so only its owner can pad it.
        may_pad = problem.op == Kind.ATTENTION and (
            heads.head_size % target.lanes or heads.value_size % target.lanes
        )
        for plan in _head_plans(problem, heads, rows, target, threads):
            yield plan
            yield from [replace(plan, pad=target.lanes)] if may_pad else []
    if problem.op == Kind.ATTENTION:
        yield from tilings(False, rows, target, [256], [256])


def _head_plans(problem: Problem, heads: Heads, rows: int, target: Target, threads: int) -> Iterator[Plan]:
    """In a cache, a task takes all the heads that lie side by side."""
    tile, side_by_side = (
        even_tile(rows, target.registers // 4),
        1 if heads.is_dense else problem.sizes["kv_heads"],
    )
    block = streamed_keys(heads, target)
    most_keys = problem.sizes["keys"] * (1 if heads.is_dense else 2)
    least = next((n for n in (1, 16) if most_keys <= n * block * BLOCKS_PER_SUM), 256)
    task_rows = min(side_by_side * round_up(rows, tile), _MAX_TASK_ROWS)
    for splits in sorted({least, max(least, threads)}):
        yield Plan(True, 1, "head", tile, task_rows, block, splits)
    # Invariant plans cannot split the keys, so the threads share the heads.
    task_rows = min(ceil_div(side_by_side, threads) * round_up(rows, tile), _MAX_TASK_ROWS)
    yield Plan(True, 1, "head", tile, task_rows, INVARIANT_BLOCK)
