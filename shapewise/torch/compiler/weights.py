"""Packed copies of parameters, shared by all graphs and dropped as soon as the parameter is written to.

A tensor's version counter misses writes through `.data`. So its storage is marked copy-on-write
instead: any write by PyTorch clears that mark, and copies nothing, since no one else holds the memory.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import fx, nn

from shapewise.api.packing import PackedWeights, pack_weights
from shapewise.torch.compiler.nodes import fake
from shapewise.torch.tensors import as_array

aten = torch.ops.aten
_COPIES: WeakKeyDictionary[torch.UntypedStorage, dict[Any, PackedWeights]] = WeakKeyDictionary()


class Matrix(NamedTuple):
    """An input of the graph that is a product's second operand."""

    node: fx.Node
    is_transposed: bool
    """Whether it is `[N, K]`, as in `nn.Linear`."""


def matrix_of(product: fx.Node) -> Matrix | None:
    if product.target not in (aten.mm.default, aten.addmm.default):
        return None
    operand: Any = product.args[-1]
    source = operand.args[0] if operand.target is aten.t.default else operand
    is_fixed = source.op == "placeholder" and all(isinstance(size, int) for size in fake(source).shape)
    return Matrix(source, source is not operand) if is_fixed else None


def packed(weight: torch.Tensor, is_transposed: bool) -> PackedWeights | None:
    """None for a tensor that must be read in place: no parameter, or one whose writes cannot be seen."""
    # A storage is not resizable if its memory is foreign, or if NumPy has been given a view of it.
    if not isinstance(weight, nn.Parameter) or not (storage := weight.untyped_storage()).resizable():
        return None
    if not torch._C._is_cow_tensor(weight) or storage not in _COPIES:  # type: ignore[attr-defined]
        if storage.is_shared():
            return None
        _COPIES[storage] = {}
        torch._lazy_clone(weight.detach())
    copies = _COPIES[storage]
    key = (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, is_transposed)
    if key not in copies:
        values = as_array(weight.detach().clone())
        copies[key] = pack_weights(values if is_transposed else values.T)
    return copies[key]
