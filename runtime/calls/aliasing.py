"""Arrays that share memory with a cache. Two caches may not; an input that does is read from a copy."""

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import Argument
from shapewise.runtime.arguments import PanelArray

_MAX_OVERLAP_WORK: Any = 10_000  # deciding overlap exactly can take exponential time
_MAX_REMEMBERED = 256
_WORD = ctypes.sizeof(ctypes.c_size_t)
_DATA_FIELDS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
"""Indexed by an array's own address in words, it gives the field after the object's header."""


def _addresses(arrays: Iterable[Array]) -> tuple[int, ...]:
    """Read as NumPy's C macro does, since `array.ctypes.data` takes over ten times as long."""
    return tuple([_DATA_FIELDS[id(array) // _WORD] for array in arrays])


def _extent(array: Array) -> tuple[int, int]:
    """Where its bytes start and end, counted from its first element."""
    if array.flags.c_contiguous:
        return 0, array.nbytes
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    return sum(n for n in reaches if n < 0), sum(n for n in reaches if n > 0) + array.itemsize


def share_memory(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, _MAX_OVERLAP_WORK)
    except np.exceptions.TooHardError:
        return True


class Aliasing:
    """The check for arrays of one layout. Their addresses then decide it, so a repeat is one look-up."""

    def __init__(self, arguments: Sequence[Argument], arrays: Sequence[Array]) -> None:
        self._arguments = arguments
        self._caches = [i for i, argument in enumerate(arguments) if argument.is_updated]
        self._inputs = [
            i
            for i, argument in enumerate(arguments)
            if not (argument.is_updated or type(arrays[i]) is PanelArray)
        ]
        self._extents = {i: _extent(arrays[i]) for i in (*self._caches, *self._inputs)}
        self._apart: set[tuple[int, ...]] = set()
        self._caches_apart: list[int] = []

    def separated(self, arrays: tuple[Array, ...]) -> tuple[Array, ...]:
        """The same tuple, or one with a copy of each input that the call would overwrite."""
        if (addresses := _addresses(arrays)) in self._apart:
            return arrays
        if (caches := [addresses[i] for i in self._caches]) != self._caches_apart:
            for i, j in self._overlaps(arrays, addresses, self._caches):
                names = f"'{self._arguments[i].name}' and '{self._arguments[j].name}'"
                raise ShapewiseError(f"arguments {names} are both updated, so they cannot share memory")
            self._caches_apart = caches
        if endangered := {i for i, _ in self._overlaps(arrays, addresses, self._inputs)}:
            return tuple(array.copy() if i in endangered else array for i, array in enumerate(arrays))
        if len(self._apart) >= _MAX_REMEMBERED:
            self._apart.clear()
        self._apart.add(addresses)
        return arrays

    def _overlaps(
        self, arrays: Sequence[Array], addresses: Sequence[int], among: Sequence[int]
    ) -> Iterator[tuple[int, int]]:
        """Each of those arrays with each cache that it overlaps. Interleaving is no overlap."""
        extents = self._extents
        caches = [(j, addresses[j] + extents[j][0], addresses[j] + extents[j][1]) for j in self._caches]
        for i in among:
            low, high = addresses[i] + extents[i][0], addresses[i] + extents[i][1]
            for j, start, end in caches:
                if low < end and start < high and i != j and share_memory(arrays[i], arrays[j]):
                    yield i, j
