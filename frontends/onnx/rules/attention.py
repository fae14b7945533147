"""ONNX's Attention node, as `sw.attention` with its keys joined and its queries aligned."""

import math
from dataclasses import dataclass

import numpy as np

import onnx
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Dim, Shape
from shapewise.graph.attention import attention
from shapewise.graph.layers import softmax
from shapewise.onnx.graph import Node
from shapewise.onnx.rules.layout import padded
from shapewise.onnx.translation import Rule, Tensor, Translation, Value, is_integer

OPSETS = range(23, 26)
_SCALED, _CAPPED, _MASKED, _NORMALISED = range(4)
"""The stages of the scores that `qk_matmul_output_mode` chooses from."""


@dataclass(frozen=True)
class Scoring:
    """The node's attributes, in the terms of `sw.attention`."""

    scale: float | None
    softcap: float | None
    causal: bool
    window: tuple[int, int] | None

    @classmethod
    def of(cls, node: Node) -> "Scoring":
        get = node.attributes.get
        window = get("left_window_size", -1), get("right_window_size", -1)
        if min(window) < -1:
            raise ShapewiseError(f"a window size must be -1 or more, not {min(window)}")
        softcap = get("softcap") if get("softcap", 0) > 0 else None
        return cls(get("scale"), softcap, bool(get("is_causal")), window if max(window) >= 0 else None)

    def restrict(self, mask: Tensor | None, ahead: Tensor) -> Tensor | None:
        """Hide what causality and the window do. `ahead` is how far each key stands after each query."""
        left, right = self.window or (-1, -1)
        if left >= 0:
            mask = _restrict(mask, ahead >= -left)
        if self.causal or right >= 0:
            mask = _restrict(mask, ahead <= (0 if self.causal else right))
        return mask


def split_shape(node: Node, operand: str, shape: Shape) -> Shape:
    """`[B, H, L, D]` for the node's Q, K or V, which may be given as `[B, L, H * D]`."""
    attribute = "q_num_heads" if operand == "Q" else "kv_num_heads"
    heads = node.attributes.get(attribute)
    if len(shape) == 4 and heads in (None, shape[1]):
        return shape
    if len(shape) == 3 and isinstance(shape[2], int) and heads and heads > 0 and shape[2] % heads == 0:
        return shape[0], heads, shape[1], shape[2] // heads
    raise ShapewiseError(f"{operand} has shape {list(shape)}, which does not fit {attribute} = {heads}")


def _attention(t: Translation, node: Node, *inputs: Value) -> tuple[Value, ...]:
    _check(node)
    given: list[Value] = [None if x is None else t.tensor(x) for x in inputs] + [None] * (7 - len(inputs))
    scoring, (mask, past_keys, past_values, lengths) = Scoring.of(node), given[3:]
    q, k, v = (_split_heads(t, node, operand, x) for operand, x in zip("QKV", given))
    past = 0
    if past_keys is not None:
        k, v = _join(t, "past_key", past_keys, k), _join(t, "past_value", past_values, v)
        past = past_keys.shape[2]
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if mask is not None:
        mask = mask.astype(np.float32) if is_integer(mask) else mask
        # From opset 24 on, a mask that is shorter than the keys hides the rest.
        if node.opset >= 24 and mask.ndim and t.sizes.less(mask.shape[-1], keys):
            mask = padded(t, mask, mask.ndim - 1, 0, keys - mask.shape[-1], _hidden(mask))
    if lengths is not None and not (lengths.ndim == 1 and t.sizes.equal(lengths.shape[0], batch)):
        raise ShapewiseError(f"nonpad_kv_seqlen must hold one integer for each of the {batch} batch rows")

    offset = past if lengths is None else lengths.reshape((batch, 1, 1, 1)) - queries
    full_mask = scoring.restrict(mask, t.count(keys) - (t.count(queries).reshape((queries, 1)) + offset))
    causal, window = None, scoring.window
    if scoring.causal and (lengths is not None or (past != 0 and t.sizes.equal(past + queries, keys))):
        causal = "lower_right"
    elif lengths is None and past == 0:
        causal = "upper_left" if scoring.causal else None
    else:
        # The queries stand at neither corner.
        mask, window = full_mask, None
    common = q.dtype if v.dtype == q.dtype else np.float32
    options = {"scale": scoring.scale, "softcap": scoring.softcap, "causal": causal, "window": window}
    y = attention(q.astype(common), k.astype(common), v.astype(common), mask, kv_lengths=lengths, **options)
    y = y.astype(q.dtype)
    if inputs[0].ndim == 3:
        y = y.transpose((0, 2, 1, 3)).reshape((batch, queries, heads * y.shape[3]))
    if not any(node.outputs[3:]):
        return y, k, v
    if lengths is not None:
        full_mask = _restrict(full_mask, t.count(keys) < lengths.reshape((batch, 1, 1, 1)))
    return y, k, v, _scores(node, q, k, full_mask).astype(q.dtype)


