"""Workloads of the fusion literature, most of them a step away from plain attention. Each is a subject:

shapewise bench examples/literature.py --policy never --policy default
shapewise explain examples/literature.py:sink_attention
"""

import numpy as np

HEADS = (2, 1024, 64)


def example(*shapes):
    def attach(function):
        rng = np.random.default_rng(0)
        function.example = tuple(rng.standard_normal(shape, np.float32) / 3 for shape in shapes)
        return function

    return attach


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def log_softmax(x):
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def scores(q, k):
    return q @ np.swapaxes(k, -1, -2) * q.shape[-1] ** -0.5


def causal(s):
    return np.where(np.tril(np.ones_like(s[0])) > 0, s, -np.inf)


@example(HEADS, HEADS, HEADS)
def attention_and_logsumexp(q, k, v):
    """A second result, as a backward pass or a ring of devices needs."""
    s = causal(scores(q, k))
    top = s.max(axis=-1, keepdims=True)
    e = np.exp(s - top)
    total = e.sum(axis=-1, keepdims=True)
    return e / total @ v, top + np.log(total)


@example(*[(1, 1024, 32)] * 4, (1, 1024, 64))
def differential_attention(q1, k1, q2, k2, v):
    """Two softmaxes before one product."""
    return (softmax(scores(q1, k1)) - 0.4 * softmax(scores(q2, k2))) @ v


@example(HEADS, HEADS, HEADS)
def sigmoid_attention(q, k, v):
    """A mask, and no softmax."""
    return np.tril(sigmoid(scores(q, k) - 6.9)) @ v


@example(HEADS, HEADS, HEADS, (2, 1, 1))
def sink_attention(q, k, v, sink):
    """One more score, which has no value."""
    s = causal(scores(q, k))
    top = np.maximum(s.max(axis=-1, keepdims=True), sink)
    e = np.exp(s - top)
    return e / (e.sum(axis=-1, keepdims=True) + np.exp(sink - top)) @ v


@example(*[(8, 256, 32)] * 3, (8, 256, 1), (256, 256))
def gated_attention(q, k, v, gate, out):
    """A norm, a gate and a projection after attention."""
    mixed = softmax(scores(q, k)) @ v
    mixed = mixed / np.sqrt((mixed * mixed).mean(axis=-1, keepdims=True) + 1e-5) * sigmoid(gate)
    return np.swapaxes(mixed, 0, 1).reshape(q.shape[1], -1) @ out


@example((2, 16, 512), (2, 16, 64), (2, 2048, 512), (2, 2048, 64))
def latent_decoding(q, q_rope, latent, k_rope):
    """Scores from two products, and keys that are also the values."""
    s = (q @ np.swapaxes(latent, -1, -2) + q_rope @ np.swapaxes(k_rope, -1, -2)) * 192**-0.5
    return softmax(s) @ latent


@example((128, 64), (128, 64), (8000, 64), (8000, 64))
def distillation_loss(student, teacher, student_head, teacher_head):
    """The KL divergence between two softmaxes over a vocabulary."""
    ours, theirs = log_softmax(student @ student_head.T), log_softmax(teacher @ teacher_head.T)
    return (np.exp(theirs) * (theirs - ours)).sum(axis=-1)


@example((32, 64), (8000, 64))
def nearest_eight(queries, items):
    """A top-k, spelled as a sort and a slice."""
    return -np.sort(-(queries @ items.T), axis=-1)[:, :8]


@example((25000, 32))
def correlation(x):
    """Reductions down columns, and then a product along them."""
    centred = x - x.mean(axis=0, keepdims=True)
    scaled = centred / np.sqrt((centred * centred).mean(axis=0, keepdims=True))
    return scaled.T @ scaled / x.shape[0]


@example((2048, 1024), (1024,))
def normal_equations(a, x):
    """Two products that read one matrix, along and across."""
    return (a @ x) @ a


@example((2, 8, 256), (2, 1, 256, 64), (2, 1, 256, 64), (2, 8, 256, 64))
def state_space_chunk(decay, c, b, x):
    """One chunk of Mamba-2: a running sum, and a mask that decays."""
    run = np.cumsum(-np.abs(decay), axis=-1)
    weights = np.tril(np.exp(np.tril(run[..., :, None] - run[..., None, :])))
    return (weights * (c @ np.swapaxes(b, -1, -2))) @ x


@example((1024, 1024))
def jacobi(a):
    """Shifted reads of shifted reads."""
    for _ in range(8):
        a = 0.2 * (a[1:-1, 1:-1] + a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])
    return a
