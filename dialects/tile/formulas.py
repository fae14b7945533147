"""Index formulas, such as `min(%i * 48 + 48, %n)` or `%lengths[%b]`. Tile ops hold them inline.

A formula is a constant plus multiples of atoms. An atom is an IR value or a `Call`. What is known to be a
number stays a Python int. Nothing negative may be divided, and a comparison gives 0 or 1.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from xdsl.parser import AttrParser

_PRECEDENCE = {"or": 1, "and": 2, "<=": 3, "+": 4, "*": 5, "floordiv": 5, "mod": 5}
FUNCTIONS = {"min": 2, "max": 2, "select": 3, "first": 1, "end": 1}
"""With their numbers of arguments. `first` and `end` take a range: its first index, and one past its last."""
SUBSCRIPT = "[]"


class Call(NamedTuple):
    """An operator, a function, or a subscript, whose first argument is what it reads."""

    name: str
    arguments: tuple[Index, ...]

    @property
    def source(self) -> Any:
        """The value that a subscript reads, or the range that `first` or `end` takes."""
        return atom_of(self.arguments[0])


class Formula:
    __slots__ = ("constant", "terms")

    def __init__(self, terms: dict[Any, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    @staticmethod
    def of(atom: Hashable) -> Formula:
        return Formula({atom: 1})

    @property
    def atom(self) -> Any:
        """The atom that it consists of, or None."""
        if self.constant or len(self.terms) != 1:
            return None
        ((atom, factor),) = self.terms.items()
        return atom if factor == 1 else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and (self.terms, self.constant) == (other.terms, other.constant)

    def __hash__(self) -> int:
        return hash((frozenset(self.terms.items()), self.constant))

    def __add__(self, other: Index) -> Index:
        if isinstance(other, int):
            return Formula(self.terms, self.constant + other)
        sums = {atom: self.terms.get(atom, 0) + factor for atom, factor in other.terms.items()}
        return _linear(self.terms | sums, self.constant + other.constant)

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, Formula):
            return call("*", self, other)
        return _linear({atom: factor * other for atom, factor in self.terms.items()}, self.constant * other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def _is_multiple_of(self, divisor: Index) -> bool:
        numbers = (self.constant, *self.terms.values())
        return isinstance(divisor, int) and divisor > 0 and not any(number % divisor for number in numbers)

    def __floordiv__(self, divisor: Any) -> Index:
        if not self._is_multiple_of(divisor):
            return call("floordiv", self, divisor)
        return _linear({atom: f // divisor for atom, f in self.terms.items()}, self.constant // divisor)

    def __mod__(self, divisor: Index) -> Index:
        return 0 if self._is_multiple_of(divisor) else call("mod", self, divisor)

    def __rfloordiv__(self, dividend: int) -> Index:
        return dividend and call("floordiv", dividend, self)

    def __rmod__(self, dividend: int) -> Index:
        return dividend and call("mod", dividend, self)

    def __le__(self, other: Index) -> Index:
        return at_most(self, other)

    def __ge__(self, other: Index) -> Index:
        return at_most(other, self)

    def __lt__(self, other: Index) -> Index:
        return at_most(self + 1, other)

    def __gt__(self, other: Index) -> Index:
        return at_most(other + 1, self)

    def __and__(self, other: Index) -> Index:
        return call("and", self, other) if isinstance(other, Formula) else other and self

    def __or__(self, other: Index) -> Index:
        return call("or", self, other) if isinstance(other, Formula) else other or self

    __rand__, __ror__ = __and__, __or__

    def __getitem__(self, indices: Index | Sequence[Index]) -> Formula:
        return call(SUBSCRIPT, self, *(indices if isinstance(indices, Sequence) else [indices]))

    @property
    def first(self) -> Formula:
        return call("first", self)

    @property
    def end(self) -> Formula:
        return call("end", self)


Index: TypeAlias = int | Formula


def _linear(terms: dict[Hashable, int], constant: int) -> Index:
    terms = {atom: factor for atom, factor in terms.items() if factor}
    return Formula(terms, constant) if terms else constant


def atom_of(index: Index) -> Any:
    return index.atom if isinstance(index, Formula) else None


def call(name: str, *arguments: Index) -> Formula:
    return Formula.of(Call(name, tuple(x if isinstance(x, Formula) else int(x) for x in arguments)))


def at_most(a: Index, b: Index) -> Index:
    return int(gap >= 0) if isinstance(gap := b - a, int) else call("<=", a, b)


def least(a: Index, b: Index) -> Index:
    return (a if gap >= 0 else b) if isinstance(gap := b - a, int) else call("min", a, b)


def greatest(a: Index, b: Index) -> Index:
    return (b if gap >= 0 else a) if isinstance(gap := b - a, int) else call("max", a, b)


def clamp(index: Index, low: Index, high: Index) -> Index:
    return greatest(least(index, high), low)


def select(condition: Index, a: Index, b: Index) -> Index:
    if isinstance(condition, int) or a == b:
        return b if condition == 0 else a
    return call("select", condition, a, b)


def ravel(coordinates: Sequence[Index], shape: Sequence[Index]) -> Index:
    """The flat, row-major index of some coordinates."""
    flat: Index = 0
    for axis, coordinate in enumerate(coordinates):
        flat += coordinate * product(shape[axis + 1 :])
    return flat


def product(factors: Iterable[Index]) -> Index:
    total: Index = 1
    for factor in factors:
        total *= factor
    return total


def unravel(flat: Index, shape: Sequence[Index]) -> list[Index]:
    """The row-major coordinates of a flat index that lies within the shape."""
    coordinates: list[Index] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size not in (0, 1)]
    for axis in reversed(axes[1:]):
        coordinates[axis], flat = flat % shape[axis], flat // shape[axis]
    if axes:
        coordinates[axes[0]] = flat
    return coordinates


def atoms(index: Index) -> Iterator[Any]:
    """All of them, however deep they lie in calls."""
    for atom in index.terms if isinstance(index, Formula) else ():
        yield atom
        for argument in atom.arguments if isinstance(atom, Call) else ():
            yield from atoms(argument)


def renamed(index: Index, rename: Callable[[Any], Hashable]) -> Index:
    """With another leaf for each atom that is no call."""
    if isinstance(index, int):
        return index
    terms: dict[Hashable, int] = {}
    for atom, factor in index.terms.items():
        if isinstance(atom, Call):
            new: Hashable = Call(atom.name, tuple(renamed(x, rename) for x in atom.arguments))
        else:
            new = rename(atom)
        terms[new] = terms.get(new, 0) + factor
    return _linear(terms, index.constant)


def spell(index: Index, name: Callable[[Any], str], around: int = 0) -> str:
    """As text. `around` is the precedence of the operator that it is an operand of."""
    if isinstance(index, int):
        return str(index)
    if index.atom is not None:
        return _spell_atom(index.atom, name, around)
    added, subtracted = [], []
    for atom, factor in index.terms.items():
        term = _spell_atom(atom, name, _PRECEDENCE["*"])
        if abs(factor) != 1:
            term += f" * {abs(factor)}"
        if factor > 0:
            added.append(term)
        else:
            subtracted.append(term)
    text = " - ".join([" + ".join(added) or str(index.constant), *subtracted])
    if added and index.constant:
        text += f" {'-' if index.constant < 0 else '+'} {abs(index.constant)}"
    return f"({text})" if around > _PRECEDENCE["+"] else text


def _spell_atom(atom: Any, name: Callable[[Any], str], around: int) -> str:
    if not isinstance(atom, Call):
        return name(atom)
    if own := _PRECEDENCE.get(atom.name):
        left, right = atom.arguments
        text = f"{spell(left, name, own)} {atom.name} {spell(right, name, own + 1)}"
        return f"({text})" if around > own else text
    first, *others = (spell(argument, name) for argument in atom.arguments)
    if atom.name == SUBSCRIPT:
        return f"{first}[{', '.join(others)}]"
    return f"{atom.name}({', '.join([first, *others])})"


def parse_formula(parser: AttrParser, leaf: Callable[[], Hashable], level: int = 1) -> Index:
    """`leaf` reads the name of a value. `level` is the least precedence that it takes an operator of."""
    if level > _PRECEDENCE["*"]:
        return _parse_primary(parser, leaf)
    left = parse_formula(parser, leaf, level + 1)
    while operator := _parse_operator(parser, level):
        right = parse_formula(parser, leaf, level + 1)
        if operator in ("floordiv", "mod") and isinstance(right, int) and right <= 0:
            parser.raise_error(f"a divisor must be positive, not {right}")
        left = _OPERATORS[operator](left, right)
    return left


_OPERATORS: dict[str, Callable[[Any, Any], Index]] = {
    "or": lambda a, b: a | b,
    "and": lambda a, b: a & b,
    "<=": at_most,
    "<": lambda a, b: at_most(a + 1, b),
    ">=": lambda a, b: at_most(b, a),
    ">": lambda a, b: at_most(b + 1, a),
    "+": lambda a, b: a + b,
    "-": lambda a, b: a - b,
    "*": lambda a, b: a * b,
    "floordiv": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
}
_SPELLINGS = {1: ["or"], 2: ["and"], 3: ["<", ">"], 4: ["+", "-"], 5: ["*", "floordiv", "mod"]}


def _parse_operator(parser: AttrParser, level: int) -> str | None:
    word = next(filter(None, map(parser.parse_optional_characters, _SPELLINGS[level])), None)
    return f"{word}=" if word in ("<", ">") and parser.parse_optional_punctuation("=") else word


def _parse_primary(parser: AttrParser, leaf: Callable[[], Hashable]) -> Index:
    def formula() -> Index:
        return parse_formula(parser, leaf)

    if (number := parser.parse_optional_integer(allow_boolean=False)) is not None:
        return number
    if parser.parse_optional_punctuation("("):
        inner = formula()
        parser.parse_punctuation(")")
        return inner
    for name, count in FUNCTIONS.items():
        if parser.parse_optional_keyword(name):
            arguments = parser.parse_comma_separated_list(parser.Delimiter.PAREN, formula)
            if len(arguments) != count:
                parser.raise_error(f"{name} takes {count} argument(s)")
            return call(name, *arguments)
    value = Formula.of(leaf())
    indices = parser.parse_optional_comma_separated_list(parser.Delimiter.SQUARE, formula)
    return value if indices is None else value[indices]


def all_of(conditions: Sequence[Index]) -> Index:
    joined: Index = 1
    for condition in conditions:
        joined &= condition
    return joined
