"""Where NumPy's float64 is an f64, and where it is an f32."""

import numpy as np
import pytest
from front_door import shapewise

import shapewise as sw
from shapewise.tracing.aliases import AliasingGraph

TIMES = 1_700_000_000 + np.random.default_rng(0).integers(0, 100, (3, 37))
X = np.random.default_rng(1).random((3, 37), np.float32)
STARTS = 1.7e9 + np.arange(37) / 3

CANCELLING = {
    "mean": lambda t, x: t - t.mean(),
    "across": lambda t, x: (t - t.mean(0)) / (t.std(1, keepdims=True) + t.var()),
    "scaled": lambda t, x: t * 1000 / 1000 - 1.7e9,
    "slices": lambda t, x: (t + 0.5)[:, 1:] - (t + 0.5)[:, :-1],
    "views": lambda t, x: -(t - 1e9).T.reshape(-1)[[3, 1]] + 7e8,
    "joined": lambda t, x: np.concatenate([t / 2, t / 4]).sum(0) - 3.825e9,
    "extremes": lambda t, x: (t / 7).max(1) - (t / 7).min(1) + np.maximum(t / 7, 0)[:, 0] - abs(t / -7)[:, 1],
    "chosen": lambda t, x: np.where(x > 0.5, t / 3, t[0] / 3) - 1.7e9 / 3,
    "rounded": lambda t, x: t - 60 * np.floor(t / 60) + (t / 9).astype(np.int64) % 5,
    "root": lambda t, x: np.sqrt(t) ** 2 - 1.7e9,
    "weighted": lambda t, x: (x * t).sum() / x.astype(np.float64).sum() - t,
    "beside f32": lambda t, x: x + t / 1000 - t[0] / 1000,
    "constants": lambda t, x: t - STARTS,
    "compared": lambda t, x: (t + 0.25 > STARTS + 50) * 1.0,
    "running": lambda t, x: (t / 2).cumsum(1) - 8.5e8 * np.arange(1, 38),
    "sorted": lambda t, x: np.sort(t + x / 1000, 1) * 1000 - 1.7e12,
    "angles": lambda t, x: np.sin(t / 3) + np.cos(t),
    "softmax": lambda t, x: sw.softmax(np.float32(1) * (t - t.mean()).astype(np.float32)),
    "product": lambda t, x: (t - t.mean()) @ x.T,
}


@pytest.mark.parametrize("backend", ["reference", "native", pytest.param("numpy", marks=pytest.mark.slow)])
def test_values_from_integers_are_f64_and_results_f32(backend):
    results = sw.jit(lambda t, x: {name: f(t, x) for name, f in CANCELLING.items()}, backend=backend)(
        TIMES, X
    )
    for name, result in results.items():
        assert result.dtype == np.float32, name
        np.testing.assert_allclose(result, CANCELLING[name](TIMES, X), 1e-5, 1e-3, err_msg=name)


def positions(x):
    return np.arange(37, like=x) - np.arange(3, like=x)[:, None]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / np.sqrt(37),
        lambda x: x / np.sqrt(x.shape[1]) + np.linspace(0, 1, 37),
        lambda x: x + 0.5 * positions(x),
        lambda x: x * np.arange(37) / (x > 0).sum(),
        lambda x: x + np.where(x > 0, 0, -1e9) + (x > 1) * -1e9,
        lambda x: x.astype(np.uint8) / 255,
    ],
)
def test_numpys_default_type_costs_f32_code_nothing(function):
    graph = AliasingGraph()
    assert "f64" not in str(
        graph.finish([function(graph.argument("x", (3, None), np.float32, X.shape))]).module
    )


def test_a_sum_of_subnormal_likelihoods_has_a_logarithm():
    def logarithms(x):
        return np.log(np.exp(x).sum()), np.log(np.exp(x)), np.log(np.exp(x / 2) * np.exp(x / 2))

    x = np.float32([-90, -95, -88])
    for result, right in zip(sw.jit(logarithms)(x), logarithms(x)):
        np.testing.assert_allclose(result, right, atol=1e-3)


def test_a_softmax_makes_no_subnormal_weight():
    """Some CPUs take a hundred times as long over one."""
    weights = sw.softmax(np.linspace(-120, 0, 1024, dtype=np.float32))
    assert weights[weights > 0].min() > np.finfo(np.float32).tiny and weights[400] > 0


def test_ir_may_take_and_give_f64(tmp_path):
    (path := tmp_path / "root.mlir").write_text("""
        func.func @main(%x: tensor<21xf64>) -> tensor<21xf64> {
          %y = sw.elementwise %x {kind = "sqrt"} : (tensor<21xf64>) -> tensor<21xf64>
          func.return %y : tensor<21xf64>
        }""")
    assert np.array_equal(sw.compile(path)(STARTS[:21]), np.sqrt(STARTS[:21]))
    assert "21xf64" in shapewise("run", path, "--check").out
