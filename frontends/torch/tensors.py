"""Calling shapewise from PyTorch: on tensors in place, under the model's policy, and without gradients."""

import ctypes
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np
from numpy.lib.stride_tricks import as_strided

import torch
from shapewise.dialects.elements import BF16, Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.passes.planning.policies import PolicySpec, load_policy
from shapewise.runtime.calls.settings import CHOICES
from shapewise.torch.threads import thread_limit
from torch.autograd import forward_ad

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class ModelPolicy:
    """Loaded once for all the layers. It is saved as it was named, since a file's rules cannot be pickled."""

    def __init__(self, spec: PolicySpec) -> None:
        self.spec = spec
        self.loaded = None if spec is None else load_policy(spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelPolicy, (self.spec,)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call it under this policy and within PyTorch's limit on threads."""
        # The tangents of forward-mode AD flow even under `no_grad`.
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise ShapewiseError(
                "shapewise's kernels are for inference only; for forward-mode AD, use the original model"
            )
        before = CHOICES.set((self.loaded, thread_limit()))
        try:
            return function(*arguments)
        finally:
            CHOICES.reset(before)


AMBIENT = ModelPolicy(None)


def _has_tangent(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None


def as_array(tensor: torch.Tensor) -> Array:
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    try:
        if tensor.dtype is torch.bfloat16:
            # NumPy has no bfloat16 that PyTorch knows of, so the bits cross as integers.
            return tensor.view(torch.int16).numpy().view(BF16.dtype)
        return tensor.numpy()
    except (TypeError, RuntimeError) as error:
        raise ShapewiseError(f"shapewise takes dense float tensors on the CPU: {error}") from None


def borrowed_array(tensor: torch.Tensor) -> Array:
    """Valid only while the tensor lives. Unlike `numpy()`, it leaves the tensor resizable."""
    return _array_at(tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


@lru_cache(4096)
def _array_at(address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Array:
    """It owns nothing, so it serves whichever tensor lies there next."""
    like = as_array(torch.empty(0, dtype=dtype, device="cpu"))
    if 0 in shape:
        return np.empty(shape, like.dtype)
    if not address:
        raise ShapewiseError(f"a tensor of shape {list(shape)} has no memory")
    memory = np.frombuffer(memoryview((ctypes.c_char * like.itemsize).from_address(address)), like.dtype)
    return as_strided(memory, shape, [stride * like.itemsize for stride in strides], writeable=False)


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == BF16.dtype:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def autocast(tensor: torch.Tensor) -> torch.Tensor:
    """In the type that `torch.autocast`, if it is on, gives the operands and the result of a product."""
    return tensor.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else tensor


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[[], torch.Tensor], *sources: torch.Tensor | None) -> torch.Tensor:
        # Detached, because autograd forbids in-place updates of a view that a Function returns.
        return compute().detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise ShapewiseError(
            "an accelerated model is for inference only; call backward on the original model"
        )


def forward_only(
    compute: Callable[[], torch.Tensor], policy: ModelPolicy, *sources: torch.Tensor | None
) -> torch.Tensor:
    """Tie the result to its sources, so that `backward` fails instead of leaving their gradients out."""
    if torch.compiler.is_dynamo_compiling():
        # torch.compile must call shapewise, not trace its NumPy.
        return torch.compiler.disable(_run)(compute, policy, sources)
    return _run(compute, policy, sources)


def _run(
    compute: Callable[[], torch.Tensor], policy: ModelPolicy, sources: tuple[torch.Tensor | None, ...]
) -> torch.Tensor:
    if torch._C._is_tracing():
        raise ShapewiseError(
            "a trace would record shapewise's results as constants; trace the original model"
        )
    if torch.is_grad_enabled():
        return policy.run(_ForwardOnly.apply, compute, *sources)
    return policy.run(lambda *_: compute(), *sources)
