"""The model. The families differ only in their config, and in which weights they have."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import shapewise as sw
from shapewise.models.checkpoint import Config, Recurrence, Rope, Router
from shapewise.models.weights import Attention, DeltaRule, Layer, Linear, ModelWeights

Values = Any
"""NumPy arrays, or what stands for them under `sw.jit`."""
_WORTH_A_LAYER = 128
"""For so many tokens, it pays to compile the last layer apart, with an MLP for only the rows that count."""


def scaled(x: Values, factor: float) -> Values:
    return x if factor == 1 else x * factor


def sigmoid(x: Values) -> Values:
    return 1 / (1 + np.exp(-x))


def cos_and_sin(rope: Rope, positions: Values) -> Values:
    angles = positions.astype(np.float32)[:, None, :, None] * rope.frequencies
    return scaled(np.cos(angles), rope.scale), scaled(np.sin(angles), rope.scale)


def rotate(x: Values, cos: Values, sin: Values) -> Values:
    half = cos.shape[-1]
    a, b = x[..., :half], x[..., half : 2 * half]
    unturned = [x[..., 2 * half :]] if 2 * half < x.shape[-1] else []
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, *unturned], axis=-1)


def unit(x: Values) -> Values:
    return x * (1 / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6))


def delta_step(state: Values, token: Values) -> Values:
    """The gated delta rule (Yang, Kautz and Hatamizadeh, 2024).

    A head's state [key size, value size] maps keys to values. It fades, and corrects its error on this key.
    """
    q, k, v, decay, rate = token
    state = state * decay[..., None, None]
    error = v - (state * k[..., None]).sum(-2)
    state = state + k[..., None] * (rate[..., None] * error)[..., None, :]
    return state, (state * q[..., None]).sum(-2)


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

    def attention(self, x: Values, w: Attention, turn: Values, cache: Values, window: int | None) -> Values:
        batch = len(cache["offset"])
        q = self.heads(x, w.q, w.q_gain, batch)
        k = self.heads(x, w.k, w.k_gain, batch)
        v = self.heads(x, w.v, None, batch)
        if turn:
            q, k = rotate(q, *turn), rotate(k, *turn)
        seen = (window - 1, 0) if window else None
        scale = self.config.attention_scale
        mixed = sw.cached_attention(q, k, v, **cache, window=seen, scale=scale, sinks=w.sinks)
        mixed = mixed.transpose(0, 2, 1, 3).reshape(x.shape[0], -1)
        return self.linear(mixed * sigmoid(self.linear(x, w.gate)) if w.gate else mixed, w.out)

    def delta_rule(
        self, x: Values, w: DeltaRule, sizes: Recurrence, recent: Values, state: Values, last: Values
    ) -> Values:
        """Its output, and the next `recent` and `state`. The padding after `last` leaves no trace."""
        batch = len(state)
        tokens, keys = x.shape[0] // batch, sizes.key_heads * sizes.key_size
        seen = np.concatenate([recent, self.linear(x, w.qkv).reshape(batch, tokens, -1)], axis=1)
        first, *others = (seen[:, i : i + tokens] * w.taps[i] for i in range(sizes.taps))
        qkv = sw.silu(sum(others, first))
        q, k = (qkv[..., at : at + keys].reshape(batch, tokens, -1, sizes.key_size) for at in (0, keys))
        q, k, shared = unit(q) * sizes.key_size**-0.5, unit(k), sizes.heads // sizes.key_heads
        q, k = (np.tile(y, (shared, 1)) if sizes.tiles_keys else y.repeat(shared, 2) for y in (q, k))
        rate = sigmoid(sw.qmatmul(x, *w.rate))
        decay = np.exp(w.log_decay * np.logaddexp(sw.qmatmul(x, *w.interval), 0))
        if last is None:
            recent = seen[:, tokens:]
        else:
            recent = seen[:, last + 1 + np.arange(sizes.taps - 1)]
            is_padding = np.arange(tokens, like=x)[:, None] > last
            decay, rate = np.where(is_padding, 1, decay), np.where(is_padding, 0, rate)
        v = qkv[..., 2 * keys :].reshape(batch, tokens, sizes.heads, -1)
        inputs = (q, k, v, decay.reshape(v.shape[:3]), rate.reshape(v.shape[:3]))
        state, y = sw.scan(delta_step, state, tuple(y.swapaxes(0, 1) for y in inputs))
        y = self.norm(y.swapaxes(0, 1), w.gain).reshape(x.shape[0], -1)
        return self.linear(y * sw.silu(self.linear(x, w.gate)), w.out), (recent, state)

    def gated(self, gate: Values, up: Values) -> Values:
        if self.config.clamped_swiglu:
            slope, limit = self.config.clamped_swiglu
            gate = np.minimum(gate, limit)
            return gate * sigmoid(slope * gate) * (np.clip(up, -limit, limit) + 1)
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
            y = sw.grouped_matmul(rows, matrices.weights, ids.ravel(), activations=self.activations)
            return y if matrices.bias is None else y + matrices.bias[ids.ravel()]

        rows = np.repeat(x, router.chosen, axis=0)
        y = product(self.gated(product(rows, w.gate), product(rows, w.up)), w.down)
        return (y.reshape(x.shape[0], router.chosen, -1) * shares[:, :, None]).sum(axis=1)

    def layer(self, x: Values, w: Layer, turn: Values, cache: Values, kind: Any, rows: Values) -> Values:
        """Its output, and its next state if it is recurrent."""
        (window, router, recurrence), h = kind, self.norm(x, w.attention_gain)
        if isinstance(w.attention, DeltaRule):
            y, state = self.delta_rule(h, w.attention, recurrence, **cache)
        else:
            y, state = self.attention(h, w.attention, turn, cache, window), None
        x = x + scaled(self.norm(y, w.out_gain), self.config.residual_scale)
        if rows is not None:
            x = x[rows]
        h = self.norm(x, w.mlp_gain)
        y = self.experts(h, w, router) if router else self.mlp(h, w)
        return x + scaled(self.norm(y, w.down_gain), self.config.residual_scale), state

    def layers(
        self, ids: Values, caches: Values, offsets: Values, last: Values, beams: Values, states: Values
    ) -> Values:
        """The last layer's output for `ids` [batch, tokens], and the recurrent layers' next states.

        Sequence b follows the `offsets[b]` tokens that are in the caches and the states. A prompt's chunk,
        which is a batch of one, ends at the token `last` [1], and gives only that token's output.
        """
        config, layer = self.config, sw.jit(self.layer, inline=False)  # compiled once for all equal layers
        positions = offsets[:, None] + np.arange(ids.shape[1], like=ids)
        turns = {rope: cos_and_sin(rope, positions) for rope in dict.fromkeys(config.ropes) if rope}
        x = scaled(np.asarray(self.weights.embedding, like=ids)[ids.ravel()], config.embedding_scale)
        caches, states, following = iter(caches), iter(states), []
        picks_early = ids.shape[1] >= _WORTH_A_LAYER
        for i, (w, rope) in enumerate(zip(self.weights.layers, config.ropes)):
            if config.recurrences[i]:
                cache = dict(zip(("recent", "state"), next(states)), last=last)
            else:
                cache = dict(zip(("keys", "values"), next(caches)), offset=offsets, beams=beams)
            kind = (config.windows[i], config.routers[i], config.recurrences[i])
            rows = last if picks_early and i == len(config.ropes) - 1 else None
            x, state = layer(x, w, turns[rope] if rope else None, cache, kind, rows)
            following += [state] if state else []
        return x if last is None or picks_early else x[last], following

    def hidden(self, ids: Values, caches: Values, offsets: Values, states: Values = ()) -> Values:
        x, states = self.layers(ids, caches, offsets, None, None, states)
        return (x, states) if states else x

    def head(self, x: Values) -> Values:
        logits = scaled(
            self.linear(self.norm(x, self.weights.gain), self.weights.head), self.config.logit_scale
        )
        return np.tanh(logits / cap) * cap if (cap := self.config.logit_cap) else logits

    def step(
        self,
        ids: Values,
        caches: Values,
        offsets: Values,
        last: Values = None,
        beams: Values = None,
        states: Values = (),
    ) -> Values:
        """The logits after each token, or only after the `last`; and the next states, if there are any."""
        x, states = self.layers(ids, caches, offsets, last, beams, states)
        return (self.head(x), states) if states else self.head(x)

    def log_probs(self, x: Values, following: Values) -> Values:
        """Of the id that follows each row. Only reductions read the logits, so they need not be stored."""
        logits = self.head(x)
        is_following = np.arange(logits.shape[1], like=x) == following[:, None]
        top = logits.max(-1, keepdims=True)
        total = np.exp(logits - top).sum(-1)
        return np.where(is_following, logits, 0).sum(-1) - top[:, 0] - np.log(total)
