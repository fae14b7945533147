"""The weights of a product, as the microkernel loads them: where the caller keeps them, or packed."""

from __future__ import annotations

from dataclasses import dataclass, replace

from shapewise.dialects.elements import F32, Element
from shapewise.dialects.panels import Panels
from shapewise.lowering.builder import Builder
from shapewise.lowering.indices import Size, identical
from shapewise.lowering.kernels.staging import columns_of
from shapewise.lowering.vectors import Vec
from shapewise.lowering.views import View

_ROWS_AHEAD = 16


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
        by_input = self.matrix.transposed
        if by_input[k].starts_line(column):
            by_input[k + _ROWS_AHEAD].prefetch(column)
        return by_input[k].load(column, self.columns - column)

    def stage(self, b: Builder, column: Size, start: Size, depth: Size, panel: View) -> None:
        """Write the f32 panel [depth, width] that starts at (column, start)."""
        if not self.runs_along_depth:
            with b.loop(0, depth) as k:
                for lane in range(0, self.width, b.lanes):
                    panel[k].store(lane, self.load(column + lane, start + k))
            return
        with b.loop(0, self.width, b.lanes) as lane:
            rows = [self.row(column + lane + i).after(start) for i in range(b.lanes)]
            for k, vector in columns_of(b, rows, depth):
                panel[k].store(lane, vector)


@dataclass(frozen=True)
class PackedWeights:
    layout: Panels
    element: Element
    values: View
    """[panel, word, lane]"""
    scales: View | None = None
    """[panel, block, lane]"""
    zero_points: View | None = None
    ahead: Size = 0
    """How many stored elements ahead to prefetch."""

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

    def _line(self, stored: View, column: Size, step: Size) -> tuple[View, Size]:
        """A panel past the last repeats the last."""
        return stored[stored.b.min(column // self.width, self.layout.count - 1), step], column % self.width

    def word(self, column: Size, index: Size) -> Vec:
        """What is stored for adjacent outputs, at one step of the stream."""
        line, lane = self._line(self.values, column, index)
        if line.starts_line(index * self.width + lane):
            line.prefetch(lane + self.ahead)
        return line.raw(lane)

    def decode(self, word: Vec, position: int) -> Vec:
        """One of the values that share a word, as f32."""
        if self.layout.per_word == 1:
            return word.to(F32)
        bits = self.element.bits
        low_bit = 8 * (position % 4) + 4 * (position // 4)
        if self.element.kind == "signed":
            return (word << 32 - bits - low_bit).shift_right(32 - bits, signed=True).to(F32)
        value = word.shift_right(low_bit)
        return (value if low_bit + bits == 32 else value & 2**bits - 1).to(F32)

    def scale(self, column: Size, block: Size) -> Vec | None:
        return self.scales and self._factor(self.scales, column, block)

    def zero_point(self, column: Size, block: Size) -> Vec | None:
        return self.zero_points and self._factor(self.zero_points, column, block)

    def _factor(self, factors: View, column: Size, block: Size) -> Vec:
        line, lane = self._line(factors, column, block)
        return line.load(lane)

    def stage(self, b: Builder, column: Size, start: Size, depth: Size, panel: View) -> None:
        """Write the dequantized f32 panel [depth, width] that starts at (column, start)."""
        per_word, lanes = self.layout.per_word, range(0, self.width, b.lanes)
        block = self.layout.block if self.layout.group else depth
        with b.loop(0, depth, block) if self.layout.group else b.loop(0, 1) as first:
            number = (start + first) // block if self.layout.group else 0
            factors = [
                (self.scale(column + lane, number), self.zero_point(column + lane, number)) for lane in lanes
            ]
            for index in b.unrolled(block // per_word, 2 if per_word == 1 else 1):
                for lane, (scale, zero_point) in zip(lanes, factors):
                    word = self.word(column + lane, (start + first) // per_word + index)
                    for position in range(per_word):
                        value = self.decode(word, position)
                        value = value - zero_point if zero_point else value
                        panel[first + index * per_word + position].store(
                            lane, value * scale if scale else value
                        )


Weights = DenseWeights | PackedWeights
