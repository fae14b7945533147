"""GGUF files of gpt-oss and Qwen3.5, laid out as llama.cpp's converter does, with random weights.

Each is held to transformers, and to llama.cpp if its `llama-debug` is on the path.
"""

import shutil
import subprocess

import numpy as np
import pytest
from language_models import WHOLE_BLOCKS, YARN, extra, save_gguf, stock_logits, stock_model

from shapewise.models import load

gguf, torch = extra("gguf"), pytest.importorskip("torch")
LETTERS = [chr(code) for code in range(0x100, 0x100 + WHOLE_BLOCKS["vocab_size"])]
PROMPT = np.random.default_rng(0).integers(3, len(LETTERS), 45).tolist()


def written(path, stock, architecture, tensors, keys):
    def add(writer):
        writer.add_value_length(stock.config.head_dim)
        writer.add_rope_freq_base(stock.config.rope_parameters["rope_theta"])
        for key, value in keys.items():
            writer.add_key_value(f"{architecture}.{key}", value, _value_type(value))
        writer.add_tokenizer_model("llama")
        writer.add_token_list(LETTERS)
        writer.add_token_scores([0.0] * len(LETTERS))
        writer.add_add_bos_token(False)
        writer.add_add_space_prefix(False)
        for name, array in tensors.items():
            kind = gguf.GGMLQuantizationType.MXFP4 if array.dtype == np.uint8 else None
            writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=kind)

    sizes = stock.config.to_dict()
    sizes["num_hidden_layers"] += keys.get("nextn_predict_layers", 0)
    save_gguf(path, {}, sizes, family=architecture, edit=add)
    return path


def _value_type(value):
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)


def renamed(architecture, tensors):
    names = gguf.TensorNameMap(architecture, 9)
    return {
        names.get_name(name, (".weight", ".bias")).replace("ffn_norm", "post_attention_norm"): array
        for name, array in tensors.items()
    }


def gpt_oss(path, in_mxfp4):
    stock = stock_model(
        "gpt_oss", WHOLE_BLOCKS, head_dim=32, swiglu_limit=7.0, swiglu_alpha=1.702, rope_parameters=YARN
    )
    tensors = {}
    for name, weights in stock.named_parameters():
        parts = {name.replace("sinks", "sinks.weight"): weights.numpy()}
        if ".experts." in name:
            name = name.replace("_bias", ".bias") if name.endswith("_bias") else f"{name}.weight"
            parts = {name: weights.numpy()}
        if "gate_up" in name:
            parts = {
                name.replace("gate_up", part): weights.numpy()[..., i::2]
                for i, part in enumerate(("gate", "up"))
            }
        for name, array in parts.items():
            tensors[name] = array = array.mT if array.ndim == 3 else array
            if array.ndim == 3 and in_mxfp4:
                tensors[name] = gguf.quantize(np.ascontiguousarray(array), gguf.GGMLQuantizationType.MXFP4)
                array[...] = gguf.dequantize(tensors[name], gguf.GGMLQuantizationType.MXFP4)
    keys = {"expert_count": 5, "expert_used_count": 3, "expert_feed_forward_length": 160}
    keys |= {"attention.sliding_window": 5, "rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    keys["rope.scaling.original_context_length"] = 160
    keys |= {"rope.scaling.yarn_attn_factor": 0.5, "rope.scaling.yarn_beta_fast": 4.0}  # which it ignores
    return stock, written(path, stock, "gpt-oss", renamed(gguf.MODEL_ARCH.GPT_OSS, tensors), keys)


def qwen3_5(path, drafts):
    sizes = {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "head_dim": 32,
    }
    stock = stock_model(
        "qwen3_5_text", WHOLE_BLOCKS, linear_key_head_dim=16, linear_value_head_dim=16, **sizes
    )

    def tiled(array, first=0):
        """The value heads that share a key head are moved apart."""
        values = array[first:].reshape(2, 3, -1, *array.shape[1:]).swapaxes(0, 1)
        return np.concatenate([array[:first], values.reshape(-1, *array.shape[1:])])

    tensors = {}
    for name, weights in stock.named_parameters():
        array = weights.numpy().squeeze()
        if "norm" in name:
            array = array + ("linear_attn" not in name)
        elif "out_proj" in name:
            array = tiled(array.T).T
        elif "linear_attn" in name:
            array = tiled(array, 64 if "qkv" in name or "conv1d" in name else 0)
        tensors[name.replace("dt_bias", "dt_proj.bias")] = -np.exp(array) if "A_log" in name else array
    tensors = renamed(gguf.MODEL_ARCH.QWEN35, tensors)
    keys = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.group_count": 2, "ssm.time_step_rank": 6}
    keys |= {"ssm.inner_size": 96, "full_attention_interval": 2, "rope.dimension_count": 8}
    keys["rope.dimension_sections"] = [2, 1, 1, 0]
    if drafts:
        keys["nextn_predict_layers"] = 1
        tensors |= {name.replace("blk.3", "blk.4"): array for name, array in tensors.items()}
        tensors |= {f"blk.4.nextn.{name}norm.weight": np.ones(96, np.float32) for name in "eh"}
        tensors["blk.4.nextn.eh_proj.weight"] = np.ones((96, 192), np.float32)
    return stock, written(path, stock, "qwen35", tensors, keys)


def llama_cpp_logits(path):
    """Those after the prompt's last token."""
    text = "".join(LETTERS[i] for i in PROMPT)
    command = ["llama-debug", "-m", path, "-p", text, "--save-logits", "--logits-output-dir", path.parent]
    command += ["-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    subprocess.run(command, check=True, capture_output=True)
    assert np.fromfile(path.with_name("llamacpp-m-tokens.bin"), np.int32).tolist() == PROMPT
    return np.fromfile(path.with_name("llamacpp-m.bin"), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "variant"), [(gpt_oss, False), (gpt_oss, True), (qwen3_5, False), (qwen3_5, True)]
)
def test_a_file_gives_the_logits_of_transformers_and_of_llama_cpp(make, variant, tmp_path):
    stock, path = make(tmp_path / "m.gguf", variant)
    logits = load(path, None).logits(PROMPT)
    np.testing.assert_allclose(logits, stock_logits(stock, PROMPT), atol=2e-3)
    if shutil.which("llama-debug"):
        rounds_activations = make is gpt_oss and variant
        np.testing.assert_allclose(
            logits[-1], llama_cpp_logits(path), atol=0.3 if rounds_activations else 2e-3
        )
