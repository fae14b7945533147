"""What is fused, what a policy is asked, and that no fusion changes a bit."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import EXECUTORS, values

import shapewise as sw
from shapewise.dialects import simd
from shapewise.dialects.fusion import FusionOp
from shapewise.mlir import new_context, read_module
from shapewise.passes.decisions import listening
from shapewise.passes.fuse_kernels import FuseKernelsPass, FusionDecision, fuse_module
from shapewise.passes.pipeline import PipelinePass


def mlp(x, gain, gate, up, down):
    h = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain
    g = h @ gate
    return x + (g / (1 + np.exp(-g)) * (h @ up)) @ down


def mlp_inputs(rows):
    shapes = [(rows, 24), (24,), (24, 40), (24, 40), (40, 24)]
    return [values(shape, seed=seed) / 4 for seed, shape in enumerate(shapes)]


def only(*kinds):
    return SimpleNamespace(fuse=lambda fusion, target: fusion.kind in kinds)


def decisions(function, *arrays, policy="fused"):
    with listening() as heard:
        FuseKernelsPass(policy).apply(new_context(), read_module(sw.jit(function).ir(*arrays)))
    return heard.of(FusionDecision)


@pytest.mark.parametrize("rows", [1, 37])
def test_a_gated_mlp_is_one_kernel_or_one_for_each_op(rows):
    inputs = mlp_inputs(rows)
    fused, unfused = (sw.jit(mlp, policy=policy) for policy in ("fused", "unfused"))
    assert len(fused.profile(*inputs)) == 1
    assert len(unfused.profile(*inputs)) == unfused.ir(*inputs).count(" = sw.")
    for function in (fused, unfused):
        np.testing.assert_allclose(function(*inputs), mlp(*inputs), atol=1e-5)


@pytest.mark.parametrize(
    "kinds", [("chain",), ("epilogue",), ("prologue",), ("siblings", "epilogue"), ("epilogue", "products")]
)
def test_each_kind_saves_kernels_and_changes_no_bit(kinds):
    inputs = mlp_inputs(5)
    some, none = sw.jit(mlp, policy=only(*kinds)), sw.jit(mlp, policy=only())
    assert len(some.profile(*inputs)) < len(none.profile(*inputs))
    assert np.array_equal(some(*inputs), none(*inputs))


def test_a_policy_is_told_what_a_fusion_saves_and_repeats():
    x = values((64, 32))
    (chain,) = decisions(lambda x: np.tanh(x + 1), x)
    assert (chain.fusion.kind, chain.fusion.ops) == ("chain", ("add", "tanh"))
    assert (chain.fusion.saved_bytes, chain.fusion.extra_flops) == (2 * x.nbytes, 0) and chain.fusion.gain > 0
    (repeated,) = decisions(lambda x, w: np.cos(x) @ w, values((8, 256)), values((256, 8192)), policy="never")
    assert repeated.fusion.extra_flops >= 30 * 8 * 256 and repeated.status == "declined"
    assert (repeated.fusion.reuse, repeated.fusion.producer.ops) == (8192, ("cos",))


def test_a_value_that_is_broadcast_across_heads_counts_as_repeated():
    x = values((32, 128, 64))
    (repeated,) = decisions(lambda x, angles: x * np.cos(angles), x, x[0], policy="default")
    assert repeated.fusion.extra_flops >= 30 * 31 * x[0].size and repeated.status == "declined"


def test_pointwise_ops_of_one_shape_fuse_whether_or_not_they_fit_in_the_cache_together():
    def step(w, g, m, v):
        m, v = 0.9 * m + g, 0.9 * v + g * g
        return w - m / np.sqrt(v), m, v

    for rows in (64, 256, 512, 1024, 4096):
        found = decisions(step, *[np.empty((rows, 1024), np.float32)] * 4, policy="default")
        assert {decision.status for decision in found} == {"fused"}


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (lambda x, w: x @ np.exp(w), "reads that operand from memory"),
        (lambda x, w: np.exp((x @ w).ravel()), "rows and columns"),
        (
            lambda x, w: np.argsort(e := x @ w, 1).astype(np.float32) * e,
            "another kernel must run between them",
        ),
        (lambda x, w: (x @ w).T @ w, "different rows"),
        (lambda x, w: (e := np.exp(x)) + e.T, "along the kernel's rows and across them"),
    ],
)
def test_an_illegal_fusion_has_its_reason(function, why):
    found = decisions(function, values((8, 8)), values((8, 8)))
    assert any(why in decision.reason for decision in found if decision.fusion is None), found


@pytest.mark.parametrize("backend", EXECUTORS)
def test_a_cache_is_read_and_written_in_program_order(backend):
    def twice(q, keys, cached, offset):
        first = sw.cached_attention(q, q, q, keys, cached, offset)
        second = sw.cached_attention(q, q * 2, q * 3, keys, cached, offset)
        return np.tanh(second) + first

    q, answers = values((1, 2, 3, 4)), []
    for options in ({"backend": "reference"}, {"backend": backend, "policy": "fused"}):
        caches = list(values((2, 6, 1, 2, 4)))
        answers.append([sw.jit(twice, **options)(q, *caches, np.int64(2)), *caches])
    for wanted, got in zip(*answers):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


WRITTEN = """
func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {{
  %y = sw.fusion {{
    %p = sw.matmul %x, %x : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x4xf32>
    %r = {} : (tensor<4x4xf32>) -> tensor<4x4xf32>
    sw.yield %r : tensor<4x4xf32>
  }} : tensor<4x4xf32>
  func.return %y : tensor<4x4xf32>
}}
"""


def test_a_fusion_that_a_user_writes_runs_or_is_refused_with_the_reason():
    x, program = (
        values((4, 4)),
        sw.compile(WRITTEN.format('sw.elementwise %p {kind = "abs"}'), policy="unfused"),
    )
    assert len(program.profile(x)) == 1
    np.testing.assert_allclose(program(x), abs(x @ x), atol=1e-5)
    with pytest.raises(
        sw.ShapewiseError, match=r"<text>:3:3: error: .*cannot be one kernel: sw.matmul reads that operand"
    ):
        sw.compile(
            WRITTEN.format("sw.matmul %x, %p").replace(
                "p : (tensor<4x4xf32>", "p : (tensor<4x4xf32>, tensor<4x4xf32>"
            )
        )(x)


def test_an_ops_own_policy_holds():
    text = (
        sw.jit(lambda x: np.exp(x) + x)
        .ir(values((4,)))
        .replace('kind = "exp"', 'kind = "exp", policy = "unfused"')
    )
    fuse_module(module := read_module(text), "fused")
    assert not any(isinstance(op, FusionOp) for op in module.walk())


@pytest.mark.parametrize(
    ("fuse", "message"),
    [
        (lambda fusion, target: 1 / 0, r"test_fuse_kernels.py:\d+:\d+: error: .*ZeroDivisionError.* chain"),
        (lambda fusion, target: None, r"test_fuse_kernels.py:\d+:\d+: error: .*must return a bool"),
    ],
)
def test_a_faulty_rule_is_named_with_its_place(fuse, message):
    with pytest.raises(sw.ShapewiseError, match=message):
        sw.jit(lambda x: np.exp(x) + x, policy=SimpleNamespace(fuse=fuse))(values((4,)))


@pytest.mark.parametrize("inline", [True, False])
def test_equal_layers_are_lowered_once(inline):
    layer = sw.jit(mlp, inline=inline)

    def model(x, layers):
        for weights in layers:
            x = layer(x, *weights)
        return x

    def kernels(count):
        x, *weights = mlp_inputs(3)
        layers = [[w * (1 - n / 16) for w in weights] for n in range(count)]
        np.testing.assert_allclose(
            sw.jit(model)(x, layers), sw.jit(model, backend="reference")(x, layers), atol=1e-4
        )
        PipelinePass().apply(new_context(), module := read_module(sw.jit(model).ir(x, layers)))
        return sum(isinstance(op, simd.ParallelOp) for op in module.walk())

    assert kernels(2) == kernels(6)
