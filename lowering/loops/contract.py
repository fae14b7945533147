"""The one contraction microkernel: a tile of sums that stays in registers while its operands stream past."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from shapewise.dialects.panels import ceil_div
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.lanes import sum_each
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View
from shapewise.machine.target import SUMS_IN_FLIGHT, Target

UNROLL = 4
Tile: TypeAlias = list[list[Vec]]
OperandT = TypeVar("OperandT")
Loader: TypeAlias = Callable[[int, Size], OperandT]
"""Gives the operand of one row, or one column, of the tile at one step."""


def multiply_add(left: Vec, right: Vec, total: Vec) -> Vec:
    return left.fma(right, total)


def tile_of(rows: int, columns: int, value: Vec) -> Tile:
    return [[value] * columns for _ in range(rows)]


def contract(
    b: Builder,
    initial: Tile,
    steps: Size,
    left: Loader[OperandT],
    right: Loader[OperandT],
    unroll: int = UNROLL,
    combine: Callable[[OperandT, OperandT, Vec], Vec] = multiply_add,  # type: ignore[assignment]
    ahead: Callable[[Size], None] = lambda step: None,
) -> Tile:
    """`initial[row][column]` plus, over all steps, `left(row, step) * right(column, step)`.

    `ahead` runs before each step, to prefetch.
    """
    sums = [[Variable(value) for value in row] for row in initial]
    rows, columns = range(len(sums)), range(len(sums[0]))

    def accumulate(row: int, column: int, x: OperandT, y: OperandT) -> None:
        sums[row][column].value = combine(x, y, sums[row][column].value)

    # The shorter side waits in registers, and the longer one passes through a single register.
    for step in b.unrolled(steps, unroll):
        ahead(step)
        if len(columns) <= len(rows):
            rights = [right(column, step) for column in columns]
            for row in rows:
                x = left(row, step)
                for column in columns:
                    accumulate(row, column, x, rights[column])
        else:
            lefts = [left(row, step) for row in rows]
            for column in columns:
                y = right(column, step)
                for row in rows:
                    accumulate(row, column, lefts[row], y)
    return [[total.value for total in row] for row in sums]


def dot_products(
    b: Builder,
    lefts: Sequence[View],
    rights: Sequence[View],
    depth: Size,
    on_line: Callable[[int, Size], None] = lambda column, at: None,
) -> list[Vec]:
    """Each of `lefts` dotted with each of `rights`, the depth in the lanes.

    Row r's results lead the r-th vector. `on_line` is told of each cache line read from `rights`.
    """

    def run(sums: Tile, start: Size, steps: Size, count: Size) -> Tile:
        def right(column: int, step: Size) -> Vec:
            if rights[column].starts_line(at := start + step * b.lanes):
                on_line(column, at)
            return rights[column].load(at, count)

        return contract(
            b, sums, steps, lambda row, step: lefts[row].load(start + step * b.lanes, count), right
        )

    whole, rest = depth // b.lanes, depth % b.lanes
    sums = run(tile_of(len(lefts), len(rights), b.splat(0)), 0, whole, b.lanes)
    sums = run(sums, whole * b.lanes, b.min(rest, 1), rest)

    width = len(rights)
    rows_per_vector = b.lanes // width
    results = []
    for first in range(0, len(sums), rows_per_vector):
        rows = sums[first : first + rows_per_vector]
        totals = sum_each([value for row in rows for value in row])
        results += [totals.shuffle(range(row * width, (row + 1) * width)) for row in range(len(rows))]
    return results


def dot_columns(target: Target, rows: int) -> int:
    """How many `rights` to give `dot_products` beside this many `lefts`."""
    columns = target.lanes
    while columns > 1 and (
        rows * columns + min(rows, columns) >= target.registers or columns > SUMS_IN_FLIGHT
    ):
        columns //= 2
    return columns


def even_tiles(size: int, most: int, unit: int) -> list[tuple[int, int, int]]:
    """(start, stop, tile) for each run of nearly equal tiles, of up to `most` units, that cover a size.

    13 is 5, 4 and 4, since a tile of 1 takes as long as one of 4.
    """
    units = max(1, ceil_div(size, unit))
    each, larger = divmod(units, ceil_div(units, most))
    middle = larger * (each + 1) * unit
    last = size if size % unit == 0 else (units - each) * unit
    runs = (0, middle, (each + 1) * unit), (middle, last, each * unit), (last, size, size - last)
    return [run for run in runs if run[0] < run[1]]
