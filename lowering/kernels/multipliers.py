"""The ways that float operands reach the microkernel."""

from collections.abc import Sequence
from dataclasses import replace

from shapewise.dialects.panels import MAX_BLOCK, ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.buffers import scratch
from shapewise.lowering.builder import Builder
from shapewise.lowering.indices import Size
from shapewise.lowering.kernels.contract import SUMS_IN_FLIGHT, contract, dot_columns, dot_products, tile_of
from shapewise.lowering.kernels.product import TileMultiplier, accumulate
from shapewise.lowering.kernels.staging import Rows, stage_row
from shapewise.lowering.kernels.weights import DenseWeights, PackedWeights, Weights
from shapewise.lowering.vectors import Vec
from shapewise.lowering.views import CACHE_LINE, View

PREFETCH_BYTES = 2048
MAX_DIRECT_ROWS = 8


def rows_in_place(x: Rows, count: Size, start: Size, depth: Size) -> Rows:
    return lambda row: x(row).after(start)


def prefetching(weights: PackedWeights) -> PackedWeights:
    return replace(weights, ahead=PREFETCH_BYTES // weights.values.element.size)


class Blocked:
    """For many rows. A block of x and one panel of weights become f32 once, and stay in cache for all tiles."""

    def __init__(self, b: Builder, weights: Weights, plan: Plan) -> None:
        self.b, self.weights, self.width = b, weights, weights.width
        self.lanes = range(0, self.width, b.lanes)
        self.height = min(plan.tile_rows, b.target.tile_height(len(self.lanes)))
        unit = (
            weights.layout.block if isinstance(weights, PackedWeights) and weights.layout.group else b.lanes
        )
        fits_l1 = min(MAX_BLOCK, b.target.l1_bytes // 2 // (4 * self.width))
        depth = min(max(1, b.range(weights.depth).high), 2**20)
        self.depth_step: int | None = round_up(
            ceil_div(depth, ceil_div(depth, max(unit, fits_l1 // unit * unit))), unit
        )
        size = round_up(self.depth_step, b.lanes)
        rows = round_up(round_up(plan.block_rows, plan.align_rows), self.height)
        self.x = scratch(b, "x", rows, size + (CACHE_LINE // 4 if size % 128 == 0 else 0))
        self.staged = scratch(b, "panel", size, self.width)

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        with self.b.loop(0, round_up(count, self.height)) as row:
            stage_row(self.b, x(row).after(start), depth, self.x[row])
        return self.x.__getitem__

    def panel(
        self, column: Size, start: Size, depth: Size, next_column: Size, next_start: Size
    ) -> TileMultiplier:
        b, weights = self.b, self.weights
        if isinstance(weights, PackedWeights):
            panels, words = (
                (next_column - column) // self.width,
                (next_start - start) // weights.layout.per_word,
            )
            weights = replace(weights, ahead=weights.values[panels, words].offset - weights.values.offset)
        in_place = weights if isinstance(weights, PackedWeights) and weights.is_plain_f32 else None
        if not in_place:
            weights.stage(b, column, start, depth, self.staged)

        def weight(vector: int, k: Size) -> Vec:
            lane = self.lanes[vector]
            return in_place.word(column + lane, start + k) if in_place else self.staged[k].load(lane)

        def multiply(x: Sequence[View], sums: Sequence[View]) -> None:
            tile = contract(
                b, tile_of(len(x), len(self.lanes), b.splat(0)), depth, lambda i, k: x[i].splat(k), weight
            )
            for row, parts in zip(sums, tile):
                for lane, part in zip(self.lanes, parts):
                    accumulate(row, lane, part)

        return multiply


class Streamed:
    """For a few rows. Weights are decoded in registers on their one way through, and scaled once a block."""

    rows = staticmethod(rows_in_place)

    def __init__(self, b: Builder, weights: Weights, plan: Plan) -> None:
        self.b, self.weights = b, weights
        self.height = min(plan.tile_rows, MAX_DIRECT_ROWS)
        panels = 2 if self.height * weights.width // b.lanes < SUMS_IN_FLIGHT * 3 // 4 else 1
        self.width = weights.width * (panels if b.range(weights.columns).high > weights.width else 1)
        self.lanes = range(0, self.width, b.lanes)
        # Weights in place are read a few rows at a time, each from left to right.
        self.depth_step: int | None = None if isinstance(weights, PackedWeights) else 16

    def panel(
        self, column: Size, start: Size, depth: Size, next_column: Size, next_start: Size
    ) -> TileMultiplier:
        b, weights = self.b, self.weights

        def multiply(x: Sequence[View], sums: Sequence[View]) -> None:
            if isinstance(weights, DenseWeights):
                tile = contract(
                    b,
                    tile_of(len(x), len(self.lanes), b.splat(0)),
                    depth,
                    lambda i, k: x[i].splat(k),
                    lambda vector, k: weights.load(column + self.lanes[vector], start + k),
                    unroll=1,
                )
                self._add(sums, tile, [None] * len(self.lanes))
                return
            block = weights.layout.block if weights.layout.group else MAX_BLOCK
            with b.loop(0, depth, block) as first:
                size = block if weights.layout.group else b.min(block, depth - first)
                tile = self._multiply_block(prefetching(weights), x, column, first, size, first // block)
                self._add(sums, tile, [weights.scale(column + lane, first // block) for lane in self.lanes])

        return multiply

    def _multiply_block(
        self, weights: PackedWeights, x: Sequence[View], column: Size, first: Size, size: Size, block: Size
    ) -> list[list[Vec]]:
        b, per_word = self.b, weights.layout.per_word
        words: dict[int, Vec] = {}

        def weight(vector: int, k: Size) -> Vec:
            at, position = column + self.lanes[vector], b.range(k % per_word).low
            if position == 0:
                words[vector] = weights.word(at, (first + k) // per_word)
            value, zero_point = weights.decode(words[vector], position), weights.zero_point(at, block)
            return value - zero_point if zero_point else value

        initial = tile_of(len(x), len(self.lanes), b.splat(0))
        return contract(b, initial, size, lambda i, k: x[i].splat(first + k), weight, unroll=max(per_word, 4))

    def _add(self, sums: Sequence[View], tile: list[list[Vec]], scales: Sequence[Vec | None]) -> None:
        for row, parts in zip(sums, tile):
            for lane, part, scale in zip(self.lanes, parts, scales):
                accumulate(row, lane, part, scale)


class Dotted:
    """For a few rows, against weights that lie along K in the caller's memory: K goes in the lanes."""

    rows = staticmethod(rows_in_place)
    depth_step: int | None = None
    _TERMS_PER_SUM = 8192  # long rows are summed in two levels, to bound the rounding error

    def __init__(self, b: Builder, weights: Weights, plan: Plan) -> None:
        assert isinstance(weights, DenseWeights)
        self.b, self.weights = b, weights
        self.height = min(plan.tile_rows, MAX_DIRECT_ROWS)
        self.width = dot_columns(b, self.height)

    def panel(
        self, column: Size, start: Size, depth: Size, next_column: Size, next_start: Size
    ) -> TileMultiplier:
        b, matrix = self.b, self.weights.matrix
        rows = [self.weights.row(column + i) for i in range(self.width)]

        def multiply(x: Sequence[View], sums: Sequence[View]) -> None:
            for first, size in b.tiles(depth, self._TERMS_PER_SUM):
                self._multiply(
                    [row.after(first) for row in x], [row.after(first) for row in rows], size, sums, matrix
                )

        return multiply

    def _multiply(
        self, x: Sequence[View], rows: Sequence[View], size: Size, sums: Sequence[View], matrix: View
    ) -> None:
        # Short rows prefetch the next tile's, and long ones their own continuation.
        is_short = self.b.range(self.weights.depth).high * matrix.element.size <= 2 * PREFETCH_BYTES
        ahead = PREFETCH_BYTES // 4 // matrix.element.size

        def prefetch(i: int, at: Size) -> None:
            if is_short:
                replace(rows[i], offset=rows[i].offset + self.width * matrix.strides[0]).prefetch(at)
            else:
                rows[i].prefetch(at + ahead)

        for row, part in zip(sums, dot_products(self.b, x, rows, size, prefetch)):
            accumulate(row, 0, part)


def direct(b: Builder, weights: Weights, plan: Plan) -> Streamed | Dotted:
    """Whichever reads these weights in the order that they lie in."""
    is_along_depth = isinstance(weights, DenseWeights) and weights.runs_along_depth
    return Dotted(b, weights, plan) if is_along_depth else Streamed(b, weights, plan)
