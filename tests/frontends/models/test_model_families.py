"""Each family, from a folder and from a GGUF file, against transformers."""

import numpy as np
import pytest
from front_door import ROOT
from language_models import (
    FAMILIES,
    ODD,
    WHOLE_BLOCKS,
    random_ids,
    save_gguf,
    stock_logits,
    stock_model,
)

from shapewise.models import load

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
torch = pytest.importorskip("torch")


def stock_tokens(model, prompt, count):
    model.generation_config.eos_token_id = None
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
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
    model, prompt = load(tmp_path, None), random_ids(601)  # several chunks
    np.testing.assert_allclose(model.logits(prompt), stock_logits(stock, prompt), atol=1e-3)
    assert list(model.generate(prompt, 20, stop_at_eos=False)) == stock_tokens(stock, prompt, 20)


@pytest.mark.slow
def test_odd_sizes_and_biases_survive_quantizing(tmp_path):
    stock, prompt = stock_model("llama", attention_bias=True, mlp_bias=True), random_ids(37)
    stock.to(torch.bfloat16).save_pretrained(tmp_path)
    assert 1e-4 < error(load(tmp_path).logits(prompt), stock_logits(stock.float(), prompt)) < 0.06


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kind"), [("llama", "Q4_0"), ("qwen2", "BF16"), ("qwen3", "Q8_0")])
def test_a_gguf_file_gives_the_logits_of_its_dequantized_weights(family, kind, tmp_path):
    changes = {"llama": {}, "qwen2": {"use_sliding_window": False}, "qwen3": {"head_dim": 16}}[family]
    stock = stock_model(family, WHOLE_BLOCKS, **changes)

    def add_rope(writer):
        writer.add_rope_freq_base(base := stock.config.rope_parameters["rope_theta"])
        if family == "llama":
            scaled = stock.model.rotary_emb.inv_freq.numpy()
            plain = base ** -np.linspace(0, 1, len(scaled), endpoint=False)
            writer.add_tensor("rope_freqs.weight", (plain / scaled).astype(np.float32))

    tensors = {name: weights.numpy() for name, weights in stock.named_parameters()}
    held = save_gguf(path := tmp_path / "m.gguf", tensors, stock.config.to_dict(), kind, family, add_rope)
    stock.load_state_dict({name: torch.tensor(array) for name, array in held.items()}, strict=False)
    model, prompt = load(path, None), random_ids(90)
    np.testing.assert_allclose(model.logits(prompt), stock_logits(stock, prompt), atol=2e-3)
    assert model.nbytes < 1.15 * path.stat().st_size


@pytest.mark.slow
def test_smollm2():
    transformers = pytest.importorskip("transformers")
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
    assert "Paris" in "".join(model.tokenizer.decode(answer))

    text = model.tokenizer.encode((ROOT / "benchmarks/models.txt").read_text(encoding="utf-8"))
    truth = stock_logits(stock, text)
    for weights, most, size in (("int8", 0.005, 1.1), ("int4", 0.19, 0.7)):
        model = load(SMOLLM2, weights)
        assert divergence(model.logits(text), truth) < most
        assert model.nbytes < size * stock.num_parameters()


@pytest.mark.parametrize(
    "rope",
    [FAMILIES["llama"]["rope_parameters"], {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0}],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_frequencies_match(rope, tmp_path):
    stock = stock_model("llama", ODD, head_dim=32, rope_parameters=rope)
    stock.save_pretrained(tmp_path)
    expected = stock.model.rotary_emb.inv_freq.numpy()
    np.testing.assert_allclose(load(tmp_path, None).config.frequencies, expected, rtol=1e-5)
