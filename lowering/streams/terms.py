"""A kernel's values as terms over named axes, in which transposes and broadcasts have vanished.

`exp(s - s.max(-1, keepdims=True))` is `exp(sub(s[row, key], max over key of s[row, key]))`. Equal terms are
one object, so `is` tells whether two ops take the maximum of the same thing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import Operation

from shapewise.dialects.elements import BOOL, F32, FLOATS, Element
from shapewise.dialects.errors import location_of
from shapewise.dialects.pointwise import FUNCTIONS
from shapewise.lowering.fusion.axes import Axis

REDUCERS = ("reduce_sum", "reduce_max", "dot", "top")
"""The kinds whose `detail` starts with an axis that their operands have and they lack."""
NUMPY: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{
        "max": np.maximum,
        "min": np.minimum,
        "abs": np.abs,
        "exp": np.exp,
        "tanh": np.tanh,
        "cast": np.asarray,
    },
    **{"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le, "gt": operator.gt},
    **{"ge": operator.ge, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
}
"""What constants are folded by."""


def _binary(kind: str) -> Callable[[Term, Term | float], Term]:
    return lambda a, b: a.table.map(kind, a, b)


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    table: Terms
    kind: str
    """One of `FUNCTIONS` or `REDUCERS`, "checked", or a leaf: constant, load, weights, index or state."""
    operands: tuple[Term, ...]
    element: Element
    detail: Any
    axes: frozenset[Axis]
    number: int
    """Its age, by which terms are sorted."""

    __add__, __sub__, __mul__, __truediv__ = map(_binary, ("add", "sub", "mul", "div"))
    max, min, equals = map(_binary, ("max", "min", "eq"))

    @property
    def constant(self) -> float | None:
        return self.detail[0] if self.kind == "constant" else None

    @property
    def over(self) -> Axis | None:
        """The axis that it reduces."""
        return self.detail[0] if self.kind in REDUCERS else None

    def to(self, element: Element) -> Term:
        return self if element is self.element else self.table.map("cast", self, element=element)

    def replaced(self, changes: Mapping[Term, Term]) -> Term:
        known = dict(changes)
        for term in parts([self], stop=changes):
            if term not in known:
                operands = tuple(map(known.__getitem__, term.operands))
                known[term] = term if operands == term.operands else self.table.like(term, operands)
        return known[self]


def parts(terms: Iterable[Term], stop: Iterable[Term] = ()) -> list[Term]:
    """They and all that they are made of, each after its operands. Those in `stop` are not looked into."""
    found, pending, stopped = set[Term](), list(terms), set(stop)
    while pending:
        if (term := pending.pop()) not in found:
            found.add(term)
            pending += () if term in stopped else term.operands
    return sorted(found, key=lambda term: term.number)


class Terms:
    def __init__(self) -> None:
        self._known: dict[Hashable, Term] = {}
        self._origins: dict[Term, str] = {}

    def note(self, term: Term, source: Operation | str) -> Term:
        """Keeps the op that a term of the program stands for, or the name of the value that it loads."""
        if isinstance(source, Operation):
            line = location_of(source).rpartition(":")[0].rpartition(":")[2]
            name = getattr(source, "kind", "") or source.name.removeprefix("sw.")
            source = f"the {name} on line {line}" if line else f"the {name}"
        self._origins.setdefault(term, source)
        return term

    def origin(self, term: Term) -> str:
        """For a message: where it comes from."""
        return next(filter(None, map(self._origins.get, reversed(parts([term])))), "an operand")

    def make(
        self,
        kind: str,
        operands: Iterable[Term],
        element: Element,
        detail: Any = None,
        axes: Iterable[Axis] = (),
    ) -> Term:
        """`axes` are those that it has and its operands lack."""
        key = kind, (operands := tuple(operands)), element, detail
        if key not in self._known:
            own = frozenset(axes).union(*(x.axes for x in operands)) - {
                detail[0] if kind in REDUCERS else None
            }
            self._known[key] = Term(self, *key, own, len(self._known))
        return self._known[key]

    def like(self, term: Term, operands: tuple[Term, ...]) -> Term:
        if term.kind in FUNCTIONS:
            return self.map(term.kind, *operands, element=term.element, flag=term.detail)
        return self.make(
            term.kind, operands, term.element, term.detail, term.axes if term.kind == "top" else ()
        )

    def constant(self, number: Any, element: Element = F32) -> Term:
        with np.errstate(all="ignore"):
            array = np.asarray(number).astype(element.dtype)
        return self._known.get(("constant", array.tobytes(), element)) or self._known.setdefault(
            ("constant", array.tobytes(), element),
            Term(self, "constant", (), element, (array.item(),), frozenset(), len(self._known)),
        )

    def reduce(self, kind: str, source: Term, axis: Axis) -> Term:
        return self.make(f"reduce_{kind}", [source], source.element, (axis,))

    def map(
        self, kind: str, *given: Term | float, element: Element | None = None, flag: str | None = None
    ) -> Term:
        """As `TileBuilder.map`. Constants are folded, so that `tril(ones) > 0` is just a comparison."""
        first = int(kind == "where")
        elements = {x.element for x in given[first:] if isinstance(x, Term)}
        common = F32 if not elements or (len(elements) > 1 and elements <= set(FLOATS)) else elements.pop()
        operands: list[Any] = list(given[:first])
        operands += [x.to(common) if isinstance(x, Term) else self.constant(x, common) for x in given[first:]]
        element = element or (BOOL if FUNCTIONS[kind].gives == (BOOL,) else common)
        return self._folded(kind, operands, element) or self.make(kind, operands, element, flag)

    def _folded(self, kind: str, operands: list[Term], element: Element) -> Term | None:
        numbers = [x.constant for x in operands]
        if kind == "where":
            if numbers[0] is not None:
                return operands[1 if numbers[0] else 2].to(element)
            if element is BOOL and numbers[1:] in ([True, False], [False, True]):
                return operands[0] if numbers[1] else self.map("not", operands[0])
            return None
        if kind == "mul" and 1 in numbers and operands[0].element is element:
            return operands[1 - numbers.index(1)]
        is_exact = (
            kind in NUMPY
            and kind not in ("exp", "tanh")
            and (element.is_float or not operands[0].element.is_float or element is BOOL)
        )
        if is_exact and None not in numbers:
            with np.errstate(all="ignore"):
                return self.constant(
                    NUMPY[kind](*(np.asarray(n, x.element.dtype) for n, x in zip(numbers, operands))), element
                )
        if (
            is_exact
            and numbers.count(None) == 1
            and (choice := operands[numbers.index(None)]).kind == "where"
        ):
            condition, *sides = choice.operands
            if all(side.constant is not None for side in sides):
                results = (
                    self.map(kind, *(side if x is choice else x for x in operands), element=element)
                    for side in sides
                )
                return self.map("where", condition, *results)
        return None
