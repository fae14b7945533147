"""Weight formats: every part of each, against the gguf package and plain arithmetic."""

import inspect

import ml_dtypes
import numpy as np
import pytest
from built_loops import WAYS, every_way

import shapewise as sw
from shapewise.dialects.elements import ELEMENTS, U8
from shapewise.dialects.panels import PanelsAttr
from shapewise.lowering.formats import gguf as block_formats
from shapewise.lowering.formats.blocks import Blocks
from shapewise.lowering.formats.registry import BLOCK_FORMATS, pack_array, unpack_array
from shapewise.machine.target import find_target

gguf = pytest.importorskip("gguf")
every_format = pytest.mark.parametrize("name", BLOCK_FORMATS)
QUICK = ("Q8_0", "Q5_K", "MXFP4")  # a plane of bytes, two planes with a minimum, and a table


def file_blocks(name, shape, seed=0):
    """Random bytes with finite scales, and the weights that gguf reads from them."""
    kind = gguf.GGMLQuantizationType[name]
    inputs, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(seed)
    records = rng.integers(0, 256, (2 * np.prod(shape) // inputs + 64, size), np.uint8)
    if name == "MXFP4":
        records[:, 0] = rng.integers(120, 130, len(records))
    else:
        for byte in {"Q6_K": [209], "Q8_0": [1], "Q4_0": [1], "Q5_0": [1]}.get(name, [1, 3]):
            records[:, byte] = records[:, byte] & 0x8F | 0x20
    data = records[: np.prod(shape) // inputs].reshape(*shape[:-1], -1)
    return data, gguf.quants.dequantize(data, kind)


def exact_in_int8(rows, depth):
    """Every 16 inputs hold 127, so quantizing them loses nothing."""
    x = np.random.default_rng(1).integers(-127, 128, (rows, depth)).astype(np.float32)
    x[:, ::16] = 127
    return x


def assert_product(actual, x, weights):
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    assert (np.abs(actual - x @ weights.T) <= 2e-6 * np.abs(x) @ np.abs(weights).T).all()


def product_ir(name, rows, data, depth, target, attributes):
    layout = BLOCK_FORMATS[name].layout(find_target(target).panel_width, len(data), depth)
    x, y = (f"tensor<{rows}x{size}xf32>" for size in (depth, len(data)))
    w = f"tensor<{len(data)}x{data.shape[1]}xui8, {PanelsAttr.of(layout)}>"
    return f"""module attributes {{sw.target = "{target}"}} {{
      func.func @main(%x: {x}, %w: {w}) -> {y} {{
        %y = sw.qmatmul %x, %w {{{attributes}}} : ({x}, {w}) -> {y}
        func.return %y : {y}
      }}
    }}"""


def planned(kernel, tile_rows, block_rows, activations="float", fused="true"):
    return (
        f'activations = "{activations}", plan = #sw.plan<fused = {fused}, threads = 2, kernel = "{kernel}", '
        f"tile_rows = {tile_rows}, block_rows = {block_rows}, block_columns = 64>"
    )


KERNELS = {
    "streamed": (1, planned("direct", 1, 1)),
    "blocked": (5, planned("blocked", 3, 6)),
    "unfused": (2, planned("blocked", 2, 2, fused="false")),
    "integer": (1, planned("direct", 1, 1, "int8")),
    "integer pair": (2, planned("direct", 2, 2, "int8")),
    "staged": (5, planned("direct", 3, 6, "int8")),
}


def test_a_format_that_lacks_a_part_is_named_with_it():
    class Unfinished(Blocks):
        inputs, planes = 32, (4,)

    with pytest.raises(TypeError, match=r"Unfinished.*code_bits.*fields.*meaning"):
        Unfinished()
    classes = dict(
        inspect.getmembers(block_formats, lambda kind: inspect.isclass(kind) and issubclass(kind, Blocks))
    )
    assert classes.keys() - {"Blocks"} == BLOCK_FORMATS.keys()


@every_format
def test_packing_moves_each_bit_once_and_adds_little(name):
    chosen = BLOCK_FORMATS[name]
    assert (chosen.inputs, chosen.file_bytes) == gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    places = [place for field in chosen.fields().values() for place in field.places]
    places += map(chosen.code_bits, range(chosen.inputs))
    assert sorted(bit for place in places for bit in place) == list(range(8 * chosen.file_bytes))

    data, weights = file_blocks(name, (2, 61, 512))
    packed = sw.pack_weights(data, format=name)
    assert packed.shape == weights.shape and packed.nbytes <= 1.03 * data.nbytes * 64 / 61
    layout = packed._operands[0].layout
    assert np.array_equal(packed._arrays[0], pack_array(layout, U8, data))
    assert np.array_equal(unpack_array(layout, U8, np.asarray(packed._arrays[0]), data.shape), data)


@every_format
def test_weights_are_exactly_those_of_gguf(name):
    data, weights = file_blocks(name, (19, 256))
    assert np.array_equal(
        sw.qmatmul(np.eye(256, dtype=np.float32), sw.pack_weights(data, format=name)), weights.T
    )


def check_kernel(name, kernel, way):
    (rows, attributes), depth = KERNELS[kernel], 768 if "backend" not in WAYS.get(way, {}) else 256
    (data, weights), x = file_blocks(name, (35, depth)), exact_in_int8(rows, depth)
    options = WAYS.get(way, {"backend": "reference"})
    text = product_ir(name, rows, data, depth, options.get("target", "avx2"), attributes)
    assert_product(sw.compile(text, **options)(x, data), x, weights)


@pytest.mark.parametrize("kernel", ["streamed", "integer", "staged"])
@pytest.mark.parametrize("name", QUICK)
def test_kernels(name, kernel):
    check_kernel(name, kernel, find_target().name)


@every_format
def test_the_reference_and_the_checked_runtime(name):
    check_kernel(name, "streamed", "reference")
    check_kernel(name, "staged", "numpy")


@pytest.mark.slow
@every_format
@every_way
def test_every_kernel_of_every_format(name, way):
    for kernel in KERNELS:
        check_kernel(name, kernel, way)


@pytest.mark.slow
@every_format
@pytest.mark.parametrize("target", ["avx512", "avx-vnni", "neon"])
def test_the_loops_of_other_targets(name, target):
    data, weights = file_blocks(name, (35, 256))
    for rows, attributes in (KERNELS["integer"], KERNELS["staged"]):
        x, text = exact_in_int8(rows, 256), product_ir(name, rows, data, 256, target, attributes)
        assert_product(sw.compile(text, "numpy")(x, data), x, weights)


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
        (BYTES, {"format": "Q2_K"}, "unknown format 'Q2_K'"),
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
