"""The pass in examples/ fires on the graphs of every front end, and keeps their answers."""

import runpy

import numpy as np
import pytest
from front_door import EXAMPLES
from support import values

import shapewise as sw
from shapewise import ir

SinkNormScale = runpy.run_path(str(EXAMPLES / "sink_norm_scale.py"))["SinkNormScale"]
X, GAIN, W, BIAS = values((2, 5, 12)), values(12, seed=1), values((7, 12), seed=2), values(7, seed=3)
EXPECTED = X / np.sqrt((X * X).mean(-1, keepdims=True) + 1e-5) * GAIN @ W.T + BIAS


class Counting(ir.ModulePass):
    """A policy whose one pass is the worked one, and which counts the products that it replaces."""

    name = "counting"

    def __init__(self):
        self.__dict__.update(passes=[self], moved=[])

    def __hash__(self):
        return id(self)

    def apply(self, ctx, module):
        before = [op for op in module.walk() if isinstance(op, ir.MatmulOp | ir.QMatmulOp)]
        SinkNormScale().apply(ctx, module)
        self.moved.append(sum(op.parent is None for op in before))


def test_it_fires_on_a_traced_function():
    function = sw.jit(lambda x: sw.matmul(sw.rms_norm(x, GAIN), W.T, BIAS), policy=(policy := Counting()))
    np.testing.assert_allclose(function(X), EXPECTED, atol=1e-4)
    assert policy.moved == [1]


@pytest.mark.slow
@pytest.mark.parametrize("weights", [None, "int8"])
def test_it_fires_on_a_language_model(tmp_path, weights):
    pytest.importorskip("tokenizers")
    from language_models import random_ids, random_llama, save_folder

    from shapewise.models import load

    folder, ids = save_folder(tmp_path, random_llama()), random_ids(9)
    logits = load(folder, weights, policy=(policy := Counting())).logits(ids)
    expected = load(folder, weights).logits(ids)
    assert np.abs(logits - expected).max() < (0.05 if weights else 1e-4) * np.abs(expected).max()
    assert max(policy.moved) >= 5  # q, k, v, gate and up


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("front_end", ["torch.compile", "onnx"])
@pytest.mark.parametrize("spelled_out", [True, False])
def test_it_fires_on_a_pytorch_module(tmp_path, front_end, spelled_out):
    torch = pytest.importorskip("torch")
    x, gain, w, bias = map(torch.from_numpy, (X, GAIN, W, BIAS))

    class Layer(torch.nn.Module):
        def forward(self, x):
            if spelled_out:
                normed = gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))
            else:
                normed = torch.nn.functional.rms_norm(x, (12,), gain, 1e-5)
            return torch.nn.functional.linear(normed, w, bias)

    policy = Counting()
    if front_end == "onnx":
        onnx = pytest.importorskip("onnx")
        import onnx_models

        if spelled_out:
            torch.onnx.export(Layer(), (x,), tmp_path / "a.onnx", dynamo=False)
            model = onnx.load(tmp_path / "a.onnx")
        else:
            norm = onnx_models.node("RMSNormalization", "x gain", "h", epsilon=1e-5)
            nodes = [norm, onnx_models.node("MatMul", "h w", "p"), onnx_models.node("Add", "p bias")]
            model = onnx_models.model(nodes, {"x": X}, {"gain": GAIN, "w": W.T.copy(), "bias": BIAS})
        (result,) = sw.onnx.Backend.prepare(model, policy=policy).run([X])
    else:
        torch.compiler.reset()
        with torch.no_grad():
            result = torch.compile(Layer(), backend="shapewise", options={"policy": policy})(x).numpy()
    np.testing.assert_allclose(result, EXPECTED, atol=1e-4)
    assert policy.moved == [1]
