"""Range analysis: for each index, an interval that holds every value it can take."""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.dialects import arith, builtin, scf
from xdsl.ir import Operation, SSAValue

from shapewise.dialects import simd
from shapewise.dialects.elements import element_of, stored_as
from shapewise.dialects.loops import constant_value


class Range(NamedTuple):
    low: int
    high: int

    @property
    def fits_i32(self) -> bool:
        return self.low >= -(2**31) and self.high < 2**31

    def union(self, other: "Range") -> "Range":
        return Range(min(self.low, other.low), max(self.high, other.high))


ANY = Range(-(2**63), 2**63 - 1)


def _spanning(*values: int) -> Range:
    return Range(max(min(values), ANY.low), min(max(values), ANY.high))


def truncated_division(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _binary(op: Operation, a: Range, b: Range) -> Range:
    largest = max(-a.low, a.high)
    match op:
        case arith.AddiOp():
            return _spanning(a.low + b.low, a.high + b.high)
        case arith.SubiOp():
            return _spanning(a.low - b.high, a.high - b.low)
        case arith.MuliOp():
            return _spanning(*(x * y for x in a for y in b))
        case arith.MinSIOp():
            return Range(min(a.low, b.low), min(a.high, b.high))
        case arith.MaxSIOp():
            return Range(max(a.low, b.low), max(a.high, b.high))
        case arith.DivSIOp() if b.low >= 0:
            return _spanning(*(truncated_division(x, max(y, 1)) for x in a for y in b))
        case arith.DivSIOp():
            return _spanning(-largest, largest)
        case arith.RemSIOp():
            largest = max(0, min(largest, max(-b.low, b.high) - 1))
            return Range(-largest if a.low < 0 else 0, largest)
    return ANY


def _gives_index(op: Operation) -> bool:
    """This is asked of every op, and comparing classes is much quicker than comparing xDSL's types."""
    ir_type = op.results[0].type if op.results else None
    return type(ir_type) is builtin.IntegerType and ir_type in simd.INDEX_TYPES


class Ranges(dict[SSAValue, Range]):
    """Filled op by op, in program order. A value that it does not hold may be anything."""

    def __missing__(self, value: SSAValue) -> Range:
        return ANY

    def count(self, counter: SSAValue, start: Range, stop: Range) -> None:
        self[counter] = Range(start.low, max(start.low, stop.high - 1))

    def visit(self, op: Operation) -> None:
        if type(op) is scf.ForOp:
            self.count(op.body.block.args[0], self[op.lb], self[op.ub])
        elif type(op) is simd.ParallelOp:
            self.count(op.body.block.args[0], Range(0, 0), self[op.operands[0]])
        elif _gives_index(op):
            self._visit_index(op)

    def _visit_index(self, op: Operation) -> None:
        result, operands = op.results[0], op.operands
        match op:
            case arith.ConstantOp():
                self[result] = _spanning(int(constant_value(result) or 0))
            case arith.SignlessIntegerBinaryOperation():
                self[result] = _binary(op, self[operands[0]], self[operands[1]])
            case arith.ExtSIOp():
                self[result] = self[operands[0]]
            case arith.SelectOp():
                self[result] = self[operands[1]].union(self[operands[2]])
            case simd.DimOp():
                self[result] = Range(0, ANY.high)
            case simd.LoadOp():
                self[result] = _spanning(*stored_as(element_of(operands[0])).limits)

    def needed_by(self, op: Operation) -> tuple[SSAValue, Range] | None:
        """The index that an op defines, with all that its type must hold. A loop steps once past its end."""
        if type(op) is scf.ForOp:
            counter = op.body.block.args[0]
            return counter, _spanning(self[counter].low, self[counter].high + self[op.step].high)
        if type(op) is simd.ParallelOp:
            return op.body.block.args[0], self[op.body.block.args[0]]
        if _gives_index(op):
            return op.results[0], self[op.results[0]]
        return None


def unproved(function: Operation) -> Iterator[tuple[Operation, Range]]:
    """The ops that compute in i32 what may not fit."""
    ranges = Ranges()
    for op in function.walk():
        ranges.visit(op)
        if (needed := ranges.needed_by(op)) and needed[0].type == builtin.i32 and not needed[1].fits_i32:
            yield op, needed[1]
