"""Code that stands once and runs many times, on other buffers each time."""

from typing import ClassVar, Self

from xdsl.dialects.builtin import FunctionType, MemRefType
from xdsl.irdl import irdl_op_definition, region_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator

from shapewise.dialects.elements import element_of, stored_as
from shapewise.dialects.errors import location_of
from shapewise.dialects.simd.base import SimdOp


@irdl_op_definition
class RoutineOp(SimdOp):
    """Its body takes memrefs, may use any earlier value, and runs at each `simd.call` of its result."""

    name = "simd.routine"
    GIVES: ClassVar = "*"
    body = region_def("single_block")
    traits = traits_def(NoTerminator())

    def is_valid(self) -> bool:
        types = self.body.block.arg_types
        takes_buffers = all(isinstance(ir_type, MemRefType) for ir_type in types)
        return takes_buffers and self.results[0].type == FunctionType.from_lists(types, [])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        parameters = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parser.parse_argument)
        signature = FunctionType.from_lists([parameter.type for parameter in parameters], [])
        return cls.create(result_types=[signature], regions=[parser.parse_region(parameters)])

    def print(self, printer: Printer) -> None:
        with printer.in_parens():
            printer.print_list(self.body.block.args, printer.print_block_argument)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)


@irdl_op_definition
class CallOp(SimdOp):
    """Takes a routine, and for each of its arguments a memref of any shape that stores the same elements."""

    name = "simd.call"
    TAKES: ClassVar = "*"
    GIVES: ClassVar = ""

    @property
    def routine(self) -> RoutineOp:
        owner = self.operands[0].owner
        assert isinstance(owner, RoutineOp)
        return owner

    def operand_kinds(self) -> str:
        return self.TAKES.ljust(len(self.operands), "m")

    def is_valid(self) -> bool:
        if not isinstance(self.operands[0].owner, RoutineOp):
            return False
        given, wanted = (
            [stored_as(element_of(buffer)) for buffer in buffers]
            for buffers in (self.operands[1:], self.routine.body.block.args)
        )
        return given == wanted

    def relocate(self, location: str) -> str:
        """An op that stands where its routine does is reported where it is called."""
        return location_of(self) if location == location_of(self.routine) else location
