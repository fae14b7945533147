"""The ops that compute on vectors."""

from itertools import permutations
from typing import ClassVar

from xdsl.dialects import builtin
from xdsl.dialects.builtin import VectorType
from xdsl.irdl import (
    irdl_op_definition,
)

from shapewise.dialects.elements import (
    BF16,
    BOOL,
    F8,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    INDEX,
    INTEGERS,
    U8,
    U64,
    Element,
    element_of,
    stored_as,
)
from shapewise.dialects.options import integers_from, one_of, option
from shapewise.dialects.simd.base import INDEX_TYPES, PureOp, lanes_of


class LanewiseOp(PureOp):
    """Operands and result are vectors of one type."""

    TAKES: ClassVar = "vv"
    ELEMENTS: ClassVar[tuple[Element, ...]] = (F32,)

    def is_valid(self) -> bool:
        result = self.results[0]
        return element_of(result) in self.ELEMENTS and all(t == result.type for t in self.operand_types)


def _lanewise(name: str, takes: str, elements: tuple[Element, ...], meaning: str) -> type[LanewiseOp]:
    members: dict[str, object] = {
        "name": f"simd.{name}",
        "TAKES": takes,
        "ELEMENTS": elements,
        "__doc__": meaning,
    }
    members["__annotations__"] = {"TAKES": ClassVar, "ELEMENTS": ClassVar}
    return irdl_op_definition(type(name, (LanewiseOp,), members))


WORDS = (I32, I64, U64)
NUMBERS = (F32, F64, *WORDS)
"""What arithmetic takes. Integers wrap around."""

AddOp = _lanewise("add", "vv", (*NUMBERS, I16), "a + b, on f32, f64, i16, i32, i64 or ui64.")
SubOp = _lanewise("sub", "vv", (*NUMBERS, I16), "a - b, on f32, f64, i16, i32, i64 or ui64.")
MulOp = _lanewise("mul", "vv", NUMBERS, "a * b, on f32, f64, i32, i64 or ui64.")
DivOp = _lanewise(
    "div", "vv", NUMBERS, "a / b, on f32, f64, i32, i64 or ui64. Integers truncate; a / 0 is 0."
)
RemOp = _lanewise("rem", "vv", (F32, *WORDS), "What a / b leaves if it truncates. An integer / 0 leaves 0.")
SqrtOp = _lanewise("sqrt", "v", (F32, F64), "The square root, on f32 or f64.")
FmaOp = _lanewise("fma", "vvv", (F32,), "a * b + c on f32, rounded once where the CPU can.")
MaxOp = _lanewise("max", "vv", NUMBERS, "a if a > b, else b, on f32, f64, i32, i64 or ui64: NaN gives b.")
MinOp = _lanewise("min", "vv", NUMBERS, "a if a < b, else b, on f32, f64, i32, i64 or ui64: NaN gives b.")
AndOp = _lanewise("and", "vv", (*WORDS, BOOL), "Bitwise and, on i32, i64, ui64 or i1.")
OrOp = _lanewise("or", "vv", (*WORDS, BOOL), "Bitwise or, on i32, i64, ui64 or i1.")
XorOp = _lanewise("xor", "vv", (*WORDS, BOOL), "Bitwise exclusive or, on i32, i64, ui64 or i1.")
ShlOp = _lanewise("shl", "vv", WORDS, "Shift left, on i32, i64 or ui64.")
ShrSignedOp = _lanewise("shr_signed", "vv", (I32, I64), "Shift right on i32 or i64, copying the sign.")
ShrUnsignedOp = _lanewise("shr_unsigned", "vv", WORDS, "Shift right on i32, i64 or ui64, with zeros.")


@irdl_op_definition
class CompareOp(PureOp):
    """Compares two f32, f64, i32, i64 or ui64 vectors by `predicate`; NaN gives false."""

    name = "simd.compare"
    TAKES: ClassVar = "vv"
    predicate = option("predicate", one_of("eq", "lt", "le"), "eq")

    def is_valid(self) -> bool:
        (a, b), mask = self.operands, VectorType(builtin.i1, [lanes_of(self.operands[0])])
        return (
            bool(self.predicate)
            and element_of(a) in NUMBERS
            and a.type == b.type
            and self.results[0].type == mask
        )


