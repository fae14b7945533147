"""The task grids of products. A task finds its rows of x, sums, and hands the sums to a `Store`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import DenseWeights, Weights
from shapewise.lowering.kernels.product.accumulation import Task, sum_task
from shapewise.lowering.kernels.product.describe import operands_of
from shapewise.lowering.kernels.product.inputs import Input, Recipe
from shapewise.lowering.kernels.product.schedule import LEAST_ROWS, ProductSchedule, product_schedule
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.staging import Rows, vectors
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View

RowStore: TypeAlias = Callable[[Size, Size, Sequence[Vec]], None]
"""Takes a column, a count of lanes, and the sums for each matrix of weights."""
Store: TypeAlias = Callable[[Size], RowStore]
"""By a row's number."""


def into_rows(out: Rows) -> Store:
    def store_row(row: Size) -> RowStore:
        line = out(row)
        return lambda column, count, sums: line.store(column, sums[0], count)

    return store_row


@dataclass(frozen=True)
class Product:
    """`x(i) @ w.T` for each row i below `rows`, and each w of `weights`, which have equally many columns."""

    rows: Size
    x: Input
    weights: Sequence[Weights]
    store: Store


def multiply_siblings(
    b: Builder, kernel: str, products: Sequence[tuple[Product, Sequence[ProductSchedule]]]
) -> None:
    """Products of the same rows, under one plan. Their column blocks lie side by side."""
    (first, (schedule, *_)), ends = products[0], [0]
    for product, schedules in products:
        ends.append(ends[-1] + ceil_div(product.weights[0].columns, schedules[0].block_columns))
    grid = ceil_div(first.rows, schedule.block_rows), ends[-1]
    work = len(first.weights) * _task_size(b, schedule, first.rows, first.weights[0].depth)
    with b.parallel(kernel, grid, schedule.threads, work) as (row_block, block):
        row = row_block * schedule.block_rows
        x = _task_rows(b, schedule, first, row)
        for (product, schedules), start, end in zip(products, ends, ends[1:]):
            with b.when(len(products) == 1 or (block >= start) & (block < end)):
                _run_task(b, schedules, product, x, row, b.max(0, block - start))


def multiply_matrices(
    b: Builder,
    kernel: str,
    plan: Plan,
    weights: View,
    rows: Size,
    product_at: Callable[[Sequence[Size]], Product],
) -> None:
    """One product for each matrix of `weights`, which is [*batch, N, K] and bounds their sizes."""
    *batch, columns, depth = weights.shape
    schedule = product_schedule(operands_of(b, DenseWeights(weights[(0,) * len(batch)])), b.target, plan)
    grid = *batch, ceil_div(rows, schedule.block_rows), ceil_div(columns, schedule.block_columns)
    with b.parallel(kernel, grid, plan.threads, _task_size(b, schedule, rows, depth)) as (
        *point,
        row_block,
        block,
    ):
        product, row = product_at(point), row_block * schedule.block_rows
        with b.when(block * schedule.block_columns < product.weights[0].columns):
            _run_task(b, [schedule], product, _task_rows(b, schedule, product, row), row, block)


def multiply_experts(
    b: Builder, schedule: ProductSchedule, experts: int, product_of: Callable[[Size], Product]
) -> None:
    """Experts take turns, so that those bound by memory run beside those bound by arithmetic."""
    work = _task_size(b, schedule, schedule.block_rows, schedule.operands.depth)
    with b.parallel("experts", (schedule.column_blocks, experts), schedule.threads, work) as (block, turn):
        # Each block starts at another expert, or threads would meet the same ones in step.
        first = block * experts // max(1, schedule.column_blocks)
        product = product_of((first + turn) % max(1, experts))
        with b.loop(0, product.rows, schedule.block_rows) as row:
            _run_task(b, [schedule], product, _task_rows(b, schedule, product, row), row, block)


def _task_size(b: Builder, schedule: ProductSchedule, rows: Size, depth: Size) -> Size:
    return depth * schedule.block_columns * b.max(LEAST_ROWS, b.min(rows, schedule.block_rows))


def _task_rows(b: Builder, schedule: ProductSchedule, product: Product, first: Size) -> Rows:
    if isinstance(x := product.x, Recipe):
        return x.in_scratch(b, first, b.min(schedule.block_rows, product.rows - first), schedule.block_rows)
    return lambda row: x(first + row)


def _run_task(
    b: Builder, schedules: Sequence[ProductSchedule], product: Product, x: Rows, row: Size, block: Size
) -> None:
    most_rows, most_columns = schedules[0].block_rows, schedules[0].block_columns
    column = block * most_columns
    task = Task(
        row,
        b.min(most_rows, product.rows - row),
        column,
        b.min(most_columns, product.weights[0].columns - column),
    )
    sums = [sum_task(b, schedule, x, weights, task) for schedule, weights in zip(schedules, product.weights)]
    with b.loop(0, task.rows) as i:
        store = product.store(row + i)
        for at, count in vectors(b, task.columns):
            store(column + at, count, [matrix[i].load(at) for matrix in sums])
