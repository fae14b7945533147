"""The sums of one task: its cache blocks, panels and row tiles. They gather in f32 scratch."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.lowering.formats.weights import Weights
from shapewise.lowering.kernels.product.floats import Blocked
from shapewise.lowering.kernels.product.multiplier import Block, RowTile
from shapewise.lowering.kernels.product.schedule import Method, ProductSchedule
from shapewise.lowering.kernels.product.tiling import Tiling
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, Truth, static
from shapewise.lowering.loops.staging import Rows, vectors
from shapewise.lowering.loops.views import CACHE_LINE, View


class Part(NamedTuple):
    """What one task has of a product."""

    rows: Size
    first_column: Size
    columns: Size
    following: View | None = None
    """The rows of x after its own, if they lie densely in memory."""
    transposed: View | None = None
    """x as [inputs, rows], if it lies so."""


def sum_part(
    b: Builder, schedule: ProductSchedule, x: Rows, weights: Weights, task: Part, is_real: Truth = True
) -> View:
    """`x @ weights.T` over the task's columns. `x` gives the task's rows, from 0. Padding gives zeros."""
    tilings = [method.tiling for method in schedule.methods]
    width = math.lcm(b.lanes, *(tiling.width for tiling in tilings))
    rows = max(round_up(tiling.block_rows, tiling.height) for tiling in tilings)
    sums, served = _sums(b, rows, round_up(schedule.block_columns, width)), 0
    for method in schedule.methods:
        is_last = method is schedule.methods[-1]
        with b.when(
            is_real & (served == 0 or task.rows > served) & (is_last or task.rows <= method.tiling.block_rows)
        ):
            _sum_with(b, method, x, weights, task, round_up(task.rows, schedule.align_rows), sums)
        served = method.tiling.block_rows
    if not isinstance(is_real, bool):
        _set_rows(b, sums, b.select(is_real, 0, task.rows))
    return sums


def _sums(b: Builder, rows: int, columns: int) -> View:
    # A spare line keeps the rows of a tile out of each other's cache sets.
    return scratch(b, "sums", rows, columns + CACHE_LINE // 4).window((), (rows, columns))


def _sum_with(
    b: Builder, method: Method, x: Rows, weights: Weights, task: Part, rows: Size, sums: View
) -> None:
    multiplier, tiling = method.multiplier(b, weights, method.tiling), method.tiling
    panels, tiles = ceil_div(task.columns, tiling.width), ceil_div(rows, tiling.height)
    if not multiplier.writes_sums_once:
        _set_rows(b, sums, tiles * tiling.height)
    for start in _cache_blocks(b, method, weights.depth, sums, task.rows):
        depth = b.min(tiling.depth_step, weights.depth - start)
        if task.transposed and type(multiplier) is Blocked:  # `Paired` stages no floats
            staged = multiplier.rows_of_transposed(
                task.transposed.window((start, 0), (depth, task.rows)), rows
            )
        else:
            staged = multiplier.rows(lambda row: x(b.min(row, task.rows - 1)), rows, start, depth)
        with b.loop(0, panels) as panel:
            is_last, at = panel + 1 >= panels, panel * multiplier.piece
            following = (
                task.first_column + b.select(is_last, 0, at + multiplier.piece),
                start + b.select(is_last, depth, 0),
            )
            multiplier.prepare(
                block := Block(task.first_column + at, start, depth, panel, panels, *following)
            )
            for top, height in _row_tiles(b, rows, tiling):
                tile = (
                    [staged(top + i) for i in range(height)],
                    [sums[top + i].after(at) for i in range(height)],
                )
                ahead = task.following and task.following.after(top * weights.depth + start * height)
                multiplier.multiply(block, RowTile(*tile, top // tiling.height, tiles, ahead))


def _cache_blocks(b: Builder, method: Method, depth: Size, sums: View, rows: Size) -> Iterator[Size]:
    """The first input of each. Long sums go in levels, which are joined after the last."""
    levels = [sums, *(_sums(b, *map(static, sums.shape)) for _ in method.spans)]
    steps = [(span, *pair) for span, pair in zip(method.spans, pairwise(levels))]
    for span, _, earlier in steps:
        with b.when(depth > span):
            _set_rows(b, earlier, rows)
    with b.loop(0, depth, method.tiling.depth_step) as start:
        for span, recent, earlier in steps:
            with b.when((depth > span) & (start > 0) & b.equal(start % span, 0)):
                _set_rows(b, earlier, rows, earlier, recent)
                _set_rows(b, recent, rows)
        yield start
    for span, _, earlier in steps:
        with b.when(depth > span):
            _set_rows(b, sums, rows, earlier, sums)


def _set_rows(b: Builder, sums: View, rows: Size, *terms: View) -> None:
    """To the sum of the terms; zero if there are none."""
    with b.loop(0, rows) as row:
        for at, _ in vectors(b, sums.shape[1]):
            first, *others = [term[row].load(at) for term in terms] or [b.splat(0)]
            sums[row].store(at, sum(others, first))


def _row_tiles(b: Builder, rows: Size, tiling: Tiling) -> Iterator[tuple[Size, int]]:
    """(first row, height) of each tile. If the rows are static, the last fits exactly."""
    if isinstance(rows, int):
        yield from ((top, static(count)) for top, count in b.tiles(rows, tiling.height))
        return
    tallest, *shorter = *tiling.heights, 0
    whole = (rows + tallest - 1 - shorter[0]) // tallest * tallest
    with b.loop(0, whole, tallest) as top:
        yield top, tallest
    for height, below in pairwise(shorter):
        with b.when((rows - whole > below) & (rows - whole <= height)):
            yield whole, height
