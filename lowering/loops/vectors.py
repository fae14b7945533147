"""Vector values for kernels, with overloaded operators that build `simd` ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import copysign
from typing import TypeAlias

import numpy as np
from xdsl.dialects import arith
from xdsl.dialects.builtin import DenseArrayBase, FloatAttr, StringAttr, VectorType, f32, i1, i64
from xdsl.ir import Attribute, Operation, SSAValue

from shapewise.dialects import simd
from shapewise.dialects.elements import BOOL, F32, F64, I32, I64, Element
from shapewise.dialects.loops import constant_value
from shapewise.lowering.loops.indices import Condition, Index, IndexMath


@cache
def vector_type(element: Element, lanes: int) -> VectorType:
    return VectorType(element.type, [lanes])


@cache
def _lane_list(lanes: tuple[int, ...]) -> Attribute:
    return DenseArrayBase.from_list(i64, lanes)


def splat(math: IndexMath, number: float | Index, element: Element, lanes: int) -> Vec:
    if element is BOOL:
        return splat(math, number, I32, lanes).to(BOOL)
    if element is F64 and not isinstance(number, Index):
        return splat(math, np.float64(number).view(np.int64).item(), I64, lanes).bits_as(F64)
    if isinstance(number, Index):
        scalar = math.value(number)
    elif element is F32 and number == 0 and copysign(1, number) < 0:
        return splat(math, 1 << 31, I32, lanes).bits_as(F32)  # as attributes, the two zeros are equal
    elif element is F32:
        scalar = math.scopes.numbered(
            arith.ConstantOp, (), f32, hoist=True, value=FloatAttr(float(number), f32)
        )
    elif element.bits == 64:
        scalar = math.constant((int(number) + 2**63) % 2**64 - 2**63, i64)
    else:
        scalar = math.constant((int(number) + 2**31) % 2**32 - 2**31)
    value = math.scopes.numbered(simd.SplatOp, (scalar,), vector_type(element, lanes), hoist=True)
    return Vec(math, value, element, lanes)


@dataclass(frozen=True, eq=False)
class Vec:
    math: IndexMath
    value: SSAValue
    element: Element
    lanes: int

    @property
    def number(self) -> float | None:
        """What every lane holds, if that is a constant."""
        op = self.value.owner
        return constant_value(op.operands[0]) if isinstance(op, simd.SplatOp) else None

    def like(self, other: Operand) -> Vec:
        """A number or an index in every lane of this type."""
        return other if isinstance(other, Vec) else splat(self.math, other, self.element, self.lanes)

    def _op(
        self,
        kind: type[Operation],
        *others: Operand,
        element: Element | None = None,
        lanes: int | None = None,
        **attributes: Attribute,
    ) -> Vec:
        operands = [self.value, *(self.like(other).value for other in others)]
        element, lanes = element or self.element, lanes or self.lanes
        value = self.math.scopes.numbered(
            kind, operands, vector_type(element, lanes), hoist=False, **attributes
        )
        return Vec(self.math, value, element, lanes)

    def __add__(self, other: Operand) -> Vec:
        return self._op(simd.AddOp, other)

    def __sub__(self, other: Operand) -> Vec:
        return self._op(simd.SubOp, other)

    def __mul__(self, other: Operand) -> Vec:
        return self if other == 1 else self._op(simd.MulOp, other)

    def __truediv__(self, other: Operand) -> Vec:
        return self._op(simd.DivOp, other)

    def remainder(self, divisor: Operand) -> Vec:
        """With the sign of this vector, as C's."""
        return self._op(simd.RemOp, divisor)

    def sqrt(self) -> Vec:
        return self._op(simd.SqrtOp)

    def __rsub__(self, other: float) -> Vec:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Vec:
        return self.like(other) / self

    def __and__(self, other: Operand) -> Vec:
        return self._op(simd.AndOp, other)

    def __or__(self, other: Operand) -> Vec:
        return self._op(simd.OrOp, other)

    def __xor__(self, other: Operand) -> Vec:
        return self._op(simd.XorOp, other)

    def __invert__(self) -> Vec:
        return self ^ -1

    def __lshift__(self, bits: int | Vec) -> Vec:
        return self._op(simd.ShlOp, bits) if bits else self

    def shift_right(self, bits: int | Vec, *, signed: bool = False) -> Vec:
        return self._op(simd.ShrSignedOp if signed else simd.ShrUnsignedOp, bits) if bits else self

    def __lt__(self, other: Operand) -> Vec:
        return self._op(simd.CompareOp, other, element=BOOL, predicate=StringAttr("lt"))

    def __ge__(self, other: Operand) -> Vec:
        return self.like(other)._op(simd.CompareOp, self, element=BOOL, predicate=StringAttr("le"))

    def __gt__(self, other: Operand) -> Vec:
        return self.like(other) < self

    def __le__(self, other: Operand) -> Vec:
        return self.like(other) >= self

    def any(self) -> Condition:
        return Condition(self.math, self.math.scopes.numbered(simd.AnyOp, [self.value], i1))

    def equals(self, other: Operand) -> Vec:
        return self._op(simd.CompareOp, other, element=BOOL, predicate=StringAttr("eq"))

    def where(self, if_true: Operand, if_false: Operand) -> Vec:
        """Select lanes by this mask. Between two numbers, the result is f32."""
        element = next((side.element for side in (if_true, if_false) if isinstance(side, Vec)), F32)
        sides = (
            s if isinstance(s, Vec) else splat(self.math, s, element, self.lanes) for s in (if_true, if_false)
        )
        return self._op(simd.SelectOp, *sides, element=element)

    def fma(self, factor: Operand, addend: Operand) -> Vec:
        return self._op(simd.FmaOp, factor, addend)

    def max(self, other: Operand) -> Vec:
        """The greater; `other` where either is NaN."""
        return self._op(simd.MaxOp, other)

    def min(self, other: Operand) -> Vec:
        return self._op(simd.MinOp, other)

    def plus_dot(self, a: Vec, b: Vec) -> Vec:
        return self._op(simd.DotOp, a, b)

    def look_up(self, table: Sequence[int]) -> Vec:
        return self._op(simd.LookUpOp, table=_lane_list(tuple(table)))

    def to(self, element: Element) -> Vec:
        return self if element is self.element else self._op(simd.ConvertOp, element=element)

    def bits_as(self, element: Element) -> Vec:
        lanes = self.lanes * self.element.size // element.size
        return self if element is self.element else self._op(simd.BitcastOp, element=element, lanes=lanes)

    def shuffle(self, lanes: Sequence[int], other: Vec | None = None) -> Vec:
        if list(lanes) == list(range(self.lanes)):
            return self
        picks = _lane_list(tuple(lanes))
        operands, result = (self.value, (other or self).value), vector_type(self.element, len(lanes))
        value = self.math.scopes.numbered(simd.ShuffleOp, operands, result, lanes=picks)
        return Vec(self.math, value, self.element, len(lanes))


Operand: TypeAlias = Vec | float | Index


class Variable:
    """A vector that loops and branches may assign; the builder threads it through them."""

    def __init__(self, initial: Vec) -> None:
        self._like = initial
        initial.math.scopes.write(self, initial.value, is_new=True)

    @property
    def value(self) -> Vec:
        like = self._like
        return Vec(like.math, like.math.scopes.read(self), like.element, like.lanes)

    @value.setter
    def value(self, new: Vec) -> None:
        new.math.scopes.write(self, new.value)
