"""Vector quotients and remainders that neither trap nor call a library."""

import math

from shapewise.dialects.elements import Element
from shapewise.lowering.llvm.writer import Value, Writer, constant

_DIGIT = 28
"""Bits of the quotient that one step of long division finds: times an f32, they are exact in a double."""
_SPAN = 128 + 149
"""The bits from the least f32 to the greatest."""


def divide(w: Writer, a: Value, b: Value, element: Element, *, wants_rest: bool) -> Value:
    if element.is_float:
        return _float_rest(w, a, b) if wants_rest else w.binary("fdiv", a, b)
    sign, zeros = element.kind[0], constant(a.type, 0)
    traps = by_zero = w.compare("icmp eq", b, 0)
    if element.kind == "signed":
        is_least = w.compare("icmp eq", a, element.limits[0])
        traps = w.binary("or", traps, w.binary("and", is_least, w.compare("icmp eq", b, -1)))
    result = w.binary(f"{sign}{'rem' if wants_rest else 'div'}", a, w.select(traps, constant(b.type, 1), b))
    return w.select(by_zero, zeros, result)


def _float_rest(w: Writer, a: Value, b: Value) -> Value:
    """C's fmod, exactly."""
    suffix = f"v{a.lanes}f32"
    size, divisor = (w.intrinsic(f"fabs.{suffix}", a.type, value) for value in (a, b))
    rest, unit = (w.cast_lanes("fpext", value, "double") for value in (size, divisor))
    for shift in reversed(range(0, _SPAN, _DIGIT)):
        step = w.binary("fmul", unit, 2.0**shift)
        digit = w.cast_lanes("sitofp", w.cast_lanes("fptosi", w.binary("fdiv", rest, step), "i32"), "double")
        rest = w.binary("fsub", rest, w.binary("fmul", digit, step))
    result = w.intrinsic(f"copysign.{suffix}", a.type, w.cast_lanes("fptrunc", rest, "float"), a)
    is_defined = w.binary("and", w.compare("fcmp olt", size, math.inf), w.compare("fcmp ogt", divisor, 0))
    result = w.select(w.compare("fcmp olt", size, divisor), a, result)
    return w.select(is_defined, result, constant(a.type, math.nan))
