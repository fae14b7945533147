"""`accelerate` on pretrained models, which are downloaded from the Hugging Face Hub."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The three primary colours are",
    "In the morning, before anyone else was awake, the baker went to",
]


@pytest.fixture(scope="module", autouse=True)
def libraries():
    """Imported here, so that collecting the quick tests does not pay for them."""
    global torch, transformers, accelerate
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from shapewise.torch import accelerate
    from shapewise.torch.threads import one_thread

    # Beside other test workers, the stock model's spinning threads would be many times slower.
    with one_thread():
        yield


def load_smollm():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)


@pytest.fixture(scope="module")
def stock():
    return load_smollm()


@pytest.fixture(scope="module")
def accelerated():
    model = load_smollm()
    report = accelerate(model, None)
    assert (len(report.replaced), report.skipped) == (30 + 211, {})
    return model


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("prompts", [SENTENCES[1:], SENTENCES], ids=["single", "padded"])
def test_smollm_generates_the_same_tokens(stock, accelerated, tokenizer, prompts, cache):
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    options = {"max_new_tokens": 24, "do_sample": False, "cache_implementation": cache}
    assert accelerated.generate(**inputs, **options).tolist() == stock.generate(**inputs, **options).tolist()


@pytest.mark.parametrize(("weights", "allowed"), [("int8", 0.02), ("int4", 0.5)])
def test_quantized_smollm_keeps_its_perplexity(stock, tokenizer, weights, allowed):
    text = (ROOT / "benchmarks" / "models.txt").read_text()
    tokens, model = tokenizer(text, return_tensors="pt").input_ids, load_smollm()
    assert not accelerate(model, weights).skipped
    with torch.no_grad():
        ours, theirs = (each(tokens, labels=tokens).loss.exp().item() for each in (model, stock))
    assert ours == pytest.approx(theirs, rel=allowed)


def test_minilm_gives_the_same_embeddings():
    inputs = transformers.AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(MINILM)
    expected = model(**inputs).last_hidden_state
    report = accelerate(model, None)
    assert (list(report.replaced.values()).count("attention"), report.skipped) == (6, {})
    torch.testing.assert_close(model(**inputs).last_hidden_state, expected, rtol=1e-4, atol=2e-5)


def test_the_example_answers():
    done = subprocess.run([sys.executable, ROOT / "examples" / "generate.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Paris" in done.stdout
    assert "int8 linear" in done.stderr
