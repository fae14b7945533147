"""The ops that read and write memory."""

from typing import ClassVar

from xdsl.dialects.builtin import IntegerAttr
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect

from shapewise.dialects.elements import (
    element_of,
    stored_as,
)
from shapewise.dialects.options import integer_from, option
from shapewise.dialects.simd.base import INDEX_TYPES, SimdOp, lanes_of, parse_value


class AccessOp(SimdOp):
    """`simd.op %buffer[%index + offset], %more...`; the constant offset is added in 64 bits."""

    @property
    def offset(self) -> int:
        attribute = self.attributes.get("offset")
        return attribute.value.data if isinstance(attribute, IntegerAttr) else 0

    def is_valid(self) -> bool:
        data = [value for value in (*self.results, *self.operands[2:3]) if lanes_of(value)]
        stored = stored_as(element_of(self.operands[0]))
        if data:
            return element_of(data[0]) is stored
        scalars = (*self.result_types, *self.operand_types[2:3])
        return not scalars or (not stored.is_float and scalars[0] in INDEX_TYPES)

    @classmethod
    def parse_operands(cls, parser: Parser) -> tuple[list[SSAValue], dict[str, Attribute]]:
        operands = [parse_value(parser)]
        with parser.in_square_brackets():
            operands.append(parse_value(parser))
            offset = parser.parse_integer() if parser.parse_optional_punctuation("+") else 0
        while parser.parse_optional_punctuation(","):
            operands.append(parse_value(parser))
        return operands, {"offset": IntegerAttr(offset, 64)} if offset else {}

    def print_operands(self, printer: Printer) -> None:
        printer.print_ssa_value(self.operands[0])
        with printer.in_square_brackets():
            printer.print_ssa_value(self.operands[1])
            printer.print_string(f" + {self.offset}" if self.offset else "")
        for operand in self.operands[2:]:
            printer.print_string(", ")
            printer.print_ssa_value(operand)


@irdl_op_definition
class LoadOp(AccessOp):
    """Reads adjacent elements as a vector, or one integer as an index (a ui64 saturates)."""

    name = "simd.load"
    TAKES: ClassVar = "mi"
    GIVES: ClassVar = "*"
    traits = traits_def(MemoryReadEffect())


@irdl_op_definition
class LoadSplatOp(AccessOp):
    """Reads one element into every lane."""

    name = "simd.load_splat"
    TAKES: ClassVar = "mi"
    traits = traits_def(MemoryReadEffect())


@irdl_op_definition
class GatherOp(AccessOp):
    """Takes a count and a stride. Reads the first `count` lanes, `stride` apart; the others are zero."""

    name = "simd.gather"
    TAKES: ClassVar = "miii"
    traits = traits_def(MemoryReadEffect())


@irdl_op_definition
class StoreOp(AccessOp):
    """Writes a vector to adjacent elements, or an index to one integer."""

    name = "simd.store"
    TAKES: ClassVar = "mi*"
    GIVES: ClassVar = ""
    traits = traits_def(MemoryWriteEffect())


@irdl_op_definition
class ScatterOp(AccessOp):
    """Takes a vector, a count and a stride. Writes the first `count` lanes, `stride` apart."""

    name = "simd.scatter"
    TAKES: ClassVar = "mivii"
    GIVES: ClassVar = ""
    traits = traits_def(MemoryWriteEffect())


@irdl_op_definition
class PrefetchOp(AccessOp):
    """Hints at a later read, into cache `level` 1 or 2. It may point anywhere."""

    name = "simd.prefetch"
    TAKES: ClassVar = "mi"
    GIVES: ClassVar = ""
    level = option("level", integer_from(1), 1)

    def is_valid(self) -> bool:
        return self.level in (1, 2)
