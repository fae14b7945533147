"""Products of a few float rows, against packed weights."""

from collections.abc import Sequence

from shapewise.dialects.panels import MAX_BLOCK
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import PackedWeights
from shapewise.lowering.kernels.product.frame import Block, RowTile
from shapewise.lowering.kernels.product.multipliers import (
    LONG_STEP,
    MAX_DIRECT_ROWS,
    UNROLL,
    Staging,
    even_step,
    panels_per_tile,
)
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import Tile, contract, tile_of
from shapewise.lowering.loops.indices import Size, constant_part
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View
from shapewise.machine.target import SUMS_IN_FLIGHT


class Streamed(Staging):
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
        return contract(b, initial, depth, lambda i, k: x[i].splat(k), weight, max(per_word, UNROLL))
