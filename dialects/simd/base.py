"""The syntax and the verifier that all `simd` ops share."""

from typing import ClassVar, Self

from xdsl.dialects import builtin
from xdsl.dialects.builtin import MemRefType, VectorType
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import Pure

from shapewise.dialects.base import OpError
from shapewise.dialects.errors import ShapewiseError, location_of

INDEX_TYPES = (builtin.i32, builtin.i64)
MAX_LANES = 64


def lanes_of(value: SSAValue) -> int:
    """How many lanes a vector has; 0 for anything else."""
    return value.type.get_shape()[0] if isinstance(value.type, VectorType) else 0


def _is_kind(ir_type: Attribute, kind: str) -> bool:
    if kind == "v":
        return (
            isinstance(ir_type, VectorType) and len(s := ir_type.get_shape()) == 1 and 1 <= s[0] <= MAX_LANES
        )
    kinds = {"m": isinstance(ir_type, MemRefType), "i": ir_type in INDEX_TYPES, "b": ir_type == builtin.i1}
    return kinds.get(kind, True)


def parse_value(parser: Parser) -> SSAValue:
    """An operand without its type, so it must be defined already."""
    operand = parser.parse_unresolved_operand()
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error(f"{operand.span.text} is used before it is defined", operand.span)
    return values[operand.index]


class SimdOp(IRDLOperation):
    """`simd.op %a, %b {attributes} : result type`"""

    TAKES: ClassVar[str] = ""
    """A letter an operand: vector, memref, index, boolean, or `*` for anything."""
    GIVES: ClassVar[str] = "v"

    inputs = var_operand_def()
    outputs = var_result_def()

    def operand_kinds(self) -> str:
        return self.TAKES

    def is_valid(self) -> bool:
        return True

    def verify_(self) -> None:
        kinds = self.operand_kinds()
        types = (*self.operand_types, *self.result_types)
        try:
            counts_match = len(self.operands) == len(kinds) and len(self.results) == len(self.GIVES)
            if not (counts_match and all(map(_is_kind, types, kinds + self.GIVES)) and self.is_valid()):
                raise ShapewiseError(f"invalid for ({', '.join(map(str, types))}). {self.__doc__}")
        except ShapewiseError as error:
            raise OpError(f"{self.name}: {error.message}", location_of(self)) from None

    @classmethod
    def parse_operands(cls, parser: Parser) -> tuple[list[SSAValue], dict[str, Attribute]]:
        if not cls.TAKES:
            return [], {}
        return parser.parse_comma_separated_list(parser.Delimiter.NONE, lambda: parse_value(parser)), {}

    def print_operands(self, printer: Printer) -> None:
        printer.print_list(self.operands, printer.print_ssa_value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands, attributes = cls.parse_operands(parser)
        attributes |= parser.parse_optional_attr_dict()
        types = [parser.parse_type()] if parser.parse_optional_punctuation(":") else []
        return cls.create(operands=operands, result_types=types, attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" " * bool(self.operands))
        self.print_operands(printer)
        printer.print_op_attributes(self.attributes, reserved_attr_names=("offset",))
        for result in self.results:
            printer.print_string(" : ")
            printer.print_attribute(result.type)


class PureOp(SimdOp):
    traits = traits_def(Pure())
