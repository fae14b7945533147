"""Products with int8 activations. A block's sum is an exact integer, so a row's bits depend on no tile."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from shapewise.dialects.elements import F32, I8, I16, I32
from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.format import EACH_BYTE, QUAD, Factors, Format
from shapewise.lowering.formats.weights import PanelWeights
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


class Integer(Multiplier[PanelWeights]):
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

    def __init__(self, b: Builder, weights: PanelWeights, tiling: Tiling) -> None:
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
            scales = [row.after(weights.depth // QUAD + number) for row in tile.x]
            sums = [row.after(weights.layout.blocks).raw_splat(0) for row in scales]
            factors = [self.factors(column, number) for column in columns]
            zero = factors[0].zero if isinstance(factors[0].zero, int) else 0
            dots = self.sums(
                x, lambda j, quad: readers[j](quad), quads, [s * zero for s in sums] if zero else (), prefetch
            )
            _add_scaled(totals, dots, scales, weights.layout.blocks, factors)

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
        starts: Sequence[Vec],
        ahead: Callable[[Size], None] = lambda step: None,
    ) -> Tile:
        """The i32 sums of one block, whose every step takes a word of each operand.

        Each row's may start from the zero code times its negated sum, which takes that zero off for free.
        """
        b, dot, across = self.b, self.dot, self.width // self.b.lanes

        initial = [[start] * across for start in starts or [b.splat(0, I32)] * len(x)]

        def run(sums: Tile, first: Size, count: Size) -> Tile:
            return contract(
                b,
                sums,
                count,
                lambda i, step: x[i].raw_splat(first + step).bits_as(dot.b),
                lambda j, step: word(j, first + step).bits_as(dot.a),
                _UNROLL,
                lambda x, w, total: total.plus_dot(w, x),
                lambda step: ahead(first + step),
            )

        if dot.sums is I32:
            return run(initial, 0, steps)
        most = (
            _LARGEST_SHORT // (2 * self.weights.format.largest * _LARGEST_BYTE) // 2 * 2
        )  # that 16 bits hold
        totals = [list(map(Variable, row)) for row in initial]
        runs = [(at, min(most, steps - at)) for at in range(0, steps, most)]
        for first, count in runs if steps <= _QUADS_PER_WORD else b.tiles(steps, most):
            for row, parts in zip(
                totals, run(tile_of(len(x), across, b.splat(0, I16, 2 * b.lanes)), first, count)
            ):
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
    totals: list[list[Variable]], dots: Tile, scales: Sequence[View], to_sum: int, columns: Sequence[Factors]
) -> None:
    """`scales` start at that of each row's block, and its negated sum lies `to_sum` further on."""
    for row, parts, factors in zip(totals, dots, scales):
        row_scale, negated = factors.raw_splat(0).bits_as(F32), factors.raw_splat(to_sum).to(F32)
        for total, part, (scale, zero, minimum) in zip(row, parts, columns):
            # Every term is an integer below 2^24, so f32 loses nothing here.
            exact = negated.fma(zero, part.to(F32)) if isinstance(zero, Vec) else part.to(F32)
            if minimum:
                total.value = negated.fma(minimum * -1, exact * scale).fma(row_scale, total.value)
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

    def __init__(self, b: Builder, weights: PanelWeights, tiling: Tiling) -> None:
        super().__init__(b, weights, tiling)
        self.per_word, blocks = I32.size // self.dot.a.size, tiling.depth_step // self.size
        self.words = scratch(b, "panel", blocks, self.size // self.per_word, self.width, element=I32)
        self.blocks = blocks
        self.staged_factors = scratch(b, "factors", blocks, len(Factors._fields), self.width)

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        b, tiling, words = self.b, self.tiling, self.tiling.depth_step // self.per_word
        length = round_up(words + 3 * self.blocks, CACHE_LINE // I32.size)
        staged = scratch(b, "x", round_up(tiling.block_rows, tiling.height), length, element=I32)
        with b.loop(0, round_up(count, tiling.height)) as row:
            source, factor = x(row), QUAD // self.per_word
            for at, size in vectors(b, depth // self.per_word):
                quads = source.raw(start // QUAD + at // factor, size // factor, b.lanes // factor)
                staged[row].store(at, quads.bits_as(I8).to(self.dot.b).bits_as(I32), size)
            factors = source.after(self.weights.depth // QUAD + start // self.size)
            for at, size in b.tiles(depth // self.size, b.lanes):
                scales, sums = (
                    factors.raw(part * self.weights.layout.blocks + at, size) for part in range(2)
                )
                for part, vector in enumerate((scales, sums, sums * self.zero)):
                    staged[row].store(words + part * self.blocks + at, vector, size)
        return staged.__getitem__

    @cached_property
    def zero(self) -> int:
        """The code of zero in the staged panel, where that is one number for all the weights."""
        chosen = self.weights.format
        if not self.weights.stored.zero_points:
            return 0 if self.dot.a is I16 else chosen.zero - self.flip
        # Small codes have room to be moved, each by its own zero point, to a common one.
        return chosen.largest if self.dot.sums is I32 and self.dot.a is not I16 and chosen.bits <= 4 else 0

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
                moved = None
                if self.zero and isinstance(factors.zero, Vec):
                    moved = (self.zero - factors.zero).to(I32) * EACH_BYTE
                for quad in b.unrolled(self.size // QUAD, _QUADS_PER_WORD):
                    codes = quads(quad) + moved if moved else quads(quad)
                    words = _as_shorts(codes, folded) if self.dot.a is I16 else [codes]
                    for half, word in enumerate(words):
                        self.words[i, quad * len(words) + half].store(lane, word)
                self.kinds = factors._replace(zero=0) if folded or self.zero else factors
                for slot, factor in enumerate(self.kinds):
                    if isinstance(factor, Vec):
                        self.staged_factors[i, slot].store(lane, factor)

    def multiply(self, block: Block, tile: RowTile) -> None:
        b, steps = self.b, self.size // self.per_word
        with self.totals(block, tile) as totals, b.loop(0, block.depth // self.size) as i:
            self._prefetch_next_panel(block, tile, i)
            x = [row.after(i * steps) for row in tile.x]
            scales = [row.after(self.tiling.depth_step // self.per_word + i) for row in tile.x]
            starts = [row.raw_splat(2 * self.blocks) for row in scales] if self.zero else ()
            dots = self.sums(x, lambda j, step: self.words[i, step].raw(j * b.lanes), steps, starts)
            _add_scaled(
                totals, dots, scales, self.blocks, [self._staged(i, at) for at in self.offsets(block)]
            )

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
