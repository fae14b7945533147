"""The one symbolic size: a polynomial in named sizes, so that two can be proved equal before any call.

In the IR it is text, as in "b0 * b1, (b1 + 3) // 4", where b1 is axis 1 of the op's second operand.
"""

from __future__ import annotations

import ast
import math
import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from string import ascii_lowercase
from typing import Any, TypeAlias

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import UNKNOWN, Dim, Shape, Sizes


@dataclass(frozen=True)
class Quotient:
    """Rounded down. A dividend by a number is never negative, so code that truncates gives the same."""

    dividend: Symbol
    divisor: Dim

    def __repr__(self) -> str:
        parts = (f"({part})" if " " in repr(part) else repr(part) for part in (self.dividend, self.divisor))
        return "({} // {})".format(*parts)


Term: TypeAlias = tuple[str | Quotient, ...]
"""A product, sorted. Each of its parts is a size, and so is not negative."""


@dataclass(frozen=True)
class Symbol:
    """It takes Python's `+ - * // %`. What depends on no name is an int instead."""

    terms: tuple[tuple[Term, int], ...]

    @staticmethod
    def named(name: str | Quotient) -> Symbol:
        return Symbol((((name,), 1),))

    @property
    def name(self) -> str | None:
        """If it is only a name."""
        match self.terms:
            case [((str(name),), 1)]:
                return name
        return None

    def __repr__(self) -> str:
        products = (term if factor == 1 and term else (factor, *term) for term, factor in self.terms)
        return " + ".join(" * ".join(map(str, parts)) for parts in products).replace("+ -", "- ")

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
                total[tuple(sorted(term + other_term, key=str))] += factor * other_factor
        return _simplest(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return self._over(other) if other >= 0 else (-self)._over(-other)
        if not isinstance(other, Symbol):
            return NotImplemented
        exact = exact_quotient(self, other)
        return Symbol.named(Quotient(self, other)) if exact is None else exact

    def _over(self, divisor: int) -> Dim:
        """Whole multiples of the divisor come out, which leaves a dividend that is not negative."""
        if all(factor < 0 for term, factor in self.terms if term):
            return -((divisor - 1 - self) // divisor)
        whole = _simplest({term: factor // divisor for term, factor in self.terms})
        rest = _simplest({term: factor % divisor for term, factor in self.terms})
        if not isinstance(rest, Symbol):
            return whole
        common = math.gcd(divisor, *(factor for term, factor in rest.terms if term))
        reduced = _simplest({term: factor // common for term, factor in rest.terms})
        return whole + Symbol.named(Quotient(reduced, divisor // common))

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __le__(self, other: Dim) -> Any:
        return difference >= 0 if isinstance(difference := other - self, int) else UNKNOWN

    def __ge__(self, other: Dim) -> Any:
        return difference >= 0 if isinstance(difference := self - other, int) else UNKNOWN


def _terms(size: Dim) -> dict[Term, int]:
    return dict(size.terms) if isinstance(size, Symbol) else {(): size}


def _simplest(terms: Mapping[Term, int]) -> Dim:
    kept = {term: factor for term, factor in terms.items() if factor}
    if not kept.keys() - {()}:
        return kept.get((), 0)
    return Symbol(tuple(sorted(kept.items(), key=lambda item: (not item[0], str(item[0])))))


def exact_quotient(dividend: Dim, divisor: Symbol) -> Dim | None:
    """The quotient, if the divisor is seen to divide at every size: 4 m n - 4 m over n - 1 is 4 m."""

    def leading(size: Dim) -> tuple[Term, int]:
        return max(_terms(size).items(), key=lambda pair: (len(pair[0]), sorted(map(repr, pair[0]))))

    (parts, number), quotient = leading(divisor), 0
    while dividend != 0:  # long division
        term, factor = leading(dividend)
        if factor % number or not Counter(parts) <= Counter(term):
            return None
        step = _simplest({tuple((Counter(term) - Counter(parts)).elements()): factor // number})
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def value_of(size: Dim, values: Mapping[str, Dim]) -> Dim:
    """With `values` in place of the names: ints, other symbols, or indices of the loop builder."""
    if not isinstance(size, Symbol):
        return size
    total: Dim = 0
    for term, product in size.terms:
        for part in term:
            if isinstance(part, str):
                product = product * values[part]
            else:
                product = product * (value_of(part.dividend, values) // value_of(part.divisor, values))
        total = total + product
    return total


def names_in(size: Dim) -> Iterator[str]:
    for term in _terms(size):
        for part in term:
            yield from (
                [part] if isinstance(part, str) else [*names_in(part.dividend), *names_in(part.divisor)]
            )


def is_natural(size: Dim) -> bool:
    """Whether it is seen not to be negative."""
    return all(factor >= 0 for factor in _terms(size).values())


@dataclass
class Guards:
    """What a trace took from the sizes of one call. Its program serves every call for which they `hold`."""

    axes: list[tuple[int, int, str]] = field(default_factory=list)
    """Each dynamic size: the number of its argument, its axis, and its name."""
    answers: dict[tuple[Symbol, Any], bool] = field(default_factory=dict)
    """For a size and `operator.eq` or `operator.ge`, how it compared with 0."""

    def hold(self, shapes: Sequence[Shape]) -> bool:
        """`shapes` are those of the arguments that were declared, in order, with their static sizes right."""
        values: dict[str, int] = {}
        for argument, axis, name in self.axes:
            size = shapes[argument][axis]
            if values.setdefault(name, size) != size:
                return False
        return all(test(value_of(size, values), 0) == said for (size, test), said in self.answers.items())


class SymbolicSizes(Sizes):
    """Runs shape rules on symbols. Sizes that come out equal are equal at every call that is accepted."""

    def __init__(self) -> None:
        self.choices: dict[frozenset[Dim], Symbol] = {}

    def equal(self, a: Dim, b: Dim) -> Any:
        return difference == 0 if isinstance(difference := a - b, int) else UNKNOWN

    def select(self, condition: Any, a: Dim, b: Dim) -> Dim:
        if condition is not UNKNOWN or a == b:
            return a if condition else b
        return self.either(a, b)

    def either(self, a: Dim, b: Dim) -> Symbol:
        """What two sizes broadcast to, where only a call can tell, is a size of its own."""
        return self.choices.setdefault(frozenset((a, b)), Symbol.named(f"_either{len(self.choices)}"))


_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_MAX_LENGTH, _MAX_TERMS = 600, 64


def axis_name(operand: int, axis: int) -> str:
    """How a formula names an axis of one of its op's operands."""
    if operand >= len(ascii_lowercase):
        raise ShapewiseError("a shape depends on the sizes of more than 26 arrays")
    return f"{ascii_lowercase[operand]}{axis}"


def formulas(attribute: Attribute) -> tuple[Dim, ...]:
    """Reads an attribute such as `sizes`."""
    if isinstance(attribute, StringAttr) and (parsed := _parsed(attribute.data)):
        return parsed
    raise ValueError('formulas of + - * //, integers and axes, as in "b0 * b1, b1 - 1"')


@lru_cache(1024)
def _parsed(text: str) -> tuple[Dim, ...]:
    if len(text) > _MAX_LENGTH:
        return ()
    try:
        listed = ast.parse(f"[{text}]", mode="eval").body
        return tuple(map(_symbol, listed.elts)) if isinstance(listed, ast.List) else ()
    except (SyntaxError, ValueError, RecursionError):
        return ()


def _symbol(node: ast.expr) -> Dim:
    match node:
        case ast.Constant(value=int(number)) if number < 2**63:
            return int(number)
        case ast.Name(id=name) if name[0] in ascii_lowercase and name[1:].isdigit():
            return Symbol.named(name)
        case ast.UnaryOp(op=ast.USub()):
            return -_symbol(node.operand)
        case ast.BinOp(op=ast.FloorDiv(), right=ast.Constant(value=int(divisor))) if 0 < divisor < 2**63:
            size = _symbol(node.left) // divisor
        case ast.BinOp() if type(node.op) in _OPERATORS:
            size = _OPERATORS[type(node.op)](_symbol(node.left), _symbol(node.right))
        case _:
            raise ValueError
    if len(_terms(size)) > _MAX_TERMS:  # a short product of sums can have millions
        raise ValueError
    return size


def evaluate(formula: Dim, shapes: Sequence[Shape]) -> Dim:
    """A formula of an op, at the shapes of its operands."""
    axes = {
        axis_name(i, axis): size for i, shape in enumerate(shapes[:26]) for axis, size in enumerate(shape)
    }
    try:
        return value_of(formula, axes)
    except KeyError as name:
        raise ShapewiseError(f"{name} is no axis of an operand") from None
