"""The rules that turn dot products into attention weights, shared by every attention kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from shapewise.lowering.kernels.attention.mods import KEY_AXIS, Mod
from shapewise.lowering.kernels.ports import line_through
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.elementary import LOG2_E, softmax_exp2, tanh
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View

HIDDEN = -math.inf
LOWEST = -3.4028234663852886e38
"""Where a running maximum starts. It is finite, so that a row of hidden keys never computes inf - inf."""
HEADROOM = 2.0**-8
"""Weights carry this factor until they are normalised, so that sums of huge values stay finite."""


def _number(b: Builder, given: float | View) -> Vec:
    """Compiled in or given at the call, it is rounded alike."""
    return given.splat(0) if isinstance(given, View) else b.splat(given)


@dataclass(frozen=True)
class Scoring:
    """A `point` is a score's coordinates in [B, H, Lq, Lk]. A number that the call gives is a view."""

    scale: float | View = 1
    softcap: float | View | None = None
    before: Size | None = None
    """How many keys before its own position a query sees; None for all."""
    after: Size | None = None
    lower_right: bool = False
    mask: View | None = None
    """Broadcast to all the points."""
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    spelled: str = ""
    """The op's attribute."""
    in_base_two: bool = False
    """Scores are scaled by log2(e) early, for free. What is added to them forbids it: it may overflow."""

    @property
    def has_edges(self) -> bool:
        return self.before is not None or self.after is not None

    @property
    def masks(self) -> list[View]:
        """All that the masks read."""
        return [*filter(None, [self.mask]), *(self.mask_mod.inputs.values() if self.mask_mod else ())]

    @property
    def has_masks(self) -> bool:
        return bool(self.mask or self.mask_mod)

    @property
    def adds_mask(self) -> bool:
        return bool(self.mask and self.mask.element.is_float)

    @property
    def _unit(self) -> float:
        return LOG2_E if self.in_base_two else 1

    def dot_scale(self, b: Builder) -> Vec:
        """The factor that `score` expects the dot products to carry already."""
        return _number(b, self.scale) * (1 if self.softcap else self._unit)

    def cap(self, score: Vec) -> Vec:
        if self.softcap is None:
            return score
        cap = _number(cast(Builder, score.math), self.softcap)
        return tanh(score * (1 / cap)) * (cap * self._unit)

    def score(self, dots: Vec, point: Sequence[Size], count: Size) -> Vec:
        """The scores of `count` keys, before the masks."""
        return self.cap(self.score_mod.along_keys(point, count, dots) if self.score_mod else dots)

    def under_mask(self, score: Vec, mask: Vec) -> Vec:
        if self.adds_mask:
            return score + mask if self.spelled else mask.equals(HIDDEN).where(HIDDEN, score + mask)
        return only_where(~mask.equals(0), score)

    def masked(self, score: Vec, point: Sequence[Size], count: Size) -> Vec:
        """The scores of `count` keys, after the masks."""
        if self.mask:
            score = self.under_mask(score, line_through(self.mask, point, KEY_AXIS).load_broadcast(0, count))
        return only_where(self.mask_mod.along_keys(point, count), score) if self.mask_mod else score

    def weight(self, score: Vec, maximum: Vec, times: float = 1) -> Vec:
        return softmax_exp2((score - maximum) * (LOG2_E / self._unit), times)

    def first_position(self, queries: Size, length: Size) -> Size:
        return length - queries if self.lower_right else 0

    def first_key(self, b: Builder, position: Size) -> Size:
        return 0 if self.before is None else b.max(position - self.before, 0)

    def end_key(self, b: Builder, position: Size, length: Size) -> Size:
        return length if self.after is None else b.clamp(position + self.after + 1, 0, length)

    def reciprocal(self, total: Vec, keys: Size) -> Vec:
        """What normalises weights with this total. A row that sees no key is zeros, or NaN if it is plain."""
        if self.spelled == "plain":
            return (total.like(keys) > 0).where(1 / total, 0)
        return (total > 0 if self.spelled == "guarded" else ~total.equals(0)).where(1 / total, 0)


def only_where(is_shown: Vec, scores: Vec) -> Vec:
    """Hiding is a select, not a sum, so that a hidden NaN goes too.

    Adding zero keeps LLVM from turning a select in place into a masked store, which is slow on AMD's CPUs.
    """
    return is_shown.where(scores + 0, HIDDEN)


def hide_outside(b: Builder, scores: Vec, first: Size, end: Size) -> Vec:
    """Keep the lanes first..end-1."""
    lanes = b.lane_numbers()
    if b.range(first).high > 0:
        scores = only_where(lanes >= first, scores)
    return scores if b.range(end).low >= b.lanes else only_where(lanes < end, scores)
