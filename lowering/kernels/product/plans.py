"""The legal plans of a product."""

import math
from collections.abc import Iterator
from dataclasses import replace

from shapewise.dialects.panels import MAX_BLOCK, ceil_div, round_up
from shapewise.dialects.plan import Plan, ProductKernel
from shapewise.lowering.formats.registry import FORMATS
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.product.describe import is_all_bf16
from shapewise.lowering.kernels.product.schedule import WIDEST_PANEL
from shapewise.lowering.kernels.product.tiling import FEW_ROWS, Order
from shapewise.machine.instructions import BF16_PAIRS
from shapewise.machine.target import Target

FIXED_ROW_TILE = 128
"""What kernel libraries align each expert's rows to. It is a candidate so that its cost can be measured."""
_STAGED_ROWS = 128
_NARROW_BLOCK, _WIDEST_BLOCK = 64, 4096


def even_tile(rows: int, most: int) -> int:
    """The height that covers the rows in the fewest equal tiles."""
    return int(ceil_div(rows, ceil_div(rows, most)))


def tilings(fused: bool, rows: int, target: Target, blocked: list[int], direct: list[int]) -> Iterator[Plan]:
    """The plans of a product, given the column blocks to try with each kernel."""
    height = target.tile_height(2)
    for tiles in [8] if rows <= 8 * height else [8, 24]:
        yield from (
            Plan(fused, 1, ProductKernel.BLOCKED, height, tiles * height, columns) for columns in blocked
        )
    if rows <= FEW_ROWS:
        tile = even_tile(rows, target.registers // 4)
        yield from (
            Plan(fused, 1, ProductKernel.DIRECT, tile, tile if rows == tile else FEW_ROWS, columns)
            for columns in direct
        )


def _even_block(columns: int, most: int, multiple: int) -> int:
    """The columns of the fewest equal blocks whose count is a multiple of `multiple`."""
    blocks = round_up(ceil_div(max(1, columns), most), multiple)
    return int(max(_NARROW_BLOCK, round_up(ceil_div(columns, blocks), WIDEST_PANEL)))


def _wide_plans(fused: bool, problem: Problem, target: Target, threads: int) -> Iterator[Plan]:
    """Each task copies its rows of x, so tasks are best as wide as the room in L2 for their sums allows."""
    rows, columns, height = max(1, problem.sizes["m"]), problem.sizes["n"], target.tile_height(2)
    threads = threads if problem.sizes["batch"] == 1 else 1
    # Each task also decodes its weights, which pays for more rows than L2 has room for.
    counts = (8, 16, 24, 44) if _has_scales(problem) else (8, 16, 24)
    for block_rows in (tiles * height for tiles in counts if rows > (tiles - 8) * height):
        room = 3 * target.l2_bytes // 4 // (4 * block_rows) - MAX_BLOCK
        multiple = threads // math.gcd(threads, ceil_div(rows, block_rows))
        block = _even_block(columns, min(max(room, MAX_BLOCK), _WIDEST_BLOCK), multiple)
        yield Plan(fused, 1, ProductKernel.BLOCKED, height, block_rows, block)


def _staged_integer_plans(rows: int, columns: int, target: Target, threads: int) -> Iterator[Plan]:
    """Their rows do not follow the problem's, since each new plan is a compile."""
    # Each sum has an integer part and a total. Short tiles decode more often, so staging pays sooner.
    tile, few, widest = (6, FEW_ROWS, 256) if target.registers > 16 else (4, 8, 512)
    blocks = {_even_block(columns, most, threads) for most in (_NARROW_BLOCK, 256, widest)}
    for block in sorted(blocks) if rows > few else ():
        yield Plan(True, 1, ProductKernel.DIRECT, tile, round_up(_STAGED_ROWS, tile), block)


def _expert_plans(problem: Problem, target: Target, blocks: list[int]) -> Iterator[Plan]:
    height = target.tile_height(2)
    for block in blocks:
        yield Plan(True, 1, ProductKernel.ADAPTIVE, height, 24 * height, block)
        yield Plan(True, 1, ProductKernel.BLOCKED, height, FIXED_ROW_TILE, block, align_rows=FIXED_ROW_TILE)
    if _has_scales(problem):
        yield Plan(True, 1, ProductKernel.DIRECT, target.registers // 4, FEW_ROWS, blocks[-1])
        yield Plan(True, 1, ProductKernel.DIRECT, height, 24 * height, blocks[-1])


def product_plans(problem: Problem, target: Target, threads: int) -> Iterator[Plan]:
    for plan in _plans(problem, target, threads):
        yield plan
        is_for_many = plan.kernel != ProductKernel.DIRECT and plan.align_rows == 1
        if is_for_many and target.has(BF16_PAIRS) and is_all_bf16(problem.types):
            yield replace(plan, kernel=ProductKernel.PAIRED)


def _plans(problem: Problem, target: Target, threads: int) -> Iterator[Plan]:
    rows, columns = max(1, problem.sizes["m"]), problem.sizes["n"]
    blocked = [_NARROW_BLOCK, 256] if columns > _NARROW_BLOCK else [_NARROW_BLOCK]
    if problem.op == Kind.GROUPED_MATMUL:
        yield from _expert_plans(problem, target, blocked)
        return
    # Weights that are read once are read fastest in long runs: up to one for each core.
    longest = _WIDEST_BLOCK if problem.options["weights"] == Order.ALONG_N else 512
    share = min(longest, _even_block(columns, max(1, columns), target.cores))
    direct, even = sorted({*blocked, share}), _even_block(columns, max(longest, 1024), threads)
    can_fuse = problem.op == Kind.QMATMUL
    yield from tilings(can_fuse, rows, target, blocked, [*direct, even])
    wide = list(_wide_plans(can_fuse, problem, target, threads))
    yield from wide
    if can_fuse:
        yield from tilings(False, rows, target, blocked[-1:], direct[-1:])
    if _quantizes(problem):
        yield from _staged_integer_plans(rows, columns, target, threads)
    elif problem.op == Kind.QMATMUL and rows > 2 * target.tile_height(2):
        yield from (replace(plan, kernel=ProductKernel.DIRECT) for plan in wide if plan.block_rows > FEW_ROWS)


def _has_scales(problem: Problem) -> bool:
    return "group_size" in problem.options or bool(FORMATS[problem.types["w"]].planes)


def _quantizes(problem: Problem) -> bool:
    return problem.options.get("activations") == "int8"


def is_as_asked(problem: Problem, plan: Plan) -> bool:
    """Of the plans for int8 activations, those that are blocked or unfused leave x as floats."""
    return not _quantizes(problem) or (plan.fused and plan.kernel != ProductKernel.BLOCKED)


def is_invariant(problem: Problem, target: Target, plan: Plan) -> bool:
    """Tiles and tasks never change the order of a sum. Kernels differ in when they scale, and along K."""
    if plan.kernel == ProductKernel.PAIRED or (not plan.fused and problem.op == Kind.QMATMUL):
        return False
    if _quantizes(problem):
        return is_as_asked(problem, plan)
    if _has_scales(problem):
        return plan.kernel == ProductKernel.DIRECT
    return plan.kernel != ProductKernel.DIRECT or problem.options["weights"] != Order.ALONG_K
