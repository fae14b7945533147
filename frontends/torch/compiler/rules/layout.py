"""Ops that make tensors, rearrange them or pick from them."""

from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from shapewise.dialects.elements import I32, I64
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Dim
from shapewise.graph import Size, Tensor
from shapewise.graph.channels import windows
from shapewise.graph.shapes import pad
from shapewise.torch.compiler.nodes import fake, is_item, name_of
from shapewise.torch.compiler.translation import Rule, Translation
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols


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


def _pad(t: Translation, x: Tensor, widths: list[Dim], value: Any = 0) -> Any:
    """The widths are pairs, from the last axis backward. A negative one crops."""
    given = [fake(width) for width in t.node.args[1]]  # type: ignore[union-attr]
    if free_unbacked_symbols(given):
        raise ShapewiseError("its widths depend on the contents of a tensor")
    added = [t.size(width) if width > 0 else 0 for width in given]
    pairs = [(0, 0)] * (x.ndim - len(added) // 2) + list(zip(added[::2], added[1::2]))[::-1]
    x = pad(x, pairs, constant_values=t.tensor(value, t.element))
    for number, (more, width) in enumerate(zip(added[::2], widths[::2]), 1):
        x = _along(x, -number, slice(more - width, more - width + t.shape[-number]))
    return x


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


def _permuted(t: Translation, x: Tensor, dim: int, ids: Tensor, source: Tensor) -> Any:
    """`index_copy`. Ids that a sort gave name each place once, so their own order undoes them."""
    given: Any = t.node.args[2]
    is_order = (
        is_item(given) and given.args[1] == 1 and name_of(given.args[0].target) in ("sort", "sort.stable")
    )
    if not is_order or not x.ndim or ids.shape != (x.shape[dim],):
        raise ShapewiseError("shapewise scatters only to undo a sort")
    return np.take(source, np.argsort(ids.astype(I32)), dim)


def _filled(value: Any, t: Translation, *arguments: Any, **options: Any) -> Any:
    return np.broadcast_to(t.tensor(value, t.element), t.shape)


def _arange(t: Translation, *bounds: Any, **options: Any) -> Tensor:
    if not all(isinstance(bound, int | Size) for bound in bounds):
        raise ShapewiseError("PyTorch counts in f64 between bounds that are floats")
    counted = t.builder.iota(0, t.shape[0])
    counted = counted * bounds[2] if len(bounds) == 3 else counted
    return counted + bounds[0] if len(bounds) > 1 else counted


RULES: dict[str, Rule] = {
    "view _unsafe_view alias detach unsqueeze squeeze squeeze.dim squeeze.dims": lambda t, x, *sizes: x,
    "t": lambda t, x: x.T,
    "transpose.int": lambda t, x, a, b: x.swapaxes(a, b),
    "permute": lambda t, x, dims: x.transpose(dims),
    "expand": lambda t, x, size, implicit=False: np.broadcast_to(x, t.shape),
    "slice.Tensor": _slice,
    "select.int": lambda t, x, dim, index: _along(x, dim, t.size(_position(t, dim))),
    "split.Tensor split_with_sizes": _split,
    "unbind.int": lambda t, x, dim=0: [_along(x, dim, at) for at in range(len(fake(t.node)))],
    "cat": _concatenate,
    "constant_pad_nd": _pad,
    "roll": lambda t, x, shifts, dims=None: np.roll(x, shifts, dims or None) if x.size != 0 else x,
    "diagonal": lambda t, x, offset=0, dim1=0, dim2=1: np.diagonal(x, offset, dim1, dim2),
    "unfold": lambda t, x, dim, size, step: windows(
        x.reshape(x.shape or (1,)), dim % (x.ndim or 1), size, step
    ),
    "flip": lambda t, x, dims: np.flip(x, dims),
    "embedding": lambda t, table, ids, *for_gradients: _select_by(t, table, 0, ids),
    "index_select": _select_by,
    "gather": _gather,
    "index.Tensor": _index,
    "index_copy": _permuted,
    "arange arange.start arange.start_step": _arange,
    "full full_like new_full scalar_tensor": lambda t, *arguments, **options: _filled(arguments[-1], t),
    "zeros zeros_like new_zeros empty_like new_empty": partial(_filled, 0),
    "ones ones_like new_ones": partial(_filled, 1),
}
