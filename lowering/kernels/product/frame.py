"""The task grid of the two products of unfused attention, whose matrices have lengths of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import DenseWeights
from shapewise.lowering.kernels.product.accumulation import Part, sum_part
from shapewise.lowering.kernels.product.describe import operands_of
from shapewise.lowering.kernels.product.schedule import LEAST_ROWS, product_schedule
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.staging import Rows, vectors
from shapewise.lowering.loops.views import View


@dataclass(frozen=True)
class Product:
    """`out(i) = x(i) @ weights.T` for each row i below `rows`."""

    rows: Size
    x: Rows
    weights: DenseWeights
    out: Rows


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
    height, width = schedule.block_rows, schedule.block_columns
    grid = *batch, ceil_div(rows, height), ceil_div(columns, width)
    work = depth * width * b.clamp(rows, LEAST_ROWS, max(height, LEAST_ROWS))
    with b.parallel(kernel, grid, plan.threads, work) as (*point, down, across):
        product, row, column = product_at(point), down * height, across * width
        with b.when(column < product.weights.columns):
            tile = Part(b.min(height, rows - row), column, b.min(width, product.weights.columns - column))
            sums = sum_part(b, schedule, lambda i: product.x(row + i), product.weights, tile)
            with b.loop(0, tile.rows) as i:
                for at, count in vectors(b, tile.columns):
                    product.out(row + i).store(column + at, sums[i].load(at), count)