def _check(node: Node) -> None:
    if (version := onnx.defs.get_schema(node.op, node.opset).since_version) not in OPSETS:
        raise ShapewiseError(f"version {version} is not supported, only {OPSETS[0]} to {OPSETS[-1]}")
    if (stage := node.attributes.get("qk_matmul_output_mode", _SCALED)) not in range(4):
        raise ShapewiseError(f"qk_matmul_output_mode must be in 0..3, not {stage}")
    if bool(node.input(4)) != bool(node.input(5)) or (node.input(4) and node.input(6)):
        raise ShapewiseError("past_key and past_value come together, and never with nonpad_kv_seqlen")


def _split_heads(t: Translation, node: Node, operand: str, x: Tensor) -> Tensor:
    """The kernel is compiled for its heads and their size."""
    fixed = (x.ndim - 1, 1 if x.ndim == 4 else -1)
    shape = tuple(t.sizes.number(size) if axis in fixed else size for axis, size in enumerate(x.shape))
    batch, heads, length, size = split_shape(node, operand, shape)
    return x if x.ndim == 4 else x.reshape((batch, length, heads, size)).transpose((0, 2, 1, 3))


def _join(t: Translation, name: str, past: Tensor, new: Tensor) -> Value:
    def others(x: Tensor) -> list[Dim]:
        return [t.sizes.number(size) for size in x.shape[1::2]]

    if past.dtype != new.dtype or past.ndim != 4 or others(past) != others(new):
        described = [f"{x.dtype}{list(x.shape)}" for x in (past, new)]
        raise ShapewiseError(f"{name} is {described[0]}, which cannot be joined to {described[1]}")
    return np.concatenate((past, new), 2)


def _scores(node: Node, q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """The optional fourth output, which the fused kernel never stores, so it is computed apart."""
    scoring, stage = Scoring.of(node), node.attributes.get("qk_matmul_output_mode", _SCALED)
    (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
    grouped = q.astype(np.float32).reshape((batch, kv_heads, heads // kv_heads * queries, size))
    dots = (grouped @ k.astype(np.float32).transpose((0, 1, 3, 2))).reshape((batch, heads, queries, keys))
    scores = dots * (1 / math.sqrt(size) if scoring.scale is None else scoring.scale)
    if stage >= _CAPPED and scoring.softcap:
        scores = scoring.softcap * np.tanh(scores / scoring.softcap)
    if stage >= _MASKED and mask is not None:
        if mask.dtype == bool:
            scores = np.where(mask, scores, -np.inf)
        else:
            scores = np.where(mask == -np.inf, 0, scores) + mask.astype(np.float32)
    return softmax(scores) if stage == _NORMALISED else scores


def _hidden(mask: Tensor) -> Value:
    return np.array(False if mask.dtype == bool else -np.inf).astype(mask.dtype)


def _restrict(mask: Tensor | None, visible: Tensor) -> Value:
    if mask is None:
        return visible
    return mask & visible if mask.dtype == bool else np.where(visible, mask, -np.inf)


RULES: dict[str, Rule] = {"Attention": _attention}
