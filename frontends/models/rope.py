"""The frequencies of rotary position embeddings."""

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.models.checkpoint import Settings


def plain_frequencies(head_size: int, base: float) -> Array:
    return base ** -(np.arange(0, head_size, 2) / head_size)


def scaled_frequencies(plain: Array, rope: Settings) -> Array:
    """As the `rope_scaling` or `rope_parameters` of a config.json asks."""
    key = "rope_type" if rope.get("rope_type") else "type"
    variant = rope.only(key, "the RoPE variant", "default", "linear", "llama3")
    if variant == "default":
        return plain
    slowed = plain / rope.number("factor")
    if variant == "linear":
        return slowed
    # Llama 3 slows the pairs that turned only a few times in its training context, and blends the next.
    turns = plain * rope.size("original_max_position_embeddings") / (2 * np.pi)
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if few > many:
        raise ShapewiseError(f"low_freq_factor, {few}, is above high_freq_factor, {many}")
    return slowed + (plain - slowed) * np.interp(turns, [few, many], [0, 1])
