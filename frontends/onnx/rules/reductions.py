"""Ops that combine the elements along axes: reductions, softmax and norms."""

import math
from collections.abc import Callable

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.graph.layers import softmax
from shapewise.onnx.graph import Node, checked_axes, checked_axis
from shapewise.onnx.translation import Rule, Tensor, Translation, Value


def _reduction(function: Callable[..., Value]) -> Rule:
    def rule(t: Translation, node: Node, x: Value, _: Value = None) -> Value:
        axes = t.integers(node, 1, "axes")
        if not axes and not node.attributes.get("noop_with_empty_axes"):
            axes = list(range(x.ndim))
        x = t.tensor(x)
        # A lone element is reduced along a new axis.
        source, chosen = (x, checked_axes(axes, x.ndim)) if axes else (x.reshape((*x.shape, 1)), [x.ndim])
        keeps = bool(axes and node.attributes.get("keepdims", 1))
        return function(source, axis=tuple(chosen), keepdims=keeps).astype(x.dtype)

    return rule


def _length(x: Tensor, **over: object) -> Tensor:
    wide = x.astype(np.float32)
    return np.sqrt((wide * wide).sum(**over))


def _along_last(x: Tensor, axis: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    return function(x.swapaxes(axis, -1)).swapaxes(axis, -1)


def _from_axis_on(x: Tensor, axis: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    return function(x.reshape((*x.shape[:axis], math.prod(x.shape[axis:])))).reshape(x.shape)


def _softmax(t: Translation, node: Node, x: Value) -> Value:
    # Until opset 13, all the axes from `axis` on are normalised as one.
    over, default = (_along_last, -1) if node.opset >= 13 else (_from_axis_on, 1)
    return over(t.tensor(x), node.axis(x.ndim, default), softmax)


def _cumulative_sum(t: Translation, node: Node, x: Value, _: Value) -> Value:
    """A masked sum for each element, which suits the short axes that positions are counted along."""
    axis = checked_axis(t.sizes.number(t.known(node.inputs[1]).item()), x.ndim)
    places = t.count(length := x.shape[axis])
    ahead = places - places.reshape((length, 1))
    counted = (-ahead if node.attributes.get("reverse") else ahead) < 1 - node.attributes.get("exclusive", 0)

    def sums(rows: Tensor) -> Tensor:
        terms = np.where(counted, rows.reshape((*rows.shape[:-1], 1, length)), 0)
        return terms.sum(axis=-1).astype(rows.dtype)

    return _along_last(t.tensor(x), axis, sums)


def _norm(t: Translation, node: Node, x: Value, gain: Value, bias: Value = None) -> tuple[Value, ...]:
    """LayerNormalization, or RMSNormalization, which leaves the mean in. Statistics are in f32."""
    if node.attributes.get("stash_type", 1) != 1 and any(node.outputs[1:]):
        raise ShapewiseError("the mean and the deviation are given only in f32")
    wide, axes = t.tensor(x).astype(np.float32), tuple(range(node.axis(x.ndim, -1), x.ndim))
    mean = wide.mean(axis=axes, keepdims=True)
    centred = wide - mean if node.op == "LayerNormalization" else wide
    variance = (centred * centred).mean(axis=axes, keepdims=True)
    inverse = 1 / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    y = centred * inverse * t.tensor(gain).astype(np.float32)
    y = y if bias is None else y + t.tensor(bias).astype(np.float32)
    return y.astype(gain.dtype), mean, inverse


RULES: dict[str, Rule] = {
    "ReduceSum": _reduction(np.sum),
    "ReduceMean": _reduction(np.mean),
    "ReduceMax": _reduction(np.max),
    "ReduceMin": _reduction(np.min),
    "ReduceL2": _reduction(_length),
    "CumSum": _cumulative_sum,
    "Softmax": _softmax,
    "LayerNormalization": _norm,
    "RMSNormalization": _norm,
}
