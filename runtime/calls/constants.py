"""The arguments that are bound once. Each is held once too, in the form that the code reads."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.signature import Argument
from shapewise.runtime.arguments import PanelArray, conform, layout_of, unpacked
from shapewise.runtime.calls.variants import COMPILING

T = TypeVar("T")
_shared: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


def shared(array: Array, form: Hashable, make: Callable[[], T]) -> T:
    """What `make` makes of the array, unless some program already holds that form of equal contents."""
    in_order = array.T if array.flags.f_contiguous else array
    digest = hashlib.sha256(np.ascontiguousarray(in_order).reshape(-1).view(np.uint8).data).digest()
    key = (digest, array.shape, array.dtype, array.flags.f_contiguous, form)
    if (made := _shared.get(key)) is None:
        made = _shared[key] = make()
    return made


class Constants:
    def __init__(self, arguments: Sequence[Argument], arrays: Mapping[int, Array], shares: bool) -> None:
        """`arrays` are admitted, and keyed by their argument's index."""
        self.indices = sorted(arrays)
        self.free = [i for i in range(len(arguments)) if i not in arrays]
        self.layouts = tuple(layout_of(arguments[i], arrays[i]) for i in self.indices)
        self._held = [(arguments[i], arrays[i]) for i in self.indices]
        self._shares = shares
        self._last: tuple[Sequence[Argument], tuple[Array, ...]] = ((), ())
        order = self.free + self.indices
        self._reorder: Callable[..., tuple] | None = None
        if order != sorted(order):
            self._reorder = itemgetter(*sorted(range(len(order)), key=order.__getitem__))

    def merged(self, free: tuple[T, ...], bound: tuple[T, ...]) -> tuple[T, ...]:
        """Something for each argument, in order, from that for the free ones and that for the constants."""
        return self._reorder(free + bound) if self._reorder else free + bound

    def conformed(self, arguments: Sequence[Argument]) -> tuple[Array, ...]:
        """The arrays as a variant with these arguments wants them. A packed one replaces its source."""
        if (last := self._last)[0] is arguments:
            return last[1]
        with COMPILING:
            self._last = ((), ())
            for at, index in enumerate(self.indices):
                self._held[at] = arguments[index], self._converted(*self._held[at], arguments[index])
            self._last = arguments, tuple(array for _, array in self._held)
            return self._last[1]

    def as_declared(self, arguments: Sequence[Argument]) -> list[Array]:
        """As `conformed`, but what is held stays as it is."""
        return [self._converted(*held, arguments[i]) for held, i in zip(self._held, self.indices)]

    def _converted(self, held: Argument, array: Array, wanted: Argument) -> Array:
        form = (wanted.type, wanted.transposed)
        if (held.type, held.transposed) != form:
            array = unpacked(held, array)
        if self._shares and wanted.panels and not isinstance(array, PanelArray):
            return shared(array, form, partial(conform, wanted, array))
        return conform(wanted, array)
