"""The frame of every matrix product: tasks, cache blocks, row tiles, and the epilogue.

A `Multiplier` says how the operands reach the microkernel. Sums gather in f32 scratch, and are
rounded once, when they are stored.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import Weights
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import Tile, tile_of
from shapewise.lowering.loops.indices import Size, static
from shapewise.lowering.loops.staging import Rows, vectors
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import CACHE_LINE, View

_WIDEST_PANEL = 32
_BLOCKS_PER_SUM = 128
_TERMS_PER_SUM = 16384


@dataclass(frozen=True)
class Product:
    """`out(i) = x(i) @ weights.T + bias(i)` for each row i below `rows`."""

    rows: Size
    x: Rows
    weights: Weights
    out: Rows
    bias: Rows | None = None


class Block(NamedTuple):
    """The weights of one tile's columns over one cache block's inputs, and where the next ones start."""

    column: Size
    start: Size
    depth: Size
    panel: Size
    """Its number among the `panels` of the task."""
    panels: Size
    next_column: Size
    next_start: Size


class RowTile(NamedTuple):
    """Some rows of x and of the sums, from the block's first input and column on."""

    x: Sequence[View]
    sums: Sequence[View]
    number: Size
    """Its number among the `tiles` that share the block."""
    tiles: Size


def accumulate(sums: View, at: Size, part: Vec, scale: Vec | None = None) -> None:
    before = sums.raw(at, lanes=part.lanes)
    sums.store(at, part.fma(scale, before) if scale else part + before)


