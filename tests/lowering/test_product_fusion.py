"""Products meet the ops around them through their ports, in every form that they take."""

import numpy as np
import pytest
from support import EXECUTORS, values

import shapewise as sw
from shapewise.passes.planning.policies import load_policy


def quantized(n, k, seed, group_size=32):
    scales = values((n, -(-k // group_size)), seed=seed) / 30
    return sw.pack_weights(values((n, k), "i4", seed), scales, bits=4, group_size=group_size)


def kernels(function, *arguments, policy):
    return [kernel.name for kernel in sw.jit(function, policy=policy).profile(*arguments)]


def assert_fusing_keeps_the_bits(function, *arguments):
    """With one policy's plans, whose sums go in the same order, and every fusion or none."""

    def policy(fuses):
        class Policy:
            choose = staticmethod(load_policy("invariant").choose)
            fuse = staticmethod(lambda fusion, target: fuses)

        return Policy()

    for backend in EXECUTORS:
        fused, apart = (
            sw.jit(function, policy=policy(f), backend=backend)(*arguments) for f in (True, False)
        )
        np.testing.assert_array_equal(fused, apart)
    exact = sw.jit(function, backend="reference")(*arguments)
    np.testing.assert_allclose(fused, exact, atol=0.03 * np.abs(exact).max())


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2, 5, 9), (9, 21)),
        ((2, 5, 9), (2, 9, 21)),
        ((21, 9), (9, 2)),
        ((3, 21, 9), (9,)),
        ((9,), (2, 9, 21)),
        ((9,), (9,)),
    ],
)
def test_an_epilogue_follows_each_form_of_matmul(a, b):
    a, b = values(a), values(b, seed=1)
    bias, residual = values((a @ b).shape[-1:], seed=2), values((a @ b).shape, seed=3)

    def layer(a, b, bias, residual):
        return np.tanh(sw.matmul(a, b, bias)) + residual

    assert len(kernels(layer, a, b, bias, residual, policy="fused")) == 1
    for backend in EXECUTORS:
        result = sw.jit(layer, policy="fused", backend=backend)(a, b, bias, residual)
        np.testing.assert_allclose(result, np.tanh(a @ b + bias) + residual, atol=1e-5)


def test_an_epilogue_follows_experts_and_their_padding_rows():
    x, w, residual = values((9, 12)), values((3, 20, 12), seed=1), values((9, 20), seed=2)
    ids, packed = np.array([2, 0, -1, 0, 0, 0, 0, -1, 2]), sw.pack_weights(w)
    expected = np.exp(np.einsum("mk,mnk->mn", x, w[ids]) * (ids >= 0)[:, None] / 8) + residual

    def layer(x, ids, residual):
        return np.exp(sw.grouped_matmul(x, packed, ids) / 8) + residual

    assert len(kernels(layer, x, ids, residual, policy="fused")) == 2  # it sorts, then multiplies
    for backend in EXECUTORS:
        np.testing.assert_allclose(
            sw.jit(layer, policy="fused", backend=backend)(x, ids, residual), expected, atol=1e-5
        )


@pytest.mark.parametrize(("rows", "activations"), [(1, "int8"), (15, "int8"), (2, "float"), (15, "float")])
def test_a_norm_gate_and_up_share_a_kernel(rows, activations):
    """K needs padding too."""
    gain, gate, up = values(50), quantized(40, 50, 1), quantized(40, 50, 2)

    def mlp(x):
        h = sw.rms_norm(x, gain)
        return sw.silu(sw.qmatmul(h, gate, activations=activations)) * sw.qmatmul(
            h, up, activations=activations
        )

    assert len(kernels(mlp, values((rows, 50)), policy="fused")) == 1
    assert_fusing_keeps_the_bits(mlp, values((rows, 50)))


def test_siblings_of_unequal_widths_share_a_kernel_and_a_prologue():
    gain, weights = values(24), [values((24, n), seed=n) for n in (150, 7, 33)]

    def project(x):
        h = sw.rms_norm(x, gain)
        return tuple(h @ w for w in weights)

    x = values((2, 30, 24))
    assert len(kernels(project, x, policy="fused")) == 1
    for backend in EXECUTORS:
        for result, expected in zip(sw.jit(project, policy="fused", backend=backend)(x), project(x)):
            np.testing.assert_allclose(result, expected, atol=1e-4)


def test_products_that_are_not_fused_still_quantize_x_once():
    class Apart:
        fuse = staticmethod(lambda fusion, target: False)

    weights = [quantized(40, 64, 1), quantized(40, 64, 2), quantized(24, 64, 3, group_size=16)]

    def project(x):
        return tuple(sw.qmatmul(x, w, activations="int8") for w in weights)

    x = values((20, 64))
    names = kernels(project, x, policy=Apart())
    assert (len(names), sum("quantize" in name for name in names)) == (5, 2)  # once for each group size
    for result, alone in zip(sw.jit(project, policy=Apart())(x), project(x)):
        np.testing.assert_array_equal(result, alone)


@pytest.mark.parametrize(
    ("left", "right"), [((2, 3, 200, 1), (2, 3, 1, 50)), ((40, 1), (1, 70)), ((1, 1), (1, 70))]
)
def test_a_computed_x_may_have_a_depth_of_one(left, right):
    def outer(x, w):
        return np.tanh(x) @ w

    x, w = values(left), values(right, seed=1)
    assert len(kernels(outer, x, w, policy="fused")) == 1
    for backend in EXECUTORS:
        result = sw.jit(outer, policy="fused", backend=backend)(x, w)
        np.testing.assert_allclose(result, outer(x, w), atol=1e-5)
