"""Many rows of int8 activations. A panel is decoded once, and the sums are those that `Integer` has."""

from collections.abc import Callable

from shapewise.dialects.elements import I8, I16, I32
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.format import EACH_BYTE, QUAD
from shapewise.lowering.formats.weights import PanelWeights
from shapewise.lowering.kernels.product.integer import (
    QUADS_PER_WORD,
    START,
    Integer,
    Scaling,
    by_records,
    count_sums,
    in_both_halves,
    quads_in_16_bits,
)
from shapewise.lowering.kernels.product.multiplier import Block, RowTile
from shapewise.lowering.kernels.product.tiling import Cover, Operands, Tiling
from shapewise.lowering.kernels.work import Work
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import Tile, contract
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View
from shapewise.machine.instructions import SHORT_PAIRS
from shapewise.machine.target import Target

_RUNS_PER_STAGE = 2
_PREFETCHING_TILES = 2


class StagedInteger(Integer):
    """For codes that the target multiplies as bytes."""

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        height = min(plan.tile_rows, target.tile_height(operands.width // target.lanes))
        tiling = Tiling(plan.block_rows, height, operands.width, operands.runs(_RUNS_PER_STAGE, target))
        return by_records(tiling, operands, target)

    @staticmethod
    def count(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
        count_sums(work, operands, target, cover)
        quads = cover.vectors * operands.depth / QUAD
        work.add(stage=cover.row_blocks * quads * operands.format.decode_cost)
        work.add(broadcast=cover.rows * quads * target.lanes / cover.tiling.width)

    def __init__(self, b: Builder, weights: PanelWeights, tiling: Tiling) -> None:
        super().__init__(b, weights, tiling)
        self.panel = scratch(b, "panel", self.blocks, self.block_words, self.width, element=I32)
        self.factors = scratch(b, "factors", self.blocks, len(Scaling._fields), self.width, element=I32)
        # Small codes have room to be moved, each by its own zero point, to a common one.
        fits = self.dot.sums is I32 or self.block_quads <= quads_in_16_bits(weights.format.largest)
        if weights.stored.zero_points and weights.format.bits <= 4 and fits:
            self.zero = weights.format.largest

    def prepare(self, block: Block) -> None:
        with self.b.loop(0, block.depth // self.size) as i:
            for j, lane in enumerate(self.offsets(block)):
                scaling = self.stage(
                    super().words(block, i, j), super().scaling(block, i, j), self.panel[i], lane
                )
                self.kinds = [factor and factor.element for factor in scaling]
                for slot, factor in enumerate(scaling):
                    if factor:
                        self.factors[i, slot].store(lane, factor.bits_as(I32))

    def stage(self, quads: Callable[[Size], Vec], scaling: Scaling, words: View, lane: Size) -> Scaling:
        """Writes one block's words for a vector of outputs, and gives the scaling that those then need."""
        moved = (self.zero - scaling.zero).to(I32) * EACH_BYTE if self.zero and scaling.zero else None
        for quad in self.b.unrolled(self.block_quads, QUADS_PER_WORD):
            words[quad].store(lane, quads(quad) + moved if moved else quads(quad))
        return scaling._replace(zero=None) if moved else scaling

    def words(self, block: Block, i: Size, j: int) -> Callable[[Size], Vec]:
        return lambda step: self.panel[i, step].raw(j * self.b.lanes)

    def scaling(self, block: Block, i: Size, j: int) -> Scaling:
        slots = ((self.factors[i, slot], kind) for slot, kind in enumerate(self.kinds))
        return Scaling._make(kind and view.raw(j * self.b.lanes).bits_as(kind) for view, kind in slots)

    def prefetch(self, block: Block, tile: RowTile, i: Size) -> Callable[[Size], None]:
        """The first tiles each fetch a share of the next panel. An expert may have no more than those."""
        number, share = block.next_start // self.size + i, ceil_div(self.size, _PREFETCHING_TILES)
        with self.b.when(tile.number < _PREFETCHING_TILES):
            self.weights.stream(block.next_column, number * self.size + tile.number * share, share)
            self.weights.stream_factors(block.next_column, number)
        return lambda quad: None


class WinogradInteger(StagedInteger):
    """For codes that must become 16 bits wide. Winograd's inner product (1968) halves the multiplications:

        x0 * w0 + x1 * w1 = (x0 + w1) * (x1 + w0) - x0 * x1 - w0 * w1

    The last two terms each belong to one row or one output, so they are where the sums start from.
    """

    EMULATED = SHORT_PAIRS

    def stage(self, quads: Callable[[Size], Vec], scaling: Scaling, words: View, lane: Size) -> Scaling:
        b = self.b
        zeros = in_both_halves(
            scaling.zero.to(I32) if scaling.zero else b.splat(self.weights.format.zero, I32)
        )
        products = Variable(b.splat(0, I32))
        for quad in b.unrolled(self.block_quads, QUADS_PER_WORD):
            w = [pair - zeros for pair in _as_shorts(quads(quad))]
            products.value = products.value.plus_dot(*w)
            for half, pair in enumerate(w):
                words[2 * quad + half].store(lane, pair.bits_as(I32))
        return scaling._replace(zero=None, start=0 - products.value)

    def row_starts(self, words: View, blocks: Size, negated_sums: Vec) -> Vec:
        """Each even word meets the next one, and each odd one zero."""
        partners = [self.b.lanes if lane % 2 else lane + 1 for lane in range(self.b.lanes)]
        return self.negated_dots(
            words, blocks, lambda x: (x.bits_as(I16), x.shuffle(partners, x.like(0)).bits_as(I16))
        )

    def sums(self, block: Block, tile: RowTile, i: Size) -> Tile:
        def pairs(word: Callable[[Size], Vec], quad: Size) -> list[Vec]:
            return [word(2 * quad + half).bits_as(I16) for half in range(2)]

        self.prefetch(block, tile, i)
        starts = [column.start or 0 for column in self.scalings(block, i)]
        return contract(
            self.b,
            [[self.row_factor(x, START, i) + start for start in starts] for x in tile.x],
            self.block_quads,
            lambda row, quad: pairs(tile.x[row].after(i * self.block_words).raw_splat, quad),
            lambda j, quad: pairs(self.words(block, i, j), quad),
            combine=lambda x, w, total: total.plus_dot(x[0] + w[1], x[1] + w[0]),
        )


def _as_shorts(quad: Vec) -> list[Vec]:
    """The first two bytes of each lane as 16-bit numbers, and the last two."""
    size, zeros = QUAD * quad.lanes, quad.like(0).bits_as(I8)
    picks = ([size if at % 2 else at - at % QUAD // 2 + first for at in range(size)] for first in (0, 2))
    return [quad.bits_as(I8).shuffle(pick, zeros).bits_as(I16) for pick in picks]
