"""sw-widen-indices: whatever range analysis cannot prove to fit in i32 becomes i64.

The operands are widened, not the result: extending a product that has already wrapped would keep
the wrong number. Width then spreads to every index computed from a wide one.
"""

from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import ModuleOp, VectorType, i32, i64
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from shapewise.dialects import simd
from shapewise.dialects.errors import error_at, location_of
from shapewise.dialects.loops import constant_value
from shapewise.dialects.signature import LOOPS, argument_for, functions
from shapewise.dialects.tile.ops import has_tiles
from shapewise.lowering.loops.ranges import Range, Ranges
from shapewise.passes.decisions import report


class Widening(NamedTuple):
    """An index whose own range forced it to i64, rather than a wide operand."""

    location: str
    what: str
    low: int
    high: int


def _same_width_operands(op: Operation) -> range:
    """The operands whose type is tied to each other's, and to that of the index that the op defines."""
    match op:
        case scf.ForOp():
            return range(3)
        case simd.ParallelOp():
            return range(1)
        case arith.SelectOp():
            return range(1, 3)
        case arith.CmpiOp() | arith.SignlessIntegerBinaryOperation():
            return range(2)
    return range(0)


def _describe(op: Operation) -> str:
    if isinstance(op, simd.ExtentOp) and (argument := argument_for(op.operands[0])):
        return (
            f"the {'size' if isinstance(op, simd.DimOp) else 'stride'} of {argument.name} on axis {op.axis}"
        )
    factors = [number for operand in op.operands if (number := constant_value(operand)) is not None]
    return f"{op.name} by {factors[0]}" if isinstance(op, arith.MuliOp) and factors else op.name


class _Widener:
    def __init__(self) -> None:
        self.ranges = Ranges()
        self.extended: dict[SSAValue, SSAValue] = {}
        self.widenings: list[Widening] = []

    def visit(self, op: Operation) -> None:
        if isinstance(op, arith.ExtSIOp) and op.input.type == i64:
            Rewriter.replace_op(op, [], [op.input])
            return
        self.ranges.visit(op)
        defined, needed = self.ranges.needed_by(op) or (None, Range(0, 0))
        tied = _same_width_operands(op)
        is_forced = defined is not None and defined.type == i32 and not needed.fits_i32
        is_inherited = any(op.operands[i].type == i64 for i in tied)
        if is_forced and not is_inherited:
            self.widenings.append(Widening(location_of(op), _describe(op), *needed))
        if is_forced or is_inherited:
            for i in tied:
                op.operands[i] = self.extend(op.operands[i])
            if defined is not None and defined.type == i32:
                self.ranges[Rewriter.replace_value_with_new_type(defined, i64)] = self.ranges[defined]

    def extend(self, value: SSAValue) -> SSAValue:
        if value.type == i64:
            return value
        if value not in self.extended:
            number, owner = constant_value(value), value.owner
            op = (
                arith.ExtSIOp(value, i64)
                if number is None
                else arith.ConstantOp.from_int_and_width(int(number), i64)
            )
            Rewriter.insert_op(
                op, InsertPoint.at_start(owner) if isinstance(owner, Block) else InsertPoint.after(owner)
            )
            self.ranges.visit(op)
            self.extended[value] = op.results[0]
        return self.extended[value]


def widen(module: ModuleOp) -> list[Widening]:
    widener = _Widener()
    for function in functions(module):
        if has_tiles(function):
            raise error_at(function, "its tiles have no indices to widen yet; run sw-lower-to-loops first")
        for op in list(function.walk()) if LOOPS in function.attributes else ():
            if op.regions or not op.results or not isinstance(op.results[0].type, VectorType):
                widener.visit(op)
    for value in widener.extended:
        if isinstance(value.owner, arith.ConstantOp) and value.first_use is None:
            Rewriter.erase_op(value.owner)
    return widener.widenings


@dataclass(frozen=True)
class WidenIndicesPass(ModulePass):
    name = "sw-widen-indices"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        report(*widen(op))
