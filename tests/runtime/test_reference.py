"""The reference against answers worked out on paper or by plain NumPy, and the check that rests on it."""

import tracemalloc

import numpy as np
import pytest
from front_door import example, one_op
from ml_dtypes import bfloat16, float8_e4m3fn

from shapewise.dialects.elements import element_for
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import entry_function
from shapewise.lab.checking import check
from shapewise.lab.samples import make_inputs
from shapewise.mlir import read_module
from shapewise.runtime.reference import blocks, evaluate


@pytest.fixture(params=[7, blocks.BLOCK], ids=["tiny blocks", "whole"])
def any_block(request, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", request.param)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def column(*values):
    return np.array(values, np.float32).reshape(1, 1, -1, 1)


def type_of(name, array):
    full = "x".join([*map(str, array.shape), element_for(array, name).name])
    return f"memref<{full}>" if name in ("keys", "values") else full


def module_for(op, result, attributes="", **arrays):
    return read_module(one_op(op, result, attributes, **{n: type_of(n, a) for n, a in arrays.items()}))


def run(op, result, attributes="", **arrays):
    return evaluate(entry_function(module_for(op, result, attributes, **arrays)), list(arrays.values()))[0]


def mean_of_visible(queries, values, attributes="", **extras):
    q, k = column(*[0] * queries), column(*[1] * len(values))
    return (
        run("attention", f"1x1x{queries}x1xf32", attributes, q=q, k=k, v=column(*values), **extras)
        .ravel()
        .tolist()
    )


def plain_attention(q, k, v, added=0, scale=None, softcap=None):
    k, v = (np.repeat(array, q.shape[1] // k.shape[1], 1).astype(float) for array in (k, v))
    scores = q @ k.swapaxes(2, 3) * (scale or q.shape[3] ** -0.5)
    weights = np.exp((softcap * np.tanh(scores / softcap) if softcap else scores) + added)
    return weights / weights.sum(-1, keepdims=True) @ v


def assert_close(actual, expected):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def test_which_keys_are_visible(any_block):
    five = [1, 2, 3, 4, 5]
    assert mean_of_visible(2, five, 'causal = "upper_left"') == [1, 1.5]
    assert mean_of_visible(2, five, 'causal = "lower_right"') == [2.5, 3]
    assert mean_of_visible(4, five[:4], 'causal = "upper_left", window = array<i64: 1, 0>') == [
        1,
        1.5,
        2.5,
        3.5,
    ]
    assert mean_of_visible(2, five, "window = array<i64: -1, 1>") == [1.5, 2]
    assert mean_of_visible(2, five, mask=np.zeros(5, bool)) == [0, 0]
    assert mean_of_visible(1, five, mask=np.float32([0, -np.inf, 0, -np.inf, -np.inf])) == [2]
    assert mean_of_visible(3, [1, 2, np.nan], 'causal = "lower_right"', kv_lengths=np.uint8([2])) == [
        0,
        1,
        1.5,
    ]
    assert mean_of_visible(1, []) == [0]


@pytest.mark.parametrize("mask", [np.array([True, False]), np.float32([0, -np.inf])])
def test_nan_counts_only_where_it_is_visible(mask):
    def attend(q, k, mask):
        return run("attention", "1x1x1x1xf32", q=column(q), k=column(*k), v=column(7, 9), mask=mask).item()

    assert attend(1, [1, np.nan], mask) == 7
    assert np.isnan(attend(1, [np.nan, 1], mask))
    assert np.isnan(attend(np.nan, [1, 1], mask))
    assert attend(np.nan, [1, 1], mask[[1, 1]]) == 0


def test_attention_matches_numpy(any_block):
    q, k, v, mask = normal(2, 4, 3, 9), normal(2, 2, 5, 9), normal(2, 2, 5, 2), normal(4, 1, 5)
    assert_close(run("attention", "2x4x3x2xf32", q=q, k=k, v=v), plain_attention(q, k, v))
    actual = run("attention", "2x4x3x2xf32", "scale = 0.5, softcap = 2.0", q=q, k=k, v=v, mask=mask)
    assert_close(actual, plain_attention(q, k, v, mask, 0.5, 2))


def test_the_unfused_steps_make_attention(any_block):
    q, k, v, lengths = normal(2, 4, 3, 9), normal(2, 2, 5, 9), normal(2, 2, 5, 2), np.int32([5, 2])
    k[1, :, 2:] = v[1, :, 2:] = np.nan
    options = 'scale = 0.25, causal = "lower_right"'
    scores = run("head_matmul", "2x4x3x5xf32", "transpose_b", a=q, b=k, kv_lengths=lengths)
    weights = run("masked_softmax", "2x4x3x5xf32", options, scores=scores, kv_lengths=lengths)
    actual = run("head_matmul", "2x4x3x2xf32", a=weights, b=v, kv_lengths=lengths)
    assert np.isfinite(actual).all()
    assert_close(actual, run("attention", "2x4x3x2xf32", options, q=q, k=k, v=v, kv_lengths=lengths))


def decode_step(**changes):
    """Two beams at position 2 of 4. Slot s at position t holds the value 10 t + s."""
    values = np.float32([[0, 1], [10, 11], [np.nan] * 2, [np.nan] * 2]).reshape(4, 2, 1, 1)
    zeros, v = np.zeros((2, 1, 1, 1), np.float32), np.float32([20, 21]).reshape(2, 1, 1, 1)
    arrays = {"q": zeros, "k": zeros, "v": v, "keys": values * 0, "values": values, "offset": np.array(2)}
    return arrays | changes


def test_cached_attention_follows_the_beams(any_block):
    assert run("cached_attention", "2x1x1x1xf32", **decode_step()).ravel().tolist() == [10, 11]
    arrays = decode_step(beams=np.int32([[1, 0], [1, 0], [99, 99], [-5, -5]]))
    assert_close(
        run("cached_attention", "2x1x1x1xf32", **arrays).ravel(), [(0 + 11 + 20) / 3, (1 + 10 + 21) / 3]
    )
    np.testing.assert_array_equal(arrays["values"].ravel(), [0, 1, 10, 11, 20, 21, np.nan, np.nan])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offset": np.array(4)}, "the cache is full"),
        ({"offset": np.array(-1)}, "negative"),
        ({"beams": np.int32([[0, 2], [0, 0], [0, 0], [0, 0]])}, r"beams holds 2, which is outside 0\.\.1"),
        ({"mask": np.ones(2, bool)}, "mask has 2 columns"),
    ],
)
def test_a_refused_step_leaves_the_cache_alone(changes, message):
    arrays = decode_step(**changes)
    with pytest.raises(ShapewiseError, match=f"<text>:2:3: error: .*{message}"):
        run("cached_attention", "2x1x1x1xf32", **arrays)
    assert arrays["values"].tobytes() == decode_step()["values"].tobytes()


def test_integers_out_of_range_are_refused():
    x, w = normal(2, 3, 4), normal(2, 5, 4)
    for length in (-1, 3):
        with pytest.raises(ShapewiseError, match=f"kv_lengths holds {length}"):
            mean_of_visible(1, [1, 2], kv_lengths=np.int64([length]))
    with pytest.raises(ShapewiseError, match="group_ids holds 2"):
        run("grouped_matmul", "3x5xf32", x=x[0], w=w, group_ids=np.int8([0, -1, 2]))
    with pytest.raises(ShapewiseError, match="row_counts holds 4"):
        run("grouped_matmul", "2x3x5xf32", x=x, w=w, row_counts=np.int8([0, 4]))
    module = read_module(one_op("qmatmul", "1xf32", x="1xf32", w="1x1xi4", scales="1x1xf32"))
    with pytest.raises(ShapewiseError, match=r"w holds 8, which is outside -8\.\.7"):
        evaluate(entry_function(module), [normal(1), np.int8([[8]]), normal(1, 1)])


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 9), (9, 4)),
        ((9,), (9,)),
        ((9,), (2, 9, 4)),
        ((2, 3, 9), (9,)),
        ((2, 1, 3, 1), (3, 1, 4)),
        ((3, 0), (0, 4)),
        ((0, 2), (2, 4)),
    ],
)
def test_matmul_matches_numpy(any_block, left, right):
    a, b = normal(*left), normal(*right)
    product = a.astype(float) @ b
    bias = normal(*product.shape[-1:])
    result = f"tensor<{'?x' * product.ndim}f32>"
    types = {
        name: f"tensor<{type_of(name, array)}>" for name, array in {"a": a, "b": b, "bias": bias}.items()
    }
    function = entry_function(read_module(one_op("matmul", result, **types)))
    assert_close(evaluate(function, [a, b, bias])[0], product + bias)