@irdl_op_definition
class AnyOp(PureOp):
    """Whether any lane of an i1 vector is true."""

    name = "simd.any"
    TAKES: ClassVar = "v"
    GIVES: ClassVar = "b"

    def is_valid(self) -> bool:
        return element_of(self.operands[0]) is BOOL


@irdl_op_definition
class SelectOp(PureOp):
    """Takes an i1 vector, then the lanes for true and for false."""

    name = "simd.select"
    TAKES: ClassVar = "vvv"

    def is_valid(self) -> bool:
        mask, a, b = self.operands
        return mask.type == VectorType(builtin.i1, [lanes_of(a)]) and a.type == b.type == self.results[0].type


@irdl_op_definition
class SplatOp(PureOp):
    """An f32 in every lane of an f32 vector, or an index in those of an f32, i16, i32 or i64 one."""

    name = "simd.splat"
    TAKES: ClassVar = "*"

    def is_valid(self) -> bool:
        scalar, element = self.operands[0].type, element_of(self.results[0])
        return (
            element in (F32, *WORDS, I16)
            if scalar in INDEX_TYPES
            else scalar == builtin.f32 and element is F32
        )


@irdl_op_definition
class IotaOp(PureOp):
    """The f32 or i32 vector 0, 1, 2, ..."""

    name = "simd.iota"

    def is_valid(self) -> bool:
        return element_of(self.results[0]) in (F32, I32)


_INTERCHANGEABLE = {F32, F64, BOOL, *INTEGERS} - {INDEX}
CONVERSIONS = {
    *permutations(_INTERCHANGEABLE, 2),
    (F16, F32),
    (BF16, F32),
    (F8, F32),
    (F32, F16),
    (F32, BF16),
}


@irdl_op_definition
class ConvertOp(PureOp):
    """Converts among f32, f64, i1 and the integers, from any float to f32, or from f32 to f16 or bf16.

    Floats round to the nearest, integers wrap, and i1 is whether a lane is not zero. From a float to an
    integer it truncates and saturates, and NaN gives 0.
    """

    name = "simd.convert"
    TAKES: ClassVar = "v"

    def is_valid(self) -> bool:
        source, result = self.operands[0], self.results[0]
        return (element_of(source), element_of(result)) in CONVERSIONS and lanes_of(source) == lanes_of(
            result
        )


@irdl_op_definition
class BitcastOp(PureOp):
    """The same bytes as another vector type."""

    name = "simd.bitcast"
    TAKES: ClassVar = "v"

    def is_valid(self) -> bool:
        values = (self.operands[0], self.results[0])
        is_stored = all(stored_as(element_of(value)) is element_of(value) for value in values)
        return is_stored and len({lanes_of(value) * element_of(value).size for value in values}) == 1


@irdl_op_definition
class ShuffleOp(PureOp):
    """Picks `lanes` from two vectors of one type, laid end to end."""

    name = "simd.shuffle"
    TAKES: ClassVar = "vv"
    lanes = option("lanes", integers_from(0), ())

    def is_valid(self) -> bool:
        (a, b), result = self.operands, self.results[0]
        fits = lanes_of(result) == len(self.lanes) and max(self.lanes) < 2 * lanes_of(a)
        return fits and a.type == b.type and element_of(a) is element_of(result)


DOTS = {(I16, U8, I8): 2, (I32, I16, I16): 2, (I32, U8, I8): 4, (I32, I8, I8): 4, (F32, BF16, BF16): 2}


@irdl_op_definition
class DotOp(PureOp):
    """Takes sums, a and b, all as many bytes wide. Adds to each sum the products of the lanes beside it.

    No sum may overflow, and an i8 b may not hold -128.
    """

    name = "simd.dot"
    TAKES: ClassVar = "vvv"

    def is_valid(self) -> bool:
        sums, a, b = self.operands
        group = DOTS.get((element_of(sums), element_of(a), element_of(b)), 0)
        return sums.type == self.results[0].type and lanes_of(a) == lanes_of(b) == group * lanes_of(sums)


@irdl_op_definition
class LookUpOp(PureOp):
    """Replaces each ui8 lane, which must be below 16, by that entry of `table`."""

    name = "simd.look_up"
    TAKES: ClassVar = "v"
    table = option("table", integers_from(0, count=16), ())

    def is_valid(self) -> bool:
        places, result = self.operands[0], self.results[0]
        return max(self.table, default=256) < 256 and element_of(places) is U8 and places.type == result.type
