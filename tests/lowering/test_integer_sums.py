"""Products with int8 activations on targets without VNNI: even the largest sums are exact."""

import numpy as np
import pytest
from front_door import one_op
from weight_formats import assert_product, exact_in_int8, file_blocks, planned, product_ir

import shapewise as sw
from shapewise.lowering.formats.registry import BLOCK_FORMATS
from shapewise.machine.target import runnable_targets

FEW, STAGED = planned("direct", 2, 32, "int8"), planned("direct", 4, 48, "int8")


def slow_but(cases, *quick):
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]


def assert_both_kernels(texts, target, weights, *operands):
    """Two rows of x are all at an extreme. A row's bits must not depend on the kernel."""
    x, backend = exact_in_int8(5, weights.shape[1]), "native" if target in runnable_targets() else "numpy"
    x[0], x[1], x[:, ::8] = 127, -127, [[127], [-127], [127], [127], [127]]
    x[4] *= 0.37
    few, staged = (sw.compile(text, backend, target=target)(x, *operands) for text in texts)
    assert_product(few, x, weights)
    assert np.array_equal(few, staged)


@pytest.mark.parametrize("name", slow_but(BLOCK_FORMATS, "Q4_K", "Q6_K", "Q8_0"))
def test_block_formats(name):
    chosen, data = BLOCK_FORMATS[name], file_blocks(name, (19, 768))[0]
    places = np.unpackbits(data.reshape(19, -1, chosen.file_bytes), -1, bitorder="little")
    codes = np.array([chosen.code_bits(i) for i in range(chosen.inputs)])
    places[:4, :, codes] = np.array([0, 0, 1, 1])[:, None, None, None]
    places[1:3, :, codes[:, -1]] ^= 1  # the extremes of signed codes
    data = np.packbits(places, -1, bitorder="little").reshape(data.shape)
    gguf = pytest.importorskip("gguf")
    texts = [product_ir(name, 5, data, 768, "avx2", plan) for plan in (FEW, STAGED)]
    assert_both_kernels(texts, "avx2", gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name]), data)


@pytest.mark.parametrize("group", slow_but([32, 64, 200], 32))
@pytest.mark.parametrize("element", slow_but(["i4", "ui4", "i8", "ui8"], "ui4"))
@pytest.mark.parametrize("target", slow_but(["avx2", "x86-64"], "avx2"))
def test_plain_integers(target, element, group):
    """Unsigned ones have zero points."""
    rng, top, groups = np.random.default_rng(0), 2 ** int(element[-1]), -(-600 // group)
    low, dtype = (0, np.uint8) if element[0] == "u" else (-top // 2, np.int8)
    w, zeros = rng.integers(low, low + top, (19, 600)), rng.integers(0, top, (19, groups))
    w[:2], zeros[:2] = [[low], [low + top - 1]], [[top - 1], [0]]
    scales = rng.random((19, groups), np.float32)
    types = {"x": "5x600xf32", "w": f"19x600x{element}", "scales": f"19x{groups}xf32"}
    given, each = [w.astype(dtype), scales], np.arange(600) // group
    if not low:
        types["zero_points"], w = f"19x{groups}x{element}", w - zeros[:, each]
        given.append(zeros.astype(dtype))
    texts = [
        one_op("qmatmul", "5x19xf32", f"group_size = {group}, {plan}", **types) for plan in (FEW, STAGED)
    ]
    assert_both_kernels(texts, target, w * np.float64(scales[:, each]), *given)
