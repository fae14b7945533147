"""Each family, from a folder and from a GGUF file, against transformers."""

import json
from itertools import zip_longest

import numpy as np
import pytest
from front_door import ROOT
from language_models import (
    FAMILIES,
    LLAMA3_ROPE,
    ODD,
    WHOLE_BLOCKS,
    YARN,
    extra,
    random_ids,
    save_gguf,
    stock_logits,
    stock_model,
)

from shapewise import ShapewiseError
from shapewise.models import load

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")


def stock_tokens(model, prompt, count, eos_token_id=None, **options):
    model.generation_config.eos_token_id = eos_token_id
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, **options
    )
    return output[0, len(prompt) :].tolist()


def error(ours, truth):
    return np.linalg.norm(ours - truth) / np.linalg.norm(truth)


def divergence(ours, truth):
    ours, truth = (torch.tensor(logits).log_softmax(-1) for logits in (ours, truth))
    return (truth.exp() * (truth - ours)).sum(-1).mean().item()


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_greedy_tokens_match_from_shards(family, tmp_path):
    stock = stock_model(family)
    stock.save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model, prompt = load(tmp_path, None), random_ids(300 if family in ("llama", "qwen3_5_text") else 37)
    np.testing.assert_allclose(model.logits(prompt), stock_logits(stock, prompt), atol=1e-3)
    if family in ("llama", "gemma3_text", "granitemoe"):
        assert list(model.generate(prompt, 20, stop_at_eos=False)) == stock_tokens(stock, prompt, 20)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "weights", "most"), [("llama", "int8", 0.06), ("mixtral", "int4", 0.5)])
def test_odd_sizes_and_biases_survive_quantizing(family, weights, most, tmp_path):
    stock, prompt = stock_model(family, attention_bias=True, mlp_bias=True), random_ids(37)
    stock.to(torch.bfloat16).save_pretrained(tmp_path)
    assert 1e-4 < error(load(tmp_path, weights).logits(prompt), stock_logits(stock.float(), prompt)) < most


