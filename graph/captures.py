"""The arrays that a graph is given while it is built. Each becomes an argument, which is bound later."""

from collections.abc import Hashable
from itertools import chain, count
from typing import Any

import numpy as np
from xdsl.dialects.builtin import MemRefType

from shapewise.dialects.elements import Array, Element
from shapewise.graph.constants import element_named
from shapewise.graph.tensor import Tensor, Weights
from shapewise.machine.memory import require_memory


def _copied(array: Array, element: Element) -> Array:
    require_memory(array.size * element.size, "copying a captured array")
    return np.array(array, element.dtype, order="C")


class Captures:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self.arrays: dict[str, Array] = {}
        """By their argument's name."""
        self._known: dict[Hashable, Any] = {}
        self._borrowed: set[str] = set()

    def _fresh_name(self, name: str | None, kind: str) -> str:
        numbered = (f"{name or kind}{number}" for number in count(len(self.arrays)))
        names, taken = chain([name] if name else [], numbered), self._graph.arguments
        return next(n for n in names if n not in taken and f"{n}.w" not in taken)

    def packed(self, weights: Any, name: str | None) -> Weights:
        if weights not in self._known:
            self._known[weights] = self._graph.weights(name := self._fresh_name(name, "packed"), weights)
            self.arrays |= zip((f"{name}.{part.name}" for part in weights._operands), weights._arrays)
        return self._known[weights]

    def array(self, array: Array, name: str | None, copy: bool) -> Tensor:
        return self._graph.arguments[self._name_of(array, name, copy)]

    def _name_of(self, array: Array, hint: str | None, copy: bool) -> str:
        element = element_named(array.dtype)
        is_copied = (copy and array.flags.writeable) or array.dtype != element.dtype
        key = (array.ctypes.data, array.shape, array.strides, array.dtype, copy)
        _, name = self._known.get(key, (None, None))
        if name is None or (is_copied and not np.array_equal(self.arrays[name], array)):
            self._graph.argument(name := self._fresh_name(hint, "constant"), array.shape, element)
            self.arrays[name] = _copied(array, element) if is_copied else array
            self._known[key] = array, name  # kept, so that no other array can take its address
        return name

    def borrowed(self, array: Array) -> Tensor:
        """An array that may turn out to be a cache. If it does not, it is copied at the end."""
        tensor = self._graph.constant(array, copy=False)
        if array.ndim and array.dtype == tensor.dtype:
            self._borrowed.add(self._name_of(array, None, copy=False))
        return tensor

    def may_update(self, name: str) -> bool:
        """Whether writing to this argument would reach the caller's own array."""
        return name not in self.arrays or name in self._borrowed

    def adopted(self, other: "Captures", name: str) -> Tensor:
        """What another graph captured under this name."""
        array, theirs = other.arrays[name], other._graph.arguments[name]
        if name in other._borrowed:
            return self.borrowed(array)
        if (key := id(array)) not in self._known:
            name = self._fresh_name(name, "")
            self._known[key], self.arrays[name] = (
                self._graph.argument(name, theirs.shape, theirs.value.type),
                array,
            )
        return self._known[key]

    def release(self) -> tuple[dict[str, Array], dict[str, Array]]:
        """The constants and the caches. A graph is full of cycles, so it must not keep them alive."""
        constants, caches = {}, {}
        for name, array in self.arrays.items():
            if isinstance((tensor := self._graph.arguments[name]).value.type, MemRefType):
                caches[name] = array
            else:
                must_copy = name in self._borrowed and array.flags.writeable
                constants[name] = _copied(array, tensor.element) if must_copy else array
        self.clear()
        return constants, caches

    def clear(self) -> None:
        self.arrays, self._known = {}, {}
