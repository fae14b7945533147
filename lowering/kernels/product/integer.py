"""Products with int8 activations. A block's sum is an exact integer, so a row's bits depend on no tile."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from shapewise.dialects.elements import F32, I8, I16, I32
from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.format import QUAD, Factors, Format
from shapewise.lowering.formats.weights import PackedWeights
from shapewise.lowering.kernels.product.multiplier import Block, Multiplier, RowTile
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
from shapewise.lowering.loops.contract import Loader, Tile, contract, tile_of
from shapewise.lowering.loops.indices import Size, constant_part
from shapewise.lowering.loops.staging import Rows, vectors
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import CACHE_LINE, View
from shapewise.machine.instructions import BYTE_PAIRS, SHORT_PAIRS, SIGNED_QUADS, UNSIGNED_QUADS, Dot
from shapewise.machine.target import Target

_LARGEST_BYTE, _LARGEST_SHORT = I8.limits[1], I16.limits[1]
_QUADS_PER_WORD = 8  # in the narrowest plane
_UNROLL = 2  # LLVM overlaps more steps until the sums spill, and memory likes its streams finely interleaved
_RUNS_PER_STAGE = 2
_PREFETCHING_TILES = 8


def _native_dot(weights: Format, target: Target) -> Dot | None:
    """The byte product that the target has for these codes. Pair sums of whole bytes would saturate."""
    dots = (UNSIGNED_QUADS, SIGNED_QUADS, *[BYTE_PAIRS] * (weights.largest <= _LARGEST_BYTE))
    return next(filter(target.has, dots), None)


def _count_sums(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
    sums = cover.rows * cover.vectors * operands.depth
    work.add(byte_dot=sums / QUAD * (1 if _native_dot(operands.format, target) else 2))
    work.add(multiply=2 * sums / operands.block)


class Integer(Multiplier[PackedWeights]):
    """For a few rows from `quantize_row`. Weights go from their words straight into byte dot products."""

    EMULATED = SIGNED_QUADS
    """What serves if the target has no byte product for the codes."""

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        height = min(plan.tile_rows, MAX_DIRECT_ROWS)
        panels = operands.streams(height, plan.block_columns, target)
        return Tiling(
            plan.block_rows, height, operands.width * panels, operands.runs(RUNS_PER_STREAM, target), panels
        )

    @staticmethod
    def count(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
        _count_sums(work, operands, target, cover)
        work.add(
            decode=cover.passes * cover.vectors * operands.depth / QUAD * operands.format.decode_cost / 2
        )

    def __init__(self, b: Builder, weights: PackedWeights, tiling: Tiling) -> None:
        super().__init__(b, weights, tiling)
        self.size, self.dot = weights.layout.block, _native_dot(weights.format, b.target) or self.EMULATED
        # Flipping its top bit makes a code a signed byte, and moves its zero by as much.
        self.flip = 128 * (self.dot.a is I8 and weights.format.largest > _LARGEST_BYTE)

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        return x

    def multiply(self, block: Block, tile: RowTile) -> None:
        b, weights, quads = self.b, self.weights, self.size // QUAD
        columns, ahead = (
            [block.column + at for at in self.offsets(block)],
            self.bytes_ahead,
        )
        panels = columns[:: weights.width // b.lanes]
        with (
            self.totals(block, tile) as totals,
            b.loop(block.start // self.size, (block.start + block.depth) // self.size) as number,
        ):
            readers = [self.quads(column, number) for column in columns]

            def prefetch(quad: Size) -> None:
                for column in panels if constant_part(quad) % _UNROLL == 0 else ():
                    weights.stream(column, (number * quads + quad) * QUAD, _UNROLL * QUAD, ahead)

            for column in panels:
                weights.stream_factors(column, number, ahead)
            x = [row.after(number * quads) for row in tile.x]
            dots = self.sums(x, lambda j, quad: readers[j](quad), quads, prefetch)
            row_factors = [row.after(weights.depth // QUAD + 2 * number) for row in tile.x]
            _add_scaled(totals, dots, row_factors, [self.factors(column, number) for column in columns])

    def quads(self, column: Size, number: Size) -> Callable[[Size], Vec]:
        return self.weights.quads(column, number, signed=bool(self.flip))

    def factors(self, column: Size, number: Size) -> Factors:
        factors = self.weights.factors(column, number)
        return factors._replace(zero=factors.zero - self.flip) if self.flip else factors

    def sums(
        self,
        x: Sequence[View],
        word: Loader,
        steps: int,
        ahead: Callable[[Size], None] = lambda step: None,
    ) -> Tile:
        """The i32 sums of one block, whose every step takes a word of each operand."""
        b, dot, across = self.b, self.dot, self.width // self.b.lanes

        def run(first: Size, count: Size) -> Tile:
            return contract(
                b,
                tile_of(len(x), across, b.splat(0, dot.sums, b.lanes * I32.size // dot.sums.size)),
                count,
                lambda i, step: x[i].raw_splat(first + step).bits_as(dot.b),
                lambda j, step: word(j, first + step).bits_as(dot.a),
                _UNROLL,
                lambda x, w, total: total.plus_dot(w, x),
                lambda step: ahead(first + step),
            )

        if dot.sums is I32:
            return run(0, steps)
        most = (
            _LARGEST_SHORT // (2 * self.weights.format.largest * _LARGEST_BYTE) // 2 * 2
        )  # that 16 bits hold
        totals = [[Variable(b.splat(0, I32)) for _ in range(across)] for _ in x]
        runs = [(at, min(most, steps - at)) for at in range(0, steps, most)]
        for first, count in runs if steps <= _QUADS_PER_WORD else b.tiles(steps, most):
            for row, parts in zip(totals, run(first, count)):
                for total, part in zip(row, parts):
                    total.value = total.value.plus_dot(part, part.like(1))
        return [[total.value for total in row] for row in totals]

    @contextmanager
    def totals(self, block: Block, tile: RowTile) -> Iterator[list[list[Variable]]]:
        """The tile's f32 sums, out of memory while a cache block is added to them."""
        totals = [[Variable(row.raw(at)) for at in self.offsets(block)] for row in tile.sums]
        yield totals
        for sums, row in zip(tile.sums, totals):
            for at, total in zip(self.offsets(block), row):
                sums.store(at, total.value)


