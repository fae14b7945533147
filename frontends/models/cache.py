"""What a model keeps of the tokens that it has read: keys and values, and the states of recurrent layers."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.machine.memory import require_memory
from shapewise.models.checkpoint import Config

States = list[tuple[Array, Array]]
"""For each recurrent layer, its convolution's last inputs [rows, taps - 1, channels] and the delta rule's
state [rows, heads, key size, value size]. They are never changed: a step gives new ones."""


class Mark(NamedTuple):
    """A state cannot be rewound, so a sequence can go back only to a place whose states were kept."""

    length: int
    states: States


@dataclass(frozen=True)
class Cache:
    """It has a row for each sequence."""

    layers: list[tuple[Array, Array]]
    """Attention's keys and values: views [positions, rows, heads, size] of storage that goes head by head."""
    ids: list[list[int]]
    """What each row holds. A run cuts this before it writes and extends it after, so it may stop anywhere."""
    marks: list[Mark]
    """One for each row."""
    start: Mark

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
        shapes = [
            ((1, sizes.taps - 1, sizes.channels), (1, sizes.heads, sizes.key_size, sizes.value_size))
            for sizes in filter(None, config.recurrences)
        ]
        # Each row has those of its mark, of the last step, and of the next.
        require_memory(
            3 * rows * 4 * sum(map(math.prod, chain(*shapes))), f"the states of {rows:,} sequences"
        )
        start = Mark(
            0, [(np.zeros(recent, np.float32), np.zeros(state, np.float32)) for recent, state in shapes]
        )
        return cls(layers, [[] for _ in range(rows)], [start] * rows, start)

    @property
    def offsets(self) -> Array:
        return np.array([len(ids) for ids in self.ids])

    def row(self, number: int) -> "Cache":
        """A view of one sequence."""
        one = slice(number, number + 1)
        layers = [(keys[:, one], values[:, one]) for keys, values in self.layers]
        return Cache(layers, self.ids[one], self.marks[one], self.start)

    def rewind(self, row: int, most: int) -> States:
        """Cuts a row to at most so many tokens, and gives the states that follow those which stay."""
        if self.marks[row].length > most:
            self.marks[row] = self.start
        length, states = self.marks[row]
        del self.ids[row][length if states else most :]
        return states


def joined(batches: Sequence[States]) -> States:
    """The rows of all of them, as one batch."""
    layers = (zip(*layer) for layer in zip(*batches))
    return [(np.concatenate(recents), np.concatenate(states)) for recents, states in layers]


def reusable(held: list[int], prompt: list[int]) -> int:
    """How many tokens at the start of a prompt need not be read again.

    Reuse changes the rounding. So that unrelated runs do not affect each other, a prompt is read afresh if it
    merely begins like the last run, or if it adds nothing to it, as when a call is repeated.
    """
    differences = (at for at, (old, new) in enumerate(zip(held, prompt)) if old != new)
    shared = next(differences, min(len(held), len(prompt)))
    is_related = shared == len(held) or 2 * shared > len(prompt)
    return shared if is_related and shared < len(prompt) else 0
