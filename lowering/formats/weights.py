"""The weights of a product, as the microkernel loads them: where the caller keeps them, or packed."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce
from math import ceil

from shapewise.dialects.elements import F32, I8, I16, I32, U8, Element
from shapewise.dialects.panels import Panels
from shapewise.lowering.formats.blocks import Stepped
from shapewise.lowering.formats.format import (
    QUAD,
    TABLE_SIZE,
    Factors,
    Format,
    Multiples,
    Stored,
    byte_mask,
    quad_place,
)
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, identical, static
from shapewise.lowering.loops.staging import columns_of
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import CACHE_LINE, View


@dataclass(frozen=True)
class DenseWeights:
    matrix: View
    """[N, K], with any strides."""

    @property
    def columns(self) -> Size:
        return self.matrix.shape[0]

    @property
    def depth(self) -> Size:
        return self.matrix.shape[1]

    @property
    def width(self) -> int:
        return self.matrix.b.target.panel_width

    @property
    def runs_along_depth(self) -> bool:
        """Whether vectors are best read along K."""
        return self.matrix.is_unit_stride or not identical(self.matrix.strides[0], 1)

    def row(self, column: Size) -> View:
        """The weights of one output; past the last, the last again."""
        return self.matrix[self.matrix.b.min(column, self.columns - 1)]

    def load(self, column: Size, k: Size) -> Vec:
        """The weights of adjacent outputs for input k."""
        return self.matrix.transposed[k].load(column, self.columns - column)

    def prefetch(self, column: Size, k: Size, step: Size, offset: int) -> None:
        """Fetch part of the panel at `column`, near input k; a block's steps and offsets cover it all."""
        if self.runs_along_depth:
            self.matrix[column + step % self.width + offset].prefetch(k, level=2)
        else:
            self.matrix.transposed[k + offset].prefetch(column + self.width - 1, level=2)

    def stage(self, b: Builder, column: Size, start: Size, depth: Size, panel: View) -> None:
        """Write the f32 panel [depth, width] that starts at (column, start)."""
        if not self.runs_along_depth:
            with b.loop(0, depth) as k:
                for lane in range(0, self.width, b.lanes):
                    panel[k].store(lane, self.load(column + lane, start + k))
            return
        with b.loop(0, self.width, b.lanes) as first:
            rows = [self.row(column + first + i).after(start) for i in range(b.lanes)]
            for k, vector in columns_of(b, rows, depth):
                panel[k].store(first, vector)


