"""Arrays from real PyTorch layers, saved as .npy and run through `shapewise run`, give PyTorch's results."""

from pathlib import Path

import numpy as np
import pytest

from shapewise.cli.main import main

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A compiler turns one program into another.", "Short, so it is padded."]


def run(program, folder, **tensors):
    arguments = ["run", str(program), "--check", "-o", str(folder / "out.npz")]
    for name, tensor in tensors.items():
        np.save(folder / f"{name}.npy", tensor.detach().numpy())
        arguments += ["--input", f"{name}={folder / name}.npy"]
    assert main(arguments) == 0
    with np.load(folder / "out.npz") as results:
        return list(results.values())


def test_tiny_mha_is_pytorchs_multihead_attention(tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer, x = torch.nn.MultiheadAttention(16, 8, batch_first=True), torch.randn(16, 16, 16)
    for bias in (layer.in_proj_bias, layer.out_proj.bias):
        torch.nn.init.normal_(bias)
    weights = {"w_in": layer.in_proj_weight, "w_out": layer.out_proj.weight}
    biases = {"b_in": layer.in_proj_bias, "b_out": layer.out_proj.bias}
    (result,) = run(
        Path(__file__).parents[3] / "examples" / "tiny_mha.mlir", tmp_path, x=x, **weights, **biases
    )
    np.testing.assert_allclose(result, layer(x, x, x)[0].detach(), rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_a_layer_of_minilm(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    inputs = transformers.AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt")
    model = transformers.AutoModel.from_pretrained(MINILM)
    layer, x = model.encoder.layer[3], model(**inputs, output_hidden_states=True).hidden_states[3]
    projections = (getattr(layer.attention.self, name) for name in ("query", "key", "value"))
    q, k, v = (projection(x).unflatten(2, (12, 32)).transpose(1, 2) for projection in projections)
    mask, dense = inputs.attention_mask.bool()[:, None, None], layer.intermediate.dense

    program = tmp_path / "layer.mlir"
    program.write_text("""
        !heads = tensor<?x12x?x32xf32>
        func.func @main(%q: !heads, %k: !heads, %v: !heads, %mask: tensor<?x1x1x?xi1>,
                        %x: tensor<?x?x384xf32>, %w: tensor<1536x384xf32>, %bias: tensor<1536xf32>)
            -> (!heads, tensor<?x?x1536xf32>) {
          %mixed = sw.attention %q, %k, %v mask(%mask : tensor<?x1x1x?xi1>)
              : (!heads, !heads, !heads) -> !heads
          %wide = sw.matmul %x, %w bias(%bias : tensor<1536xf32>) {transpose_b}
              : (tensor<?x?x384xf32>, tensor<1536x384xf32>) -> tensor<?x?x1536xf32>
          func.return %mixed, %wide : !heads, tensor<?x?x1536xf32>
        }""")
    mixed, wide = run(program, tmp_path, q=q, k=k, v=v, mask=mask, x=x, w=dense.weight, bias=dense.bias)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    np.testing.assert_allclose(mixed, expected.detach(), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(wide, dense(x).detach(), rtol=1e-5, atol=2e-5)
