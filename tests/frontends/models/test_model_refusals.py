"""What a model's files, and a prompt, may get wrong. Each is refused by name before anything is compiled."""

import json

import numpy as np
import pytest
from language_models import LLAMA3_ROPE, ODD, WHOLE_BLOCKS, gguf, random_llama, save_folder, save_gguf

from shapewise import ShapewiseError
from shapewise.models import load


def refusal(*arguments, **options):
    with pytest.raises(ShapewiseError) as caught:
        load(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "config.json: error: the architecture 'gemma2' is not supported"),
        ({"model_type": ["llama"]}, "the architecture ['llama']"),
        ({"architectures": ["MyLlama"], "auto_map": {"AutoModel": "mine.MyLlama"}}, "the class ['MyLlama']"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "the RoPE variant 'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, "the RoPE variant 'dynamic'"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 10}}}, "'full_attention'"),
        ({"rope_scaling": LLAMA3_ROPE | {"factor": None}}, "factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"hidden_act": "gelu"}, "the activation 'gelu'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "the tensor format 'gptq'"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "42"}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be a whole number in 1..1,024"),
        ({"num_key_value_heads": 2}, "3 heads cannot share 2 key heads"),
        ({"head_dim": 7}, "the head size cannot be 7"),
        ({"intermediate_size": 78}, "gate_proj.weight' is [77, 42], but the config implies [78, 42]"),
        ({"num_hidden_layers": 4}, "'model.layers.3.input_layernorm.weight' is missing"),
        ({"num_hidden_layers": 2}, "'model.layers.2.input_layernorm.weight' is no part"),
        ({"model_type": "qwen3", "head_dim": 14}, "q_norm.weight' is missing"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_config_that_we_cannot_run(changes, message, tmp_path):
    assert message in refusal(save_folder(tmp_path, random_llama(), **changes), None)


def test_tensors_that_we_cannot_run(tmp_path):
    tensors = random_llama()
    integers = tensors | {"lm_head.weight": np.ones((101, 42), np.int8)}
    assert "'lm_head.weight': the format 'int8'" in refusal(save_folder(tmp_path, integers), None)
    del tensors["lm_head.weight"]
    assert "'lm_head.weight' is missing" in refusal(save_folder(tmp_path, tensors), None)


def test_missing_and_truncated_files(tmp_path):
    assert "no such file or folder" in refusal(tmp_path / "absent")
    assert "config.json: error: cannot read it" in refusal(tmp_path)
    weights = save_folder(tmp_path, random_llama()) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors: it is truncated" in refusal(tmp_path)
    assert "no GGUF file" in refusal(weights)
    weights.rename(tmp_path / "pytorch_model.bin")
    assert "pickles" in refusal(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "2.safetensors"}}))
    assert "the shard '2.safetensors' is missing" in refusal(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": ')
    assert "config.json: error: it is truncated or damaged" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "phi3"}, "the architecture 'phi3'"),
        ({"kind": "TQ1_0"}, "tensor 'token_embd.weight': the format 'TQ1_0'"),
        ({"edit": lambda w: w.add_rope_scaling_type(gguf.RopeScalingType.YARN)}, "the RoPE variant 'yarn'"),
        ({"edit": lambda w: w.add_rope_dimension_count(16)}, "RoPE on part of a head"),
        ({"edit": lambda w: w.add_expert_count(8)}, "llama with 8 experts"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "",
)
def test_a_gguf_file_that_we_cannot_run(options, message, tmp_path):
    sizes = ODD | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    save_gguf(tmp_path / "m.gguf", random_llama(sizes), sizes, **options)
    assert message in refusal(tmp_path / "m.gguf", None)


@pytest.mark.parametrize("keep", [4, 30, 600, -100])
def test_a_truncated_gguf_file(keep, tmp_path):
    save_gguf(path := tmp_path / "m.gguf", random_llama(WHOLE_BLOCKS), WHOLE_BLOCKS, "Q8_0")
    path.write_bytes(path.read_bytes()[:keep])
    assert "m.gguf: error: it is truncated or damaged" in refusal(path)


def test_a_split_gguf_file_loads_only_whole(tmp_path):
    tensors = random_llama()
    save_gguf(tmp_path / "m.gguf", tensors, ODD, split_max_tensors=16)
    first, second = sorted(tmp_path.iterdir())
    assert load(first, None).nbytes >= sum(array.nbytes for array in tensors.values())
    assert "give the first" in refusal(second, None)
    second.unlink()
    assert "shard 2 of 2 is missing" in refusal(first, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "unknown weights 'int3'"),
        ({"context": 0}, "context must be"),
        ({"threads": 0}, "threads"),
        ({"policy": "fussed"}, "fussed"),
    ],
)
def test_bad_options(options, message, tmp_path):
    assert message in refusal(tmp_path, **options)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([], {}, "the prompt is empty"),
        ([1, 101], {}, r"id 101, at position 1, is out of the range 0\.\.100"),
        ([-1], {}, "id -1"),
        ([1] * 17, {}, "17 tokens, past the context of 16"),
        ([1.5], {}, "integer ids"),
        ([[1], [2, 3]], {}, "flat sequence"),
        ("hello", {}, "integer ids"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens must be"),
        ([1], {"temperature": float("nan")}, "temperature must be"),
        ([1], {"top_p": 0}, "top_p must be"),
        ([1], {"seed": "a"}, "seed must be"),
    ],
)
def test_a_bad_prompt_is_refused_at_the_call(ids, options, message, tmp_path):
    model = load(save_folder(tmp_path, random_llama()), None, context=16)
    with pytest.raises(ShapewiseError, match=message):
        model.generate(ids, **{"max_new_tokens": 1} | options)
    if not options:
        with pytest.raises(ShapewiseError, match=message):
            model.logits(ids)
