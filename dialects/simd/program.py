"""The ops that give a program its frame: sizes, constants, checks and kernels."""

from typing import ClassVar, Self

from xdsl.irdl import (
    irdl_op_definition,
    region_def,
    traits_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoTerminator

from shapewise.dialects.elements import (
    element_of,
)
from shapewise.dialects.options import integer_from, one_of, option
from shapewise.dialects.plan import MAX_THREADS
from shapewise.dialects.simd.base import PureOp, SimdOp, parse_value
from shapewise.dialects.sizes import shape_of

MAX_REPORTED = 4


class ExtentOp(PureOp):
    TAKES: ClassVar = "m"
    GIVES: ClassVar = "i"
    axis = option("axis", integer_from(0), None)

    def is_valid(self) -> bool:
        return self.axis in range(len(shape_of(self.operands[0].type)))


@irdl_op_definition
class DimOp(ExtentOp):
    """The size of an argument on `axis`."""

    name = "simd.dim"


@irdl_op_definition
class StrideOp(ExtentOp):
    """The stride of an argument on `axis`, in elements. It may be zero or negative."""

    name = "simd.stride"


@irdl_op_definition
class DataOp(PureOp):
    """A constant buffer of static shape, whose bytes are given in `hex`."""

    name = "simd.data"
    GIVES: ClassVar = "m"
    hex = option("hex", one_of(), "")

    def is_valid(self) -> bool:
        digits = 2 * element_of(self.results[0]).size
        for size in shape_of(self.results[0].type):
            digits *= size
        return len(self.hex) == digits and not self.hex.strip("0123456789abcdef")


@irdl_op_definition
class CheckOp(SimdOp):
    """Ends the call with `message` unless its i1 operand holds; up to four indices fill the `{}`s."""

    name = "simd.check"
    TAKES: ClassVar = "b"
    GIVES: ClassVar = ""
    message = option("message", one_of(), "")

    def operand_kinds(self) -> str:
        return self.TAKES.ljust(len(self.operands), "i")

    def is_valid(self) -> bool:
        return self.message.count("{}") == len(self.operands) - 1 <= MAX_REPORTED


@irdl_op_definition
class ParallelOp(SimdOp):
    """Takes a count and a grain. Up to `threads` run its body for each task, claiming `grain` at a time."""

    name = "simd.parallel"
    TAKES: ClassVar = "ii"
    GIVES: ClassVar = ""
    body = region_def("single_block")
    threads = option("threads", integer_from(1), 1)
    kernel = option("kernel", one_of(), "kernel")
    traits = traits_def(NoTerminator())

    def is_valid(self) -> bool:
        takes_task = self.body.block.arg_types == (self.operands[0].type,)
        return takes_task and self.threads <= MAX_THREADS and bool(self.kernel)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        task = parser.parse_argument(expect_type=False)
        parser.parse_keyword("in")
        count = parse_value(parser)
        parser.parse_keyword("by")
        operands, attributes = [count, parse_value(parser)], parser.parse_optional_attr_dict_with_keyword()
        body = parser.parse_region([task.resolve(count.type)])
        return cls.create(operands=operands, attributes=attributes.data if attributes else {}, regions=[body])

    def print(self, printer: Printer) -> None:
        for word, value in zip((" ", " in ", " by "), (self.body.block.args[0], *self.operands)):
            printer.print_string(word)
            printer.print_ssa_value(value)
        printer.print_op_attributes(self.attributes, print_keyword=True)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)
