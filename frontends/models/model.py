"""Loading a model, and feeding it tokens."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import shapewise as sw
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.plan import checked_threads
from shapewise.machine.memory import require_memory
from shapewise.models.cache import Cache, Mark, States, joined, reusable
from shapewise.models.checkpoint import MAX_DIMENSION, Checkpoint
from shapewise.models.decoder import Decoder
from shapewise.models.folder import download, read_folder
from shapewise.models.sampling import Sampling, best_continuation
from shapewise.models.weights import Progress, pack_checkpoint
from shapewise.passes.planning.policies import PolicySpec, load_policy

if TYPE_CHECKING:
    from shapewise.models.text import Tokenizer

CHUNKS = (256, 64, 16)
"""The tokens in one call of a prefill. Each size is a compile, and the largest bounds the temporaries."""
_PADDING = CHUNKS[0] // 4  # the most that a chunk has
_SCORED_AT_ONCE = 64  # bounds the logits that `log_probs` may hold
_MAX_BATCH = 4096

Ids = Sequence[int] | Array


class Phase(NamedTuple):
    """One call of a run. `function(*arguments)` gives logits, and does the same work each time.

    For a model with recurrent layers it gives a pair: the logits, and the next states.
    """

    function: Any
    arguments: tuple[Any, ...]
    tokens: int
    """How many the call reads."""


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
        context = _whole("context", context, 1, MAX_DIMENSION)
    threads = None if threads is None else checked_threads(threads)
    if policy is not None:
        load_policy(policy, threads)  # a bad one is refused before the wait, not after it
    with _needing_extra():
        checkpoint = _read(source)
    config = checkpoint.config
    limit = min((rope.limit for rope in config.ropes if rope and rope.limit), default=MAX_DIMENSION)
    if context and context > limit:
        raise ShapewiseError(f"longrope is supported only for the first {limit:,} positions, not {context:,}")
    if context and context > config.context:
        warnings.warn(f"the model was trained on {config.context:,} positions, not {context:,}", stacklevel=2)
    try:
        packed = pack_checkpoint(checkpoint, weights, progress)
    except ShapewiseError as error:
        raise ShapewiseError(error.message, os.fspath(source)) from None
    decoder = Decoder(config, packed, "int8" if weights else "float")
    return Model(decoder, cache(checkpoint.tokenizer), context or min(config.context, limit), policy, threads)


@contextmanager
def _needing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ShapewiseError(
            f"this needs {error.name}, from an extra: pip install 'shapewise[models]'"
        ) from None


def _read(source: str | os.PathLike[str]) -> Checkpoint:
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
        tokenizer: Callable[[], "Tokenizer"],
        context: int,
        policy: PolicySpec | None,
        threads: int | None,
    ) -> None:
        self.config, self.context, self.nbytes = decoder.config, context, decoder.weights.nbytes
        self._decoder, self._tokenizer, self._threads = decoder, tokenizer, threads
        self._last_caches: list[Cache] = []  # at most one; a list, as its pop is atomic
        jit = sw.jit(policy=policy, threads=threads)
        self._step, self._hidden = jit(decoder.step), jit(decoder.hidden)
        self._head, self._log_probs = jit(decoder.head), jit(decoder.log_probs)

    @property
    def tokenizer(self) -> "Tokenizer":
        with _needing_extra():
            return self._tokenizer()

    def with_policy(self, policy: PolicySpec | None) -> "Model":
        """The same weights, not copied, under another policy."""
        return Model(self._decoder, self._tokenizer, self.context, policy, self._threads)

    def logits(self, ids: Ids) -> Array:
        """f32 [len(ids), vocabulary], from an empty cache."""
        prompt = self._checked(ids)
        require_memory(len(prompt) * self.config.vocabulary * 4, f"the logits of {len(prompt):,} tokens")
        logits = np.empty((len(prompt), self.config.vocabulary), np.float32)
        for offset, x in self._outputs(prompt):
            logits[offset : offset + len(x)] = self._head(x)[: len(prompt) - offset]
        return logits

    def log_probs(self, ids: Ids) -> Array:
        """f32 [len(ids) - 1]: the log-probability of each id after those before it."""
        prompt = self._checked(ids)
        following = np.pad(prompt[1:], (0, CHUNKS[0]))
        scores = [np.empty(0, np.float32)]
        for offset, x in self._outputs(prompt[:-1]):
            for at in range(0, len(x), _SCORED_AT_ONCE):
                rows = x[at : at + _SCORED_AT_ONCE]
                scores.append(self._log_probs(rows, following[offset + at :][: len(rows)]))
        return np.concatenate(scores)[: len(prompt) - 1]

    def generate(self, ids: Ids, max_new_tokens: int, **options: Any) -> Iterator[int]:
        """Yields the new ids, the one that ends the text included. The options are `generate_batch`'s."""
        steps = self.generate_batch([self._checked(ids)], max_new_tokens, **options)
        return (token for (token,) in steps if token is not None)

    def generate_batch(
        self, prompts: Sequence[Ids], max_new_tokens: int, *, stop_at_eos: bool = True, **sampling: Any
    ) -> Iterator[list[int | None]]:
        """Yields a list for each step: each sequence's new id, or None if it has ended."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise ShapewiseError(f"a batch is a sequence of prompts, not {prompts!r:.40}")
        checked = [self._checked(ids, f"prompt {row}") for row, ids in enumerate(prompts)]
        if not checked:
            raise ShapewiseError("the batch is empty")
        _whole("the size of a batch", len(checked), 1, _MAX_BATCH)
        known = [field.name for field in fields(Sampling)]
        if unknown := sampling.keys() - known:
            raise ShapewiseError(unknown_name("option", min(unknown), [*known, "stop_at_eos"]))
        count = _whole("max_new_tokens", max_new_tokens, 0, 2**63)
        ends = self.config.end_ids if stop_at_eos else frozenset()
        return self._generate(checked, count, Sampling(**sampling), ends)

    def beam_search(self, ids: Ids, max_new_tokens: int, beams: int = 4) -> list[int]:
        """The new ids of the best text that so many beams find."""
        prompt, count = self._checked(ids), _whole("max_new_tokens", max_new_tokens, 0, 2**63)
        beams = _whole("beams", beams, 1, _MAX_BATCH)
        if not count:
            return []
        with self._cache(beams) as cache:
            for held in cache.ids[1:]:
                held.clear()
            # For each position, the row of the cache that each beam came from. Row 0 alone reads the prompt.
            table = np.zeros((self.context + _PADDING, beams), np.int32)
            offsets = np.full(beams, len(prompt) - 1)
            first, states = self._prefill(prompt, cache, 0)

            def advance(parents: list[int], tokens: list[int]) -> Array:
                nonlocal states
                table[offsets[0]] = rows = np.resize(parents, beams)
                offsets[:] += 1
                self._require_room(offsets[0])
                ids, states = np.resize(tokens, (beams, 1)), [(a[rows], b[rows]) for a, b in states]
                logits, states = _carrying(self._step, states, ids, cache.layers, offsets, None, table)
                return logits[: len(tokens)]

            return best_continuation(first, advance, count, beams, self.config.end_ids)

    def phase(
        self, name: str, *, batch: int = 1, prompt_tokens: int = 128, chunk: int | None = None
    ) -> Phase:
        """A call that `generate_batch` makes for prompts of this length, on made-up ids and a made-up cache.

        "prefill" reads the first chunk of a prompt, or `chunk` tokens; prompts are read one by one, whatever
        the batch. "decode" is the step after the prompts.
        """
        if name not in ("prefill", "decode"):
            raise ShapewiseError(unknown_name("phase", name, ("prefill", "decode")))
        batch = _whole("batch", batch, 1, _MAX_BATCH)
        length = _whole("prompt_tokens", prompt_tokens, 1, self.context)
        random = np.random.default_rng(0)
        if name == "prefill":
            size = _chunk_size(length) if chunk is None else _whole("chunk", chunk, 1, self.context)
            ids, cache = random.integers(self.config.vocabulary, size=(1, size)), self._new_cache(1)
            carried: tuple[Any, ...] = (None, cache.start.states) if cache.start.states else ()
            return Phase(self._step, (ids, cache.layers, cache.offsets, np.array([size - 1]), *carried), size)
        # Pages that were never written are all one page, which would be too quick to read.
        cache = self._new_cache(batch)
        for keys, values in cache.layers:
            keys[:length] = values[:length] = random.random(keys[:length].shape, np.float32) - 0.5
        ids = random.integers(self.config.vocabulary, size=(batch, 1))
        carried = (None, None, joined([cache.start.states] * batch)) if cache.start.states else ()
        return Phase(self._step, (ids, cache.layers, np.full(batch, length), *carried), batch)

    def _generate(
        self, prompts: list[list[int]], count: int, sampling: Sampling, ends: frozenset[int]
    ) -> Iterator[list[int | None]]:
        if not count:
            return
        # A sequence draws what it would alone, unless it repeats an earlier prompt of the batch.
        repeats = [prompts[:row].count(prompt) for row, prompt in enumerate(prompts)]
        randoms = [np.random.Generator(np.random.PCG64(sampling.seed).jumped(n)) for n in repeats]
        with self._cache(len(prompts)) as cache:
            firsts, each_row = zip(*(self._prefill(ids, cache, row) for row, ids in enumerate(prompts)))
            logits, states = np.concatenate(firsts), joined(each_row)
            del each_row
            running = list(range(len(prompts)))
            for step in range(1, count + 1):
                new = {row: sampling.choose(logits[row], cache.ids[row], randoms[row]) for row in running}
                yield [new.get(row) for row in range(len(prompts))]
                running = [row for row in running if new[row] not in ends]
                if not running or step == count:
                    return
                self._require_room(max(len(cache.ids[row]) for row in running))
                # A row that has ended stays in the batch, as each size is a compile. It does not advance.
                ids = np.array([[new.get(row, 0)] for row in range(len(prompts))])
                logits, states = _carrying(self._step, states, ids, cache.layers, cache.offsets)
                for row in running:
                    cache.ids[row].append(new[row])

    def _prefill(self, prompt: list[int], cache: Cache, row: int) -> tuple[Array, States]:
        """The logits [1, vocabulary] and the states that follow a prompt."""
        held, own = cache.ids[row], cache.row(row)
        states = cache.rewind(row, reusable(held, prompt))
        for ids, count in _chunks(prompt, held):
            # Short of the end, since a chat's next turn may spell the start of this answer otherwise.
            if len(prompt) - len(held) >= CHUNKS[-1]:
                cache.marks[row] = Mark(len(held), states)
            logits, states = _carrying(
                self._step, states, ids, own.layers, own.offsets, np.array([count - 1])
            )
        return logits, states

    def _outputs(self, prompt: list[int]) -> Iterator[tuple[int, Array]]:
        """Each chunk's offset, and the last layer's output for it."""
        with self._cache(1) as cache:
            states = cache.rewind(0, 0)
            for ids, _ in _chunks(prompt, cache.ids[0]):
                x, states = _carrying(self._hidden, states, ids, cache.layers, cache.offsets)
                yield len(cache.ids[0]), x

    @contextmanager
    def _cache(self, rows: int) -> Iterator[Cache]:
        """That of the last run that is over, if it has so many rows."""
        try:
            last = self._last_caches.pop()
        except IndexError:
            last = None
        cache = last if last and len(last.ids) == rows else self._new_cache(rows)
        del last  # one of another size is not kept alive through the run
        try:
            yield cache
        finally:
            self._last_caches[:] = [cache]

    def _new_cache(self, rows: int) -> Cache:
        return Cache.empty(self.config, self._decoder.weights.cache_types, rows, self.context + _PADDING)

    def _require_room(self, offset: int) -> None:
        if offset == self.context:
            raise ShapewiseError(f"the context of {self.context:,} tokens is full")

    def _checked(self, ids: Any, what: str = "the prompt") -> list[int]:
        try:
            prompt = np.asarray(ids)
        except ValueError:
            prompt = np.asarray(ids, object)
        if prompt.size == 0 or (isinstance(ids, str) and not ids):
            raise ShapewiseError(f"{what} is empty")
        if prompt.ndim != 1 or prompt.dtype.kind not in "iu":
            raise ShapewiseError(f"{what} must be a flat sequence of integer ids, not {ids!r:.40}")
        if len(prompt) > self.context:
            raise ShapewiseError(f"{what} has {len(prompt):,} tokens, past the context of {self.context:,}")
        strays = np.flatnonzero((prompt < 0) | (prompt >= self.config.vocabulary))
        if strays.size:
            raise ShapewiseError(
                f"{what}: id {prompt[strays[0]]}, at position {strays[0]}, "
                f"is out of the range 0..{self.config.vocabulary - 1}"
            )
        return prompt.tolist()


def _carrying(function: Any, states: States, *arguments: Any) -> tuple[Array, States]:
    """Only a model with recurrent layers takes states, and gives the next ones beside its result."""
    return function(*arguments, states=states) if states else (function(*arguments), states)


def _chunk_size(tokens: int) -> int:
    return next((size for size in CHUNKS if tokens > 0.75 * size), CHUNKS[-1])


def _chunks(prompt: list[int], held: list[int]) -> Iterator[tuple[Array, int]]:
    """The ids [1, size] of each chunk that a row lacks, and how many of them are no padding.

    The row is taken to hold each chunk once the next is asked for. Only the last has padding.
    """
    while len(held) < len(prompt):
        size = _chunk_size(len(prompt) - len(held))
        ids = prompt[len(held) : len(held) + size]
        yield np.resize(ids, (1, size)), len(ids)
        held += ids


def _whole(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise ShapewiseError(f"{name} must be a whole number in {least}..{most:,}, not {value!r}")
    return int(value)
