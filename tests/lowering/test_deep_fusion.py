"""Each kind of deep fusion is one kernel, gives NumPy's answer, and keeps its large values out of memory."""

import numpy as np
import pytest
from support import EXECUTORS, values

import shapewise as sw
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.signature import entry_function
from shapewise.machine.target import runnable_targets
from shapewise.mlir import read_module
from shapewise.passes.lower_to_tiles import LowerToTilesPass
from shapewise.passes.pipeline import run_pipeline


def rotated(y):
    a, b = np.split(y, 2, -1)
    return np.concatenate([a * 0.6 - b * 0.8, b * 0.6 + a * 0.8], -1)


def normed(y):
    return y / np.sqrt((y * y).mean(-1, keepdims=True) + 1e-5)


def log_sum(y, axis=-1):
    top = y.max(axis, keepdims=True)
    return top + np.log(np.exp(y - top).sum(axis, keepdims=True))


AFTER_A_PRODUCT = {
    "sliced gate": lambda y: np.tanh(y[:, :48]) * y[:, 48:],
    "rope": lambda y: rotated(y.reshape(len(y), -1, 24).swapaxes(0, 1)),
    "a norm for each head": lambda y: normed(y.reshape(len(y), -1, 32)),
    "rounding in blocks": lambda y: (z := y.reshape(len(y), -1, 16)) / abs(z).max(-1, keepdims=True),
    "along rows": lambda y: y.sum(-1),
    "argmax": lambda y: y.argmax(-1),
    "log-sum-exp": log_sum,
    "across rows": lambda y: y.max(0),
    "across some rows": lambda y: y.reshape(3, -1, 96).max(1).sum(-1),
}
W = values((96, 40), seed=1) / 6
IDS = np.arange(39) % 3 - 1
PRODUCTS = {
    "float": lambda x: x @ W.T,
    "quantized": lambda x, w=sw.pack_weights(W, quantize="int4"): sw.qmatmul(x, w),  # noqa: B008
    "int8": lambda x, w=sw.pack_weights(W, quantize="int8"): sw.qmatmul(x, w, activations="int8"),  # noqa: B008
    "experts": lambda x, w=sw.pack_weights(np.stack([W, -W])): sw.grouped_matmul(x, w, IDS),  # noqa: B008
}


def kernels(function, *arrays, policy="fused"):
    module = read_module(sw.jit(function).ir(*arrays))
    run_pipeline(module, policy, stop=LowerToTilesPass)
    return [
        op for op in entry_function(module).body.ops if isinstance(op, FusionOp) or "plan" in op.attributes
    ]


CASES = [
    pytest.param(after, product, marks=[pytest.mark.slow] * (row % 4 != column))
    for row, after in enumerate(AFTER_A_PRODUCT)
    for column, product in enumerate(PRODUCTS)
    if product != "experts" or not after.startswith("across")
]


@pytest.mark.parametrize(("after", "product"), CASES)
def test_an_epilogue_reaches_through_views_and_reductions(after, product):
    def layer(x):
        return AFTER_A_PRODUCT[after](PRODUCTS[product](x))

    x = values((39, 40))
    assert len(kernels(layer, x)) == 1
    for backend in EXECUTORS:
        with np.errstate(invalid="ignore"):
            wanted = AFTER_A_PRODUCT[after](sw.jit(PRODUCTS[product], backend=backend, policy="fused")(x))
        np.testing.assert_allclose(sw.jit(layer, policy="fused", backend=backend)(x), wanted, atol=2e-5)


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_product_goes_into_the_next(product):
    def layer(x):
        return PRODUCTS[product](np.tanh(PRODUCTS[product](x)[:, 7:47]))

    x = values((39, 40))
    assert len(kernels(layer, x)) == 1
    for backend in EXECUTORS:
        wanted = sw.jit(layer, policy="never", backend=backend)(x)
        np.testing.assert_allclose(sw.jit(layer, policy="fused", backend=backend)(x), wanted, atol=2e-5)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("reduce", [np.sum, np.argmax, np.argmin, log_sum])
def test_a_product_that_is_only_reduced_is_never_stored(reduce, axis):
    x, w = values((2100, 8)), values((8, 3000), seed=1)
    w[:, 1500:], w[0, 1500:], x[:, 0] = 0, -np.inf if reduce is log_sum else 0.1, abs(x[:, 0]) + 0.1
    function = sw.jit(lambda x, w: reduce(x @ w, axis))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(function(x, w), reduce(x.astype(float) @ w, axis), atol=2e-3)
    run_pipeline(module := read_module(function.ir(x, w)), threads=2, target="avx2")
    buffers = [op.results[0].type for op in module.walk() if op.name in ("memref.alloc", "memref.alloca")]
    assert 2 * sum(buffer.element_count() for buffer in buffers) < 2100 * 3000 / 5


@pytest.mark.parametrize("shape", [(37, 3), (37, 8), (600, 4, 5), (3, 700, 20)])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_reductions_run_along_any_axis(shape, axis):
    def both(x):
        return x.sum(axis), x / abs(x).max(axis, keepdims=True)

    x = values(shape)
    for got, wanted in zip(sw.jit(both, policy="fused")(x), both(x)):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def test_a_long_sum_across_rows_keeps_its_precision():
    x = np.full((300_000, 16), 0.1, np.float32)
    for function in (lambda x: x.sum(0), lambda x: (x / x.sum(0))[0] * 9e9 / 1e5):
        np.testing.assert_allclose(sw.jit(function, policy="fused")(x), function(x.astype(float)), rtol=2e-5)


def test_siblings_of_any_kind_read_their_input_once():
    x = values((50, 70))
    assert (
        len(kernels(lambda x: (x.mean(-1), (x * x).max(-1), np.exp(x), x @ x[:9].T), x, policy="fused")) == 1
    )


def test_invariant_takes_no_fusion_that_reorders_a_sum():
    x, w = values((300, 16)), values((16, 20000), seed=1)
    function = sw.jit(lambda x, w: log_sum(x @ w), policy="invariant", dynamic={"x": [0]})
    assert np.array_equal(function(x, w)[:1], function(x[:1], w))


@pytest.mark.parametrize("target", runnable_targets())
def test_a_partial_vector_of_f64_means_leaves_other_registers_alone(target):
    x, w = values((50, 128)), values((128, 16), seed=1)
    got = sw.jit(lambda x, w: (x @ w).var(-1), policy="fused", target=target)(x, w)
    np.testing.assert_allclose(got, (x @ w).var(-1), rtol=1e-4)
