"""Products, attention, norms and reductions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from shapewise.dialects.elements import F32
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.glue import GatherOp
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp
from shapewise.graph import Tensor, layers, products, reductions
from shapewise.graph.attention import attention
from shapewise.graph.channels import normalized
from shapewise.graph.shapes import made_by
from shapewise.torch.compiler.nodes import fake, name_of, used_results
from shapewise.torch.compiler.translation import Rule, Translation

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_MOST_BINS = 1024


def _leading_axes(t: Translation, kept: int) -> Any:
    """PyTorch flattens them around a product. Undoing that lets the ops on either side fuse with it."""
    users = list(t.node.users)
    if len(users) == 1 and name_of(users[0].target) in ("view", "_unsafe_view"):
        try:
            shape = t.shape_of(fake(users[0]))
        except ShapewiseError:  # then that view stays in PyTorch
            return t.shape[:-kept]
        if len(shape) > kept and shape[-kept:] == t.shape[-kept:]:
            return shape[:-kept]
    return t.shape[:-kept]


def _product(t: Translation, a: Tensor, b: Tensor) -> Tensor:
    return a.reshape(*_leading_axes(t, 1), a.shape[-1]) @ b


def _addmm(t: Translation, bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if t.element.is_float and bias.shape == t.shape[-1:] and beta == alpha == 1:
        return products.matmul(a.reshape(*_leading_axes(t, 1), a.shape[-1]), b, bias)
    # Sums that a narrow float cannot hold may fit once they are scaled.
    product = t.builder.add(MatmulOp, a, b, dtype=F32) if t.element.is_float else a @ b
    product = product * t.tensor(alpha, product.element)
    # With a beta of 0, even a NaN in the bias is ignored.
    return product if beta == 0 else product + bias * t.tensor(beta, product.element)


def _batched(t: Translation, a: Tensor, b: Tensor) -> Tensor:
    """Where each vector meets a matrix that was picked by its id, no matrix need be copied."""
    for matrices, vectors, is_left in ((a, b.mT, True), (b, a, False)):
        gather, experts = made_by(matrices, GatherOp)
        is_static = all(isinstance(size, int) for size in experts.shape)
        if gather and experts.ndim == 3 and is_static and vectors.shape[1] == 1 and t.element.is_float:
            # Looking an id up checks it, and counts a negative one from the end.
            ids = t.builder.iota(0, experts.shape[0])[t.builder.tensors[gather.ids]]
            weights = experts if is_left else experts.mT
            return t.builder.add(GroupedMatmulOp, vectors[:, 0], weights, group_ids=ids)
    leading = _leading_axes(t, 2)
    return a.reshape(*leading, *a.shape[1:]) @ b.reshape(*leading, *b.shape[1:])


def _grouped(
    t: Translation, x: Tensor, experts: Tensor, offs: Any = None, bias: Any = None, *_: Any
) -> Tensor:
    """The rows of x are sorted by expert, and `offs` says where those of each expert end."""
    if (x.ndim, experts.ndim) != (2, 3) or bias is not None:
        raise ShapewiseError("shapewise groups only the rows of one matrix, and adds no bias")
    ids = (t.builder.iota(0, x.shape[0])[:, None] >= offs).sum(1)
    ids = np.where(ids < experts.shape[0], ids, -1)
    return t.builder.add(GroupedMatmulOp, x, experts.mT, group_ids=ids)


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
    result, mean, variance = normalized(x, range(-len(shape), 0), eps)
    result = result if gain is None else result * gain
    return [result if bias is None else result + bias, mean, 1 / np.sqrt(variance + eps)]


def _softmax(t: Translation, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return layers.plain_softmax(_with_an_axis(x), dim)


def _safe_softmax(t: Translation, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """A row of -inf gives zeros."""
    return layers.softmax(_with_an_axis(x).astype(t.element).swapaxes(dim, -1)).swapaxes(dim, -1)


def _with_an_axis(x: Tensor) -> Tensor:
    """PyTorch takes a tensor of rank 0 for a vector."""
    return x.reshape(x.shape or (1,))


def _reduction(function: Callable[..., Any]) -> Rule:
    def rule(t: Translation, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
        x = x if dtype is None else x.astype(t.element)
        return function(_with_an_axis(x), None if dim == [] else dim, keepdims=keepdim)

    return rule


def _spread(function: Callable[..., Any], power: int) -> Rule:
    """PyTorch computes it in f64. Scaling huge values down keeps their squares within f32."""

    def rule(
        t: Translation, x: Tensor, dim: Any = None, correction: Any = None, keepdim: bool = False
    ) -> Any:
        x, axes = x.astype(F32), dim or None
        scale = np.where(np.abs(x).sum(axes, keepdims=True) > 2.0**60, t.tensor(2.0**70, F32), 1)
        result = function(x / scale, axes, ddof=1 if correction is None else correction, keepdims=True)
        return result * scale * scale if power == 2 else result * scale

    return rule


def _with_mean(spread: Rule) -> Rule:
    def rule(t: Translation, x: Tensor, dim: Any = None, **options: Any) -> list[Any]:
        return [spread(t, x, dim, **options), x.mean(dim or None)]

    return rule


def _running(function: Callable[..., Any]) -> Rule:
    """PyTorch keeps a running total of f32 in f64, so small terms outlive a large one that cancels."""

    def rule(t: Translation, x: Tensor, dim: int, dtype: Any = None) -> Any:
        return function(x.astype(t.element), dim, np.float64 if t.element is F32 else None)

    return rule


def _extreme(value: Callable[..., Any], position: Callable[..., Any]) -> Rule:
    return lambda t, *arguments: [_reduction(function)(t, *arguments) for function in (value, position)]


def _sort(t: Translation, x: Any, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    x = _with_an_axis(x)
    if descending:
        # Equal values keep their order in this direction too.
        order = x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim), dim)
    else:
        order = np.argsort(x, dim)
    return np.take_along_axis(x, order, dim), order


def _top_k(
    t: Translation, x: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    rows = _with_an_axis(x).swapaxes(dim, -1)
    parts = reductions.top_k(rows, k) if largest else [part[..., :k] for part in _sort(t, rows)]
    return [part.swapaxes(dim, -1) for part in parts]


def _histogram(t: Translation, x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """It compares each element with each bin, which suits the few experts that it counts rows for."""
    if not min < max or bins > _MOST_BINS or t.element is not F32:
        raise ShapewiseError(f"shapewise counts only f32, in up to {_MOST_BINS} bins of a given range")
    x = x.reshape(-1)
    places = np.minimum(np.floor((x - min) * bins / (max - min)), bins - 1)
    return ((places == t.builder.iota(0, bins).astype(F32)[:, None]) & (x >= min) & (x <= max)).sum(1)


RULES: dict[str, Rule] = {
    "mm": _product,
    "addmm": _addmm,
    "bmm": _batched,
    "_grouped_mm transformers.grouped_mm_fallback": _grouped,
    ATTENTION: _attention,
    "native_layer_norm": _layer_norm,
    "_softmax": _softmax,
    "_safe_softmax": _safe_softmax,
    "sum sum.dim_IntList": _reduction(np.sum),
    "mean mean.dim": _reduction(np.mean),
    "max amax": _reduction(np.max),
    "min amin": _reduction(np.min),
    "any any.dim": _reduction(np.any),
    "all all.dim": _reduction(np.all),
    "argmax": _reduction(np.argmax),
    "argmin": _reduction(np.argmin),
    "max.dim": _extreme(np.max, np.argmax),
    "min.dim": _extreme(np.min, np.argmin),
    "var.correction": _spread(np.var, 2),
    "std.correction": _spread(np.std, 1),
    "var_mean.correction": _with_mean(_spread(np.var, 2)),
    "std_mean.correction": _with_mean(_spread(np.std, 1)),
    "prod prod.dim_int": _reduction(np.prod),
    "cumsum": _running(np.cumsum),
    "cumprod": _running(np.cumprod),
    "sort sort.stable": _sort,
    "topk": _top_k,
    "histc": _histogram,
}
