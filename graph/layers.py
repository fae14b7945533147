"""Norms and activations, along the last axis. They compute in f32 and round once."""

import math
from typing import Any

import numpy as np

from shapewise.dialects.elements import F32, FLOATS
from shapewise.dialects.pointwise import SoftmaxOp
from shapewise.graph.pointwise import astype, elementwise, tensor_in
from shapewise.graph.precision import narrowed
from shapewise.graph.reductions import reduced
from shapewise.graph.tensor import Tensor, graph_of


def _floats(**operands: Any) -> list[Tensor]:
    graph = graph_of(*operands.values())
    tensors = [narrowed(tensor_in(graph, operand)) for operand in operands.values()]
    for name, tensor in zip(operands, tensors):
        if tensor.element not in FLOATS:
            raise graph.error(f"{name} must hold f32, f16 or bf16, not {tensor.element}")
    return tensors


def softmax(x: Any) -> Tensor:
    return x.graph.add(SoftmaxOp, x)


def plain_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """As ONNX, PyTorch and linalg mean it: a row of -inf gives NaN. `sw-raise` makes one op of it."""
    wide = astype(x, F32)
    weights = np.exp(wide - reduced("max", wide, axis, True, F32))
    return astype(weights / weights.sum(axis, keepdims=True), x.element)


def silu(x: Any) -> Tensor:
    (x,) = _floats(x=x)
    wide = astype(x, F32)
    return astype(wide / (1 + np.exp(-wide)), x.element)


def gelu(x: Any, approximate: bool = False) -> Tensor:
    (x,) = _floats(x=x)
    wide = astype(x, F32)
    if approximate:
        # (1 + tanh(y)) / 2 is 1 / (1 + exp(-2 y)), which is cheaper and does not cancel.
        slope = -2 * math.sqrt(2 / math.pi)
        return astype(wide / (1 + np.exp(wide * (slope + slope * 0.044715 * (wide * wide)))), x.element)
    return astype(wide * (0.5 + 0.5 * elementwise("erf", wide * math.sqrt(0.5))), x.element)


def _normalized(x: Tensor, eps: Any) -> Tensor:
    return x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps))


def rms_norm(x: Any, gain: Any, eps: Any = 1e-5) -> Tensor:
    x, gain = _floats(x=x, gain=gain)
    return astype(_normalized(astype(x, F32), eps) * gain, x.element)


def layer_norm(x: Any, gain: Any, bias: Any, eps: Any = 1e-5) -> Tensor:
    x, gain, bias = _floats(x=x, gain=gain, bias=bias)
    centred = astype(x, F32) - x.mean(-1, F32, keepdims=True)
    return astype(_normalized(centred, eps) * gain + bias, x.element)
