"""Weight formats: every part of each, against the gguf package and plain arithmetic."""

import inspect
import sys

import ml_dtypes
import numpy as np
import pytest
from weight_formats import KERNELS, assert_product, check_kernel, exact_in_int8, file_blocks, product_ir

import shapewise as sw
from shapewise.dialects.elements import ELEMENTS, U8
from shapewise.lowering.formats import gguf as block_formats
from shapewise.lowering.formats.blocks import Blocks
from shapewise.lowering.formats.registry import BLOCK_FORMATS, unpack_array
from shapewise.machine.target import find_target

gguf = pytest.importorskip("gguf")
every_format = pytest.mark.parametrize("name", BLOCK_FORMATS)
QUICK = ("Q8_0", "Q5_K", "IQ4_XS")  # a plane of bytes, two planes with a minimum, and a table


def test_a_format_that_lacks_a_part_is_named_with_it():
    class Unfinished(Blocks):
        inputs, planes = 32, (4,)

    with pytest.raises(TypeError, match=r"Unfinished.*code_bits.*fields"):
        Unfinished()
    classes = dict(
        inspect.getmembers(block_formats, lambda kind: inspect.isclass(kind) and issubclass(kind, Blocks))
    )
    assert classes.keys() - {"Blocks", "Stepped"} == BLOCK_FORMATS.keys()


