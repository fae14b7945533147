"""The rules that turn dot products into attention weights, shared by every attention kernel."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.elementary import LOG2_E, exp2, tanh
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.vectors import Vec

HIDDEN = -math.inf
LOWEST = -3.4028234663852886e38
"""Where a running maximum starts. It is finite, so that a row of hidden keys never computes inf - inf."""


@dataclass(frozen=True)
class Scoring:
    scale: float = 1
    softcap: float | None = None
    before: int | None = None
    """How many keys before its own position a query sees; None for all."""
    after: int | None = None
    lower_right: bool = False
    mask_is_boolean: bool = False
    in_base_two: bool = False
    """Scores are scaled by log2(e) early, for free. A float mask forbids it: its values may overflow."""

    @property
    def has_edges(self) -> bool:
        return self.before is not None or self.after is not None

    @property
    def _unit(self) -> float:
        return LOG2_E if self.in_base_two else 1

    @property
    def dot_scale(self) -> float:
        """The factor that `adjust` expects the dot products to carry already."""
        return self.scale / self.softcap if self.softcap else self.scale * self._unit

    def cap(self, score: Vec) -> Vec:
        return tanh(score) * (self.softcap * self._unit) if self.softcap else score

    def masked(self, score: Vec, mask: Vec) -> Vec:
        """Hiding is a select, not a sum, so that a hidden NaN goes too."""
        if self.mask_is_boolean:
            return mask.equals(0).where(HIDDEN, score)
        return mask.equals(HIDDEN).where(HIDDEN, score + mask)

    def adjust(self, score: Vec, mask: Vec | None) -> Vec:
        return self.cap(score) if mask is None else self.masked(self.cap(score), mask)

    def weight(self, score: Vec, maximum: Vec) -> Vec:
        return exp2((score - maximum) * (LOG2_E / self._unit))

    def first_position(self, queries: Size, length: Size) -> Size:
        return length - queries if self.lower_right else 0

    def first_key(self, b: Builder, position: Size) -> Size:
        return 0 if self.before is None else b.max(position - self.before, 0)

    def end_key(self, b: Builder, position: Size, length: Size) -> Size:
        return length if self.after is None else b.clamp(position + self.after + 1, 0, length)


def reciprocal(total: Vec) -> Vec:
    """What normalises weights with this total; 0 for a row with no visible key."""
    return total.equals(0).where(0, 1 / total)


def hide_outside(b: Builder, scores: Vec, first: Size, end: Size) -> Vec:
    """Keep the lanes first..end-1."""
    lanes = b.lane_numbers()
    if b.range(first).high > 0:
        scores = (lanes >= first).where(scores, HIDDEN)
    return scores if b.range(end).low >= b.lanes else (lanes < end).where(scores, HIDDEN)


def key_blocks(b: Builder, first: Size, end: Size, block: int) -> Iterator[tuple[Size, Size]]:
    """(start, count) for each block of keys."""
    with b.loop(first, end, block) as start:
        yield start, b.min(block, end - start)
