"""Products with int8 activations. A block's sum is an exact integer, so a row's bits depend on no tile.

Without VNNI, the ports that multiply set the pace. A block of 32 inputs takes 8 products of byte pairs, one
more to widen their 16-bit sums, and one for each float factor. So a zero is where the sums start from, and
a K-quant's integer scales ride on the widening.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from shapewise.dialects.elements import F32, I8, I16, I32, U8
from shapewise.dialects.panels import round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.format import QUAD, Format
from shapewise.lowering.formats.weights import PanelWeights
from shapewise.lowering.kernels.product.multiplier import Block, Multiplier, RowTile, accumulate
from shapewise.lowering.kernels.product.tiling import (
    MAX_DIRECT_ROWS,
    RUNS_PER_STREAM,
    Cover,
    Operands,
    Tiling,
)
from shapewise.lowering.kernels.work import Work
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import Tile, contract, tile_of
from shapewise.lowering.loops.indices import Size, constant_part
from shapewise.lowering.loops.lanes import sum_each
from shapewise.lowering.loops.staging import Rows, vectors
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import CACHE_LINE, View
from shapewise.machine.instructions import BYTE_PAIRS, SIGNED_QUADS, UNSIGNED_QUADS, Dot
from shapewise.machine.target import Target

QUADS_PER_WORD = 8  # in the narrowest plane
SCALE, SUM, START = _ROW_FACTORS = range(3)
"""After its words, a staged row of x has each of these for every block. The sum is negated."""
_LARGEST_BYTE, _LARGEST_SHORT = I8.limits[1], I16.limits[1]
_UNROLL = 2  # LLVM overlaps more steps until the sums spill, and memory likes its streams finely interleaved


class Scaling(NamedTuple):
    """What turns one block's integer sums into floats, for a vector of outputs."""

    scale: Vec
    zero: Vec | None = None
    minimum: Vec | None = None
    steps: Vec | None = None
    """With these, the factors above are the record's `step` and `drop`: see `Multiples`."""
    drops: Vec | None = None
    start: Vec | None = None


def native_dot(weights: Format, target: Target) -> Dot | None:
    """The byte product that the target has for these codes. Pair sums of whole bytes would saturate."""
    dots = (UNSIGNED_QUADS, SIGNED_QUADS, *[BYTE_PAIRS] * (weights.largest <= _LARGEST_BYTE))
    return next(filter(target.has, dots), None)


def quads_in_16_bits(largest: int) -> int:
    """How many steps of `BYTE_PAIRS` cannot overflow, with codes up to this size: 8 for 15, and 2 for 63."""
    return _LARGEST_SHORT // (2 * largest * _LARGEST_BYTE)


def by_records(tiling: Tiling, operands: Operands, target: Target) -> Tiling:
    """Its `terms` are a record's inputs, if there is a widening for a K-quant's scales to ride on."""
    inputs, widens = operands.format.stepped_inputs, native_dot(operands.format, target) is BYTE_PAIRS
    return replace(tiling, terms=inputs) if widens and inputs == operands.run(target) else tiling


