"""The sizes that a model leaves open, as symbols, and what a translation assumes of them.

A question such as "is the length below 512?" is answered for the call at hand, and the answer is noted.
The program then serves every call for which the same answers hold.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shapewise.dialects.elements import Array
from shapewise.dialects.sizes import Dim, Shape
from shapewise.dialects.symbols import Symbol, value_of
from shapewise.graph import Size
from shapewise.onnx.graph import Graph

Comparison = Callable[[Any, Any], Any]


class StartAgain(Exception):
    """The translation needs other symbols in place of these, or with None their numbers."""

    def __init__(self, replaced: Mapping[str, str | None]) -> None:
        self.replaced = replaced


class OpenSizes:
    def __init__(self, graph: Graph, inputs: Mapping[str, Array], replaced: Mapping[str, str | None]) -> None:
        self._answers: dict[tuple[Comparison, Dim], bool] = {}
        self._now: dict[str, int] = {}
        names: dict[object, str] = {}

        def symbol(key: object, size: int) -> str | int:
            # Exporters also give one name to sizes that differ.
            name: str | None = names.setdefault((key, size), f"n{len(names)}")
            while name and name in replaced:
                name = replaced[name]
            if not name or not size:
                return size
            self._now[name] = size
            return name

        self.shapes: dict[str, tuple[str | int, ...]] = {}
        for name, array in inputs.items():
            declared = graph.declared[name].shape or ("",) * (array.ndim - 1) + array.shape[-1:]
            self.shapes[name] = tuple(
                symbol(said or (name, axis), size) if isinstance(said, str) else size
                for axis, (said, size) in enumerate(zip(declared, array.shape))
            )

    def serve(self, inputs: Mapping[str, Array]) -> bool:
        """Whether all that was assumed holds for these inputs too."""
        if inputs.keys() != self.shapes.keys():
            return False
        sizes: dict[str, int] = {}
        for name, shape in self.shapes.items():
            if len(shape) != inputs[name].ndim:
                return False
            for wanted, size in zip(shape, inputs[name].shape):
                if size != (sizes.setdefault(wanted, size) if isinstance(wanted, str) else wanted):
                    return False
        answers = self._answers.items()
        return all(sizes.values()) and all(test(value_of(d, sizes), 0) == said for (test, d), said in answers)

    def holds(self, test: Comparison, a: Dim, b: Dim) -> bool:
        if not isinstance(difference := _plain(a) - _plain(b), Symbol):
            return bool(test(difference, 0))
        if not _names(difference) <= self._now.keys():
            self.fix_all()
        return self._answers.setdefault((test, difference), test(value_of(difference, self._now), 0))

    def equal(self, a: Dim, b: Dim) -> bool:
        """Two sizes of the inputs that turn out equal become one, so that the compiler knows it too."""
        is_equal = self.holds(operator.eq, a, b)
        if is_equal and len(names := {str(a), str(b)}) == 2 and names <= self._now.keys():
            raise StartAgain({max(names): min(names)})
        return is_equal

    def meet(self, shapes: Iterable[Shape]) -> None:
        """Settle which of the symbols that are broadcast together are equal, and which are 1."""
        for sizes in itertools.zip_longest(*map(reversed, shapes)):
            for a, b in itertools.pairwise(size for size in sizes if isinstance(size, Size)):
                if not self.equal(a, b):
                    self.number(a if self.equal(a, 1) else b)

    def less(self, a: Dim, b: Dim) -> bool:
        return self.holds(operator.lt, a, b)

    def clamp(self, size: Dim, least: Dim, most: Dim) -> Dim:
        size = least if self.less(size, least) else size
        return most if self.less(most, size) else size

    def quotient(self, a: Dim, b: Dim) -> Dim:
        """Rounded down. It stays symbolic where the division is exact at every size."""
        is_exact = isinstance(_plain(a), Symbol) and _names(_plain(a) // _plain(b)) <= self._now.keys()
        return a // b if is_exact else self.number(a) // self.number(b)

    def number(self, size: Dim) -> int:
        if names := _names(_plain(size)):
            raise StartAgain(dict.fromkeys(names & self._now.keys() or self._now))
        return size

    def fix_all(self) -> None:
        """Start again with no open size, unless none is left."""
        if self._now:
            raise StartAgain(dict.fromkeys(self._now))


def _plain(size: Dim) -> Dim:
    return size.symbol if isinstance(size, Size) else size


def _names(size: Dim) -> set[str]:
    return {str(name) for term, _ in size.terms for name in term} if isinstance(size, Symbol) else set()
