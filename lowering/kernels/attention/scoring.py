"""The rules that turn dot products into attention weights, shared by every attention kernel."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from xdsl.ir import SSAValue

from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import BOOL, element_of
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Index, clamp, greatest
from shapewise.lowering.loops.elementary import LOG2_E
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.kernels import Kernels

HIDDEN = -math.inf
Loader = Callable[[View], Tile]
"""Gives the part of an operand, broadcast to [B, H, Lq, Lk], that goes with a tile of scores."""


@dataclass(frozen=True)
class Mod:
    """A `score_mod` or a `mask_mod`."""

    result: SSAValue
    """In the op's region."""
    inputs: Mapping[SSAValue, View]
    """For each argument that it needs, but for the score."""

    def of(self, t: Kernels, load: Loader, scores: Tile) -> Tile:
        @cache
        def tile(value: SSAValue) -> Tile:
            if isinstance(op := value.owner, ElementwiseOp):
                return t.map(op.kind, *map(tile, op.inputs), element=element_of(value))
            if (constant := constant_array(value)) is not None:
                return t.constant(constant.item(), element_of(value))
            return load(self.inputs[value]) if value in self.inputs else scores

        return tile(self.result)


@dataclass(frozen=True)
class Scoring:
    """A number that the call gives is a view."""

    t: Kernels
    scale: float | View = 1
    softcap: float | View | None = None
    before: Index | None = None
    """How many keys before its own position a query sees; None for all."""
    after: Index | None = None
    lower_right: bool = False
    mask: View | None = None
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    sinks: View | None = None
    spelled: str = ""
    """The op's attribute."""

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

    def number(self, given: float | View, name: str) -> Tile:
        """Compiled in or given at the call, it is rounded alike."""
        t = self.t
        return t.load(t.memory(given)[()], name) if isinstance(given, View) else t.constant(given, name=name)

    @property
    def in_base_two(self) -> bool:
        """Whether the scale carries log2(e), since 2^x is quicker. Nothing may then look at the scores."""
        may_overflow = not isinstance(self.scale, View) and abs(self.scale) > 1e30
        return not (self.score_mod or self.softcap or self.adds_mask or self.sinks or may_overflow)

    def scaled(self, tile: Tile) -> Tile:
        scale, unit = self.scale, LOG2_E if self.in_base_two else 1
        if isinstance(scale, View):
            return (tile * (self.number(scale, "scale") * unit)).named("scaled")
        return (tile * self.number(float(np.float32(scale) * np.float32(unit)), "scale")).named("scaled")

    def weight(self, scores: Tile, top: Tile) -> Tile:
        shifted = (scores - top).named("shifted")
        if self.in_base_two:
            shifted = (shifted * self.t.constant(math.log(2), name="ln2")).named("exponent")
        return self.t.map("exp", shifted, softmax=True).named("exp")

    def modified(self, scores: Tile, load: Loader) -> Tile:
        """From scaled dot products, the scores before the masks."""
        scores = self.score_mod.of(self.t, load, scores) if self.score_mod else scores
        if self.softcap is None:
            return scores
        cap = self.number(self.softcap, "softcap")
        return self.t.map("tanh", scores * (1 / cap)) * cap

    def masked(self, scores: Tile, load: Loader) -> Tile:
        if self.mask and self.adds_mask:
            mask = load(self.mask)
            scores = scores + mask if self.spelled else mask.equals(HIDDEN).where(HIDDEN, scores + mask)
        elif self.mask:
            scores = only_where(load(self.mask), scores)
        return only_where(self.mask_mod.of(self.t, load, scores), scores) if self.mask_mod else scores

    def first_position(self, queries: Index, length: Index) -> Index:
        return length - queries if self.lower_right else 0

    def first_key(self, position: Index) -> Index:
        return 0 if self.before is None else greatest(position - self.before, 0)

    def end_key(self, position: Index, length: Index) -> Index:
        return length if self.after is None else clamp(position + self.after + 1, 0, length)

    def reciprocal(self, top: Tile, total: Tile, keys: Index, head: Sequence[Index], unit: float = 1) -> Tile:
        """What normalises weights of `exp(score - top) * unit`, which have this total.

        A row that sees no key is zeros, or NaN if it is plain.
        """
        t = self.t
        if self.sinks:
            total += t.map("exp", t.load(t.memory(self.sinks)[head], "sink") - top) * unit
        if self.spelled == "plain":
            return (
                1 / total
                if keys != 0 and isinstance(keys, int)
                else t.indices(keys > 0, BOOL).where(1 / total, 0)
            )
        has_keys = total > 0 if self.spelled == "guarded" else total.differs(0)
        return has_keys.named("has_keys").where(t.constant(1, name="one") / total, 0)


def only_where(is_shown: Tile, scores: Tile) -> Tile:
    """Hiding is a select, not a sum, so that a hidden NaN goes too.

    Adding zero keeps LLVM from turning a select in place into a masked store, which is slow on AMD's CPUs.
    """
    return is_shown.where(scores + 0, scores.t.constant(HIDDEN, name="hidden")).named("masked")
