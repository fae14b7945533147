"""Parts of a transformer, as a user would write them, for the grid `layer`."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

import shapewise as sw
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Tensor
from shapewise.machine.memory import require_memory


def _times(x: Any, weights: Any) -> Any:
    return x @ weights if isinstance(weights, Tensor) else sw.qmatmul(x, weights)


def norm(x: Any, residual: Any, gain: Any) -> Any:
    return sw.rms_norm(x + residual, gain)


def qkv(x: Any, gain: Any, q: Any, k: Any, v: Any) -> Any:
    h = sw.rms_norm(x, gain)
    return _times(h, q), _times(h, k), _times(h, v)


def gated_mlp(x: Any, gain: Any, gate: Any, up: Any, down: Any) -> Any:
    h = sw.rms_norm(x, gain)
    return x + _times(sw.silu(_times(h, gate)) * _times(h, up), down)


def gelu_mlp(x: Any, up: Any, down: Any, gain: Any, bias: Any) -> Any:
    return sw.layer_norm(x + _times(sw.gelu(_times(x, up)), down), gain, bias)


LAYERS: dict[str, Callable[..., Any]] = {layer.__name__: layer for layer in (norm, qkv, gated_mlp, gelu_mlp)}
_QUANTIZE = {"f32": None, "i8": "int8", "i4": "int4"}


def layer_text(kind: str, rows: int, width: int, weights: str) -> str:
    """The hidden width is three times `width`, and keys and values have a quarter of it."""
    if weights not in _QUANTIZE:
        raise ShapewiseError(f"a layer's weights are {', '.join(_QUANTIZE)}, not {weights}")
    require_memory(4 * width * (rows + 9 * width), "the layer")
    hidden, narrow = 3 * width, -(-width // 4)
    shapes = {"x": (rows, width), "residual": (rows, width), "gain": (width,), "bias": (width,)}
    matrices = {"q": (width, width), "k": (width, narrow), "v": (width, narrow)}
    matrices |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}

    def argument(name: str) -> Any:
        if name in matrices and (quantize := _QUANTIZE[weights]):
            return sw.pack_weights(np.zeros(matrices[name][::-1], np.float32), quantize=quantize)
        return np.zeros((shapes | matrices)[name], np.float32)

    return str(sw.jit(layer := LAYERS[kind]).ir(*map(argument, inspect.signature(layer).parameters)))
