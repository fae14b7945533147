"""The model. Llama, Mistral, Qwen2 and Qwen3 differ only in which weights and windows they have."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import shapewise as sw
from shapewise.models.checkpoint import Config
from shapewise.models.weights import Layer, Linear, Weights

Tensor = Any
"""A NumPy array, or what stands for one under `sw.jit`."""


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    a, b = x[..., :half], x[..., half:]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


@dataclass(frozen=True, eq=False)
class Decoder:
    config: Config
    weights: Weights
    activations: str

    def linear(self, x: Tensor, w: Linear) -> Tensor:
        return sw.qmatmul(x, w.weights, w.bias, activations=self.activations)

    def heads(self, x: Tensor, w: Linear, gain: Tensor = None) -> Tensor:
        """[1, heads, tokens, head size]"""
        y = self.linear(x, w).reshape(1, x.shape[0], -1, self.config.head_size).transpose(0, 2, 1, 3)
        return y if gain is None else sw.rms_norm(y, gain, self.config.eps)

    def layer(
        self, x: Tensor, w: Layer, cos: Tensor, sin: Tensor, cache: Tensor, offset: Tensor, window: int | None
    ) -> Tensor:
        h = sw.rms_norm(x, w.attention_gain, self.config.eps)
        q = rotate(self.heads(h, w.q, w.q_gain), cos, sin)
        k = rotate(self.heads(h, w.k, w.k_gain), cos, sin)
        seen = (window - 1, 0) if window else None
        keys, values = cache
        mixed = sw.cached_attention(q, k, self.heads(h, w.v), keys, values, offset, window=seen)
        x = x + self.linear(mixed.transpose(0, 2, 1, 3).reshape(x.shape[0], -1), w.out)

        h = sw.rms_norm(x, w.mlp_gain, self.config.eps)
        return x + self.linear(sw.silu(self.linear(h, w.gate)) * self.linear(h, w.up), w.down)

    def hidden(self, ids: Tensor, caches: Tensor, offset: Tensor) -> Tensor:
        """The last layer's output for `ids`, which follow the `offset` tokens that are in the caches."""
        layer = sw.jit(self.layer, inline=False)  # compiled once, however many layers call it
        positions = np.arange(ids.shape[0], like=ids) + offset
        angles = positions.astype(np.float32)[:, None] * self.config.frequencies
        cos, sin = np.cos(angles), np.sin(angles)
        x = np.asarray(self.weights.embedding, like=ids)[ids]
        for w, cache, window in zip(self.weights.layers, caches, self.config.windows):
            x = layer(x, w, cos, sin, cache, offset, window)
        return x

    def head(self, x: Tensor) -> Tensor:
        return self.linear(sw.rms_norm(x, self.weights.gain, self.config.eps), self.weights.head)

    def step(self, ids: Tensor, caches: Tensor, offset: Tensor) -> Tensor:
        return self.head(self.hidden(ids, caches, offset))
