"""Choosing the next tokens from their logits: one at a time, or by beam search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError


@dataclass(frozen=True)
class Sampling:
    """The options mean what those of transformers do, and apply in the same order."""

    repetition_penalty: float = 1
    temperature: float = 0
    top_k: int | None = None
    top_p: float = 1
    min_p: float = 0
    seed: int | None = None

    def __post_init__(self) -> None:
        self._require("repetition_penalty", "a number above 0", lambda value: 0 < value < np.inf)
        self._require("temperature", "a number from 0 up", lambda value: 0 <= value < np.inf)
        self._require("top_p", "above 0 and at most 1", lambda value: 0 < value <= 1)
        self._require("min_p", "from 0 to 1", lambda value: 0 <= value <= 1)
        for name in ("top_k", "seed"):
            if getattr(self, name) is not None:
                self._require(name, "a whole number from 0 up", lambda value: value >= 0, Integral)

    def _require(self, name: str, wanted: str, holds: Callable[[float], bool], kind: type = Real) -> None:
        value = getattr(self, name)
        if not (isinstance(value, kind) and holds(value)):  # type: ignore[arg-type]
            raise ShapewiseError(f"{name} must be {wanted}, not {value!r:.60}")

    def choose(self, logits: Array, seen: Sequence[int], random: np.random.Generator) -> int:
        if self.repetition_penalty != 1:
            logits, penalty = logits.astype(np.float64), self.repetition_penalty
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        best = _best(logits)
        if not self.temperature:
            return best
        with np.errstate(over="ignore"):
            odds = np.exp((logits - logits[best]).astype(np.float64) / self.temperature)
        if self.top_k and self.top_k < len(odds):
            odds[odds < np.partition(odds, -self.top_k)[-self.top_k]] = 0
        ids = _nucleus(odds, self.top_p) if self.top_p < 1 else np.arange(len(odds))
        ids = ids[odds[ids] >= self.min_p]
        running = odds[ids].cumsum()
        return int(ids[running.searchsorted(random.random() * running[-1], side="right")])


def _best(logits: Array) -> int:
    best = int(logits.argmax())  # which is the first NaN, if there is one
    if not np.isfinite(logits[best]):
        raise ShapewiseError(f"the model gave a logit of {logits[best]}; its weights may be damaged")
    return best


def _nucleus(odds: Array, top_p: float) -> Array:
    """The fewest ids that hold `top_p` of the odds."""
    total = odds.sum()
    # Those below this bound cannot add up to the share that is left out, so they need no sorting.
    ids = np.flatnonzero(odds >= (1 - top_p) * total / len(odds))
    ids = ids[np.argsort(-odds[ids], kind="stable")]
    return ids[: odds[ids].cumsum().searchsorted(top_p * total) + 1]


def best_continuation(
    logits: Array,
    advance: Callable[[list[int], list[int]], Array],
    count: int,
    beams: int,
    ends: frozenset[int],
) -> list[int]:
    """Beam search with transformers' default scoring: a text scores the mean of its log-probabilities.

    `logits` follow the prompt. `advance(parents, ids)` gives those that follow each beam's next id.
    """
    texts: list[list[int]] = [[]]
    totals = np.zeros(1, np.float32)
    finished: list[tuple[float, list[int]]] = []
    for length in range(1, count + 1):
        shifted = logits - np.array([[row[_best(row)]] for row in logits])
        scores = shifted - np.log(np.exp(shifted).sum(1, keepdims=True)) + totals[:, None]
        # So many candidates that enough go on even if each beam also ends in every way.
        wanted = min(scores.size, beams * (1 + len(ends)))
        candidates = np.argpartition(scores, -wanted, axis=None)[-wanted:]
        parents: list[int] = []
        ids: list[int] = []
        for rank, at in enumerate(sorted(candidates, key=lambda at: (-scores.flat[at], at))):
            parent, token = divmod(int(at), scores.shape[1])
            if token in ends or length == count:
                if rank < beams:
                    finished.append((scores.flat[at] / length, [*texts[parent], token]))
            elif len(ids) < beams:
                parents.append(parent)
                ids.append(token)
        finished = sorted(finished, key=lambda entry: -entry[0])[:beams]
        texts = [[*texts[parent], token] for parent, token in zip(parents, ids)]
        totals = scores[parents, ids]
        if not texts or (len(finished) == beams and totals[0] / length <= finished[-1][0]):
            break
        logits = advance(parents, ids)
    return finished[0][1]
