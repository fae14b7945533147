"""Products, attention, norms and reductions."""

from collections.abc import Callable
from typing import Any

import numpy as np

import torch
from shapewise.dialects.elements import F32
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Tensor, layers, products
from shapewise.graph.attention import attention
from shapewise.torch.compiler.nodes import fake, used_results
from shapewise.torch.compiler.translation import Rule, Translation
from torch import fx

aten = torch.ops.aten
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def fix_sizes(node: fx.Node) -> None:
    """Attention is compiled for its heads and their size. Asking for a size's value makes Dynamo guard it."""
    if node.target is _ATTENTION:
        for x in map(fake, node.args[:3]):
            int(x.shape[1]), int(x.shape[3])


def _leading_axes(t: Translation, kept: int) -> Any:
    """PyTorch flattens them around a product. Undoing that lets the ops on either side fuse with it."""
    users = list(t.node.users)
    if len(users) == 1 and users[0].target in (aten.view.default, aten._unsafe_view.default):
        try:
            shape = t.shape_of(fake(users[0]))
        except ShapewiseError:  # then that view stays in PyTorch
            return t.shape[:-kept]
        if len(shape) > kept and shape[-kept:] == t.shape[-kept:]:
            return shape[:-kept]
    return t.shape[:-kept]


def _product(t: Translation, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return products.matmul(a.reshape(*_leading_axes(t, 1), a.shape[-1]), b, bias)


def _addmm(t: Translation, bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if bias.shape == t.shape[-1:] and beta == alpha == 1:
        return _product(t, a, b, bias)
    product = _product(t, a, b).reshape(t.shape) * alpha
    # With a beta of 0, even a NaN in the bias is ignored.
    return product if beta == 0 else product + bias * beta


def _batched(t: Translation, a: Tensor, b: Tensor) -> Tensor:
    leading = _leading_axes(t, 2)
    return products.matmul(a.reshape(*leading, *a.shape[1:]), b.reshape(*leading, *b.shape[1:]))


def _attention(
    t: Translation,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> list[Tensor]:
    if dropout_p:
        raise ShapewiseError("shapewise has no dropout")
    if used_results(t.node) - {0}:
        raise ShapewiseError("its gradients need the softmax's sums; for inference, use torch.no_grad()")
    return [attention(q, k, v, attn_mask, causal="upper_left" if is_causal else None, scale=scale)]


def _layer_norm(t: Translation, x: Tensor, shape: list[Any], gain: Any, bias: Any, eps: float) -> list[Any]:
    axes, x = tuple(range(-len(shape), 0)), x.astype(F32)
    centred = x - (mean := x.mean(axes, keepdims=True))
    scale = 1 / np.sqrt((centred * centred).mean(axes, keepdims=True) + eps)
    result = centred * scale if gain is None else centred * scale * gain
    return [result if bias is None else result + bias, mean, scale]


def _softmax(t: Translation, x: Tensor, dim: int, *types: Any, **options: Any) -> Any:
    return layers.softmax(x.astype(t.element).swapaxes(dim, -1)).swapaxes(dim, -1)


def _reduction(function: Callable[..., Any]) -> Rule:
    def rule(t: Translation, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        x = x if dtype is None else x.astype(t.element)
        return function(x, None if dim == [] else dim, keepdims=keepdim)

    return rule


def _variance(
    t: Translation, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Any:
    ddof = 1 if correction is None else correction
    if ddof not in (0, 1):
        raise ShapewiseError("shapewise corrects a variance only by 0 or 1")
    return np.var(x, dim or None, np.float32, ddof=ddof, keepdims=keepdim)


_REDUCTIONS: dict[Any, tuple[Any, ...]] = {
    np.sum: (aten.sum.default, aten.sum.dim_IntList),
    np.mean: (aten.mean.default, aten.mean.dim),
    np.max: (aten.max.default, aten.amax.default),
    np.min: (aten.min.default, aten.amin.default),
    np.any: (aten.any.default, aten.any.dim),
    np.all: (aten.all.default, aten.all.dim),
    np.argmax: (aten.argmax.default,),
}

RULES: dict[Any, Rule] = {
    aten.mm.default: _product,
    aten.addmm.default: _addmm,
    aten.bmm.default: _batched,
    _ATTENTION: _attention,
    aten.native_layer_norm.default: _layer_norm,
    aten._softmax.default: _softmax,
    aten._safe_softmax.default: _softmax,
    aten.var.correction: _variance,
    aten.std.correction: lambda *arguments, **options: np.sqrt(_variance(*arguments, **options)),
    **{op: _reduction(function) for function, ops in _REDUCTIONS.items() for op in ops},
}
