"""The frequencies of rotary position embeddings, for each variant that stretches them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.models.checkpoint import Entries, Rope, unsupported


def rope_of(parameters: Mapping[str, Any], turned: int, context: int) -> Rope:
    """As the `rope_parameters` of a config.json ask, for the first `turned` numbers of a head."""
    if turned % 2 or not turned:
        raise ShapewiseError(f"RoPE turns pairs, so the head size cannot be {turned}")
    if kinds := [key for key, value in parameters.items() if isinstance(value, dict)]:
        raise unsupported("RoPE for the kind of layer", kinds[0], "one RoPE for all")
    rope, scale, limit = Entries(parameters), 1.0, None
    trained = rope.size("original_max_position_embeddings", context)
    frequencies = rope.number("rope_theta") ** -(np.arange(0, turned, 2) / turned)
    key = "rope_type" if rope.get("rope_type") else "type"
    match rope.only(key, "default", "linear", "llama3", "yarn", "longrope", what="the RoPE variant"):
        case "linear":
            frequencies /= rope.number("factor")
        case "llama3":
            frequencies = _llama3(rope, frequencies, trained)
        case "yarn":
            frequencies, scale = _yarn(rope, frequencies, trained, context)
        case "longrope":  # past its first length, every key in the cache would need other frequencies
            frequencies /= _factors(rope, "short_factor", len(frequencies))
            stretch = max(1, rope.number("factor", context / trained))
            scale, limit = rope.number("attention_factor", math.sqrt(1 + math.log(stretch, trained))), trained
    if rope.get("rope_freqs"):  # how a GGUF file gives Llama 3's
        frequencies /= _factors(rope, "rope_freqs", len(frequencies))
    frequencies = frequencies.astype(np.float32)
    frequencies.flags.writeable = False
    return Rope(frequencies, scale, limit)


def _factors(rope: Entries, key: str, pairs: int) -> Array:
    factors = rope.each(key, pairs)
    rope.require(key, all(type(factor) in (int, float) and factor > 0 for factor in factors), "positive")
    return np.array(factors)


def _llama3(rope: Entries, plain: Array, trained: int) -> Array:
    """It slows the pairs that turned only a few times in training, and blends the next."""
    slowed, few, many = (
        plain / rope.number("factor"),
        *map(rope.number, ("low_freq_factor", "high_freq_factor")),
    )
    rope.require("low_freq_factor", few <= many, "at most high_freq_factor")
    return slowed + (plain - slowed) * np.interp(plain * trained / math.tau, [few, many], [0, 1])


def _yarn(rope: Entries, plain: Array, trained: int, context: int) -> tuple[Array, float]:
    """Like Llama 3's, but it blends by a pair's number, and scales q and k up."""
    factor = rope.number("factor", context / trained)

    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(trained / (times * math.tau), rope.number("rope_theta"))

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, factor))

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    slowed_share = np.clip((np.arange(len(plain)) - first) / (last - first or 0.001), 0, 1)
    scale = growth(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = growth(rope.number("mscale")) / growth(rope.number("mscale_all_dim"))
    return plain + (plain / factor - plain) * slowed_share, rope.number("attention_factor", scale)
