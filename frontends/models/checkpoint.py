"""A model as its files give it, in one form whatever their format."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, blaming

MAX_DIMENSION = 1 << 24
"""Larger is a damaged config."""


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Array = field(repr=False)
    """Radians a position, for each pair of a head that turns."""
    scale: float = 1
    limit: int | None = None
    """The positions for which longrope keeps these frequencies."""


class Router(NamedTuple):
    experts: int
    chosen: int
    mlp_width: int
    normalizes: bool
    """Whether the chosen experts' shares add up to 1, or those of all do."""


class Recurrence(NamedTuple):
    """The sizes of a layer that has the gated delta rule in place of attention."""

    key_heads: int
    heads: int
    """Each has values and a state of its own, and may share its keys and queries."""
    key_size: int
    value_size: int
    taps: int
    """The tokens that its convolution reads."""
    tiles_keys: bool = False
    """Whether head h has the keys h % key_heads, as in a GGUF file. Otherwise neighbours share theirs."""

    @property
    def channels(self) -> int:
        """Of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size


@dataclass(frozen=True)
class Config:
    """All that the decoder needs to know of a model."""

    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    context: int
    end_ids: frozenset[int]
    windows: tuple[int | None, ...]
    """For each layer, how many keys a query sees, its own included. None is all."""
    ropes: tuple[Rope | None, ...]
    routers: tuple[Router | None, ...]
    """For each layer; None if it has one MLP."""
    recurrences: tuple[Recurrence | None, ...]
    """For each layer; None if it has attention."""
    activation: str
    biases: tuple[str, ...] = ()
    """How the names of the matrices that may have a bias end."""
    qk_norm: Literal["each head", "all heads"] | None = None
    qkv_clip: float | None = None
    gates_attention: bool = False
    """Whether the matrix of queries also gives a gate for each head's output."""
    has_sinks: bool = False
    """Whether each head has a learned score that takes a share of the softmax, and mixes in nothing."""
    clamped_swiglu: tuple[float, float] | None = None
    """In place of the activation: the slope of its sigmoid, and the limit of its inputs."""
    norms_outputs: bool = False
    """Whether what attention and the MLP give has an RMS norm too."""
    gain_offset: float = 0
    """What a norm adds to its stored gain."""
    embedding_scale: float = 1
    attention_scale: float | None = None
    residual_scale: float = 1
    logit_scale: float = 1
    logit_cap: float | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ShapewiseError(f"{self.heads} heads cannot share {self.kv_heads} key heads evenly")
        for key_heads, heads, *_ in filter(None, self.recurrences):
            if heads % key_heads:
                raise ShapewiseError(f"{heads} recurrent heads cannot share {key_heads} key heads evenly")
        for router in filter(None, self.routers):
            if router.chosen > router.experts:
                raise ShapewiseError(f"a token cannot choose {router.chosen} of {router.experts} experts")


class FileTensor(NamedTuple):
    """A tensor, still in its mapped file."""

    name: str
    data: Array
    shape: tuple[int, ...]
    format: str | None = None
    """That of blocks, by its name in GGUF. None for floats."""
    scales: Array | None = None
    """For each row and each block of inputs, of FP8 weights and of a folder's MXFP4."""


class TensorNames(NamedTuple):
    """Between a file's names and those in weights.py, which are Llama's in transformers, less ".weight".

    With the parts {"blk": "model.layers", "attn_norm": "input_layernorm"}, the file's
    "blk.3.attn_norm.weight" is our "model.layers.3.input_layernorm".
    """

    parts: Mapping[str, str]

    def ours(self, name: str) -> str:
        return _replaced(name, self.parts).removesuffix(".weight")

    def in_file(self, name: str) -> str:
        """Of two parts that become one, this gives the later."""
        return _replaced(f"{name}.weight", {ours: theirs for theirs, ours in self.parts.items()})


def _replaced(name: str, parts: Mapping[str, str]) -> str:
    longest_first = "|".join(map(re.escape, sorted(parts, key=len, reverse=True)))
    return re.sub(rf"\b({longest_first})\b", lambda found: parts[found[0]], name) if parts else name


class Checkpoint(NamedTuple):
    config: Config
    tensors: dict[str, FileTensor]
    """By our names. Without `lm_head`, the embedding is the head."""
    names: TensorNames
    tokenizer: Callable[[], Any]
    fp8_block: tuple[int, int] | None = None
    """The outputs and the inputs that share a scale."""
    turns_neighbours: bool = False
    """Whether the rows of q and k are ordered for a RoPE that pairs neighbours, not halves."""
    alternates_gate_and_up: bool = False
    """Whether a matrix that holds both has their rows in turn, not one after the other."""
    is_gguf: bool = False


class Entries:
    """Those of a config, each checked as it is read. A null is the same as no entry."""

    def __init__(self, entries: Mapping[str, Any], spelling: Mapping[str, str] | None = None) -> None:
        """`spelling` gives the file's own word for a key, where it has another."""
        self._entries, self._spelling = entries, spelling or {}

    def get(self, key: str, default: Any = None) -> Any:
        value = self._entries.get(self._spelling.get(key, key))
        return default if value is None else value

    def size(self, key: str, default: int | None = None, most: int = MAX_DIMENSION) -> int:
        value = self.get(key, default)
        self.require(key, type(value) is int and 0 < value <= most, f"a whole number in 1..{most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        self.require(key, type(value) in (int, float) and 0 < value < 1e30, "a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def each(self, key: str, count: int, default: list[Any] | None = None) -> list[Any]:
        value = self.get(key, default)
        self.require(key, isinstance(value, list) and len(value) == count, f"a list of {count} entries")
        return value

    def ids(self, key: str) -> frozenset[int]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        self.require(key, all(type(one) is int for one in ids), "an id or a list of ids")
        return frozenset(ids)

    def only(self, key: str, *supported: Any, what: str = "") -> Any:
        """The value, of which the first supported one is the default."""
        if (value := self.get(key, supported[0])) not in supported:
            raise unsupported(what or self._spelling.get(key, key), value, *supported)
        return value

    def require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            problem = (
                "is missing" if self.get(key) is None else f"must be {wanted}, not {self.get(key)!r:.60}"
            )
            raise ShapewiseError(f"{self._spelling.get(key, key)} {problem}")


def unsupported(what: str, value: Any, *supported: Any) -> ShapewiseError:
    return ShapewiseError(f"{what} {value!r:.80} is not supported, only {', '.join(map(str, supported))}")


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Whatever goes wrong names the file."""
    try:
        with blaming("it is truncated or damaged: reading it"):
            with open(path, "rb") as stream:
                if stream.read(23) == b"version https://git-lfs":
                    raise ShapewiseError("it is only a Git LFS pointer; `git lfs pull` fetches the file")
            yield
    except ShapewiseError as error:
        cause = error.__cause__
        message = (
            f"cannot read it: {cause.strerror or cause}" if isinstance(cause, OSError) else error.message
        )
        raise ShapewiseError(message, error.location or os.fspath(path)) from None
