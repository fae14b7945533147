"""Products of a few float rows, against packed weights."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shapewise.dialects.elements import F32, I32
from shapewise.dialects.panels import round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import PanelWeights
from shapewise.lowering.kernels.product.multiplier import Block, RowTile, Staging, accumulate
from shapewise.lowering.kernels.product.tiling import (
    MAX_DIRECT_ROWS,
    RUNS_PER_STREAM,
    Cover,
    Operands,
    Tiling,
)
from shapewise.lowering.kernels.work import Work
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.contract import UNROLL, contract
from shapewise.lowering.loops.indices import Size, constant_part
from shapewise.lowering.loops.lanes import across_lanes
from shapewise.lowering.loops.staging import Rows, vectors
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View
from shapewise.machine.target import Target

_ROWS_TO_HIDE_DECODING = 8  # weights are decoded on other ports, while the rows are multiplied
_EXPONENT = 0x7F800000


class Column(NamedTuple):
    """A vector of outputs over one block: the sum of x times `weight(k)` is multiplied by `scale`."""

    weight: Callable[[Size], Vec]
    scale: Vec | None = None


class Streamed(Staging[PanelWeights]):
    """For a few rows. Packed weights are decoded in registers on their one way through.

    A code whose zero is in the middle of its range becomes a signed number at the top of its lane, which
    saves a subtraction. x is scaled down to match, and by its own magnitude so that nothing underflows.
    """

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        """More panels than these would spill the words being decoded."""
        height = min(plan.tile_rows, MAX_DIRECT_ROWS)
        panels, step = (
            operands.streams(height, plan.block_columns, target, 3 if operands.format.bits >= 8 else 2),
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
            # An 8-bit float takes too many bit operations to hide.
            hidden = 0 if operands.element.is_float else cover.rows / _ROWS_TO_HIDE_DECODING
            work.add(decode=max(0, cover.passes - hidden) * weights * operands.format.decode_cost)
        else:
            work.add(load=cover.passes * weights)
        work.add(
            multiply=cover.rows * weights, move=cover.rows * weights / cover.tiling.terms + cover.x_vectors
        )

    @property
    def _spare_bits(self) -> int:
        """Those of a lane that lie below a code at its top; 0 if codes stay at the bottom."""
        chosen = self.weights.format
        return 32 - chosen.bits if chosen.is_centred and not self.weights.stored.zero_points else 0

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        if not self._spare_bits:
            return super().rows(x, count, start, depth)
        b, tiling = self.b, self.tiling
        staged = scratch(
            b, "x", round_up(tiling.block_rows, tiling.height), round_up(tiling.depth_step, b.lanes) + b.lanes
        )
        with b.loop(0, round_up(count, tiling.height)) as row:
            source, largest = x(row).after(start), Variable(b.splat(2.0**-126))
            for at, size in vectors(b, depth):
                largest.value = (
                    (source.load(at, size).bits_as(I32) & _EXPONENT).bits_as(F32).max(largest.value)
                )
            magnitude = across_lanes(largest.value, Vec.max).min(2.0**126)
            staged[row].store(0, magnitude)
            for at, size in vectors(b, depth):
                staged[row].store(
                    b.lanes + at, source.load(at, size) * (1 / magnitude) * 2.0**-self._spare_bits
                )
        return lambda row: staged[row].after(b.lanes)

    def multiply(self, block: Block, tile: RowTile) -> None:
        b, size, offsets = self.b, self.tiling.terms, self.offsets(block)
        unroll = max(self.weights.inputs_per_word, UNROLL)
        with b.loop(0, block.depth, size) as first:
            x, start = [row.after(first) for row in tile.x], block.start + first
            depth = size if self.weights.layout.group else b.min(size, block.depth - first)
            columns = self.columns(block, start)

            def prefetch(k: Size) -> None:
                if constant_part(k) % unroll == 0:
                    self.prefetch(block, start + k, unroll)

            sums = contract(
                b,
                self.zeros(tile),
                depth,
                lambda i, k: x[i].splat(k),
                lambda j, k: columns[j].weight(k),
                unroll,
                ahead=prefetch,
            )
            for row, total, parts in zip(tile.x, tile.sums, sums):
                for at, column, part in zip(offsets, columns, parts):
                    accumulate(total, at, part, self._scale(column, row))

    def _scale(self, column: Column, row: View) -> Vec | None:
        return column.scale * row.splat(-self.b.lanes) if column.scale and self._spare_bits else column.scale

    def _panels(self, block: Block) -> Sequence[Size]:
        return [block.column + at for at in self.offsets(block)[:: self.weights.width // self.b.lanes]]

    def prefetch(self, block: Block, k: Size, count: int) -> None:
        for column in self._panels(block):
            self.weights.stream(column, k, count, self.bytes_ahead)

    def columns(self, block: Block, start: Size) -> list[Column]:
        """The tile's weights from input `start` on, for `tiling.terms` inputs."""
        for column in self._panels(block) if self.weights.layout.group else ():
            self.weights.stream_factors(column, start // self.tiling.terms, self.bytes_ahead)
        return [self._column(block.column + at, start) for at in self.offsets(block)]

    def _column(self, column: Size, start: Size) -> Column:
        weights, number = self.weights, start // self.tiling.terms
        if not weights.layout.group:
            return Column(lambda k: weights.word(column, start + k).to(F32))
        factors = weights.factors(column, number)
        if self._spare_bits:
            return Column(weights.codes(column, number, signed=True), factors.scale)
        code = weights.codes(column, number)
        if factors.minimum:
            return Column(lambda k: factors.weight(code(k)))
        return Column((lambda k: code(k) - factors.zero) if factors.zero else code, factors.scale)
