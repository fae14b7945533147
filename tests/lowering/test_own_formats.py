"""Block formats that a user defines, and MXFP4 with its scales apart."""

import runpy

import numpy as np
import pytest
from front_door import EXAMPLES, shapewise
from weight_formats import KERNELS, assert_product, exact_in_int8, product_ir

import shapewise as sw
from shapewise.dialects.panels import OWN_FORMATS
from shapewise.ir import F16, F32, Blocks, Factors, Field, bits, register_format
from shapewise.lowering.formats.registry import BLOCK_FORMATS, FORMATS
from shapewise.machine.target import find_target, runnable_targets


@pytest.fixture(autouse=True)
def forgetting():
    yield
    for name in [*OWN_FORMATS]:
        del OWN_FORMATS[name], FORMATS[name], BLOCK_FORMATS[name]


@pytest.fixture
def nf4():
    return runpy.run_path(str(EXAMPLES / "own_format.py"))["NF4"]


def nf4_blocks(kind, *shape):
    rng = np.random.default_rng(0)
    records = rng.integers(0, 256, (np.prod(shape) // 64, 34), np.uint8)
    records[:, :2] = rng.standard_normal((len(records), 1)).astype("<f2").view(np.uint8)
    return records.reshape(*shape[:-1], -1), kind().dequantize(records).reshape(shape)


def check_nf4(kind, kernel, backend, target):
    (rows, attributes), (data, weights) = KERNELS[kernel], nf4_blocks(kind, 35, 192)
    x, text = exact_in_int8(rows, 192), product_ir("NF4", rows, data, 192, target, attributes)
    assert_product(sw.compile(text, backend, target=target)(x, data), x, weights)


@pytest.mark.parametrize("backend", ["native", "numpy", "reference"])
def test_a_float_codebook(nf4, backend):
    check_nf4(nf4, "streamed", backend, find_target().name)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["avx512", "avx2", "x86-64", "neon"])
@pytest.mark.parametrize("kernel", ["streamed", "blocked", "unfused"])
def test_every_float_kernel_on_every_target(nf4, kernel, target):
    check_nf4(nf4, kernel, "native" if target in runnable_targets() else "numpy", target)


@pytest.mark.slow
def test_experts_and_many_rows(nf4):
    (data, weights), ids = nf4_blocks(nf4, 3, 20, 128), np.array([0] + [2] * 40)
    x = exact_in_int8(len(ids), 128)
    result = sw.grouped_matmul(x, sw.pack_weights(data, format="NF4"), ids)
    for expert in (0, 2):
        assert_product(result[ids == expert], x[ids == expert], weights[expert])


@pytest.mark.parametrize("flag", ["--load", "--policy"])
def test_the_check_holds_the_kernel_to_the_formats_numpy(tmp_path, flag):
    source, file = (EXAMPLES / "own_format.py").read_text() + "passes = []\n", tmp_path / "nf4.py"
    for text, status in ((source, 0), (source.replace("0 if i % 2 else 4", "4 if i % 2 else 0"), 1)):
        file.write_text(text)
        done = shapewise("run", EXAMPLES / "own_format.mlir", flag, file, "--check")
        assert done.status == status and "check result0: error" in done.out, done


def test_a_codebook_takes_no_int8_activations(nf4):
    packed = sw.pack_weights(nf4_blocks(nf4, 3, 64)[0], format="NF4")
    with pytest.raises(sw.ShapewiseError, match="needs integer weights, not NF4"):
        sw.qmatmul(exact_in_int8(1, 64), packed, activations="int8")


@pytest.mark.parametrize(
    "edit",
    [
        lambda kind: {"codebook": tuple(2 * level for level in kind.codebook)},
        lambda kind: {"meaning": lambda self, scale: Factors(scale * 2)},
    ],
)
def test_an_edited_format_gets_no_stale_code(nf4, edit):
    (data, weights), x = nf4_blocks(nf4, 3, 64), exact_in_int8(1, 64)
    assert_product(sw.qmatmul(x, sw.pack_weights(data, format="NF4")), x, weights)
    register_format(type("NF4", (nf4,), edit(nf4)))
    assert_product(sw.qmatmul(x, packed := sw.pack_weights(data, format="NF4")), x, 2 * weights)
    assert_product(sw.jit(lambda x: sw.qmatmul(x, packed), backend="reference")(x), x, weights)


def test_two_bits_with_a_minimum_and_several_blocks():
    @register_format
    class Two(Blocks):
        inputs, block, planes, codebook = 32, 16, (2,), (-1.5, -0.25, 0.375, 1.0)

        def fields(self):
            scales = [bits(8, count=32), bits(12, count=32)]
            return {"scale": Field(F32, scales), "minimum": Field(F16, [bits(16, count=16)])}

        def code_bits(self, i):
            return bits(0, 2 * i, 2)

        def dequantize(self, records):
            codes = (records[:, :8, None] >> np.arange(0, 8, 2) & 3).reshape(-1, 32)
            scales, minimum = records[:, 8:16].view("<f4").repeat(16, 1), records[:, 16:].view("<f2")
            return np.float64(self.codebook)[codes] * scales + minimum

    rng = np.random.default_rng(0)
    parts = (
        rng.integers(0, 256, (57, 8), np.uint8),
        rng.random((57, 2), "f4"),
        rng.random((57, 1)).astype("f2"),
    )
    records = np.hstack([part.view(np.uint8) for part in parts])
    packed, x = sw.pack_weights(records.reshape(19, -1), format="Two"), exact_in_int8(2, 96)
    assert_product(sw.qmatmul(x, packed), x, Two().dequantize(records).reshape(19, 96))


@pytest.mark.parametrize(
    ("name", "edits", "message"),
    [
        ("Q4_0", {}, "a built-in format has that name"),
        ("A", {"block": 24}, "block must be"),
        ("A", {"planes": (3,)}, "planes must"),
        ("A", {"codebook": (0.0, 1.0)}, "2 levels for 4 bits"),
        ("A", {"planes": (8,), "codebook": (0.5,) * 256}, "at most 4 bits"),
        ("A", {"zero": 8}, "takes no table, zero"),
        ("A", {"code_bits": lambda self, i: bits(2 + i)}, "must give 4 bits"),
        ("A", {"code_bits": lambda self, i: bits(2 + i // 2, 0, 4)}, "each bit of a record once"),
        ("A", {"fields": lambda self: {"scale": Field(F16, [bits(0), bits(1)])}}, "field 'scale'"),
        ("A", {"meaning": lambda self, scale: Factors(scale, scale)}, "meaning must"),
    ],
)
def test_a_faulty_format_is_refused(nf4, name, edits, message):
    with pytest.raises(sw.ShapewiseError, match=message):
        register_format(type(name, (nf4,), edits))


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_mxfp4_with_its_scales_apart(activations):
    rng, ids = np.random.default_rng(0), np.array([0] + [2] * 6)
    blocks = rng.integers(0, 256, (3, 38, 3, 16), np.uint8)[:, ::2]
    scales, x = rng.integers(120, 130, (3, 19, 3), np.uint8), exact_in_int8(len(ids), 96)
    levels = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    weights = levels[np.stack([blocks & 15, blocks >> 4], -1)] * 2.0 ** (scales - 127.0)[..., None, None]
    packed = sw.pack_weights(blocks, scales, format="MXFP4")
    result = sw.grouped_matmul(x, packed, ids, activations=activations)
    for expert in (0, 2):
        assert_product(result[ids == expert], x[ids == expert], weights[expert].reshape(19, 96))
    with pytest.raises(sw.ShapewiseError, match=r"not uint8 \[3, 19, 3, 16\] with uint8 \[19, 3\]"):
        sw.pack_weights(blocks, scales[0], format="MXFP4")
