"""Weights in GGUF's block formats, and products of them under each kernel."""

import numpy as np
import pytest

import shapewise as sw
from shapewise.dialects.panels import PanelsAttr
from shapewise.lowering.formats.registry import BLOCK_FORMATS
from shapewise.machine.target import find_target

WITH_MINIMUM = ("Q4_1", "Q5_1", "Q4_K", "Q5_K")


def file_blocks(name, shape, seed=0):
    """Random bytes with finite scales, and the weights that gguf reads from them."""
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[name]
    inputs, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(seed)
    records = rng.integers(0, 256, (2 * np.prod(shape) // inputs + 64, size), np.uint8)
    if name == "MXFP4":
        records[:, 0] = rng.integers(120, 130, len(records))
    else:
        halves = {"Q2_K": [81, 83], "Q3_K": [109], "Q6_K": [209]} | dict.fromkeys(WITH_MINIMUM, (1, 3))
        for byte in halves.get(name, [1]):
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
    "staged": (5, planned("direct", 3, 48, "int8")),
}


def check_kernel(name, kernel, backend="native", target="host"):
    (rows, attributes), depth = KERNELS[kernel], 768 if backend == "native" else 256
    (data, weights), x = file_blocks(name, (35, depth)), exact_in_int8(rows, depth)
    text = product_ir(name, rows, data, depth, find_target(target).name, attributes)
    assert_product(sw.compile(text, backend, target=target)(x, data), x, weights)
