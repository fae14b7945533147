"""The keys and values of the tokens that a model has read."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.models.checkpoint import Config


@dataclass(frozen=True)
class Cache:
    """It has a row for each sequence."""

    layers: list[tuple[Array, Array]]
    """Keys and values: views [positions, rows, heads, size] of storage that goes head by head."""
    ids: list[list[int]]
    """What each row holds. A run cuts this before it writes and extends it after, so it may stop anywhere."""

    @classmethod
    def empty(cls, config: Config, dtypes: Sequence[np.dtype], rows: int, positions: int) -> Self:
        shape = (rows, config.kv_heads, positions, config.head_size)

        def allocated(dtype: np.dtype) -> Array:
            # Not NumPy's allocator, whose huge pages would make a long context resident before it is used.
            pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
            return np.ndarray(shape, dtype, pages).transpose(2, 0, 1, 3)

        try:
            layers = [(allocated(dtype), allocated(dtype)) for dtype in dtypes]
        except (OSError, OverflowError):
            raise ShapewiseError(
                f"there is no room for a cache of {rows:,} x {positions:,} tokens; give a smaller context"
            ) from None
        return cls(layers, [[] for _ in range(rows)])

    @property
    def offsets(self) -> Array:
        return np.array([len(ids) for ids in self.ids])

    def row(self, number: int) -> "Cache":
        """A view of one sequence."""
        one = slice(number, number + 1)
        return Cache([(keys[:, one], values[:, one]) for keys, values in self.layers], self.ids[one])


def reusable(held: list[int], prompt: list[int]) -> int:
    """How many tokens at the start of a prompt need not be read again.

    Reuse changes the rounding. So that unrelated runs do not affect each other, a prompt is read afresh if it
    merely begins like the last run, or if it adds nothing to it, as when a call is repeated.
    """
    differences = (at for at, (old, new) in enumerate(zip(held, prompt)) if old != new)
    shared = next(differences, min(len(held), len(prompt)))
    is_related = shared == len(held) or 2 * shared > len(prompt)
    return shared if is_related and shared < len(prompt) else 0
