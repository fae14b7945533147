"""Whole transformer encoders, as one program each, against ONNX Runtime and PyTorch."""

import gc
import io
import tracemalloc
from collections import Counter

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

import shapewise as sw  # noqa: E402
from shapewise.onnx import Backend  # noqa: E402

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 99, "max_position_embeddings": 40, "initializer_range": 0.2}
BERT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 72}
CONFIGS = {
    "bert": BERT,
    "roberta": BERT,
    "distilbert": {"dim": 48, "n_layers": 2, "n_heads": 4, "hidden_dim": 72},
}


def padded_batch(rows, length, vocabulary=99):
    rng = np.random.default_rng(length)
    mask = (np.arange(length) < np.array([length, *rng.integers(1, length + 1, rows - 1)])[:, None]).astype(
        np.int64
    )
    # RoBERTa counts positions by the padding id, which is 1.
    return {"input_ids": np.where(mask, rng.integers(3, vocabulary, mask.shape), 1), "attention_mask": mask}


def session(model):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    return runtime.InferenceSession(model, options)


def exported(family, implementation, opset):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **CONFIGS[family])

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
            for parameter in self.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter)  # biases start as zeros

        def forward(self, input_ids, attention_mask):
            return tuple(self.model(input_ids=input_ids, attention_mask=attention_mask).values())

    def eager(feed):
        return [y.detach().numpy() for y in model(*map(torch.from_numpy, feed.values()))]

    model, file, feed = Encoder().eval(), io.BytesIO(), padded_batch(3, 7)
    torch.onnx.export(
        model,
        tuple(map(torch.from_numpy, feed.values())),
        file,
        input_names=list(feed),
        dynamic_axes={name: {0: "batch", 1: "length"} for name in feed},
        opset_version=opset,
        dynamo=False,
    )
    return file.getvalue(), eager


def attention_kernels(prepared, feed):
    return Counter("attention" in kernel.name for kernel in prepared.profile(feed))[True]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "implementation", "opset"),
    [("bert", "sdpa", 20), ("distilbert", "eager", 14), ("roberta", "sdpa", 17)],
)
def test_an_exported_encoder_is_one_program(family, implementation, opset):
    file, eager = exported(family, implementation, opset)
    prepared, peer = Backend.prepare(onnx.load_from_string(file), policy="fused"), session(file)
    for feed in (padded_batch(3, 11), padded_batch(3, 13)):
        for actual, *others in zip(prepared.run(feed), peer.run(None, feed), eager(feed), strict=True):
            for expected in others:
                np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)
    assert len(prepared._programs) == 1
    assert attention_kernels(prepared, padded_batch(3, 11)) == 2
    with pytest.raises(sw.ShapewiseError, match=r"word_embeddings.*out of range"):
        prepared.run(padded_batch(3, 11, vocabulary=1000))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("open_sizes", [{0: "batch"}, {0: "batch", 1: "channels", 2: "height", 3: "width"}])
def test_an_exported_vit_is_one_program(open_sizes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ViTConfig(**BERT, image_size=15, patch_size=5, initializer_range=0.2)
    model, file = transformers.ViTForImageClassification(config).eval(), io.BytesIO()
    axes = {"input_names": ["pixels"], "dynamic_axes": {"pixels": open_sizes}}
    torch.onnx.export(model, (torch.randn(2, 3, 15, 15),), file, opset_version=17, dynamo=False, **axes)
    prepared = Backend.prepare(onnx.load_from_string(file.getvalue()))
    for pixels in (torch.randn(9, 3, 15, 15), torch.randn(11, 3, 15, 15)):
        np.testing.assert_allclose(prepared.run(pixels.numpy())[0], model(pixels)[0].detach(), atol=1e-4)
    assert len(prepared._programs) == 1


def minilm(file):
    return pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")


def minilm_batch():
    feed = padded_batch(3, 21, vocabulary=30000)
    return feed | {"token_type_ids": np.zeros_like(feed["input_ids"])}


def test_minilm_matches_and_holds_its_weights_once():
    path, feed = minilm("model.onnx"), minilm_batch()
    tracemalloc.start()
    prepared = Backend.prepare(path)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.1 * len(open(path, "rb").read())  # noqa: SIM115
    np.testing.assert_allclose(prepared.run(feed)[0], session(path).run(None, feed)[0], rtol=0, atol=1e-4)
    assert attention_kernels(prepared, feed) == 6


def test_quantized_minilm_is_far_nearer_to_onnx_runtime_than_to_the_float_model():
    """One activation that rounds the other way spreads through the layers, so the bound is relative."""
    path, feed = minilm("model_quantized.onnx"), minilm_batch()
    (exact,), (theirs,) = (session(file).run(None, feed) for file in (minilm("model.onnx"), path))
    (ours,) = Backend.prepare(path).run(feed)
    assert np.linalg.norm(ours - theirs) < 0.25 * np.linalg.norm(theirs - exact)
