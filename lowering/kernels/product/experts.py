"""Finding each expert's rows, in both layouts of a grouped product."""

from collections.abc import Callable
from dataclasses import dataclass

from shapewise.dialects.elements import I64
from shapewise.dialects.products import GroupedMatmulOp
from shapewise.dialects.tile.formulas import Formula, Index, clamp, greatest, select
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.kernels import Kernels, formula


@dataclass(frozen=True)
class Groups:
    """The rows of each expert are a group. The groups after those hold the rows of padding."""

    experts: int
    total: int
    count: Callable[[Index], Index]
    row: Callable[[Index, Index], Index]
    """The number, among all rows, of a group's i-th."""


def groups_of(t: Kernels, values: Values, op: GroupedMatmulOp) -> Groups:
    """Products that take the same ids share one sort."""
    experts = op.weight_shape[0]
    if op.row_counts:
        return _by_count(t.memory(values[op.row_counts]), experts, formula(values.shapes[op.x][1]))
    assert op.group_ids
    if (op.group_ids, experts) not in values.routes:
        values.routes[op.group_ids, experts] = _sort_rows(values.b, values[op.group_ids], experts)
    order, ends = map(t.memory, values.routes[op.group_ids, experts])
    rows = formula(values.shapes[op.group_ids][0])
    last = greatest(0, rows - 1)
    return Groups(
        experts,
        experts + 1,
        lambda group: clamp(ends[group + 1] - ends[group], 0, rows),
        lambda group, i: clamp(order[clamp(ends[group] + i, 0, last)], 0, last),
    )


def _by_count(counts: Formula, experts: int, rows_each: Index) -> Groups:
    def used(group: Index) -> Index:
        return clamp(counts[group % max(1, experts)], 0, rows_each)

    return Groups(
        experts,
        2 * experts,
        lambda group: select(group < experts, used(group), rows_each - used(group)),
        lambda group, i: group % max(1, experts) * rows_each + select(group < experts, i, rows_each - 1 - i),
    )


def _sort_rows(b: Builder, ids: View, experts: int) -> tuple[View, View]:
    """A counting sort of the row numbers, and where each group starts in it. The rows stay where they are."""
    rows = ids.shape[0]
    order, ends = temporary(b, (rows,), I64), temporary(b, (experts + 3,), I64)

    def group_of(row: Size) -> Size:
        expert = ids.load_index(row)
        return b.select(expert < 0, experts, expert)

    with b.parallel("sort rows", (), 1, 1):
        with b.loop(0, experts + 3) as slot:
            ends.store_index(slot, 0)
        with b.loop(0, rows) as row:
            slot = group_of(row) + 2
            ends.store_index(slot, ends.load_index(slot) + 1)
        with b.loop(0, experts + 1) as group:
            ends.store_index(group + 2, ends.load_index(group + 2) + ends.load_index(group + 1))
        # Placing the rows moves each ends[group + 1] from the group's start to its end.
        with b.loop(0, rows) as row:
            slot = group_of(row) + 1
            order.store_index(place := ends.load_index(slot), row)
            ends.store_index(slot, place + 1)
    return order, ends
