"""The arguments that are bound once. Each is held once too, in the form that the code reads."""

import threading
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import TypeVar

from shapewise.dialects.elements import Array
from shapewise.dialects.signature import Argument
from shapewise.runtime.arguments import conform, layout_of, unpacked

T = TypeVar("T")


class Constants:
    def __init__(self, arguments: Sequence[Argument], arrays: Mapping[int, Array]) -> None:
        """`arrays` are admitted, and keyed by their argument's index."""
        self.indices, self.free = sorted(arrays), [i for i in range(len(arguments)) if i not in arrays]
        self.layouts = tuple(layout_of(arguments[i], arrays[i]) for i in self.indices)
        self._held = [(arguments[i], arrays[i]) for i in self.indices]
        self._lock = threading.Lock()
        order = self.free + self.indices
        self._reorder: Callable[..., tuple] | None = None
        if order != sorted(order):
            self._reorder = itemgetter(*sorted(range(len(order)), key=order.__getitem__))

    def merged(self, free: tuple[T, ...], bound: tuple[T, ...]) -> tuple[T, ...]:
        """Something for each argument, in order, from that for the free ones and that for the constants."""
        return self._reorder(free + bound) if self._reorder else free + bound

    def conformed(self, arguments: Sequence[Argument]) -> tuple[Array, ...]:
        """The arrays as a variant with these arguments wants them. A packed one replaces its source."""
        with self._lock:
            for at, index in enumerate(self.indices):
                (held, array), wanted = self._held[at], arguments[index]
                if held is not wanted:
                    if (held.type, held.transposed) != (wanted.type, wanted.transposed):
                        array = unpacked(held, array)
                    self._held[at] = wanted, conform(wanted, array)
            return tuple(array for _, array in self._held)
