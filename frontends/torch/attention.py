"""The attention function that transformers calls, in the conventions of the one that it replaces."""

import warnings
from typing import Any

import shapewise as sw
import torch
from shapewise.dialects.errors import ShapewiseError
from shapewise.torch.tensors import AMBIENT, FLOATS, as_array, as_tensor, autocast, forward_only
from torch import nn

UNSUPPORTED = {
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
}
"""Arguments that change the result and that `sw.attention` has no form for."""


def in_place_of_sdpa(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """With no mask, the module says whether it is causal.

    A prefill then stands at the upper left, even in a static cache that is longer than it,
    and a single query sees every key.
    """
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = causal and attention_mask is None and query.shape[2] > 1
    return _attend(module, query, key, value, attention_mask, "upper_left" if causal else None, options), None


def in_place_of_eager(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The mask alone says what is hidden. It is added to the scores, even if it holds integers."""
    if attention_mask is not None and attention_mask.dtype not in (torch.bool, *FLOATS):
        attention_mask = attention_mask.float()
    return _attend(module, query, key, value, attention_mask, None, options), None


def _attend(
    module: nn.Module,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    causal: str | None,
    options: dict[str, Any],
) -> torch.Tensor:
    """From `[B, H, L, D]` to `[B, L, H, D]`. A sliding window is in the mask already."""
    _check(options)
    if (bias := options.get("position_bias")) is not None:
        if mask is None:
            mask = bias
        else:
            mask = bias.where(mask, -torch.inf) if mask.dtype is torch.bool else bias + mask
    q, k, v = map(autocast, (q, k, v))
    if q.shape[0] != k.shape[0]:
        # Learned queries come once for the whole batch.
        q, k, v = (x.expand(max(q.shape[0], k.shape[0]), -1, -1, -1) for x in (q, k, v))

    def compute() -> torch.Tensor:
        result = sw.attention(
            as_array(q),
            as_array(k),
            as_array(v),
            None if mask is None else as_array(mask),
            causal=causal,
            scale=options.get("scaling"),
            softcap=options.get("softcap"),
        )
        return as_tensor(result).transpose(1, 2).contiguous()

    return forward_only(compute, getattr(module, "sw_policy", AMBIENT), q, k, v, mask)


def _check(options: dict[str, Any]) -> None:
    if options.get("dropout"):
        raise ShapewiseError(
            "an accelerated model is for inference only, so it has no dropout; call model.eval()"
        )
    for name, feature in UNSUPPORTED.items():
        if options.get(name) is not None:
            raise ShapewiseError(f"shapewise has no {feature}, which the argument {name!r} asks for")
    if options.get("output_attentions"):
        warnings.warn(
            "shapewise never stores attention weights, so output_attentions gives none", stacklevel=2
        )
