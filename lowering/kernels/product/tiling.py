"""What a product's schedule is resolved from, and the register tiles and cache blocks that it resolves to."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from shapewise.dialects.elements import Element
from shapewise.dialects.panels import MAX_BLOCK, ceil_div, round_up
from shapewise.lowering.formats.format import Format
from shapewise.lowering.formats.registry import FORMATS
from shapewise.machine.target import SUMS_IN_FLIGHT, Target

FEW_ROWS = 32  # beyond this, kernels that re-read their operands for each row tile never win
MAX_DIRECT_ROWS = 8
MOST_STREAMS = 4  # memory is fastest with three or four
ROWS_IN_PLACE = 8
"""As many streams as hardware prefetchers follow well."""
RUNS_PER_STREAM = 32
"""The cache block of a multiplier that reads its weights once: as long as rounding allows."""


class Order(StrEnum):
    """How weights lie: in panels, or either way in the caller's memory. To a policy, it is a string."""

    PACKED = "packed"
    ALONG_K = "along_k"
    ALONG_N = "along_n"


@dataclass(frozen=True)
class Operands:
    """What the planner and the emitter both know of a product. A dynamic size is given by its bound."""

    columns: int
    depth: int
    """With the padding of packed weights."""
    order: Order
    element: Element
    width: int
    """The columns of one panel."""
    block: int = 0
    """The inputs between two scalings; 0 if the weights have no scales."""
    is_padded: bool = False
    may_quantize: bool = False
    """Whether the op asks for int8 activations."""
    block_format: str = ""
    may_pair: bool = False
    """Whether x and the weights are both plain bf16."""

    @property
    def format(self) -> Format:
        return FORMATS[self.block_format or self.element.name]

    def run(self, target: Target) -> int:
        """The inputs whose f32 panel fills half of L1: whole blocks, and about as many as the last run has.

        Cache blocks are a power of two of runs, so the order of a sum does not depend on their length.
        """
        unit, depth = self.block or max(ROWS_IN_PLACE, target.lanes), max(1, self.depth)
        most = max(unit, min(MAX_BLOCK, target.l1_bytes // 2 // (4 * self.width)) // unit * unit)
        return int(round_up(ceil_div(depth, ceil_div(depth, most)), unit))

    def runs(self, count: int, target: Target) -> int:
        """The inputs of this many runs, or of all that there are."""
        run = self.run(target)
        return int(min(count * run, round_up(max(1, self.depth), run)))

    def streams(self, height: int, block_columns: int, target: Target, most: int = MOST_STREAMS) -> int:
        """How many panels a tile of a few rows reads at once."""
        panels = ceil_div(min(block_columns, max(1, self.columns)), self.width)
        most = min(most, panels, SUMS_IN_FLIGHT * target.lanes // (height * self.width))
        counts = [count for count in (3, 4, 2) if count <= most]
        return min(counts, key=lambda count: -panels % count, default=1)

    def panels_per_tile(self, height: int, sums: int, target: Target) -> int:
        """Two, if the tile then has no more than this many sums. More would spill the words being decoded."""
        return 2 if 2 * height * self.width // target.lanes <= sums and self.columns > self.width else 1


@dataclass(frozen=True)
class Tiling:
    """A register tile is `height` by `width`, and a cache block has `depth_step` inputs.

    A tile's columns may come in several pieces, far apart. Each piece of the weights then runs on into
    the next tile's, and memory serves a few long streams faster than many short ones.
    """

    block_rows: int
    """The most rows of a task."""
    height: int
    width: int
    depth_step: int
    pieces: int = 1
    terms: int = 0
    """The inputs that a tile sums from zero, if not the whole cache block."""

    @property
    def heights(self) -> range:
        """The last tile of a task shrinks to fit, in steps that keep the code small."""
        return range(self.height, 0, -max(2, self.height // 3))

    def height_for(self, rows: int) -> int:
        return min(height for height in self.heights if height >= rows)


class Cover(NamedTuple):
    """The tiles that cover a product of known size."""

    tiling: Tiling
    tiles: dict[int, int]
    """By height, how many row tiles pass over each weight."""
    vectors: float
    """The vectors of columns, in all the matrices."""
    row_blocks: int
    x_vectors: float
    """The vectors of x that all the tasks read."""

    @property
    def rows(self) -> int:
        return sum(height * count for height, count in self.tiles.items())

    @property
    def passes(self) -> int:
        return sum(self.tiles.values())
