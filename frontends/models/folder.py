"""Reading a model as transformers saves it, from a folder or from the Hugging Face Hub."""

import fnmatch
import io
import json
import os
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.models.checkpoint import Checkpoint, Entries, FileTensor, TensorNames, reading, unsupported
from shapewise.models.families import FAMILIES
from shapewise.storage.arrays import load_arrays

_INDEX = "model.safetensors.index.json"
_TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
_SMALL_FILES = ["config.json", "generation_config.json", _INDEX, *_TEMPLATES, *_TEXT_FILES]
_UNUSED = ("rotary_emb.inv_freq", "vision_tower.", "multi_modal_projector.", "visual.", "mtp.")


def download(name: str) -> Path:
    """Fetches what the hub's cache lacks, of the revision that it has."""
    import huggingface_hub as hub

    if folder := _wholly_cached(name):
        return folder
    try:
        with redirect_stderr(io.StringIO()):  # it draws progress bars even if nothing is missing
            folder = _config_folder(name)
        try:
            with redirect_stderr(io.StringIO()):
                hub.snapshot_download(name, revision=folder.name, allow_patterns=_SMALL_FILES)
        except OSError as error:
            warnings.warn(f"only the cached files of {name} are used: {_hub_failure(error)}", stacklevel=4)
        _without_tensors(folder)  # a model that we lack is refused before its weights are fetched
        if missing := _missing(folder):
            hub.snapshot_download(name, revision=folder.name, allow_patterns=missing)
        if missing := _missing(folder):
            raise ShapewiseError(_lacking(missing[0], hub.list_repo_files(name)))
        return folder
    except ShapewiseError as error:
        raise ShapewiseError(error.message, name) from None
    except Exception as error:
        # The hub's client raises its own errors, and those of HTTP and of the file system.
        raise ShapewiseError(f"{name!r} is no file or folder, and {_hub_failure(error)}") from None


