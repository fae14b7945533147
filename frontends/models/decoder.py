"""The model. The families differ only in their config, and in which weights they have."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import shapewise as sw
from shapewise.models.checkpoint import Config, Rope, Router
from shapewise.models.weights import Layer, Linear, ModelWeights

Values = Any
"""NumPy arrays, or what stands for them under `sw.jit`."""
_WORTH_A_LAYER = 128
"""For so many tokens, it pays to compile the last layer apart, with an MLP for only the rows that count."""


def scaled(x: Values, factor: float) -> Values:
    return x if factor == 1 else x * factor


def cos_and_sin(rope: Rope, positions: Values) -> Values:
    angles = positions.astype(np.float32)[:, None, :, None] * rope.frequencies
    return scaled(np.cos(angles), rope.scale), scaled(np.sin(angles), rope.scale)


def rotate(x: Values, cos: Values, sin: Values) -> Values:
    half = cos.shape[-1]
    a, b = x[..., :half], x[..., half : 2 * half]
    unturned = [x[..., 2 * half :]] if 2 * half < x.shape[-1] else []
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, *unturned], axis=-1)


@dataclass(frozen=True, eq=False)
class Decoder:
    config: Config
    weights: ModelWeights
    activations: str

    def norm(self, x: Values, gain: Values) -> Values:
        return x if gain is None else sw.rms_norm(x, gain, self.config.eps)

    def linear(self, x: Values, w: Linear) -> Values:
        return sw.qmatmul(x, w.weights, w.bias, activations=self.activations)

    def heads(self, x: Values, w: Linear, gain: Values, batch: int) -> Values:
        """[batch, heads, tokens, head size]"""
        config, y = self.config, self.linear(x, w)
        if config.qk_norm == "all heads":
            y = self.norm(y, gain)
        if config.qkv_clip:
            y = np.clip(y, -config.qkv_clip, config.qkv_clip)
        y = y.reshape(batch, x.shape[0] // batch, -1, config.head_size).transpose(0, 2, 1, 3)
        return self.norm(y, gain) if config.qk_norm == "each head" else y

    def attention(self, x: Values, w: Layer, turn: Values, cache: Values, window: int | None) -> Values:
        batch = len(cache["offset"])
        q = self.heads(x, w.q, w.q_gain, batch)
        k = self.heads(x, w.k, w.k_gain, batch)
        v = self.heads(x, w.v, None, batch)
        if turn:
            q, k = rotate(q, *turn), rotate(k, *turn)
        seen = (window - 1, 0) if window else None
        mixed = sw.cached_attention(q, k, v, **cache, window=seen, scale=self.config.attention_scale)
        return self.linear(mixed.transpose(0, 2, 1, 3).reshape(x.shape[0], -1), w.out)

    def gated(self, gate: Values, up: Values) -> Values:
        is_gelu = self.config.activation == "gelu_pytorch_tanh"
        return (sw.gelu(gate, approximate=True) if is_gelu else sw.silu(gate)) * up

    def mlp(self, x: Values, w: Layer) -> Values:
        return self.linear(self.gated(self.linear(x, w.gate), self.linear(x, w.up)), w.down)

    def experts(self, x: Values, w: Layer, router: Router) -> Values:
        """Each token is a row for each of the experts that it chooses."""
        assert w.router
        scores = sw.qmatmul(x, w.router.weights, w.router.bias)
        if router.normalizes:
            best, ids = sw.top_k(scores, router.chosen)
            shares = sw.softmax(best)
        else:
            shares, ids = sw.top_k(sw.softmax(scores), router.chosen)

        def product(rows: Values, matrices: Linear) -> Values:
            return sw.grouped_matmul(rows, matrices.weights, ids.ravel(), activations=self.activations)

        rows = np.repeat(x, router.chosen, axis=0)
        y = product(self.gated(product(rows, w.gate), product(rows, w.up)), w.down)
        return (y.reshape(x.shape[0], router.chosen, -1) * shares[:, :, None]).sum(axis=1)

    def layer(self, x: Values, w: Layer, turn: Values, cache: Values, kind: Any, rows: Values) -> Values:
        window, router = kind
        y = self.attention(self.norm(x, w.attention_gain), w, turn, cache, window)
        x = x + scaled(self.norm(y, w.out_gain), self.config.residual_scale)
        if rows is not None:
            x = x[rows]
        h = self.norm(x, w.mlp_gain)
        y = self.experts(h, w, router) if router else self.mlp(h, w)
        return x + scaled(self.norm(y, w.down_gain), self.config.residual_scale)

    def hidden(
        self, ids: Values, caches: Values, offsets: Values, rows: Values = None, beams: Values = None
    ) -> Values:
        """The last layer's output for `ids` [batch, tokens], or for those of them that `rows` picks.

        Sequence b follows the `offsets[b]` tokens that are in the caches.
        """
        config, layer = self.config, sw.jit(self.layer, inline=False)  # compiled once for all equal layers
        positions = offsets[:, None] + np.arange(ids.shape[1], like=ids)
        turns = {rope: cos_and_sin(rope, positions) for rope in dict.fromkeys(config.ropes) if rope}
        x = scaled(np.asarray(self.weights.embedding, like=ids)[ids.ravel()], config.embedding_scale)
        for i, (w, rope, (keys, values)) in enumerate(zip(self.weights.layers, config.ropes, caches)):
            cache = {"keys": keys, "values": values, "offset": offsets, "beams": beams}
            kind, is_last = (config.windows[i], config.routers[i]), i == len(caches) - 1
            x = layer(x, w, turns[rope] if rope else None, cache, kind, rows if is_last else None)
        return x

    def head(self, x: Values) -> Values:
        logits = scaled(
            self.linear(self.norm(x, self.weights.gain), self.weights.head), self.config.logit_scale
        )
        return np.tanh(logits / cap) * cap if (cap := self.config.logit_cap) else logits

    def step(
        self, ids: Values, caches: Values, offsets: Values, rows: Values = None, beams: Values = None
    ) -> Values:
        """The logits after each token, or only after those that `rows` picks."""
        if rows is not None and ids.shape[1] < _WORTH_A_LAYER:
            return self.head(self.hidden(ids, caches, offsets, None, beams)[rows])
        return self.head(self.hidden(ids, caches, offsets, rows, beams))

    def log_probs(self, x: Values, following: Values) -> Values:
        """Of the id that follows each row. Only reductions read the logits, so they need not be stored."""
        logits = self.head(x)
        is_following = np.arange(logits.shape[1], like=x) == following[:, None]
        top = logits.max(-1, keepdims=True)
        total = np.exp(logits - top).sum(-1)
        return np.where(is_following, logits, 0).sum(-1) - top[:, 0] - np.log(total)
