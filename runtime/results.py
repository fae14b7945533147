"""Memory for large results. It is used again once nothing refers to it, since fresh pages must be zeroed."""

import math
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.machine.memory import aligned_bytes

LARGE_BYTES, _MOST_KEPT_BYTES, _PAGE_BYTES = 2**20, 2**26, 4096
_ALL_KEPT_BYTES, _KEPT_AFTER_A_MISS = 2**28, 4

_spare: deque[Array] = deque()
"""A block may come back on any thread, at any time. A deque needs no lock for that."""


class _Lease:
    """The base of a result and of every view of it, so it outlives them all."""

    def __init__(self, block: Array) -> None:
        self._block, self._spare = block, _spare
        self.__array_interface__ = block.__array_interface__

    def __del__(self, limit: int = _ALL_KEPT_BYTES) -> None:
        """It uses no global, since Python may be exiting."""
        self._spare.append(self._block)
        try:
            while sum(map(len, self._spare.copy())) > limit:
                self._spare.popleft()
        except IndexError:  # another thread took the last
            return


def _block(size: int) -> Array:
    with suppress(IndexError):
        for _ in range(len(_spare)):
            if len(block := _spare.popleft()) == size:
                return block
            _spare.append(block)
        if len(_spare) > _KEPT_AFTER_A_MISS:  # sizes that keep changing must not pile up
            _spare.popleft()
    # malloc starts each array a few bytes further into a page than the one before. Stores would then
    # straddle cache lines, and x86 would take them for writes to what the next loads read.
    return aligned_bytes(size, _PAGE_BYTES)


def empty_result(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if not LARGE_BYTES <= size <= _MOST_KEPT_BYTES:
        return np.empty(shape, dtype)
    return np.asarray(_Lease(_block(size))).view(dtype).reshape(shape)
