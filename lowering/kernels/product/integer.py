"""Products with int8 activations: x is quantized a block at a time, and summed in integers.

A quantized row is i32 words: the bytes of every block, then each block's scale and sum as f32 bits.
"""

from collections.abc import Sequence

from shapewise.dialects.elements import F32, I8, I16, I32, U8
from shapewise.dialects.panels import Panels
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import PackedWeights
from shapewise.lowering.kernels.product.activations import block_inputs
from shapewise.lowering.kernels.product.multiplier import Block, Multiplier, RowTile, accumulate
from shapewise.lowering.kernels.product.tiling import (
    MAX_DIRECT_ROWS,
    RUNS_PER_STREAM,
    Cover,
    Operands,
    Tiling,
)
from shapewise.lowering.kernels.work import Work
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import Tile, contract, tile_of
from shapewise.lowering.loops.elementary import ROUNDER
from shapewise.lowering.loops.indices import Size, constant_part
from shapewise.lowering.loops.lanes import across_lanes
from shapewise.lowering.loops.staging import Rows
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View
from shapewise.machine.target import SUMS_IN_FLIGHT, Target

_QUAD = 4
_SMALLEST_SCALE = 1.1754944e-38
# 16 bits hold this many pair sums of a 4-bit weight and an activation: 8 * 2 * 15 * 127 < 2^15.
_QUADS_PER_SHORT_SUM = 8
_RUNS_PER_CACHE_BLOCK = 8


def quantized_words(layout: Panels) -> int:
    return layout.padded_depth // _QUAD + 2 * layout.blocks


def quantize_row(b: Builder, source: View, out: View, layout: Panels) -> None:
    quads = layout.padded_depth // _QUAD
    for block, first, count in block_inputs(b, layout):
        largest, poison = Variable(b.splat(0)), Variable(b.splat(0))
        for at, size in b.tiles(count, b.lanes):
            value = source.load(first + at, size)
            largest.value = value.max(0 - value).max(largest.value)
            poison.value = value.fma(0, poison.value)  # NaN if any input is not finite
        scale = b.splat(_SMALLEST_SCALE).max(across_lanes(largest.value, Vec.max) * (1 / 127))
        inverse, total = 1 / scale, Variable(poison.value)
        for at, size in b.tiles(layout.block, b.lanes):
            value = source.load(first + at, b.min(size, count - at))
            rounded = (value * inverse).max(-127).min(127) + ROUNDER
            total.value += rounded - ROUNDER
            words = rounded.bits_as(I32).to(I8).bits_as(I32)
            out.store((block * layout.block + at) // _QUAD, words, size // _QUAD)
        block_sum = across_lanes(total.value, Vec.__add__)
        factors = block_sum.fma(0, scale).shuffle([0, b.lanes], block_sum)
        out.store(quads + 2 * block, factors.bits_as(I32))


class Integer(Multiplier[PackedWeights]):
    """Multiplies rows from `quantize_row`. Weights go from their words straight into byte dot products."""

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        height = min(plan.tile_rows, MAX_DIRECT_ROWS)
        panels = operands.panels_per_tile(height, SUMS_IN_FLIGHT // 2, target)
        step = operands.runs(RUNS_PER_STREAM if plan.block_rows <= height else _RUNS_PER_CACHE_BLOCK, target)
        return Tiling(plan.block_rows, height, operands.width * panels, step, panels)

    @staticmethod
    def count(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
        quads = cover.vectors * operands.depth / _QUAD
        is_split = operands.element.bits == 8 and target.byte_dot in ("pairs", "none")
        work.add(byte_dot=cover.rows * quads * (1 + is_split), decode=cover.passes * quads)
        work.add(move=2 * cover.rows * cover.vectors * operands.depth / operands.block)

    def __init__(self, b: Builder, weights: PackedWeights, tiling: Tiling) -> None:
        super().__init__(b, weights, tiling)
        self.layout = weights.layout
        bits, byte_dot = weights.element.bits, b.target.byte_dot
        self.has_short_sums = bits == 4 and byte_dot == "pairs"
        self.bytes = U8 if byte_dot == "vnni" or self.has_short_sums else I8
        # Flipping the top bit moves a weight between signed and unsigned, and the zero point with it.
        wants_unsigned = bits == 4 or self.bytes is U8
        flips = wants_unsigned == (weights.element.kind == "signed")
        self.flip = flips * (0x88888888 if bits == 4 else 0x80808080)
        self.shift = flips * 2 ** (bits - 1) * (1 if wants_unsigned else -1)

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        return x

    def multiply(self, block: Block, tile: RowTile) -> None:
        b, size, offsets = self.b, self.layout.block, self.offsets(block)
        columns = [block.column + at for at in offsets]
        with b.loop(block.start // size, (block.start + block.depth) // size) as number:
            dots = self._block_sums(tile.x, columns, number * (size // _QUAD))
            for row, sums, parts in zip(tile.x, tile.sums, dots):
                factors = row.after(self.layout.padded_depth // _QUAD + 2 * number)
                row_scale, row_sum = (factors.raw_splat(i).bits_as(F32) for i in range(2))
                for at, column, part in zip(offsets, columns, parts):
                    exact = self._without_zero_point(part.to(F32), row_sum, column, number)
                    accumulate(sums, at, exact * row_scale, self.weights.scale(column, number))

    def _without_zero_point(self, dots: Vec, row_sum: Vec, column: Size, block: Size) -> Vec:
        """Every term is an integer below 2^24, so f32 loses nothing here."""
        if zero_point := self.weights.zero_point(column, block):
            return (-self.shift - zero_point).fma(row_sum, dots)
        return row_sum.fma(-self.shift, dots) if self.shift else dots

    def _block_sums(self, x: Sequence[View], columns: Sequence[Size], first: Size) -> Tile:
        b, quads = self.b, self.layout.block // _QUAD
        zeros = tile_of(len(x), len(columns), b.splat(0, I32))
        if not self.has_short_sums:
            return self._contract(zeros, x, columns, first, quads)
        totals = [[Variable(zero) for zero in row] for row in zeros]
        short_zeros = tile_of(len(x), len(columns), b.splat(0, I16, 2 * b.lanes))
        ones = b.splat(1, I16, 2 * b.lanes)
        for at, count in b.tiles(quads, _QUADS_PER_SHORT_SUM):
            for row, parts in zip(totals, self._contract(short_zeros, x, columns, first + at, count)):
                for total, part in zip(row, parts):
                    total.value = total.value.plus_dot(part, ones)
        return [[total.value for total in row] for row in totals]

    def _contract(
        self, initial: Tile, x: Sequence[View], columns: Sequence[Size], first: Size, quads: Size
    ) -> Tile:
        b, per_word = self.b, self.layout.per_word // _QUAD
        words: dict[int, Vec] = {}

        def weight(vector: int, quad: Size) -> Vec:
            if (half := constant_part(quad) % per_word) == 0:
                word = self.weights.word(columns[vector], (first + quad) // per_word, is_streamed=True)
                words[vector] = word ^ self.flip if self.flip else word
            word = words[vector] if per_word == 1 else words[vector].shift_right(4 * half) & 0x0F0F0F0F
            return word.bits_as(self.bytes)

        def activation(row: int, quad: Size) -> Vec:
            return x[row].raw_splat(first + quad).bits_as(I8)

        unroll = 8 if len(x) == 1 else 2  # a taller tile has no registers to spare for overlapping its steps
        return contract(
            b, initial, quads, activation, weight, unroll, lambda x, w, total: total.plus_dot(w, x)
        )
