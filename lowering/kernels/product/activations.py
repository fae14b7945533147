"""Laying rows of x out like packed weights: a block at a time, with zeros in the padding.

A widened row is f32. A quantized one is i32 words: the bytes of every block, then the blocks' scales as f32
bits, then their negated sums.
"""

from collections.abc import Callable, Iterator

from shapewise.dialects.elements import F32, I8, I32
from shapewise.dialects.panels import Panels
from shapewise.lowering.formats.format import QUAD
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.elementary import ROUNDER, magnitude
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.lanes import sum_each
from shapewise.lowering.loops.staging import vectors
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


def widen_row(b: Builder, source: View, out: View, layout: Panels) -> None:
    for block, first, count in block_inputs(b, layout):
        for at, lanes in b.tiles(layout.block, b.lanes):
            out.store(block * layout.block + at, source.load(first + at, b.min(lanes, count - at)), lanes)


def quantized_words(layout: Panels) -> int:
    return layout.padded_depth // QUAD + 2 * layout.blocks


def quantize_row(b: Builder, source: View, out: View, layout: Panels, start: Size, blocks: Size) -> None:
    """A vector of blocks at a time, so that one division serves them all."""
    scales, sums = (out.after(layout.padded_depth // QUAD + part * layout.blocks) for part in range(2))
    parts, inverses = scratch(b, "parts", b.lanes, b.lanes, element=I32), scratch(b, "inverses", b.lanes)

    def of_each_block(combine: Callable[[Vec, Vec], Vec]) -> Vec:
        return sum_each([parts[block].raw(0) for block in range(b.lanes)], combine)

    with b.loop(start, start + blocks, b.lanes) as base:
        together = b.min(b.lanes, start + blocks - base)
        for block, first, count in block_inputs(b, layout, base, together):
            # As integers, magnitudes keep their order, with the infinities and NaNs on top.
            largest = Variable(b.splat(0, I32))
            for at, size in vectors(b, count):
                largest.value = magnitude(source.load(first + at, size)).bits_as(I32).max(largest.value)
            parts[block - base].store(0, largest.value)
        top = of_each_block(Vec.max).bits_as(F32)
        scale = top.fma(0, b.splat(_SMALLEST_SCALE).max(top * (1 / 127)))  # NaN if any input is not finite
        scales.store(base, scale.bits_as(I32), together)
        inverses.store(0, 1 / scale)
        for block, first, count in block_inputs(b, layout, base, together):
            total, inverse = Variable(b.splat(0, I32)), inverses.splat(block - base)
            for at, size in vectors(b, layout.block):
                value = source.load(first + at, b.min(size, count - at))
                rounded = ((value * inverse).max(-127).min(127) + ROUNDER).bits_as(I32)
                total.value += b.splat(ROUNDER).bits_as(I32) - rounded
                out.store((block * layout.block + at) // QUAD, rounded.to(I8).bits_as(I32), size // QUAD)
            parts[block - base].store(0, total.value)
        sums.store(base, of_each_block(Vec.__add__), together)
