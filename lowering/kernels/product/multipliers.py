"""The ways that float operands reach the microkernel."""

from shapewise.dialects.panels import MAX_BLOCK, ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import DenseWeights, PackedWeights, Weights
from shapewise.lowering.kernels.product.frame import Block, Multiplier, RowTile, accumulate
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import (
    contract,
    dot_columns,
    dot_products,
)
from shapewise.lowering.loops.indices import Size, constant_part
from shapewise.lowering.loops.staging import Rows, stage_row
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import CACHE_LINE
from shapewise.machine.target import SUMS_IN_FLIGHT

MAX_DIRECT_ROWS = 8
UNROLL = 4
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


class Staging(Multiplier):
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


class Blocked(Staging):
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
            self.b, self.zeros(tile), block.depth, lambda i, k: tile.x[i].splat(k), weight, UNROLL
        )
        self.add(block, tile, sums)

    def _prefetch(self, block: Block, tile: RowTile, k: Size) -> None:
        """The first few tiles each fetch a share of the next panel, at a pace that memory can keep."""
        b, weights = self.b, self.weights
        if b.range(weights.columns).high * b.range(weights.depth).high * 4 > b.target.l1_bytes:
            offset, pace = constant_part(k) % UNROLL, ceil_div(UNROLL, b.clamp(tile.tiles, 1, UNROLL))
            progress = (b.min(tile.number, UNROLL - 1) * (block.depth // UNROLL) + k // UNROLL) * pace
            weights.prefetch(block.next_column, block.next_start + progress, k - offset, offset)


class Swept(Staging):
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
