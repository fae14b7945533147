"""Copying tiles between arguments, of any type and strides, and the microkernel's f32 scratch."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.lanes import transpose
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View

Rows: TypeAlias = Callable[[Size], View]
"""Gives a row by its number. The rows need not be evenly spaced."""

_VECTORS_PER_STEP = 4


def vectors(b: Builder, length: Size) -> Iterator[tuple[Size, Size]]:
    """(start, count) for each vector of a row, a few to a loop step."""
    for start, size in b.tiles(length, _VECTORS_PER_STEP * b.lanes):
        if isinstance(size, int):
            yield from ((start + at, min(b.lanes, size - at)) for at in range(0, size, b.lanes))
        else:
            with b.loop(0, size, b.lanes) as at:
                yield start + at, b.min(b.lanes, size - at)


def stage_row(b: Builder, source: View, length: Size, staged: View, scale: float = 1) -> None:
    """The staged row is padded with zeros to whole vectors."""
    for at, count in vectors(b, length):
        staged.store(at, source.load(at, count) * scale)


def columns_of(b: Builder, rows: Sequence[View], length: Size) -> Iterator[tuple[Size, Vec]]:
    """(position, vector) for each position of the rows, which are one to a lane.

    If the length is not static, zeros follow up to a whole number of vectors.
    """
    for start, count in b.tiles(length, b.lanes):
        columns = transpose([row.load(start, count) for row in rows])
        yield from ((start + i, column) for i, column in enumerate(columns[: b.range(count).high]))
