"""What a model's files, and a prompt, may get wrong. Each is refused by name before anything is compiled."""

import json

import ml_dtypes
import numpy as np
import pytest
from language_models import (
    EXPERTS,
    LLAMA3_ROPE,
    ODD,
    WHOLE_BLOCKS,
    extra,
    random_llama,
    save_folder,
    save_gguf,
)

from shapewise import ShapewiseError
from shapewise.models import load

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
MIXTRAL = EXPERTS | {"model_type": "mixtral"}
QWEN3_5 = {"model_type": "qwen3_5_text"}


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
        ({"rope_scaling": {"type": "mrope"}}, "the RoPE variant 'mrope'"),
        ({"is_causal": False}, "is_causal False is not supported"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        (
            {"model_type": "gemma3_text", "use_bidirectional_attention": True},
            "use_bidirectional_attention True",
        ),
        ({"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping 50"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 3}, "layer 'chunked_attention'"),
        ({"model_type": "mistral", "layer_types": ["full_attention"]}, "layer_types must be a list of 3"),
        ({"model_type": "qwen3_5_moe"}, "the architecture 'qwen3_5_moe'"),
        (QWEN3_5 | {"linear_num_value_heads": 24}, "24 recurrent heads cannot share 16 key heads"),
        (QWEN3_5 | {"layer_types": ["sliding_attention"] * 3}, "layer 'sliding_attention'"),
        (QWEN3_5 | {"hidden_act": "gelu_pytorch_tanh"}, "the activation 'gelu_pytorch_tanh'"),
        (QWEN3_5, "'model.layers.0.linear_attn.conv1d.weight' is missing"),
        (EXPERTS | {"model_type": "gpt_oss", "head_dim": 14}, "'model.layers.0.self_attn.sinks' is missing"),
        ({"model_type": "qwen2_moe"}, "the architecture 'qwen2_moe'"),
        (MIXTRAL | {"scoring_func": "sigmoid"}, "the router 'sigmoid'"),
        (MIXTRAL | {"num_experts_per_tok": 6}, "cannot choose 6 of 5 experts"),
        (MIXTRAL, "'model.layers.0.block_sparse_moe.gate.weight' is missing"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": None}}, "weight_block_size"),
        ({"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}}, "scheme 'static'"),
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
    unscaled = tensors | {"lm_head.weight": np.ones((101, 42), ml_dtypes.float8_e4m3fn)}
    fp8 = {"quant_method": "fp8"}
    assert "weight_scale_inv is missing" in refusal(save_folder(tmp_path, unscaled, quantization_config=fp8))
    shared = random_llama(ODD | MIXTRAL) | {"model.layers.0.mlp.shared_expert.up_proj.weight": np.ones(1)}
    assert "shared_expert.up_proj.weight' is no part" in refusal(
        save_folder(tmp_path, shared, **MIXTRAL), None
    )
    del tensors["lm_head.weight"]
    assert "'lm_head.weight' is missing" in refusal(save_folder(tmp_path, tensors), None)


def test_missing_and_truncated_files(tmp_path):
    assert "no such file or folder" in refusal(tmp_path / "absent")
    assert "it holds no config.json" in refusal(tmp_path)
    (tmp_path / "m.gguf").touch()
    assert "but GGUF files such as 'm.gguf'; give the path" in refusal(tmp_path)
    (tmp_path / "m.gguf").unlink()
    weights = save_folder(tmp_path, random_llama()) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "model.safetensors: it is truncated" in refusal(tmp_path)
    weights.write_text(POINTER)
    assert "model.safetensors: error: it is only a Git LFS pointer" in refusal(tmp_path)
    weights.rename(tmp_path / "pytorch_model.bin")
    assert "pickles" in refusal(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "2.safetensors"}}))
    assert "it holds no 2.safetensors" in refusal(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": ')
    assert "config.json: error: it is truncated or damaged" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "phi2"}, "the architecture 'phi2'"),
        ({"kind": "TQ1_0"}, "tensor 'token_embd.weight': the format 'TQ1_0'"),
        ({"edit": lambda w: w.add_string("llama.rope.scaling.type", "mrope")}, "the RoPE variant 'mrope'"),
        ({"edit": lambda w: w.add_rope_dimension_count(16)}, "partial_rotary_factor 0.25"),
        ({"edit": lambda w: w.add_expert_count(8)}, "expert_used_count is missing"),
        ({"edit": lambda w: w.add_uint32("llama.expert_gating_func", 2)}, "the router's gating 2"),
        ({"edit": lambda w: w.add_causal_attention(False)}, "attention.causal False"),
        ({"endianess": 1}, "big-endian"),
    ],
    ids=lambda value: str(value)[:20] if isinstance(value, str) else "",
)
def test_a_gguf_file_that_we_cannot_run(options, message, tmp_path):
    sizes = ODD | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    options = options | {"endianess": extra("gguf").GGUFEndian(options.get("endianess", 0))}
    save_gguf(tmp_path / "m.gguf", random_llama(sizes), sizes, **options)
    assert message in refusal(tmp_path / "m.gguf", None)


