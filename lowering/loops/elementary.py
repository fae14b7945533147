"""Exponentials as polynomials, since LLVM would turn a vector exp into scalar calls."""

import math
from collections.abc import Sequence

from shapewise.dialects.elements import F32, I32
from shapewise.lowering.loops.vectors import Vec

LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23
"""Adding this rounds a small number to an integer, and leaves that integer in the low bits."""

# Minimax for 2^x on [-1/2, 1/2], exact at 0.
_EXP2 = (1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273)
_TANH_OVER_X = (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def exp2(x: Vec) -> Vec:
    """2^x for x <= 127, within 3e-7 of its value; 0 from -126.5 down, and NaN for NaN."""
    x = x.like(-127).max(x)
    biased = x + (ROUNDER + 127)
    fraction = x - (biased - (ROUNDER + 127))
    return _polynomial(fraction, _EXP2) * (biased.bits_as(I32) << 23).bits_as(F32)


def tanh(x: Vec) -> Vec:
    """Within 1e-6 of its value. Near 0, where the exponential form cancels, a series takes over."""
    square = x * x
    far = 1 - 2 / (exp2(x.like(60).min(x * (2 * LOG2_E))) + 1)
    return (square < 0.1).where(x * _polynomial(square, _TANH_OVER_X), far)
