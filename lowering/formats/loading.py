"""Kernels that turn a matrix from a file into panels. Its sizes are dynamic, so each is compiled once."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from shapewise.dialects.elements import F16, F32, I8, I32, U4, U8, U16, Element
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import MAX_THREADS
from shapewise.lowering.formats.blocks import Blocks
from shapewise.lowering.formats.format import QUAD, quad_place
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.elementary import ROUNDER
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.lanes import transpose
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View

GROUP = 32
"""The inputs that share a scale, in weights that are quantized here."""
_WORK_PER_VALUE = 16
_SMALLEST_HALF = 2.0**-24
_UNSIGNED = {1: U8, 2: U16, 4: I32}


class Scheme(NamedTuple):
    """Signed values span a group's greatest magnitude. Unsigned ones span its range, with a zero point."""

    element: Element

    @property
    def has_zero_points(self) -> bool:
        return self.element.kind == "unsigned"


SCHEMES = {"int8": Scheme(I8), "int4": Scheme(U4)}


def _vectors_of_rows(
    b: Builder, kernel: str, matrix: View, out: View
) -> Iterator[tuple[Size, Size, list[View]]]:
    """(panel, lane, rows) for each vector of outputs."""
    (columns, length), width = matrix.shape, b.target.panel_width
    with (
        b.parallel(kernel, out.shape[:1], MAX_THREADS, length * width * _WORK_PER_VALUE) as (panel,),
        b.loop(0, width, b.lanes) as lane,
    ):
        yield panel, lane, [matrix[b.min(panel * width + lane + i, columns - 1)] for i in range(b.lanes)]


def repack(b: Builder, blocks: Blocks, matrix: View, out: View) -> None:
    """What `Blocks.pack` does."""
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
                out[panel, record * blocks.packed_bytes + offset].store(lane * size, cell)


def _shifted(word: Vec, shift: int) -> Vec:
    return word << shift if shift >= 0 else word.shift_right(-shift)


def quantize(
    b: Builder, scheme: Scheme, matrix: View, values: View, scales: View, zero_points: View | None = None
) -> None:
    """Round each group to the nearest codes. A scale is infinite or NaN if no f16 can serve."""
    per_word = 32 // scheme.element.bits
    for panel, lane, rows in _vectors_of_rows(b, "quantize weights", matrix, values):
        group = scratch(b, "group", GROUP, b.lanes)
        for first, count in b.tiles(matrix.shape[1], GROUP):
            scale, zero = _factors(b, scheme, [row.after(first) for row in rows], count, group)
            scales[panel, first // GROUP].store(lane, scale)
            if zero_points:
                zero_points[panel, first // GROUP].store(lane, zero)
            inverse, words = 1 / scale, values[panel].after(first // per_word)
            with b.loop(0, b.min(GROUP // per_word, words.shape[0])) as word:
                inputs = [group[word * per_word + i].load(0) * inverse + zero for i in range(per_word)]
                words[word].store(lane, _word(inputs, scheme.element))


def _factors(b: Builder, scheme: Scheme, rows: list[View], count: Size, group: View) -> tuple[Vec, Vec]:
    """Transposes the rows' next inputs into `group`, and gives their scales and zero points."""
    low, high, poison = (Variable(b.splat(0)) for _ in range(3))
    with b.loop(0, ceil_div(GROUP, b.lanes)) as step:
        at, part = step * b.lanes, b.lanes if isinstance(count, int) else count - step * b.lanes
        for i, column in enumerate(transpose([row.load(at, part) for row in rows])):
            group[at + i].store(0, column)
            low.value, high.value = column.min(low.value), column.max(high.value)
            poison.value = column.fma(0, poison.value)
    span = high.value - low.value if scheme.has_zero_points else high.value.max(0 - low.value)
    most = scheme.element.limits[1]
    # Codes are chosen for the scale as it is stored.
    scale = ((span / most).max(_SMALLEST_HALF) + poison.value).to(F16).to(F32)
    if not scheme.has_zero_points:
        return scale, b.splat(0)
    return scale, (ROUNDER - low.value / scale - ROUNDER).min(most)


def _word(inputs: list[Vec], element: Element) -> Vec:
    low, high = element.limits
    codes = [(value.max(low).min(high) + ROUNDER).bits_as(I32) & (2**element.bits - 1) for value in inputs]
    places = [8 * (i % QUAD) + quad_place(i // QUAD, element.bits)[1] for i in range(len(codes))]
    return reduce(Vec.__or__, (code << place for code, place in zip(codes, places)))
