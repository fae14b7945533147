"""The operands of fused attention, seen one head at a time."""

from collections.abc import Callable
from dataclasses import dataclass

from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Formula, Index, clamp
from shapewise.lowering.kernels.attention.schedule import Heads, Schedule
from shapewise.lowering.kernels.attention.scoring import Scoring
from shapewise.lowering.loops.indices import identical, static
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.kernels import Kernels, formula, formulas

Epilogue = Callable[[Kernels, Tile, tuple[Index, ...]], None]
"""Stores whatever is computed from a tile of the result, which lies at that point."""


@dataclass(frozen=True)
class Attention:
    t: Kernels
    q: View
    k: View
    v: View
    out: View | Epilogue
    scoring: Scoring
    keys: Index
    """How many positions of k and v are in use."""
    lengths: View | None = None
    """How many keys each batch row has, if not all."""
    slots: View | None = None
    """Under beam search, [B, Lk]: the batch row of k and v that holds each key."""

    @property
    def heads(self) -> Heads:
        is_dense = self.slots is None and all(
            view.is_unit_stride and identical(view.strides[2], view.shape[3]) for view in (self.k, self.v)
        )
        return Heads(
            max(1, static(self.q.shape[1] // self.k.shape[1])),
            static(self.q.shape[3]),
            static(self.v.shape[3]),
            self.k.element,
            is_dense,
            bool(self.scoring.score_mod or self.scoring.mask_mod),
        )

    def extent(self, schedule: Schedule) -> tuple[Index, Index, Index]:
        """How many batch rows, heads and rows of a head there are."""
        batch, heads, queries, _ = formulas(self.q.shape)
        return batch, heads // schedule.group, schedule.group * queries


def length_of(t: Kernels, lengths: View | None, batch: Index, keys: Index) -> Index:
    """The guard has checked the length; the clamp lets range analysis know."""
    return keys if lengths is None else t.index("length", clamp(t.memory(lengths)[batch], 0, keys))


class Head:
    """A group of query heads that share their keys. Their queries are its rows, interleaved."""

    def __init__(self, attention: Attention, schedule: Schedule, batch: Index, head: Index) -> None:
        self.t, self.attention, self.batch, self.number = attention.t, attention, batch, head
        self.group, self.rows = schedule.group, attention.extent(schedule)[2]
        self.queries = formula(attention.q.shape[2])
        self.length = length_of(self.t, attention.lengths, batch, attention.keys)
        self.first_position = attention.scoring.first_position(self.queries, self.length)

    def point(self, row: Index) -> tuple[Index, Index, Index]:
        """Its place in [B, H, Lq]."""
        if self.queries == 1:
            return self.batch, self.number * self.group + row, 0
        return self.batch, self.number * self.group + row % self.group, row // self.group

    def first_key(self, row: Index) -> Index:
        return self.attention.scoring.first_key(self.first_position + self.point(row)[2])

    def end_key(self, row: Index) -> Index:
        return self.attention.scoring.end_key(self.first_position + self.point(row)[2], self.length)

    def of_key(self, view: View, key: Index, channel: Index, head: Index | None = None) -> Formula:
        """The subscript of a key or a value, of this head or of another in its batch row."""
        attention, slot = self.attention, self.batch
        if attention.slots:
            given = self.t.memory(attention.slots)[self.batch, clamp(key, 0, self.length - 1)]
            slot = clamp(given, 0, formula(view.shape[0]) - 1)
        kv_head = (self.number if head is None else head) // (attention.heads.group // self.group)
        return self.t.memory(view)[slot, kv_head, key, channel]
