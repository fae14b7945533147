"""The operands of fused attention, seen one KV head at a time."""

from collections.abc import Callable
from dataclasses import dataclass

from shapewise.lowering.kernels.attention.scoring import Scoring
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, identical, static
from shapewise.lowering.loops.views import View


@dataclass(frozen=True)
class Attention:
    q: View
    k: View
    v: View
    out: View
    mask: View | None
    """Broadcast to [B, H, Lq, Lk]."""
    scoring: Scoring
    length: Callable[[Size], Size]
    """How many keys a batch row has."""
    slots: View | None = None
    """Under beam search, [B, Lk]: the batch row of k and v that holds each key."""

    @property
    def grid(self) -> tuple[Size, Size]:
        return self.q.shape[0], self.k.shape[1]

    @property
    def group(self) -> int:
        return static(self.q.shape[1] // self.k.shape[1])

    @property
    def rows(self) -> Size:
        return self.group * self.q.shape[2]

    @property
    def head_size(self) -> int:
        return static(self.q.shape[3])

    @property
    def value_size(self) -> int:
        return static(self.v.shape[3])

    def is_dense(self, tensor: View) -> bool:
        """Whether the keys, or the values, of a head follow each other in memory."""
        return tensor.is_unit_stride and identical(tensor.strides[2], tensor.shape[3]) and not self.slots


class Head:
    """The query heads that share a KV head are its rows, interleaved, so that they read it once."""

    def __init__(self, b: Builder, attention: Attention, batch: Size, kv_head: Size) -> None:
        self.b, self.attention, self.batch, self.kv_head = b, attention, batch, kv_head
        self.length = attention.length(batch)
        self.first_position = attention.scoring.first_position(attention.q.shape[2], self.length)

    def _row_of(self, tensor: View, row: Size) -> View:
        """A row past the last repeats the last, so that tiles need no edge case."""
        row, group = self.b.min(row, self.attention.rows - 1), max(1, self.attention.group)
        return tensor[self.batch, self.kv_head * group + row % group, row // group]

    def query(self, row: Size) -> View:
        return self._row_of(self.attention.q, row)

    def output(self, row: Size) -> View:
        return self._row_of(self.attention.out, row)

    def mask(self, row: Size) -> View | None:
        return self.attention.mask and self._row_of(self.attention.mask, row)

    def position(self, row: Size) -> Size:
        return self.first_position + self.b.min(row, self.attention.rows - 1) // max(1, self.attention.group)

    def first_key(self, row: Size) -> Size:
        return self.attention.scoring.first_key(self.b, self.position(row))

    def end_key(self, row: Size) -> Size:
        return self.attention.scoring.end_key(self.b, self.position(row), self.length)

    def _slot(self, key: Size) -> Size:
        if (slots := self.attention.slots) is None:
            return self.batch
        return slots[self.batch].load_index(self.b.min(key, self.length - 1))

    def key(self, key: Size) -> View:
        return self.attention.k[self._slot(key), self.kv_head, key]

    def value(self, key: Size) -> View:
        return self.attention.v[self._slot(key), self.kv_head, key]
