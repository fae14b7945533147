"""Sizes as polynomials in the unknown ones, so that two can be proved equal before any call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from shapewise.dialects.sizes import UNKNOWN, Dim, Sizes

Term: TypeAlias = tuple[str, ...]
"""A product of names, sorted."""


@dataclass(frozen=True)
class Symbol:
    """What does not depend on a name is an int instead. What is no polynomial gets a name of its own."""

    terms: tuple[tuple[Term, int], ...]

    @staticmethod
    def named(name: str) -> Symbol:
        return Symbol((((name,), 1),))

    def __repr__(self) -> str:
        parts = (" * ".join([str(n)] * (n != 1 or not term) + list(term)) for term, n in reversed(self.terms))
        return " + ".join(parts).replace("+ -", "- ")

    def __add__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbol):
            return NotImplemented
        total = Counter(dict(self.terms))
        total.update(_terms(other))
        return _simplest(total)

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbol):
            return NotImplemented
        total: Counter[Term] = Counter()
        for term, factor in self.terms:
            for other_term, other_factor in _terms(other).items():
                total[tuple(sorted(term + other_term))] += factor * other_factor
        return _simplest(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Symbol):
            return NotImplemented
        if len(divisors := _terms(other)) == 1:
            ((names, divisor),) = divisors.items()
            if all(n % divisor == 0 and Counter(names) <= Counter(term) for term, n in self.terms):
                rest = (tuple((Counter(term) - Counter(names)).elements()) for term, _ in self.terms)
                return _simplest({term: n // divisor for term, (_, n) in zip(rest, self.terms)})
        return 1 if self == other else Symbol.named(f"(({self}) // ({other}))")

    def __le__(self, other: Dim) -> Any:
        return difference >= 0 if isinstance(difference := other - self, int) else UNKNOWN

    def __ge__(self, other: Dim) -> Any:
        return difference >= 0 if isinstance(difference := self - other, int) else UNKNOWN


def _terms(size: Dim) -> dict[Term, int]:
    return dict(size.terms) if isinstance(size, Symbol) else {(): size}


def _simplest(terms: Mapping[Term, int]) -> Dim:
    kept = {term: factor for term, factor in terms.items() if factor}
    return Symbol(tuple(sorted(kept.items()))) if kept.keys() - {()} else kept.get((), 0)


class SymbolicSizes(Sizes):
    """Runs shape rules on symbols. Sizes that come out equal are equal at every call that is accepted."""

    def __init__(self) -> None:
        self._choices = 0

    def equal(self, a: Dim, b: Dim) -> Any:
        return difference == 0 if isinstance(difference := a - b, int) else UNKNOWN

    def select(self, condition: Any, a: Dim, b: Dim) -> Dim:
        if condition is not UNKNOWN or a == b:
            return a if condition else b
        self._choices += 1
        return Symbol.named(f"?{self._choices}")
