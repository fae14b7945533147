"""Ops that make tensors, rearrange them or pick from them."""

from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

import torch
from shapewise.dialects.elements import I32, I64
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Dim
from shapewise.graph import Size, Tensor
from shapewise.torch.compiler.nodes import fake
from shapewise.torch.compiler.translation import Rule, Translation
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

aten = torch.ops.aten


def _reshaped(t: Translation, x: Tensor, *arguments: Any) -> Tensor:
    return x.reshape(t.shape)


def _along(x: Tensor, axis: int, item: Any) -> Tensor:
    return x[(*[slice(None)] * (axis % max(x.ndim, 1)), item)]


def _slice(t: Translation, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    if (length := t.shape[dim]) == x.shape[dim]:
        return x
    first = 0 if length == 0 or start in (None, 0) else t.size(_position(t, dim))
    return _along(x, dim, slice(first, first + (length - 1) * step + 1 if length != 0 else 0, step))


def _position(t: Translation, dim: int) -> Any:
    """The op's third argument, from the start of the axis. Dynamo guards each comparison of dynamic sizes."""
    x, _, at = map(fake, t.node.args[:3])
    if free_unbacked_symbols([x.shape[dim], at]):
        raise ShapewiseError("its position depends on the contents of a tensor")
    return at if at >= 0 else at + x.shape[dim] if at + x.shape[dim] >= 0 else 0


def _split(t: Translation, x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    lengths = [t.size(part.shape[dim]) for part in fake(t.node)]
    return [_along(x, dim, slice(end - n, end)) for n, end in zip(lengths, accumulate(lengths))]


def _concatenate(t: Translation, tensors: list[Tensor], dim: int = 0) -> Any:
    # PyTorch lets an empty vector stand beside tensors of any rank.
    parts = [x for x in tensors if x.shape != (0,)] or tensors
    return np.concatenate([x.astype(t.element) for x in parts], dim)


def _unwrapped(ids: Tensor, size: Dim) -> Any:
    """Only plain indexing counts a negative id from the end. For the other ops it is out of range."""
    return np.where(ids < 0, size, ids)


def _select_by(t: Translation, x: Tensor, dim: int, ids: Tensor) -> Tensor:
    return _along(x := x.reshape(x.shape or (1,)), dim, _unwrapped(ids, x.shape[dim]))


def _gather(t: Translation, x: Tensor, dim: int, ids: Tensor, sparse_grad: bool = False) -> Any:
    if not x.ndim or x.ndim != ids.ndim:
        raise ShapewiseError("shapewise gathers only with ids of the tensor's own rank, above 0")
    x = x[tuple(slice(None if axis == dim % x.ndim else n) for axis, n in enumerate(ids.shape))]
    return np.take_along_axis(x, _unwrapped(ids, x.shape[dim]), dim)


def _index(t: Translation, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    if any(ids is not None and ids.element not in (I32, I64) for ids in indices):
        raise ShapewiseError("the shape of what a mask selects depends on its contents")
    return x[tuple(slice(None) if ids is None else ids for ids in indices)]


def _filled(value: Any, t: Translation, *arguments: Any, **options: Any) -> Any:
    return np.broadcast_to(t.tensor(value, t.element), t.shape)


def _full(t: Translation, *arguments: Any, **options: Any) -> Any:
    return _filled(arguments[-1], t)


def _arange(t: Translation, *bounds: Any, **options: Any) -> Tensor:
    if not all(isinstance(bound, int | Size) for bound in bounds):
        raise ShapewiseError("PyTorch counts in f64 between bounds that are floats")
    counted = t.builder.iota(0, t.shape[0])
    counted = counted * bounds[2] if len(bounds) == 3 else counted
    return counted + bounds[0] if len(bounds) > 1 else counted


_RESHAPES = (
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.detach.default),
    *(aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)
_FULL = (aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)

RULES: dict[Any, Rule] = {
    **dict.fromkeys(_RESHAPES, _reshaped),
    aten.t.default: lambda t, x: x.T,
    aten.transpose.int: lambda t, x, a, b: x.swapaxes(a, b),
    aten.permute.default: lambda t, x, dims: x.transpose(dims),
    aten.expand.default: lambda t, x, size, implicit=False: np.broadcast_to(x, t.shape),
    aten.slice.Tensor: _slice,
    aten.select.int: lambda t, x, dim, index: _along(x, dim, t.size(_position(t, dim))),
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: lambda t, x, dim=0: [_along(x, dim, at) for at in range(len(fake(t.node)))],
    aten.cat.default: _concatenate,
    aten.flip.default: lambda t, x, dims: np.flip(x, dims),
    aten.embedding.default: lambda t, table, ids, *for_gradients: _select_by(t, table, 0, ids),
    aten.index_select.default: _select_by,
    aten.gather.default: _gather,
    aten.index.Tensor: _index,
    **dict.fromkeys((aten.arange.default, aten.arange.start, aten.arange.start_step), _arange),
    **{op.default: _full for op in _FULL},
    **{op.default: partial(_filled, 0) for op in (aten.zeros, aten.zeros_like, aten.new_zeros)},
    **{op.default: partial(_filled, 1) for op in (aten.ones, aten.ones_like, aten.new_ones)},
}
