"""Finding each expert's rows, in both layouts of a grouped product."""

from collections.abc import Callable
from dataclasses import dataclass

from shapewise.dialects.elements import I64
from shapewise.lowering.kernels.product.frame import Store
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.staging import vectors
from shapewise.lowering.loops.views import View


@dataclass(frozen=True)
class Groups:
    count: Callable[[Size], Size]
    """An expert's number of rows."""
    row: Callable[[Size, Size], Size]
    """The number, among all rows, of an expert's i-th."""
    is_padding: Callable[[Size], Size]
    """Negative for a row that belongs to no expert."""


def groups_by_count(b: Builder, counts: View, rows_each: Size) -> Groups:
    def count(expert: Size) -> Size:
        return b.clamp(counts.load_index(expert), 0, rows_each)

    return Groups(
        count,
        lambda expert, i: expert * rows_each + i,
        lambda row: count(row // rows_each) - 1 - row % rows_each,
    )


def groups_by_id(b: Builder, ids: View, experts: int) -> Groups:
    """A counting sort of the row numbers; the rows themselves stay where they are."""
    rows = ids.shape[0]
    order, ends = temporary(b, (rows,), I64), temporary(b, (experts + 2,), I64)
    with b.parallel("sort rows", (), 1, 1):
        with b.loop(0, experts + 2) as slot:
            ends.store_index(slot, 0)
        with b.loop(0, rows) as row, b.when((expert := ids.load_index(row)) >= 0):
            ends.store_index(expert + 2, ends.load_index(expert + 2) + 1)
        with b.loop(0, experts) as expert:
            ends.store_index(expert + 2, ends.load_index(expert + 2) + ends.load_index(expert + 1))
        # Placing the rows moves each ends[expert + 1] from the expert's start to its end.
        with b.loop(0, rows) as row, b.when((expert := ids.load_index(row)) >= 0):
            order.store_index(place := ends.load_index(expert + 1), row)
            ends.store_index(expert + 1, place + 1)
    return Groups(
        lambda expert: b.clamp(ends.load_index(expert + 1) - ends.load_index(expert), 0, rows),
        lambda expert, i: order.load_index(ends.load_index(expert) + i),
        ids.load_index,
    )


def zero_padding(b: Builder, groups: Groups, store: Store, rows: Size, columns: Size, threads: int) -> None:
    with b.parallel("zero padding", (rows,), threads, columns) as (row,), b.when(groups.is_padding(row) < 0):
        store_row = store(row)
        for at, count in vectors(b, columns):
            store_row(at, count, [b.splat(0)])
