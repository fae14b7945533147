"""The type of a tile. Its axes have names, so operands broadcast by name and nothing is ever transposed."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from xdsl.dialects.builtin import DYNAMIC_INDEX, ShapedType
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from shapewise.dialects.tile.formulas import SUBSCRIPT, Call, Formula, Index


class Axis(NamedTuple):
    name: str
    """That of the range which says where the tile lies along it, and how much of it is valid."""
    bound: int | None
    """The most that is valid. A tile with an axis that has none cannot be held."""

    def __str__(self) -> str:
        return f"{self.name}: {self.bound or '?'}"


@irdl_attr_definition
class TileType(Data[tuple[tuple[Axis, ...], Attribute]], TypeAttribute, ShapedType):
    """`!tile.of<key: 96, row: 48, f32>`. If it is held, it lies row-major in the task's scratch."""

    name = "tile.of"

    @classmethod
    def of(cls, axes: Iterable[Axis], element_type: Attribute) -> Self:
        return cls((tuple(axes), element_type))

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.data[0]

    @property
    def element_type(self) -> Attribute:
        return self.data[1]

    def get_num_dims(self) -> int:
        return len(self.axes)

    def get_shape(self) -> tuple[int, ...]:
        return tuple(axis.bound or DYNAMIC_INDEX for axis in self.axes)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[tuple[Axis, ...], Attribute]:
        axes = []
        with parser.in_angle_brackets():
            while (element := parser.parse_optional_type()) is None:
                name = parser.parse_identifier()
                parser.parse_punctuation(":")
                bound = None if parser.parse_optional_punctuation("?") else parser.parse_integer()
                if bound is not None and bound < 1:
                    parser.raise_error("an axis has a positive bound, or ?")
                parser.parse_punctuation(",")
                axes.append(Axis(name, bound))
        return tuple(axes), element

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{''.join(f'{axis}, ' for axis in self.axes)}{self.element_type}>")


def axes_of(value: SSAValue) -> tuple[Axis, ...]:
    return value.type.axes if isinstance(value.type, TileType) else ()


def names_of(value: SSAValue) -> tuple[str, ...]:
    return tuple(axis.name for axis in axes_of(value))


def free_axes(index: Index) -> list[Axis]:
    """Those along which a formula varies, in the order of their first use."""
    found: list[Axis] = []
    for atom in index.terms if isinstance(index, Formula) else ():
        if not isinstance(atom, Call):
            found += axes_of(atom)
        elif atom.name not in ("first", "end"):
            indices = atom.arguments[1:] if atom.name == SUBSCRIPT else atom.arguments
            found += (axis for x in indices for axis in free_axes(x))
    return list(dict.fromkeys(found))
