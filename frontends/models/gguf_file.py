"""Reading a model as llama.cpp saves it."""

import re
import struct
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from shapewise.dialects.elements import BF16, Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.lowering.formats.registry import BLOCK_FORMATS
from shapewise.models.checkpoint import MAX_LAYERS, Checkpoint, Config, Settings, Stored, unsupported
from shapewise.models.gguf_tokenizer import end_ids, read_tokenizer
from shapewise.models.rope import plain_frequencies
from shapewise.models.text import blaming

_FAMILIES = ("llama", "qwen2", "qwen3")  # llama.cpp files Mistral under llama
_FLOATS = ("F32", "F16", "BF16")
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


class _Reader(gguf.GGUFReader):
    """The stock reader makes NumPy views of each word of a vocabulary, which takes many seconds."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if self.byte_order != "I":
            raise ShapewiseError("big-endian files are not supported")
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = self.data.data, orig_offs + 12
        code, count = struct.unpack_from("<IQ", data, orig_offs)
        parts: list[Any] = []
        if (kind := gguf.GGUFValueType(code)) == gguf.GGUFValueType.STRING:
            for _ in range(count):
                start, at = at + 8, at + 8 + struct.unpack_from("<Q", data, at)[0]
                parts.append(data[start:at])
        else:
            parts.append(np.frombuffer(data, self.gguf_scalar_to_np[kind], count, at))
            at += parts[0].nbytes
        return at - orig_offs, parts, list(range(len(parts))), [gguf.GGUFValueType.ARRAY, kind]


def read_gguf(path: Path) -> Checkpoint:
    with blaming(path):
        reader = _open(path)
        entries = {key: field.contents() for key, field in reader.fields.items()}
        if entries.get("split.no"):
            raise ShapewiseError("this is a later shard of a model; give the first")
        if (family := entries.get("general.architecture")) not in _FAMILIES:
            raise unsupported("the architecture", family, *_FAMILIES)
        settings = Settings(entries, f"{family}.")
        if experts := settings.get("expert_count"):
            raise unsupported("the architecture", f"{family} with {experts} experts", "dense models")
        found = [*reader.tensors, *_later_shards(path, entries)]
        tensors = {_renamed(tensor.name): _stored(tensor) for tensor in found}
        config = _config(settings, entries, tensors)
    for name, tensor in tensors.items():
        if family == "llama" and re.search(r"\.[qk]_proj\.", name) and not tensor.shape[0] % config.head_size:
            # llama.cpp turns neighbours where transformers turns halves, and reorders the rows to suit.
            rows = np.arange(tensor.shape[0]).reshape(-1, config.head_size // 2, 2)
            tensors[name] = tensor._replace(rows=rows.transpose(0, 2, 1).ravel())
    return Checkpoint(config, tensors, partial(_tokenizer_of, path))


def _open(path: Path) -> _Reader:
    with path.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ShapewiseError("it is no GGUF file; give that, or the folder that holds config.json")
    return _Reader(path)


def _tokenizer_of(path: Path) -> Any:
    """Read anew, since only text needs the vocabulary, and it takes tens of megabytes."""
    with blaming(path):
        entries = {key: field.contents() for key, field in _open(path).fields.items()}
        return read_tokenizer(entries, str(path))


def _later_shards(first: Path, entries: dict[str, Any]) -> list[gguf.ReaderTensor]:
    count, tensors = entries.get("split.count", 1), []
    for number in range(2, count + 1):
        name = first.name.replace(f"00001-of-{count:05}", f"{number:05}-of-{count:05}")
        if name == first.name or not first.with_name(name).exists():
            raise ShapewiseError(f"shard {number} of {count} is missing from the folder")
        with blaming(shard := first.with_name(name)):
            tensors += _open(shard).tensors
    return tensors


def _renamed(name: str) -> str:
    return ".".join(_NAMES.get(part, part) for part in name.split("."))


def _stored(tensor: gguf.ReaderTensor) -> Stored:
    kind, shape, data = tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1]), np.asarray(tensor.data)
    if kind in _FLOATS:
        return Stored(data.view(BF16.dtype) if kind == "BF16" else data, shape)
    if kind not in BLOCK_FORMATS:
        raise unsupported(f"tensor {tensor.name!r}: the format", kind, *_FLOATS, *BLOCK_FORMATS)
    return Stored(data, shape, kind)


def _config(settings: Settings, entries: dict[str, Any], tensors: dict[str, Stored]) -> Config:
    if "model.embed_tokens.weight" not in tensors:
        raise ShapewiseError("tensor 'token_embd.weight' is missing")
    width, heads = settings.size("embedding_length"), settings.size("attention.head_count")
    head_size = settings.size("attention.key_length", width // heads)
    settings.only("attention.causal", "attention.causal =", True)
    window = settings.size("attention.sliding_window") if settings.get("attention.sliding_window") else None
    return Config(
        vocabulary=tensors["model.embed_tokens.weight"].shape[0],
        width=width,
        mlp_width=settings.size("feed_forward_length"),
        heads=heads,
        kv_heads=settings.size("attention.head_count_kv", heads),
        head_size=head_size,
        norms_heads=entries["general.architecture"] == "qwen3",
        windows=(window,) * settings.size("block_count", most=MAX_LAYERS),
        eps=settings.number("attention.layer_norm_rms_epsilon"),
        frequencies=_frequencies(settings, head_size, tensors.pop("rope_freqs.weight", None)),
        context=settings.size("context_length"),
        end_ids=end_ids(entries),
    )


def _frequencies(settings: Settings, head_size: int, slowing: Stored | None) -> Array:
    """Llama 3's scaling arrives as a tensor, with a factor for each pair."""
    settings.only("rope.dimension_count", "RoPE on part of a head: rope.dimension_count =", head_size)
    settings.only("rope.scaling.attn_factor", "RoPE with rope.scaling.attn_factor =", 1)
    frequencies = plain_frequencies(head_size, settings.number("rope.freq_base", 10000))
    if settings.only("rope.scaling.type", "the RoPE variant", "linear", "none") == "linear":
        frequencies /= settings.number("rope.scaling.factor", settings.get("rope.scale_linear", 1))
    if slowing and slowing.data.shape != frequencies.shape:
        raise ShapewiseError(f"tensor 'rope_freqs.weight' must hold {len(frequencies)} floats")
    return (frequencies / slowing.data if slowing else frequencies).astype(np.float32)