def test_qmatmul_with_a_short_last_group(any_block):
    x, scales, bias = normal(2, 3, 10), normal(4, 3), normal(4)
    w, zero_points = np.arange(200, 240, dtype=np.uint8).reshape(4, 10), np.full((4, 3), 230, np.uint8)
    weights = (w - 230.0) * np.repeat(scales, 4, 1)[:, :10]
    actual = run(
        "qmatmul", "2x3x4xf32", "group_size = 4", x=x, w=w, scales=scales, zero_points=zero_points, bias=bias
    )
    assert_close(actual, x @ weights.T + bias)


def test_grouped_matmul_in_both_layouts(any_block):
    x, w = normal(2, 3, 5).astype(float8_e4m3fn), normal(2, 3, 5).astype(float8_e4m3fn)
    scales, row_scales, block = normal(2, 2, 2), normal(2, 3, 2), "block_shape = array<i64: 2, 3>"
    inputs = x.astype(float) * row_scales.repeat(3, 2)[..., :5]
    weights = w.astype(float) * scales.repeat(2, 1).repeat(3, 2)[:, :3, :5]
    x[0, 1] = np.nan
    ids, counts = np.int32([1, -1, 0]), np.int32([1, 3])
    actual = run(
        "grouped_matmul",
        "3x3xf32",
        block,
        x=x[0],
        w=w,
        scales=scales,
        row_scales=row_scales[0],
        group_ids=ids,
    )
    assert_close(actual, [weights[1] @ inputs[0, 0], np.zeros(3), weights[0] @ inputs[0, 2]])
    actual = run(
        "grouped_matmul",
        "2x3x3xf32",
        block,
        x=x,
        w=w,
        scales=scales,
        row_scales=row_scales,
        row_counts=counts,
    )
    inputs[0, 1:] = 0
    assert_close(actual, inputs @ weights.swapaxes(1, 2))


