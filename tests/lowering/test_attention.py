"""Attention's kernels: narrow keys, caches, extreme values and the work that they skip."""

import numpy as np
import pytest
from counting import decision_for, modelled_multiply_adds, multiply_adds
from front_door import one_op
from support import BF16, EXECUTORS, for_target, plan, run_both, run_checked, values

import shapewise as sw
from shapewise.dialects import simd

PLANS = {
    "queries": plan("queries", tile_rows=8, block_rows=16, block_columns=16),
    "head": plan("head", tile_rows=4, block_rows=8, block_columns=16),
    "unfused": plan("blocked", fused=False, tile_rows=4, block_rows=16, block_columns=16),
}
FUSED = ["queries", "head"]


@pytest.mark.parametrize(("kernel", "element"), [("queries", "f16"), ("head", "bf16"), ("unfused", "f16")])
def test_narrow_keys_beside_f32_queries(kernel, element):
    q, kv = "1x4x3x12xf32", f"1x2x21x12x{element}"
    k, v = values((2, 1, 2, 21, 12), element)
    run_both(one_op("attention", q, PLANS[kernel], q=q, k=kv, v=kv), q=values((1, 4, 3, 12)), k=k, v=v)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_new_keys_are_rounded_into_a_narrow_cache(dtype):
    q, k, v = values((3, 2, 2, 5, 12))
    keys, cached_values = np.zeros((2, 9, 2, 2, 12), dtype)
    result = sw.cached_attention(q, k, v, keys, cached_values, 0)
    assert np.array_equal(keys[:5], k.astype(dtype).transpose(2, 0, 1, 3))
    rounded = (x.astype(dtype).astype(np.float32) for x in (k, v))
    np.testing.assert_allclose(result, sw.attention(q, *rounded, causal="lower_right"), atol=1e-5)


@pytest.mark.parametrize("kernel", PLANS)
def test_the_mean_of_huge_values_is_finite(kernel):
    q, kv = "1x1x1x4xf32", "1x1x40x4xf32"
    program = sw.compile(one_op("attention", q, PLANS[kernel], q=q, k=kv, v=kv))
    k = np.zeros((1, 1, 40, 4), np.float32)
    for value in (3e37, 1e-30):
        np.testing.assert_allclose(program(k[:, :, :1], k, k + np.float32(value)), value, rtol=1e-5)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_key_that_wins_by_85_leaves_no_subnormal(queries):
    """Some CPUs take a hundred times as long over one. Here it would be the whole result."""
    q, k = np.ones((1, 1, queries, 1), np.float32), np.zeros((1, 1, 30, 1), np.float32)
    v = k + np.float32(1e-3)
    k[0, 0, 0], v[0, 0, 0] = 85, 0
    assert not sw.attention(q, k, v).any()


@pytest.mark.parametrize(
    "kernel", ["queries", *(pytest.param(k, marks=pytest.mark.slow) for k in ("head", "unfused"))]
)
def test_scale_softcap_and_window_may_come_with_the_call(kernel):
    heads = "1x2x20x5xf32"
    clauses = {"dynamic_scale": "tensor<f32>", "dynamic_softcap": "tensor<f32>", "dynamic_window": "2xi64"}
    inputs = dict(zip("qkv", values((3, 1, 2, 20, 5))))
    text = one_op("attention", heads, PLANS[kernel], q=heads, k=heads, v=heads, **clauses)
    for program in (sw.compile(text, backend) for backend in EXECUTORS):
        for scale, softcap, window in ((0.75, 2.0, (3, -1)), (-0.125, 30.0, (2**62, 1))):
            given = dict(zip(clauses, (np.float32(scale), np.float32(softcap), np.array(window))))
            fixed = f"scale = {scale}, softcap = {softcap}, window = array<i64: {window[0]}, {window[1]}>"
            expected = sw.compile(one_op("attention", heads, fixed, q=heads, k=heads, v=heads), "reference")
            result = run_checked(program, inputs | given)["result0"]
            np.testing.assert_allclose(result, expected(**inputs), atol=1e-5)