def _wholly_cached(name: str) -> Path | None:
    """By the hub's cached list of the revision's files. Its client takes a third of a second to import."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    with suppress(OSError, ValueError, KeyError, ShapewiseError):
        folder = root / "snapshots" / (root / "refs/main").read_text()
        files = _read_json(root / "trees" / f"{folder.name}.json")["files"]
        wanted = [file for pattern in _SMALL_FILES for file in fnmatch.filter(files, pattern)]
        if all((folder / file).exists() for file in wanted) and not _missing(folder):
            return folder
    return None


def _config_folder(name: str) -> Path:
    """As in transformers, config.json sets the revision: a mirror may name a newer one than it serves."""
    import huggingface_hub as hub

    if isinstance(cached := hub.try_to_load_from_cache(name, "config.json"), str):
        return Path(cached).parent
    try:
        return Path(hub.hf_hub_download(name, "config.json")).parent
    except hub.errors.EntryNotFoundError:
        raise ShapewiseError(_lacking("config.json", hub.list_repo_files(name))) from None


def _hub_failure(error: BaseException) -> str:
    """The client words many a refusal as a lost connection, and keeps the answer as its cause."""
    cause = error if hasattr(error, "response") else error.__cause__ or error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if type(cause).__name__ == "GatedRepoError":
        return "the model is gated: accept its terms on the hub, and then run `hf auth login`"
    if status in (401, 403, 404):
        return f"the hub has no such model, or it is private or gated (HTTP {status}); see `hf auth login`"
    return f"the hub did not give it: {' '.join(str(cause).split())}"


def _missing(folder: Path) -> list[str]:
    return [name for name in ("config.json", *_shard_names(folder)) if not (folder / name).exists()]


def _lacking(name: str, files: Sequence[str]) -> str:
    if found := [file for file in files if file.lower().endswith(".gguf")]:
        return (
            f"it holds no {name}, but GGUF files such as {min(found)!r}; give the path of one on this machine"
        )
    if any(file.endswith(".bin") for file in files):
        return f"it holds no {name}; .bin files are pickles, which could run any code"
    return f"it holds no {name}"


def read_folder(folder: Path) -> Checkpoint:
    if (folder / "config.json").exists():
        checkpoint, is_tied = _without_tensors(folder)
    if missing := _missing(folder):
        raise ShapewiseError(_lacking(missing[0], os.listdir(folder)), str(folder))
    tensors = checkpoint.tensors
    for shard in _shard_names(folder):
        with reading(folder / shard):
            arrays = load_arrays(folder / shard)
        for name, array in arrays.items():
            if not any(part in name for part in _UNUSED):
                ours = checkpoint.names.ours(name.replace("language_model.", ""))
                tensors[ours] = FileTensor(name, array, array.shape)
    if checkpoint.alternates_gate_and_up:
        for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
            tensors[name] = _gpt_oss_experts(tensors[name], tensors.pop(f"{name}_scales", None), folder)
    if not is_tied and "lm_head" not in tensors:
        raise ShapewiseError("'lm_head.weight' is missing, and tie_word_embeddings is not set", str(folder))
    if is_tied and (head := tensors.get("lm_head")):
        embedding = tensors.setdefault("model.embed_tokens", head)
        if np.array_equal(embedding.data, head.data):
            del tensors["lm_head"]
    return checkpoint


def _gpt_oss_experts(tensor: FileTensor, scales: FileTensor | None, folder: Path) -> FileTensor:
    """Floats are stored as [experts, inputs, outputs], and MXFP4 as [experts, outputs, blocks, 16 bytes]."""
    if not tensor.name.endswith("_blocks"):
        floats = tensor.data.mT if tensor.data.ndim == 3 else tensor.data
        return tensor._replace(data=floats, shape=floats.shape)
    if scales is None or len(tensor.shape) != 4 or tensor.shape != (*scales.shape, 16):
        name = tensor.name.replace("_blocks", "_scales")
        raise ShapewiseError(
            f"tensor {name!r} must hold a scale for each 16 bytes of its blocks", str(folder)
        )
    shape = (*scales.shape[:2], 32 * scales.shape[2])
    return tensor._replace(shape=shape, format="MXFP4", scales=scales.data)


def _read_json(path: Path) -> dict[str, Any]:
    """A file that is absent has no entries."""
    if not path.exists():
        return {}
    with reading(path):
        if not isinstance(entries := json.loads(path.read_bytes()), dict):
            raise ShapewiseError("expected a JSON object")
    return entries


def _without_tensors(folder: Path) -> tuple[Checkpoint, bool]:
    """Also whether the head is the embedding."""
    given = _read_json(folder / "config.json")
    generation = _read_json(folder / "generation_config.json")
    with reading(folder / "config.json"):
        if f"{given.get('model_type')}_text" in FAMILIES:
            given = _text_config(given)
        if (kind := given.get("model_type")) not in list(FAMILIES):
            raise unsupported("the architecture", kind, *FAMILIES)
        family = FAMILIES[kind]
        entries = Entries({**family.defaults, **given})
        entries.only("architectures", *([f"{name}ForCausalLM"] for name in family.classes), what="the class")
        block, config = _fp8_block(entries), family.configure(entries)
        config = replace(config, end_ids=Entries(generation).ids("eos_token_id") or config.end_ids)

    def tokenizer() -> Any:
        from shapewise.models.vocabularies import folder_tokenizer

        return folder_tokenizer(folder, kind, *map(_read_json, (folder / name for name in _TEXT_FILES[1:])))

    checkpoint = Checkpoint(
        config, {}, TensorNames(family.names), tokenizer, block, alternates_gate_and_up=kind == "gpt_oss"
    )
    return checkpoint, bool(entries.get("tie_word_embeddings"))


def _text_config(given: dict[str, Any]) -> dict[str, Any]:
    """Of a model with a vision tower, which text does not need. The whole model's end ids and head count."""
    outer = {key: given[key] for key in ("eos_token_id", "tie_word_embeddings") if given.get(key)}
    kind = {"model_type": f"{given['model_type']}_text", "architectures": None}
    return given | given["text_config"] | outer | kind


def _fp8_block(entries: Entries) -> tuple[int, int] | None:
    if not (given := entries.get("quantization_config")) or given.get("quant_method") == "mxfp4":
        return None
    if given.get("quant_method") != "fp8":
        raise unsupported("the tensor format", given.get("quant_method"), "floats", "fp8", "mxfp4", "GGUF")
    options = Entries({"weight_block_size": [128, 128]} | given)
    options.only("activation_scheme", "dynamic")
    options.only("fmt", "e4m3")
    outputs, inputs = options.each("weight_block_size", 2)
    options.require("weight_block_size", min(options.ids("weight_block_size")) > 0, "positive")
    return outputs, inputs


def _shard_names(folder: Path) -> list[str]:
    if (folder / "model.safetensors").exists() or not (folder / _INDEX).exists():
        return ["model.safetensors"]
    with reading(folder / _INDEX):
        names = sorted(set(_read_json(folder / _INDEX)["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise ShapewiseError(f"the shard {outside[0]!r} is not in the model's own folder")
    return names