def test_glue(any_block):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    rows = np.float32([[1000, 1000], [-np.inf, -np.inf], [0, -np.inf]])
    assert run("softmax", "3x2xf32", source=rows).tolist() == [[0.5, 0.5], [0, 0], [1, 0]]
    assert_close(run("elementwise", "2x3xf32", 'kind = "sub"', a=x, b=x[0]), [[0] * 3, [3] * 3])
    assert_close(run("elementwise", "2x3xf32", 'kind = "div"', a=x, b=np.array(2, np.float16)), x / 2)
    assert_close(run("reshape", "?x2xf32", source=x), x.reshape(3, 2))
    assert_close(run("transpose", "3x2xf32", "permutation = array<i64: 1, 0>", source=x), x.T)
    assert_close(run("slice", "1x?xf32", "offsets = array<i64: 1, 1>", source=x), [[4, 5]])
    assert_close(run("pad", "3x4xf32", "offsets = array<i64: 1, 0>", source=x), np.pad(x, ((1, 0), (0, 1))))


def test_bf16_is_rounded_once():
    # Just over halfway from 1 to the next bf16. Rounded to f32 first, it would be a tie, and go down.
    a, b = np.array([[1, 2**-8, 2**-40]], bfloat16), np.ones(3, bfloat16)
    assert float(run("matmul", "1xbf16", a=a, b=b)[0]) == 1 + 2**-7


def test_large_operands_are_never_widened_whole():
    matrix, heads = np.broadcast_to(np.float16(1), (4096, 4096)), np.ones((1, 4, 2048, 1), np.float32)
    tracemalloc.start()
    product = run("matmul", "4096xf16", a=matrix, b=matrix[0])
    mixed = run("attention", "1x4x2048x1xf32", q=heads, k=heads, v=heads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (product == 4096).all() and (mixed == 1).all()
    assert peak < 100e6  # the matrix, or the scores, would take 134 MB


def test_the_bound_is_a_share_of_the_largest_sum_of_absolute_products():
    inputs = {"a": np.float32([[100, -100], [1, 1]]), "b": np.float32([1, 1])}
    module = module_for("matmul", "2xf32", **inputs)

    def verdict(*values):
        return check(module, inputs, {"result0": np.float32(values)})[0]

    assert verdict(0, 2).bound == pytest.approx(200 * 2e-5)
    assert verdict(0.003, 2).passed
    for wrong in [(0.005, 2), (0, np.nan), (np.inf, 2), (0,)]:
        assert not verdict(*wrong).passed
    inputs["a"][1] = np.nan
    assert verdict(0, np.nan).passed and not verdict(0, 2).passed


def test_a_long_chain_does_not_loosen_the_bound():
    step = "  %h{} = sw.matmul %h{}, %w : (tensor<8x64xf32>, tensor<64x64xf32>) -> tensor<8x64xf32>\n"
    module = read_module(
        "func.func @main(%h0: tensor<8x64xf32>, %w: tensor<64x64xf32>) -> tensor<8x64xf32> {\n"
        + "".join(step.format(i + 1, i) for i in range(30))
        + "  func.return %h30 : tensor<8x64xf32>\n}"
    )
    inputs = make_inputs(module)
    result = inputs["h0"] @ np.linalg.matrix_power(inputs["w"], 30)
    assert check(module, inputs, {"result0": result})[0].passed
    assert not check(module, inputs, {"result0": result * np.float32(1.001)})[0].passed


def test_the_check_covers_the_caches_and_leaves_its_inputs_alone():
    module = read_module(example("masked_mha_decode"))
    inputs, updated = make_inputs(module), make_inputs(module)
    (result,) = evaluate(entry_function(module), list(updated.values()))
    outputs = {"result0": result, "keys": updated["keys"], "values": inputs["values"]}
    assert [comparison.passed for comparison in check(module, inputs, outputs)] == [True, True, False]
