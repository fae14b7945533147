"""Models of transformers under `torch.compile`."""

import pytest

import shapewise as sw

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


def check_padded(compiled, rows, length, tolerance=1e-4):
    ids = torch.randint(3, 100, (rows, length))
    ids[0, length // 2 :] = 1
    inputs = {"input_ids": ids, "attention_mask": (ids != 1).long()}
    with torch.inference_mode():
        torch.testing.assert_close(compiled(**inputs)[0], compiled.model(**inputs)[0], rtol=0, atol=tolerance)


def small(family, attention):
    torch.manual_seed(0)
    # With the usual small weights, attention would be almost uniform, right or wrong.
    config = transformers.AutoConfig.for_model(family, **SMALL, **FAMILIES[family], initializer_range=0.2)
    return transformers.AutoModel.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_natively(family, attention):
    check_padded(compiled := Compiled(small(family, attention)), 2, 9)
    assert (compiled.native_calls, compiled.left) == (1, set())


@pytest.mark.parametrize(("family", "attention"), [("bert", "eager"), ("llama", "sdpa")])
def test_one_graph_serves_every_size(family, attention):
    compiled = Compiled(small(family, attention), dynamic=True)
    for shape in [(2, 9), (3, 14)]:
        check_padded(compiled, *shape)
    assert (compiled.graphs, compiled.native_calls) == (1, 1)


def test_vit_and_whisper_leave_no_op_to_pytorch():
    torch.manual_seed(0)
    vit = transformers.ViTConfig(**SMALL, intermediate_size=64, image_size=15, patch_size=5)
    sides = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    whisper = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sides.items()},
        **{"d_model": 48, "num_mel_bins": 10, "max_source_positions": 9, "use_cache": False},
    )
    speech = {"input_features": torch.randn(2, 10, 18), "decoder_input_ids": torch.randint(3, 100, (2, 4))}
    for config, inputs in ((vit, {"pixel_values": torch.randn(2, 3, 15, 15)}), (whisper, speech)):
        config.initializer_range = config.init_std = 0.2
        compiled = Compiled(transformers.AutoModel.from_config(config).eval())
        with torch.no_grad():
            torch.testing.assert_close(compiled(**inputs)[0], compiled.model(**inputs)[0], rtol=0, atol=1e-4)
        assert (compiled.native_calls, compiled.left) == (1, set())


EXPERTS = {
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 24, "head_dim": 12, "norm_topk_prob": True},
    "granitemoe": {"num_local_experts": 5},
    "olmoe": {"num_experts": 5, "eos_token_id": 2},
}


@pytest.mark.parametrize(
    ("family", "implementation", "dtype"),
    [
        *((family, None, "float32") for family in EXPERTS),
        ("mixtral", "batched_mm", "float32"),
        ("mixtral", "grouped_mm", "bfloat16"),
    ],
)
def test_expert_products_are_grouped_ones(family, implementation, dtype, tmp_path):
    torch.manual_seed(0)
    # In bf16, two experts' scores are often equal, so there each token takes all of them.
    sizes = (
        SMALL | FAMILIES["llama"] | EXPERTS[family] | {"num_experts_per_tok": 2 if dtype == "float32" else 5}
    )
    config = transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.2)
    model = transformers.AutoModel.from_config(
        config, experts_implementation=implementation, dtype=dtype
    ).eval()
    with sw.record(tmp_path):
        check_padded(compiled := Compiled(model), 2, 9, tolerance=1e-4 if dtype == "float32" else 0.2)
    assert (compiled.native_calls, compiled.left) == (1, set())
    assert {file.read_text().count("sw.grouped_matmul") for file in tmp_path.glob("*.mlir")} == {2}


def test_equal_layers_are_one_function_and_generate_the_same_tokens(tmp_path):
    torch.manual_seed(0)
    sizes = SMALL | FAMILIES["llama"] | {"num_hidden_layers": 10, "use_cache": True}
    config = transformers.AutoConfig.for_model("llama", **sizes, initializer_range=0.2)
    model, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.randint(3, 100, (1, 5))
    expected = model.generate(ids, max_new_tokens=5, min_new_tokens=5, do_sample=False)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend="shapewise")
    with sw.record(tmp_path):
        assert torch.equal(model.generate(ids, max_new_tokens=5, min_new_tokens=5, do_sample=False), expected)
    assert {file.read_text().count("sw.attention") for file in tmp_path.glob("*.mlir")} == {2}


def test_minilm_is_one_native_call():
    compiled = Compiled(transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"))
    for shape in [(2, 9), (3, 14)]:
        check_padded(compiled, *shape)
        assert (compiled.native_calls, compiled.left) == (1, set())
