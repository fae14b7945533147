"""Models of transformers under `torch.compile`."""

import pytest

pytestmark = pytest.mark.slow

SMALL = {"vocab_size": 100, "hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
FAMILIES = {
    "bert": {"intermediate_size": 64},
    "distilbert": {"hidden_dim": 64},
    "roberta": {"intermediate_size": 64},
    "llama": {"intermediate_size": 64, "num_key_value_heads": 2, "use_cache": False},
}


@pytest.fixture(scope="module", autouse=True)
def libraries():
    """Imported here, so that collecting the quick tests does not pay for them."""
    global torch, transformers, Compiled
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from compiling import Compiled

    from shapewise.torch.threads import one_thread

    # Beside other test workers, the stock model's spinning threads would be many times slower.
    with one_thread():
        yield


def check_padded(compiled, rows, length):
    ids = torch.randint(3, 100, (rows, length))
    ids[0, length // 2 :] = 1
    inputs = {"input_ids": ids, "attention_mask": (ids != 1).long()}
    with torch.inference_mode():
        torch.testing.assert_close(compiled(**inputs)[0], compiled.model(**inputs)[0], rtol=0, atol=1e-4)


def small(family, attention):
    torch.manual_seed(0)
    # With the usual small weights, attention would be almost uniform, right or wrong.
    config = transformers.AutoConfig.for_model(family, **SMALL, **FAMILIES[family], initializer_range=0.2)
    return transformers.AutoModel.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_natively(family, attention):
    check_padded(compiled := Compiled(small(family, attention)), 2, 9)
    # RoBERTa counts its positions with a running sum of integers.
    assert (compiled.native_calls, compiled.left) == ((2, {"cumsum"}) if family == "roberta" else (1, set()))


@pytest.mark.parametrize(("family", "attention"), [("bert", "eager"), ("llama", "sdpa")])
def test_one_graph_serves_every_size(family, attention):
    compiled = Compiled(small(family, attention), dynamic=True)
    for shape in [(2, 9), (3, 14)]:
        check_padded(compiled, *shape)
    assert (compiled.graphs, compiled.native_calls) == (1, 1)


def test_minilm_is_one_native_call():
    compiled = Compiled(transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))
    for shape in [(2, 9), (3, 14)]:
        check_padded(compiled, *shape)
        assert (compiled.native_calls, compiled.left) == (1, set())
