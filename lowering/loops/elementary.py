"""Elementary functions of f32 vectors, as polynomials, since LLVM would turn them into scalar calls.

The coefficients are minimax fits. An error is relative unless it says otherwise.
"""

import math
from collections.abc import Sequence
from typing import cast

from shapewise.dialects.elements import F32, I32, I64
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.vectors import Variable, Vec

LOG2_E = math.log2(math.e)
LOWEST = -3.4028234663852886e38
"""Where a softmax's maximum starts. It is finite, so that a row of -inf never computes inf - inf."""
HEADROOM = 2.0**-8
"""Its weights carry this factor until they are normalised, so that sums of huge values stay finite."""
ROUNDER = 1.5 * 2**23
"""Adding this rounds a small number to an integer, and leaves that integer in the low bits."""
_NEGLIGIBLE = 110
"""A softmax drops weights below 2^-this, so that they are not subnormal even when scaled, which is slow."""

# 2^x on [-1/2, 1/2], and e^x on the same times ln 2. Both are exact at 0.
_EXP2 = (1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273)
_EXP = (1.0, 0.999999707, 0.499991483, 0.166676376, 0.0418980974, 0.00829028345)
# (log(1 + x) - x) / x^2, for 1 + x within a factor of sqrt(2) of 1.
_LOG = (
    -0.499999916,
    0.333339502,
    -0.250017552,
    0.199620721,
    -0.165705086,
    0.149179747,
    -0.14307519,
    0.08734836,
)
# In x^2: (sin(x) - x) / x^3 up to pi/2; then the numerators and denominators of tanh(x) / x and erf(x) / x.
_SIN = (-0.166666594, 0.00833306185, -0.000198092596, 2.6049795e-06)
_TANH = (
    (1.0, 0.133810273, 0.00349559005, 2.06091124e-05, 1.33547e-08),
    (1.0, 0.467143429, 0.0258769896, 0.00032856379, 7.77657476e-07),
)
_ERF = (
    (1.12837915, 0.189667463, 0.0526681711, 0.0037383745, 0.000285063018, 2.06647077e-06),
    (1.0, 0.501421194, 0.113819226, 0.0149143339, 0.00115738339, 3.82700377e-05),
)
_TURNS_PER_RADIAN = (0, 0x28BE60DB9391054A, 0x7F09D5F47D4D3770, 0x36D8A5664F10E410)
"""1 / (2 pi) in 64-bit words, the first of them before the point."""
_SMALL_ANGLE = 2.0**13


def _in_parts(number: float, count: int) -> list[float]:
    """Terms that add up to the number. All but the last have 10 bits, so their multiples are exact."""
    if count == 1:
        return [number]
    fraction, exponent = math.frexp(number)
    head = math.ldexp(round(fraction * 2**10), exponent - 10)
    return [head, *_in_parts(number - head, count - 1)]


def _plus_multiple(x: Vec, times: Vec, parts: Sequence[float]) -> Vec:
    for part in parts:
        x = times.fma(part, x)
    return x


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _clamp(x: Vec, low: float, high: float) -> Vec:
    """NaN stays NaN."""
    return x.like(high).min(x.like(low).max(x))


def _bits(x: Vec) -> tuple[Vec, int]:
    """Those of an f32 or an f64, and which of them is its sign."""
    return x.bits_as(I32 if x.element is F32 else I64), 1 << (x.element.bits - 1)


def magnitude(x: Vec) -> Vec:
    bits, sign = _bits(x)
    return (bits & ~sign).bits_as(x.element)


def times_sign(x: Vec, signed: Vec) -> Vec:
    """-x where the sign bit of `signed` is set."""
    bits, sign = _bits(x)
    return (bits ^ (signed.bits_as(bits.element) & sign)).bits_as(x.element)


def nearest(x: Vec) -> Vec:
    """The nearest whole number, and of two the even one."""
    size, whole = magnitude(x), 2.0 ** (23 if x.element is F32 else 52)
    return (size < whole).where(times_sign(size + whole - whole, x), x)


def _power_of_two(biased: Vec) -> Vec:
    """From its exponent's field, in the low bits. A field of 0 gives 0."""
    return (biased.bits_as(I32) << 23).bits_as(F32)


def softmax_exp(x: Vec, times: float = 1) -> Vec:
    """e^x for x <= 88, within 3e-7 + 1e-7 |x|; 0 below 2^-109.5, and NaN for NaN. `times` is free."""
    x = x.like(-_NEGLIGIBLE / LOG2_E).max(x)
    biased = x.fma(LOG2_E, ROUNDER + _NEGLIGIBLE)
    return _weight(biased, x.fma(LOG2_E, (ROUNDER + _NEGLIGIBLE) - biased), times)


def softmax_exp2(x: Vec, times: float = 1) -> Vec:
    """Likewise 2^x, with two multiplications fewer."""
    x = x.like(-_NEGLIGIBLE).max(x)
    biased = x + (ROUNDER + _NEGLIGIBLE)
    return _weight(biased, x - (biased - (ROUNDER + _NEGLIGIBLE)), times)