@every_format
def test_packing_moves_each_bit_once_and_adds_little(name):
    chosen = BLOCK_FORMATS[name]
    assert (chosen.inputs, chosen.file_bytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    places = [place for field in chosen.fields().values() for place in field.places]
    places += map(chosen.code_bits, range(chosen.inputs))
    assert sorted(bit for place in places for bit in place) == list(range(8 * chosen.file_bytes))

    data, weights = file_blocks(name, (2, 61, 512))
    packed = sw.pack_weights(data, format=name)
    assert packed.shape == weights.shape and packed.nbytes <= 1.04 * data.nbytes * 64 / 61
    layout = packed._operands[0].layout
    assert np.array_equal(unpack_array(layout, U8, np.asarray(packed._arrays[0]), data.shape), data)


@every_format
def test_weights_are_exactly_those_of_gguf(name):
    data, weights = file_blocks(name, (19, 256))
    assert np.array_equal(
        sw.qmatmul(np.eye(256, dtype=np.float32), sw.pack_weights(data, format=name)), weights.T
    )


@pytest.mark.parametrize("kernel", ["streamed", "integer", "staged"])
@pytest.mark.parametrize("name", QUICK)
def test_kernels(name, kernel):
    check_kernel(name, kernel)


@every_format
def test_the_reference_and_the_checked_runtime(name):
    check_kernel(name, "streamed", "reference")
    check_kernel(name, "staged", "numpy")


@pytest.mark.slow
@every_format
def test_every_kernel_of_every_format(name):
    for kernel in KERNELS:
        check_kernel(name, kernel)


@pytest.mark.slow
@every_format
@pytest.mark.parametrize("target", ["avx512", "avx-vnni", "avx2", "neon"])
def test_the_loops_of_other_targets(name, target):
    for kernel in ("integer", "staged"):
        check_kernel(name, kernel, "numpy", target)


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_experts(activations):
    (data, weights), ids = file_blocks("Q4_0", (3, 20, 64)), np.array([2, -1, 0] + [2] * 8)
    x = exact_in_int8(len(ids), 64)
    result = sw.grouped_matmul(x, sw.pack_weights(data, format="Q4_0"), ids, activations=activations)
    for expert in (0, 2):
        assert_product(result[ids == expert], x[ids == expert], weights[expert])
    assert not result[1].any()


@pytest.mark.parametrize(("quantize", "activations"), [("int8", "int8"), ("int4", "int8"), ("int4", "float")])
def test_experts_are_quantized_as_each_would_be_alone(quantize, activations):
    weights, ids = (
        np.random.default_rng(0).standard_normal((3, 21, 75), np.float32),
        np.array([2, 0] + [2] * 7),
    )
    x, packed = exact_in_int8(len(ids), 75), sw.pack_weights(weights, quantize=quantize)
    for backend in ("native", "reference"):
        product = sw.jit(
            lambda x, ids: sw.grouped_matmul(x, packed, ids, activations=activations), backend=backend
        )
        for expert in (0, 2):
            alone = sw.pack_weights(weights[expert], quantize=quantize)
            rounded = sw.jit(lambda w, ids: w[ids], backend="reference")(alone, np.arange(21))
            assert_product(product(x, ids)[ids == expert], x[ids == expert], rounded)
    weights[1, 17, 3] = np.inf
    with pytest.raises(sw.ShapewiseError, match="row 17 of expert 1"):
        sw.pack_weights(weights, quantize=quantize)


def test_a_generic_grouped_product_from_before_zero_points_opens():
    x, w, y = "tensor<1x2xf32>", "tensor<1x1x2xf32>", "tensor<1x1xf32>"
    text = f"""func.func @main(%x: {x}, %w: {w}, %ids: tensor<1xi64>) -> {y} {{
      %y = "sw.grouped_matmul"(%x, %w, %ids) <{{operandSegmentSizes = array<i32: 1, 1, 0, 0, 1, 0>}}>
        : ({x}, {w}, tensor<1xi64>) -> {y}
      func.return %y : {y}
    }}"""
    assert sw.compile(text, "reference")(np.float32([[1, 2]]), np.float32([[[3, 4]]]), [0]) == 11


@pytest.mark.parametrize("rows", [1, 20])
def test_fp8_weights_with_scales(rows):
    rng = np.random.default_rng(0)
    values, scales = (
        rng.standard_normal((21, 40)).astype(ml_dtypes.float8_e4m3fn),
        rng.random((21, 3), np.float32),
    )
    packed, x = sw.pack_weights(values, scales, group_size=16), exact_in_int8(rows, 40)
    assert_product(sw.qmatmul(x, packed), x, values.astype(np.float32) * scales.repeat(16, 1)[:, :40])
    with pytest.raises(sw.ShapewiseError, match="needs integer weights"):
        sw.qmatmul(x, packed, activations="int8")


def packed_table(kind):
    """Packed weights, and their f32 values."""
    rng = np.random.default_rng(0)
    if kind in BLOCK_FORMATS:
        data, weights = file_blocks(kind, (21, 256))
        return sw.pack_weights(data, format=kind), weights
    if kind == "f16":
        weights = rng.standard_normal((21, 300)).astype(np.float16)
        return sw.pack_weights(weights), weights.astype(np.float32)
    values, zero_points = rng.integers(-8, 8, (21, 30), np.int8), rng.integers(-8, 8, (21, 3), np.int8)
    scales, group = rng.random((21, 3)).astype(np.float16), np.arange(30) // 11
    weights = (values - zero_points[:, group]) * scales[:, group].astype(np.float32)
    return sw.pack_weights(values, scales, zero_points, bits=4, group_size=11), weights


@pytest.mark.parametrize("backend", ["native", "numpy", "reference"])
@pytest.mark.parametrize("kind", ["Q6_K", "f16", "i4"])
def test_rows_are_looked_up_exactly(kind, backend):
    (packed, weights), ids = packed_table(kind), np.array([[0, 20], [-21, 17]])
    rows = sw.jit(lambda ids: packed[ids], backend=backend)
    assert np.array_equal(rows(ids), weights[ids])
    for stray in (21, -22):
        with pytest.raises(sw.ShapewiseError, match=rf"ids holds {stray}, .*outside -21\.\.20"):
            rows(np.array([[0, 1], [stray, 2]]))
    with pytest.raises(sw.ShapewiseError, match="only inside"):
        packed[ids]


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize(
    ("dtype", "depth"), [(ml_dtypes.bfloat16, 64), (ml_dtypes.bfloat16, 75), (np.float32, 5)]
)
def test_quantizing_rounds_to_the_nearest_code(quantize, dtype, depth):
    weights = np.random.default_rng(0).standard_normal((2 * 37, depth)).astype(dtype)[::2]
    weights[3], weights[4] = 0, abs(weights[4])
    packed = sw.pack_weights(weights, quantize=quantize)
    values, scales, *zero_points = (
        unpack_array(part.layout, ELEMENTS[part.element], np.asarray(array), part.shape).astype(np.float32)
        for part, array in zip(packed._operands, packed._arrays)
    )
    group, exact = np.arange(depth) // 32, weights.astype(np.float32)
    low, high = (
        extreme(f.reduceat(exact, range(0, depth, 32), 1), 0)
        for extreme, f in [(np.minimum,) * 2, (np.maximum,) * 2]
    )
    step = (high - low) / 15 if zero_points else np.maximum(high, -low) / 127
    np.testing.assert_allclose(scales, step, 1e-3, 1e-7)
    rounded = (values - (zero_points[0][:, group] if zero_points else 0)) * scales[:, group]
    assert (abs(rounded - exact) <= 0.57 * scales[:, group]).all()
    x = exact_in_int8(1, depth)
    assert_product(sw.qmatmul(x, packed, activations="int8"), x, rounded)


def test_quantized_weights_are_small():
    weights = np.ones((64, 576), np.float32)
    sizes = [sw.pack_weights(weights, quantize=name).nbytes / weights.size for name in ("int8", "int4")]
    assert sizes == [34 / 32, 19 / 32]


BYTES, FLOATS = np.zeros((3, 18), np.uint8), np.ones((20, 40), np.float32)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (BYTES, {"format": "IQ2_S"}, "unknown format 'IQ2_S'"),
        (BYTES, {"format": "Q8_0"}, "in blocks of 34 bytes"),
        (BYTES[0], {"format": "Q4_0"}, r"is uint8 \[18\]"),
        (BYTES.astype(np.float32), {"format": "Q4_0"}, "is float32"),
        (BYTES, {"format": "Q4_0", "group_size": 32}, "format takes no other argument"),
        (BYTES, {"quantize": "int8"}, "quantize takes floats"),
        (FLOATS, {"quantize": "int3"}, "int3"),
        (
            np.where(np.arange(20)[:, None] == 17, np.float32("nan"), FLOATS),
            {"quantize": "int4"},
            "row 17 .* not finite",
        ),
        (FLOATS * 1e8, {"quantize": "int8"}, "row 0 .* too large"),
    ],
)
def test_refusals(values, options, message):
    with pytest.raises(sw.ShapewiseError, match=message):
        sw.pack_weights(values, **options)


