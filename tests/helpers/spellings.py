"""Attention as people spell it. Each function takes NumPy or torch, then q, k, v, a bias and a mask."""

import numpy as np

INF = float("inf")


def softmax(xp, x):
    weights = xp.exp(x - xp.amax(x, -1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def dots(xp, q, k):
    return q @ xp.swapaxes(k, -1, -2)


def repeated(xp, x):
    """The first half of the heads, each twice."""
    batch, heads, keys, size = x.shape
    wide = xp.broadcast_to(x[:, : heads // 2, None], (batch, heads // 2, 2, keys, size))
    return wide.reshape(batch, heads, keys, size)


def plain(xp, q, k, v, bias, shown):
    return softmax(xp, dots(xp, q, k)) @ v


def scaled_and_added(xp, q, k, v, bias, shown):
    return softmax(xp, dots(xp, q, k) / 3 + bias) @ v


def scaled_operands(xp, q, k, v, bias, shown):
    return softmax(xp, (q * 0.5) @ (xp.swapaxes(k, -1, -2) * 0.5) + bias) @ v


def scaled_by_a_value(xp, q, k, v, bias, shown):
    return softmax(xp, dots(xp, q, k) * q[0, 0, 0, 0]) @ v


def selected(xp, q, k, v, bias, shown):
    return softmax(xp, xp.where(shown, dots(xp, q, k) * 0.25, -INF)) @ v


def filled(xp, q, k, v, bias, shown):
    return softmax(xp, xp.where(~shown, -INF, dots(xp, q, k)) * 0.25) @ v


def filled_with_a_number(xp, q, k, v, bias, shown):
    return softmax(xp, xp.where(shown, dots(xp, q, k), -1e4)) @ v


def selected_then_added(xp, q, k, v, bias, shown):
    return softmax(xp, xp.where(shown, dots(xp, q, k), -INF) + bias) @ v


def several_masks(xp, q, k, v, bias, shown):
    scores = xp.where(shown, dots(xp, q, k) + bias, -INF)
    return softmax(xp, xp.where(bias[..., :1] > bias - 2, scores, -INF)) @ v


def capped(xp, q, k, v, bias, shown):
    return softmax(xp, 2 * xp.tanh(dots(xp, q, k) * 0.5 / 2) + bias) @ v


def capped_and_compared(xp, q, k, v, bias, shown):
    scores = 3 * xp.tanh(dots(xp, q, k) / 3)
    return softmax(xp, xp.where(q[0, 0, :, :1] >= k[0, 0, :, 0], scores, -INF)) @ v


def other_pointwise_work(xp, q, k, v, bias, shown):
    scores = dots(xp, q, k)
    return softmax(xp, xp.where(scores > 0, scores, scores * 0.125) - bias * bias) @ v


def grouped(xp, q, k, v, bias, shown):
    return softmax(xp, dots(xp, q, repeated(xp, k)) * 0.25 + bias) @ repeated(xp, v)


def grouped_by_an_axis(xp, q, k, v, bias, shown):
    batch, heads, queries, size = q.shape
    scores = dots(xp, q.reshape(batch, 2, heads // 2, queries, size), k[:, :2, None]) + bias[:, None]
    return (softmax(xp, scores) @ v[:, :2, None]).reshape(batch, heads, queries, v.shape[3])


def one_kv_head(xp, q, k, v, bias, shown):
    return softmax(xp, dots(xp, q, k[:, :1])) @ v[:, :1]


def flattened(xp, q, k, v, bias, shown):
    def flat(x):
        return x.reshape(x.shape[0] * x.shape[1], x.shape[2], x.shape[3])

    scores = dots(xp, flat(q), flat(k)).reshape(*q.shape[:3], k.shape[2]) + bias
    return (softmax(xp, flat(scores)) @ flat(v)).reshape(*q.shape[:3], v.shape[3])


def divided_last(xp, q, k, v, bias, shown):
    scores = dots(xp, q, k) + bias
    weights = xp.exp(scores - xp.amax(scores, -1, keepdims=True))
    return weights @ v / weights.sum(-1, keepdims=True)


def times_the_reciprocal(xp, q, k, v, bias, shown):
    scores = dots(xp, q, k)
    weights = xp.exp(scores - xp.amax(scores, -1)[..., None])
    return (weights * (1 / weights.sum(-1)[..., None])) @ v


def guarded(xp, q, k, v, bias, shown):
    weights = softmax(xp, dots(xp, q, k) + bias)
    return xp.where(xp.isnan(weights), 0.0, weights) @ v


def safe(xp, q, k, v, bias, shown):
    scores = dots(xp, q, k) + bias
    return xp.where(xp.all(scores == -INF, -1, keepdims=True), 0.0, softmax(xp, scores)) @ v


SPELLINGS = [
    *(plain, scaled_and_added, scaled_operands, scaled_by_a_value, selected, filled, filled_with_a_number),
    *(selected_then_added, several_masks, capped, capped_and_compared, other_pointwise_work, grouped),
    *(grouped_by_an_axis, one_kv_head, flattened, divided_last, times_the_reciprocal, guarded, safe),
]


def arguments(queries=5, keys=7, dtype=np.float32):
    rng = np.random.default_rng(0)
    shapes = (2, 4, queries, 3), (2, 4, keys, 3), (2, 4, keys, 6), (2, 1, queries, keys)
    shown = rng.random((queries, keys)) < 0.7
    shown[:, 0] = True
    return [*(rng.standard_normal(shape).astype(dtype) for shape in shapes), shown]


def hostile_arguments(queries=5, keys=7):
    """Two thirds of the keys are hidden, and each head has its own trouble there. Row 1 sees nothing."""
    q, k, v, bias, shown = arguments(queries, keys)
    bias[..., keys // 3 :], shown[:, keys // 3 :] = -np.inf, False
    bias[:, :, 1], shown[1] = -np.inf, False
    k[0, 1, -1, 1], v[0, 2, -1, 2], v[0, 3, 0, 1] = np.nan, np.inf, np.inf
    k[1, 0, -1], q[1, 0] = 1e30, 1e10
    q[1, 1, 2, 0], bias[1, 0, 3, -1] = np.nan, np.nan
    k[1, 2, -1, 0], v[1, 2, -1, 0] = np.nan, np.nan
    return [q, k, v, bias, shown]
