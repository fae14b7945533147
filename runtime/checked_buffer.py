"""Memory for the NumPy runtime: flat, like the loop level's, with every access checked."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from shapewise.dialects.elements import Array


class Trap(Exception):
    """A fault in the op that is running."""


class CheckedBuffer:
    def __init__(self, array: Array, name: str, is_writable: bool = True) -> None:
        self.array, self.name, self.is_writable = array, name, is_writable
        reaches = [
            (size - 1) * (stride // array.itemsize) for size, stride in zip(array.shape, array.strides)
        ]
        self.origin = -sum(min(reach, 0) for reach in reaches)
        self.size = sum(map(abs, reaches)) + 1 if array.size else 0
        lowest = array[(*(slice(-1, None) if reach < 0 else slice(1) for reach in reaches), ...)]
        bits = as_strided(lowest.view(f"u{array.itemsize}"), (self.size,), (array.itemsize,))
        self.flat = bits.view(np.uint8 if array.dtype == np.bool_ else array.dtype)

    def _place(self, index: int, count: int, verb: str) -> int:
        place = index + self.origin
        if place < 0 or place + count > self.size:
            what = f"element {index}" if count == 1 else f"elements {index}..{index + count - 1}"
            has = f"{-self.origin}..{self.size - self.origin - 1}" if self.size else "none"
            raise Trap(f"out of bounds: {verb} {what} of {self.name}, which has {has}")
        if verb == "writes" and not self.is_writable:
            raise Trap(f"writes to {self.name}, which is read-only")
        return place

    def load(self, index: int, lanes: int) -> Array:
        place = self._place(index, lanes, "reads")
        return self.flat[place : place + lanes].copy()

    def load_splat(self, index: int, lanes: int) -> Array:
        place = self._place(index, 1, "reads")
        return self.flat[place : place + 1].repeat(lanes)

    def load_index(self, index: int) -> int:
        return min(int(self.flat[self._place(index, 1, "reads")]), 2**63 - 1)

    def gather(self, index: int, count: int, stride: int, lanes: int) -> Array:
        places = [self._place(index + lane * stride, 1, "reads") for lane in range(min(count, lanes))]
        vector = np.zeros(lanes, self.flat.dtype)
        vector[: len(places)] = self.flat[places]
        return vector

    def store(self, index: int, vector: Array) -> None:
        place = self._place(index, len(vector), "writes")
        self.flat[place : place + len(vector)] = vector

    def store_index(self, index: int, value: int) -> None:
        self.store(index, np.array([value]).astype(self.flat.dtype))

    def scatter(self, index: int, vector: Array, count: int, stride: int) -> None:
        places = [self._place(index + lane * stride, 1, "writes") for lane in range(min(count, len(vector)))]
        self.flat[places] = vector[: len(places)]
