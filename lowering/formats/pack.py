"""Kernels that write panels of weights that are not constant, and that read whole weights back."""

from functools import reduce

from shapewise.dialects.elements import I32
from shapewise.dialects.panels import MAX_BLOCK, Panels
from shapewise.lowering.formats.format import QUAD, byte_mask, quad_place
from shapewise.lowering.formats.weights import PackedWeights
from shapewise.lowering.kernels.product.activations import block_inputs
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.lanes import transpose
from shapewise.lowering.loops.staging import Rows, vectors
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View

_WORK_PER_WEIGHT = 8


def pack(b: Builder, source: View, layout: Panels, out: View, threads: int) -> None:
    """What `Plain.pack` does."""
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
    per_lane = min(layout.per_word, QUAD)
    for at, part in b.tiles(size, per_lane * b.lanes):
        loaded = [row.raw(at, b.min(part, count - at), per_lane * b.lanes) for row in rows]
        columns = transpose([values.bits_as(I32) if per_lane > 1 else values for values in loaded])
        if (quads := layout.per_word // QUAD) > 1:
            bits = 8 // quads
            moved = [(quad & byte_mask(bits)) << quad_place(i, bits)[1] for i, quad in enumerate(columns)]
            columns = [reduce(Vec.__or__, moved[i : i + quads]) for i in range(0, len(moved), quads)]
        for i, column in enumerate(columns[: b.range(part).high // layout.per_word]):
            words[at // layout.per_word + i].store(lane, column)


def _pack_factors(b: Builder, factors: View, layout: Panels, first: Size, stream: View) -> None:
    with b.loop(0, layout.width) as lane:
        row = factors[b.min(first + lane, layout.columns - 1) // layout.shared_columns]
        with b.loop(0, layout.blocks) as block:
            stream[block].store(lane, row.raw(block // layout.blocks_per_group, lanes=1))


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


def gather_rows(b: Builder, weights: PackedWeights, ids: Rows, count: Size, out: Rows, threads: int) -> None:
    """`ids` gives a view of each id. An output is one lane of its panel, so the whole panel is decoded."""
    layout = weights.layout
    with b.parallel("gather rows", (count,), threads, layout.width * layout.depth * _WORK_PER_WEIGHT) as (i,):
        given = ids(i).load_index(0)
        row = b.clamp(b.select(given < 0, given + layout.columns, given), 0, max(0, layout.columns - 1))
        staged = scratch(b, "panel", layout.block if layout.group else MAX_BLOCK, layout.width)

        def copy(start: Size, depth: Size, first: Size, inputs: Size) -> None:
            weights.stage(b, row // layout.width * layout.width, start, depth, staged)
            for at, lanes in vectors(b, inputs):
                out(i).store(first + at, staged.transposed[row % layout.width].load(at, lanes), lanes)

        if layout.group:
            for block, first, inputs in block_inputs(b, layout):
                copy(block * layout.block, layout.block, first, inputs)
        else:
            for first, inputs in b.tiles(layout.depth, MAX_BLOCK):
                copy(first, inputs, first, inputs)