class Multiplier:
    """A register tile is `height` by `width`, and a cache block has `depth_step` inputs.

    A tile's columns may come in several pieces, far apart. Each piece of the weights then runs on into
    the next tile's, and memory serves a few long streams faster than many short ones.
    """

    def __init__(self, b: Builder, height: int, width: int, depth_step: int, pieces: int = 1) -> None:
        self.b, self.height, self.width, self.depth_step = b, height, width, depth_step
        self.piece = width // pieces

    def offsets(self, block: Block) -> list[Size]:
        """Where each of a tile's vectors starts, from the block's column."""
        lanes = range(0, self.width, self.b.lanes)
        return [lane // self.piece * self.piece * block.panels + lane % self.piece for lane in lanes]

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        """Prepare x for a cache block. A tile may ask for rows past `count`."""
        return lambda row: x(row).after(start)

    def prepare(self, block: Block) -> None:
        """Do what all the row tiles of a block share."""

    def multiply(self, block: Block, tile: RowTile) -> None:
        raise NotImplementedError

    def zeros(self, tile: RowTile) -> Tile:
        return tile_of(len(tile.x), self.width // self.b.lanes, self.b.splat(0))

    def add(self, block: Block, tile: RowTile, parts: Tile, scales: Sequence[Vec | None] = ()) -> None:
        for sums, row in zip(tile.sums, parts):
            for lane, part, scale in zip(self.offsets(block), row, scales or [None] * len(row)):
                accumulate(sums, lane, part, scale)


Choice: TypeAlias = tuple[Callable[[Builder, Weights, Plan], Multiplier], Plan]
"""A multiplier, for blocks of up to its plan's `block_rows` that no earlier choice takes."""


def multiply(
    b: Builder,
    kernel: str,
    batch: Sequence[Size],
    extent: tuple[Size | None, Size, Size],
    product_at: Callable[[Sequence[Size]], Product],
    choices: Sequence[Choice],
) -> None:
    """One product for each point of `batch`. `extent` bounds the rows (None if unknown), columns, depth."""
    (most_rows, most_columns, most_depth), plan = extent, choices[-1][1]
    block_rows = round_up(plan.block_rows, plan.align_rows)
    block_columns = min(round_up(plan.block_columns, _WIDEST_PANEL), max(1, b.range(most_columns).high))
    column_blocks = ceil_div(most_columns, block_columns)
    row_blocks = 1 if most_rows is None else ceil_div(most_rows, block_rows)
    work = (
        most_depth
        * block_columns
        * b.max(4, block_rows if most_rows is None else b.min(block_rows, most_rows))
    )
    # Experts take turns, so that those bound by memory run beside those bound by arithmetic.
    grid = (column_blocks, *batch) if most_rows is None else (*batch, row_blocks, column_blocks)

    with b.parallel(kernel, grid, plan.threads, work) as point:
        if most_rows is None:
            product, column = product_at(point[1:]), point[0] * block_columns
            first_row: Size = 0
            end_row = product.rows
        else:
            product, column = product_at(point[:-2]), point[-1] * block_columns
            end_row = (first_row := point[-2] * block_rows) + 1
        columns = b.min(block_columns, product.weights.columns - column)
        with (
            b.when(isinstance(most_columns, int) or columns > 0),
            b.loop(first_row, end_row, block_rows) as row,
        ):
            rows, served = b.min(block_rows, product.rows - row), 0
            for factory, choice in choices:
                most = block_rows if choice is plan else choice.block_rows
                with b.when((served == 0 or rows > served) & (rows <= most)):
                    multiplier = factory(b, product.weights, replace(choice, block_rows=most))
                    sums = _sums(
                        b, round_up(most, multiplier.height), round_up(block_columns, multiplier.width)
                    )
                    _accumulate_block(
                        b, product, multiplier, sums, (row, column), (rows, columns), plan.align_rows
                    )
                    _store_block(b, product, sums, (row, column), (rows, columns))
                served = most


def _sums(b: Builder, rows: int, columns: int) -> View:
    # A spare line keeps the rows of a tile out of each other's cache sets.
    padded = round_up(columns, b.lanes)
    return scratch(b, "sums", rows, padded + CACHE_LINE // 4).window((), (rows, padded))


def _accumulate_block(
    b: Builder,
    product: Product,
    multiplier: Multiplier,
    sums: View,
    corner: tuple[Size, Size],
    size: tuple[Size, Size],
    align_rows: int,
) -> None:
    (first_row, first_column), (rows, columns) = corner, size
    height, width, step = multiplier.height, multiplier.width, multiplier.depth_step
    computed_rows, panels, whole_depth = (
        round_up(rows, align_rows),
        ceil_div(columns, width),
        product.weights.depth,
    )
    _update(b, sums, round_up(computed_rows, height), lambda row, at: b.splat(0))
    # Long sums go in two levels: now and then the recent part is set aside, which bounds the rounding error.
    span = step * max(1, min(_BLOCKS_PER_SUM, _TERMS_PER_SUM // step))
    earlier = _sums(b, *map(static, sums.shape))
    with b.when(whole_depth > span):
        _update(b, earlier, rows, lambda row, at: b.splat(0))

    def total(row: Size, at: Size) -> Vec:
        return earlier[row].load(at) + sums[row].load(at)

    with b.loop(0, whole_depth, step) as start:
        with b.when((whole_depth > span) & (start > 0) & b.equal(start % span, 0)):
            _update(b, earlier, rows, total)
            _update(b, sums, rows, lambda row, at: b.splat(0))
        depth = b.min(step, whole_depth - start)
        x = multiplier.rows(
            lambda row: product.x(first_row + b.min(row, rows - 1)), computed_rows, start, depth
        )
        with b.loop(0, panels) as panel:
            is_last, column = panel + 1 >= panels, first_column + panel * multiplier.piece
            following = (
                first_column + b.select(is_last, 0, panel + 1) * multiplier.piece,
                start + b.select(is_last, depth, 0),
            )
            multiplier.prepare(block := Block(column, start, depth, panel, panels, *following))
            for top, count in _row_tiles(b, computed_rows, height):
                operands = (
                    [x(top + i) for i in range(count)],
                    [sums[top + i].after(panel * multiplier.piece) for i in range(count)],
                )
                multiplier.multiply(block, RowTile(*operands, top // height, ceil_div(computed_rows, height)))
    with b.when(whole_depth > span):
        _update(b, sums, rows, total)


def _update(b: Builder, sums: View, rows: Size, value: Callable[[Size, Size], Vec]) -> None:
    with b.loop(0, rows) as row:
        for at, _ in vectors(b, sums.shape[1]):
            sums[row].store(at, value(row, at))


def _store_block(
    b: Builder, product: Product, sums: View, corner: tuple[Size, Size], size: tuple[Size, Size]
) -> None:
    (first_row, first_column), (rows, columns) = corner, size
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
