"""ONNX's Attention, as `sw.attention` with its keys joined and its queries aligned; and RotaryEmbedding."""

import math

import numpy as np

import onnx
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Tensor
from shapewise.graph.attention import attention
from shapewise.graph.layers import softmax
from shapewise.graph.tensor import symbol_of
from shapewise.onnx.graph import OnnxNode
from shapewise.onnx.rules.layout import padded
from shapewise.onnx.translation import ModelTranslation, Rule, Value, is_integer

OPSETS = range(23, 26)
_SCALED, _CAPPED, _MASKED, _NORMALISED = range(4)
"""The stages of the scores that `qk_matmul_output_mode` chooses from."""


def _attention(t: ModelTranslation, node: OnnxNode, *_: Value) -> tuple[Value, ...]:
    get, is_causal = node.attributes.get, bool(node.attributes.get("is_causal"))
    left, right = get("left_window_size", -1), get("right_window_size", -1)
    _check(node, min(left, right))
    *given, mask, past_keys, past_values, lengths = (t.tensor(t.rounded(node.input(i))) for i in range(7))
    q, k, v = (_split_heads(t, node, operand, x) for operand, x in zip("QKV", given))
    past = 0
    if past_keys is not None:
        k, v = _join(t, node, "past_key", past_keys, k), _join(t, node, "past_value", past_values, v)
        past = past_keys.shape[2]
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if mask is not None:
        mask = mask.astype(np.float32) if is_integer(mask) else mask
        # From opset 24 on, a mask that is shorter than the keys hides the rest.
        if node.opset >= 24 and mask.ndim and mask.shape[-1] < keys:
            hidden = np.array(False if mask.dtype == bool else -np.inf).astype(mask.dtype)
            mask = padded(t, mask, mask.ndim - 1, 0, keys - mask.shape[-1], hidden)
    if lengths is not None and lengths.shape != (batch,):
        raise ShapewiseError(f"nonpad_kv_seqlen must hold one integer for each of the {batch} batch rows")

    offset = past if lengths is None else lengths.reshape((batch, 1, 1, 1)) - queries
    ahead = t.count(keys) - (t.count(queries).reshape((queries, 1)) + offset)
    full_mask = _restrict(mask, ahead >= -left) if left >= 0 else mask
    if is_causal or right >= 0:
        full_mask = _restrict(full_mask, ahead <= (0 if is_causal else right))
    causal, window = None, (left, right) if max(left, right) >= 0 else None
    if lengths is None and symbol_of(past) == 0:
        causal = "upper_left" if is_causal else None
    elif is_causal and (lengths is not None or symbol_of(past + queries - keys) == 0):
        causal = "lower_right"
    else:
        # The queries stand at neither corner.
        mask, window = full_mask, None
    options = {"scale": get("scale"), "softcap": get("softcap") if get("softcap", 0) > 0 else None}
    common = q.dtype if v.dtype == q.dtype else np.float32
    y = attention(
        q.astype(common),
        k.astype(common),
        v.astype(common),
        mask,
        lengths,
        causal=causal,
        window=window,
        **options,
    )
    y = y.astype(q.dtype)
    if given[0].ndim == 3:
        y = y.transpose((0, 2, 1, 3)).reshape((batch, queries, heads * y.shape[3]))
    if not any(node.outputs[3:]):
        return y, k, v
    if lengths is not None:
        full_mask = _restrict(full_mask, t.count(keys) < lengths.reshape((batch, 1, 1, 1)))
    return y, k, v, _scores(node, q, k, full_mask, **options).astype(q.dtype)


def _check(node: OnnxNode, least_window: int) -> None:
    """ONNX Runtime has an Attention of its own, which lies in other opsets."""
    version = (
        onnx.defs.get_schema(node.op, node.opset).since_version if node.opset >= OPSETS[0] else node.opset
    )
    if version not in OPSETS:
        raise ShapewiseError(f"version {version} is not supported, only {OPSETS[0]} to {OPSETS[-1]}")
    if (stage := node.attributes.get("qk_matmul_output_mode", _SCALED)) not in range(4):
        raise ShapewiseError(f"qk_matmul_output_mode must be in 0..3, not {stage}")
    if bool(node.input(4)) != bool(node.input(5)) or (node.input(4) and node.input(6)):
        raise ShapewiseError("past_key and past_value come together, and never with nonpad_kv_seqlen")
    if least_window < -1:
        raise ShapewiseError(f"a window size must be -1 or more, not {least_window}")


