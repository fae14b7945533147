"""The dynamic sizes of one graph: their names, what is assumed of them, and where a kernel reads each.

Where the code that builds a graph must know something of a size, such as `n == 1` or `n < 512`, the answer is
taken from the call at hand, which `Graph.argument` is told of as its `example`. The answer is noted among the
`guards`, and a later call for which they do not hold needs a graph of its own. So a front end computes with
a `Size` as with an int, and keeps a list of programs, each with its `Traced.guards`.
"""

import operator
import re
from collections.abc import Hashable, Iterable
from itertools import pairwise
from typing import Any

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import UNKNOWN, Dim, Shape, is_one
from shapewise.dialects.symbols import (
    Guards,
    Symbol,
    SymbolicSizes,
    axis_name,
    is_natural,
    names_in,
    value_of,
)
from shapewise.graph.tensor import Tensor, symbol_of


class GraphSizes(SymbolicSizes):
    def __init__(self, assume_equal: bool) -> None:
        super().__init__()
        self.guards, self._assume_equal = Guards(), assume_equal
        self._names: dict[Hashable, str] = {}
        self._examples: dict[str, int] = {}
        self._same_as: dict[str, str] = {}
        self._sources: dict[str, tuple[Tensor, int]] = {}

    def declare(self, key: Hashable, hint: str, argument: int, axis: int, example: int | None) -> Symbol:
        """The size of an argument. Equal keys give one size."""
        if key not in self._names:
            name = re.sub(r"\W|^(?=\d|$)", "_", hint, flags=re.ASCII)
            while name in self._names.values():
                name += "_"
            self._names[key] = name
        name = self._names[key]
        if example is not None and self._examples.setdefault(name, example) != example:
            raise ShapewiseError(f"size {hint} is {example} here, but {self._examples[name]} elsewhere")
        self.guards.axes.append((argument, axis, name))
        return Symbol.named(name)

    def resolved(self, size: Dim) -> Dim:
        """With one name for all that are equal."""
        if self._same_as.keys().isdisjoint(names_in(size)):
            return size
        return value_of(size, {name: Symbol.named(self._same_as.get(name, name)) for name in names_in(size)})

    def example(self, size: Dim) -> int | None:
        """Its value at the call at hand, if there is one. This notes no guard, so it is not to steer by."""
        size = symbol_of(size)
        return value_of(size, self._examples) if self._examples.keys() >= set(names_in(size)) else None

    def is_equal(self, a: Dim, b: Dim) -> bool | None:
        """None if only a call could tell, and there is none. Equal sizes of the arguments become one."""
        a, b = self.resolved(symbol_of(a)), self.resolved(symbol_of(b))
        if is_natural(a - b - 1) or is_natural(b - a - 1):
            return False
        if is_equal := self._answer(a - b, operator.eq):
            self._unify(a, b)
        return is_equal

    def at_least(self, a: Dim, b: Dim) -> bool | None:
        """Whether a >= b. None if only a call could tell, and there is none."""
        margin = self.resolved(symbol_of(a) - symbol_of(b))
        if is_natural(margin) or is_natural(-1 - margin):
            return is_natural(margin)
        return self._answer(margin, operator.ge)

    def fixed(self, size: Dim) -> int:
        """Its value as a number. Each other value will need a graph of its own."""
        if (number := self.example(size)) is None:
            raise ShapewiseError(f"the size {size} must be a number here, but only a call knows it")
        self.is_equal(size, number)
        return number

    def _answer(self, size: Dim, test: Any) -> bool | None:
        if (number := self.example(size)) is None:
            return None
        if isinstance(size, Symbol):
            self.guards.answers[size, test] = test(number, 0)
        return bool(test(number, 0))

    def _unify(self, a: Dim, b: Dim) -> None:
        pair = [size.name for size in (a, b) if isinstance(size, Symbol)]
        names = [name for name in self._names.values() if name in pair]
        if len(names) == 2:
            kept, gone = names
            moved = [gone, *(name for name, same in self._same_as.items() if same == gone)]
            self._same_as |= dict.fromkeys(moved, kept)

    def meet(self, a: Dim, b: Dim) -> bool | None:
        """As `is_equal`, of two sizes that an op wants equal. `assume_equal` stands in for a call."""
        if (is_equal := self.is_equal(a, b)) is None and self._assume_equal:
            self._unify(self.resolved(symbol_of(a)), self.resolved(symbol_of(b)))
            return self.is_equal(a, b)
        return is_equal

    def same(self, what: str, **named: Dim) -> Dim:
        for a, b in pairwise(size for size in named.values() if isinstance(size, Symbol)):
            self.meet(a, b)
        return super().same(what, **{name: self.resolved(size) for name, size in named.items()})

    def broadcast(self, a: Shape, b: Shape) -> Shape:
        for pair in zip(reversed(a), reversed(b)):
            if all(isinstance(size, Symbol) for size in pair):
                self.meet(*pair)
        return super().broadcast(tuple(map(self.resolved, a)), tuple(map(self.resolved, b)))

    def select(self, condition: object, a: Dim, b: Dim) -> Dim:
        """Broadcasting asks: is b 1? Then a."""
        if condition is not UNKNOWN:
            return a if condition else b
        if is_one(a) or self.is_equal(a, b):
            return b
        if (b_is_one := self.is_equal(b, 1)) is None:
            return self.either(a, b)
        return a if b_is_one else b

    def note(self, tensor: Tensor, symbols: Shape) -> None:
        """The first value that has a size is where formulas read it."""
        for axis, size in enumerate(symbols):
            if isinstance(size, Symbol) and size.name:
                self._sources.setdefault(size.name, (tensor, axis))

    def formulas(self, symbols: Iterable[Dim], operands: list[Tensor]) -> str:
        """The sizes as formulas over the axes of `operands`, to which it adds what it needs."""
        sizes, axes = list(map(self.resolved, symbols)), {}
        for name in (name for size in sizes for name in names_in(size)):
            if name not in self._sources:
                raise ShapewiseError("a shape depends on a size that only a called function has")
            source, axis = self._sources[name]
            if not any(operand is source for operand in operands):
                operands.append(source)
            number = next(i for i, operand in enumerate(operands) if operand is source)
            axes[name] = Symbol.named(axis_name(number, axis))
        return ", ".join(str(value_of(size, axes)) for size in sizes)
