"""Linear layers that multiply through shapewise.

A layer is converted by changing its class, so its hooks, and every reference to it, stay valid.
"""

import warnings
from typing import Any

import numpy as np

import shapewise as sw
import torch
from shapewise.dialects.errors import ShapewiseError
from shapewise.torch.tensors import AMBIENT, ModelPolicy, as_array, as_tensor, autocast, forward_only
from torch import nn
from torch.utils._pytree import tree_map_only


class OurLayer(nn.Module):
    sw_policy: ModelPolicy = AMBIENT


class SharedLinear(OurLayer, nn.Linear):
    """Reads its float weights where they are, so ties and later updates hold."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _shared_product(input, self.weight, self.bias, self.sw_policy, transposed=True)


class SharedConv1D(OurLayer):
    """The same for the Conv1D of transformers, a linear layer whose weights are `[K, N]`."""

    weight: torch.Tensor
    bias: torch.Tensor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _shared_product(x, self.weight, self.bias, self.sw_policy, transposed=False)


def _shared_product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, policy: ModelPolicy, transposed: bool
) -> torch.Tensor:
    if x.dtype is not weight.dtype and torch.is_autocast_enabled("cpu"):
        x = x.to(weight.dtype)

    def compute() -> torch.Tensor:
        b = as_array(weight).T if transposed else as_array(weight)
        return as_tensor(sw.matmul(as_array(x), b, None if bias is None else as_array(bias)))

    return autocast(forward_only(compute, policy, x, weight, bias))


class PackedLinear(OurLayer):
    """Holds its weights only as packed integers."""

    bias: torch.Tensor | None
    packed: sw.PackedWeights
    scheme: str
    transposed: bool
    """Whether the float weights were `[N, K]`, as in `nn.Linear`."""
    remnant: torch.Tensor
    """An empty parameter in their place, which follows `to` and `requires_grad_` as they would."""

    @classmethod
    def convert(cls, layer: Any, scheme: str) -> None:
        weight, transposed = layer.weight, isinstance(layer, nn.Linear)
        layer.packed = sw.pack_weights(as_array(weight if transposed else weight.T), quantize=scheme)
        layer.scheme, layer.transposed = scheme, transposed
        layer.remnant = nn.Parameter(weight.new_empty(0), weight.requires_grad)
        del layer.weight
        layer.__class__ = cls

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # Not as attributes: a module finds those slowly, and decoding comes here hundreds of times a token.
        bias, remnant = self._parameters["bias"], self._parameters["remnant"]

        def compute() -> torch.Tensor:
            return as_tensor(
                sw.qmatmul(as_array(input), self.packed, None if bias is None else as_array(bias))
            )

        return autocast(forward_only(compute, self.sw_policy, input, remnant, bias))

    @property
    def weight(self) -> torch.Tensor:
        """For models that look at a layer's weights, most often only for their dtype."""
        return _PackedWeight(self)

    def dequantize(self) -> torch.Tensor:
        weight = as_tensor(sw.qmatmul(np.eye(self.packed.shape[1], dtype=np.float32), self.packed))
        return (weight.T if self.transposed else weight).to(self.remnant.dtype).contiguous()

    def extra_repr(self) -> str:
        columns, depth = self.packed.shape
        return f"in_features={depth}, out_features={columns}, weights={self.scheme}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """A checkpoint holds the rounded weights as floats, so that the stock model loads it."""
        destination[prefix + "weight"] = self.dequantize()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[prefix + "remnant"]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        if prefix + "weight" in state_dict:
            raise ShapewiseError(f"{prefix}weight is packed; load the checkpoint before calling accelerate")
        super()._load_from_state_dict(state_dict, prefix, *others)


class _PackedWeight(torch.Tensor):
    """Has the shape and dtype of the float weights, and unpacks them only if it is computed with."""

    layer: PackedLinear

    def __new__(cls, layer: PackedLinear) -> "_PackedWeight":
        shape = layer.packed.shape if layer.transposed else layer.packed.shape[::-1]
        weight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=layer.remnant.dtype)
        weight.layer = layer
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise ShapewiseError("packed weights cannot be changed; change them before calling accelerate")
        warnings.warn(
            "the weights of a quantized layer are read directly, which unpacks them each time and is slow",
            stacklevel=2,
        )
        args, kwargs = tree_map_only(cls, lambda weight: weight.layer.dequantize(), (args, kwargs or {}))
        return func(*args, **kwargs)