def _add_scaled(
    totals: list[list[Variable]], dots: Tile, rows: Sequence[View], columns: Sequence[Factors]
) -> None:
    """`rows` start at the scale and the sum of each row's block."""
    for row, parts, factors in zip(totals, dots, rows):
        row_scale, row_sum = (factors.raw_splat(i).bits_as(F32) for i in range(2))
        for total, part, (scale, zero, minimum) in zip(row, parts, columns):
            # Every term is an integer below 2^24, so f32 loses nothing here.
            exact = (row_sum.like(zero) * -1).fma(row_sum, part.to(F32)) if zero else part.to(F32)
            if minimum:
                total.value = row_sum.fma(minimum, exact * scale).fma(row_scale, total.value)
            else:
                total.value = (exact * row_scale).fma(scale, total.value)


class StagedInteger(Integer):
    """For many rows. A panel is decoded once, to bytes or, where those cannot be multiplied, to 16 bits."""

    EMULATED = SHORT_PAIRS

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        height = min(plan.tile_rows, target.tile_height(operands.width // target.lanes))
        return Tiling(plan.block_rows, height, operands.width, operands.runs(_RUNS_PER_STAGE, target))

    @staticmethod
    def count(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
        _count_sums(work, operands, target, cover)
        quads = cover.row_blocks * cover.vectors * operands.depth / QUAD
        work.add(stage=quads * operands.format.decode_cost, move=cover.x_vectors / 2)
        work.add(
            broadcast=cover.rows * cover.vectors * target.lanes / cover.tiling.width * operands.depth / QUAD
        )

    def __init__(self, b: Builder, weights: PackedWeights, tiling: Tiling) -> None:
        super().__init__(b, weights, tiling)
        self.per_word, blocks = I32.size // self.dot.a.size, tiling.depth_step // self.size
        self.words = scratch(b, "panel", blocks, self.size // self.per_word, self.width, element=I32)
        self.staged_factors = scratch(b, "factors", blocks, len(Factors._fields), self.width)

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        b, tiling, words = self.b, self.tiling, self.tiling.depth_step // self.per_word
        length = round_up(words + 2 * tiling.depth_step // self.size, CACHE_LINE // I32.size)
        staged = scratch(b, "x", round_up(tiling.block_rows, tiling.height), length, element=I32)
        with b.loop(0, round_up(count, tiling.height)) as row:
            source, factor = x(row), QUAD // self.per_word
            for at, size in vectors(b, depth // self.per_word):
                quads = source.raw(start // QUAD + at // factor, size // factor, b.lanes // factor)
                staged[row].store(at, quads.bits_as(I8).to(self.dot.b).bits_as(I32), size)
            factors = source.after(self.weights.depth // QUAD + 2 * (start // self.size))
            for at, size in b.tiles(2 * (depth // self.size), b.lanes):
                staged[row].store(words + at, factors.raw(at, size), size)
        return staged.__getitem__

    def prepare(self, block: Block) -> None:
        b = self.b
        with b.loop(0, block.depth // self.size) as i:
            number = block.start // self.size + i
            for lane in range(0, self.width, b.lanes):
                factors, quads = (
                    self.factors(block.column + lane, number),
                    self.quads(block.column + lane, number),
                )
                folded = factors.zero if self.dot.a is I16 and isinstance(factors.zero, int) else 0
                for quad in b.unrolled(self.size // QUAD, _QUADS_PER_WORD):
                    codes = quads(quad)
                    words = _as_shorts(codes, folded) if self.dot.a is I16 else [codes]
                    for half, word in enumerate(words):
                        self.words[i, quad * len(words) + half].store(lane, word)
                self.kinds = factors._replace(zero=0) if folded else factors
                for slot, factor in enumerate(self.kinds):
                    if isinstance(factor, Vec):
                        self.staged_factors[i, slot].store(lane, factor)

    def multiply(self, block: Block, tile: RowTile) -> None:
        b, steps = self.b, self.size // self.per_word
        with self.totals(block, tile) as totals, b.loop(0, block.depth // self.size) as i:
            self._prefetch_next_panel(block, tile, i)
            x = [row.after(i * steps) for row in tile.x]
            dots = self.sums(x, lambda j, step: self.words[i, step].raw(j * b.lanes), steps)
            row_factors = [row.after(self.tiling.depth_step // self.per_word + 2 * i) for row in tile.x]
            _add_scaled(totals, dots, row_factors, [self._staged(i, at) for at in self.offsets(block)])

    def _staged(self, i: Size, lane: Size) -> Factors:
        views = (self.staged_factors[i, slot] for slot in range(len(self.kinds)))
        return Factors._make(
            view.load(lane) if isinstance(kind, Vec) else kind for view, kind in zip(views, self.kinds)
        )

    def _prefetch_next_panel(self, block: Block, tile: RowTile, i: Size) -> None:
        """The first few tiles each fetch a share of each block."""
        number = block.next_start // self.size + i
        share = ceil_div(self.size, _PREFETCHING_TILES)
        self.weights.stream(block.next_column, number * self.size + tile.number * share, share)
        self.weights.stream_factors(block.next_column, number)


def _as_shorts(quad: Vec, zero: int) -> list[Vec]:
    """Two words of two 16-bit values each, less `zero`. Adding half their range keeps them from borrowing."""
    size, zeros = QUAD * quad.lanes, quad.like(0).bits_as(I8)
    words = []
    for first in (0, 2):
        picks = [size if byte % 2 else byte - byte % QUAD // 2 + first for byte in range(size)]
        word = quad.bits_as(I8).shuffle(picks, zeros).bits_as(I32)
        words.append(word + (0x8000 - zero) * 0x10001 ^ 0x80008000 if zero else word)
    return words
