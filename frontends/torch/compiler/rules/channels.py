"""Batch, instance and group norms, and convolutions."""

import math
from typing import Any

from shapewise.dialects.elements import F32
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Tensor, channels
from shapewise.torch.compiler.nodes import used_results
from shapewise.torch.compiler.translation import Rule, Translation


def _without_statistics(t: Translation, y: Tensor) -> list[Any]:
    """The second and third results of a norm are for its backward op."""
    if used_results(t.node) & {1, 2}:
        raise ShapewiseError("its gradients need its statistics; for inference, use torch.no_grad()")
    return [y, None, None]


def _batch_norm(t: Translation, x: Tensor, gain: Any, bias: Any, *others: Any) -> list[Any]:
    mean, variance, _, eps = others
    return _without_statistics(t, channels.batch_norm(x, gain, bias, mean, variance, eps))


def _training_norm(t: Translation, x: Tensor, gain: Any, bias: Any, *others: Any) -> list[Any]:
    """By the batch's own statistics, which update the running ones. An instance norm arrives as this too."""
    *running, training, momentum, eps = others
    if not training:
        return [*_batch_norm(t, x, gain, bias, *running, momentum, eps), *running]
    mean, variance = channels.batch_statistics(x)
    count = x.shape[0] * math.prod(x.shape[2:])
    unbiased = (mean, variance * (count / (count - 1))) if running else ()
    updated = [old.astype(F32) * (1 - momentum) + new * momentum for old, new in zip(running, unbiased)]
    return [*_without_statistics(t, channels.batch_norm(x, gain, bias, mean, variance, eps)), *updated]


def _group_norm(t: Translation, x: Tensor, gain: Any, bias: Any, *others: Any) -> list[Any]:
    *_, groups, eps = others
    return _without_statistics(t, channels.group_norm(x, groups, gain, bias, eps))


def _convolution(t: Translation, x: Tensor, weights: Tensor, bias: Any, *others: Any) -> Tensor:
    """Elsewhere PyTorch's kernels are faster, since they do not copy each window."""
    *lists, transposed, _, groups = others
    kernel = list(weights.shape[2:])
    strides, pads, dilations = ((each * len(kernel))[: len(kernel)] for each in lists)
    is_patches = kernel == strides and set(dilations) == {1}
    if transposed or groups != 1 or not x.element.is_float or not (len(kernel) == 1 or is_patches):
        raise ShapewiseError(
            "shapewise convolves only floats, in 1-D or by patches, not grouped or transposed"
        )
    return channels.convolution(x, weights, bias, strides, [(pad, pad) for pad in pads], dilations, groups)


RULES: dict[str, Rule] = {
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_native_batch_norm_legit.no_stats _native_batch_norm_legit_functional": _training_norm,
    "native_group_norm": _group_norm,
    "convolution": _convolution,
}
