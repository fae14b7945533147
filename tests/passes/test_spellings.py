"""Each spelling of attention becomes one `sw.attention`, from each front end."""

import io
from pathlib import Path

import numpy as np
import pytest
from spellings import SPELLINGS, arguments, times_the_reciprocal

import shapewise as sw

pytestmark = pytest.mark.filterwarnings("ignore")
LINALG = Path(__file__).parents[1] / "frontends" / "linalg" / "cases" / "spellings"


def traced(spelling, arrays, policy):
    return sw.jit(lambda given: spelling(np, *given), policy=policy)(arrays)


def linalg(spelling, arrays, policy):
    return sw.compile(LINALG / f"{spelling.__name__}.mlir", policy=policy)(*arrays)


def as_module(spelling):
    torch = pytest.importorskip("torch")

    class Attention(torch.nn.Module):
        def forward(self, q, k, v, bias, shown):
            return spelling(torch, q, k, v, bias, shown)

    return torch, Attention()


def torch_compile(spelling, arrays, policy):
    torch, module = as_module(spelling)
    torch.compiler.reset()
    compiled = torch.compile(module, backend="shapewise", options={"policy": policy})
    with torch.no_grad():
        return compiled(*map(torch.from_numpy, arrays)).numpy()


def onnx(spelling, arrays, policy):
    load, (torch, module) = pytest.importorskip("onnx").load_from_string, as_module(spelling)
    named, file = dict(zip(("q", "k", "v", "bias", "shown"), arrays)), io.BytesIO()
    torch.onnx.export(
        module, tuple(map(torch.from_numpy, arrays)), file, input_names=list(named), dynamo=False
    )
    model = load(file.getvalue())
    return sw.onnx.Backend.prepare(model, policy=policy).run(
        {x.name: named[x.name] for x in model.graph.input}
    )[0]


@pytest.mark.parametrize("front_end", [traced, linalg, torch_compile, onnx])
@pytest.mark.parametrize(
    "spelling",
    [
        pytest.param(f, marks=[pytest.mark.slow] * (f.__name__ not in ("selected", "capped")))
        for f in SPELLINGS
    ],
)
def test_a_spelling_is_planned_as_attention_and_keeps_its_answer(spelling, front_end):
    planned = set()

    def choose(problem, target, candidates):
        planned.add(problem.op)
        return candidates[0]

    result = front_end(spelling, arguments(), choose)
    # torch-mlir asserts that a reciprocal's operand is not zero, and that check needs the sum itself.
    is_near_miss = front_end is linalg and spelling is times_the_reciprocal
    assert planned - {"elementwise"} == ({"matmul"} if is_near_miss else {"attention"})
    np.testing.assert_allclose(result, spelling(np, *arguments()), atol=2e-5)
