"""`accelerate` on tiny, random models of many families of transformers: right, or skipped with a reason."""

import copy
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

TEXT = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ENCODER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = TEXT | ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
BART = {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 4, "ffn_dim": 32}.items()
}

GENERATORS = {
    # Each is the model type, its config, and a part of the reason if its attention is to be skipped.
    "tied weights": ("llama", DECODER | {"tie_word_embeddings": True}, None),
    "Conv1D": ("gpt2", TEXT | {"n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.3}, None),
    "sliding window": ("mistral", DECODER | {"sliding_window": 4}, None),
    "softcap": ("gemma2", DECODER | {"sliding_window": 4, "attn_logit_softcapping": 0.5}, None),
    "experts": ("mixtral", DECODER | EXPERTS, None),
    "sinks": ("gpt_oss", DECODER | EXPERTS | {"sliding_window": 4}, "sinks"),
    "alibi": ("bloom", TEXT | {"hidden_size": 32, "n_layer": 2, "n_head": 4}, "computes attention itself"),
    "position biases": (
        "t5",
        TEXT | {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4},
        None,
    ),
    "encoder-decoder": ("bart", TEXT | BART | {"d_model": 32, "init_std": 0.3}, None),
}


@pytest.fixture(autouse=True)
def libraries():
    """Imported here, so that collecting the quick tests does not pay for them."""
    global torch, transformers, accelerate
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from shapewise.torch import accelerate
    from shapewise.torch.threads import one_thread

    torch.manual_seed(0)
    # Beside other test workers, the stock models' spinning threads would be many times slower.
    with one_thread():
        yield


def build(model_type, options, head=None, **loading):
    config = transformers.AutoConfig.for_model(model_type, **options)
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 1
    head = head or ("AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM")
    stock = getattr(transformers, head).from_config(config, **loading).eval()
    return stock, copy.deepcopy(stock)


def batch(padding):
    mask = torch.ones(2, 7, dtype=torch.long)
    mask[1, :padding] = 0
    return {"input_ids": torch.randint(3, 96, (2, 7)) * mask, "attention_mask": mask}


def step_logits(model, inputs, **options):
    options |= {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return torch.stack(model.generate(**inputs, do_sample=False, **options).logits)


@pytest.mark.parametrize("family", GENERATORS)
def test_generation(family):
    model_type, options, reason = GENERATORS[family]
    stock, model = build(model_type, options)
    report = accelerate(model, None)
    assert "linear" in report.replaced.values()
    assert ("attention" in report.replaced.values()) == (reason is None)
    assert reason is None or any(reason in text for text in report.skipped.values())
    for inputs in (batch(padding=0), batch(padding=3)):
        for how in ({}, {"cache_implementation": "static"}, {"num_beams": 2}):
            expected = step_logits(stock, inputs, **how)
            torch.testing.assert_close(step_logits(model, inputs, **how), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["tied weights", "Conv1D", "position biases"])
def test_quantized_families(family):
    stock, model = build(*GENERATORS[family][:2])
    embeddings = model.get_input_embeddings().weight
    accelerate(model, "int8")
    assert model.get_input_embeddings().weight is embeddings
    inputs = batch(padding=0)
    expected, actual = (twin(**inputs, labels=inputs["input_ids"]).logits for twin in (stock, model))
    assert 0 < (actual - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("model_type", ["bert", "vit"])
def test_encoders_are_not_causal(model_type, implementation):
    options = ENCODER | {"initializer_range": 0.3} | (TEXT if model_type == "bert" else {"image_size": 32})
    stock, model = build(model_type, options, "AutoModel", attn_implementation=implementation)
    assert not accelerate(model, None).skipped
    images = [{"pixel_values": torch.randn(2, 3, 32, 32)}]
    for inputs in [batch(padding=0), batch(padding=3)] if model_type == "bert" else images:
        torch.testing.assert_close(model(**inputs)[0], stock(**inputs)[0], rtol=1e-4, atol=1e-4)


def test_bfloat16():
    stock, model = build("llama", DECODER, dtype=torch.bfloat16)
    accelerate(model, None)
    inputs = batch(padding=0)
    expected, actual = stock(**inputs).logits, model(**inputs).logits
    assert actual.dtype == torch.bfloat16
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_training_is_refused():
    import shapewise as sw

    _, model = build("llama", DECODER | {"attention_dropout": 0.1})
    accelerate(model.train(), None)
    inputs = batch(padding=0)
    with pytest.raises(sw.ShapewiseError, match="inference only"):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
    with pytest.raises(sw.ShapewiseError, match="dropout"):
        model.train()(**inputs)


@pytest.fixture
def attention_calls(monkeypatch):
    import shapewise as sw

    calls, attention = [], sw.attention
    monkeypatch.setattr(
        sw, "attention", lambda *args, **kwargs: calls.append(1) or attention(*args, **kwargs)
    )
    return calls


def test_a_saved_model_runs_in_a_new_process(tmp_path):
    _, model = build("llama", DECODER)
    accelerate(model, "int8")
    inputs = batch(padding=3)
    torch.save((model, inputs, model(**inputs).logits.detach()), tmp_path / "saved.pt")
    script = """
import sys, torch
model, inputs, expected = torch.load(sys.argv[1], weights_only=False)
assert torch.equal(model(**inputs).logits, expected)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved.pt"], check=True)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_continuous_batching(implementation, attention_calls):
    stock, model = build("llama", DECODER, attn_implementation=implementation)
    accelerate(model, None)
    options = {
        "generation_config": transformers.GenerationConfig(
            max_new_tokens=4, do_sample=False, eos_token_id=-1
        ),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            num_blocks=8, max_batch_tokens=32
        ),
        "progress_bar": False,
    }
    expected, actual = (
        [output.generated_tokens for output in twin.generate_batch([[5, 6, 7], [9, 8]], **options).values()]
        for twin in (stock, model)
    )
    assert actual == expected
    assert list(map(len, actual)) == [4, 4]
    assert attention_calls


def test_only_the_accelerated_model_is_switched(attention_calls):
    stock, _ = build("llama", DECODER)
    model, inputs = type(stock)(stock.config), batch(padding=0)
    accelerate(model, None)
    stock(**inputs)
    assert not attention_calls
    copy.deepcopy(model)(**inputs)
    assert len(attention_calls) == 2
    model.set_attn_implementation("eager")
    assert len(model(**inputs, output_attentions=True).attentions) == 2


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("rank", [2, 4])
def test_an_integer_mask_means_what_it_does_to_the_stock_model(implementation, rank):
    import shapewise as sw

    stock, model = build("llama", DECODER, attn_implementation=implementation)
    accelerate(model, None)
    inputs = batch(padding=3)
    if rank == 4:
        inputs["attention_mask"] = torch.randint(-3, 3, (2, 1, 7, 7))
    if (implementation, rank) == ("sdpa", 4):
        for twin, error in ((stock, RuntimeError), (model, sw.ShapewiseError)):
            with pytest.raises(error, match="mask"):
                twin(**inputs)
    else:
        expected, actual = (twin(**inputs).logits[:, 3:] for twin in (stock, model))
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_autocast(weights):
    stock, model = build("llama", DECODER | {"initializer_range": 0.1})
    accelerate(model, weights)
    inputs = batch(padding=0)
    with torch.autocast("cpu", torch.bfloat16):
        expected, actual = stock(**inputs).logits, model(**inputs).logits
    assert actual.dtype == expected.dtype
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_a_policy_reaches_attention():
    (_, model), asked = build("llama", DECODER), set()
    accelerate(model, None, policy=lambda problem, target, candidates: asked.add(problem.op) or candidates[0])
    model(**batch(padding=0))
    assert asked == {"attention", "matmul"}
