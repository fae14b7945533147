"""Ops that count positions, or pick elements by them."""

import math

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.onnx.graph import Node
from shapewise.onnx.rules.layout import window
from shapewise.onnx.translation import FOLDED, Rule, Tensor, Translation, Value, has_symbols, is_integer


def _range(t: Translation, node: Node, *_: Value) -> Value:
    bounds = [t.known(name) for name in node.inputs]
    start, limit, delta = (t.builder.size(bound.item()) for bound in bounds)
    if delta == 1 and any(map(has_symbols, bounds)):
        return t.count(0 if t.sizes.less(limit, start) else limit - start, start)
    start, limit, delta = map(t.sizes.number, (start, limit, delta))
    if not delta or not math.isfinite((limit - start) / delta):
        raise ShapewiseError(f"a range from {start} to {limit} in steps of {delta} has no end")
    count = max(
        0, -int((start - limit) // delta) if is_integer(bounds[0]) else math.ceil((limit - start) / delta)
    )
    steps = np.arange(count) if count <= FOLDED else t.count(count)
    return ((steps if is_integer(bounds[0]) else steps.astype(np.float32)) * delta + start).astype(
        bounds[0].dtype
    )


def _gather(t: Translation, node: Node, data: Value, indices: Value) -> Value:
    axis = node.axis(data.ndim)
    if isinstance(indices, Tensor) or has_symbols(indices):
        return np.take(t.tensor(data), t.tensor(indices), axis)
    size = data.shape[axis]
    for index in map(int, (indices.min(), indices.max())) if indices.size else ():
        if not t.sizes.less(index, size) or t.sizes.less(index + size, 0):
            raise ShapewiseError(f"index {index} is out of range for an axis of size {size}")
    return np.take(data, indices if indices.ndim else int(indices), axis)


def _gather_elements(t: Translation, node: Node, data: Value, indices: Value) -> Value:
    axis, data = node.axis(data.ndim), t.tensor(data)
    for other, (have, wanted) in enumerate(zip(data.shape, indices.shape)):
        if indices.ndim != data.ndim or (other != axis and t.sizes.less(have, wanted)):
            raise ShapewiseError(f"indices of shape {list(indices.shape)} do not fit {list(data.shape)}")
        data = data if other == axis else window(t, data, other, 0, wanted)
    return np.take_along_axis(data, t.tensor(indices), axis)


def _gather_nd(t: Translation, node: Node, data: Value, indices: Value) -> Value:
    indices, outer = t.tensor(indices), indices.shape[:-1]
    batch = outer[: node.attributes.get("batch_dims", 0)]
    rows = [t.count(size).reshape((size,) + (1,) * (len(outer) - 1 - i)) for i, size in enumerate(batch)]
    return t.tensor(data)[(*rows, *(indices[..., i] for i in range(t.sizes.number(indices.shape[-1]))))]


def _trilu(t: Translation, node: Node, x: Value, k: Value = None) -> Value:
    x, (rows, columns) = t.tensor(x), x.shape[-2:]
    ahead = t.count(columns) - t.count(rows).reshape((rows, 1))
    diagonal = 0 if k is None else t.tensor(k)
    kept = ahead >= diagonal if node.attributes.get("upper", 1) else ahead <= diagonal
    return np.where(kept, x, t.tensor(np.zeros((), x.dtype)))


RULES: dict[str, Rule] = {
    "Range": _range,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Trilu": _trilu,
}
