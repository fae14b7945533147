"""The ways that float operands reach the microkernel."""

from collections.abc import Sequence

from shapewise.dialects.panels import MAX_BLOCK, ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import DenseWeights, PackedWeights, Weights
from shapewise.lowering.kernels.product.frame import Block, Multiplier, RowTile, accumulate
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import (
    Tile,
    contract,
    dot_columns,
    dot_products,
    tile_of,
)
from shapewise.lowering.loops.indices import Size, constant_part
from shapewise.lowering.loops.staging import Rows, stage_row
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import CACHE_LINE, View
from shapewise.machine.target import SUMS_IN_FLIGHT

MAX_DIRECT_ROWS = 8
_UNROLL = 4
_ROWS_IN_PLACE = 8  # as many streams as hardware prefetchers follow well
LONG_STEP = 8192
"""The cache block of a multiplier that reads its weights once: as long as rounding allows."""


def even_step(b: Builder, weights: Weights, most: int) -> int:
    """The depth of a cache block: whole blocks of the weights, and about as long as the last."""
    unit = weights.layout.block if isinstance(weights, PackedWeights) and weights.layout.group else b.lanes
    depth = max(1, b.range(weights.depth).high)
    return round_up(ceil_div(depth, ceil_div(depth, max(unit, most // unit * unit))), unit)


def panels_per_tile(b: Builder, weights: Weights, height: int, sums: int) -> int:
    """Two, if the tile then has no more than this many sums. More would spill the words being decoded."""
    return (
        2
        if 2 * height * weights.width // b.lanes <= sums and b.range(weights.columns).high > weights.width
        else 1
    )


class _Staging(Multiplier):
    """Copies each block of x to scratch, as f32 and times `factor`."""

    factor: float = 1

    def __init__(
        self, b: Builder, plan: Plan, height: int, width: int, depth_step: int, pieces: int = 1
    ) -> None:
        super().__init__(b, height, width, depth_step, pieces)
        size = round_up(depth_step, b.lanes)
        # A spare line keeps the rows of a tile out of each other's cache sets.
        self.x = scratch(
            b, "x", round_up(plan.block_rows, height), size + CACHE_LINE // 4 * (size % 128 == 0)
        )

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        with self.b.loop(0, round_up(count, self.height)) as row:
            stage_row(self.b, x(row).after(start), depth, self.x[row], self.factor)
        return self.x.__getitem__


class Blocked(_Staging):
    """For many rows. A block of x and a panel of weights become f32 once, and stay in cache."""

    def __init__(self, b: Builder, weights: Weights, plan: Plan) -> None:
        height = min(plan.tile_rows, b.target.tile_height(weights.width // b.lanes))
        step = even_step(b, weights, min(MAX_BLOCK, b.target.l1_bytes // 2 // (4 * weights.width)))
        super().__init__(b, plan, height, weights.width, step)
        self.weights, self.staged = weights, scratch(b, "panel", round_up(step, b.lanes), self.width)
        self.in_place = weights if isinstance(weights, PackedWeights) and weights.is_plain_f32 else None

    def prepare(self, block: Block) -> None:
        if not self.in_place:
            self.weights.stage(self.b, block.column, block.start, block.depth, self.staged)

    def multiply(self, block: Block, tile: RowTile) -> None:
        def weight(vector: int, k: Size) -> Vec:
            if vector == 0:
                self._prefetch(block, tile, k)
            if self.in_place:
                return self.in_place.word(block.column + vector * self.b.lanes, block.start + k)
            return self.staged[k].load(vector * self.b.lanes)

        sums = contract(
            self.b, self.zeros(tile), block.depth, lambda i, k: tile.x[i].splat(k), weight, _UNROLL
        )
        self.add(block, tile, sums)

    def _prefetch(self, block: Block, tile: RowTile, k: Size) -> None:
        """The first few tiles each fetch a share of the next panel, at a pace that memory can keep."""
        b, weights = self.b, self.weights
        if b.range(weights.columns).high * b.range(weights.depth).high * 4 > b.target.l1_bytes:
            offset, pace = constant_part(k) % _UNROLL, ceil_div(_UNROLL, b.clamp(tile.tiles, 1, _UNROLL))
            progress = (b.min(tile.number, _UNROLL - 1) * (block.depth // _UNROLL) + k // _UNROLL) * pace
            weights.prefetch(block.next_column, block.next_start + progress, k - offset, offset)


class Streamed(_Staging):
    """For a few rows. Packed weights are decoded in registers on their one way through."""

    def __init__(self, b: Builder, weights: PackedWeights, plan: Plan) -> None:
        height, self.weights, self.factor = min(plan.tile_rows, MAX_DIRECT_ROWS), weights, 1 / weights.gain
        panels = panels_per_tile(b, weights, height, SUMS_IN_FLIGHT)
        super().__init__(b, plan, height, weights.width * panels, even_step(b, weights, LONG_STEP), panels)

    def multiply(self, block: Block, tile: RowTile) -> None:
        b, layout = self.b, self.weights.layout
        size, columns = (
            layout.block if layout.group else MAX_BLOCK,
            [block.column + at for at in self.offsets(block)],
        )
        with b.loop(0, block.depth, size) as first:
            x, start = [row.after(first) for row in tile.x], block.start + first
            depth = size if layout.group else b.min(size, block.depth - first)
            sums = self._contract(x, columns, start, depth, start // size)
            self.add(block, tile, sums, [self.weights.scale(column, start // size) for column in columns])

    def _contract(
        self, x: Sequence[View], columns: Sequence[Size], start: Size, depth: Size, number: Size
    ) -> Tile:
        b, weights, per_word = self.b, self.weights, self.weights.layout.per_word
        zero_points = [weights.zero_point(column, number, weights.gain) for column in columns]
        words: dict[int, Vec] = {}

        def weight(vector: int, k: Size) -> Vec:
            if (position := constant_part(k) % per_word) == 0:
                words[vector] = weights.word(columns[vector], (start + k) // per_word, is_streamed=True)
            value, zero_point = weights.decode(words[vector], position), zero_points[vector]
            return value - zero_point if zero_point else value

        initial = tile_of(len(x), len(columns), b.splat(0))
        return contract(b, initial, depth, lambda i, k: x[i].splat(k), weight, max(per_word, _UNROLL))


class Swept(_Staging):
    """For a few rows, against weights that lie along N in the caller's memory: read a few rows at a time."""

    def __init__(self, b: Builder, weights: DenseWeights, plan: Plan) -> None:
        height, self.weights = min(plan.tile_rows, MAX_DIRECT_ROWS), weights
        width = weights.width * panels_per_tile(b, weights, height, SUMS_IN_FLIGHT)
        super().__init__(b, plan, height, width, even_step(b, weights, _ROWS_IN_PLACE))

    def multiply(self, block: Block, tile: RowTile) -> None:
        def weight(vector: int, k: Size) -> Vec:
            return self.weights.load(block.column + vector * self.b.lanes, block.start + k)

        self.add(
            block,
            tile,
            contract(self.b, self.zeros(tile), block.depth, lambda i, k: tile.x[i].splat(k), weight, 1),
        )


class Dotted(Multiplier):
    """For a few rows, against weights that lie along K in the caller's memory: K goes in the lanes."""

    def __init__(self, b: Builder, weights: DenseWeights, plan: Plan) -> None:
        height, self.weights = min(plan.tile_rows, MAX_DIRECT_ROWS), weights
        width = dot_columns(b, height)
        super().__init__(b, height, width, even_step(b, weights, LONG_STEP), pieces=width)

    def multiply(self, block: Block, tile: RowTile) -> None:
        rows = [
            self.weights.row(block.column + i * block.panels).after(block.start) for i in range(self.width)
        ]
        for sums, part in zip(tile.sums, dot_products(self.b, tile.x, rows, block.depth)):
            accumulate(sums.spaced(block.panels), 0, part)


def direct(b: Builder, weights: Weights, plan: Plan) -> Multiplier:
    """Whichever reads these weights in the order that they lie in."""
    if isinstance(weights, PackedWeights):
        return Streamed(b, weights, plan)
    return Dotted(b, weights, plan) if weights.runs_along_depth else Swept(b, weights, plan)
