"""Kernels that write panels, for weights that are not constant. `Panels.pack` defines their result."""

from shapewise.dialects.elements import F32, I32
from shapewise.dialects.panels import Panels
from shapewise.lowering.formats.weights import PackedWeights
from shapewise.lowering.kernels.product.activations import block_inputs
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.lanes import transpose
from shapewise.lowering.loops.views import View

_WORK_PER_WEIGHT = 8


def pack(b: Builder, source: View, layout: Panels, out: View, threads: int) -> None:
    work = layout.width * layout.depth * _WORK_PER_WEIGHT
    with b.parallel("pack", (*source.shape[:-2], layout.count), threads, work) as (*expert, panel):
        matrix, stream = source[expert], out[(*expert, panel)]
        if layout.holds == "factors":
            _pack_factors(b, matrix, layout, panel * layout.width, stream)
            return
        with b.loop(0, layout.width, b.lanes) as lane:
            columns = [b.min(panel * layout.width + lane + i, layout.columns - 1) for i in range(b.lanes)]
            rows = [matrix[column] for column in columns]
            if not layout.group:
                _pack_run(b, rows, layout, layout.depth, layout.depth, stream, lane)
            for block, first, count in block_inputs(b, layout) if layout.group else ():
                words = stream.after(block * (layout.block // layout.per_word))
                _pack_run(b, [row.after(first) for row in rows], layout, layout.block, count, words, lane)


def _pack_run(
    b: Builder, rows: list[View], layout: Panels, size: int, count: Size, words: View, lane: Size
) -> None:
    """Transpose `count` values of each row, then zeros up to `size`, into words."""
    per_lane = min(layout.per_word, 4)
    for at, part in b.tiles(size, per_lane * b.lanes):
        loaded = [row.raw(at, b.min(part, count - at), per_lane * b.lanes) for row in rows]
        columns = transpose([values.bits_as(I32) if per_lane > 1 else values for values in loaded])
        if layout.per_word == 8:
            columns = [
                low & 0x0F0F0F0F | (high & 0x0F0F0F0F) << 4 for low, high in zip(columns[0::2], columns[1::2])
            ]
        for i, column in enumerate(columns[: b.range(part).high // layout.per_word]):
            words[at // layout.per_word + i].store(lane, column)


def _pack_factors(b: Builder, factors: View, layout: Panels, first: Size, stream: View) -> None:
    with b.loop(0, layout.width) as lane:
        row = factors[b.min(first + lane, layout.columns - 1) // layout.shared_columns]
        with b.loop(0, layout.blocks) as block:
            stream[block].store(lane, row.raw(block // layout.blocks_per_group, lanes=1).to(F32))


def dequantize(b: Builder, weights: PackedWeights, out: View, threads: int) -> None:
    """Write f32 panels without the padding of the blocks."""
    layout = weights.layout
    with b.parallel(
        "dequantize", (layout.count,), threads, layout.width * layout.depth * _WORK_PER_WEIGHT
    ) as (panel,):
        staged = scratch(b, "panel", layout.block, layout.width)
        for block, first, count in block_inputs(b, layout):
            stream = out[panel].after(first)
            is_whole = layout.padded_depth == layout.depth
            weights.stage(
                b, panel * layout.width, block * layout.block, layout.block, stream if is_whole else staged
            )
            with b.loop(0, 0 if is_whole else count) as k:
                for lane in range(0, layout.width, b.lanes):
                    stream[k].store(lane, staged[k].load(lane))
