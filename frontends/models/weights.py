"""From a checkpoint's tensors to the packed weights that the decoder reads."""

import math
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import shapewise as sw
from shapewise.dialects.elements import F8, FLOATS, Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.panels import ceil_div
from shapewise.machine.memory import require_memory
from shapewise.models.checkpoint import Checkpoint, FileTensor, unsupported

Progress = Callable[[int, int], object]
"""Called with the layers that are ready, and their number."""

_FP8_VALUES = np.arange(256, dtype=np.uint8).view(F8.dtype).astype(np.float32)  # quicker than astype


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
    out_gain: Array | None
    mlp_gain: Array
    router: Linear | None
    """With one, the three matrices below are [experts, outputs, inputs]."""
    gate: Linear
    up: Linear
    down: Linear
    down_gain: Array | None


class ModelWeights(NamedTuple):
    embedding: sw.PackedWeights
    layers: list[Layer]
    gain: Array
    head: Linear
    cache_types: list[np.dtype]
    """For each layer."""
    nbytes: int


def pack_checkpoint(checkpoint: Checkpoint, precision: str | None, progress: Progress | None) -> ModelWeights:
    config, packer = checkpoint.config, _Packer(checkpoint, precision)
    least = sum(_least_bytes(tensor, precision) for tensor in checkpoint.tensors.values())
    require_memory(least, "the model")

    # The largest come first, while there is the most room to hold them both mapped and packed.
    # Four bits in these two cost more quality than they save bytes.
    table, outer = (config.vocabulary, config.width), precision and "int8"
    embedding = head = packer.linear("model.embed_tokens", table, outer)
    if "lm_head" in packer.left:
        head = packer.linear("lm_head", table, outer)
    layers = []
    for number in range(len(config.windows)):
        if progress:
            progress(number, len(config.windows))
        layers.append(packer.layer(number))
    gain = packer.gain("model.norm", config.width)
    if packer.left:
        stray = min(tensor.name for tensor in packer.left.values())
        raise ShapewiseError(f"tensor {stray!r} is no part of the architecture that the config names")
    types = [np.dtype(np.float16 if precision and _fits_f16(layer) else np.float32) for layer in layers]
    return ModelWeights(embedding.weights, layers, gain, head, types, packer.nbytes)


def _least_bytes(tensor: FileTensor, precision: str | None) -> int:
    is_rounded = precision and not tensor.format
    return tensor.data.size // (2 if precision == "int4" else 1) if is_rounded else tensor.data.nbytes


def _fits_f16(layer: Layer) -> bool:
    """Whether its keys and values do, for any input. The norm before them bounds the input's length."""
    width = len(layer.attention_gain)
    noise = np.random.default_rng(0).standard_normal((8, width), np.float32) * layer.attention_gain
    for (weights, bias), gain in ((layer.k, layer.k_gain), (layer.v, None)):
        # An input that is aligned with a row gives sqrt(width) times what noise does.
        usual = np.abs(sw.qmatmul(noise, weights, activations="int8") if gain is None else gain).max()
        most = usual * math.sqrt(width) + (0 if bias is None else np.abs(bias).max())
        if not (usual > 2**-8 and most < 2**14):
            return False
    return True


