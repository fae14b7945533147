"""The models that models.py and sizes.py run, in each engine's format. Each is made once, and then cached."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from platformdirs import user_cache_path

SMALL, SMALL_WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008
Kind = gguf.GGMLQuantizationType
FileTensors = Iterable[tuple[str, np.ndarray, Kind]]


class Sizes(NamedTuple):
    architecture: str
    layers: int
    vocabulary: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    rope_base: float = 5e5
    experts: int = 0
    chosen: int = 0
    recurrent_heads: int = 0
    """In three of each four layers, with a state of 128 x 128 each."""


SMOLLM2 = Sizes("llama", 30, 49152, 576, 1536, 9, 3, 64, 1e5)
LLAMA_1B = Sizes("llama", 16, 128256, 2048, 8192, 32, 8, 64)
QWEN3_30B = Sizes("qwen3moe", 6, 18944, 2048, 768, 32, 4, 128, experts=128, chosen=8)
"""An eighth of the layers and of the vocabulary of Qwen3-30B-A3B."""
QWEN3_5_SMALL = Sizes("qwen35", 24, 248320, 1024, 3584, 8, 2, 256, 1e7, recurrent_heads=16)
"""Qwen3.5-0.8B."""
GPT_OSS_20B = Sizes("gpt-oss", 4, 33536, 2880, 2880, 64, 8, 64, 1.5e5, experts=32, chosen=4)
"""A sixth of the layers and of the vocabulary of gpt-oss-20b."""
RANDOM_MODELS = {
    "dense-q4_0": (LLAMA_1B, Kind.Q4_0),
    "dense-q4_k": (LLAMA_1B, Kind.Q4_K),
    "dense-q8_0": (LLAMA_1B, Kind.Q8_0),
    "experts-q4_k": (QWEN3_30B, Kind.Q4_K),
    "recurrent-q4_k": (QWEN3_5_SMALL, Kind.Q4_K),
    "sinks-mxfp4": (GPT_OSS_20B, Kind.MXFP4),
}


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
    from shapewise.models.folder import download

    return download(SMALL)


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

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, SMOLLM2.layers)
    half, tensors = SMOLLM2.head_size // 2, []
    for name, w in load_file(small_folder() / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp turns neighbours, not halves
            w = w.reshape(-1, 2, half, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
        tensors.append((names.get_name(name, (".weight",)), w.astype(np.float32), Kind.F32))
    _write_gguf(folder, SMOLLM2, tensors)


def random_gguf(name: str) -> Path:
    sizes, kind = RANDOM_MODELS[name]
    return made(name, lambda folder: _write_gguf(folder, sizes, _random_tensors(sizes, kind))) / "model.gguf"


def _random_tensors(s: Sizes, kind: Kind) -> Iterator[tuple[str, np.ndarray, Kind]]:
    """Formats are mixed as in llama.cpp's own files."""
    random = np.random.default_rng(0)

    def matrix(name: str, kind: Kind, *shape: int, spread: float = 0.01) -> tuple[str, np.ndarray, Kind]:
        """Random codes, scaled so that the weights have a mean near 0 and about this standard deviation."""
        values, size = gguf.GGML_QUANT_SIZES[kind]
        data = random.integers(256, size=(*shape[:-1], shape[-1] // values, size), dtype=np.uint8)
        if kind == Kind.MXFP4:
            data[..., 0] = 127 + round(np.log2(spread / 2.9))
            return f"{name}.weight", data.reshape(*shape[:-1], -1), kind
        scale = spread / {Kind.Q4_0: 4.6, Kind.Q8_0: 74, Kind.Q4_K: 260, Kind.Q6_K: 1370}[kind]
        scales = random.choice(np.float16([-scale, scale]), data.shape[:-1])
        data.view(np.float16)[..., -1 if kind == Kind.Q6_K else 0] = scales
        if kind == Kind.Q4_K:
            data.view(np.float16)[..., 1] = scales * 7.5
        return f"{name}.weight", data.reshape(*shape[:-1], -1), kind

    def gain(name: str, size: int) -> tuple[str, np.ndarray, Kind]:
        return f"{name}.weight", np.ones(size, np.float32), Kind.F32

    def floats(name: str, *shape: int, mean: float = 0) -> tuple[str, np.ndarray, Kind]:
        return name, mean + random.standard_normal(shape, np.float32) / 50, Kind.F32

    def attention(at: str, kind: Kind, mixed: Kind) -> FileTensors:
        queries, keys = s.heads * s.head_size, s.kv_heads * s.head_size
        yield matrix(at + "attn_q", kind, queries * (2 if s.recurrent_heads else 1), s.width)  # with gates
        yield matrix(at + "attn_k", kind, keys, s.width)
        yield matrix(at + "attn_v", mixed, keys, s.width)
        yield matrix(at + "attn_output", kind, s.width, queries)
        if s.architecture.startswith("qwen3"):
            yield gain(at + "attn_q_norm", s.head_size)
            yield gain(at + "attn_k_norm", s.head_size)
        if s.architecture == "gpt-oss":
            yield floats(at + "attn_sinks.weight", s.heads)
            for name, size in (("q", queries), ("k", keys), ("v", keys), ("output", s.width)):
                yield floats(f"{at}attn_{name}.bias", size)

    def delta_rule(at: str, mixed: Kind) -> FileTensors:
        values = s.recurrent_heads * 128
        yield matrix(at + "attn_qkv", mixed, 3 * values, s.width)
        yield matrix(at + "attn_gate", kind, values, s.width)
        yield matrix(at + "ssm_alpha", kind, s.recurrent_heads, s.width)
        yield matrix(at + "ssm_beta", kind, s.recurrent_heads, s.width)
        yield matrix(at + "ssm_out", kind, s.width, values)
        yield floats(at + "ssm_conv1d.weight", 3 * values, 4, mean=0.5)
        yield floats(at + "ssm_a", s.recurrent_heads, mean=-0.2)
        yield floats(at + "ssm_dt.bias", s.recurrent_heads)
        yield gain(at + "ssm_norm", 128)

    fine = Kind.Q8_0 if kind in (Kind.Q8_0, Kind.MXFP4) else Kind.Q6_K
    dense = fine if kind == Kind.MXFP4 else kind  # only experts have MXFP4
    # The embedding outweighs the layers, so that the choice of experts follows the token.
    yield matrix("token_embd", dense if s.experts else fine, s.vocabulary, s.width, spread=1)
    yield gain("output_norm", s.width)
    if s.experts:
        yield matrix("output", fine, s.vocabulary, s.width)
    each, suffix = ((s.experts,), "_exps") if s.experts else ((), "")
    for layer in range(s.layers):
        at, mixed = f"blk.{layer}.", fine if kind == Kind.Q4_K and layer % 2 == 0 else kind
        yield gain(at + "attn_norm", s.width)
        yield gain(
            at + ("post_attention_norm" if s.architecture in ("qwen35", "gpt-oss") else "ffn_norm"), s.width
        )
        if s.recurrent_heads and layer % 4 < 3:
            yield from delta_rule(at, mixed)
        else:
            yield from attention(at, dense, dense if mixed == kind else mixed)
        yield matrix(at + "ffn_gate" + suffix, kind, *each, s.inner, s.width)
        yield matrix(at + "ffn_up" + suffix, kind, *each, s.inner, s.width)
        yield matrix(at + "ffn_down" + suffix, mixed, *each, s.width, s.inner)
        if s.experts:
            yield floats(at + "ffn_gate_inp.weight", s.experts, s.width)
        if s.architecture == "gpt-oss":
            yield floats(at + "ffn_gate_inp.bias", s.experts)
            for name, size in (("gate", s.inner), ("up", s.inner), ("down", s.width)):
                yield floats(f"{at}ffn_{name}_exps.bias", s.experts, size)


def _write_gguf(folder: Path, sizes: Sizes, tensors: FileTensors) -> None:
    writer = gguf.GGUFWriter(folder / "model.gguf", sizes.architecture)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(sizes.vocabulary)
    writer.add_context_length(32768)
    writer.add_block_count(sizes.layers)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.inner)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_key_length(sizes.head_size)
    writer.add_value_length(sizes.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(sizes.rope_base)
    if sizes.experts:
        writer.add_expert_count(sizes.experts)
        writer.add_expert_used_count(sizes.chosen)
        writer.add_expert_feed_forward_length(sizes.inner)
    if sizes.architecture == "gpt-oss":
        writer.add_sliding_window(128)
    if sizes.recurrent_heads:
        writer.add_rope_dimension_count(sizes.head_size // 4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        writer.add_full_attention_interval(4)
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(128)
        writer.add_ssm_group_count(sizes.recurrent_heads)
        writer.add_ssm_time_step_rank(sizes.recurrent_heads)
        writer.add_ssm_inner_size(sizes.recurrent_heads * 128)
    for name, data, kind in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
