"""What the accumulation asks of a way to bring operands to the microkernel."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from shapewise.dialects.panels import round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.formats.weights import Weights
from shapewise.lowering.kernels.product.tiling import Cover, Operands, Tiling
from shapewise.lowering.kernels.work import Work
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import Tile, tile_of
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.lanes import transpose
from shapewise.lowering.loops.staging import Rows, stage_row
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import CACHE_LINE, View
from shapewise.machine.target import Target

WeightsT = TypeVar("WeightsT", bound=Weights)


class Block(NamedTuple):
    """The weights of one tile's columns over one cache block's inputs, and where the next ones start."""

    column: Size
    start: Size
    depth: Size
    panel: Size
    """Its number among the `panels` of the task."""
    panels: Size
    next_column: Size
    next_start: Size


class RowTile(NamedTuple):
    """Some rows of x and of the sums, from the block's first input and column on."""

    x: Sequence[View]
    sums: Sequence[View]
    number: Size
    """Its number among the `tiles` that share the block."""
    tiles: Size
    following: View | None = None
    """As many rows of the next task's x, as one line, if it pays to fetch them now."""


def accumulate(sums: View, at: Size, part: Vec, scale: Vec | None = None) -> None:
    before = sums.raw(at, lanes=part.lanes)
    sums.store(at, part.fma(scale, before) if scale else part + before)


class Multiplier(Generic[WeightsT]):
    """The schedule takes its `tile`, which both `count` and an instance's code then follow."""

    @staticmethod
    def tile(operands: Operands, target: Target, plan: Plan) -> Tiling:
        raise NotImplementedError

    @staticmethod
    def count(work: Work, operands: Operands, target: Target, cover: Cover) -> None:
        raise NotImplementedError

    def __init__(self, b: Builder, weights: WeightsT, tiling: Tiling) -> None:
        self.b, self.weights, self.tiling = b, weights, tiling
        self.width, self.piece = tiling.width, tiling.width // tiling.pieces

    @property
    def writes_sums_once(self) -> bool:
        """Whether `add` is called once for each sum, which then need not be set to zero first."""
        return False

    @property
    def bytes_ahead(self) -> int:
        """How far ahead to prefetch in each piece, so that together they keep memory busy."""
        return int(
            round_up(self.b.target.profile.prefetch["streamed_bytes"] // self.tiling.pieces, CACHE_LINE)
        )

    def offsets(self, block: Block) -> list[Size]:
        """Where each of a tile's vectors starts, from the block's column."""
        lanes = range(0, self.width, self.b.lanes)
        return [lane // self.piece * self.piece * block.panels + lane % self.piece for lane in lanes]

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        """Prepare x for a cache block. A tile may ask for rows past `count`."""
        return lambda row: x(row).after(start)

    def prepare(self, block: Block) -> None:
        """Do what all the row tiles of a block share."""

    def multiply(self, block: Block, tile: RowTile) -> None:
        raise NotImplementedError

    def zeros(self, tile: RowTile) -> Tile:
        return tile_of(len(tile.x), self.width // self.b.lanes, self.b.splat(0))

    def add(self, block: Block, tile: RowTile, parts: Tile) -> None:
        for sums, row in zip(tile.sums, parts):
            for lane, part in zip(self.offsets(block), row):
                sums.store(lane, part if self.writes_sums_once else part + sums.raw(lane))


class Staging(Multiplier[WeightsT]):
    """Copies each block of x to scratch, as f32."""

    def rows(self, x: Rows, count: Size, start: Size, depth: Size) -> Rows:
        b, staged = self.b, self._room_for_rows()
        with b.loop(0, round_up(count, self.tiling.height)) as row:
            stage_row(b, x(row).after(start), depth, staged[row])
        return staged.__getitem__

    def rows_of_transposed(self, x: View, count: Size) -> Rows:
        """The same from a block of [inputs, rows], in squares. Its last input repeats to a whole vector."""
        b, staged, (depth, real) = self.b, self._room_for_rows(self.b.lanes), x.shape
        with b.loop(0, depth, b.lanes) as k, b.loop(0, round_up(count, self.tiling.height), b.lanes) as top:
            lines = [x[b.min(k + i, depth - 1)] for i in range(b.lanes)]
            for line in lines:
                line.prefetch(top + b.lanes * x.strides[0], level=2)
            square = transpose([line.load(top, b.clamp(real - top, 0, b.lanes)) for line in lines])
            for i, row in enumerate(square):
                staged[top + i].store(k, row)
        return staged.__getitem__

    def _room_for_rows(self, multiple: int = 1) -> View:
        tiling, size = self.tiling, round_up(self.tiling.depth_step, self.b.lanes)
        # A spare line keeps the rows of a tile out of each other's cache sets.
        size += CACHE_LINE // 4 * (size % 128 == 0)
        return scratch(self.b, "x", round_up(round_up(tiling.block_rows, tiling.height), multiple), size)
