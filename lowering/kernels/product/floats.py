"""The multipliers for many float rows, and for a few against weights in the caller's memory."""

from dataclasses import replace

from shapewise.dialects.elements import BF16, F32, I32
from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import DenseWeights, PanelWeights, Weights
from shapewise.lowering.kernels.product.multiplier import Block, Multiplier, RowTile, Staging, accumulate
from shapewise.lowering.kernels.product.tiling import (
    MAX_DIRECT_ROWS,
    MOST_STREAMS,
    ROWS_IN_PLACE,
    Cover,
    Operands,
    Order,
    Tiling,
)
from shapewise.lowering.kernels.work import Work, slots
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import UNROLL, contract, dot_columns, dot_products
from shapewise.lowering.loops.indices import Size, constant_part
from shapewise.lowering.loops.staging import Rows
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import CACHE_LINE
from shapewise.machine.target import SUMS_IN_FLIGHT, Target

_RUNS_PER_LANE = 4  # at most 1,024 terms, whose rounding stays within 2e-5 even if all are equal


def prefetch_next_panel(b: Builder, weights: Weights, block: Block, tile: RowTile, k: Size) -> None:
    """The first few tiles each fetch a share, at a pace that memory can keep."""
    if b.range(weights.columns).high * b.range(weights.depth).high * 4 > b.target.l1_bytes:
        offset, pace = constant_part(k) % UNROLL, ceil_div(UNROLL, b.clamp(tile.tiles, 1, UNROLL))
        progress = (b.min(tile.number, UNROLL - 1) * (block.depth // UNROLL) + k // UNROLL) * pace
        weights.prefetch(block.next_column, block.next_start + progress, k - offset, offset)


def prefetch_next_factors(b: Builder, weights: Weights, block: Block) -> None:
    """Scales lie apart from their weights, and decoding would begin by waiting for them."""
    if isinstance(weights, PanelWeights) and weights.layout.group:
        with b.loop(0, block.depth, weights.layout.block) as first:
            weights.stream_factors(block.next_column, (block.next_start + first) // weights.layout.block)


class Blocked(Staging[Weights]):
    """For many rows. A block of x and a panel of weights become f32 once, and stay in cache."""

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        height = min(plan.tile_rows, target.tile_height(operands.width // target.lanes))
        return Tiling(plan.block_rows, height, operands.width, operands.run(target))

    @staticmethod
    def count(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
        across, depth = cover.tiling.width // target.lanes, operands.depth
        panels, weights = cover.vectors / across, cover.row_blocks * cover.vectors * depth
        if operands.order is Order.ALONG_K:
            work.add(transpose=weights)
        elif operands.order is Order.PACKED and operands.element is F32 and not operands.block:
            work.add(fetch=weights)
        else:
            work.add(stage=weights, move=weights / 2 * (operands.element.bits == 4))  # splitting bytes in two
        steps = sum(count * slots(height, across) for height, count in cover.tiles.items())
        work.add(
            multiply=steps * panels * depth, broadcast=cover.rows * panels * depth, stage=cover.x_vectors
        )
        work.add(tile=cover.passes * panels * ceil_div(depth, cover.tiling.depth_step))

    def __init__(self, b: Builder, weights: Weights, tiling: Tiling) -> None:
        super().__init__(b, weights, tiling)
        self.staged = scratch(b, "panel", round_up(tiling.depth_step, b.lanes), self.width)
        self.in_place = weights if isinstance(weights, PanelWeights) and weights.is_plain_f32 else None

    @property
    def writes_sums_once(self) -> bool:
        low, high = self.b.range(self.weights.depth)
        return low > 0 and high <= self.tiling.depth_step

    def prepare(self, block: Block) -> None:
        if not self.in_place:
            self.weights.stage(self.b, block.column, block.start, block.depth, self.staged)
            prefetch_next_factors(self.b, self.weights, block)

    def multiply(self, block: Block, tile: RowTile) -> None:
        def weight(vector: int, k: Size) -> Vec:
            if self.in_place:
                return self.in_place.word(block.column + vector * self.b.lanes, block.start + k)
            return self.staged[k].load(vector * self.b.lanes)

        def prefetch(k: Size) -> None:
            prefetch_next_panel(self.b, self.weights, block, tile, k)
            if tile.following:
                tile.following.prefetch(k * len(tile.x), level=2)

        sums = contract(
            self.b, self.zeros(tile), block.depth, lambda i, k: tile.x[i].splat(k), weight, ahead=prefetch
        )
        self.add(block, tile, sums)


class Paired(Blocked):
    """For many rows of bf16, against bf16 weights. One instruction multiplies two neighbours along K."""

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        return replace(Blocked.tile(operands, target, plan), depth_step=operands.runs(2, target))

    @staticmethod
    def count(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
        Blocked.count(work, operands, target, cover)
        work.counts["broadcast"] /= 2
        work.add(
            pair_dot=work.counts.pop("multiply") / 2, move=cover.row_blocks * cover.vectors * operands.depth
        )

    def __init__(self, b: Builder, weights: Weights, tiling: Tiling) -> None:
        Multiplier.__init__(self, b, weights, tiling)
        self.staged = scratch(b, "floats", b.lanes + 1, self.width)
        self.pairs = scratch(
            b, "panel", round_up(tiling.depth_step, 2 * b.lanes) // 2, self.width, element=I32
        )

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        b, tiling = self.b, self.tiling
        length = round_up(tiling.depth_step, 2 * b.lanes) // 2 + CACHE_LINE // 4
        staged = scratch(b, "x", round_up(tiling.block_rows, tiling.height), length, element=I32)
        with b.loop(0, round_up(count, tiling.height)) as row:
            for at, size in b.tiles(depth, 2 * b.lanes):
                staged[row].store(at // 2, x(row).raw(start + at, size, 2 * b.lanes).bits_as(I32))
        return staged.__getitem__

    def prepare(self, block: Block) -> None:
        b = self.b
        for first, count in b.tiles(block.depth, b.lanes):
            self.weights.stage(b, block.column, block.start + first, count, self.staged)
            for lane in range(0, self.width, b.lanes):
                self.staged[count].store(lane, b.splat(0))  # the partner of an odd last input
                for pair in b.unrolled(ceil_div(count, 2), 4):
                    low, high = (self.staged[2 * pair + i].raw(lane).bits_as(I32) for i in range(2))
                    self.pairs[first // 2 + pair].store(lane, low.shift_right(16) | high)

    def multiply(self, block: Block, tile: RowTile) -> None:
        def prefetch(pair: Size) -> None:
            for half in range(2):
                prefetch_next_panel(self.b, self.weights, block, tile, 2 * pair + half)

        sums = contract(
            self.b,
            self.zeros(tile),
            ceil_div(block.depth, 2),
            lambda i, pair: tile.x[i].raw_splat(pair).bits_as(BF16),
            lambda j, pair: self.pairs[pair].raw(j * self.b.lanes).bits_as(BF16),
            combine=lambda x, w, total: total.plus_dot(w, x),
            ahead=prefetch,
        )
        self.add(block, tile, sums)


class Swept(Staging[DenseWeights]):
    """For a few rows, against weights that lie along N in the caller's memory: read a few rows at a time."""

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        height = min(plan.tile_rows, MAX_DIRECT_ROWS)
        width = operands.width * operands.panels_per_tile(height, SUMS_IN_FLIGHT, target)
        return Tiling(plan.block_rows, height, width, max(ROWS_IN_PLACE, target.lanes))

    @staticmethod
    def count(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
        weights = cover.vectors * operands.depth
        work.add(multiply=cover.rows * weights, load=cover.passes * weights)
        work.add(move=cover.rows * weights / cover.tiling.depth_step + cover.x_vectors)

    def multiply(self, block: Block, tile: RowTile) -> None:
        def weight(vector: int, k: Size) -> Vec:
            return self.weights.load(block.column + vector * self.b.lanes, block.start + k)

        # The sums go on from the last block's, so that they round as those of `Blocked` do.
        offsets = self.offsets(block)
        before = [[sums.load(at) for at in offsets] for sums in tile.sums]
        after = contract(self.b, before, block.depth, lambda i, k: tile.x[i].splat(k), weight, 1)
        for sums, row in zip(tile.sums, after):
            for at, total in zip(offsets, row):
                sums.store(at, total)


class Dotted(Multiplier[DenseWeights]):
    """For a few rows, against weights that lie along K in the caller's memory: K goes in the lanes."""

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        height = min(plan.tile_rows, MAX_DIRECT_ROWS)
        width = min(MOST_STREAMS, dot_columns(target, height))
        # Each lane sums only its share, so rounding allows a longer stream with more lanes.
        depth_step = operands.runs(_RUNS_PER_LANE * target.lanes, target)
        return Tiling(plan.block_rows, height, width, depth_step, pieces=width)

    @staticmethod
    def count(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
        weights = cover.vectors * round_up(operands.depth, target.lanes)
        work.computed = cover.rows * weights * target.lanes
        work.add(multiply=cover.rows * weights, load=cover.passes * weights)
        work.add(lane_sum=cover.rows * cover.vectors * target.lanes, tile=cover.passes * cover.vectors)

    def multiply(self, block: Block, tile: RowTile) -> None:
        rows = [
            self.weights.row(block.column + i * block.panels).after(block.start) for i in range(self.width)
        ]

        def prefetch(i: int, at: Size) -> None:
            # Only into L2: rows that lie a power of two apart would evict each other from L1.
            rows[i].prefetch(at + self.bytes_ahead // rows[i].element.size, level=2)

        for sums, part in zip(tile.sums, dot_products(self.b, tile.x, rows, block.depth, prefetch)):
            accumulate(sums.spaced(block.panels), 0, part)