def rewritten(folder, removed=(), **changes):
    """The model that transformers loads after these changes to config.json."""
    entries = json.loads((folder / "config.json").read_text())
    entries = {key: value for key, value in entries.items() if key not in removed}
    (folder / "config.json").write_text(json.dumps(entries | changes))
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    ).requires_grad_(False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "built", "changes"),
    [
        ("mistral", {}, {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"attention_bias": False}),
        (
            "qwen3_moe",
            {"norm_topk_prob": True, "decoder_sparse_step": 3},
            {"use_sliding_window": True, "sliding_window": 4},
        ),
        (
            "gemma3_text",
            {},
            {
                "layer_types": None,
                "sliding_window_pattern": 3,
                "rope_parameters": None,
                "rope_theta": 50.0,
                "rope_local_base_freq": 9.0,
            },
        ),
        ("smollm3", {}, {"no_rope_layers": [0, 1, 0], "layer_types": None}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keys_that_change_the_answer_of_transformers(family, built, changes, tmp_path):
    (stock := stock_model(family, **built)).save_pretrained(tmp_path)
    truth = stock_logits(rewritten(tmp_path, **changes), prompt := random_ids(14))
    assert np.abs(truth - stock_logits(stock, prompt)).max() > 0.05
    np.testing.assert_allclose(load(tmp_path, None).logits(prompt), truth, atol=1e-3)


@pytest.mark.slow
def test_experts_that_are_saved_as_one_tensor(tmp_path):
    stock, prompt = stock_model("qwen3_moe"), random_ids(14)
    stock.save_pretrained(tmp_path, save_original_format=False)
    np.testing.assert_allclose(load(tmp_path, None).logits(prompt), stock_logits(stock, prompt), atol=1e-3)


@pytest.mark.slow
def test_the_text_model_of_a_gemma_that_also_sees(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = stock_model("gemma3_text", final_logit_softcapping=None)
    config = transformers.Gemma3Config(text_config=text.config, vision_config=vision, eos_token_id=[2, 6])
    stock, prompt = transformers.Gemma3ForConditionalGeneration(config).requires_grad_(False), random_ids(14)
    stock.model.language_model.load_state_dict(text.model.state_dict())
    stock.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    model = load(tmp_path, None)
    np.testing.assert_allclose(model.logits(prompt), stock_logits(stock, prompt), atol=1e-3)
    assert model.config.end_ids == {2, 6}


@pytest.mark.slow
def test_the_text_model_of_a_qwen_that_also_sees_and_drafts(tmp_path):
    from safetensors.torch import load_file, save_file

    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 42}
    text = stock_model("qwen3_5_text", linear_conv_kernel_dim=2, linear_num_key_heads=6, attention_bias=True)
    config = transformers.Qwen3_5Config(
        text_config=text.config, vision_config=vision, tie_word_embeddings=True
    )
    stock, prompt = transformers.Qwen3_5ForConditionalGeneration(config).requires_grad_(False), random_ids(14)
    stock.model.language_model.load_state_dict(text.model.state_dict())
    stock.save_pretrained(tmp_path)
    save_file(load_file(path := tmp_path / "model.safetensors") | {"mtp.fc.weight": torch.ones(1)}, path)
    np.testing.assert_allclose(load(tmp_path, None).logits(prompt), stock_logits(stock, prompt), atol=1e-3)


@pytest.mark.slow
def test_the_experts_of_gpt_oss_stay_in_mxfp4(tmp_path):
    from safetensors.torch import load_file, save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (stock := stock_model("gpt_oss", WHOLE_BLOCKS)).save_pretrained(tmp_path)
    tensors, prompt = load_file(path := tmp_path / "model.safetensors"), random_ids(14)
    for name, floats in stock.named_parameters():
        if name.endswith("_proj"):
            experts, inputs, outputs = tensors.pop(name).shape
            scales = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
            blocks = torch.randint(256, (*scales.shape, 16), dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats[:] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    save_file(tensors, path)
    entries = json.loads((tmp_path / "config.json").read_text())
    entries["quantization_config"] = {"quant_method": "mxfp4"}
    (tmp_path / "config.json").write_text(json.dumps(entries))
    model, truth = load(tmp_path, None), stock_logits(stock, prompt)
    np.testing.assert_allclose(model.logits(prompt), truth, atol=2e-3)
    assert model.nbytes < 1.2 * path.stat().st_size
    assert error(load(tmp_path).logits(prompt), truth) < 0.2
    del tensors["model.layers.1.mlp.experts.down_proj_scales"]
    save_file(tensors, path)
    with pytest.raises(ShapewiseError, match="down_proj_scales' must hold a scale"):
        load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_batches_beams_and_later_turns_give_the_ids_of_transformers(family, tmp_path, monkeypatch):
    stock, ends = stock_model(family), list(range(0, 101, 9))
    stock.generation_config.eos_token_id = ends
    stock.save_pretrained(tmp_path)
    model, prompts = load(tmp_path, None), [random_ids(count) for count in (37, 1, 16)]
    alone = [stock_tokens(stock, prompt, 12, ends) for prompt in prompts]
    assert list(map(list, zip_longest(*alone))) == list(model.generate_batch(prompts, 12))
    assert len(set(map(len, alone))) > 1
    for prompt in map(random_ids, (2, 19, 35)):
        assert model.beam_search(prompt, 10, beams=3) == stock_tokens(stock, prompt, 10, ends, num_beams=3)

    offsets, step = [], model._step
    monkeypatch.setattr(
        model, "_step", lambda *given, **states: offsets.append(given[2][0]) or step(*given, **states)
    )

    def first_offset(prompt):
        offsets.clear()
        assert list(model.generate(prompt, 6, stop_at_eos=False)) == stock_tokens(stock, prompt, 6)
        return offsets[0]

    # A recurrent model goes back to the last chunk that started 16 tokens or more before its prompt's end.
    text, recurs = random_ids(47), family == "qwen3_5_text"
    assert first_offset(text[:40]) == 0
    assert first_offset([*text[:40], *stock_tokens(stock, text[:40], 6), 1]) == (16 if recurs else 45)
    assert first_offset([*text[:37], 1, 2, 3]) == (16 if recurs else 37)
    assert first_offset([*text[:15], 1, 2, 3]) == (0 if recurs else 15)
    model.logits(text[::-1])
    assert first_offset([*text[::-1], 1]) == (0 if recurs else 47)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "phi3"])
def test_block_scaled_fp8(family, tmp_path):
    from safetensors.torch import load_file, save_file

    stock_model(family).save_pretrained(tmp_path)
    tensors, stored = load_file(path := tmp_path / "model.safetensors"), {}
    for name, floats in tensors.items():
        if name.endswith("_proj.weight"):
            rows, depth = floats.shape
            stored[f"{name}_scale_inv"] = scales = torch.rand(-(-rows // 8), -(-depth // 16)) / 100 + 0.005
            each = scales.repeat_interleave(8, 0).repeat_interleave(16, 1)[:rows, :depth]
            stored[name] = (floats / each).to(torch.float8_e4m3fn)
            tensors[name] = stored[name].float() * each
    save_file(tensors, path)
    truth = stock_logits(rewritten(tmp_path), prompt := random_ids(14))
    save_file(tensors | stored, path)
    entries = json.loads((tmp_path / "config.json").read_text())
    entries["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [8, 16]}
    (tmp_path / "config.json").write_text(json.dumps(entries))
    np.testing.assert_allclose(load(tmp_path, None).logits(prompt), truth, atol=1e-3)
    assert error(load(tmp_path).logits(prompt), truth) < 0.15


def gguf_entries(stock):
    """What llama.cpp's converter writes, beside the sizes."""
    config = stock.config.to_dict()
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    keys = {
        "expert_count": config.get("num_local_experts") or config.get("num_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "embedding_scale": config.get("embedding_multiplier"),
        "attention.scale": config.get("attention_multiplier"),
        "residual_scale": config.get("residual_multiplier"),
        "logit_scale": config.get("logits_scaling"),
        "attention.sliding_window": config.get("sliding_window"),
        "rope.freq_base": rope["rope_theta"],
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")

    def add(writer):
        for key, value in keys.items():
            if value is not None:
                write = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}[
                    type(value)
                ]
                write(f"{writer.arch}.{key}", value)
        if rope["rope_type"] == "llama3":
            scaled = stock.model.rotary_emb.inv_freq.numpy()
            plain = rope["rope_theta"] ** -np.linspace(0, 1, len(scaled), endpoint=False)
            writer.add_tensor("rope_freqs.weight", (plain / scaled).astype(np.float32))

    return add


def gguf_views(stock):
    """The parameters under the names that `save_gguf` takes. They share memory with the model."""
    views = {}
    for name, weights in stock.named_parameters():
        layer = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
        if name.endswith("experts.gate_up_proj"):
            views[f"{layer}.ffn_gate_exps.weight"], views[f"{layer}.ffn_up_exps.weight"] = weights.chunk(2, 1)
        elif name.endswith("experts.down_proj"):
            views[f"{layer}.ffn_down_exps.weight"] = weights
        else:
            views[
                f"{layer}.ffn_gate_inp.weight" if name.endswith(("gate.weight", "router.weight")) else name
            ] = weights
    return views


GGUF_FAMILIES = {
    "llama": ("llama", "Q4_0", {}),
    "qwen2": ("qwen2", "BF16", {"use_sliding_window": False}),
    "qwen3": ("qwen3", "Q8_0", {"head_dim": 16}),
    "granite": ("granite", "Q5_1", {}),
    "gemma3_text": (
        "gemma3",
        "F32",
        {
            "num_hidden_layers": 7,
            "layer_types": None,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "final_logit_softcapping": None,
        },
    ),
    "phi3": ("phi3", "Q8_0", {"partial_rotary_factor": 1.0, "sliding_window": None}),
    "smollm3": (
        "smollm3",
        "F16",
        {
            "num_hidden_layers": 5,
            "no_rope_layer_interval": 4,
            "use_sliding_window": False,
            "sliding_window": None,
        },
    ),
    "granitemoe": ("granitemoe", "Q8_0", {}),
    "mixtral": ("llama", "Q4_0", {"sliding_window": None}),
    "qwen3_moe": (
        "qwen3moe",
        "Q4_1",
        {"moe_intermediate_size": 64, "mlp_only_layers": [], "norm_topk_prob": True},
    ),
    "olmoe": ("olmoe", "F16", {"clip_qkv": None, "num_key_value_heads": 3}),
}


def stock_as_gguf(family, path):
    """A model of transformers whose weights are those of the file, dequantized."""
    architecture, kind, changes = GGUF_FAMILIES[family]
    views = gguf_views(stock := stock_model(family, WHOLE_BLOCKS, **changes))
    offsets = {name: float(architecture == "gemma3" and "norm" in name) for name in views}
    tensors = {name: weights.numpy() + offsets[name] for name, weights in views.items()}
    held = save_gguf(path, tensors, stock.config.to_dict(), kind, architecture, gguf_entries(stock))
    for name, array in held.items():
        views[name][:] = torch.tensor(array - offsets[name])
    return stock


@pytest.mark.slow
@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_a_gguf_file_gives_the_logits_of_its_dequantized_weights(family, tmp_path):
    stock = stock_as_gguf(family, path := tmp_path / "m.gguf")
    model, prompt = load(path, None), random_ids(60)
    np.testing.assert_allclose(model.logits(prompt), stock_logits(stock, prompt), atol=2e-3)
    assert model.nbytes < 1.15 * path.stat().st_size


@pytest.mark.slow
def test_a_gguf_file_with_a_fused_qkv_and_a_rope_factor_of_zero(tmp_path):
    stock, prompt = stock_model("mistral", ODD, sliding_window=None), random_ids(14)
    tensors = {name: weights.numpy() for name, weights in stock.named_parameters()}
    for layer in range(ODD["num_hidden_layers"]):
        q, k, v = (tensors.pop(f"model.layers.{layer}.self_attn.{name}_proj.weight") for name in "qkv")
        q, k = (w.reshape(-1, 2, 9, 42).swapaxes(1, 2).reshape(-1, 42) for w in (q, k))
        tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate([q, k, v])
    save_gguf(
        path := tmp_path / "m.gguf",
        tensors,
        stock.config.to_dict(),
        edit=lambda w: w.add_rope_scaling_factor(0),
    )
    np.testing.assert_allclose(load(path, None).logits(prompt), stock_logits(stock, prompt), atol=1e-3)


@pytest.mark.slow
def test_beams_and_the_repetition_penalty_give_the_ids_of_transformers(tmp_path):
    stock, ends = stock_model("llama"), list(range(0, 101, 9))  # so many that texts do end
    stock.generation_config.eos_token_id = ends
    stock.save_pretrained(tmp_path)
    model, lengths = load(tmp_path, None), set()
    for prompt in map(random_ids, range(1, 16)):
        lengths.add(len(best := model.beam_search(prompt, 10, beams=3)))
        assert best == stock_tokens(stock, prompt, 10, ends, num_beams=3)
        penalized = model.generate(prompt, 10, repetition_penalty=1.4, stop_at_eos=False)
        assert list(penalized) == stock_tokens(stock, prompt, 10, repetition_penalty=1.4)
    assert len(lengths) > 2


@pytest.mark.slow
def test_smollm2():
    extra("tokenizers")
    stock = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).requires_grad_(
        False
    )
    stock_tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model, question = load(SMOLLM2, None), "What is the capital of France?"
    prompt = model.tokenizer.encode(question, chat=True)
    turns = [{"role": "user", "content": question}]
    assert prompt == stock_tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    truth = stock_logits(stock, prompt)
    np.testing.assert_allclose(model.logits(prompt), truth, atol=2e-3)
    answer = list(model.generate(prompt, 40))
    assert answer == stock_tokens(stock, prompt, len(answer)) and answer[-1] == 2
    assert model.beam_search(prompt, 30) == stock_tokens(stock, prompt, 30, 2, num_beams=4)
    assert "Paris" in "".join(model.tokenizer.decode(answer))

    text = model.tokenizer.encode((ROOT / "benchmarks/models.txt").read_text(encoding="utf-8"))
    truth = stock_logits(stock, text)
    for weights, most, size in (("int8", 0.005, 1.1), ("int4", 0.19, 0.7)):
        model = load(SMOLLM2, weights)
        assert divergence(model.logits(text), truth) < most
        assert model.nbytes < size * stock.num_parameters()


UNTRAINED = {key: value for key, value in LLAMA3_ROPE.items() if not key.startswith("original")}
LONG = {"type": "longrope", "short_factor": np.linspace(1, 3, 16).tolist(), "long_factor": [4.0] * 16}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "scaling", "top"),
    [
        ("llama", LLAMA3_ROPE, {}),
        ("llama", UNTRAINED, {}),
        ("llama", LLAMA3_ROPE, {"original_max_position_embeddings": 20}),
        ("llama", {"type": "linear", "factor": 3.0}, {"rope_theta": 100.0}),
        ("llama", YARN, {"original_max_position_embeddings": 40}),
        ("llama", YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 1.3}, {}),
        ("llama", YARN | {"mscale": 0.7, "mscale_all_dim": 2.0, "factor": None}, {}),
        ("phi3", LONG, {"original_max_position_embeddings": 80}),
    ],
    ids=lambda value: "",
)
def test_scaled_frequencies_match(family, scaling, top, tmp_path):
    stock_model(family, ODD, hidden_size=96, partial_rotary_factor=1.0).save_pretrained(tmp_path)
    rotary = rewritten(tmp_path, ["rope_parameters"], rope_scaling=scaling, **top).model.rotary_emb
    model = load(tmp_path, None)
    np.testing.assert_allclose(model.config.ropes[0].frequencies, rotary.inv_freq.numpy(), rtol=1e-5)
    assert model.config.ropes[0].scale == pytest.approx(rotary.attention_scaling)
    assert model.context == (80 if family == "phi3" else 640)
