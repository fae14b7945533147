"""Integer arithmetic for kernels. What is known is a Python int; what is not is an `Index`.

Indices are born i32, and sw-widen-indices widens those that need it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from xdsl.dialects import arith
from xdsl.dialects.builtin import IntegerAttr, IntegerType, i1, i32, i64
from xdsl.ir import Operation, SSAValue

from shapewise.dialects.loops import SIGNED_PREDICATES, constant_value
from shapewise.lowering.loops.ranges import Range
from shapewise.lowering.loops.scopes import Scopes


class Index:
    """A constant plus multiples of IR values. No op is built until the sum itself is needed."""

    __slots__ = ("constant", "math", "terms")

    def __init__(self, math: IndexMath, terms: dict[SSAValue, int], constant: int = 0) -> None:
        self.math, self.terms, self.constant = math, terms, constant

    def _with(self, terms: dict[SSAValue, int], constant: int) -> Size:
        terms = {value: factor for value, factor in terms.items() if factor}
        return Index(self.math, terms, constant) if terms else constant

    def __add__(self, other: Size) -> Size:
        if isinstance(other, int):
            return Index(self.math, self.terms, self.constant + other) if other else self
        sums = {value: self.terms.get(value, 0) + factor for value, factor in other.terms.items()}
        return self._with(self.terms | sums, self.constant + other.constant)

    def __mul__(self, other: Size) -> Size:
        if isinstance(other, int):
            if other in (0, 1):  # most are, in a formula's ramp
                return self if other else 0
            terms = {value: factor * other for value, factor in self.terms.items()}
            return Index(self.math, terms, self.constant * other)
        total = other * self.constant + (self - self.constant) * other.constant
        for value, factor in self.terms.items():
            for other_value, other_factor in other.terms.items():
                pair = sorted((value, other_value), key=self.math.scopes.place)
                total += self.math.wrap(self.math.binary(arith.MuliOp, *pair)) * (factor * other_factor)
        return total

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, divisor: Size) -> Size:
        """Division rounds toward zero, so kernels divide only what is not negative."""
        if isinstance(divisor, int):
            if all(factor % divisor == 0 for factor in self.terms.values()):
                return self._with({v: f // divisor for v, f in self.terms.items()}, self.constant // divisor)
            low, high = self.math.range(self)
            if low >= 0 and low // divisor == high // divisor:
                return low // divisor
        return self.math.apply(arith.DivSIOp, self, divisor)

    def __rfloordiv__(self, dividend: int) -> Size:
        return self.math.apply(arith.DivSIOp, dividend, self) if dividend else 0

    def __rmod__(self, dividend: int) -> Size:
        return self.math.apply(arith.RemSIOp, dividend, self) if dividend else 0

    def __mod__(self, divisor: Size) -> Size:
        if isinstance(divisor, int):
            if all(factor % divisor == 0 for factor in self.terms.values()):
                return self.constant % divisor
            if (bounds := self.math.range(self)).low >= 0 and bounds.high < divisor:
                return self
        return self.math.apply(arith.RemSIOp, self, divisor)

    def __le__(self, other: Size) -> Truth:
        return self.math.at_most(self, other)

    def __ge__(self, other: Size) -> Truth:
        return self.math.at_most(other, self)

    def __lt__(self, other: Size) -> Truth:
        return self.math.at_most(self + 1, other)

    def __gt__(self, other: Size) -> Truth:
        return self.math.at_most(other + 1, self)

    def __bool__(self) -> bool:
        raise TypeError("an Index is not known until the kernel runs; use Builder.when")


@dataclass(frozen=True)
class Condition:
    math: IndexMath
    value: SSAValue

    def __and__(self, other: Truth) -> Truth:
        return other and self if isinstance(other, bool) else self._join(arith.AndIOp, other)

    def __or__(self, other: Truth) -> Truth:
        return other or self if isinstance(other, bool) else self._join(arith.OrIOp, other)

    __rand__, __ror__ = __and__, __or__

    def _join(self, kind: type[Operation], other: Condition) -> Condition:
        return Condition(self.math, self.math.binary(kind, self.value, other.value))

    def __bool__(self) -> bool:
        raise TypeError("a Condition is not known until the kernel runs; use Builder.when")


Size: TypeAlias = int | Index
Truth: TypeAlias = bool | Condition


def identical(a: Size, b: Size) -> bool:
    """Whether two sizes are equal however the kernel is called."""
    return isinstance(difference := a - b, int) and difference == 0


def size_key(size: Size) -> Hashable:
    """Equal for identical sizes."""
    return size if isinstance(size, int) else (size.constant, frozenset(size.terms.items()))


def static(size: Size) -> int:
    assert isinstance(size, int), "the verifier lets only batches, rows and lengths be dynamic"
    return size


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def constant_part(size: Size) -> int:
    return size if isinstance(size, int) else size.constant


@lru_cache(4096)
def integer_attribute(number: int, ir_type: IntegerType = i64) -> IntegerAttr:
    return IntegerAttr(number, ir_type)


_RADIX = 2**30
_NO_FLAGS = {"overflowFlags": arith.IntegerOverflowAttr("none")}


class IndexMath:
    """Builds scalar ops, folding whatever the ranges of their operands decide."""

    def __init__(self, scopes: Scopes) -> None:
        self.scopes = scopes

    def wrap(self, value: SSAValue) -> Size:
        low, high = self.scopes.ranges[value]
        return low if low == high else Index(self, {value: 1})

    def range(self, size: Size) -> Range:
        if isinstance(size, int):
            return Range(size, size)
        low = high = size.constant
        for value, factor in size.terms.items():
            ends = [end * factor for end in self.scopes.ranges[value]]
            low, high = low + min(ends), high + max(ends)
        return Range(low, high)

    def constant(self, number: int, ir_type: IntegerType = i32) -> SSAValue:
        """One too large for i32 is spelled as i32 arithmetic, so that only widening makes i64."""
        if not Range(number, number).fits_i32 and ir_type == i32:
            high, low = divmod(number, _RADIX)
            scaled = self.binary(arith.MuliOp, self.constant(_RADIX), self.constant(high))
            return self.binary(arith.AddiOp, scaled, self.constant(low)) if low else scaled
        attribute = integer_attribute(number, ir_type)
        return self.scopes.numbered(arith.ConstantOp, (), ir_type, hoist=True, value=attribute)

    def value(self, size: Size) -> SSAValue:
        """The IR value of a size. Outer terms are summed first, so that invariant sums leave loops."""
        if isinstance(size, int):
            return self.constant(size)
        total = None
        for value in sorted(size.terms, key=self.scopes.place):
            factor = size.terms[value]
            term = value if factor == 1 else self.binary(arith.MuliOp, value, self.constant(factor))
            total = term if total is None else self.binary(arith.AddiOp, total, term)
        assert total is not None
        return self.binary(arith.AddiOp, total, self.constant(size.constant)) if size.constant else total

    def of_one_width(self, *values: SSAValue) -> list[SSAValue]:
        types = [value.type for value in values]
        if types.count(types[0]) == len(types):
            return list(values)
        return [value if value.type == i64 else self._extended(value) for value in values]

    def _extended(self, value: SSAValue) -> SSAValue:
        if (number := constant_value(value)) is not None:
            return self.constant(int(number), i64)
        return self.scopes.numbered(arith.ExtSIOp, (value,), i64, hoist=True)

    def binary(self, kind: type[Operation], a: SSAValue, b: SSAValue) -> SSAValue:
        # A division may be guarded against a divisor of zero, so it stays where it is.
        is_safe = kind not in (arith.DivSIOp, arith.RemSIOp) or self.scopes.ranges[b].low > 0
        if not is_safe and self.scopes.stack[-1].kind == "routine":
            # But a size must leave its routine, for other routines to see it.
            b, is_safe = self.binary(arith.MaxSIOp, b, self.constant(1)), True
        operands = self.of_one_width(a, b)
        flags = _NO_FLAGS if kind in (arith.AddiOp, arith.MuliOp) else {}
        return self.scopes.numbered(kind, operands, operands[0].type, hoist=is_safe, **flags)

    def apply(self, kind: type[Operation], a: Size, b: Size) -> Size:
        return self.wrap(self.binary(kind, self.value(a), self.value(b)))

    def min(self, a: Size, b: Size) -> Size:
        low, high = self.range(a - b)
        return a if high <= 0 else b if low >= 0 else self.apply(arith.MinSIOp, a, b)

    def max(self, a: Size, b: Size) -> Size:
        low, high = self.range(a - b)
        return b if high <= 0 else a if low >= 0 else self.apply(arith.MaxSIOp, a, b)

    def clamp(self, size: Size, low: Size, high: Size) -> Size:
        return self.max(self.min(size, high), low)

    def at_most(self, a: Size, b: Size) -> Truth:
        low, high = self.range(a - b)
        return high <= 0 if high <= 0 or low > 0 else self._compare("sle", a, b)

    def equal(self, a: Size, b: Size) -> Truth:
        low, high = self.range(a - b)
        return low == high == 0 if low == high or low > 0 or high < 0 else self._compare("eq", a, b)

    def _compare(self, predicate: str, a: Size, b: Size) -> Condition:
        operands = self.of_one_width(self.value(a), self.value(b))
        code = integer_attribute(SIGNED_PREDICATES.index(predicate))
        return Condition(self, self.scopes.numbered(arith.CmpiOp, operands, i1, hoist=True, predicate=code))

    def select(self, condition: Truth, a: Size, b: Size) -> Size:
        if isinstance(condition, bool) or identical(a, b):
            return b if condition is False else a
        values = self.of_one_width(self.value(a), self.value(b))
        return self.wrap(
            self.scopes.numbered(arith.SelectOp, (condition.value, *values), values[0].type, hoist=True)
        )