def _weight(biased: Vec, fraction: Vec, times: float) -> Vec:
    coefficients = [times * 2 ** (127 - _NEGLIGIBLE) * c for c in _EXP2]
    return _polynomial(fraction, coefficients) * _power_of_two(biased)


def exp(x: Vec) -> Vec:
    """Within 5e-7. It is the square of e^(x/2), so that it overflows and underflows as a product does."""
    x = _clamp(x, -120, 90)
    biased = x.fma(LOG2_E / 2, ROUNDER + 127)
    rest = _plus_multiple(x, biased - (ROUNDER + 127), _in_parts(-2 * math.log(2), 2))
    root = _polynomial(rest, [c / 2**n for n, c in enumerate(_EXP)]) * _power_of_two(biased)
    return root * root


def log(x: Vec) -> Vec:
    """Within 2e-7."""
    is_subnormal = x < 2.0**-126
    bits = is_subnormal.where(x * 2.0**24, x).bits_as(I32)
    exponent = (bits - 0x3F3504F3).shift_right(23, signed=True)  # the bits of sqrt(1/2)
    rest = (bits - (exponent << 23)).bits_as(F32) - 1
    exponent = is_subnormal.where(exponent - 24, exponent)
    of_fraction = (_polynomial(rest, _LOG) * rest).fma(rest, rest)
    result = _plus_multiple(of_fraction, exponent.to(F32), _in_parts(math.log(2), 2)[::-1])
    return (x > 0).where((x < math.inf).where(result, x), x.equals(0).where(-math.inf, math.nan))


def _sigmoidal(x: Vec, fit: Sequence[Sequence[float]], limit: float) -> Vec:
    """An odd function that rises to 1, which f32 cannot tell it from past `limit`."""
    square = x * x
    ratio = x * _polynomial(square, fit[0]) / _polynomial(square, fit[1])
    return _clamp((square > limit**2).where(x, ratio), -1, 1)


def tanh(x: Vec) -> Vec:
    """Within 5e-7."""
    return _sigmoidal(x, _TANH, 9)


def erf(x: Vec) -> Vec:
    """Within 5e-7."""
    return _sigmoidal(x, _ERF, 3.9)


def sin(x: Vec) -> Vec:
    """Within 2e-7, absolute, for every finite x."""
    return times_sign(_sine(magnitude(x), 0), x)


def cos(x: Vec) -> Vec:
    """Within 2e-7, absolute, for every finite x."""
    return (magnitude(x) < 2**-12).where(1, _sine(magnitude(x), 1))  # exact at 0


def _sine(x: Vec, quarters: int) -> Vec:
    """sin(x + quarters * pi/2) for x >= 0. Whole half turns are taken off, and each flips the sign."""
    biased = x.fma(1 / math.pi, quarters / 2) + ROUNDER
    near = _plus_multiple(x, biased - ROUNDER - quarters / 2, _in_parts(-math.pi, 4))
    angle = Variable(times_sign(near, biased.bits_as(I32) << 31))
    with cast(Builder, x.math).when((is_large := x > _SMALL_ANGLE).any()):
        angle.value = is_large.where(_folded(x, quarters) + (x - x), angle.value)  # infinity gives NaN
    square = angle.value * angle.value
    return _clamp((_polynomial(square, _SIN) * square).fma(angle.value, angle.value), -1, 1)


def _folded(x: Vec, quarters: int) -> Vec:
    """The angle within pi/2 of 0 that has the same sine, for a large x.

    In 64-bit fixed point whole turns overflow and vanish, so only one window of 1 / (2 pi) matters.
    """
    bits = x.bits_as(I32).to(I64)
    start = bits.shift_right(23) - (150 - 64)
    word, shift = start.shift_right(6, signed=True), start & 63
    high, low = (
        word.equals(0).where(a, word.equals(1).where(b, word.like(c)))
        for a, b, c in (_TURNS_PER_RADIAN[:3], _TURNS_PER_RADIAN[1:])
    )
    window = (high << shift) | low.shift_right(1).shift_right(63 - shift)
    turns = (((bits & 0x7FFFFF) | 0x800000) * window).shift_right(32).to(I32) + (quarters << 30)
    rest = (turns << 1).to(F32) * (math.pi / 2**32)
    return times_sign(rest, turns + (1 << 30))


def power(base: Vec, exponent: Vec) -> Vec:
    """C's pow, within 5e-7 * (1 + |exponent * log(base)|)."""
    if (number := exponent.number) in (1, 2, 3, 4, -1, -2):
        product = math.prod([base] * (int(abs(number)) - 1), start=base)
        return product if number > 0 else 1 / product
    size = magnitude(base)
    result = (size.equals(1) | exponent.equals(0)).where(1, exp(exponent * log(size)))
    result = exponent.equals(1).where(size, result)
    is_whole = nearest(exponent).equals(exponent)
    is_odd = is_whole & ~nearest(exponent * 0.5).equals(exponent * 0.5)
    has_no_root = (base < 0) & (base > -math.inf) & ~is_whole
    return has_no_root.where(math.nan, is_odd.where(times_sign(result, base), result))