@dataclass(frozen=True)
class PanelWeights:
    """A `column` names the vector of outputs from there on. A panel past the last repeats the last."""

    format: Format
    stored: Stored

    def expert(self, index: Size) -> PanelWeights:
        return replace(self, stored=self.stored[index])

    @property
    def layout(self) -> Panels:
        return self.stored.layout

    @property
    def element(self) -> Element:
        return self.format.element

    @property
    def columns(self) -> int:
        return self.layout.columns

    @property
    def depth(self) -> int:
        return self.layout.padded_depth

    @property
    def width(self) -> int:
        return self.layout.width

    @property
    def is_plain_f32(self) -> bool:
        return self.element is F32 and not self.layout.group

    @property
    def inputs_per_word(self) -> int:
        """In the widest plane of the codes; one for floats."""
        return 32 // max(self.format.planes, default=32)

    def _panel(self, column: Size) -> Stored:
        return self.stored[self.stored.values.b.min(column // self.width, self.layout.count - 1)]

    def word(self, column: Size, k: Size) -> Vec:
        """Float weights as they are stored."""
        return self._panel(column).values[k].raw(column % self.width)

    def factors(self, column: Size, block: Size) -> Factors:
        return self.format.factors(self._panel(column), column % self.width, block)

    def multiples(self, column: Size, block: Size) -> Multiples:
        chosen = self.format
        assert isinstance(chosen, Stepped)
        return chosen.multiples(**chosen.read_fields(self._panel(column), column % self.width, block))

    def quads(self, column: Size, block: Size, signed: bool = False) -> Callable[[Size], Vec]:
        """Gives each quad of a block's codes. They must be asked for in order, whole words to a loop step.

        If `signed`, each lies at the top of its byte, less the middle of that byte's range.
        """
        panel, planes, words = self._panel(column), self.format.planes, {}
        table = [code ^ 0x80 if signed else code for code in self.format.table]
        signed = signed and not table

        def piece(quad: Size, plane: int) -> Vec:
            bits, low = planes[plane], sum(planes[:plane]) + signed * (8 - sum(planes))
            index, shift = quad_place(quad, bits)
            if not isinstance(shift, int) or not shift:
                words[plane] = self.format.word(panel, column % self.width, block, plane, index)
                if signed != self.format.is_signed and plane == len(planes) - 1:
                    words[plane] ^= sum(1 << top for top in range(bits - 1, I32.bits, bits))
            word = words[plane]
            if not isinstance(shift, int):
                word, shift = word.shift_right(word.like(shift)), 0
            moved = word.shift_right(shift - low) if shift > low else word << low - shift
            return moved & byte_mask(bits) << low if bits < 8 else moved

        def codes(quad: Size) -> Vec:
            stored = reduce(Vec.__or__, (piece(quad, plane) for plane in range(len(planes))))
            return _looked_up(stored.bits_as(U8), table).bits_as(I32) if table else stored

        return codes

    def codes(self, column: Size, block: Size, signed: bool = False) -> Callable[[Size], Vec]:
        """Gives each code as f32, in order; if `signed`, from the top of its lane. A float is its own."""
        if not self.format.planes:
            return lambda k: self.word(column, block * self.layout.block + k).to(F32)
        quads, current = self.quads(column, block, signed), {}

        def code(k: Size) -> Vec:
            if not (position := static(k % QUAD)):
                current["quad"] = quads(k // QUAD)
            if self.format.codebook:
                return _level_of(current["quad"], position, self.format.codebook)
            return _byte_of(current["quad"], position, signed * (QUAD - 1)).to(F32)

        return code

    def stream(self, column: Size, k: Size, count: int, ahead: int = 0) -> None:
        """Prefetch the values of `count` inputs of a panel, `ahead` bytes after those of input k.

        They stop at L2, which can wait for many more lines at once than L1 can.
        """
        values = self.stored.values[column // self.width, 0]
        rate, size = self.format.bytes_per_weight * self.width, values.element.size
        for at in range(0, ceil(rate * count), CACHE_LINE):
            values.prefetch(_times(k, rate / size) + (ahead + at) // size, level=2)

    def stream_factors(self, column: Size, block: Size, ahead: int = 0) -> None:
        """Prefetch those that are not among the values: of the block whose values are `ahead` bytes on."""
        for factors in filter(None, (self.stored.scales, self.stored.zero_points)):
            later = ceil(ahead / (self.format.bytes_per_weight * self.width * self.layout.block))
            factors[column // self.width, block + later].prefetch(0, level=2)

    def prefetch(self, column: Size, k: Size, step: Size, offset: int) -> None:
        """As that of `DenseWeights`."""
        if offset % max(1, CACHE_LINE // (self.format.bytes_per_weight * self.width)) == 0:
            self.stream(column, k + offset, 1)

    def stage(self, b: Builder, column: Size, start: Size, depth: Size, panel: View) -> None:
        """Write the dequantized f32 panel [depth, width] that starts at (column, start)."""
        lanes = range(0, self.width, b.lanes)
        if not self.layout.group:
            for k in b.unrolled(depth, 2):
                for lane in lanes:
                    panel[k].store(lane, self.word(column + lane, start + k))
            return
        with b.loop(0, depth, self.layout.block) as first:
            block = (start + first) // self.layout.block
            readers = [
                (lane, self.factors(column + lane, block), self.codes(column + lane, block)) for lane in lanes
            ]
            for k in b.unrolled(self.layout.block, max(2, self.inputs_per_word)):
                for lane, factors, code in readers:
                    panel[first + k].store(lane, factors.weight(code(k)))


def _byte_of(quad: Vec, position: int, place: int) -> Vec:
    """One byte of each lane, moved to another place in it, and zeros. That takes one shuffle."""
    size = QUAD * quad.lanes
    picks = [byte - place + position if byte % QUAD == place else size for byte in range(size)]
    return quad.bits_as(I8).shuffle(picks, quad.like(0).bits_as(I8)).bits_as(I32)


def _level_of(quad: Vec, position: int, codebook: Sequence[float]) -> Vec:
    """The float for one code of each lane. The four positions share most of these shuffles.

    Each 16 bytes are first sorted by position. Four tables then give a byte of each float, and two
    rounds of interleaving put those side by side.
    """
    order = [at // 16 * 16 + at % QUAD * QUAD + at % 16 // QUAD for at in range(QUAD * quad.lanes)]
    codes, levels = quad.bits_as(U8).shuffle(order), struct.pack(f"<{len(codebook)}f", *codebook)
    parts = [_looked_up(codes, levels[byte::QUAD]) for byte in range(QUAD)]
    low, high = (_interleaved(parts[i], parts[i + 1], position // 2).bits_as(I16) for i in (0, 2))
    return _interleaved(low, high, position % 2).bits_as(F32)


def _looked_up(codes: Vec, table: Sequence[int]) -> Vec:
    return codes.look_up([*table, *[0] * (TABLE_SIZE - len(table))])


def _interleaved(even: Vec, odd: Vec, half: int) -> Vec:
    """The lanes of the first or second half of each 16 bytes, from the two in turn."""
    count = 16 // even.element.size
    places = (at - at % count + (half * count + at % count) // 2 for at in range(even.lanes))
    return even.shuffle([place + at % 2 * even.lanes for at, place in enumerate(places)], odd)


def _times(size: Size, factor: Fraction) -> Size:
    return size * factor.numerator // factor.denominator


Weights = DenseWeights | PanelWeights
