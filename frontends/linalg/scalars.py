"""The ops of `arith` and `math`, on whole tensors or on known numbers.

An integer has no sign of its own in MLIR, so each op says how it reads one. `converted` makes the result fit.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute

from shapewise.dialects.elements import BF16, BOOL, F32, I64, INDEX, Element, element_of
from shapewise.dialects.rewriting import number_of
from shapewise.graph import Tensor
from shapewise.graph.pointwise import elementwise

Function = Callable[..., Any]


def element_for(ir_type: Attribute) -> Element:
    """f32 holds what `doubles` lets through of f64."""
    scalar = getattr(ir_type, "element_type", ir_type)
    element = F32 if scalar == builtin.f64 else element_of(scalar)
    return I64 if element is INDEX else element


def known_number(x: Tensor) -> float | None:
    return number_of(x.value)


def signed(x: Any) -> Any:
    """The true of an i1 is -1."""
    return -x.astype(np.int8) if x.dtype == np.bool_ else x


def unsigned(x: Any) -> Any:
    return x.astype(f"u{x.dtype.itemsize}") if x.dtype.kind in "ib" else x


def converted(x: Any, element: Element) -> Any:
    """An integer keeps its low bits, of which an i1 has one."""
    if element is BOOL and x.dtype != np.bool_:
        return (x.astype(np.int8) & 1) != 0
    return x.astype(element.dtype)


def _reading(read: Function, function: Function) -> Function:
    return lambda *operands: function(*map(read, operands))


def _in_f32(function: Function) -> Function:
    """For a function of several steps, so that its result is rounded once."""
    return _reading(lambda x: x.astype(np.float32), function)


def _quotient(a: Any, b: Any) -> Any:
    """Rounded towards zero. No magnitude is taken, since the least integer has none."""
    return a // b + ((a % b != 0) & ((a < 0) ^ (b < 0)))


def _ceiling(a: Any, b: Any) -> Any:
    return a // b + (a % b != 0)


def _power_of_two(n: Any) -> Any:
    """Exact for a whole number in -120..127: bf16 has f32's range, and too few bits to hold exp's error."""
    return np.exp(n.astype(np.float32) * math.log(2)).astype(BF16.dtype).astype(np.float32)


def _shift_factor(bits: Any) -> Any:
    return _power_of_two(bits).astype(np.uint64)


def _shifted_right(x: Any, bits: Any) -> Any:
    """A negative number is the complement of a natural one."""
    sign = -(x < 0).astype(x.dtype)
    return ((x ^ sign).astype(np.uint64) // _shift_factor(bits)).astype(x.dtype) ^ sign


def _exp2(x: Tensor) -> Tensor:
    whole = np.clip(np.rint(x), -120, 127)
    return np.exp((x - whole) * math.log(2)) * _power_of_two(whole)


def _log2(x: Tensor) -> Tensor:
    whole = np.clip(np.rint(np.log(x) / math.log(2)), -120, 127)
    return np.log(x / _power_of_two(whole)) / math.log(2) + whole


def _power(x: Tensor, exponent: Tensor) -> Any:
    if (number := known_number(exponent)) in (0.5, -0.5):
        return np.where(x == -math.inf, math.inf, x + 0) ** number  # sqrt differs from pow at -inf and -0
    if number in (1, 2, 3, 4, -1):
        return x**number
    if known_number(x) == 2:
        return _exp2(exponent)
    is_whole = (np.rint(x) == x) & (np.rint(exponent) == exponent) & (exponent >= 0)
    return np.where(is_whole, np.rint(x**exponent), x**exponent)


def _integer_power(x: Tensor, exponent: Tensor) -> Any:
    """A float would lose the last bit of a large exponent, and with it the sign."""
    x, exponent = x.astype(np.float32), signed(exponent)
    if (number := known_number(exponent)) in (1, 2, 3, 4, -1):
        return x**number
    size = _power(abs(x), exponent.astype(np.float32))
    return np.where(((x < 0) | (1 / x < 0)) & (exponent % 2 != 0), -size, size)


def _halves(x: Any) -> tuple[Tensor, Tensor]:
    """Of 12 bits each, so that their products are exact."""
    spread = x * 4097
    high = spread - (spread - x)
    return high, x - high


def _fma(x: Tensor, y: Tensor, z: Tensor) -> Any:
    """The errors of the product and the sum are added back. Huge operands are scaled down meanwhile."""
    is_x_larger = abs(x) > abs(y)
    a, b = np.where(is_x_larger, x, y), np.where(is_x_larger, y, x)
    scale = np.where((abs(a) > 2.0**60) & (b != 0), np.float32(2**-16), np.float32(1))
    a, c = a * scale, z * scale
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    of_product = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total = product + c
    of_sum = (product - (total - (total - product))) + (c - (total - product))
    exact = total + (of_sum + of_product)
    # A product that only overflows is no match for an infinite z.
    rough = np.where((abs(z) == math.inf) & (abs(a) < math.inf) & (b == b), z, total)
    return np.where(np.isnan(exact), rough, exact) / scale


def _trunc(x: Tensor) -> Any:
    return np.where(x < 0, np.ceil(x), np.floor(x))


def _round(x: Tensor) -> Any:
    """A half goes away from zero."""
    return np.where(abs(x - _trunc(x)) >= 0.5, _trunc(x) + np.sign(x), _trunc(x))


def _unless_nan(choose: Function) -> Function:
    return lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, choose(a, b)))


_ON_SIGNED: dict[str, Function] = {
    **{"addi": np.add, "subi": np.subtract, "muli": np.multiply, "maxsi": np.maximum, "minsi": np.minimum},
    **{"divsi": _quotient, "floordivsi": np.floor_divide, "ceildivsi": _ceiling, "shrsi": _shifted_right},
    "remsi": lambda a, b: a - _quotient(a, b) * b,
    "shli": lambda x, bits: x * _shift_factor(bits).astype(x.dtype),
    **dict.fromkeys(("extsi", "trunci", "sitofp", "index_cast"), np.positive),
}
_ON_UNSIGNED: dict[str, Function] = {
    **{"divui": np.floor_divide, "remui": np.remainder, "ceildivui": _ceiling},
    **{"maxui": np.maximum, "minui": np.minimum, "extui": np.positive, "uitofp": np.positive},
    "shrui": lambda x, bits: x.astype(np.uint64) // _shift_factor(bits),
}
_AS_THEY_ARE: dict[str, Function] = {
    **{"addf": np.add, "subf": np.subtract, "mulf": np.multiply, "divf": np.divide, "negf": np.negative},
    **{"maximumf": np.maximum, "minimumf": np.minimum, "select": np.where},
    **{"maxnumf": _unless_nan(np.maximum), "minnumf": _unless_nan(np.minimum)},
    **{"andi": operator.and_, "ori": operator.or_, "xori": operator.xor},
    **dict.fromkeys(("extf", "truncf", "fptosi"), np.positive),
    "fptoui": lambda x: x.astype(np.uint64),
}
_MATH: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "floor", "ceil")},
    **{
        "log1p": np.log1p,
        "expm1": np.expm1,
        "absf": np.abs,
        "absi": _reading(signed, np.abs),
        "fma": _in_f32(_fma),
    },
    **{"exp2": _in_f32(_exp2), "log2": _in_f32(_log2), "powf": _in_f32(_power), "fpowi": _integer_power},
    **{"roundeven": np.rint, "round": _in_f32(_round), "trunc": _trunc},
    "rsqrt": _in_f32(lambda x: 1 / np.sqrt(x)),
    "erf": lambda x: elementwise("erf", x),
}
SCALAR_OPS: dict[str, Function] = {
    **{f"arith.{name}": _reading(signed, function) for name, function in _ON_SIGNED.items()},
    **{f"arith.{name}": _reading(unsigned, function) for name, function in _ON_UNSIGNED.items()},
    **{f"arith.{name}": function for name, function in _AS_THEY_ARE.items()},
    **{f"math.{name}": function for name, function in _MATH.items()},
    "builtin.unrealized_conversion_cast": lambda x: x,
}

_ORDERS: tuple[Function, ...] = (np.less, np.less_equal, np.greater, np.greater_equal)
_ORDERED: tuple[Function, ...] = (
    lambda a, b: np.less(a, b) & np.greater(a, b),
    *(np.equal, np.greater, np.greater_equal, np.less, np.less_equal),
    lambda a, b: np.less(a, b) | np.greater(a, b),
    lambda a, b: np.equal(a, a) & np.equal(b, b),
)
PREDICATES: dict[str, tuple[Any, ...]] = {
    "arith.cmpi": (
        *(np.equal, np.not_equal),
        *(_reading(read, order) for read in (signed, unsigned) for order in _ORDERS),
    ),
    # ueq, ugt, uge, ult, ule, une, uno and true deny one, ole, olt, oge, ogt, oeq, ord and false.
    "arith.cmpf": (*_ORDERED, *(lambda a, b, n=n: ~_ORDERED[n](a, b) for n in (6, 5, 4, 3, 2, 1, 7, 0))),
}
"""By the number that MLIR gives each."""
