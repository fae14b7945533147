"""Loading a model, and feeding it tokens."""

import mmap
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

import shapewise as sw
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.machine.memory import require_memory
from shapewise.models.checkpoint import MAX_SIZE, Checkpoint
from shapewise.models.decoder import Decoder
from shapewise.models.folder import download, read_folder
from shapewise.models.sampling import sampler
from shapewise.models.text import Tokenizer
from shapewise.models.weights import Progress, pack_checkpoint
from shapewise.passes.plan import checked_threads
from shapewise.passes.planning.policies import PolicySpec, load_policy

CHUNKS = (256, 64, 16)
"""The tokens in one call of a prefill. Each size is a compile, and the largest bounds the temporaries."""

Caches = list[tuple[Array, Array]]


def load(
    source: str | os.PathLike[str],
    weights: str | None = "int8",
    *,
    context: int | None = None,
    policy: PolicySpec | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> "Model":
    """Read a model from a Hugging Face name, a folder or a GGUF file. Its code is compiled at first use."""
    if weights not in ("int8", "int4", None):
        raise ShapewiseError(unknown_name("weights", weights, ("int8", "int4", "None")))
    if context is not None:
        context = _whole("context", context, 1, MAX_SIZE)
    threads = None if threads is None else checked_threads(threads)
    if policy is not None:
        load_policy(policy, threads)  # a bad one is refused before the wait, not after it
    checkpoint = read_checkpoint(source)
    config = checkpoint.config
    if context and context > config.context:
        warnings.warn(f"the model was trained on {config.context:,} positions, not {context:,}", stacklevel=2)
    try:
        packed = pack_checkpoint(checkpoint, weights, progress)
    except ShapewiseError as error:
        raise ShapewiseError(error.message, os.fspath(source)) from None
    decoder = Decoder(config, packed, "int8" if weights else "float")
    return Model(decoder, cache(checkpoint.tokenizer), context or config.context, policy, threads)


def read_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise ShapewiseError(f"a model is a Hugging Face name, a folder or a GGUF file, not {source!r:.60}")
    if os.path.isdir(source):
        return read_folder(Path(source))
    if os.path.exists(source):
        from shapewise.models.gguf_file import read_gguf

        return read_gguf(Path(source))
    if not isinstance(source, str) or source.startswith((".", "/", "~")) or source.endswith(".gguf"):
        raise ShapewiseError("there is no such file or folder", os.fspath(source))
    return read_folder(download(source))


class Model:
    """What `load` returns. Runs may overlap, since each has a cache of its own."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Callable[[], Tokenizer],
        context: int,
        policy: PolicySpec | None,
        threads: int | None,
    ) -> None:
        self.config, self.context, self.nbytes = decoder.config, context, decoder.weights.nbytes
        self._decoder, self._tokenizer, self._threads = decoder, tokenizer, threads
        self._idle_caches: list[Caches] = []
        jit = sw.jit(policy=policy, threads=threads)
        self._hidden, self._head, self._step = jit(decoder.hidden), jit(decoder.head), jit(decoder.step)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer()

    def with_policy(self, policy: PolicySpec | None) -> "Model":
        """The same weights, not copied, under another policy."""
        return Model(self._decoder, self._tokenizer, self.context, policy, self._threads)

    def logits(self, ids: Sequence[int] | Array) -> Array:
        """f32 [len(ids), vocabulary], from an empty cache."""
        prompt = self._checked(ids)
        require_memory(len(prompt) * self.config.vocabulary * 4, f"the logits of {len(prompt):,} tokens")
        logits = np.empty((len(prompt), self.config.vocabulary), np.float32)
        with self._caches() as caches:
            for offset, x in self._prefill(prompt, caches):
                logits[offset : offset + len(x)] = self._head(x)[: len(prompt) - offset]
        return logits

    def generate(
        self,
        ids: Sequence[int] | Array,
        max_new_tokens: int,
        *,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop_at_eos: bool = True,
    ) -> Iterator[int]:
        """Yields the new ids, the one that ends the text included."""
        prompt, count = self._checked(ids), _whole("max_new_tokens", max_new_tokens, 0, 2**63)
        ends = self.config.end_ids if stop_at_eos else frozenset()
        return self._generate(prompt, count, sampler(temperature, top_p, seed), ends) if count else iter(())

    def _generate(
        self, prompt: Array, count: int, choose: Callable[[Array], int], ends: frozenset[int]
    ) -> Iterator[int]:
        with self._caches() as caches:
            for offset, x in self._prefill(prompt, caches):
                last = x[: len(prompt) - offset][-1:]
            yield (token := choose(self._head(last)[0]))
            for offset in range(len(prompt), len(prompt) + count - 1):
                if token in ends:
                    return
                if offset == self.context:
                    raise ShapewiseError(f"the context of {self.context:,} tokens is full")
                yield (token := choose(self._step(np.array([token]), caches, np.int64(offset))[0]))

    def _prefill(self, prompt: Array, caches: Caches) -> Iterator[tuple[int, Array]]:
        """Each chunk's offset and output. The last may be padded, which no real token attends to."""
        offset = 0
        while len(rest := prompt[offset:]):
            size = next((size for size in CHUNKS if len(rest) > 0.75 * size), CHUNKS[-1])
            yield offset, self._hidden(np.resize(rest, size), caches, np.int64(offset))
            offset += size

    @contextmanager
    def _caches(self) -> Iterator[Caches]:
        try:
            caches = self._idle_caches.pop()
        except IndexError:
            caches = new_caches(self._decoder, self.context + CHUNKS[0] // 4)  # with room for padding
        try:
            yield caches
        finally:
            self._idle_caches[:] = [caches]

    def _checked(self, ids: Any) -> Array:
        try:
            prompt = np.asarray(ids)
        except ValueError:
            prompt = np.asarray(ids, object)
        if prompt.size == 0 or (isinstance(ids, str) and not ids):
            raise ShapewiseError("the prompt is empty")
        if prompt.ndim != 1 or prompt.dtype.kind not in "iu":
            raise ShapewiseError(f"the prompt must be a flat sequence of integer ids, not {ids!r:.40}")
        if len(prompt) > self.context:
            raise ShapewiseError(
                f"the prompt has {len(prompt):,} tokens, past the context of {self.context:,}"
            )
        for at in np.flatnonzero((prompt < 0) | (prompt >= self.config.vocabulary)):
            raise ShapewiseError(
                f"id {prompt[at]}, at position {at}, is out of the range 0..{self.config.vocabulary - 1}"
            )
        return prompt.astype(np.int64)


def new_caches(decoder: Decoder, context: int) -> Caches:
    """Each layer's keys and values: views [positions, 1, heads, size] of storage that goes head by head."""
    config, dtype = decoder.config, np.dtype(np.float32 if decoder.activations == "float" else np.float16)
    shape = (1, config.kv_heads, context, config.head_size)

    def one() -> Array:
        # Not NumPy's allocator, whose huge pages would make a long context resident before it is used.
        pages = mmap.mmap(-1, int(np.prod(shape)) * dtype.itemsize, access=mmap.ACCESS_COPY)
        return np.ndarray(shape, dtype, pages).transpose(2, 0, 1, 3)

    try:
        return [(one(), one()) for _ in config.windows]
    except OSError:
        raise ShapewiseError(f"there is no room for a cache of {context:,} tokens; give a context") from None


def _whole(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise ShapewiseError(f"{name} must be a whole number in {least}..{most:,}, not {value!r}")
    return int(value)
