"""Functions whose speed hangs on fusion. Each has an `example`, so that every command takes it as a subject:

shapewise bench examples/functions.py --policy never --policy default
shapewise report examples/functions.py:sliced_gate --policy default -o report.html
"""

import numpy as np


def example(*shapes):
    def attach(function):
        rng = np.random.default_rng(0)
        function.example = tuple(rng.standard_normal(shape, np.float32) / 3 for shape in shapes)
        return function

    return attach


def norm(x):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x * x * x)))


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)


@example((8192, 32), (32, 256), (256, 32))
def narrow_mlp(x, up, down):
    """A product into a product."""
    return x + np.maximum(x @ up, 0) @ down


@example((2048, 64), (64, 512), (256, 64))
def sliced_gate(x, both, down):
    """An epilogue through slices."""
    h = norm(x) @ both
    gate, up = h[:, :256], h[:, 256:]
    return x + (gate / (1 + np.exp(-gate)) * up) @ down


@example((250, 180, 64), (32, 64))
def late_interaction(documents, query):
    """A reduction across a product's rows."""
    return (documents @ query.T).max(axis=1).sum(axis=-1)


@example((4096, 16), (1024, 16))
def nearest_centre(points, centres):
    """A reduction along them."""
    return (2 * (points @ centres.T) - (centres * centres).sum(axis=-1)).max(axis=-1)


@example((256, 128), (8000, 128))
def log_partition(x, head):
    """Two reductions, of which one needs the other."""
    logits = x @ head.T
    top = logits.max(axis=-1, keepdims=True)
    return top + np.log(np.exp(logits - top).sum(axis=-1, keepdims=True))


@example((4, 512, 64), (4, 512, 64), (4, 512, 64), (512,))
def capped_attention(q, k, v, ids):
    """Attention, spelled out with a softcap and a mask."""
    scores = 30 * np.tanh(q @ np.swapaxes(k, -1, -2) / 30)
    return softmax(np.where(ids[:, None] >= ids, scores, -np.inf)) @ v


@example((1024, 2048))
def statistics(x):
    """Sibling reductions."""
    return x.mean(axis=-1), (x * x).mean(axis=-1), x.max(axis=-1), np.abs(x).sum(axis=-1)


@example((1000, 1000))
def dual_softmax(x):
    """Reductions down columns, and values that are cheaper to compute again than to store."""
    return softmax(x, 0) * softmax(x, 1)


@example((512, 3), (2048, 3))
def kernel_density(points, samples):
    """Short rows under a broadcast."""
    apart = points[:, None] - samples
    return np.exp(-(apart * apart).sum(axis=-1)).mean(axis=-1)


@example(*[(1024, 1024)] * 4)
def optimizer_step(w, g, m, v):
    """Several results."""
    m, v = 0.9 * m + 0.1 * g, 0.99 * v * v + 0.01 * g * g
    return w - 0.01 * m / (np.sqrt(v) + 1e-3), m, v


@example((16, 16, 16), (16, 48), (16, 16), (16, 64), (64, 16))
def tiny_encoder(x, qkv, out, up, down):
    """Kernels so small that starting one counts."""
    for _ in range(4):
        h = (norm(x) @ qkv).reshape(16, 16, 3, 8, 2)
        q, k, v = (np.swapaxes(h[:, :, i], 1, 2) for i in range(3))
        mixed = softmax(q @ np.swapaxes(k, -1, -2) * 0.7) @ v
        x = x + np.swapaxes(mixed, 1, 2).reshape(16, 16, 16) @ out
        x = x + gelu(norm(x) @ up) @ down
    return x
