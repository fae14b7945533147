"""Inputs that broke other libraries, on both executors. Each test names its report on GitHub.

Most inputs are made up to fit the report. With q = 0, attention is the mean of the visible values.
"""

import itertools
from functools import cache

import numpy as np
import pytest
from front_door import one_op
from support import EXECUTORS, plan, run_checked, values

import shapewise as sw
from shapewise.mlir import read_module
from shapewise.passes.plan import plan_module

ATTENTION_PLANS = {
    "queries": plan("queries", threads=2, tile_rows=8, block_rows=16, block_columns=32),
    "head": plan("head", threads=2, tile_rows=2, block_rows=4, block_columns=32, splits=2, pad=8),
    "unfused": plan("blocked", fused=False, tile_rows=4, block_rows=32, block_columns=64),
}
PRODUCT_PLANS = {
    "blocked": plan("blocked", threads=2, tile_rows=6, block_rows=12, block_columns=64),
    "direct": plan("direct", threads=2, tile_rows=4, block_rows=8, block_columns=64),
    "unfused": plan("blocked", fused=False, tile_rows=6, block_rows=12, block_columns=64),
}
on_both = pytest.mark.parametrize("backend", EXECUTORS)
every_attention = pytest.mark.parametrize("kernel", ATTENTION_PLANS)
every_product = pytest.mark.parametrize("kernel", PRODUCT_PLANS)
compiled = cache(sw.compile)


def attend(backend, kernel, q, k, v, attributes=(), element="f32", **extras):
    """Lengths and batches are dynamic, so that the tests share compiles."""
    types = {name: f"?x{a.shape[1]}x?x{a.shape[3]}x{element}" for name, a in zip("qkv", (q, k, v))}
    if "mask" in extras:
        types["mask"] = "?x?x" + ("i1" if extras["mask"].dtype == bool else "f32")
    if "kv_lengths" in extras:
        types["kv_lengths"] = "?xi64"
    result = f"?x{q.shape[1]}x?x{v.shape[3]}x{element}"
    text = one_op("attention", result, ", ".join([*attributes, ATTENTION_PLANS[kernel]]), **types)
    return run_checked(compiled(text, backend), {"q": q, "k": k, "v": v, **extras})["result0"]


def column(*numbers):
    return np.array(numbers, np.float32).reshape(1, 1, -1, 1)


def zeros(length):
    return column(*[0] * length)


def quantized_product(backend, kernel, x, w, scales, attributes=(), weight="i8", **zero_points):
    element = {np.float16: "f16", np.float32: "f32"}[x.dtype.type]
    (columns, depth), factors = w.shape, "{}x{}x".format(*scales.shape)
    types = {"x": f"?x{depth}x{element}", "w": f"{columns}x{depth}x{weight}", "scales": factors + "f32"}
    types |= dict.fromkeys(zero_points, factors + weight)
    text = one_op(
        "qmatmul", f"?x{columns}x{element}", ", ".join([*attributes, PRODUCT_PLANS[kernel]]), **types
    )
    return run_checked(compiled(text, backend), {"x": x, "w": w, "scales": scales, **zero_points})["result0"]


def prefill_then_decode(backend, size, kv_heads, beams, element, kernel=""):
    """Two steps over one cache, for 16 heads."""
    new, cache = f"?x{kv_heads}x?x{size}x{element}", f"memref<?x?x{kv_heads}x{size}x{element}>"
    heads = f"?x16x?x{size}x{element}"
    types = {"q": heads, "k": new, "v": new, "keys": cache, "values": cache, "offset": "index"}
    text = one_op(
        "cached_attention",
        heads,
        ATTENTION_PLANS.get(kernel, ""),
        **types,
        mask="?x1x1x?xf32",
        beams="?x?xi64",
    )
    program, rng, prompt = (
        sw.compile(text, backend),
        np.random.default_rng(size),
        9 if backend == "native" else 2,
    )
    state = {name: values((prompt + 1, beams, kv_heads, size), element, rng) for name in ("keys", "values")}
    for offset, length in ((0, prompt), (prompt, 1)):
        inputs = {
            name: values((beams, count, length, size), element, rng)
            for name, count in zip("qkv", (16, kv_heads, kv_heads))
        }
        inputs |= {"offset": np.array(offset), "mask": values((beams, 1, 1, offset + length), seed=rng)}
        inputs["beams"] = rng.integers(0, beams, (prompt + 1, beams))
        outputs = run_checked(program, inputs | state)
        state = {name: outputs[name] for name in state}


@on_both
@pytest.mark.parametrize(("size", "kernel", "element"), [(17, "queries", "bf16"), (20, "head", "f32")])
def test_masked_mha_with_a_head_size_off_16(backend, size, kernel, element):
    """intel/intel-extension-for-pytorch #703"""
    prefill_then_decode(backend, size, 4, 4, element, kernel)


