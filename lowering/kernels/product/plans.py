"""The legal plans of a product."""

from collections.abc import Iterator

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan, ProductKernel
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.product.tiling import Order
from shapewise.machine.target import Target

FIXED_ROW_TILE = 128
"""What kernel libraries align each expert's rows to. It is a candidate so that its cost can be measured."""
FEW_ROWS = 32  # beyond this, kernels that re-read their operands for each row tile never win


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


def product_plans(problem: Problem, target: Target, threads: int) -> Iterator[Plan]:
    rows, columns = max(1, problem.sizes["m"]), problem.sizes["n"]
    blocked = [block for block in (64, 256) if block == 64 or columns > 64]
    if problem.op == Kind.GROUPED_MATMUL:
        height = target.tile_height(2)
        for block in blocked:
            yield Plan(True, 1, ProductKernel.ADAPTIVE, height, 24 * height, block)
            yield Plan(
                True, 1, ProductKernel.BLOCKED, height, FIXED_ROW_TILE, block, align_rows=FIXED_ROW_TILE
            )
        return
    # Weights that are read once are read fastest in long runs: up to one for each core.
    longest = 4096 if problem.options["weights"] == Order.ALONG_N else 512
    direct = sorted({*blocked, min(longest, max(64, round_up(ceil_div(columns, target.cores), 32)))})
    can_fuse = problem.op == Kind.QMATMUL or problem.options.get("separate_bias", False)
    yield from tilings(can_fuse, rows, target, blocked, direct)
    if can_fuse:
        yield from tilings(False, rows, target, blocked[-1:], direct[-1:])
    if problem.options.get("activations") == "int8" and rows > FEW_ROWS:
        yield from (
            Plan(True, 1, ProductKernel.DIRECT, target.registers // 4, 64, block) for block in blocked
        )


def is_as_asked(problem: Problem, plan: Plan) -> bool:
    """Of the plans for int8 activations, only those that read the weights directly quantize x."""
    return problem.options.get("activations") != "int8" or (
        plan.fused and plan.kernel == ProductKernel.DIRECT
    )


def is_invariant(problem: Problem, target: Target, plan: Plan) -> bool:
    """Tiles and tasks never change the order of a sum, but kernels may."""
    if problem.op == Kind.QMATMUL:
        return plan.fused and plan.kernel == ProductKernel.DIRECT
    return plan.kernel == ProductKernel.BLOCKED
