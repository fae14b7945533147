"""Indices past 2^31, as in pytorch/pytorch #150637. The gaps in these arrays take no memory."""

import numpy as np
import pytest
from front_door import one_op, shapewise
from support import EXECUTORS, assert_right, plan, spread, untouched_memory, values

import shapewise as sw
from shapewise.lab.checking import named_outputs

FAR = 2**30 + 8
"""Three slices this far apart reach past 2^31."""


def lowered(tmp_path, text, passes):
    (path := tmp_path / "gemv.mlir").write_text(text)
    outcome = shapewise("opt", path, "-p", passes)
    assert outcome.status == 0, outcome.err
    return outcome.out


@pytest.mark.parametrize("element", ["f16", "f32"])
def test_a_huge_stride_needs_widening(tmp_path, element):
    matrix = f"tensor<3x100x{element}>"
    text = one_op("matmul", f"3x{element}", a=matrix, b=f"100x{element}")
    text = text.replace(f"%a: {matrix}", f"%a: {matrix} {{sw.strides = array<i64: {FAR}, 1>}}")
    a, b = values((3, 100), element), values(100, element, seed=1)
    far_apart = spread(a, 0, FAR)

    narrow = lowered(tmp_path, text, "sw-plan,sw-lower-to-loops")
    with pytest.raises(
        sw.ShapewiseError, match=r":\d+:\d+: error: arith.muli: index overflow: 21474\d+ does not fit"
    ):
        sw.compile(narrow, "numpy")(far_apart, b)
    with pytest.raises(sw.ShapewiseError, match="run sw-widen-indices"):
        sw.compile(narrow, "native")(far_apart, b)

    wide = lowered(tmp_path, narrow, "sw-widen-indices")
    for backend in EXECUTORS:
        result = sw.compile(wide, backend)(far_apart, b)
        assert_right(sw.compile(text).module, {"a": a, "b": b}, {"result0": result})


def check_spread(text, backend, inputs, **axes):
    program = sw.compile(text, backend)
    for stride in (FAR, -FAR):
        given = inputs | {name: spread(inputs[name], axis, stride) for name, axis in axes.items()}
        assert_right(program.module, inputs, named_outputs(program.arguments, given, program(**given)))


@pytest.mark.parametrize("backend", EXECUTORS)
@pytest.mark.parametrize("kernel", ["queries", "head", "blocked"])
def test_attention_with_far_rows_and_a_far_mask(backend, kernel):
    heads = "1x1x3x5xf16"
    attributes = plan(kernel, fused=kernel != "blocked")
    text = one_op("attention", heads, attributes, q=heads, k=heads, v=heads, mask="3x3xi1")
    inputs = dict(zip("qkv", values((3, 1, 1, 3, 5), "f16"))) | {"mask": np.tri(3, dtype=bool)}
    check_spread(text, backend, inputs, q=2, k=2, v=2, mask=0)


@pytest.mark.parametrize("backend", EXECUTORS)
@pytest.mark.parametrize("kernel", ["queries", "head"])
def test_a_cache_with_far_positions(backend, kernel):
    new, cache = "2x1x1x5xf16", "memref<4x2x1x5xf16>"
    types = {
        "q": new,
        "k": new,
        "v": new,
        "keys": cache,
        "values": cache,
        "offset": "index",
        "beams": "4x2xi8",
    }
    inputs = dict(zip("qkv", values((3, 2, 1, 1, 5), "f16")))
    inputs |= dict(zip(("keys", "values"), values((2, 4, 2, 1, 5), "f16", seed=1)))
    inputs |= {"offset": np.array(3), "beams": np.int8([[1, 0], [0, 0], [1, 0], [0, 1]])}
    text = one_op("cached_attention", new, plan(kernel), **types)
    check_spread(text, backend, inputs, keys=0, values=0, beams=0)


@pytest.mark.slow
@pytest.mark.xdist_group("gigabytes")
@pytest.mark.parametrize("rows", ["?", "50000"])
def test_a_result_of_more_than_2_to_the_31_elements(rows):
    program = sw.compile(one_op("matmul", f"{rows}x45000xf16", a=f"{rows}x1xf16", b="1x45000xf16"))
    a, b = (values(shape, "i4").astype(np.float16) for shape in ((50000, 1), (1, 45000)))
    result = program(a, b)
    assert result.size > 2**31
    for columns in (slice(0, 20), slice(-20, None)):
        assert np.array_equal(result[:, columns], a * b[:, columns])
    assert np.array_equal(result[-300:], a[-300:] * b)


@pytest.mark.slow
@pytest.mark.xdist_group("gigabytes")
@pytest.mark.parametrize("kernel", ["queries", "head"])
def test_a_dense_mask_of_more_than_2_to_the_31_elements(kernel):
    length, heads = 47000, "1x1x47000x1xf32"
    mask = untouched_memory(length * length).view(bool).reshape(length, length)
    rows = np.arange(1, length, 97)
    mask[rows, rows - 1] = True
    attributes = (
        f"window = array<i64: 2, 2>, {plan(kernel, threads=2, tile_rows=8, block_rows=8, block_columns=32)}"
    )
    program = sw.compile(
        one_op("attention", heads, attributes, q=heads, k=heads, v=heads, mask="47000x47000xi1")
    )
    v, expected = values((1, 1, length, 1)), np.zeros(length)
    expected[rows] = v.ravel()[rows - 1]
    np.testing.assert_allclose(program(v, v, v, mask).ravel(), expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.xdist_group("gigabytes")
def test_a_dense_cache_of_more_than_2_to_the_31_elements():
    shape = (2**21 + 40, 1, 8, 128)
    keys, cached = (untouched_memory(2 * np.prod(shape)).view(np.float16).reshape(shape) for _ in range(2))
    q, k, v = values((3, 1, 8, 30, 128), "f16")
    offset = len(keys) - 30
    out = sw.cached_attention(q, k, v, keys, cached, offset, window=(0, 0))
    assert np.array_equal(out, v)
    assert np.array_equal(keys[offset:].transpose(1, 2, 0, 3), k)
    assert not keys[:100].any()
