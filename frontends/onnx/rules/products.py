"""Matrix products, and the ops that quantize their operands."""

import operator
from functools import reduce

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.onnx.graph import NBITS, Node, dtype_of
from shapewise.onnx.quantized import dequantize, read_nbits, spread_factors
from shapewise.onnx.rules.spellings import scores_scaled_afterwards
from shapewise.onnx.translation import Rule, Tensor, Translation, Value
from shapewise.onnx.weights import EXACT_SUM

_EXACT_DEPTH = EXACT_SUM // 255**2


def _matmul(t: Translation, node: Node, a: Value, b: Value) -> Value:
    if node.weights:
        return node.weights.multiply(t.tensor(a))
    scores = scores_scaled_afterwards(t, node)
    return t.tensor(a) @ t.tensor(b) if scores is None else scores


def _gemm(t: Translation, node: Node, a: Value, b: Value, c: Value = None) -> Value:
    get, a = node.attributes.get, t.tensor(a)
    if not node.weights and b.ndim != 2:
        raise ShapewiseError(f"B must have rank 2, not {b.ndim}")
    a = a.mT if get("transA") and a.ndim > 1 else a
    y = node.weights.multiply(a) if node.weights else a @ (t.tensor(b).T if get("transB") else t.tensor(b))
    y = y if get("alpha", 1) == 1 else y * get("alpha")
    if c is None or get("beta") == 0:
        return y
    return y + (t.tensor(c) if get("beta", 1) == 1 else t.tensor(c) * get("beta"))


def _matmul_nbits(t: Translation, node: Node, x: Value, *others: Value) -> Value:
    weights = node.weights or read_nbits(node, t.known).packed()
    return weights.multiply(t.tensor(x), t.tensor(others[4]) if node.input(5) else None)


def _matmul_integer(
    t: Translation, node: Node, a: Value, b: Value, a_zero: Value = None, b_zero: Value = None
) -> Value:
    """In f32, in runs so short that no sum is rounded."""

    def centred(x: Value, zero: Value) -> Tensor:
        wide = t.tensor(x).astype(np.float32)
        return wide if zero is None else wide - t.tensor(zero).astype(np.float32)

    a = centred(
        a, a_zero.reshape((*a_zero.shape, 1)) if a_zero is not None and a_zero.ndim == 1 < a.ndim else a_zero
    )
    if node.weights:
        return node.weights.multiply(a).astype(np.int32)
    b, depth = centred(b, b_zero), t.sizes.number(a.shape[-1])
    if not t.sizes.equal(depth, other := b.shape[-2:][0]):
        raise ShapewiseError(f"inner sizes differ: {depth} and {other}")
    runs = [slice(start, start + _EXACT_DEPTH) for start in range(0, depth or 1, _EXACT_DEPTH)]
    sums = (a[..., run] @ (b[..., run, :] if b.ndim > 1 else b[run]) for run in runs)
    return reduce(operator.add, (part.astype(np.int32) for part in sums))


def _dequantize(t: Translation, node: Node, *operands: Value) -> Value:
    if any(isinstance(x, Tensor) for x in operands):
        # NumPy widens what is known first, since it may be of a type that no tensor holds.
        x, scale, *zero = operands
        widened = [None if v is None else t.tensor(v.astype(np.float32)) for v in (x, *zero)]
        operands = (widened[0], t.tensor(scale), *widened[1:])
    return dequantize(node, *operands)


def _rounded(x: Tensor, scale: Value, zero: Value, dtype: np.dtype) -> Tensor:
    limits = np.iinfo(dtype)
    return np.minimum(np.maximum(np.rint(x / scale) + zero, limits.min), limits.max).astype(dtype)


def _quantize(t: Translation, node: Node, x: Value, scale: Value, zero: Value = None) -> Value:
    dtype = dtype_of(node.attributes.get("output_dtype") or 2) if zero is None else zero.dtype
    if dtype.kind not in "iu":
        raise ShapewiseError(f"quantizing to {dtype} is not supported, only to integers of 8 or 16 bits")
    x, scale, zero = (
        t.tensor(v).astype(np.float32) for v in (x, scale, np.float32(0) if zero is None else zero)
    )
    return _rounded(x, spread_factors(node, scale, x.shape), spread_factors(node, zero, x.shape), dtype)


def _dynamic_quantize(t: Translation, node: Node, x: Value) -> tuple[Value, ...]:
    x, byte = t.tensor(x), np.dtype(np.uint8)
    below, above = (np.maximum(side.max(), 0) for side in (-x, x))
    scale = np.where(above + below > 0, (above + below) / 255, 1)
    zero = _rounded(below, scale, 0, byte)
    return _rounded(x, scale, zero.astype(np.float32), byte), scale, zero


RULES: dict[str, Rule] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    NBITS: _matmul_nbits,
    "MatMulInteger": _matmul_integer,
    "DequantizeLinear": _dequantize,
    "QuantizeLinear": _quantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
}
