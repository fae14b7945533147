"""Many float rows against scaled weights, with the bits that `Streamed` gives a few."""

from dataclasses import replace

from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import PanelWeights
from shapewise.lowering.kernels.product.floats import Blocked, prefetch_next_factors, prefetch_next_panel
from shapewise.lowering.kernels.product.multiplier import Block, RowTile
from shapewise.lowering.kernels.product.streamed import Streamed
from shapewise.lowering.kernels.product.tiling import Cover, Operands, Tiling
from shapewise.lowering.kernels.work import Work
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import contract
from shapewise.machine.target import Target


class Decoded(Streamed):
    """A panel is decoded once, as in `Blocked`, but its scales wait to multiply each block's sums."""

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        return replace(Blocked.tile(operands, target, plan), terms=operands.block)

    @staticmethod
    def count(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
        Blocked.count(work, operands, target, cover)
        work.add(move=cover.rows * cover.vectors * operands.depth / operands.block)

    def __init__(self, b: Builder, weights: PanelWeights, tiling: Tiling) -> None:
        super().__init__(b, weights, tiling)
        self.codes = scratch(b, "panel", tiling.depth_step, self.width)
        self.scales = scratch(b, "scales", tiling.depth_step // tiling.terms, self.width)

    @property
    def _spare_bits(self) -> int:
        """They only multiply by powers of two, which changes no bit."""
        return 0

    def prepare(self, block: Block) -> None:
        b, size = self.b, self.tiling.terms
        with b.loop(0, block.depth, size) as first:
            columns = [
                (at, self._column(block.column + at, block.start + first))
                for at in range(0, self.width, b.lanes)
            ]
            for at, column in columns:
                self.scales[first // size].store(at, column.scale or b.splat(1))
            for k in b.unrolled(size, max(2, self.weights.inputs_per_word)):
                for at, column in columns:
                    self.codes[first + k].store(at, column.weight(k))
        prefetch_next_factors(b, self.weights, block)

    def multiply(self, block: Block, tile: RowTile) -> None:
        b, size = self.b, self.tiling.terms
        places = [(i, at) for i in range(len(tile.x)) for at in range(0, self.width, b.lanes)]
        # Each block has totals of its own. LLVM would keep one set in registers, and spill them all.
        totals = scratch(b, "totals", self.tiling.depth_step // size + 1, len(tile.x), self.width)
        for i, at in places:
            totals[0, i].store(at, tile.sums[i].load(at))
        with b.loop(0, block.depth // size) as number:
            first = number * size
            parts = contract(
                b,
                self.zeros(tile),
                size,
                lambda i, k: tile.x[i].splat(first + k),
                lambda j, k: self.codes[first + k].load(j * b.lanes),
                ahead=lambda k: prefetch_next_panel(b, self.weights, block, tile, first + k),
            )
            scales = {at: self.scales[number].load(at) for at in self.offsets(block)}
            for i, at in places:
                total = parts[i][at // b.lanes].fma(scales[at], totals[number, i].load(at))
                totals[number + 1, i].store(at, total)
        for i, at in places:
            tile.sums[i].store(at, totals[block.depth // size, i].load(at))
