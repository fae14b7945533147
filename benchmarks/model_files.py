"""The models that models.py runs, in each engine's format. Each is made once, and then cached."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from ctypes import byref
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from platformdirs import user_cache_path

SMALL, SMALL_WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008
LARGE = {  # Llama 3.2 1B
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
Kind = gguf.GGMLQuantizationType


def made(name: str, make: Callable[[Path], Any]) -> Path:
    """The folder that `make` filled, now or in an earlier run."""
    folder = user_cache_path("shapewise-benchmarks") / name
    if not folder.exists():
        shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
        draft.mkdir(parents=True)
        make(draft)
        draft.rename(folder)
    return folder


def converted(name: str, module: str, *arguments: Any) -> Path:
    """By a peer's own converter, whose last argument is the folder."""

    def run(folder: Path) -> None:
        command = [sys.executable, "-m", module, *arguments, folder]
        done = subprocess.run(command, cwd=folder.parent, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip().rpartition("\n")[2])

    return made(name, run)


def small_folder() -> Path:
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "model.safetensors"]
    return made("source", lambda folder: snapshot_download(SMALL, local_dir=folder, allow_patterns=wanted))


def small_gguf(kind: str) -> Path:
    """As llama.cpp itself quantizes it."""
    import llama_cpp

    def quantize(folder: Path) -> None:
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        dense = made("gguf-f32", _write_small) / "model.gguf"
        if llama_cpp.llama_model_quantize(bytes(dense), bytes(folder / "model.gguf"), byref(options)):
            raise RuntimeError("llama_model_quantize failed")

    return made(f"gguf-{kind}", quantize) / "model.gguf"


def _write_small(folder: Path) -> None:
    import ml_dtypes  # noqa: F401 (teaches NumPy bf16)
    from safetensors.numpy import load_file

    config = json.loads((small_folder() / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half, tensors = config["hidden_size"] // config["num_attention_heads"] // 2, []
    for name, w in load_file(small_folder() / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp turns neighbours, not halves
            w = w.reshape(-1, 2, half, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
        tensors.append((names.get_name(name, (".weight",)), w.astype(np.float32), Kind.F32))
    _write_gguf(folder, config, tensors)


def large_gguf() -> Path:
    """Random weights, in the formats of llama.cpp's Q4_0 files: the tied embedding is Q6_K."""
    random, width, wide = np.random.default_rng(0), LARGE["hidden_size"], LARGE["intermediate_size"]
    keys = width // LARGE["num_attention_heads"] * LARGE["num_key_value_heads"]

    def blocks(rows: int, depth: int, kind: Kind) -> tuple[np.ndarray, Kind]:
        values, size = gguf.GGML_QUANT_SIZES[kind]
        data = random.integers(256, size=(rows, depth // values, size), dtype=np.uint8)
        place, scale = (0, 4e-3) if kind == Kind.Q4_0 else (-1, 2e-5)
        data.view(np.float16)[..., place] = random.choice([-scale, scale], data.shape[:2])
        return data.reshape(rows, -1), kind

    def tensors() -> Iterable[tuple[str, np.ndarray, Kind]]:
        shapes = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        shapes |= {"attn_output": (width, width), "ffn_gate": (wide, width), "ffn_up": (wide, width)}
        shapes |= {"ffn_down": (width, wide)}
        yield "token_embd.weight", *blocks(LARGE["vocab_size"], width, Kind.Q6_K)
        yield "output_norm.weight", np.ones(width, np.float32), Kind.F32
        for layer in range(LARGE["num_hidden_layers"]):
            for name in ("attn_norm", "ffn_norm"):
                yield f"blk.{layer}.{name}.weight", np.ones(width, np.float32), Kind.F32
            for name, shape in shapes.items():
                yield f"blk.{layer}.{name}.weight", *blocks(*shape, Kind.Q4_0)

    return made("large-Q4_0", lambda folder: _write_gguf(folder, LARGE, tensors())) / "model.gguf"


def _write_gguf(
    folder: Path, config: dict[str, Any], tensors: Iterable[tuple[str, np.ndarray, Kind]]
) -> None:
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
