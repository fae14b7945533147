"""From a checkpoint's tensors to the packed weights that the decoder reads."""

import mmap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import shapewise as sw
from shapewise.dialects.elements import FLOATS, Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.machine.memory import require_memory
from shapewise.models.checkpoint import Checkpoint, Stored, unsupported

Progress = Callable[[int, int], object]
"""Called with the layers that are ready, and their number."""

_LEAST_BYTES = {"int8": 1, "int4": 0.5}


class Linear(NamedTuple):
    weights: sw.PackedWeights
    bias: Array | None


class Layer(NamedTuple):
    attention_gain: Array
    q: Linear
    k: Linear
    v: Linear
    q_gain: Array | None
    k_gain: Array | None
    out: Linear
    mlp_gain: Array
    gate: Linear
    up: Linear
    down: Linear


class Weights(NamedTuple):
    embedding: sw.PackedWeights
    layers: list[Layer]
    gain: Array
    head: Linear

    @property
    def nbytes(self) -> int:
        return sum({id(leaf): leaf.nbytes for leaf in _leaves(self)}.values())


def _leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list):
        for branch in tree:
            yield from _leaves(branch)
    elif tree is not None:
        yield tree


def pack_checkpoint(
    checkpoint: Checkpoint, precision: str | None, progress: Progress | None = None
) -> Weights:
    config, tensors = checkpoint.config, _Tensors(checkpoint.tensors)
    require_memory(sum(_least_bytes(t, precision) for t in checkpoint.tensors.values()), "the model")
    width, head_size = config.width, config.head_size
    # Four bits in the embedding and the head cost more quality than they save bytes.
    outer = precision and "int8"

    def layer(number: int) -> Layer:
        def linear(name: str, outputs: int, inputs: int) -> Linear:
            return tensors.linear(f"model.layers.{number}.{name}", (outputs, inputs), precision)

        def gain(name: str, size: int) -> Array:
            return tensors.vector(f"model.layers.{number}.{name}.weight", size)

        if progress:
            progress(number, len(config.windows))
        return Layer(
            attention_gain=gain("input_layernorm", width),
            q=linear("self_attn.q_proj", config.heads * head_size, width),
            k=linear("self_attn.k_proj", config.kv_heads * head_size, width),
            v=linear("self_attn.v_proj", config.kv_heads * head_size, width),
            q_gain=gain("self_attn.q_norm", head_size) if config.norms_heads else None,
            k_gain=gain("self_attn.k_norm", head_size) if config.norms_heads else None,
            out=linear("self_attn.o_proj", width, config.heads * head_size),
            mlp_gain=gain("post_attention_layernorm", width),
            gate=linear("mlp.gate_proj", config.mlp_width, width),
            up=linear("mlp.up_proj", config.mlp_width, width),
            down=linear("mlp.down_proj", width, config.mlp_width),
        )

    # The largest come first, while there is the most room to hold them both mapped and packed.
    embedding = head = tensors.linear("model.embed_tokens", (config.vocabulary, width), outer)
    if "lm_head.weight" in checkpoint.tensors:
        head = tensors.linear("lm_head", (config.vocabulary, width), outer)
    layers = [layer(number) for number in range(len(config.windows))]
    weights = Weights(embedding.weights, layers, tensors.vector("model.norm.weight", width), head)
    if tensors.left:
        raise ShapewiseError(
            f"tensor {min(tensors.left)!r} is no part of the architecture that the config names"
        )
    return weights


def _least_bytes(tensor: Stored, precision: str | None) -> int:
    return (
        int(tensor.data.size * _LEAST_BYTES[precision])
        if precision and not tensor.format
        else tensor.data.nbytes
    )


class _Tensors:
    """Hands each tensor out once, checked against the config."""

    def __init__(self, tensors: dict[str, Stored]) -> None:
        self.left = dict(tensors)

    def vector(self, name: str, size: int) -> Array:
        tensor, data = self._take(name, (size,))
        if tensor.format:
            raise unsupported(f"tensor {name!r}: the format", tensor.format, "floats for a vector")
        return np.array(data, np.float32)

    def linear(self, name: str, shape: tuple[int, int], precision: str | None) -> Linear:
        tensor, data = self._take(f"{name}.weight", shape)
        try:
            if tensor.format:
                packed = sw.pack_weights(data, format=tensor.format)
            else:
                packed = sw.pack_weights(data, quantize=precision)
        except ShapewiseError as error:
            raise ShapewiseError(f"tensor '{name}.weight': {error.message}") from None
        _release(tensor.data)
        return Linear(packed, self.vector(f"{name}.bias", shape[0]) if f"{name}.bias" in self.left else None)

    def _take(self, name: str, shape: tuple[int, ...]) -> tuple[Stored, Array]:
        if (tensor := self.left.pop(name, None)) is None:
            raise ShapewiseError(f"tensor {name!r} is missing")
        if tensor.shape != shape:
            raise ShapewiseError(
                f"tensor {name!r} is {list(tensor.shape)}, but the config implies {list(shape)}"
            )
        if not tensor.format and tensor.data.dtype.name not in [element.dtype_name for element in FLOATS]:
            raise unsupported(f"tensor {name!r}: the format", tensor.data.dtype.name, *FLOATS)
        return tensor, tensor.data if tensor.rows is None else tensor.data[tensor.rows]


def _release(view: Any) -> None:
    """Pages of a mapped file count as the process's memory until they are given back."""
    while isinstance(view, np.ndarray):
        view = view.base
    if isinstance(view, mmap.mmap):
        view.madvise(mmap.MADV_DONTNEED)
