"""Reading a model as transformers saves it, from a folder or from the Hugging Face Hub."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from shapewise.dialects.errors import ShapewiseError
from shapewise.models import rope
from shapewise.models.checkpoint import MAX_LAYERS, Checkpoint, Config, Settings, Stored, unsupported
from shapewise.models.text import Tokenizer, blaming
from shapewise.storage.arrays import load_arrays

# For each family: its class in transformers, and what that assumes where config.json is silent.
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
}
_INDEX = "model.safetensors.index.json"
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def download(name: str) -> Path:
    """A model that the hub's cache holds whole is used as it is, so a second run needs no network."""
    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str) and _is_whole(folder := Path(cached).parent):
            return folder
        # A model that we lack is refused before its weights are fetched.
        _read_config(Path(hub.hf_hub_download(name, "config.json")).parent)
        wanted = ["model*.safetensors", _INDEX, "chat_template.jinja", "generation_config.json", *_TOKENIZER]
        return Path(hub.snapshot_download(name, allow_patterns=wanted))
    except ShapewiseError as error:
        raise ShapewiseError(error.message, name) from None
    except Exception as error:
        # The hub's client raises its own errors, and those of HTTP and of the file system.
        reason = " ".join(str(error).split())[:200]
        raise ShapewiseError(
            f"{name!r} is no file or folder, and the hub did not give it: {reason}"
        ) from None


def _is_whole(folder: Path) -> bool:
    weights = _shard_names(folder) if (folder / _INDEX).exists() else ["model.safetensors"]
    return all((folder / name).exists() for name in (*weights, *_TOKENIZER))


def read_folder(folder: Path) -> Checkpoint:
    config, is_tied = _read_config(folder)
    tensors = {
        name: Stored(array, array.shape)
        for name, array in _read_shards(folder).items()
        if not name.endswith("rotary_emb.inv_freq")  # older files carry what the config says already
    }
    if not is_tied and _HEAD not in tensors:
        raise ShapewiseError(f"tensor {_HEAD!r} is missing, and tie_word_embeddings is not set", str(folder))
    if is_tied and _HEAD in tensors:
        head = tensors[_HEAD]
        if np.array_equal(tensors.setdefault(_EMBEDDING, head).data, head.data):
            del tensors[_HEAD]
    return Checkpoint(config, tensors, partial(_read_tokenizer, folder))


def _read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    with blaming(path):
        if not isinstance(entries := json.loads(path.read_bytes()), dict):
            raise ShapewiseError("expected a JSON object")
    return entries


def _read_config(folder: Path) -> tuple[Config, bool]:
    """Also whether the head is the embedding."""
    entries = _read_json(folder / "config.json")
    with blaming(path := folder / "generation_config.json"):
        end_ids = Settings(_read_json(path, required=False)).ids("eos_token_id")
    with blaming(folder / "config.json"):
        if (family := entries.get("model_type")) not in list(_FAMILIES):
            raise unsupported("the architecture", family, *_FAMILIES)
        model_class, defaults = _FAMILIES[family]
        settings = Settings(defaults | entries)
        settings.only("architectures", "the class", [model_class])
        settings.only("hidden_act", "the activation", "silu", "swish")
        if quantization := settings.get("quantization_config"):
            raise unsupported("the tensor format", quantization.get("quant_method"), "floats and GGUF")

        width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
        head_size = settings.size("head_dim", width // heads)
        config = Config(
            vocabulary=settings.size("vocab_size"),
            width=width,
            mlp_width=settings.size("intermediate_size"),
            heads=heads,
            kv_heads=settings.size("num_key_value_heads", heads),
            head_size=head_size,
            norms_heads=family == "qwen3",
            windows=_windows(family, settings),
            eps=settings.number("rms_norm_eps", 1e-6),
            frequencies=_frequencies(head_size, entries).astype(np.float32),
            context=settings.size("max_position_embeddings"),
            end_ids=end_ids or settings.ids("eos_token_id"),
        )
    return config, bool(settings.get("tie_word_embeddings"))


def _frequencies(head_size: int, entries: dict[str, Any]) -> Any:
    nested = entries.get("rope_scaling") or entries.get("rope_parameters") or {}
    if per_layer := [key for key, value in nested.items() if isinstance(value, dict)]:
        raise unsupported("RoPE for the kind of layer", per_layer[0], "one RoPE for all")
    settings = Settings(entries | nested)
    settings.only("partial_rotary_factor", "RoPE with partial_rotary_factor", 1)
    settings.only("rope_interleaved", "RoPE with rope_interleaved", False)
    plain = rope.plain_frequencies(head_size, settings.number("rope_theta", 10000))
    return rope.scaled_frequencies(plain, Settings(nested))


def _windows(family: str, settings: Settings) -> tuple[int | None, ...]:
    """Mistral's window is on every layer, and Qwen's on the later ones, if it is switched on."""
    layers = settings.size("num_hidden_layers", most=MAX_LAYERS)
    slides = family == "mistral" or (family != "llama" and settings.get("use_sliding_window"))
    window = settings.size("sliding_window") if slides and settings.get("sliding_window") else None
    if family == "mistral" or not window:
        return (window,) * layers
    first = settings.get("max_window_layers", 28)
    kinds = {"full_attention": None, "sliding_attention": window}
    named = settings.get("layer_types") or [list(kinds)[i >= first] for i in range(layers)]
    if len(named) != layers:
        raise ShapewiseError(f"layer_types has {len(named)} entries for {layers} layers")
    if others := set(named) - kinds.keys():
        raise unsupported("the kind of layer", min(others), *kinds)
    return tuple(kinds[kind] for kind in named)


def _read_shards(folder: Path) -> dict[str, Any]:
    if (folder / "model.safetensors").exists():
        return load_arrays(folder / "model.safetensors")
    if not (folder / _INDEX).exists():
        pickles = "; .bin files are pickles, which could run any code" * any(folder.glob("*.bin"))
        raise ShapewiseError(f"there is neither model.safetensors nor {_INDEX}{pickles}", str(folder))
    for shard in (shards := _shard_names(folder)):
        if not (folder / shard).exists():
            raise ShapewiseError(f"the shard {shard!r} is missing", str(folder))
    return {name: array for shard in shards for name, array in load_arrays(folder / shard).items()}


def _shard_names(folder: Path) -> list[str]:
    with blaming(folder / _INDEX):
        names = sorted(set(_read_json(folder / _INDEX)["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise ShapewiseError(f"the shard {outside[0]!r} is not in the model's own folder")
    return names


def _read_tokenizer(folder: Path) -> Tokenizer:
    if not (path := folder / "tokenizer.json").exists():
        raise ShapewiseError("text needs a tokenizer, and there is no tokenizer.json", str(folder))
    with blaming(path):
        coder = tokenizers.Tokenizer.from_file(str(path))
    entries = _read_json(path := folder / "tokenizer_config.json", required=False)
    with blaming(path):
        template = entries.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in entries.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
    if (own_file := folder / "chat_template.jinja").exists():
        with blaming(path := own_file):
            template = path.read_text(encoding="utf-8-sig")
    return Tokenizer(coder, template, special, str(path))
