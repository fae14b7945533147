"""Counting the work of a product, from the schedule that its emitter follows."""

from collections import Counter
from dataclasses import replace

from shapewise.dialects.elements import F32, Element
from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.product.decoded import Decoded
from shapewise.lowering.kernels.product.describe import problem_operands
from shapewise.lowering.kernels.product.floats import Blocked
from shapewise.lowering.kernels.product.schedule import LEAST_ROWS, ProductSchedule, product_schedule
from shapewise.lowering.kernels.product.tiling import Cover, Operands, Order
from shapewise.lowering.kernels.work import Work
from shapewise.machine.target import Target

_STREAM_COLUMNS = 256  # weights that lie along N lose half their bandwidth in runs this short
_PAGE_BYTES = 4096  # hardware prefetchers stop at the end of each
_LATE_BYTES = 32768  # what could have been read while a task waits for its first, unprefetched, weights


def product_work(problem: Problem, target: Target, plan: Plan) -> list[Work]:
    batch, rows, columns, depth = (problem.sizes[name] for name in ("batch", "m", "n", "k"))
    operands, weight_bytes, kernels = problem_operands(problem, target), problem.weight_bytes, []
    if problem.op == Kind.QMATMUL and not plan.fused:
        weights, width = columns * depth, operands.width
        dequantize = Work(
            ceil_div(columns, width), 8 * width * depth, weights * (8 + weight_bytes), overlaps=False
        )
        kernels.append(dequantize.add(stage=weights / target.lanes))
        operands, weight_bytes = Operands(columns, depth, Order.PACKED, F32, width), F32.size
    if problem.op == Kind.GROUPED_MATMUL:
        # The ids are not known when planning, so the rows are taken to be spread evenly.
        batch = max(1, min(problem.sizes["experts"], rows))
        rows = max(1, ceil_div(rows, batch))
    schedule = product_schedule(operands, target, plan)
    work = replace(
        multiply_work(schedule, batch, rows, weight_bytes, target), useful=batch * rows * columns * depth
    )
    if problem.op == Kind.GROUPED_MATMUL:
        work.task_size = operands.depth * schedule.block_columns * schedule.block_rows
    kernels.append(work)
    if "bias" in problem.types:
        work.add(move=batch * rows * ceil_div(columns, target.lanes), row=batch * rows)
    return kernels


def dense_work(
    batch: int, m: int, n: int, k: int, order: Order, element: Element, target: Target, plan: Plan
) -> Work:
    """The work of `multiply_matrices`."""
    schedule = product_schedule(Operands(n, k, order, element, target.panel_width), target, plan)
    return multiply_work(schedule, batch, m, element.size, target)


def multiply_work(
    schedule: ProductSchedule, batch: int, rows: int, weight_bytes: float, target: Target
) -> Work:
    operands, blocks = schedule.operands, schedule.column_blocks
    columns, depth, row_blocks = operands.columns, operands.depth, ceil_div(rows, schedule.block_rows)
    multiplier, cover = (
        schedule.method_for(min(rows, schedule.block_rows)).multiplier,
        _cover(schedule, batch, rows, target),
    )
    matrix = columns * depth * weight_bytes
    work = Work(
        tasks=batch * row_blocks * blocks,
        task_size=depth * schedule.block_columns * max(LEAST_ROWS, min(schedule.block_rows, rows)),
        footprint=batch * (matrix + 4 * rows * (depth + columns)),
        rereads=batch * matrix * max(0, row_blocks - 1) * (matrix > target.l2_bytes),
        weights=batch * matrix,
        useful=batch * rows * columns * depth,
        computed=cover.rows * cover.vectors * target.lanes * depth,
        fill=columns / (blocks * schedule.block_columns) if blocks > 1 else 1,
    )
    if operands.order is Order.ALONG_N and (blocks > 1 or columns * weight_bytes >= _PAGE_BYTES):
        work.rereads += batch * matrix * _STREAM_COLUMNS / schedule.block_columns
    if multiplier not in (Blocked, Decoded):
        work.rereads += work.tasks * _LATE_BYTES
    multiplier.count(work, operands, target, cover)
    return work.add(move=2 * cover.rows * cover.vectors, row=batch * rows * blocks)


def _cover(schedule: ProductSchedule, batch: int, rows: int, target: Target) -> Cover:
    tiling, operands = schedule.method_for(min(rows, schedule.block_rows)).tiling, schedule.operands
    tiles: Counter[int] = Counter()
    for size, count in _blocks(round_up(rows, schedule.align_rows), schedule.block_rows):
        for height, repeats in _blocks(size, tiling.height):
            tiles[tiling.height_for(height)] += count * repeats
    columns = sum(
        count * round_up(size, tiling.width)
        for size, count in _blocks(operands.columns, schedule.block_columns)
    )
    x_vectors = batch * schedule.column_blocks * round_up(rows, tiling.height) * operands.depth / target.lanes
    return Cover(
        tiling, tiles, batch * columns / target.lanes, ceil_div(rows, schedule.block_rows), x_vectors
    )


def _blocks(total: int, step: int) -> list[tuple[int, int]]:
    """(size, count) of the whole blocks, and of the rest."""
    return [(size, count) for size, count in ((step, total // step), (total % step, 1)) if size]
