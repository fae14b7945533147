"""Attention for one token, and a quantized product. docs/one-layer.md follows it through the passes."""

import numpy as np


def layer(x, q, k, v, w, scales):
    scores = q @ k.mT * 0.25
    e = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = e / e.sum(-1, keepdims=True) @ v
    weights = w.astype(np.float32) * scales
    return x + np.tanh(mixed.reshape(1, 68) @ weights.T)


rng = np.random.default_rng(0)
x, q, k, v, scales = (
    rng.standard_normal(shape, np.float32)
    for shape in [(1, 96), (1, 4, 1, 17), (1, 4, 50, 17), (1, 4, 50, 17), (96, 1)]
)
layer.example = (x, q, k, v, rng.integers(-8, 8, (96, 68), np.int8), scales / 64)
