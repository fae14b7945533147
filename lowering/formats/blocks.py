"""Weights that a file keeps as records, each with the codes and factors of some inputs of one output.

A format says where each bit lies in such a record. Packing only moves those bits: into a header of
whole fields, and then the planes of each block's codes. All that a panel needs is then in one stream.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from shapewise.dialects.elements import F32, I32, U8, Array, Element
from shapewise.dialects.panels import OWN_FORMATS, Panels, ceil_div
from shapewise.lowering.formats.format import QUAD, Factors, Format, Multiples, Stored, quad_place
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.vectors import Vec

Bits: TypeAlias = list[int]
"""Where the bits of a number lie in a record, lowest first."""


def bits(byte: int, first: int = 0, count: int = 8) -> Bits:
    return list(range(8 * byte + first, 8 * byte + first + count))


class Field(NamedTuple):
    element: Element
    places: Sequence[Bits]
    """One for the whole record, or one for each of its blocks."""


class Cell(NamedTuple):
    """One number of a packed record. Those of a panel's outputs lie side by side."""

    offset: int
    size: int
    moves: Mapping[tuple[int, int], int]
    """By (32-bit word of the file's record, shift to the left), the bits of the cell that this yields."""


class Blocks(Format):
    element = U8
    block = 32
    """The inputs that share a scale."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return type(self).__name__

    def __repr__(self) -> str:
        """It is part of the keys of compiled code."""
        return f"{self.name} {OWN_FORMATS[self.name].digest}" if self.name in OWN_FORMATS else self.name

    @property
    @abstractmethod
    def inputs(self) -> int:
        """How many a record has."""

    @abstractmethod
    def fields(self) -> Mapping[str, Field]:
        """What a record holds beside its codes."""

    @abstractmethod
    def code_bits(self, i: int) -> Bits:
        """Those of the record's i-th input."""

    def meaning(self, **fields: Vec) -> Factors:
        """The factors of a block, given its fields: floats as f32, and integers as i32."""
        return Factors(fields["scale"], self.zero, fields.get("minimum"))

    @cached_property
    def file_bytes(self) -> int:
        header = sum(len(place) for field in self.fields().values() for place in field.places)
        return (header + self.inputs * self.bits) // 8

    @cached_property
    def _header_bytes(self) -> int:
        return sum(field.element.size * len(field.places) for field in self.fields().values())

    @property
    def packed_bytes(self) -> int:
        return self._header_bytes + self.inputs * self.bits // 8

    @property
    def bytes_per_weight(self) -> Fraction:
        return Fraction(self.packed_bytes, self.inputs)

    @property
    def span(self) -> int:
        """The inputs whose planes lie together: a block, or as many as fill a word of the narrowest plane."""
        return max(self.block, I32.bits // min(self.planes))

    def layout(self, width: int, columns: int, depth: int, group: int | None = None) -> Panels:
        row_bytes = ceil_div(depth, self.inputs) * self.packed_bytes
        return Panels(
            "weights", width, columns, depth, group=self.block, format=self.name, row_bytes=row_bytes
        )

    @cached_property
    def cells(self) -> list[Cell]:
        cells, offset = [], 0
        for size, sources in self._contents():
            moves: dict[tuple[int, int], int] = defaultdict(int)
            for bit, source in sources.items():
                moves[source // 32, bit - source % 32] |= 1 << bit
            cells.append(Cell(offset, size, moves))
            offset += size
        return cells

    def _contents(self) -> Iterator[tuple[int, dict[int, int]]]:
        """For each cell: its bytes, and the file's bit for each of its own."""
        for field in self.fields().values():
            yield from ((field.element.size, dict(enumerate(place))) for place in field.places)
        for first in range(0, self.inputs, self.span):
            for plane, count in enumerate(self.planes):
                words: dict[int, dict[int, int]] = defaultdict(dict)
                for i in range(self.span):
                    word, shift = quad_place(i // QUAD, count)
                    piece = self.code_bits(first + i)[sum(self.planes[:plane]) :][:count]
                    words[word].update(enumerate(piece, 8 * (i % QUAD) + shift))
                yield from ((I32.size, word) for word in words.values())

    def unpack(self, layout: Panels, panels: Array, shape: Sequence[int]) -> Array:
        records = panels.reshape(len(panels), -1, self.packed_bytes * layout.width)
        words = np.zeros((*records.shape[:2], layout.width, ceil_div(self.file_bytes, 4)), np.uint32)
        for offset, size, moves in self.cells:
            stored = records[..., offset * layout.width : (offset + size) * layout.width]
            cell = stored.view(f"u{size}").astype(np.uint32)
            for (word, shift), mask in moves.items():
                words[..., word] |= (cell & mask) >> shift if shift >= 0 else (cell & mask) << -shift
        return words.view(np.uint8)[..., : self.file_bytes].swapaxes(1, 2).reshape(-1, shape[1])[: shape[0]]

    def word(self, panel: Stored, lane: Size, block: Size, plane: int, index: Size) -> Vec:
        count, blocks = self.planes[plane], self.span // self.block
        number = block // blocks % (self.inputs // self.span)
        start = self._header_bytes + (number * self.bits + sum(self.planes[:plane])) * (self.span // 8)
        first, shift = quad_place(block % blocks * (self.block // QUAD), count)
        word = self._read(panel, lane, block, start + (first + index) * I32.size, I32)
        return word.shift_right(word.like(shift)) if self.block * count < I32.bits else word

    def factors(self, panel: Stored, lane: Size, block: Size) -> Factors:
        return self.meaning(**self.read_fields(panel, lane, block))

    def read_fields(self, panel: Stored, lane: Size, block: Size) -> dict[str, Vec]:
        values, offset = {}, 0
        for name, (element, places) in self.fields().items():
            own = offset + block % len(places) * element.size
            values[name] = self._read(panel, lane, block, own, element).to(F32 if element.is_float else I32)
            offset += element.size * len(places)
        return values

    def _read(self, panel: Stored, lane: Size, block: Size, offset: Size, element: Element) -> Vec:
        cell = panel.values[block // (self.inputs // self.block) * self.packed_bytes + offset]
        return cell.raw(lane * element.size, lanes=cell.b.lanes * element.size).bits_as(element)


class Stepped(Blocks):
    """A K-quant: the factors of its blocks are small whole multiples of their record's."""

    inputs = stepped_inputs = 256

    def multiples(self, **fields: Vec) -> Multiples:
        return Multiples(**fields)

    def meaning(self, **fields: Vec) -> Factors:
        step, steps, drop, drops = self.multiples(**fields)
        return Factors(step * steps.to(F32), self.zero, drop and drops and drop * -1 * drops.to(F32))
