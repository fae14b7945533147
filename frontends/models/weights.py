"""From a checkpoint's tensors to the packed weights that the decoder reads."""

import math
import mmap
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

import shapewise as sw
from shapewise.dialects.elements import F8, FLOATS, Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.panels import ceil_div
from shapewise.machine.memory import require_memory
from shapewise.models.checkpoint import Checkpoint, FileTensor, Recurrence, unsupported

Progress = Callable[[int, int], object]
"""Called with the layers that are ready, and their number."""

_FP8_VALUES = np.arange(256, dtype=np.uint8).view(F8.dtype).astype(np.float32)  # quicker than astype


class Linear(NamedTuple):
    weights: sw.PackedWeights
    bias: Array | None


class Attention(NamedTuple):
    q: Linear
    k: Linear
    v: Linear
    q_gain: Array | None
    k_gain: Array | None
    sinks: Array | None
    gate: Linear | None
    out: Linear


class DeltaRule(NamedTuple):
    qkv: Linear
    taps: Array
    """[taps, channels], the earliest token's first."""
    rate: Linear
    """How much of its error a head corrects."""
    interval: Linear
    """How much time a token takes, for each head."""
    log_decay: Array
    """Of each head's state, in a unit of that time."""
    gain: Array
    gate: Linear
    out: Linear


class Layer(NamedTuple):
    attention_gain: Array
    attention: Attention | DeltaRule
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
    """For each layer that has attention."""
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
    types = [
        np.dtype(np.float16 if precision and _fits_f16(layer.attention, layer.attention_gain) else np.float32)
        for layer in layers
        if isinstance(layer.attention, Attention)
    ]
    return ModelWeights(embedding.weights, layers, gain, head, types, packer.nbytes)


def _least_bytes(tensor: FileTensor, precision: str | None) -> int:
    is_rounded = precision and not tensor.format
    return tensor.data.size // (2 if precision == "int4" else 1) if is_rounded else tensor.data.nbytes


