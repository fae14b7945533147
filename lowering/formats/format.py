"""What every weight format offers, and the one order in which small integers share a word."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple, TypeVar

from shapewise.dialects.elements import Array, Element
from shapewise.dialects.panels import Panels
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View

QUAD = 4
"""A 32-bit lane holds a byte for each of this many inputs, which is what byte dot products want."""
EACH_BYTE = 0x01010101
TABLE_SIZE = 16
"""The entries that one byte shuffle looks up."""
SizeT = TypeVar("SizeT", bound=Size)


def quad_place(quad: SizeT, bits: int) -> tuple[SizeT, SizeT]:
    """(word, shift) of a quad of narrow values. Each keeps its own byte, so one mask yields all four."""
    return quad // (8 // bits), quad % (8 // bits) * bits  # type: ignore[return-value]


def byte_mask(bits: int) -> int:
    return (2**bits - 1) * EACH_BYTE


class Factors(NamedTuple):
    """The weights of one block are `(code - zero) * scale + minimum`, and codes are never negative."""

    scale: Vec
    zero: Vec | int = 0
    minimum: Vec | None = None

    def weight(self, code: Vec) -> Vec:
        """Rounded once. A constant zero times a scale is exact, and no format has it beside a minimum."""
        if isinstance(self.zero, Vec):
            return (code - self.zero) * self.scale
        offset = self.scale * -self.zero if self.zero else self.minimum
        return code.fma(self.scale, offset) if offset else code * self.scale


class Multiples(NamedTuple):
    """A block's scale is `steps` times its record's `step`, and its minimum is `-drops` times `drop`."""

    step: Vec
    steps: Vec
    drop: Vec | None = None
    drops: Vec | None = None


@dataclass(frozen=True)
class Stored:
    """The arrays of packed weights, each [..., panel, step, lane]."""

    layout: Panels
    values: View
    scales: View | None = None
    zero_points: View | None = None

    def __getitem__(self, index: Size) -> Stored:
        """One expert, or one panel."""
        views = {name: view[index] for name, view in vars(self).items() if isinstance(view, View)}
        return replace(self, **views)  # type: ignore[arg-type]


class Format(ABC):
    """Its methods that build code are given one panel, and read the vector of outputs from `lane` on."""

    name: str
    element: Element
    """Of the tensor that holds such weights."""
    planes: tuple[int, ...]
    """A code is cut into pieces of so many bits, lowest first, each in its own words. Floats have none."""
    is_signed = False
    """Whether the planes hold two's complement. Flipping its top bit makes such a number a code."""
    zero = 0
    """The code of a weight of zero, unless each block has its own."""
    table: tuple[int, ...] = ()
    """The code for each number that the planes can hold, if it is not that number."""
    codebook: tuple[float, ...] = ()
    """The float that each code stands for, if the levels are not whole numbers."""
    stepped_inputs = 0
    """Those of a record, if its blocks' factors are `Multiples`."""

    def __repr__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return sum(self.planes) or self.element.bits

    @property
    def largest(self) -> int:
        """The greatest code."""
        return max(self.table, default=2**self.bits - 1)

    @property
    def bytes_per_weight(self) -> Fraction:
        """In the array of values."""
        return Fraction(self.bits, 8)

    @property
    def is_centred(self) -> bool:
        """Whether its factors have no minimum, and a zero in the middle of what `bits` can hold."""
        return bool(self.planes) and 2 * self.zero == 2**self.bits

    @property
    def decode_cost(self) -> float:
        """Beside that of one plane."""
        return 1 + len(self.planes[1:]) / 2 + bool(self.codebook) / 2

    @abstractmethod
    def layout(self, width: int, columns: int, depth: int, group: int | None) -> Panels: ...

    @abstractmethod
    def unpack(self, layout: Panels, panels: Array, shape: Sequence[int]) -> Array:
        """The matrix that all these panels were packed from."""

    @abstractmethod
    def word(self, panel: Stored, lane: Size, block: Size, plane: int, index: Size) -> Vec:
        """One of the words in which a block keeps one plane of its codes."""

    @abstractmethod
    def factors(self, panel: Stored, lane: Size, block: Size) -> Factors: ...
