"""What each kind of pointwise op does to vectors, with NumPy's meaning.

In registers a narrow float is an f32, a boolean an i1, and an integer an i32 if that holds it, or an i64.
"""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from shapewise.dialects.elements import BOOL, F32, I32, I64, U64, Element, computed_in, stored_as
from shapewise.lowering.loops import elementary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.elementary import magnitude, nearest, times_sign
from shapewise.lowering.loops.vectors import Vec


def in_registers(element: Element) -> Element:
    if element.is_float or element is BOOL:
        return computed_in(element)
    return I32 if element.limits[1] < 2**31 else I64


def widen(raw: Vec, element: Element) -> Vec:
    """From what `View.raw` gives."""
    return raw.to(in_registers(element))


def narrow(vec: Vec, element: Element) -> Vec:
    """To what `View.store` takes."""
    return vec.to(stored_as(element))


def literal(b: Builder, number: float, element: Element) -> Vec:
    if element.is_float:
        with np.errstate(over="ignore"):
            return b.splat(float(element.dtype.type(number)), in_registers(element))
    return b.splat(bool(number) if element is BOOL else int(number), in_registers(element))


def _signs_differ(rest: Vec, divisor: Vec) -> Vec:
    """Where division that truncates has rounded up."""
    return ~rest.equals(0) & ((rest < 0) ^ (divisor < 0))


def _mod(a: Vec, b: Vec) -> Vec:
    rest = a.remainder(b)
    floored = _signs_differ(rest, b).where(rest + b, rest)
    return times_sign(magnitude(floored), b) if a.element is F32 else floored


def _floordiv(a: Vec, b: Vec) -> Vec:
    rest = a.remainder(b)
    excess = _signs_differ(rest, b).to(a.element)
    if a.element is not F32:
        return a / b - excess
    # The quotient is whole but for rounding. A zero, or a division by one, is as a / b has it.
    rough = (a - rest) / b - excess
    whole = nearest(rough)
    whole = (whole - rough >= 0.5).where(whole - 1, whole)
    return b.equals(0).where(a / b, whole.equals(0).where(times_sign(a.like(0), a / b), whole))


def _keeping_nan(choose: Callable[[Vec, Vec], Vec]) -> Callable[[Vec, Vec], Vec]:
    def chosen(a: Vec, b: Vec) -> Vec:
        if not a.element.is_float:
            return choose(a, b)
        a, b = (b, a) if b.number is not None else (a, b)  # `choose` keeps a NaN in b by itself
        return (
            choose(a, b)
            if a.number is not None and a.number == a.number
            else a.equals(a).where(choose(a, b), a)
        )

    return chosen


_BITWISE: dict[str, Callable[..., Vec]] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
}
KINDS: dict[str, Callable[..., Vec]] = {
    **_BITWISE,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": elementary.power,
    "floordiv": _floordiv,
    "mod": _mod,
    "max": _keeping_nan(Vec.max),
    "min": _keeping_nan(Vec.min),
    "neg": lambda x: x * -1,
    "abs": lambda x: magnitude(x) if x.element.is_float else (x < 0).where(x * -1, x),
    "exp": elementary.exp,
    "log": elementary.log,
    "tanh": elementary.tanh,
    "erf": elementary.erf,
    "sqrt": Vec.sqrt,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "round": lambda x: nearest(x) if x.element.is_float else x,
    "eq": Vec.equals,
    "ne": lambda a, b: ~a.equals(b),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "where": Vec.where,
    "cast": lambda x: x,
}
COSTLY = {"div": 8, "sqrt": 10, "exp": 14, "log": 22, "tanh": 26, "erf": 26, "sin": 30, "cos": 30, "pow": 70}
"""What one vector costs, in the time of one addition. Any other kind costs 1."""


def compute(kind: str, operands: Sequence[Vec], element: Element, result: Element) -> Vec:
    """`element` is that of the operands, or of the branches of `where`."""
    if element is U64:
        operands = [vec if vec.element is BOOL else vec.to(U64) for vec in operands]
    elif element is BOOL and kind not in (*_BITWISE, "where", "cast"):
        operands = [vec.to(I32) for vec in operands]
    return _as_if_stored(KINDS[kind](*operands), result)


def _as_if_stored(vec: Vec, element: Element) -> Vec:
    if element is BOOL:
        return vec.to(BOOL)
    if element.is_float:
        return widen(widen(vec, element).to(element), element)
    if element.bits >= 8:
        return widen(narrow(vec, element), element)
    if vec.element.is_float:
        return vec.to(I32).max(element.limits[0]).min(element.limits[1])
    spare = 32 - element.bits
    return (vec.to(I32) << spare).shift_right(spare, signed=element.kind == "signed")
