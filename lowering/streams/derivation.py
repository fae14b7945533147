"""Deriving a stream: the state to carry from block to block, how two states combine, and how to finish.

A reduction can run before an earlier one has ended if its term *separates*: if it is a sum of products
`G(x) * H(d)`, where x varies along the keys and d is the earlier result. For softmax attention,

    sum(exp(s - m) / t * v)  =  exp(M - m) / t  *  sum(exp(s - M) * v)

whatever M is. So the state is `M = max(s)` and the last sum, in which M is that of the keys seen so far.
When M grows, the sum is *re-based*: multiplied by `exp(M_old - M_new)`. The first factor waits for the end.
A difference `x - d` is likewise kept about a running centre C, and re-based by `C_old - C_new`. For a
variance that gives the merge of Chan, Golub and LeVeque.

Algebra alone is not enough. Multiplied out, `sum((y - b * x) ** 2)` would cancel, and `sum(x / m * y)`
would overflow where dividing first does not. Such terms are refused. And one infinite value can be in several
summands, whose sum is then NaN. Such a sum is *checked*: if it is not finite, it is taken again as written.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, reduce
from string import ascii_lowercase
from typing import NamedTuple

from shapewise.dialects.elements import F32, F64
from shapewise.lowering.fusion.axes import Axis
from shapewise.lowering.fusion.steps import Illegal
from shapewise.lowering.loops.elementary import HEADROOM, LOWEST
from shapewise.lowering.streams.masks import value_if
from shapewise.lowering.streams.terms import Term, Terms, parts

_MOST_SUMMANDS = 16
_MILD_FACTOR = 1e3
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "dot": "*"}
Side = Callable[[Term], Term]
"""Gives a function of the state as one of the two states that are combined has it, or their result."""


class Inseparable(Illegal):
    """Names the op at which a derivation stopped."""


class Shift(NamedTuple):
    """`exp(slope * (x - top))`, where `top` is a running maximum of x and the slope is not negative."""

    x: Term
    top: Term
    slope: Term
    is_tame: bool
    """Whether the result is NaN anyway if x is ever +inf, so that a softmax's quicker exp will do."""


class Centred(NamedTuple):
    """`x - centre`, where the centre is a running maximum or mean of x."""

    x: Term
    centre: Term


class Basis(NamedTuple):
    """A product that is summed along the keys: the G(x) of a summand."""

    factors: tuple[Term, ...] = ()
    shifts: tuple[Shift, ...] = ()
    centred: tuple[Centred, ...] = ()

    @property
    def may_be_infinite(self) -> bool:
        """A weight is at most 1, and a difference from the mean is NaN if any x is infinite."""
        return bool(self.factors) or any(centre.kind == "max" for _, centre in self.centred)

    def times(self, other: Basis) -> Basis:
        def age(part: Shift | Centred) -> tuple[int, int]:
            return part[0].number, part[1].number

        return Basis(
            tuple(sorted(self.factors + other.factors, key=lambda term: term.number)),
            tuple(sorted(self.shifts + other.shifts, key=age)),
            tuple(sorted(self.centred + other.centred, key=age)),
        )


Summand = tuple[Term, Basis]
"""H(d), and G(x)."""


