"""Choosing the next token from its logits."""

from collections.abc import Callable
from numbers import Integral, Real

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError


def sampler(temperature: float, top_p: float, seed: int | None) -> Callable[[Array], int]:
    if not isinstance(temperature, Real) or not 0 <= temperature < np.inf:
        raise ShapewiseError(f"temperature must be a number from 0 up, not {temperature!r}")
    if not isinstance(top_p, Real) or not 0 < top_p <= 1:
        raise ShapewiseError(f"top_p must be above 0 and at most 1, not {top_p!r}")
    if seed is not None and (not isinstance(seed, Integral) or seed < 0):
        raise ShapewiseError(f"seed must be a whole number from 0 up, not {seed!r}")
    random = np.random.default_rng(seed)

    def choose(logits: Array) -> int:
        best = int(logits.argmax())  # which is the first NaN, if there is one
        if not np.isfinite(logits[best]):
            raise ShapewiseError(f"the model gave a logit of {logits[best]}; its weights may be damaged")
        if not temperature:
            return best
        with np.errstate(over="ignore"):
            odds = np.exp((logits - logits[best]).astype(np.float64) / temperature)
        ids = _nucleus(odds, top_p) if top_p < 1 else np.arange(len(odds))
        running = odds[ids].cumsum()
        return int(ids[running.searchsorted(random.random() * running[-1], side="right")])

    return choose


def _nucleus(odds: Array, top_p: float) -> Array:
    """The fewest ids that hold `top_p` of the odds."""
    total = odds.sum()
    # Those below this bound cannot add up to the share that is left out, so they need no sorting.
    ids = np.flatnonzero(odds >= (1 - top_p) * total / len(odds))
    ids = ids[np.argsort(-odds[ids], kind="stable")]
    return ids[: odds[ids].cumsum().searchsorted(top_p * total) + 1]
