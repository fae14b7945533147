"""The operands of fused attention, seen one head at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shapewise.dialects.panels import ceil_div
from shapewise.lowering.kernels.attention.schedule import Heads, Schedule
from shapewise.lowering.kernels.attention.scoring import Scoring
from shapewise.lowering.kernels.ports import Sink
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, identical, static
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View


@dataclass(frozen=True)
class Attention:
    q: View
    k: View
    v: View
    out: Sink
    scoring: Scoring
    keys: Size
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

    def extent(self, schedule: Schedule) -> tuple[Size, Size, Size]:
        """How many batch rows, heads and rows of a head there are."""
        batch, heads, queries, _ = self.q.shape
        return batch, heads // schedule.group, schedule.group * queries


def length_of(b: Builder, lengths: View | None, batch: Size, keys: Size) -> Size:
    """The guard has checked the length; the clamp lets range analysis know."""
    return keys if lengths is None else b.clamp(lengths.load_index(batch), 0, keys)


def key_blocks(b: Builder, first: Size, end: Size, block: int) -> Iterator[tuple[Size, Size, Size]]:
    """The number of each block that has some of these keys, and where they start and end in it."""
    with b.loop(first // block, ceil_div(end, block)) as number:
        yield number, b.max(number * block, first), b.min((number + 1) * block, end)


class Head:
    """A group of query heads that share their keys. Their queries are its rows, interleaved."""

    def __init__(self, b: Builder, attention: Attention, schedule: Schedule, batch: Size, head: Size) -> None:
        self.b, self.attention, self.batch, self.number = b, attention, batch, head
        self.group, self.rows = schedule.group, attention.extent(schedule)[2]
        self.kv_head = head // (attention.heads.group // self.group)
        self.length = length_of(b, attention.lengths, batch, attention.keys)
        self.first_position = attention.scoring.first_position(attention.q.shape[2], self.length)

    def point(self, row: Size) -> tuple[Size, Size, Size]:
        """Its place in [B, H, Lq]. A row past the last repeats the last, so that tiles need no edge case."""
        row = self.b.min(row, self.rows - 1)
        return self.batch, self.number * self.group + row % self.group, row // self.group

    def query(self, row: Size) -> View:
        return self.attention.q[self.point(row)]

    def first_key(self, row: Size) -> Size:
        return self.attention.scoring.first_key(self.b, self.first_position + self.point(row)[2])

    def end_key(self, row: Size) -> Size:
        return self.attention.scoring.end_key(self.b, self.first_position + self.point(row)[2], self.length)

    def _slot(self, key: Size) -> Size:
        if (slots := self.attention.slots) is None:
            return self.batch
        return slots[self.batch].load_index(self.b.min(key, self.length - 1))

    def key(self, key: Size) -> View:
        return self.attention.k[self._slot(key), self.kv_head, key]

    def value(self, key: Size) -> View:
        return self.attention.v[self._slot(key), self.kv_head, key]

    def guarded(self, sums: Vec, total: Vec, load: Callable[[View], Vec]) -> Vec:
        """A guard makes a row's weights zeros if they are NaN. Zero times a value may still be NaN."""
        b, result, is_nan = self.b, Variable(sums), ~total.equals(total)
        with b.when(is_nan.any()):
            result.value = is_nan.where(0, sums)
            with b.loop(0, self.length) as key:
                result.value = is_nan.where(load(self.value(key)).fma(0, result.value), sums)
        return result.value
