"""Laying rows of x out like packed weights: in f32, a block at a time, with zeros in the padding."""

from collections.abc import Iterator

from shapewise.dialects.panels import Panels
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, identical
from shapewise.lowering.loops.views import View


def block_inputs(b: Builder, layout: Panels) -> Iterator[tuple[Size, Size, Size]]:
    """(block, its first input, how many inputs it holds) for each block."""
    with b.loop(0, layout.blocks) as block:
        if layout.padded_depth == layout.depth:
            yield block, block * layout.block, layout.block
        else:
            within = block % layout.blocks_per_group * layout.block
            first = block // layout.blocks_per_group * layout.group + within
            yield block, first, b.clamp(b.min(layout.group - within, layout.depth - first), 0, layout.block)


def widen_row(
    b: Builder, source: View, out: View, layout: Panels, scales: tuple[View, int] | None = None
) -> None:
    """`scales` gives the row's factors, and how many inputs share one."""
    for place, size, first, count in _runs(b, layout, scales[1] if scales else max(1, layout.depth)):
        scale = scales[0].splat(first // scales[1]) if scales and not identical(count, 0) else 1
        for at, lanes in b.tiles(size, b.lanes):
            out.store(place + at, source.load(first + at, b.min(lanes, count - at)) * scale, lanes)


def _runs(b: Builder, layout: Panels, group: int) -> Iterator[tuple[Size, Size, Size, Size]]:
    """(place, size, first input, inputs) for each stretch of a widened row that has one scale."""
    if 0 < layout.group < layout.depth:
        yield from (
            (block * layout.block, layout.block, first, count)
            for block, first, count in block_inputs(b, layout)
        )
    else:
        yield from ((first, size, first, size) for first, size in b.tiles(layout.depth, group))
        yield layout.depth, layout.padded_depth - layout.depth, 0, 0