class Derivation:
    """Raises Inseparable."""

    def __init__(self, terms: Terms, key: Axis, channels: Collection[Axis], outputs: Iterable[Term]) -> None:
        self.terms, self.key, self._channels = terms, key, channels
        self.rules: dict[Term, Callable[[Side, Side, Side], Term]] = {}
        """The state: reductions of one block, each with what combines two of its kind."""
        self._finished: dict[Term, Term] = {}
        self._is_dependent = cache(
            lambda term: term.over is key or any(map(self._is_dependent, term.operands))
        )
        for term in parts(outputs):
            if term.over is key:
                self._finished[term] = self._separate(term)
        self.outputs = [self.finished(term) for term in outputs]
        """In terms of the final state."""
        self.states = self._needed_states()

    def leaf(self, state: Term, side: int = 0) -> Term:
        return self.terms.make("state", (), state.element, (state, side), state.axes)

    def finished(self, term: Term) -> Term:
        return term.replaced(self._finished)

    def _final(self, term: Term) -> Term:
        """From a function of a block's state, that of the final state."""
        return term.replaced({state: self.leaf(state) for state in self.rules})

    def combined(self) -> dict[Term, Term]:
        """Each state's next value, from leaves of the sides 0 and 1."""
        results: dict[Term, Term] = {}
        leaves = [{state: self.leaf(state, side) for state in self.rules} for side in range(2)]
        for state, rule in self.rules.items():
            sides = (lambda term, changes=changes: term.replaced(changes) for changes in (*leaves, results))
            results[state] = rule(*sides)
        return results

    def _needed_states(self) -> list[Term]:
        needed, combined = set[Term](), self.combined()
        pending = [*self.outputs, *(term.detail for term in parts(self.outputs) if term.kind == "checked")]
        while found := {term.detail[0] for term in parts(pending) if term.kind == "state"} - needed:
            needed |= found
            pending = [combined[state] for state in found]
        return [state for state in self.rules if state in needed]

    def __str__(self) -> str:
        """The state, with a letter for each value that needs no earlier result."""
        letters: dict[Term, str] = {}

        def text(term: Term, is_operand: bool = False) -> str:
            if term.constant is not None:
                return f"{term.constant:g}"
            if not self._is_dependent(term):
                return letters.setdefault(term, ascii_lowercase[len(letters) % 26])
            shown = [x for x in term.operands if x.constant not in (LOWEST, -LOWEST, HEADROOM)]
            if term.kind == "cast" or len(shown) < len(term.operands):
                return text(shown[0], is_operand)
            if sign := _SIGNS.get(term.kind):
                joined = f" {sign} ".join(text(x, sign != "*" or x.kind != "mul") for x in shown)
                return f"sum({joined})" if term.kind == "dot" else f"({joined})" if is_operand else joined
            return f"{term.kind.removeprefix('reduce_')}({', '.join(map(text, shown))})"

        states = ", ".join(dict.fromkeys(map(text, self.states)))
        legend = ", ".join(f"{letter} is {self.terms.origin(term)}" for term, letter in letters.items())
        return f"it carries {states}, where {legend}"

    def _stop(self, term: Term, why: str) -> Illegal:
        return Inseparable(f"the derivation stops at {self.terms.origin(term)}: {why}")

    def _plain(self, state: Term) -> Term:
        """A reduction that needs no re-basing."""
        kind = "max" if state.kind == "reduce_max" else "add"
        self.rules.setdefault(
            state,
            lambda a, b, _: b(state) if state.kind == "top" else self.terms.map(kind, a(state), b(state)),
        )
        return state

    def _separate(self, term: Term) -> Term:
        """A reduction along the keys, in terms of the final state."""
        if not any(map(self._is_dependent, term.operands)):
            return self.leaf(self._plain(term))
        if term.kind == "top":
            raise self._stop(term, "rounding may tie what it sorts")
        if term.kind == "reduce_max":
            return self._among_extremes(term) or self._at_the_extreme(*term.operands)
        summands = reduce(self._times, map(self._expand, term.operands))
        if sum(self._degree(x, self._cancellation) for x in term.operands) > 1:
            raise self._stop(term, "multiplied out, its differences would cancel")
        roots = sum(self._degree(x, self._scaling) for x in term.operands)
        if roots and not max(len(basis.factors + basis.centred) for _, basis in summands) <= roots <= 2:
            raise self._stop(term, "scaled only at the end, its terms could overflow or vanish")
        sums = [self.finished(factor) * self.leaf(self._sum(basis)) for factor, basis in summands]
        total = reduce(Term.__add__, sums)
        if len(summands) == 1 or not any(basis.may_be_infinite for _, basis in summands):
            return total
        as_written = self.terms.like(term, tuple(map(self.finished, term.operands)))
        return self.terms.make("checked", [total], total.element, as_written)

    def _degree(self, term: Term, own: Callable[[Term], float]) -> float:
        """The most of something that `_expand` multiplies together, given what one op has of it."""
        if self.key not in term.axes or not self._is_dependent(term) or term.kind == "exp":
            return 0
        inner = [self._degree(x, own) for x in term.operands]
        return max(own(term), {"mul": sum(inner), "pow": 2 * inner[0]}.get(term.kind, max(inner)))

    def _difference(self, term: Term) -> tuple[Term, Term, int] | None:
        """(x, d, sign), if the term is `sign * (x - d)` and only d is an earlier result."""
        for sign in (1, -1) if term.kind == "sub" else ():
            x, subtracted = term.operands[::sign]
            if not self._is_dependent(x) and self.key not in subtracted.axes:
                return x, subtracted, sign
        return None

    def _cancellation(self, term: Term) -> float:
        """1 for a sum or a difference, unless it is kept about a mean, or about just what is subtracted."""
        if not (difference := self._difference(term)):
            return term.kind in ("add", "sub")
        x, subtracted, _ = difference
        return self.terms.reduce("max", x, self.key) in parts([subtracted])[:-1]

    def _scaling(self, term: Term) -> float:
        """What a factor that waits for the end risks: nothing on a weight, and else the range of f32.

        A root counts 1. It makes up for one value in the product, since the squares under it were in range.
        """
        if term.kind not in ("mul", "div") or all(self.key in x.axes for x in term.operands):
            return 0
        factor, scaled = sorted(term.operands, key=lambda x: self.key in x.axes)
        bases = [basis for _, basis in self._expand(scaled)]
        is_bounded = not any(basis.factors or basis.centred for basis in bases)
        is_normaliser = all(basis.shifts for basis in bases) and _is_weight(factor)
        if is_bounded or is_normaliser or 1 / _MILD_FACTOR <= abs(factor.constant or 0) <= _MILD_FACTOR:
            return 0
        return 1 if any(x.kind == "sqrt" for x in parts([factor], stop=self._finished)) else math.inf

    def _times(self, left: Sequence[Summand], right: Sequence[Summand]) -> list[Summand]:
        return self._gathered([(a * b, x.times(y)) for a, x in left for b, y in right])

    def _gathered(self, summands: Sequence[Summand]) -> list[Summand]:
        factors: dict[Basis, Term] = {}
        for factor, basis in summands:
            factors[basis] = factors[basis] + factor if basis in factors else factor
        if len(factors) > _MOST_SUMMANDS:
            raise self._stop(summands[0][0], f"it has more than {_MOST_SUMMANDS} summands")
        return [(factor, basis) for basis, factor in factors.items()]

    def _expand(self, term: Term) -> list[Summand]:
        one, (a, *rest) = self.terms.constant(1), term.operands or (term,)
        if not self._is_dependent(term) and self.key in term.axes:
            return [(one, Basis((term.to(F32),)))]
        if term.element is not F32:
            raise self._stop(term, "rounding does not separate")
        if self.key not in term.axes:
            return [(term, Basis())]
        if difference := self._difference(term):
            x, subtracted, sign = difference
            centre = self._centre(x, subtracted)
            offset = self._final(centre) - subtracted
            return [(one * sign, Basis(centred=(Centred(x, centre),))), (offset * sign, Basis())]
        match term.kind:
            case "add" | "sub":
                sign = 1 if term.kind == "add" else -1
                return self._gathered([*self._expand(a), *((f * sign, x) for f, x in self._expand(rest[0]))])
            case "neg":
                return [(factor * -1, basis) for factor, basis in self._expand(a)]
            case "mul":
                return self._times(self._expand(a), self._expand(rest[0]))
            case "pow" if rest[0].constant == 2:
                return self._times(self._expand(a), self._expand(a))
            case "div" if self.key not in rest[0].axes:
                return [(factor / rest[0], basis) for factor, basis in self._expand(a)]
            case "exp":
                return [self._exponential(term)]
        raise self._stop(term, "it mixes the keys with an earlier result in a way that does not separate")

    def _slope(self, term: Term) -> tuple[Term, Term]:
        """(x, c), if the term is `c * x` plus what does not vary along the keys."""
        if not self._is_dependent(term):
            return term, self.terms.constant(1)
        varying = [place for place, x in enumerate(term.operands) if self.key in x.axes]
        if len(varying) == 1 and term.element is F32:
            (place,) = varying
            other = term.operands[place - 1]
            x, slope = self._slope(term.operands[place])
            if term.kind in ("add", "sub", "neg"):
                return x, slope * -1 if (term.kind, place) in (("sub", 1), ("neg", 0)) else slope
            if (term.kind, place) in (("mul", 0), ("mul", 1), ("div", 0)) and not self._is_dependent(other):
                return x, self.terms.map(term.kind, slope, other)
        raise self._stop(term, "it is no multiple of one score plus what is the same for all keys")

    def _maximum(self, x: Term) -> Term:
        return self._plain(self.terms.reduce("max", x, self.key))

    def _exponential(self, term: Term) -> Summand:
        """`exp(f(x))` is `exp(f(top)) * exp(slope * (x - top))`, where f is linear."""
        terms, (exponent,) = self.terms, term.operands
        x, slope = self._slope(exponent)
        greatest = terms.reduce("max", x, self.key)
        at_infinity = value_if(exponent, {x: math.inf, greatest: math.inf})
        if (slope.constant or 0) > 0 and at_infinity is not None and math.isnan(at_infinity):
            top = self._maximum(x).max(LOWEST)
            factor = terms.map("exp", exponent.replaced({x: self._final(top)} | self._finished))
            return factor / HEADROOM, Basis(shifts=(Shift(x, top, slope, True),))
        sign = terms.map("where", terms.map("lt", slope, 0), -1, 1)
        top = self._maximum(x * sign).max(LOWEST).min(-LOWEST)
        # The greatest x is among the terms too. If that one is NaN, so is their sum.
        extremes = [self._final(top) * sign, self.leaf(self._maximum(x))]
        at_top, at_greatest = (exponent.replaced({x: extreme} | self._finished) for extreme in extremes)
        factor = terms.map("exp", terms.map("where", at_greatest.equals(at_greatest), at_top, at_greatest))
        return factor, Basis(shifts=(Shift(x * sign, top, slope * sign, False),))

    def _centre(self, x: Term, subtracted: Term) -> Term:
        """A running value near to what is subtracted from x, and that is not finite only if that is not."""
        reducers = [term for term in parts([subtracted]) if term.over is self.key]
        if self.terms.reduce("max", x, self.key) in reducers:
            return self._maximum(x).max(LOWEST)
        for total in (self.terms.reduce("sum", x.to(element), self.key) for element in (F64, F32)):
            if total in reducers:
                count = self._plain(self.terms.reduce("sum", self.terms.constant(1, F64), self.key))
                return (self._plain(total).to(F64) / count.max(1)).to(F32)
        raise self._stop(
            subtracted, "what is subtracted is neither the maximum nor the mean of what it is taken from"
        )

    def _sum(self, basis: Basis) -> Term:
        """The state that sums it. Re-basing a difference needs the sums that lack it."""
        terms = self.terms
        factors = [*basis.factors, *(x - centre for x, centre in basis.centred)]
        for x, top, slope, is_tame in basis.shifts:
            weight = terms.map("exp", (x - top) * slope, flag="softmax" if is_tame else None)
            factors.insert(0, weight * HEADROOM if is_tame else weight)
        sides = [
            [x for x in factors if x.axes.isdisjoint(self._channels) == is_left] for is_left in (True, False)
        ]
        products = [reduce(Term.__mul__, side) for side in sides if side] or [terms.constant(1)]
        state = (
            terms.make("dot", products, F32, (self.key,))
            if products[1:]
            else terms.reduce("sum", products[0], self.key)
        )
        for place in range(len(basis.centred)):
            self._sum(basis._replace(centred=basis.centred[:place] + basis.centred[place + 1 :]))

        def rebased(old: Side, new: Side, kept: tuple[Centred, ...], left: tuple[Centred, ...]) -> Term:
            if not left:
                moves = (
                    terms.map("exp", (old(s.top) - new(s.top)) * s.slope, flag="softmax")
                    for s in basis.shifts
                )
                return reduce(Term.__mul__, moves, old(self._sum(basis._replace(centred=kept))))
            step = (old(left[0].centre) - new(left[0].centre)).max(LOWEST)
            return rebased(old, new, (*kept, left[0]), left[1:]) + rebased(old, new, kept, left[1:]) * step

        def rule(a: Side, b: Side, new: Side) -> Term:
            return terms.map("add", *(rebased(old, new, (), basis.centred) for old in (a, b)), flag="fused")

        self.rules.setdefault(state, rule)
        return state

    def _at_the_extreme(self, term: Term) -> Term:
        """The greatest of a monotonic function of x is that function of the greatest x, or of the least."""
        inner = term
        while (
            inner.kind in ("mul", "div")
            and self.key not in inner.operands[1].axes
            and _is_weight(inner.operands[1])
        ):
            inner = inner.operands[0]
        x, slope = self._slope(inner.operands[0] if inner.kind == "exp" else inner)
        if not slope.constant:
            raise self._stop(term, "the sign of its slope is not known")
        sign = math.copysign(1, slope.constant)
        both = [
            term.replaced({x: self.leaf(self._maximum(x * s)) * s} | self._finished) for s in (sign, -sign)
        ]
        return both[0].max(both[1])  # the other end only brings its NaN

    def _among_extremes(self, state: Term) -> Term | None:
        """A maximum that depends only on which keys hold an extreme of x, as that of an argmax does.

        A block whose own extreme loses has no such key, so it counts for what it would be without any.
        """
        (source,) = state.operands
        for hit in (term for term in parts([source]) if term.kind == "eq" and self._is_dependent(term)):
            x, extreme = sorted(hit.operands, key=self._is_dependent)
            missed = source.replaced({hit: self.terms.constant(False, hit.element)})
            (top, is_mirrored), (base, x_is_mirrored) = _before_signs(extreme), _before_signs(x)
            is_its_own = top.kind == "reduce_max" and _before_signs(top.operands[0]) == (
                base,
                is_mirrored ^ x_is_mirrored,
            )
            if is_its_own and top in self.rules and not self._is_dependent(missed):
                otherwise = self._maximum(missed)

                def rule(a: Side, b: Side, new: Side, top: Term = top, otherwise: Term = otherwise) -> Term:
                    found = (
                        self.terms.map("where", old(top).equals(new(top)), old(state), old(otherwise))
                        for old in (a, b)
                    )
                    return self.terms.map("max", *found)

                self.rules[state] = rule
                return self.leaf(state)
        return None


def _is_weight(term: Term) -> bool:
    """Whether it is plain that it is not negative."""
    if term.kind in ("add", "mul", "div", "reduce_sum", "where"):
        return all(map(_is_weight, term.operands[term.kind == "where" :]))
    return term.kind == "exp" or (term.constant is not None and term.constant >= 0)


def _before_signs(term: Term) -> tuple[Term, bool]:
    """What lies behind negations and casts among floats, and whether it is negated."""
    is_negated = False
    while term.kind in ("neg", "not") or (
        term.kind == "cast"
        and term.element.is_float
        and term.operands[0].element.is_float
        and _keeps_values(term)
    ):
        term, is_negated = term.operands[0], is_negated ^ (term.kind != "cast")
    return term, is_negated


def _keeps_values(cast: Term) -> bool:
    """It widens, or it narrows a maximum back to the element that its terms had."""
    (source,) = cast.operands
    is_undone = (
        source.kind == "reduce_max"
        and source.operands[0].kind == "cast"
        and source.operands[0].operands[0].element is cast.element
    )
    return cast.element.bits > source.element.bits or is_undone