@pytest.mark.slow
@pytest.mark.parametrize("size", [*range(1, 131), 256])
def test_masked_mha_at_every_head_size(size):
    """intel/intel-extension-for-pytorch #703. The sizes take turns at the other choices."""
    choices = list(itertools.product((1, 4, 16), (1, 4), ("f32", "bf16")))
    turn = size + size // 12
    prefill_then_decode("native", size, *choices[turn % 12], "queries")
    prefill_then_decode("native", size, *choices[(turn + 7) % 12], "head")
    prefill_then_decode("numpy", size, *choices[(turn + 3) % 12], ("queries", "head")[size // 2 % 2])


@pytest.mark.parametrize(("length", "threads"), [(2, 1), (512, 2)])
def test_only_attention_that_outweighs_a_handoff_is_threaded(length, threads):
    """openvinotoolkit/openvino #30428. Two tokens take under a microsecond; 512 take milliseconds."""
    heads = f"1x8x{length}x2xf32"
    module = read_module(one_op("attention", heads, q=heads, k=heads, v=heads))
    (decision,) = plan_module(module, "default", 2, "avx2")
    assert {(c.fused, c.threads) for c in decision.candidates} == set(
        itertools.product((True, False), (1, 2))
    )
    assert decision.chosen.threads == threads
    # A head of 2 fills a quarter of a vector, and the unfused plan stores every score.
    assert decision.chosen.fused and (length == 2 or decision.chosen.kernel == "queries")


@on_both
@every_product
def test_f16_times_int8_with_a_scale_for_each_64(backend, kernel):
    """uxlfoundation/oneDNN #2659"""
    n = np.arange(256)
    scales = (4 * n[:, None] + np.arange(4) + 1).astype(np.float32)
    for rows in range(1, 18) if backend == "native" else (2,):
        x, w = np.ones((rows, 256), np.float16), np.eye(256, dtype=np.int8)
        assert (
            quantized_product(backend, kernel, x, w, scales, ["group_size = 64"]) == 4 * n + 1 + n // 64
        ).all()


@pytest.mark.slow
@pytest.mark.parametrize("columns", [1, 63, 64, 65, 255, 257])
@pytest.mark.parametrize("depth", [1, 63, 64, 65, 255, 257])
def test_f16_times_int8_with_sizes_off_256(depth, columns):
    """uxlfoundation/oneDNN #2659"""
    w, scales = values((columns, depth), "i8"), values((columns, -(-depth // 64))) / 64
    for kernel in ("blocked", "direct"):
        for backend, rows in (*(("native", rows) for rows in range(1, 18)), ("numpy", 3)):
            quantized_product(backend, kernel, values((rows, depth), "f16"), w, scales, ["group_size = 64"])


@on_both
@every_attention
def test_a_window_that_hides_whole_key_blocks(backend, kernel):
    """pytorch/pytorch #127055"""
    ones = np.ones((1, 1, 600 if backend == "native" or kernel != "unfused" else 150, 2), np.float32)
    out = attend(backend, kernel, ones, ones, ones, ['causal = "upper_left"', "window = array<i64: 9, 0>"])
    np.testing.assert_allclose(out, 1, rtol=1e-6)


@on_both
@every_attention
@pytest.mark.parametrize(("hidden", "visible"), [(False, True), (np.float32(-np.inf), np.float32(0))])
def test_masks(backend, kernel, hidden, visible):
    # openvinotoolkit/openvino #35959: a row with no visible key.
    q, k, v = values((3, 1, 1, 3, 4))
    assert not attend(backend, kernel, q, k, v, mask=np.full((3, 3), hidden)).any()

    # pytorch/pytorch #101967: a hidden key that holds NaN.
    for poison in (np.nan, np.inf):
        k[..., 1, :] = poison
        out = attend(backend, kernel, q, k[:, :, :2], v[:, :, :2], mask=np.array([[visible, hidden]]))
        np.testing.assert_allclose(out[0, 0], v[0, 0, [0, 0, 0]], rtol=1e-6)

    k[..., 1, :] = np.nan
    mask = np.array([[visible, hidden, visible], [visible] * 3, [hidden] * 3])
    assert np.isnan(attend(backend, kernel, q, k, v, mask=mask)[0, 0]).all(1).tolist() == [False, True, False]


@on_both
@every_attention
@pytest.mark.parametrize(("causal", "means"), [("upper_left", [1, 1.5]), ("lower_right", [2.5, 3])])
def test_causal_alignment(backend, kernel, causal, means):
    """microsoft/onnxruntime #29020"""
    attributes = [f'causal = "{causal}"']
    out = attend(backend, kernel, zeros(2), zeros(5), column(1, 2, 3, 4, 5), attributes)
    np.testing.assert_allclose(out.ravel(), means, rtol=1e-6)
    # With more queries than keys, and with NaN in a key that only the last query sees.
    attend(backend, kernel, zeros(5), zeros(2), column(1, 2), attributes)
    out = attend(backend, kernel, column(1, 1, 1), column(0, 0, np.nan), column(1, 2, 3), attributes)
    np.testing.assert_allclose(out.ravel(), [1, 1.5, np.nan], rtol=1e-6)


@on_both
@every_attention
def test_a_window_counts_the_keys_before_the_query(backend, kernel):
    """microsoft/onnxruntime #25927"""
    attributes = ['causal = "upper_left"', "window = array<i64: 1, 0>"]
    out = attend(backend, kernel, zeros(4), zeros(4), column(1, 2, 3, 4), attributes)
    np.testing.assert_allclose(out.ravel(), [1, 1.5, 2.5, 3.5], rtol=1e-6)


@on_both
@every_attention
def test_adjacent_heads_share_a_kv_head(backend, kernel):
    """onnx/onnx #7274"""
    v = column(10, 20).reshape(1, 2, 1, 1)
    assert attend(backend, kernel, zeros(4).reshape(1, 4, 1, 1), v * 0, v).ravel().tolist() == [
        10,
        10,
        20,
        20,
    ]


@on_both
@every_attention
def test_scores_that_overflow_f16(backend, kernel):
    """pytorch/pytorch #60940"""
    k = np.full((1, 1, 2, 64), 100, np.float16)
    assert attend(backend, kernel, k[:, :, :1], k, column(1, 3).astype(np.float16), element="f16").item() == 2


@on_both
@every_attention
def test_lengths_that_do_not_fit(backend, kernel):
    # pytorch/pytorch #193728
    with pytest.raises(sw.ShapewiseError, match="k has 5, v has 6"):
        attend(backend, kernel, zeros(1), zeros(5), zeros(6), kv_lengths=np.array([1]))
    # microsoft/onnxruntime #28031
    for length in (-1, 6, 2**32 + 1, -(2**63)):
        with pytest.raises(sw.ShapewiseError, match=rf"kv_lengths\[0\] is {length}, outside 0\.\.5"):
            attend(backend, kernel, zeros(1), zeros(5), zeros(5), kv_lengths=np.array([length]))
    v = column(1, 3, np.nan, np.nan, np.nan)
    assert attend(backend, kernel, zeros(1), v, v, kv_lengths=np.array([2])).item() == 2


@on_both
def test_no_kv_heads(backend):
    """pytorch/pytorch #191325"""
    q, k = values((1, 2, 3, 4)), values((1, 0, 3, 4))
    with pytest.raises(sw.ShapewiseError, match="at least one KV head"):
        attend(backend, "queries", q, k, k)
    with pytest.raises(sw.ShapewiseError, match="at least one KV head"):
        sw.attention(q, k, k)


@on_both
@pytest.mark.parametrize(
    ("weight", "low", "high"), [("i8", -128, 127), ("ui8", 0, 255), ("i4", -8, 7), ("ui4", 0, 15)]
)
def test_int8_activations_never_saturate(backend, weight, low, high):
    """microsoft/onnxruntime #7524"""
    w = np.repeat([[low], [high]], 1024, 1).astype(values(0, weight).dtype)
    x, scales = np.repeat(np.float32([[127], [-127]]), 1024, 1), np.ones((2, 1), np.float32)
    out = quantized_product(backend, "direct", x, w, scales, ['activations = "int8"'], weight)
    np.testing.assert_allclose(out, x @ w.T.astype(float), rtol=1e-6)


@on_both
@every_product
def test_one_row_of_int4_with_zero_points(backend, kernel):
    """microsoft/onnxruntime #29853"""
    x, w, scales, zero_points = (
        values((1, 256)),
        values((96, 256), "ui4"),
        values((96, 8)),
        values((96, 8), "ui4"),
    )
    quantized_product(backend, kernel, x, w, scales, ["group_size = 32"], "ui4", zero_points=zero_points)


@on_both
@every_product
def test_a_short_last_group(backend, kernel):
    """microsoft/onnxruntime #31152"""
    x, w = np.ones((1, 48), np.float32), np.repeat(np.int8([[1], [2]]), 48, 1)
    out = quantized_product(backend, kernel, x, w, np.ones((2, 2), np.float32), ["group_size = 32"], "i4")
    assert out.tolist() == [[48, 96]]


# pytorch/pytorch #150637 is in test_wide_indices.py and test_examples.py, deepseek-ai/DeepGEMM #85 in
# test_work.py, and pytorch/pytorch #17199 in test_faults.py.
