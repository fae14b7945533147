"""Reading a model as llama.cpp saves it."""

import struct
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from shapewise.dialects.elements import BF16
from shapewise.dialects.errors import ShapewiseError
from shapewise.lowering.formats.registry import BLOCK_FORMATS
from shapewise.models.checkpoint import Checkpoint, Entries, FileTensor, TensorNames, reading, unsupported
from shapewise.models.families import FAMILIES
from shapewise.models.vocabularies import gguf_end_ids, gguf_tokenizer

_FLOATS = ("F32", "F16", "BF16")
_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    "post_attention_norm": "attention_output_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "post_ffw_norm": "mlp_output_norm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in ("q", "k")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in ("gate", "up", "down", "gate_up")},
}
_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "is_causal": "attention.causal",
    "sliding_window": "attention.sliding_window",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "clip_qkv": "attention.clamp_kqv",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "linear_value_head_dim": "ssm.state_size",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
}
"""For each key of config.json that GGUF spells differently."""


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
    with reading(path):
        reader = _open(path)
        given = _contents(reader)
        if given.get("split.no"):
            raise ShapewiseError("this is a later shard of a model; give the first")
        known = {family.gguf: family for family in FAMILIES.values() if family.gguf}
        if (architecture := given.get("general.architecture")) not in known:
            raise unsupported("the architecture", architecture, *known)
        own = {key.removeprefix(f"{architecture}."): value for key, value in given.items()}
        # llama.cpp files Llama, Mistral and Mixtral under one name, and Granite MoE once was "granite" too.
        with_experts = {"llama": FAMILIES["mixtral"], "granite": FAMILIES["granitemoe"]}
        family = (known | with_experts if own.get("expert_count") else known)[architecture]
        found = [*reader.tensors, *_later_shards(path, given)]
        names = TensorNames({**_NAMES, **family.gguf_names})
        tensors = {names.ours(tensor.name): _file_tensor(tensor) for tensor in found}
        config = family.configure(_entries(architecture, own, tensors))
    # The file's gains include any offset, and each bias that it holds counts.
    config = replace(config, end_ids=gguf_end_ids(given), gain_offset=0, biases=("",))
    tiled = tuple(sizes and sizes._replace(tiles_keys=True) for sizes in config.recurrences)
    config, tokenizer = replace(config, recurrences=tiled), partial(_tokenizer_of, path)
    return Checkpoint(config, tensors, names, tokenizer, None, family.turns_neighbours, is_gguf=True)


def _contents(reader: _Reader) -> dict[str, Any]:
    return {key: field.contents() for key, field in reader.fields.items()}


def _open(path: Path) -> _Reader:
    with path.open("rb") as stream:
        if stream.read(4) != b"GGUF":
            raise ShapewiseError("it is no GGUF file; give that, or the folder that holds config.json")
    return _Reader(path)


def _tokenizer_of(path: Path) -> Any:
    """Read anew, since only text needs the vocabulary, and it takes tens of megabytes."""
    with reading(path):
        return gguf_tokenizer(_contents(_open(path)), str(path))


def _later_shards(first: Path, entries: dict[str, Any]) -> list[gguf.ReaderTensor]:
    count, tensors = entries.get("split.count", 1), []
    for number in range(2, count + 1):
        name = first.name.replace(f"00001-of-{count:05}", f"{number:05}-of-{count:05}")
        if name == first.name or not first.with_name(name).exists():
            raise ShapewiseError(f"shard {number} of {count} is missing from the folder")
        with reading(shard := first.with_name(name)):
            tensors += _open(shard).tensors
    return tensors


def _file_tensor(tensor: gguf.ReaderTensor) -> FileTensor:
    kind, shape, data = tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1]), np.asarray(tensor.data)
    if kind in _FLOATS:
        return FileTensor(tensor.name, data.view(BF16.dtype) if kind == "BF16" else data, shape)
    if kind not in BLOCK_FORMATS:
        raise unsupported(f"tensor {tensor.name!r}: the format", kind, *_FLOATS, *BLOCK_FORMATS)
    return FileTensor(tensor.name, data, shape, kind)


def _entries(architecture: str, own: dict[str, Any], tensors: dict[str, FileTensor]) -> Entries:
    """With what llama.cpp assumes of each architecture, and its files do not say."""
    if "model.embed_tokens" not in tensors:
        raise ShapewiseError("tensor 'token_embd.weight' is missing")
    # A number that is zero is not set.
    given = {key: value for key, value in own.items() if type(value) not in (int, float) or value}
    given = {"rope.freq_base": 1e4} | given
    entries = Entries(given, _KEYS)
    if architecture == "gpt-oss":
        entries.only("rope_local_base_freq", given["rope.freq_base"])
        entries.only("sliding_window_pattern", 2)
        entries.size("sliding_window")
        given["feed_forward_length"] = entries.size("moe_intermediate_size")
    given.setdefault("rope.freq_base_swa", 1e4)
    entries.only("expert_gating_func", gguf.ExpertGatingFuncType.SOFTMAX.value, what="the router's gating")
    if architecture == "granite":
        entries.only("rope.scaling.finetuned", True)  # else it has no RoPE
    if recurrent := entries.get("attention.recurrent_layers"):
        kinds = ["linear_attention" if recurs else "full_attention" for recurs in recurrent]
        given["layer_types"] = kinds[: len(kinds) - entries.get("nextn_predict_layers", 0)]
    for _ in range(entries.get("nextn_predict_layers", 0)):  # these last layers only draft further tokens
        given["block_count"] = last = entries.size("num_hidden_layers") - 1
        for name in [name for name in tensors if name.startswith(f"model.layers.{last}.")]:
            del tensors[name]
    width_of_head = entries.size("hidden_size") // entries.size("num_attention_heads")
    head_size = entries.size("head_dim", width_of_head)
    if architecture == "gemma3" and entries.get("num_hidden_layers") == 62:
        given["query_pre_attn_scalar"] = width_of_head  # only the largest differs
    given["vocab_size"] = tensors["model.embed_tokens"].shape[0]
    given["norm_topk_prob"] = architecture != "olmoe"
    given["rope_scaling"] = _rope_scaling(entries, tensors)
    given["rope_scaling"]["partial_rotary_factor"] = (
        entries.size("rope.dimension_count", head_size) / head_size
    )
    return entries


def _rope_scaling(entries: Entries, tensors: dict[str, FileTensor]) -> dict[str, Any]:
    """Llama 3 and longrope keep a factor for each pair in a tensor.

    A file may hold YaRN's betas and `yarn_attn_factor`, but llama.cpp reads those for none of our families.
    """
    entries.only("rope.scaling.yarn_log_multiplier", None)
    kind = entries.get("rope.scaling.type", "linear")
    scaling = {
        "rope_type": "default" if kind == "none" else kind,
        "factor": entries.get("rope.scaling.factor", entries.get("rope.scale_linear", 1)),
        "original_max_position_embeddings": entries.get("rope.scaling.original_context_length"),
    }
    if factors := tensors.pop("rope_freqs", None):
        scaling["rope_freqs"] = factors.data.tolist()
    if short := tensors.pop("rope_factors_short", None):
        tensors.pop("rope_factors_long", None)
        scale = entries.get("rope.scaling.attn_factor", 1)
        return scaling | {
            "rope_type": "longrope",
            "short_factor": short.data.tolist(),
            "attention_factor": scale,
        }
    entries.only("rope.scaling.attn_factor", 1)
    return scaling
