"""The model. Llama, Mistral, Qwen2 and Qwen3 differ only in which weights and windows they have."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import shapewise as sw
from shapewise.models.checkpoint import Config
from shapewise.models.weights import Layer, Linear, Weights

Traced = Any
"""A NumPy array, or what stands for one under `sw.jit`."""


def rotate(x: Traced, cos: Traced, sin: Traced) -> Traced:
    half = x.shape[-1] // 2
    a, b = x[..., :half], x[..., half:]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


@dataclass(frozen=True, eq=False)
class Decoder:
    config: Config
    weights: Weights
    activations: str

    def linear(self, x: Traced, w: Linear) -> Traced:
        return sw.qmatmul(x, w.weights, w.bias, activations=self.activations)

    def heads(self, x: Traced, w: Linear, batch: int, gain: Traced = None) -> Traced:
        """[batch, heads, tokens, head size]"""
        y = self.linear(x, w).reshape(batch, x.shape[0] // batch, -1, self.config.head_size)
        y = y.transpose(0, 2, 1, 3)
        return y if gain is None else sw.rms_norm(y, gain, self.config.eps)

    def layer(self, x, w: Layer, cos, sin, cache, offsets, beams, window):  # type: ignore[no-untyped-def]
        h, batch = sw.rms_norm(x, w.attention_gain, self.config.eps), offsets.shape[0]
        q = rotate(self.heads(h, w.q, batch, w.q_gain), cos, sin)
        k = rotate(self.heads(h, w.k, batch, w.k_gain), cos, sin)
        seen = (window - 1, 0) if window else None
        keys, values = cache
        mixed = sw.cached_attention(
            q, k, self.heads(h, w.v, batch), keys, values, offsets, beams=beams, window=seen
        )
        x = x + self.linear(mixed.transpose(0, 2, 1, 3).reshape(x.shape[0], -1), w.out)

        h = sw.rms_norm(x, w.mlp_gain, self.config.eps)
        return x + self.linear(sw.silu(self.linear(h, w.gate)) * self.linear(h, w.up), w.down)

    def hidden(self, ids: Traced, caches: Traced, offsets: Traced, beams: Traced = None) -> Traced:
        """The last layer's output for `ids` [batch, tokens]. Row b follows `offsets[b]` cached tokens."""
        layer = sw.jit(self.layer, inline=False)  # compiled once, however many layers call it
        positions = offsets[:, None] + np.arange(ids.shape[1], like=ids)
        angles = positions.astype(np.float32)[:, None, :, None] * self.config.frequencies
        cos, sin = np.cos(angles), np.sin(angles)
        x = np.asarray(self.weights.embedding, like=ids)[ids.ravel()]
        for w, cache, window in zip(self.weights.layers, caches, self.config.windows):
            x = layer(x, w, cos, sin, cache, offsets, beams, window)
        return x

    def head(self, x: Traced) -> Traced:
        return self.linear(sw.rms_norm(x, self.weights.gain, self.config.eps), self.weights.head)

    def step(
        self, ids: Traced, caches: Traced, offsets: Traced, rows: Traced = None, beams: Traced = None
    ) -> Traced:
        """The logits after each token, or only after those that `rows` picks."""
        x = self.hidden(ids, caches, offsets, beams)
        return self.head(x if rows is None else x[rows])

    def log_probs(self, x: Traced, following: Traced) -> Traced:
        """Of the id that follows each row. Only reductions read the logits, so they need not be stored."""
        logits = self.head(x)
        is_following = np.arange(logits.shape[1], like=x) == following[:, None]
        top = logits.max(-1, keepdims=True)
        total = np.exp(logits - top).sum(-1)
        return np.where(is_following, logits, 0).sum(-1) - top[:, 0] - np.log(total)
