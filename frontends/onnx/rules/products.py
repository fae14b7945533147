"""Matrix products, and the ops that quantize their operands."""

import operator
from functools import reduce
from typing import Any

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.products import MatmulOp
from shapewise.graph import Tensor
from shapewise.onnx.graph import NBITS, OnnxNode, dtype_of
from shapewise.onnx.quantized import Quantized, read_nbits
from shapewise.onnx.translation import ModelTranslation, Rule, Value, is_integer, is_narrow, widened

EXACT_SUM = 2**24
"""Up to here, f32 holds every integer."""
_EXACT_DEPTH = EXACT_SUM // 255**2


def _matmul(t: ModelTranslation, node: OnnxNode, a: Value, b: Value) -> Value:
    if node.weights:
        return node.weights.multiply(t.tensor(a).astype(np.float32))
    a, b = t.tensor(a), t.tensor(b)
    if stored := [x.dtype for x in (a, b) if is_narrow(x.dtype)]:
        # An operand that is stored narrow, such as a cache, is read where it lies.
        return t.builder.add(MatmulOp, a.astype(stored[0]), b.astype(stored[0]), dtype=np.float32)
    return a @ b


def _gemm(t: ModelTranslation, node: OnnxNode, a: Value, b: Value, c: Value = None) -> Value:
    get = node.attributes.get
    if not node.weights and b.ndim != 2:
        raise ShapewiseError(f"B must have rank 2, not {b.ndim}")
    b = t.tensor(b).T if get("transB") and not node.weights else b
    y = _scaled(_matmul(t, node, a.mT if get("transA") else a, b), get("alpha", 1))
    return y if c is None or get("beta") == 0 else y + _scaled(t.wide(c), get("beta", 1))


def _scaled(x: Tensor, factor: float) -> Tensor:
    if is_integer(x) and factor % 1:
        raise ShapewiseError(f"integers can be scaled only by a whole number, not by {factor}")
    return x if factor == 1 else x * (int(factor) if is_integer(x) else factor)


def _matmul_nbits(t: ModelTranslation, node: OnnxNode, x: Value, *others: Value) -> Value:
    weights = node.weights or read_nbits(
        node, *(t.known(n) if n else None for n in map(node.input, range(1, 5)))
    )
    return weights.multiply(t.wide(x), t.wide(t.values[node.input(5)]))


def _centred(t: ModelTranslation, x: Value, zero: Value) -> Tensor:
    wide = t.tensor(x).astype(np.float32)
    return wide if zero is None else wide - t.tensor(zero).astype(np.float32)


def _matmul_integer(
    t: ModelTranslation, node: OnnxNode, a: Value, b: Value, a_zero: Value = None, b_zero: Value = None
) -> Value:
    """In f32, in runs so short that no sum is rounded."""
    is_for_each_row = a_zero is not None and a_zero.ndim == 1 < a.ndim
    a = _centred(t, a, a_zero[:, None] if is_for_each_row else a_zero)
    if node.weights:
        return node.weights.multiply(a).astype(np.int32)
    b, depth = _centred(t, b, b_zero), t.number(a.shape[-1])
    if depth != (other := b.shape[-2:][0]):
        raise ShapewiseError(f"inner sizes differ: {depth} and {other}")
    runs = [slice(start, start + _EXACT_DEPTH) for start in range(0, depth or 1, _EXACT_DEPTH)]
    sums = (a[..., run] @ (b[..., run, :] if b.ndim > 1 else b[run]) for run in runs)
    return reduce(operator.add, (part.astype(np.int32) for part in sums))


def _all_alike(t: ModelTranslation, *operands: Value) -> list[Value]:
    """As arrays if all are known, and else as tensors. No tensor holds some types, so those are widened."""
    if not any(isinstance(x, Tensor) for x in operands):
        return list(operands)
    return [t.tensor(x.astype(np.float32) if x is not None and x.dtype.kind == "V" else x) for x in operands]


def _dequantize(t: ModelTranslation, node: OnnxNode, *operands: Value) -> Value:
    x = Quantized.of(node, *_all_alike(t, *operands))
    values = x.values.astype(np.float32)
    if x.zero_points is not None:
        values = values - x.spread(x.zero_points.astype(np.float32))
    wanted = node.attributes.get("output_dtype")
    dtype = dtype_of(wanted) if wanted else t.dtype(node.inputs[1])
    return (values * x.spread(x.scales.astype(np.float32))).astype(dtype)


def _saturated(x: Value, dtype: np.dtype[Any]) -> Value:
    limits = np.iinfo(dtype)
    return np.minimum(np.maximum(x, limits.min), limits.max).astype(dtype)


def _quantize(t: ModelTranslation, node: OnnxNode, *operands: Value) -> Value:
    x, get = Quantized.of(node, *_all_alike(t, *operands)), node.attributes.get
    dtype = t.dtype(node.inputs[2]) if node.input(2) else dtype_of(get("output_dtype") or 2)
    if dtype.kind not in "iu":
        raise ShapewiseError(f"quantizing to {dtype} is not supported, only to integers of 8 or 16 bits")
    # From opset 23 on, the division has a type: that of the scale, unless another is named.
    precision = dtype_of(get("precision", 0)) if get("precision") else t.dtype(node.inputs[1])
    precision = precision if node.opset >= 23 and is_narrow(precision) else np.dtype(np.float32)
    values, scales = (widened(v.astype(precision)) for v in (x.values, x.scales))
    steps = np.rint(widened((values / x.spread(scales)).astype(precision)))
    return _saturated(
        steps if x.zero_points is None else steps + x.spread(x.zero_points.astype(np.float32)), dtype
    )


def _dynamic_quantize(t: ModelTranslation, node: OnnxNode, x: Value) -> tuple[Value, ...]:
    x, byte = t.tensor(x), np.dtype(np.uint8)
    below, above = (np.maximum(side.max(), 0) for side in (-x, x))
    scale = np.where(above + below > 0, (above + below) / 255, 1)
    zero = _saturated(np.rint(below / scale), byte)
    return _saturated(np.rint(x / scale) + zero.astype(np.float32), byte), scale, zero


RULES: dict[str, Rule] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": lambda t, node, *operands: np.einsum(
        node.attributes["equation"].decode(), *map(t.wide, operands)
    ),
    NBITS: _matmul_nbits,
    "MatMulInteger": _matmul_integer,
    "DequantizeLinear": _dequantize,
    "QuantizeLinear": _quantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
}
