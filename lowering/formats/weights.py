"""The weights of a product, as the microkernel loads them: where the caller keeps them, or packed."""

from __future__ import annotations

from dataclasses import dataclass, replace

from shapewise.dialects.elements import F32, I8, I32, Element
from shapewise.dialects.panels import Panels
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, identical
from shapewise.lowering.loops.staging import columns_of
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View

_BYTES_AHEAD = 2048


@dataclass(frozen=True)
class DenseWeights:
    matrix: View
    """[N, K], with any strides."""
    gain = 1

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
class PackedWeights:
    layout: Panels
    element: Element
    values: View
    """[panel, word, lane]"""
    scales: View | None = None
    """[panel, block, lane]"""
    zero_points: View | None = None

    def expert(self, index: Size) -> PackedWeights:
        return replace(self, values=self.values[index], scales=self.scales and self.scales[index])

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
    def gain(self) -> int:
        """The power of two that `decode` leaves in its values."""
        return 2 ** (32 - self.element.bits) if self.element.kind == "signed" else 1

    def _line(self, stored: View, column: Size, step: Size) -> tuple[View, Size]:
        """A panel past the last repeats the last."""
        return stored[stored.b.min(column // self.width, self.layout.count - 1), step], column % self.width

    def word(self, column: Size, index: Size, *, is_streamed: bool = False) -> Vec:
        """What is stored for adjacent outputs, at one step of the stream."""
        line, lane = self._line(self.values, column, index)
        if is_streamed and line.starts_line(index * self.width + lane):
            line.prefetch(lane + _BYTES_AHEAD // line.element.size)
        return line.raw(lane)

    def prefetch(self, column: Size, k: Size, step: Size, offset: int) -> None:
        per_word, panel = self.layout.per_word, column // self.width
        for lane in range(0, self.width, self.values.b.lanes) if offset % per_word == 0 else ():
            if self.values.starts_line(at := offset // per_word * self.width + lane):
                self.values[panel, 0].prefetch(k * (self.width // per_word) + at, level=2)

    def decode(self, word: Vec, position: int) -> Vec:
        """One of the values that share a word, as f32, times `gain`.

        A signed value moves to the top of its lane. That takes one shuffle, and sign extension two shifts.
        """
        if self.layout.per_word == 1:
            return word.to(F32)
        is_signed, is_high = self.element.kind == "signed", position >= 4
        if self.element.bits == 4 and is_signed:
            word = (word if is_high else word << 4) & 0xF0F0F0F0
        elif self.element.bits == 4:
            word = word.shift_right(4 * is_high) & 0x0F0F0F0F
        source, place, size = position % 4, 3 * is_signed, 4 * word.lanes
        picks = [byte - place + source if byte % 4 == place else size for byte in range(size)]
        return word.bits_as(I8).shuffle(picks, word.like(0).bits_as(I8)).bits_as(I32).to(F32)

    def scale(self, column: Size, block: Size) -> Vec | None:
        return self._factor(self.scales, column, block) if self.scales else None

    def zero_point(self, column: Size, block: Size, gain: int = 1) -> Vec | None:
        return self._factor(self.zero_points, column, block) * gain if self.zero_points else None

    def _factor(self, factors: View, column: Size, block: Size) -> Vec:
        line, lane = self._line(factors, column, block)
        return line.load(lane)

    def stage(self, b: Builder, column: Size, start: Size, depth: Size, panel: View) -> None:
        """Write the dequantized f32 panel [depth, width] that starts at (column, start)."""
        per_word, lanes = self.layout.per_word, range(0, self.width, b.lanes)
        block = self.layout.block if self.layout.group else depth
        with b.loop(0, depth, block) if self.layout.group else b.loop(0, 1) as first:
            number = (start + first) // block if self.layout.group else 0
            scales = [(self.scale(column + lane, number) or b.splat(1)) * (1 / self.gain) for lane in lanes]
            zero_points = [self.zero_point(column + lane, number, self.gain) for lane in lanes]
            for index in b.unrolled(block // per_word, 2 if per_word == 1 else 1):
                for lane, scale, zero_point in zip(lanes, scales, zero_points):
                    word = self.word(column + lane, (start + first) // per_word + index)
                    for position in range(per_word):
                        value = self.decode(word, position)
                        value = value - zero_point if zero_point else value
                        value = value * scale if self.layout.group else value
                        panel[first + index * per_word + position].store(lane, value)


Weights = DenseWeights | PackedWeights