def test_generic_ir_without_the_newer_operands_is_read():
    heads = "tensor<1x1x2x4xf32>"
    text = f"""func.func @main(%q: {heads}, %m: tensor<2xi1>) -> {heads} {{
      %out = "sw.attention"(%q, %q, %q, %m) <{{operandSegmentSizes = array<i32: 1, 1, 1, 1, 0>}}>
        : ({heads}, {heads}, {heads}, tensor<2xi1>) -> {heads}
      func.return %out : {heads}
    }}"""
    q = values((1, 1, 2, 4))
    assert np.allclose(sw.compile(text, "reference")(q, np.array([False, True])), q[:, :, 1:])


def masked_work(kernel, mask, heads=2, **counted):
    types, inputs = (
        dict.fromkeys("qkv", f"1x{heads}x64x2xf32"),
        dict(zip("qkv", values((3, 1, heads, 64, 2)))),
    )
    if mask is not None:
        types["mask"], inputs["mask"] = "64x64x" + ("i1" if mask.dtype == bool else "f32"), mask
    return multiply_adds(one_op("attention", types["q"], PLANS[kernel], **types), **counted, **inputs)


@pytest.mark.parametrize("kernel", FUSED)
def test_keys_that_a_mask_hides_cost_no_arithmetic(kernel):
    same_document = np.equal.outer(*[np.arange(64) // 8] * 2)
    everything = masked_work(kernel, None)
    for mask in same_document, np.where(same_document, values((64, 64)), np.float32(-np.inf)):
        assert masked_work(kernel, mask) < 0.2 * everything


@pytest.mark.slow
@pytest.mark.parametrize("kernel", FUSED)
def test_a_mask_is_not_added_where_it_is_all_zeros(kernel):
    """The survey costs the same for any number of heads, so a second head shows what the kernel adds."""

    def second_head(mask):
        return masked_work(kernel, mask, 2, op=simd.AddOp) - masked_work(kernel, mask, 1, op=simd.AddOp)

    zeros = np.zeros((64, 64), np.float32)
    assert second_head(zeros + 1) == second_head(zeros) + 64 * 64


@pytest.mark.parametrize("kernel", FUSED)
@pytest.mark.parametrize("edges", ["", 'causal = "lower_right", ', "window = array<i64: 20, 0>, "])
def test_the_model_counts_the_multiply_adds_that_run(kernel, edges):
    """Exponentials take as many at any head size, so the difference between two leaves them out."""
    tiles = plan(kernel, tile_rows=8 if kernel == "queries" else 4, block_rows=16, block_columns=32)
    counts = []
    for size in (3, 19):
        q, kv = f"1x2x30x{size}xf32", f"1x1x45x{size}xf32"
        text = one_op("attention", q, edges + tiles, q=q, k=kv, v=kv)
        k, v = values((2, 1, 1, 45, size))
        decision = decision_for(text)
        executed = multiply_adds(text, q=values((1, 2, 30, size)), k=k, v=v)
        counts.append((executed, modelled_multiply_adds(decision.problem, decision.chosen)))
    executed, modelled = np.subtract(counts[1], counts[0])
    assert modelled == pytest.approx(executed, rel=0.1)


@pytest.mark.parametrize(
    ("target", "size", "window"), [("host", 20, None), pytest.param("x86-64", 8, 37, marks=pytest.mark.slow)]
)
def test_a_query_has_the_same_bits_however_it_is_batched(target, size, window):
    q, kv, cache = f"?x4x?x{size}xf32", f"?x2x?x{size}xf32", f"memref<?x?x2x{size}xf16>"
    edges = f"window = array<i64: {window}, 0>" if window else ""
    text = one_op("cached_attention", q, edges, q=q, k=kv, v=kv, keys=cache, values=cache, offset="index")
    text = text if target == "host" else for_target(text, target)
    new = values((3, 4, 150, size)), *values((2, 3, 2, 150, size), seed=1)

    def results(policy, batch, chunk, threads):
        program = sw.compile(text, policy=policy, threads=threads)
        caches = np.zeros((2, 150, batch, 2, size), np.float16)
        starts = range(0, 150, chunk)
        steps = [program(*(x[:batch, :, at : at + chunk] for x in new), *caches, at) for at in starts]
        return np.concatenate(steps, axis=2)[0]

    whole = results("invariant", 3, 150, 2)
    for batching in (1, 1, 2), (2, 25, 1):
        assert np.array_equal(results("invariant", *batching), whole)
    decoded = results("default", 1, 1, 2)
    assert np.allclose(decoded, whole, atol=1e-5) and not np.array_equal(decoded, whole)


def ragged_step(queries):
    """Three rows whose caches hold 0, 37 and 18 keys. What lies past those is NaN, and no slot."""
    offsets = np.array([0, 37, 18])
    q, (k, v) = values((3, 4, queries, 5)), values((2, 3, 2, queries, 5), seed=1)
    keys, cached_values = values((2, 45, 3, 2, 5), seed=2)
    beams = np.random.default_rng(0).integers(1, 3, (45, 3))
    beams[18:] = 1
    for row, offset in enumerate(offsets):
        keys[offset:, row] = cached_values[offset:, row] = np.nan
        beams[offset:, row] = -1
    return {"q": q, "k": k, "v": v, "keys": keys, "values": cached_values, "offset": offsets}, beams


@pytest.mark.parametrize(("kernel", "queries"), [("head", 1), ("queries", 6)])
def test_each_row_may_have_its_own_offset(kernel, queries):
    inputs, beams = ragged_step(queries)
    inputs |= {"mask": values((3, 1, queries, 44)), "beams": beams}
    q, kv, cache = "?x4x?x5xf32", "?x2x?x5xf32", "memref<?x?x2x5xf32>"
    types = {"q": q, "k": kv, "v": kv, "keys": cache, "values": cache, "offset": "?xi64"}
    options = f"window = array<i64: 20, 0>, {PLANS[kernel]}"
    text = one_op("cached_attention", q, options, **types, mask="?x1x?x?xf32", beams="?x?xi64")
    for result in run_both(text, **inputs):
        assert np.isfinite(result).all()


@pytest.mark.parametrize("queries", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_a_row_with_its_own_offset_has_the_bits_that_it_has_alone(queries):
    def attend(q, k, v, keys, values, offset):
        mods = {"score_mod": lambda s, b, h, i, j: s + (j - i) / 8, "mask_mod": lambda b, h, i, j: j % 5 != 1}
        return sw.cached_attention(q, k, v, keys, values, offset, **mods)

    inputs, _ = ragged_step(queries)
    step = sw.jit(attend, policy="invariant")
    together = step(**{name: array.copy() for name, array in inputs.items()})
    for row, offset in enumerate(inputs["offset"]):
        new = (inputs[name][row : row + 1] for name in "qkv")
        caches = (inputs[name][:, row : row + 1].copy() for name in ("keys", "values"))
        assert np.array_equal(step(*new, *caches, offset)[0], together[row])


@pytest.mark.parametrize("backend", [*EXECUTORS, "reference"])
@pytest.mark.parametrize(
    ("offsets", "why"), [([0, 45, 0], "full"), ([0, 0, -1], "negative"), ([0, 0], "batch")]
)
def test_a_bad_offset_of_one_row_leaves_the_caches_alone(backend, offsets, why):
    inputs, _ = ragged_step(1)
    q, kv, cache = "3x4x1x5xf32", "3x2x1x5xf32", "memref<45x3x2x5xf32>"
    text = one_op("cached_attention", q, q=q, k=kv, v=kv, keys=cache, values=cache, offset="?xi64")
    before = inputs["keys"].copy()
    with pytest.raises(sw.ShapewiseError, match=why):
        sw.compile(text, backend)(**inputs | {"offset": np.array(offsets)})
    assert np.array_equal(inputs["keys"], before, equal_nan=True)


def test_plain_arrays_take_an_offset_for_each_row():
    inputs, _ = ragged_step(1)
    assert np.allclose(sw.cached_attention(**inputs)[0], np.repeat(inputs["v"][0], 2, axis=0))
