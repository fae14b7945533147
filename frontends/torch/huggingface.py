"""Switching the attention of a transformers model to shapewise, wherever that keeps its meaning."""

import ast
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import transformers

from shapewise.torch import attention
from shapewise.torch.tensors import FLOATS
from torch import nn

_REPLACEMENTS = {
    "sdpa": ("shapewise", attention.in_place_of_sdpa),
    "eager": ("shapewise_masked", attention.in_place_of_eager),
}
_UNDERSTOOD = {
    *("query", "key", "value", "attention_mask", "scaling", "is_causal", "softcap", "position_bias"),
    *("dropout", "output_attentions"),
    # These are for flash attention, which takes no mask. For us the mask says the same.
    *("sliding_window", "position_ids", "deterministic"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
}
_OTHER_KERNELS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")


for _name, _function in _REPLACEMENTS.values():
    # On import, which unpickling a `_SwitchedConfig` brings about in a new process too.
    transformers.AttentionInterface.register(_name, _function)


class _SwitchedConfig:
    """The model's config as one attention module sees it: the same, but for naming our function.

    The rest of transformers still sees the stock name, for which it makes masks and batches requests.
    """

    def __init__(self, config: Any) -> None:
        self._stock, self._replaced = config, config._attn_implementation

    @property
    def _attn_implementation(self) -> str:
        current = self._stock._attn_implementation
        # Continuous batching renames "eager". A user who asks for another implementation gets it.
        return (
            _REPLACEMENTS[self._replaced][0] if current.removeprefix("paged|") == self._replaced else current
        )

    def __getattr__(self, name: str) -> Any:
        if name == "_stock" or name.startswith("__"):
            # Copying and unpickling look for their hooks before there is a `_stock`.
            raise AttributeError(name)
        return getattr(self._stock, name)


def switch_attention(model: nn.Module) -> Iterator[tuple[str, str | None]]:
    """Yield the name of each module that uses the attention interface, with the reason if it is skipped."""
    modules = dict(model.named_modules())
    for name, module in modules.items():
        if _uses_interface(module):
            config = getattr(module, "config", None)
            config = config._stock if isinstance(config, _SwitchedConfig) else config
            if not (reason := _obstacle(module, config, _owner(name, modules))):
                module.config = _SwitchedConfig(config)
            yield name, reason


def _uses_interface(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def _owner(name: str, modules: dict[str, nn.Module]) -> nn.Module | None:
    """The nearest transformers model around a module."""
    while name:
        name = name.rpartition(".")[0]
        if isinstance(modules.get(name), transformers.PreTrainedModel):
            return modules[name]
    return None


def _obstacle(module: nn.Module, config: Any, owner: nn.Module | None) -> str | None:
    current = getattr(config, "_attn_implementation", None)
    if current not in _REPLACEMENTS:
        return f"its attention implementation is {current!r}, not 'sdpa' or 'eager'"
    if getattr(config, "output_attentions", False):
        return "its config asks for the attention weights, which shapewise never stores"
    for parameter in module.parameters():
        if parameter.is_floating_point() and (not parameter.is_cpu or parameter.dtype not in FLOATS):
            return f"it runs in {parameter.dtype} on {parameter.device}"
    if reason := _obstacle_in_source(inspect.unwrap(type(module).forward).__module__):
        return reason
    if current == "eager" and not any(getattr(owner, flag, False) for flag in _OTHER_KERNELS):
        return "the model is only known to work with its own eager attention"
    return None


@functools.cache
def _obstacle_in_source(module_name: str) -> str | None:
    """What a model asks of its attention function shows only in its code, which transformers also reads."""
    try:
        source = inspect.getsource(sys.modules[module_name])
    except (KeyError, OSError, TypeError):
        return "its source cannot be read, to see what it asks of attention"
    for call in ast.walk(ast.parse(source)):
        if isinstance(call, ast.Call) and getattr(call.func, "id", "") == "attention_interface":
            for name in (keyword.arg for keyword in call.keywords):
                if name and name not in _UNDERSTOOD:
                    return f"it uses {attention.UNSUPPORTED.get(name, f'the unknown option {name!r}')}"
            if len(call.args) > 5:
                return "it passes options to attention by position"
    if re.search(r"_attn_implementation\s+(==|!=|in|not in)\s.*\"sdpa\"", source):
        return "the model acts on the name of its attention implementation"
    return None
