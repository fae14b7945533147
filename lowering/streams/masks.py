"""Which keys a stream may pass over: those at which every state takes in its identity.

For each comparison of indices, assume it false, or true, and fold what follows. With `key <= row` false,
`where(key <= row, s, -inf)` is -inf, so its maximum gains nothing and its weight is 0. That weight times a
value is 0 only if the value is finite, which a call then has to check.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from shapewise.dialects.elements import BOOL
from shapewise.dialects.tile.formulas import Formula
from shapewise.lowering.fusion.axes import Axis
from shapewise.lowering.streams.terms import NUMPY, Term, parts

_MOST_FACTORS, _LARGEST_CONSTANT = 2, 1e2
"""A product of so many tame loads, times such a constant, is still finite."""


class Bounds(NamedTuple):
    shown: list[Formula]
    """A key at which any of these is negative is hidden."""
    tame: list[Term]
    """The loads that must be small and finite, or no key is."""


def value_if(term: Term, assumed: Mapping[Term, float], tame: set[Term] | None = None) -> float | None:
    """What it then is, if that is known. Given `tame`, it may assume loads finite, and adds them to that."""
    known: dict[Term, float | None] = dict(assumed)
    for part in parts([term], stop=assumed):
        if part not in known:
            known[part] = _value(part, [known[x] for x in part.operands], tame)
    return known[term]


def _value(term: Term, operands: list[float | None], tame: set[Term] | None) -> float | None:
    if term.kind == "where":
        return None if operands[0] is None else operands[1 if operands[0] else 2]
    if term.kind not in NUMPY or (
        term.kind == "cast" and not term.element.is_float and term.operands[0].element.is_float
    ):
        return term.constant
    if None not in operands:
        with np.errstate(all="ignore"):
            result = NUMPY[term.kind](
                *(np.asarray(n, x.element.dtype) for n, x in zip(operands, term.operands))
            )
            return np.asarray(result).astype(term.element.dtype).item()
    number = next((x for x in operands if x is not None), None)
    if number is None or (term.element is not BOOL and not term.element.is_float):
        return None
    if number != number and term.element is not BOOL:
        return number
    if (term.kind, number) in (("and", False), ("or", True), ("max", math.inf)):
        return number
    is_absorbed = (term.kind, number) in (("mul", 0), ("add", -math.inf)) or (term.kind, operands[0]) == (
        "sub",
        -math.inf,
    )
    return number if is_absorbed and _assume_finite(term.operands[operands.index(None)], tame) else None


def _assume_finite(term: Term, tame: set[Term] | None) -> bool:
    if tame is None or _degree(term) > _MOST_FACTORS:
        return False
    tame.update(part for part in parts([term]) if part.kind == "load" and part.element.is_float)
    return True


def _degree(term: Term) -> float:
    """Of a polynomial in loads."""
    if term.kind in ("load", "index", "constant"):
        return term.kind != "constant" if abs(term.constant or 0) <= _LARGEST_CONSTANT else math.inf
    degrees = list(map(_degree, term.operands))
    if term.kind in ("mul", "dot"):
        return (
            sum(degrees)
            if all(degrees)
            or max(degrees) < _MOST_FACTORS
            or all(abs(x.constant or 0) <= 1 for x in term.operands)
            else math.inf
        )
    is_linear = term.kind in ("add", "sub", "neg", "abs", "max", "min") or (
        term.kind == "cast" and term.element.bits >= 32
    )
    return max(degrees) if is_linear else math.inf


def bounds_of(states: Collection[Term], key: Axis, outer: Collection[Axis]) -> Bounds:
    """`outer` are the axes that a task has a share of."""
    shown, tame, everything = [], set[Term](), parts(states)
    # A maximum that is not finite spoils its row whatever else is passed over.
    maxima = dict.fromkeys(
        (term for term in everything if term.kind == "reduce_max" and term.over is key), 0.0
    )
    for test in everything:
        if test.kind == "index" and test.element is BOOL and key in test.axes and test.axes <= {key, *outer}:
            for holds in (False, True):
                if (needed := _if_all_gain_nothing(states, maxima | {test: holds})) is not None:
                    shown.append(-test.detail - 1 if holds else test.detail)
                    tame |= needed
    return Bounds(shown, sorted(tame, key=lambda term: term.number))


def _if_all_gain_nothing(states: Iterable[Term], assumed: Mapping[Term, float]) -> set[Term] | None:
    tame: set[Term] = set()
    for state in states:
        values = [value_if(operand, assumed, tame) for operand in state.operands]
        identity = -math.inf if state.kind == "reduce_max" else 0
        if state.kind == "top" or identity not in values:
            return None
        others = [x for x, value in zip(state.operands, values) if value != identity]
        if not all(_assume_finite(other, tame) for other in others):
            return None
    return tame