def _fits_f16(attention: Attention, input_gain: Array) -> bool:
    """Whether its keys and values do, for any input. The norm before them bounds the input's length."""
    width = len(input_gain)
    noise = np.random.default_rng(0).standard_normal((8, width), np.float32) * input_gain
    for (weights, bias), gain in ((attention.k, attention.k_gain), (attention.v, None)):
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
        width, recurrence = config.width, config.recurrences[number]
        mlp, inner = (at + "mlp.experts.", router.mlp_width) if router else (at + "mlp.", config.mlp_width)
        experts = (router.experts,) if router else ()
        alternate = self.checkpoint.alternates_gate_and_up
        halves = [np.s_[::2], np.s_[1::2]] if alternate else _in_turn(inner, inner)
        self._split(mlp, "gate_up", (*experts, 2 * inner), dict(zip(("gate", "up"), halves)))
        return Layer(
            attention_gain=self.gain(at + "input_layernorm", width),
            attention=self._delta_rule(at, recurrence) if recurrence else self._attention(at),
            out_gain=self.gain(at + "attention_output_norm", width) if config.norms_outputs else None,
            mlp_gain=self.gain(at + "post_attention_layernorm", width),
            # It is small, and its rounding would send tokens to other experts.
            router=self.linear(at + "mlp.gate", (*experts, width), None) if router else None,
            gate=self._rounded(mlp + "gate_proj", *experts, inner, width),
            up=self._rounded(mlp + "up_proj", *experts, inner, width),
            down=self._rounded(mlp + "down_proj", *experts, width, inner),
            down_gain=self.gain(at + "mlp_output_norm", width) if config.norms_outputs else None,
        )

    def _attention(self, layer: str) -> Attention:
        config, width, at = self.config, self.config.width, layer + "self_attn."
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        self._split(at, "qkv", (queries + 2 * keys,), dict(zip("qkv", _in_turn(queries, keys, keys))))
        if config.gates_attention:  # each head's gate follows its query
            rows = np.arange(2 * queries).reshape(config.heads, 2, -1)
            self._split(at, "q", (2 * queries,), {"q": rows[:, 0].ravel(), "gate_q": rows[:, 1].ravel()})

        def qk_gain(name: str, size: int) -> Array | None:
            size = config.head_size if config.qk_norm == "each head" else size
            return self.gain(at + name, size) if config.qk_norm else None

        return Attention(
            q=self._rounded(at + "q_proj", queries, width),
            k=self._rounded(at + "k_proj", keys, width),
            v=self._rounded(at + "v_proj", keys, width),
            q_gain=qk_gain("q_norm", queries),
            k_gain=qk_gain("k_norm", keys),
            sinks=self._held(self._floats(at + "sinks", config.heads)) if config.has_sinks else None,
            gate=self._rounded(at + "gate_q_proj", queries, width) if config.gates_attention else None,
            out=self._rounded(at + "o_proj", width, queries),
        )

    def _delta_rule(self, layer: str, sizes: Recurrence) -> DeltaRule:
        width, values, at = self.config.width, sizes.heads * sizes.value_size, layer + "linear_attn."
        if self.checkpoint.is_gguf:
            taps = self._floats(at + "conv1d", sizes.channels, sizes.taps)
            log_decay = self._floats(at + "A", sizes.heads)
        else:
            taps = self._floats(at + "conv1d", sizes.channels, 1, sizes.taps)[:, 0]
            log_decay = -np.exp(self._floats(at + "A_log", sizes.heads))
        # These two are small, and their errors would build up in the state.
        rate, interval = (self.linear(at + f"in_proj_{name}", (sizes.heads, width), None) for name in "ba")
        return DeltaRule(
            qkv=self._rounded(at + "in_proj_qkv", sizes.channels, width),
            taps=self._held(taps.T),
            rate=rate,
            interval=interval._replace(bias=self._held(self._floats(at + "dt_bias", sizes.heads))),
            log_decay=self._held(log_decay),
            gain=self._held(self._floats(at + "norm", sizes.value_size)),
            gate=self._rounded(at + "in_proj_z", values, width),
            out=self._rounded(at + "out_proj", width, values),
        )

    def _rounded(self, name: str, *shape: int) -> Linear:
        return self.linear(name, shape, self.precision)

    def gain(self, name: str, size: int) -> Array:
        return self._held(self._floats(name, size) + self.config.gain_offset)

    def linear(self, name: str, shape: tuple[int, ...], precision: str | None) -> Linear:
        tensor = self._take(name, shape)
        try:
            packed = self._packed(tensor, precision)
        except ShapewiseError as error:
            raise ShapewiseError(f"tensor {tensor.name!r}: {error.message}") from None
        self.nbytes += packed.nbytes
        for pages in self._maps:  # they count as the process's memory until they are given back
            pages.madvise(mmap.MADV_DONTNEED)
        if f"{name}.bias" not in self.left:
            return Linear(packed, None)
        bias = self._held(self._floats(f"{name}.bias", *shape[:-1]))
        return Linear(packed, bias if name.endswith(self.config.biases) else None)  # as transformers does

    def _packed(self, tensor: FileTensor, precision: str | None) -> sw.PackedWeights:
        if tensor.format:
            return sw.pack_weights(tensor.data, tensor.scales, format=tensor.format)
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

    def _floats(self, name: str, *shape: int) -> Array:
        if (tensor := self._take(name, shape)).format:
            raise unsupported(f"tensor {tensor.name!r}: the format", tensor.format, "floats for a vector")
        return np.asarray(tensor.data, np.float32)

    def _held(self, floats: Array) -> Array:
        copy = np.array(floats, order="C")
        self.nbytes += copy.nbytes
        return copy

    def _split(self, at: str, fused: str, outputs: tuple[int, ...], parts: dict[str, slice | Array]) -> None:
        """A file may keep the matrices that read one input as one. `parts` has the rows of each."""
        is_usual = any(name.endswith(f".{fused}_proj") for name in self.checkpoint.tensors)
        if is_usual and not any(f"{at}{part}_proj" in self.left for part in (fused, *parts)):
            raise self._missing(f"{at}{fused}_proj")
        for ending, shape in (("_proj", (*outputs, self.config.width)), ("_proj.bias", outputs)):
            if at + fused + ending in self.left:
                whole = self._take(at + fused + ending, shape)
                for part, rows in parts.items():
                    self.left[at + part + ending] = _rows(whole, rows, len(outputs) - 1)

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


def _in_turn(*counts: int) -> list[slice]:
    return [slice(*ends) for ends in pairwise((0, *accumulate(counts)))]


def _rows(tensor: FileTensor, outputs: slice | Array, axis: int = 0) -> FileTensor:
    """Some outputs of a matrix or of a bias. Those of experts are on axis 1."""
    index = (*[slice(None)] * axis, outputs)
    data = tensor.data[index]
    shape = data.shape[: len(index)] + tensor.shape[len(index) :]
    return tensor._replace(
        data=data, shape=shape, scales=None if tensor.scales is None else tensor.scales[index]
    )


def _map_of(view: Any) -> mmap.mmap | None:
    while isinstance(view, np.ndarray):
        view = view.base
    return view if isinstance(view, mmap.mmap) else None