@pytest.mark.parametrize(
    ("sizes", "removed", "name"),
    [
        (ODD, "model.norm", "output_norm"),
        (ODD, "1.post_attention_layernorm", "blk.1.ffn_norm"),
        (ODD, "2.self_attn.o_proj", "blk.2.attn_output"),
        (ODD, "0.mlp.gate_proj", "blk.0.ffn_gate"),
        (ODD | EXPERTS, "experts", "blk.0.ffn_gate_exps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_a_gguf_file_lacks_has_the_name_that_it_would_have_there(
    sizes, removed, name, tmp_path
):
    def add_experts(writer):
        writer.add_expert_count(sizes.get("num_local_experts", 0))
        writer.add_expert_used_count(1)

    tensors = {name: array for name, array in random_llama(sizes).items() if removed not in name}
    save_gguf(tmp_path / "m.gguf", tensors, sizes, edit=add_experts)
    assert f"tensor '{name}.weight' is missing" in refusal(tmp_path / "m.gguf", None)


def test_so_has_one_that_a_folder_lacks(tmp_path):
    tensors = random_llama()
    gemma = {"model_type": "gemma3_text", "head_dim": 14}
    norms = {f"model.layers.0.self_attn.{name}_norm.weight": np.ones(14, np.float32) for name in "qk"}
    message = refusal(save_folder(tmp_path, tensors | norms, **gemma), None)
    assert "'model.layers.0.pre_feedforward_layernorm.weight' is missing" in message
    fused = [tensors.pop(f"model.layers.{i}.self_attn.{name}_proj.weight") for i in (0, 1) for name in "qkv"]
    tensors["model.layers.0.self_attn.qkv_proj.weight"] = np.concatenate(fused[:3])
    message = refusal(save_folder(tmp_path, tensors, model_type="phi3"), None)
    assert "'model.layers.1.self_attn.qkv_proj.weight' is missing" in message


def test_the_keys_of_yarn_that_llama_cpp_ignores_change_nothing(tmp_path):
    def add_yarn(writer):
        writer.add_string("llama.rope.scaling.type", "yarn")
        writer.add_rope_scaling_factor(4.0)
        for key, value in keys.items():
            writer.add_float32(f"llama.rope.scaling.yarn_{key}", value)

    ropes = []
    for keys in ({}, {"attn_factor": 0.8, "beta_fast": 4.0, "beta_slow": 3.0}):  # noqa: B007
        save_gguf(tmp_path / "m.gguf", random_llama(), ODD, edit=add_yarn)
        ropes.append(load(tmp_path / "m.gguf", None).config.ropes[0])
    assert ropes[0].scale == ropes[1].scale == pytest.approx(1 + np.log(4) / 10)
    assert np.array_equal(ropes[0].frequencies, ropes[1].frequencies)


@pytest.mark.parametrize("keep", [4, 30, 600, -100])
def test_a_truncated_gguf_file(keep, tmp_path):
    save_gguf(path := tmp_path / "m.gguf", random_llama(WHOLE_BLOCKS), WHOLE_BLOCKS, "Q8_0")
    path.write_bytes(path.read_bytes()[:keep])
    assert "m.gguf: error: it is truncated or damaged" in refusal(path)


def test_a_file_that_is_no_gguf_file(tmp_path):
    extra("gguf")
    (path := tmp_path / "m.gguf").write_text("{}")
    assert "no GGUF file" in refusal(path)
    path.write_text(POINTER)
    assert "Git LFS pointer" in refusal(path)


def test_longrope_is_refused_past_its_first_length(tmp_path):
    scaling = {"type": "longrope", "short_factor": [1] * 7, "original_max_position_embeddings": 64}
    folder = save_folder(tmp_path, random_llama(), rope_scaling=scaling)
    assert "longrope is supported only for the first 64" in refusal(folder, context=65)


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
        ([1], {"top_k": 1.5}, "top_k must be"),
        ([1], {"min_p": 1.5}, "min_p must be"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty must be"),
        ([1], {"typical_p": 0.5}, "unknown option 'typical_p'"),
    ],
)
def test_a_bad_prompt_is_refused_at_the_call(ids, options, message, tmp_path):
    model = load(save_folder(tmp_path, random_llama()), None, context=16)
    with pytest.raises(ShapewiseError, match=message):
        model.generate(ids, **{"max_new_tokens": 1} | options)
    if not options:
        for run in (model.logits, model.log_probs, lambda ids: model.beam_search(ids, 1)):
            with pytest.raises(ShapewiseError, match=message):
                run(ids)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda model: model.generate_batch([], 1), "the batch is empty"),
        (lambda model: model.generate_batch([[1], []], 1), "prompt 1 is empty"),
        (lambda model: model.generate_batch([[1], [1] * 17], 1), "prompt 1 has 17 tokens, past the context"),
        (lambda model: model.generate_batch([1, 2], 1), "prompt 0 must be a flat sequence"),
        (lambda model: model.generate_batch(None, 1), "a batch is a sequence of prompts"),
        (lambda model: model.beam_search([1], 1, beams=0), "beams must be"),
        (lambda model: model.phase("decoding"), "did you mean 'decode'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch_is_refused_at_the_call(run, message, tmp_path):
    with pytest.raises(ShapewiseError, match=message):
        run(load(save_folder(tmp_path, random_llama()), None, context=16))
