"""Ops that combine or order the elements along axes: reductions, softmax and norms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Tensor
from shapewise.graph.layers import plain_softmax
from shapewise.graph.reductions import reduced, top_k
from shapewise.graph.tensor import symbol_of
from shapewise.onnx.graph import OnnxNode, checked_axes
from shapewise.onnx.rules.pointwise import truncated_quotient
from shapewise.onnx.translation import ModelTranslation, Rule, Value, has_symbols, is_integer


def _reduction(function: Callable[[Tensor, list[int], bool], Value], on_sizes: Any = None) -> Rule:
    """`on_sizes` does the same to a list of sizes."""

    def rule(t: ModelTranslation, node: OnnxNode, x: Value, _: Value = None) -> Value:
        axes, keepdims = (
            checked_axes(t.integers(node, 1, "axes"), x.ndim),
            bool(node.attributes.get("keepdims", 1)),
        )
        if not axes and not node.attributes.get("noop_with_empty_axes"):
            axes = list(range(x.ndim))
        if on_sizes and has_symbols(x) and len(axes) == x.ndim:
            size = on_sizes(map(t.builder.size, x.flat))
            return np.full((1,) * x.ndim * keepdims, symbol_of(size), object)
        return function(x := t.wide(x), axes, keepdims).astype(x.dtype)

    return rule


def _mean(x: Tensor, axes: list[int], keepdims: bool) -> Value:
    if not is_integer(x):
        return x.mean(axes, keepdims=keepdims)
    sums = x.sum(axes, keepdims=keepdims)
    return truncated_quotient(sums, x.graph.constant(math.prod(x.shape[a] for a in axes)).astype(sums.dtype))


def _length(x: Tensor, axes: list[int], keepdims: bool) -> Value:
    if not is_integer(x):
        return np.sqrt((x * x).sum(axes, keepdims=keepdims))
    # A step of Newton's method takes the root from f32's precision to within 1 above.
    squares = (x.astype(np.int64) ** 2).sum(axes, keepdims=keepdims)
    root = np.maximum(np.sqrt(squares.astype(np.float32)).astype(np.int64), 1)
    root = (root + squares // root) // 2
    return root - (root * root > squares)


def _greatest(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    """Unlike NumPy, ONNX gives an empty axis the least value of its type."""
    return x.any(axes, keepdims=keepdims) if x.dtype == bool else reduced("max", x, axes, keepdims, x.element)


def _mirrored(x: Tensor) -> Tensor:
    """In the opposite order. Not every integer can be negated."""
    return -x if x.element.is_float else ~x


def _position(function: Callable[..., Any]) -> Rule:
    def rule(t: ModelTranslation, node: OnnxNode, x: Value) -> Value:
        x, axis, keepdims = t.tensor(x), node.axis(x.ndim), bool(node.attributes.get("keepdims", 1))
        if node.attributes.get("select_last_index"):
            return x.shape[axis] - 1 - function(np.flip(x, axis), axis, keepdims=keepdims)
        return function(x, axis, keepdims=keepdims)

    return rule


def _top_k(t: ModelTranslation, node: OnnxNode, x: Value, _: Value = None) -> tuple[Value, ...]:
    axis, is_largest = node.axis(x.ndim, -1), node.attributes.get("largest", 1)
    (k,) = t.integers(node, 1, "K") or [node.attributes["k"]]
    rows = t.tensor(x).swapaxes(axis, -1)
    values, places = top_k(rows if is_largest else _mirrored(rows), k)
    return (values if is_largest else _mirrored(values)).swapaxes(axis, -1), places.swapaxes(axis, -1)


def _softmax(t: ModelTranslation, node: OnnxNode, x: Value) -> Value:
    axis = node.axis(x.ndim, -1 if node.opset >= 13 else 1)
    if node.opset >= 13 or axis == x.ndim - 1:
        return plain_softmax(t.wide(x), axis)
    # Until opset 13, all the axes from `axis` on are normalised as one.
    return plain_softmax(t.wide(x).reshape((*x.shape[:axis], math.prod(x.shape[axis:])))).reshape(x.shape)


def _cumulative_sum(t: ModelTranslation, node: OnnxNode, x: Value, _: Value) -> Value:
    x, (axis,) = t.wide(x), checked_axes(t.integers(node, 1, "axis"), x.ndim)
    flipped = (axis,) if node.attributes.get("reverse") else ()
    sums = np.cumsum(np.flip(x, flipped), axis, x.dtype)
    if node.attributes.get("exclusive"):
        shifted = np.pad(sums, [(int(other == axis), 0) for other in range(x.ndim)])
        sums = shifted[tuple(map(slice, x.shape))]
    return np.flip(sums, flipped)


def _norm(
    t: ModelTranslation, node: OnnxNode, x: Value, gain: Value, bias: Value = None
) -> tuple[Value, ...]:
    """LayerNormalization, or RMSNormalization, which leaves the mean in. Statistics are in f32."""
    if node.attributes.get("stash_type", 1) != 1 and any(node.outputs[1:]):
        raise ShapewiseError("the mean and the deviation are given only in f32")
    x, axes = t.wide(x), tuple(range(node.axis(x.ndim, -1), x.ndim))
    mean = x.mean(axis=axes, keepdims=True)
    centred = x - mean if node.op == "LayerNormalization" else x
    variance = (centred * centred).mean(axis=axes, keepdims=True)
    inverse = 1 / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    y = centred * inverse * t.wide(gain)
    return (y if bias is None else y + t.wide(bias)).astype(t.dtype(node.inputs[1])), mean, inverse


RULES: dict[str, Rule] = {
    "ReduceSum": _reduction(lambda x, axes, keepdims: x.sum(axes, keepdims=keepdims), sum),
    "ReduceMean": _reduction(_mean),
    "ReduceMax": _reduction(_greatest, max),
    "ReduceMin": _reduction(lambda x, *over: _mirrored(_greatest(_mirrored(x), *over)), min),
    "ReduceL2": _reduction(_length),
    "ArgMax": _position(np.argmax),
    "ArgMin": _position(np.argmin),
    "TopK": _top_k,
    "CumSum": _cumulative_sum,
    "Softmax": _softmax,
    "LayerNormalization": _norm,
    "RMSNormalization": _norm,
}