def _split_heads(t: ModelTranslation, node: OnnxNode, operand: str, x: Tensor) -> Tensor:
    """`[B, H, L, D]`, also from `[B, L, H * D]`. The kernel is compiled for its heads and their size."""
    attribute = "q_num_heads" if operand == "Q" else "kv_num_heads"
    heads = node.attributes.get(attribute)
    if x.ndim == 4 and heads in (None, x.shape[1]):
        return x.reshape((x.shape[0], t.number(x.shape[1]), x.shape[2], t.number(x.shape[3])))
    if x.ndim == 3 and heads and heads > 0 and t.number(x.shape[2]) % heads == 0:
        return x.reshape((*x.shape[:2], heads, t.number(x.shape[2]) // heads)).transpose((0, 2, 1, 3))
    raise ShapewiseError(f"{operand} has shape {list(x.shape)}, which does not fit {attribute} = {heads}")


def _join(t: ModelTranslation, node: OnnxNode, name: str, past: Tensor, new: Tensor) -> Value:
    if past.dtype != new.dtype or past.ndim != 4 or past.shape[1::2] != new.shape[1::2]:
        described = [f"{x.dtype}{list(x.shape)}" for x in (past, new)]
        raise ShapewiseError(f"{name} is {described[0]}, which cannot be joined to {described[1]}")
    return np.concatenate((_split_heads(t, node, name, past), new), 2)


def _scores(
    node: OnnxNode, q: Tensor, k: Tensor, mask: Tensor | None, scale: Value, softcap: Value
) -> Tensor:
    """The optional fourth output, which the fused kernel never stores, so it is computed apart."""
    stage = node.attributes.get("qk_matmul_output_mode", _SCALED)
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    grouped = q.astype(np.float32).reshape((batch, kv_heads, heads // kv_heads * queries, size))
    dots = (grouped @ k.astype(np.float32).mT).reshape((batch, heads, queries, keys))
    scores = dots * (1 / math.sqrt(size) if scale is None else scale)
    if stage >= _CAPPED and softcap:
        scores = softcap * np.tanh(scores / softcap)
    if stage >= _MASKED and mask is not None:
        if mask.dtype == bool:
            scores = np.where(mask, scores, -np.inf)
        else:
            scores = np.where(mask == -np.inf, 0, scores) + mask.astype(np.float32)
    return softmax(scores) if stage == _NORMALISED else scores


def _restrict(mask: Tensor | None, visible: Tensor) -> Value:
    if mask is None:
        return visible
    return mask & visible if mask.dtype == bool else np.where(visible, mask, -np.inf)


def _rotary(
    t: ModelTranslation, node: OnnxNode, x: Value, cos: Value, sin: Value, ids: Value = None
) -> Value:
    get = node.attributes.get
    heads = (
        t.wide(x).swapaxes(1, 2)
        if x.ndim == 4
        else t.wide(x).reshape((*x.shape[:2], get("num_heads", 0), -1))
    )
    turned = get("rotary_embedding_dim") or heads.shape[3]
    cos, sin = (
        t.wide(table if ids is None else t.tensor(table)[t.tensor(ids)])[:, :, None] for table in (cos, sin)
    )
    # The two of a pair are neighbours, or else half the turned part apart.
    axis = 4 if get("interleaved") else 3
    pairs = heads[..., :turned].reshape(
        (*heads.shape[:3], *((turned // 2, 2) if axis == 4 else (2, turned // 2)))
    )
    a, b = np.take(pairs, 0, axis), np.take(pairs, 1, axis)
    y = np.stack([cos * a - sin * b, sin * a + cos * b], axis).reshape((*heads.shape[:3], turned))
    y = y if turned == heads.shape[3] else np.concatenate([y, heads[..., turned:]], 3)
    return y.swapaxes(1, 2) if x.ndim == 4 else y.reshape(x.shape)


RULES: dict[str, Rule] = {"Attention": _attention, "RotaryEmbedding": _rotary}
