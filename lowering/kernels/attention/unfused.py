"""Unfused attention: its two products, whose matrices have lengths of their own, and its softmax."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shapewise.dialects.elements import F32
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import DenseWeights
from shapewise.lowering.kernels.attention.scoring import LOWEST, Scoring, hide_outside
from shapewise.lowering.kernels.product.accumulation import Part, sum_part
from shapewise.lowering.kernels.product.describe import operands_of
from shapewise.lowering.kernels.product.schedule import LEAST_ROWS, product_schedule
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, identical
from shapewise.lowering.loops.lanes import across_lanes
from shapewise.lowering.loops.staging import Rows, vectors
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View

_WORK_PER_SCORE = 32
_TERMS_PER_SUM = 2048  # long rows are summed in two levels, to bound the rounding error


def softmax(
    b: Builder,
    source: View,
    out: View,
    threads: int,
    scoring: Scoring,
    length: Callable[[Size], Size],
) -> None:
    """A row of scores to a task. `length` gives the keys of each batch row."""
    *grid, columns = source.shape
    with b.parallel("softmax", grid, threads, columns * _WORK_PER_SCORE) as row:
        position = row[2] + scoring.first_position(grid[2], keys := length(row[0]))
        end = scoring.end_key(b, position, keys)
        first = b.min(scoring.first_key(b, position), end)
        _softmax_row(b, source[row].after(first), out[row].after(first), end - first, scoring, (*row, first))
        for start, stop in ((0, first), (end, columns)):
            if not identical(start, stop):
                for at, count in b.tiles(stop - start, b.lanes):
                    out[row].store(start + at, b.splat(0), count)


def _softmax_row(
    b: Builder, source: View, out: View, size: Size, scoring: Scoring, corner: Sequence[Size]
) -> None:
    def score(at: Size, count: Size) -> Vec:
        point, dots = (*corner[:-1], corner[-1] + at), source.load(at, count) * scoring.dot_scale(b)
        return hide_outside(b, scoring.masked(scoring.score(dots, point, count), point, count), 0, count)

    running = Variable(b.splat(LOWEST))
    for at, count in b.tiles(size, b.lanes):
        running.value = score(at, count).max(running.value)
    maximum = across_lanes(running.value, Vec.max)

    # A narrower result would round the weights twice, so they are computed again instead of kept.
    keeps_weights = out.element is F32
    total = Variable(b.splat(0))
    with b.loop(0, size, _TERMS_PER_SUM) as start:
        part = Variable(b.splat(0))
        for at, count in b.tiles(b.min(_TERMS_PER_SUM, size - start), b.lanes):
            part.value += (weights := scoring.weight(score(start + at, count), maximum))
            if keeps_weights:
                out.store(start + at, weights, count)
        total.value += part.value
    scale = scoring.reciprocal(across_lanes(total.value, Vec.__add__), size)

    for at, count in b.tiles(size, b.lanes):
        weights = out.load(at, count) if keeps_weights else scoring.weight(score(at, count), maximum)
        weights = weights * scale
        out.store(at, (scale > 0).where(weights, 0) if scoring.spelled == "guarded" else weights, count)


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
