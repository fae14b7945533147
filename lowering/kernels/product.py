"""The frame of every matrix product: tasks, cache blocks, row tiles, and the epilogue.

A `Multiplier` says how the operands reach the microkernel. Sums gather in f32 scratch, and are
rounded once, when they are stored.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.buffers import scratch
from shapewise.lowering.builder import Builder
from shapewise.lowering.indices import Size
from shapewise.lowering.kernels.staging import Rows, vectors
from shapewise.lowering.kernels.weights import Weights
from shapewise.lowering.vectors import Vec
from shapewise.lowering.views import CACHE_LINE, View


@dataclass(frozen=True)
class Product:
    """`out(i) = x(i) @ weights.T + bias(i)` for each row i below `rows`."""

    rows: Size
    x: Rows
    weights: Weights
    out: Rows
    bias: Rows | None = None


TileMultiplier: TypeAlias = Callable[[Sequence[View], Sequence[View]], None]
"""Takes some rows of x and as many rows of sums, and adds the products to the sums."""


class Multiplier(Protocol):
    height: int
    """The rows of a register tile."""
    width: int
    """Its output columns."""
    depth_step: int | None
    """The inputs of a cache block; None for all."""

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        """Prepare x for a cache block. A tile may ask for rows past `count`."""

    def panel(
        self, column: Size, start: Size, depth: Size, next_column: Size, next_start: Size
    ) -> TileMultiplier:
        """Prepare the weights of one tile's columns for a cache block, knowing which come next."""


MultiplierFactory: TypeAlias = Callable[[Builder, Weights, Plan], Multiplier]
Choice: TypeAlias = tuple[int | None, MultiplierFactory, Plan]
"""A multiplier, and the most rows that it serves; None for any number."""


def accumulate(sums: View, at: Size, part: Vec, scale: Vec | None = None) -> None:
    before = sums.raw(at, lanes=part.lanes)
    sums.store(at, part.fma(scale, before) if scale else part + before)


def multiply(
    b: Builder,
    kernel: str,
    batch: Sequence[Size],
    extent: tuple[Size | None, Size, Size],
    product_at: Callable[[Sequence[Size]], Product],
    choices: Sequence[Choice],
    plan: Plan,
) -> None:
    """One product for each point of `batch`. `extent` bounds their rows (None if unknown), columns and depth."""
    most_rows, most_columns, most_depth = extent
    block_columns = min(plan.block_columns, max(1, b.range(most_columns).high))
    if block_columns < b.range(most_columns).high:
        block_columns = round_up(block_columns, 32)  # a whole number of any panel
    block_rows = round_up(plan.block_rows, plan.align_rows)
    row_blocks = 1 if most_rows is None else ceil_div(most_rows, block_rows)
    grid = (*batch, row_blocks, ceil_div(most_columns, block_columns))
    work = (
        most_depth
        * block_columns
        * b.max(4, b.min(block_rows, block_rows if most_rows is None else most_rows))
    )

    with b.parallel(kernel, grid, plan.threads, work) as (*point, row_block, column_block):
        product = product_at(point)
        column = column_block * block_columns
        columns = b.min(block_columns, product.weights.columns - column)
        first_row = row_block * block_rows
        last_row = product.rows if most_rows is None else b.min(product.rows, first_row + 1)
        with b.loop(first_row, last_row, block_rows) as row:
            rows, served = b.min(block_rows, product.rows - row), 0
            for most, factory, its_plan in choices:
                is_served = (rows > served if served else True) & (True if most is None else rows <= most)
                with b.when(is_served & (True if isinstance(most_columns, int) else columns > 0)):
                    multiplier = factory(b, product.weights, its_plan)
                    limits = min(most or block_rows, block_rows), block_columns
                    _multiply_block(
                        b, product, multiplier, (row, column), (rows, columns), limits, plan.align_rows
                    )
                served = most or 0


def _multiply_block(
    b: Builder,
    product: Product,
    multiplier: Multiplier,
    corner: tuple[Size, Size],
    size: tuple[Size, Size],
    limits: tuple[int, int],
    align_rows: int,
) -> None:
    (first_row, first_column), (rows, columns) = corner, size
    height, width, whole_depth = multiplier.height, multiplier.width, product.weights.depth
    computed_rows = round_up(rows, align_rows)
    # A spare line keeps the rows of a tile out of each other's cache sets.
    row_size = round_up(round_up(limits[1], width), b.lanes) + CACHE_LINE // 4
    sums = scratch(b, "sums", round_up(round_up(limits[0], align_rows), height), row_size)
    with b.loop(0, round_up(computed_rows, height)) as row:
        for at, _ in vectors(b, row_size - CACHE_LINE // 4):
            sums[row].store(at, b.splat(0))

    def x(row: Size) -> View:
        return product.x(first_row + b.min(row, rows - 1))

    step = multiplier.depth_step
    with b.loop(0, whole_depth, step) if step else b.loop(0, 1) as start:
        depth = b.min(step, whole_depth - start) if step else whole_depth
        block = multiplier.rows(x, computed_rows, start, depth)
        with b.loop(0, columns, width) as column:
            is_last = column + width >= columns
            following = (
                first_column + b.select(is_last, 0, column + width),
                start + b.select(is_last, depth, 0),
            )
            multiply_tile = multiplier.panel(first_column + column, start, depth, *following)
            for top, count in _row_tiles(b, computed_rows, height):
                multiply_tile(
                    [block(top + i) for i in range(count)],
                    [sums[top + i].after(column) for i in range(count)],
                )

    with b.loop(0, rows) as row:
        out = product.out(first_row + row).after(first_column)
        bias = product.bias(first_row + row).after(first_column) if product.bias else None
        for at, count in vectors(b, columns):
            total = sums[row].load(at)
            out.store(at, total + bias.load_broadcast(at, count) if bias else total, count)


def _row_tiles(b: Builder, rows: Size, height: int) -> Iterator[tuple[Size, int]]:
    """(first row, height) of each tile. The last shrinks to fit, in steps that keep the code small."""
    if isinstance(rows, int):
        yield from ((top, b.range(count).high) for top, count in b.tiles(rows, height))
        return
    step = max(2, height // 3)
    whole = (rows + min(step, height) - 1) // height * height
    with b.loop(0, whole, height) as top:
        yield top, height
    for count in range(height - step, 0, -step):
        with b.when((rows - whole > max(0, count - step)) & (rows - whole <= count)):
            yield whole, count