class _Packer:
    """Hands each tensor out once, checked against the config."""

    def __init__(self, checkpoint: Checkpoint, precision: str | None) -> None:
        self.checkpoint, self.config, self.precision = checkpoint, checkpoint.config, precision
        self.left, self.nbytes = dict(checkpoint.tensors), 0
        self._has_single_experts = any(".experts.0." in name for name in self.left)
        self._maps = set(filter(None, (_map_of(tensor.data) for tensor in self.left.values())))

    def layer(self, number: int) -> Layer:
        config, router, at = self.config, self.config.routers[number], f"model.layers.{number}."
        width = config.width
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        mlp, inner = ("mlp.experts.", router.mlp_width) if router else ("mlp.", config.mlp_width)
        experts = (router.experts,) if router else ()
        self._split(at + "self_attn.", "qkv", {"q": queries, "k": keys, "v": keys})
        self._split(at + mlp, "gate_up", {"gate": inner, "up": inner}, experts)

        def linear(name: str, *shape: int) -> Linear:
            return self.linear(at + name, shape, self.precision)

        def qk_gain(name: str, size: int) -> Array | None:
            size = config.head_size if config.qk_norm == "each head" else size
            return self.gain(at + name, size) if config.qk_norm else None

        return Layer(
            attention_gain=self.gain(at + "input_layernorm", width),
            q=linear("self_attn.q_proj", queries, width),
            k=linear("self_attn.k_proj", keys, width),
            v=linear("self_attn.v_proj", keys, width),
            q_gain=qk_gain("self_attn.q_norm", queries),
            k_gain=qk_gain("self_attn.k_norm", keys),
            out=linear("self_attn.o_proj", width, queries),
            out_gain=self.gain(at + "attention_output_norm", width) if config.norms_outputs else None,
            mlp_gain=self.gain(at + "post_attention_layernorm", width),
            # It is small, and its rounding would send tokens to other experts.
            router=self.linear(at + "mlp.gate", (*experts, width), None) if router else None,
            gate=linear(mlp + "gate_proj", *experts, inner, width),
            up=linear(mlp + "up_proj", *experts, inner, width),
            down=linear(mlp + "down_proj", *experts, width, inner),
            down_gain=self.gain(at + "mlp_output_norm", width) if config.norms_outputs else None,
        )

    def gain(self, name: str, size: int) -> Array:
        return self._vector(name, size, self.config.gain_offset)

    def linear(self, name: str, shape: tuple[int, ...], precision: str | None) -> Linear:
        tensor = self._take(name, shape)
        try:
            packed = self._packed(tensor, precision)
        except ShapewiseError as error:
            raise ShapewiseError(f"tensor {tensor.name!r}: {error.message}") from None
        self.nbytes += packed.nbytes
        for pages in self._maps:  # they count as the process's memory until they are given back
            pages.madvise(mmap.MADV_DONTNEED)
        if len(shape) == 3 or f"{name}.bias" not in self.left:
            return Linear(packed, None)
        bias = self._vector(f"{name}.bias", shape[0])
        return Linear(packed, bias if name.endswith(self.config.biases) else None)  # as transformers does

    def _packed(self, tensor: FileTensor, precision: str | None) -> sw.PackedWeights:
        if tensor.format:
            return sw.pack_weights(tensor.data, format=tensor.format)
        if tensor.scales is None or not self.checkpoint.fp8_block:
            return sw.pack_weights(tensor.data, quantize=precision)
        _, block = self.checkpoint.fp8_block
        if precision:
            floats = _FP8_VALUES[tensor.data.view(np.uint8)]
            for number, first in enumerate(range(0, tensor.shape[-1], block)):
                floats[..., first : first + block] *= tensor.scales[..., number, None]
            return sw.pack_weights(floats, quantize=precision)
        if len(tensor.shape) == 3:
            return sw.pack_weights(tensor.data, tensor.scales, block_shape=(1, block))
        return sw.pack_weights(tensor.data, tensor.scales, group_size=block)

    def _vector(self, name: str, size: int, offset: float = 0) -> Array:
        if (tensor := self._take(name, (size,))).format:
            raise unsupported(f"tensor {tensor.name!r}: the format", tensor.format, "floats for a vector")
        vector = np.asarray(tensor.data, np.float32) + offset
        vector.flags.writeable = False  # so that a call need not check it for changes
        self.nbytes += vector.nbytes
        return vector

    def _split(self, at: str, fused: str, parts: dict[str, int], experts: tuple[int, ...] = ()) -> None:
        """A file may keep the matrices that read one input as one."""
        rows = sum(parts.values())
        is_usual = any(name.endswith(f"{fused}_proj") for name in self.checkpoint.tensors)
        if is_usual and not any(f"{at}{part}_proj" in self.left for part in (fused, *parts)):
            raise self._missing(f"{at}{fused}_proj")
        for ending, shape in (("_proj", (*experts, rows, self.config.width)), ("_proj.bias", (rows,))):
            if at + fused + ending in self.left:
                whole, first = self._take(at + fused + ending, shape), 0
                for part, count in parts.items():
                    self.left[at + part + ending] = _rows(whole, np.s_[first : first + count])
                    first += count

    def _take(self, name: str, shape: tuple[int, ...]) -> FileTensor:
        if name not in self.left and len(shape) == 3 and self._has_single_experts:
            return self._stacked(name, shape)
        if (tensor := self.left.pop(name, None)) is None:
            raise self._missing(name)
        if tensor.shape != shape:
            raise ShapewiseError(
                f"tensor {tensor.name!r} is {list(tensor.shape)}, but the config implies {list(shape)}"
            )
        if tensor.data.dtype == F8.dtype and len(shape) > 1 and self.checkpoint.fp8_block:
            tensor = self._scaled(name, tensor, *self.checkpoint.fp8_block)
        elif not tensor.format and tensor.data.dtype.name not in [element.dtype_name for element in FLOATS]:
            raise unsupported(f"tensor {tensor.name!r}: the format", tensor.data.dtype.name, *FLOATS)
        if self.checkpoint.turns_neighbours and (".q_proj" in name or ".k_proj" in name):
            pairs = np.arange(shape[0]).reshape(-1, self.config.head_size // 2, 2)
            return _rows(tensor, pairs.transpose(0, 2, 1).ravel())
        return tensor

    def _missing(self, name: str) -> ShapewiseError:
        return ShapewiseError(f"tensor {self.checkpoint.names.in_file(name)!r} is missing")

    def _stacked(self, name: str, shape: tuple[int, ...]) -> FileTensor:
        """Experts that each have a tensor of their own."""
        each = [self._take(name.replace(".experts.", f".experts.{n}."), shape[1:]) for n in range(shape[0])]
        if len({tensor.data.dtype for tensor in each}) > 1:
            raise ShapewiseError(f"the experts beside {each[0].name!r} are not all of its type")
        scales = None if each[0].scales is None else np.array([tensor.scales for tensor in each])
        return each[0]._replace(data=np.stack([tensor.data for tensor in each]), shape=shape, scales=scales)

    def _scaled(self, name: str, tensor: FileTensor, outputs: int, inputs: int) -> FileTensor:
        if tensor.scales is not None:
            return tensor
        *experts, rows, depth = tensor.shape
        own = f"{name}_scale_inv" if experts else f"{name}.weight_scale_inv"
        if own not in self.left:
            raise ShapewiseError(f"tensor {tensor.name!r} is FP8, but its weight_scale_inv is missing")
        scales = self._take(own, (*experts, ceil_div(rows, outputs), ceil_div(depth, inputs))).data
        return tensor._replace(scales=scales[..., np.arange(rows) // outputs, :].astype(np.float32))


def _rows(tensor: FileTensor, outputs: slice | Array) -> FileTensor:
    """Some outputs of a matrix, of each expert, or of a bias."""
    index = (slice(None), outputs) if len(tensor.shape) == 3 else (outputs,)
    data = tensor.data[index]
    shape = data.shape[: len(index)] + tensor.shape[len(index) :]
    return tensor._replace(
        data=data, shape=shape, scales=None if tensor.scales is None else tensor.scales[index]
    )


def _map_of(view: Any) -> mmap.mmap | None:
    while isinstance(view, np.ndarray):
        view = view.base
    return view if isinstance(view, mmap.mmap) else None
