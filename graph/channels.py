"""Layers on tensors of shape [batch, channels, ...], for PyTorch and ONNX: norms and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shapewise.dialects.elements import F32
from shapewise.dialects.sizes import Dim
from shapewise.graph.products import matmul
from shapewise.graph.shapes import moveaxis, pad
from shapewise.graph.tensor import Tensor


def normalized(x: Tensor, axes: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """x at mean 0 and variance 1 over these axes, in f32; then the mean and the variance that it had."""
    x = x.astype(F32)
    centred = x - (mean := x.mean(axes, keepdims=True))
    variance = (centred * centred).mean(axes, keepdims=True)
    return centred * (1 / np.sqrt(variance + eps)), mean, variance


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    if x.ndim < 2 or values.ndim != 1:
        raise x.graph.error(f"values of shape {list(values.shape)} fit no channels of {list(x.shape)}")
    return values.astype(F32).reshape(x.shape[1], *[1] * (x.ndim - 2))


def _affine(x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if gain is None else x * _by_channel(gain, x)
    return x if bias is None else x + _by_channel(bias, x)


def batch_norm(x: Tensor, gain: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float) -> Tensor:
    scale = 1 / np.sqrt(_by_channel(variance, x) + eps)
    return _affine((x.astype(F32) - _by_channel(mean, x)) * scale, gain, bias)


def batch_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the variance of each channel, which a batch norm takes when it is training."""
    rows = x.astype(F32).swapaxes(0, 1).reshape(x.shape[1], x.shape[0] * math.prod(x.shape[2:]))
    return rows.mean(1), rows.var(1)


def group_norm(x: Tensor, groups: Dim, gain: Any, bias: Any, eps: float) -> Tensor:
    """With a group for each channel, it is an instance norm."""
    rows = x.reshape(x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:]))
    return _affine(normalized(rows, [2], eps)[0].reshape(x.shape), gain, bias)


def windows(x: Tensor, axis: int, size: Dim, step: int, dilation: int = 1) -> Tensor:
    """The axis counts the windows, and a new last axis runs through each.

    With a size of 3 and a step of 2, [a, b, c, d, e, f] gives [[a, b, c], [c, d, e]].
    """
    length, span = x.shape[axis], (size - 1) * dilation + 1
    if x.graph.sizes.at_least(length, span) is False:
        raise x.graph.error(f"a window of {span} does not fit an axis of size {length}")
    count = (length - span) // step + 1
    if size == step == span:  # they lie side by side, so they are a view
        covered = x[(*[slice(None)] * axis, slice(count * size))]
        x = covered.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    else:
        x = x.take(x.graph.iota(0, count)[:, None] * step + x.graph.iota(0, size) * dilation, axis)
    return moveaxis(x, axis + 1, -1)


def convolution(
    x: Tensor,
    weights: Any,
    bias: Tensor | None,
    strides: Sequence[int],
    pads: Sequence[tuple[Dim, Dim]],
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    """One product, with a row for each window ("im2col"). Weights are [outputs, channels / groups, ...]."""
    (outputs, channels, *kernel), batch = weights.shape, x.shape[0]
    x = moveaxis(x, 1, -1)
    if any(width != 0 for pair in pads for width in pair):
        x = pad(x, [(0, 0), *pads, (0, 0)])
    for axis, window in enumerate(zip(kernel, strides, dilations, strict=True), 1):
        x = windows(x, axis, *window)
    places = x.shape[1 : 1 + len(kernel)]
    x = x.reshape(batch, *places, groups, channels, *kernel)
    if kernel != list(strides):
        # Overlapping windows are copied, which is quickest with all of a place's channels side by side.
        x, weights = moveaxis(x, -1 - len(kernel), -1), np.moveaxis(weights, 1, -1)
    depth = channels * math.prod(kernel)
    if groups == 1:
        y = matmul(x.reshape(batch, math.prod(places), depth), weights.reshape(outputs, depth).T, bias)
    else:
        rows = x.astype(F32).reshape(batch, math.prod(places), groups, depth)
        y = np.einsum("nrgk,gok->nrgo", rows, weights.reshape(groups, outputs // groups, depth))
        y = y if bias is None else y + bias.reshape(groups, outputs // groups)
    return y.reshape(batch, math.prod(places), outputs).mT.reshape(batch, outputs, *places)
