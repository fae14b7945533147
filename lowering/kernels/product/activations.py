"""Laying rows of x out like packed weights: a block at a time, with zeros in the padding.

A widened row is f32. A quantized one is i32 words: the bytes of every block, then each block's scale and
sum as f32 bits.
"""

from collections.abc import Iterator

from shapewise.dialects.elements import I8, I32
from shapewise.dialects.panels import Panels
from shapewise.lowering.formats.format import QUAD
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.elementary import ROUNDER
from shapewise.lowering.loops.indices import Size, identical
from shapewise.lowering.loops.lanes import across_lanes
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View

_SMALLEST_SCALE = 1.1754944e-38


def block_inputs(
    b: Builder, layout: Panels, start: Size = 0, count: Size | None = None
) -> Iterator[tuple[Size, Size, Size]]:
    """(block, its first input, how many inputs it holds) for each block, or for `count` from `start`."""
    with b.loop(start, layout.blocks if count is None else start + count) as block:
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


def quantized_words(layout: Panels) -> int:
    return layout.padded_depth // QUAD + 2 * layout.blocks


def quantize_row(b: Builder, source: View, out: View, layout: Panels, start: Size, blocks: Size) -> None:
    quads = layout.padded_depth // QUAD
    for block, first, count in block_inputs(b, layout, start, blocks):
        largest, poison = Variable(b.splat(0)), Variable(b.splat(0))
        for at, size in b.tiles(count, b.lanes):
            value = source.load(first + at, size)
            largest.value = value.max(0 - value).max(largest.value)
            poison.value = value.fma(0, poison.value)  # NaN if any input is not finite
        scale = b.splat(_SMALLEST_SCALE).max(across_lanes(largest.value, Vec.max) * (1 / 127))
        inverse, total = 1 / scale, Variable(poison.value)
        for at, size in b.tiles(layout.block, b.lanes):
            value = source.load(first + at, b.min(size, count - at))
            rounded = (value * inverse).max(-127).min(127) + ROUNDER
            total.value += rounded - ROUNDER
            words = rounded.bits_as(I32).to(I8).bits_as(I32)
            out.store((block * layout.block + at) // QUAD, words, size // QUAD)
        block_sum = across_lanes(total.value, Vec.__add__)
        factors = block_sum.fma(0, scale).shuffle([0, b.lanes], block_sum)
        out.store(quads + 2 * block, factors.bits_as(I32))