def count_sums(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
    sums = cover.rows * cover.vectors * operands.depth
    work.add(byte_dot=sums / QUAD * (1 if native_dot(operands.format, target) else 2))
    work.add(multiply=2 * sums / operands.block, move=cover.x_vectors / 2)


def in_both_halves(word: Vec) -> Vec:
    """The low 16 bits of each lane, twice."""
    return word.bits_as(I16).shuffle([lane - lane % 2 for lane in range(2 * word.lanes)])


class Integer(Multiplier[PanelWeights]):
    """For a few rows from `quantize_row`. Weights go from their words straight into byte dot products.

    In its methods, `i` counts the blocks of a cache block, and `j` the vectors of a tile.
    """

    EMULATED = SIGNED_QUADS
    """What serves if the target has no byte product for the codes."""

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        height, step = min(plan.tile_rows, MAX_DIRECT_ROWS), operands.runs(RUNS_PER_STREAM, target)
        panels = operands.streams(height, plan.block_columns, target)
        return by_records(
            Tiling(plan.block_rows, height, operands.width * panels, step, panels), operands, target
        )

    @staticmethod
    def count(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
        count_sums(work, operands, target, cover)
        work.add(
            decode=cover.passes * cover.vectors * operands.depth / QUAD * operands.format.decode_cost / 2
        )

    def __init__(self, b: Builder, weights: PanelWeights, tiling: Tiling) -> None:
        super().__init__(b, weights, tiling)
        self.size, self.dot = weights.layout.block, native_dot(weights.format, b.target) or self.EMULATED
        self.blocks, self.block_quads = tiling.depth_step // self.size, self.size // QUAD
        self.block_words = self.block_quads * self.dot.b.size
        # Flipping its top bit makes a code a signed byte, and moves its zero by as much.
        self.flip = 128 * (self.dot.a is I8 and weights.format.largest > _LARGEST_BYTE)
        # The zero that all the codes share. Sums start from it times their row's negated sum.
        self.zero = 0 if weights.stored.zero_points else weights.format.zero - self.flip

    @property
    def starts_in_16_bits(self) -> bool:
        """Whether 16 bits hold a whole block's sums once the zero is off, as for Q6_K's codes of 32 +- 32."""
        reach = max(self.zero, self.weights.format.largest - self.zero)
        return self.dot is BYTE_PAIRS and self.zero > 0 and self.block_quads <= quads_in_16_bits(reach)

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        b, tiling, blocks, widening = self.b, self.tiling, depth // self.size, self.dot.b.size
        # An odd number of lines keeps the rows of a tile out of each other's cache sets.
        line = CACHE_LINE // I32.size
        length = round_up(self._place(len(_ROW_FACTORS), 0), line) | line
        staged = scratch(b, "x", round_up(tiling.block_rows, tiling.height), length, element=I32)
        with b.loop(0, round_up(count, tiling.height)) as row:
            source, out = x(row), staged[row]
            for at, size in vectors(b, blocks * self.block_words):
                quads = source.raw(start // QUAD + at // widening, size // widening, b.lanes // widening)
                out.store(at, quads.bits_as(I8).to(self.dot.b).bits_as(I32), size)
            scales = source.after(self.weights.depth // QUAD + start // self.size)
            for at, size in b.tiles(blocks, b.lanes):
                scale, negated = scales.raw(at, size), scales.raw(self.weights.layout.blocks + at, size)
                total = negated.to(F32) * (scale.bits_as(F32) if tiling.terms else 1)
                starts = self.row_starts(out.after(at * self.block_words), size, negated)
                for part, vector in zip(_ROW_FACTORS, (scale, total, starts)):
                    out.store(self._place(part, at), vector.bits_as(I32), size)
        return staged.__getitem__

    def _place(self, part: int, i: Size) -> Size:
        return self.blocks * (self.block_words + part) + i

    def row_factor(self, x: View, part: int, i: Size) -> Vec:
        return x.raw_splat(self._place(part, i)).bits_as(I32 if part == START else F32)

    def row_starts(self, words: View, blocks: Size, negated_sums: Vec) -> Vec:
        """What a row's sums start from, in each of a vector of blocks."""
        if not self.starts_in_16_bits:
            return negated_sums * self.zero
        zeros = self.b.splat(self.zero, U8, QUAD * self.b.lanes)
        return self.negated_dots(words, blocks, lambda word: (zeros, word.bits_as(I8)))

    def negated_dots(self, words: View, blocks: Size, operands: Callable[[Vec], tuple[Vec, Vec]]) -> Vec:
        """Lane i is minus the sum, over the words of block i, of the dot products of their operands."""
        b, kind = self.b, self.dot.sums
        parts, nothing = scratch(b, "parts", b.lanes, b.lanes, element=I32), b.splat(0, I32).bits_as(kind)
        with b.loop(0, blocks) as i:
            total = Variable(nothing)
            for at, size in b.tiles(self.block_words, b.lanes):
                total.value = total.value.plus_dot(*operands(words.raw(i * self.block_words + at, size)))
            parts[i].store(0, total.value.bits_as(I32))

        def add(left: Vec, right: Vec) -> Vec:
            return (left.bits_as(kind) + right.bits_as(kind)).bits_as(I32)

        return nothing - sum_each([parts[i].raw(0) for i in range(b.lanes)], add).bits_as(kind)

    def words(self, block: Block, i: Size, j: int) -> Callable[[Size], Vec]:
        column, number = block.column + self.offsets(block)[j], block.start // self.size + i
        return self.weights.quads(column, number, signed=bool(self.flip))

    def scaling(self, block: Block, i: Size, j: int) -> Scaling:
        column, number = block.column + self.offsets(block)[j], block.start // self.size + i
        if self.tiling.terms:
            step, steps, drop, drops = self.weights.multiples(column, number)
            return Scaling(step, None, drop, in_both_halves(steps), drops and drops.to(F32))
        scale, zero, minimum = self.weights.factors(column, number)
        if not isinstance(zero, Vec):
            return Scaling(scale, None, minimum)
        return Scaling(scale, zero - self.flip if self.flip else zero, minimum)

    def scalings(self, block: Block, i: Size) -> list[Scaling]:
        return [self.scaling(block, i, j) for j in range(self.width // self.b.lanes)]

    def prefetch(self, block: Block, tile: RowTile, i: Size) -> Callable[[Size], None]:
        """Fetches what is due once a block, and gives what to run before each of its quads."""
        weights, number, ahead = self.weights, block.start // self.size + i, self.bytes_ahead
        panels = [block.column + at for at in self.offsets(block)[:: weights.width // self.b.lanes]]
        for column in panels:
            weights.stream_factors(column, number, ahead)

        def before(quad: Size) -> None:
            for column in panels if constant_part(quad) % _UNROLL == 0 else ():
                weights.stream(column, number * self.size + quad * QUAD, _UNROLL * QUAD, ahead)

        return before

    def sums(self, block: Block, tile: RowTile, i: Size) -> Tile:
        """The i32 sums of one block, times any `steps`."""
        b, dot, quads, prefetch = self.b, self.dot, self.block_quads, self.prefetch(block, tile, i)
        words = [self.words(block, i, j) for j in range(self.width // b.lanes)]

        def run(sums: Tile, first: Size, count: Size) -> Tile:
            return contract(
                b,
                [[total.bits_as(dot.sums) for total in row] for row in sums],
                count,
                lambda row, step: tile.x[row].raw_splat(i * quads + first + step).bits_as(dot.b),
                lambda j, step: words[j](first + step).bits_as(dot.a),
                QUADS_PER_WORD if dot is BYTE_PAIRS else _UNROLL,
                lambda x, w, total: total.plus_dot(w, x),
                lambda step: prefetch(first + step),
            )

        zeros = tile_of(len(tile.x), len(words), b.splat(0, I32))
        starts = [[self.row_factor(x, START, i)] * len(words) for x in tile.x] if self.zero else zeros
        if dot.sums is I32:
            return run(starts, 0, quads)
        if self.starts_in_16_bits:
            wide, narrow, most = zeros, starts, quads
        else:
            wide, narrow, most = starts, zeros, quads_in_16_bits(self.weights.format.largest) // 2 * 2
        totals = [list(map(Variable, row)) for row in wide]
        runs = [(at, min(most, quads - at)) for at in range(0, quads, most)]
        for first, count in runs if quads <= QUADS_PER_WORD else b.tiles(quads, most):
            parts, ones = run(narrow, first, count), b.splat(1, I16, 2 * b.lanes)
            for j, column in enumerate(self.scalings(block, i)):
                for row, row_parts in zip(totals, parts):
                    row[j].value = row[j].value.plus_dot(row_parts[j], column.steps or ones)
        return [[total.value for total in row] for row in totals]

    def multiply(self, block: Block, tile: RowTile) -> None:
        blocks = block.depth // self.size
        if self.tiling.terms:
            with self.b.loop(0, blocks, self.tiling.terms // self.size) as first:
                self._add_record(block, tile, first)
            return
        totals = [[Variable(row.raw(at)) for at in self.offsets(block)] for row in tile.sums]
        with self.b.loop(0, blocks) as i:
            dots, columns = self.sums(block, tile, i), self.scalings(block, i)
            for x, row, parts in zip(tile.x, totals, dots):
                row_scale, negated = self.row_factor(x, SCALE, i), self.row_factor(x, SUM, i)
                for total, part, (scale, zero, minimum, *_) in zip(row, parts, columns):
                    # Every term is an integer below 2^24, so f32 loses nothing here.
                    exact = negated.fma(zero, part.to(F32)) if zero else part.to(F32)
                    if minimum:
                        total.value = negated.fma(minimum * -1, exact * scale).fma(row_scale, total.value)
                    else:
                        total.value = (exact * row_scale).fma(scale, total.value)
        for sums, row in zip(tile.sums, totals):
            for at, total in zip(self.offsets(block), row):
                sums.store(at, total.value)

    def _add_record(self, block: Block, tile: RowTile, first: Size) -> None:
        """Adds `step * sum(x_scale * steps * dot) - drop * sum(x_scale * x_sum * drops)`, over its blocks."""
        b, count, offsets = self.b, self.tiling.terms // self.size, self.offsets(block)
        # In memory, since the integer sums need the registers.
        recent, lanes = scratch(b, "record", len(tile.x), self.width), range(0, self.width, b.lanes)
        for row, lane in product(range(len(tile.x)), lanes):
            recent[row].store(lane, b.splat(0))
        with b.loop(first, first + count) as i:
            for row, parts in enumerate(self.sums(block, tile, i)):
                row_scale = self.row_factor(tile.x[row], SCALE, i)
                for lane, part in zip(lanes, parts):
                    accumulate(recent[row], lane, part.to(F32), row_scale)

        def drops(j: int, k: Size) -> Vec:
            return self.scaling(block, first + k, j).drops or b.splat(0)

        lowered = self.zeros(tile)
        if self.scaling(block, first, 0).drops:
            lowered = contract(
                b, lowered, count, lambda row, k: self.row_factor(tile.x[row], SUM, first + k), drops
            )
        for j, column in enumerate(self.scalings(block, first)):
            for row, sums in enumerate(tile.sums):
                total = recent[row].raw(lanes[j]).fma(column.scale, sums.raw(offsets[j]))
                sums.store(
                    offsets[j], lowered[row][j].fma(column.minimum, total) if column.minimum else total
                )
