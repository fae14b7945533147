"""A model as its files give it, in one form whatever their format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.models.text import Tokenizer

MAX_SIZE = 1 << 24
"""Of any one dimension. Larger is a damaged config."""
MAX_LAYERS = 1024


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    norms_heads: bool
    """Whether each head of q and of k has an RMS norm."""
    windows: tuple[int | None, ...]
    """For each layer, how many keys a query sees, its own included. None is all."""
    eps: float
    frequencies: Array = field(repr=False)
    """RoPE's radians a position, for each pair of a head."""
    context: int
    end_ids: frozenset[int]

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ShapewiseError(f"{self.heads} heads cannot share {self.kv_heads} key heads evenly")
        if self.head_size % 2 or not self.head_size:
            raise ShapewiseError(f"RoPE turns pairs, so the head size cannot be {self.head_size}")


class Stored(NamedTuple):
    """A tensor, still in its mapped file."""

    data: Array
    shape: tuple[int, ...]
    format: str | None = None
    """That of GGUF blocks. None for floats."""
    rows: Array | None = None
    """The order in which to take the rows, if it is not the file's."""


class Checkpoint(NamedTuple):
    config: Config
    tensors: dict[str, Stored]
    """By the names that transformers gives them. Without `lm_head.weight`, the embedding is the head."""
    tokenizer: Callable[[], Tokenizer]


class Settings:
    """The entries of a config, each checked as it is read. A null is the same as no entry."""

    def __init__(self, entries: Mapping[str, Any], prefix: str = "") -> None:
        self._entries, self._prefix = entries, prefix

    def get(self, key: str, default: Any = None) -> Any:
        value = self._entries.get(self._prefix + key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None, most: int = MAX_SIZE) -> int:
        value = self.get(key, default)
        self._require(key, type(value) is int and 0 < value <= most, f"a whole number in 1..{most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        self._require(key, type(value) in (int, float) and 0 < value < 1e30, "a positive number")
        return float(value)

    def ids(self, key: str) -> frozenset[int]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        self._require(key, all(type(one) is int for one in ids), "an id or a list of ids")
        return frozenset(ids)

    def only(self, key: str, what: str, *supported: Any) -> Any:
        """The value, of which the first supported one is the default."""
        if (value := self.get(key, supported[0])) not in supported:
            raise unsupported(what, value, *supported)
        return value

    def _require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            problem = (
                "is missing" if self.get(key) is None else f"must be {wanted}, not {self.get(key)!r:.60}"
            )
            raise ShapewiseError(f"{self._prefix}{key} {problem}")


def unsupported(what: str, value: Any, *supported: Any) -> ShapewiseError:
    return ShapewiseError(f"{what} {value!r:.80} is not supported, only {', '.join(map(str, supported))}")
