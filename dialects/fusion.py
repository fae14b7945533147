"""`sw.fusion`: ops that run as one kernel. It computes just what they would outside it."""

from collections.abc import Sequence
from typing import Self

from xdsl.dialects.utils import AbstractYieldOperation
from xdsl.ir import Attribute, Operation
from xdsl.irdl import IRDLOperation, irdl_op_definition, region_def, traits_def, var_result_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, Pure

from shapewise.dialects.base import OpError, SwOp
from shapewise.dialects.errors import ShapewiseError, location_of
from shapewise.dialects.options import check_options, one_of, option
from shapewise.dialects.plan import Plan


@irdl_op_definition
class YieldOp(AbstractYieldOperation[Attribute]):
    name = "sw.yield"
    traits = traits_def(IsTerminator(), Pure())


@irdl_op_definition
class FusionOp(IRDLOperation):
    """`sw.fusion attributes {...} { ops } : result types`; the ops use outer values directly."""

    name = "sw.fusion"
    body = region_def("single_block")
    outputs = var_result_def()
    kinds = option("kinds", one_of(), "")
    reason = option("reason", one_of(), "")

    @property
    def members(self) -> list[SwOp]:
        return [op for op in self.body.block.ops if isinstance(op, SwOp)]

    @property
    def end(self) -> Operation:
        assert self.body.block.last_op
        return self.body.block.last_op

    def verify_(self) -> None:
        try:
            self._check()
        except ShapewiseError as error:
            raise OpError(f"{self.name}: {error.message}", location_of(self)) from None

    def _check(self) -> None:
        check_options(self)
        block = self.body.block
        if block.args or not self.members or len(self.members) + 1 != len(block.ops):
            raise ShapewiseError("its region holds sw ops and then sw.yield, and takes no arguments")
        if not isinstance(self.end, YieldOp) or self.end.operand_types != self.result_types:
            raise ShapewiseError("it must end by yielding its result types")
        own = {result for op in self.members for result in op.results}
        if not self.results or len(own & set(self.end.operands)) != len(self.results):
            raise ShapewiseError("it must yield distinct results of its own ops")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        attributes = parser.parse_optional_attr_dict_with_keyword()
        body = parser.parse_region()
        parser.parse_punctuation(":")
        types: Sequence[Attribute] = parser.parse_comma_separated_list(
            parser.Delimiter.NONE, parser.parse_type
        )
        return cls.create(
            result_types=types, attributes=attributes.data if attributes else {}, regions=[body]
        )

    def print(self, printer: Printer) -> None:
        printer.print_op_attributes(self.attributes, print_keyword=True)
        printer.print_string(" ")
        printer.print_region(self.body)
        printer.print_string(" : ")
        printer.print_list(self.result_types, printer.print_attribute)


def plan_for(op: Operation | None, kernel: str) -> Plan | None:
    """That of a fusion which runs as such a kernel. One of its ops holds it for all."""
    plans = (member.plan for member in op.members) if isinstance(op, FusionOp) else ()
    return next((plan for plan in plans if plan and plan.kernel == kernel), None)
