"""Kernels that write weights into panels, and that read whole weights back."""

from collections.abc import Iterator
from functools import reduce

from shapewise.dialects.elements import F16, F32, I32, U8, U16, Element
from shapewise.dialects.panels import MAX_BLOCK, Panels, ceil_div
from shapewise.dialects.plan import MAX_THREADS
from shapewise.lowering.formats.blocks import Blocks
from shapewise.lowering.formats.format import QUAD, byte_mask, quad_place
from shapewise.lowering.formats.weights import PanelWeights
from shapewise.lowering.kernels.product.activations import block_inputs
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.elementary import ROUNDER
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.lanes import transpose
from shapewise.lowering.loops.staging import Rows, vectors
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View

GROUP = 32
"""The inputs that share a scale, in weights that are quantized here."""
_WORK_PER_WEIGHT = 8
_SMALLEST_HALF = 2.0**-24
_UNSIGNED = {1: U8, 2: U16, 4: I32}


def _vectors_of_rows(
    b: Builder, kernel: str, matrices: View, out: View, threads: int = MAX_THREADS
) -> Iterator[tuple[list[Size], Size, list[View]]]:
    """For each vector of outputs: its expert, if any, and its panel; its lane; and its rows."""
    (columns, length), width = matrices.shape[-2:], out.shape[-1]
    with (
        b.parallel(kernel, out.shape[:-2], threads, length * width * _WORK_PER_WEIGHT) as (*expert, panel),
        b.loop(0, width, b.lanes) as lane,
    ):
        rows = [matrices[expert][b.min(panel * width + lane + i, columns - 1)] for i in range(b.lanes)]
        yield [*expert, panel], lane, rows


def pack(b: Builder, source: View, layout: Panels, out: View, threads: int) -> None:
    """Plain values that are known only when the program runs."""
    if layout.holds == "factors":
        _pack_factors(b, source, layout, out, threads)
        return
    for panel, lane, rows in _vectors_of_rows(b, "pack", source, out, threads):
        if not layout.group:
            _pack_run(b, rows, layout, layout.depth, layout.depth, out[panel], lane)
            continue
        for block, first, count in block_inputs(b, layout):
            words = out[panel].after(block * (layout.block // layout.per_word))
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


def _pack_factors(b: Builder, factors: View, layout: Panels, out: View, threads: int) -> None:
    with (
        b.parallel("pack", out.shape[:-2], threads, layout.width * layout.depth) as (*expert, panel),
        b.loop(0, layout.width) as lane,
    ):
        row = factors[expert][b.min(panel * layout.width + lane, layout.columns - 1) // layout.shared_columns]
        with b.loop(0, layout.blocks) as block:
            out[(*expert, panel, block)].store(lane, row.raw(block // layout.blocks_per_group, lanes=1))


def repack(b: Builder, blocks: Blocks, matrix: View, out: View) -> None:
    """The records of a block format."""
    step = I32.size * b.lanes
    for panel, lane, rows in _vectors_of_rows(b, "repack", matrix, out):
        with b.loop(0, matrix.shape[1] // blocks.file_bytes) as record:
            words: list[Vec] = []
            for at in range(0, blocks.file_bytes, step):
                first, count = record * blocks.file_bytes + at, blocks.file_bytes - at
                words += transpose([row.raw(first, count, step).bits_as(I32) for row in rows])
            for offset, size, moves in blocks.cells:
                parts = (_shifted(words[word], shift) & mask for (word, shift), mask in moves.items())
                cell = reduce(Vec.__or__, parts).to(_UNSIGNED[size]).bits_as(U8)
                out[panel][record * blocks.packed_bytes + offset].store(lane * size, cell)


def _shifted(word: Vec, shift: int) -> Vec:
    return word << shift if shift >= 0 else word.shift_right(-shift)


def quantize(
    b: Builder, element: Element, matrix: View, values: View, scales: View, zero_points: View | None = None
) -> None:
    """Round each group to the nearest codes. A scale is infinite or NaN if no f16 can serve.

    Signed codes span a group's greatest magnitude. Unsigned ones span its range, with a zero point.
    """
    per_word = 32 // element.bits
    for panel, lane, rows in _vectors_of_rows(b, "quantize weights", matrix, values):
        group = scratch(b, "group", GROUP, b.lanes)
        for first, count in b.tiles(matrix.shape[1], GROUP):
            scale, zero = _factors(b, element, [row.after(first) for row in rows], count, group)
            scales[panel][first // GROUP].store(lane, scale)
            if zero_points:
                zero_points[panel][first // GROUP].store(lane, zero)
            inverse, words = 1 / scale, values[panel].after(first // per_word)
            with b.loop(0, b.min(GROUP // per_word, words.shape[0])) as word:
                inputs = [group[word * per_word + i].load(0) * inverse + zero for i in range(per_word)]
                words[word].store(lane, _word(inputs, element))


def _factors(b: Builder, element: Element, rows: list[View], count: Size, group: View) -> tuple[Vec, Vec]:
    """Transposes the rows' next inputs into `group`, and gives their scales and zero points."""
    low, high, poison = (Variable(b.splat(0)) for _ in range(3))
    with b.loop(0, ceil_div(GROUP, b.lanes)) as step:
        at, part = step * b.lanes, b.lanes if isinstance(count, int) else count - step * b.lanes
        for i, column in enumerate(transpose([row.load(at, part) for row in rows])):
            group[at + i].store(0, column)
            low.value, high.value = column.min(low.value), column.max(high.value)
            poison.value = column.fma(0, poison.value)
    span = high.value - low.value if element.kind == "unsigned" else high.value.max(0 - low.value)
    most = element.limits[1]
    # Codes are chosen for the scale as it is stored.
    scale = ((span / most).max(_SMALLEST_HALF) + poison.value).to(F16).to(F32)
    if element.kind == "signed":
        return scale, b.splat(0)
    return scale, (ROUNDER - low.value / scale - ROUNDER).min(most)


def _word(inputs: list[Vec], element: Element) -> Vec:
    low, high = element.limits
    codes = [(value.max(low).min(high) + ROUNDER).bits_as(I32) & (2**element.bits - 1) for value in inputs]
    places = [8 * (i % QUAD) + quad_place(i // QUAD, element.bits)[1] for i in range(len(codes))]
    return reduce(Vec.__or__, (code << place for code, place in zip(codes, places)))


def dequantize(b: Builder, weights: PanelWeights, out: View, threads: int) -> None:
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


def gather_rows(b: Builder, weights: PanelWeights, ids: Rows, count: Size, out: Rows, threads: int) -> None:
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