@pytest.mark.parametrize("backend", ["native", "numpy", "reference"])
@pytest.mark.parametrize(("right", "wrong"), [('"Q4_0"', '"Q9"'), ('"Q4_0"', '"Q8_0"'), ("x36x", "x18x")])
def test_panels_must_be_those_of_their_format(backend, right, wrong):
    data = file_blocks("Q4_0", (3, 64))[0]
    text = product_ir("Q4_0", 1, data, 64, find_target().name, "").replace(right, wrong)
    with pytest.raises(sw.ShapewiseError, match=r"Q[489]"):
        sw.compile(text, backend)(np.ones((1, 64), np.float32), data[:, :18] if wrong == "x18x" else data)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize(("size", "scale"), [(1e36, 1e-37), (1e-37, 1e30), (1e-31, 1)])
def test_extreme_scales_lose_nothing(rows, size, scale):
    """At 1e-31, x scaled by a constant would be subnormal: slow where that is kept, and zero where not."""
    rng = np.random.default_rng(0)
    values, scales = rng.integers(-8, 8, (20, 64), np.int8), np.full((20, 2), scale, np.float32)
    x = (rng.uniform(0.5, 1, (rows, 64)) * size).astype(np.float32)
    result = sw.qmatmul(x, sw.pack_weights(values, scales, bits=4, group_size=32))
    assert_product(result, x, values * np.float64(scales[0, 0]))


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K"])
def test_int8_rows_have_the_same_bits_in_any_batch(name):
    packed = sw.pack_weights(file_blocks(name, (40, 1280))[0], format=name)
    x = np.random.default_rng(0).standard_normal((50, 1280)).astype(np.float32)
    whole = sw.qmatmul(x, packed, activations="int8")
    for rows in (1, 3):
        assert np.array_equal(sw.qmatmul(x[:rows], packed, activations="int8"), whole[:rows])


def test_only_the_reference_needs_gguf(monkeypatch):
    (data, weights), x = file_blocks("Q4_0", (3, 64)), exact_in_int8(1, 64)
    monkeypatch.setitem(sys.modules, "gguf", None)
    packed = sw.pack_weights(data, format="Q4_0")
    assert_product(sw.qmatmul(x, packed), x, weights)
    with pytest.raises(sw.ShapewiseError, match="with the gguf package"):
        sw.jit(lambda x: sw.qmatmul(x, packed), backend="reference")(x)
