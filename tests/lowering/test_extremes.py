"""Values that random normal inputs never reach: long sums, huge and tiny numbers, NaN and infinity."""

import numpy as np
import pytest
from front_door import one_op
from support import plan, run_checked, values

import shapewise as sw
from shapewise.machine.target import runnable_targets

LOWEST = np.finfo(np.float32).min
TILES = {"tile_rows": 4, "block_rows": 16, "block_columns": 32}
every_attention = pytest.mark.parametrize("kernel", ["queries", "head", "blocked"])


def attention(kernel, attributes="", **mask):
    heads, tiles = "1x1x?x4xf32", plan(kernel, fused=kernel != "blocked", **TILES)
    return sw.compile(one_op("attention", heads, attributes + tiles, q=heads, k=heads, v=heads, **mask))


def heads(queries=5, keys=70):
    return {
        name: values((1, 1, length, 4), seed=i)
        for i, (name, length) in enumerate(zip("qkv", (queries, keys, keys)))
    }


@every_attention
def test_masks_of_the_lowest_float(kernel):
    """Models hide keys like this. It is a sum, so a row of them is the mean of the values."""
    program, inputs = attention(kernel, mask="?x?xf32"), heads()
    mask = np.where(np.tri(5, 70, -1), 0, LOWEST).astype(np.float32)
    out = run_checked(program, inputs | {"mask": mask})["result0"]
    np.testing.assert_allclose(out[0, 0, 0], inputs["v"][0, 0].mean(0), atol=1e-6)
    mask[1, 40], mask[2, 69], mask[3, 0] = -LOWEST, np.inf, np.nan
    run_checked(program, inputs | {"mask": mask})


@every_attention
def test_extreme_queries_keys_and_values(kernel):
    program = attention(kernel)
    for q, k, v in ((1e15, 1e15, 1), (1e-30, 1e30, 1e30), (1e-40, 1, 1e-30)):
        run_checked(
            program, {name: array * np.float32(by) for (name, array), by in zip(heads().items(), (q, k, v))}
        )
    for name in "qkv":
        inputs = heads()
        inputs[name][0, 0, 3, 1] = np.nan
        assert np.isnan(run_checked(program, inputs)["result0"]).any()


@pytest.mark.parametrize("queries", [1, 40])
def test_attention_over_many_equal_keys(queries):
    """Equal terms make rounding errors add up instead of cancelling."""
    inputs, shape = heads(queries, keys=131072), "1x1x?x4xf32"
    inputs["k"][0, 0, 1:], inputs["v"][:] = 0, 0.1
    run_checked(sw.compile(one_op("attention", shape, q=shape, k=shape, v=shape)), inputs)


@pytest.mark.parametrize("kernel", ["blocked", "direct"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("target", runnable_targets())
def test_products_of_many_equal_terms(kernel, transposed, target):
    attributes = "transpose_b, " * transposed + plan(kernel, **TILES)
    program = sw.compile(
        one_op("matmul", "2x9xf32", attributes, a="2x?xf32", b="9x?xf32" if transposed else "?x9xf32"),
        target=target,
    )
    for depth, term in ((4096, 0.1), (16384, 0.3), (50000, 0.1), (50000, 0.7)):
        b = np.ones((9, depth) if transposed else (depth, 9), np.float32)
        run_checked(program, {"a": np.full((2, depth), term, np.float32), "b": b})


def test_softmax():
    program = sw.compile(one_op("softmax", "?x?xf32", source="?x?xf32"))
    rows = [
        [-np.inf] * 3,
        [LOWEST] * 3,
        [-LOWEST, 0, LOWEST],
        [0, np.nan, 0],
        [0, np.inf, 0],
        [0, -np.inf, -200],
    ]
    out = run_checked(program, {"source": np.float32(rows)})["result0"]
    assert out[0].tolist() == [0, 0, 0]
    long_row = np.full((1, 10**6), -0.3, np.float32)
    long_row[0, 0] = 0
    run_checked(program, {"source": long_row})


@pytest.mark.parametrize(
    ("kernel", "activations"), [("blocked", "float"), ("direct", "float"), ("direct", "int8")]
)
def test_quantized_products_of_extreme_rows(kernel, activations):
    attributes = f'group_size = 20, activations = "{activations}", {plan(kernel, **TILES)}'
    program = sw.compile(
        one_op("qmatmul", "?x9xf32", attributes, x="?x50xf32", w="9x50xi4", scales="9x3xf32")
    )
    inputs = {"x": values((3, 50)), "w": values((9, 50), "i4"), "scales": values((9, 3))}
    for factor in (0, 1e-30, 1e30):
        run_checked(program, inputs | {"x": inputs["x"] * np.float32(factor)})
    inputs["x"][1, 45] = np.nan
    assert np.isnan(run_checked(program, inputs)["result0"]).all(1).tolist() == [False, True, False]
    inputs["x"][1, 45] = np.inf
    assert np.isfinite(program(**inputs)).any(1).tolist() == [True, False, True]


def test_a_result_too_large_for_f16_is_infinite_but_a_sum_on_the_way_is_not():
    a = np.float16([[60000, 60000, -60000], [60000, 60000, 0]])
    assert sw.matmul(a, np.ones(3, np.float16)).tolist() == [60000, np.inf]


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_experts_with_no_inputs_have_no_row_scale_to_read(backend):
    types = {"x": "3x0xf32", "w": "1x2x0xf32", "row_scales": "3x0xf32", "group_ids": "3xi32"}
    text = one_op("grouped_matmul", "3x2xf32", "block_shape = array<i64: 1, 5>", **types)
    x = np.zeros((3, 0), np.float32)
    out = sw.compile(text, backend)(x, np.zeros((1, 2, 0), np.float32), x, np.zeros(3, np.int32))
    assert out.tolist() == [[0, 0]] * 3
