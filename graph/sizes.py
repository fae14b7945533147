"""The dynamic sizes of one graph: their names, which are equal, and where a kernel can read each."""

import math
import re
from collections.abc import Hashable, Iterable, Sequence

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import UNKNOWN, Dim, Shape, is_one
from shapewise.dialects.symbols import Symbol, SymbolicSizes
from shapewise.graph.tensor import Tensor

_NAME = re.compile(r"[a-zA-Z_]\w*", re.ASCII)


class GraphSizes(SymbolicSizes):
    def __init__(self, assume_equal: bool) -> None:
        self._assume_equal = assume_equal
        self._names: dict[Hashable, str] = {}
        self._same_as: dict[str, str] = {}
        self._of_arguments: set[str] = set()
        self._sources: dict[str, tuple[Tensor, int]] = {}

    def named(self, key: Hashable, hint: str) -> Symbol:
        """The size of an argument. Equal keys give one size."""
        if key not in self._names:
            name = re.sub(r"\W|^(?=\d|$)", "_", hint, flags=re.ASCII)
            while name in self._of_arguments:
                name += "_"
            self._names[key] = name
            self._of_arguments.add(name)
        return Symbol.named(self._names[key])

    def resolved(self, size: Dim) -> Dim:
        """With one name for all that were taken to be equal."""
        if not self._same_as or not isinstance(size, Symbol):
            return size
        return sum(
            math.prod((Symbol.named(self._same_as.get(name, name)) for name in term), start=factor)
            for term, factor in size.terms
        )

    def note(self, tensor: Tensor, symbols: Shape) -> None:
        """The first value that has a size is where formulas read it."""
        for axis, size in enumerate(symbols):
            if isinstance(size, Symbol) and len(size.terms) == 1:
                self._sources.setdefault(repr(size), (tensor, axis))

    def formulas(self, symbols: Iterable[Dim], operands: list[Tensor]) -> str:
        """The sizes as formulas over the axes of `operands`, to which it adds what it needs."""

        def axis_for(name: re.Match[str]) -> str:
            if (own := self._same_as.get(name[0], name[0])) not in self._sources:
                raise ShapewiseError("a shape depends on a size that only a called function has")
            source, axis = self._sources[own]
            if not any(operand is source for operand in operands):
                operands.append(source)
            index = next(i for i, operand in enumerate(operands) if operand is source)
            if index >= 26:
                raise ShapewiseError("a shape depends on the sizes of more than 26 arrays")
            return f"{chr(ord('a') + index)}{axis}"

        return ", ".join(_NAME.sub(axis_for, repr(symbol)) for symbol in symbols)

    def unify(self, sizes: Sequence[Dim]) -> None:
        names = [repr(self.resolved(size)) for size in sizes if isinstance(size, Symbol)]
        if self._assume_equal and len(set(names)) > 1 and self._of_arguments.issuperset(names):
            kept = next(name for name in self._names.values() if name in names)
            moved = [*names, *(name for name, same in self._same_as.items() if same in names)]
            self._same_as |= dict.fromkeys(moved, kept)

    def same(self, what: str, **named: Dim) -> Dim:
        self.unify(list(named.values()))
        return super().same(what, **{name: self.resolved(size) for name, size in named.items()})

    def broadcast(self, a: Shape, b: Shape) -> Shape:
        for pair in zip(reversed(a), reversed(b)):
            self.unify(pair)
        return super().broadcast(tuple(map(self.resolved, a)), tuple(map(self.resolved, b)))

    def select(self, condition: object, a: Dim, b: Dim) -> Dim:
        """Broadcasting asks: is b 1? Then a. If only the call can tell, the answer is a new size."""
        if condition is not UNKNOWN:
            return a if condition else b
        if a == b or is_one(a):
            return b
        return Symbol.named(self._names.setdefault(frozenset((a, b)), f"_either{len(self._names)}"))
