"""Products of a few float rows, against packed weights."""

from collections.abc import Sequence

from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import PackedWeights
from shapewise.lowering.kernels.product.multiplier import Block, RowTile, Staging
from shapewise.lowering.kernels.product.tiling import (
    MAX_DIRECT_ROWS,
    RUNS_PER_STREAM,
    Cover,
    Operands,
    Tiling,
)
from shapewise.lowering.kernels.work import Work
from shapewise.lowering.loops.contract import UNROLL, Tile, contract, tile_of
from shapewise.lowering.loops.indices import Size, constant_part
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View
from shapewise.machine.target import SUMS_IN_FLIGHT, Target

_ROWS_TO_HIDE_DECODING = 8  # weights are decoded on other ports, while the rows are multiplied


class Streamed(Staging[PackedWeights]):
    """For a few rows. Packed weights are decoded in registers on their one way through."""

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        height = min(plan.tile_rows, MAX_DIRECT_ROWS)
        panels, step = (
            operands.panels_per_tile(height, SUMS_IN_FLIGHT, target),
            operands.runs(RUNS_PER_STREAM, target),
        )
        return Tiling(
            plan.block_rows,
            height,
            operands.width * panels,
            step,
            panels,
            operands.block or operands.run(target),
        )

    @staticmethod
    def count(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
        weights = cover.vectors * operands.depth
        if operands.element.bits <= 8:
            work.add(decode=max(0, cover.passes - cover.rows / _ROWS_TO_HIDE_DECODING) * weights)
        else:
            work.add(load=cover.passes * weights)
        work.add(
            multiply=cover.rows * weights, move=cover.rows * weights / cover.tiling.terms + cover.x_vectors
        )

    @property
    def factor(self) -> float:
        return 1 / self.weights.gain

    def multiply(self, block: Block, tile: RowTile) -> None:
        b, layout = self.b, self.weights.layout
        size, columns = self.tiling.terms, [block.column + at for at in self.offsets(block)]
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
        return contract(b, initial, depth, lambda i, k: x[i].splat(k), weight, max(per_word, UNROLL))
