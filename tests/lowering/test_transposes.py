"""Arrays that lie across a kernel's lanes are transposed in squares, and give NumPy's answer."""

import numpy as np
import pytest
from support import EXECUTORS, values

import shapewise as sw
from shapewise.dialects.tile.ops import LoopsOp
from shapewise.mlir import read_module
from shapewise.passes.lower_to_loops import LowerToLoopsPass
from shapewise.passes.pipeline import run_pipeline

# x is [2, rows, columns], and y is [2, columns, rows].
CROSSWISE = {
    "a copy": lambda x, y: x.mT,
    "a pad": lambda x, y: np.pad(x.mT, ((0, 0), (1, 2), (3, 0))),
    "a sum of both ways": lambda x, y: np.tanh(x) + y.mT,
    "a chain's result": lambda x, y: (np.tanh(x) * x).mT,
    "a reduction": lambda x, y: (x * y.mT).sum(-1),
    "a softmax's result": lambda x, y: sw.softmax(x).mT,
    "a product's result": lambda x, y: (x @ y).mT,
    "a product's epilogue": lambda x, y: x @ y + x[..., :1] * (x @ y).mT,
}


def transposing_ops(function, *arrays):
    module = read_module(sw.jit(function).ir(*arrays))
    run_pipeline(module, "fused", stop=LowerToLoopsPass)
    return [op for op in module.walk() if isinstance(op, LoopsOp) and op.transposes]


@pytest.mark.parametrize("name", CROSSWISE)
def test_what_lies_across_the_lanes_is_transposed(name):
    function, x, y = CROSSWISE[name], values((2, 70, 41)), values((2, 41, 70), seed=1)
    assert transposing_ops(function, x, y)
    for backend in EXECUTORS:
        compiled = sw.jit(function, backend=backend, policy="fused")
        np.testing.assert_allclose(compiled(x, y), function(x, y), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CROSSWISE)
@pytest.mark.parametrize("backend", EXECUTORS)
def test_dynamic_sizes_may_fill_any_part_of_a_square(name, backend):
    function = CROSSWISE[name]
    compiled = sw.jit(function, backend=backend, dynamic={"x": [1], "y": [2]})
    for rows in (70, 2, 16, 17, 129):
        x, y = values((2, rows, 41)), values((2, 41, rows), seed=1)
        np.testing.assert_allclose(compiled(x, y), function(x, y), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("element", ["f16", "bf16", "f8E4M3FN", "i8", "i32", "i64"])
def test_a_transposed_copy_keeps_every_element(element):
    x = values((37, 66), element)
    np.testing.assert_array_equal(sw.jit(lambda x: x.T)(x), x.T)


def test_a_copy_of_booleans_is_still_a_condition():
    def function(mask):
        return np.where(mask.T.ravel(), np.float32(1), np.float32(2))

    mask = values((37, 66)) > 0
    for backend in EXECUTORS:
        np.testing.assert_array_equal(sw.jit(function, backend=backend)(mask), function(mask))


@pytest.mark.parametrize("backend", EXECUTORS)
@pytest.mark.parametrize("element", ["f32", "f16"])
def test_a_transposed_left_operand_gives_the_bits_of_its_copy(backend, element):
    transposed = sw.jit(lambda a, b: a.T @ b, backend=backend, dynamic={"a": [0, 1], "b": [0]})
    plain = sw.jit(lambda a, b: a @ b, backend=backend, dynamic={"a": [0, 1], "b": [0]})
    for depth, rows in (300, 50), (17, 33), (2, 97):
        a, b = values((depth, rows), element), values((depth, 40), element, seed=1)
        np.testing.assert_array_equal(transposed(a, b), plain(a.T.copy(), b))


def test_a_product_reads_its_computed_rows_as_they_lie():
    def function(k, v):
        return np.maximum(k, 0).T @ v

    k, v = values((300, 40)), values((300, 24), seed=1)
    module = read_module(sw.jit(function).ir(k, v))
    run_pipeline(module, "fused", stop=LowerToLoopsPass)
    (held,) = [op for op in module.walk() if op.name == "tile.hold"]
    assert [axis.name for axis in held.result.type.axes] == ["inner", "row"]
    for backend in EXECUTORS:
        compiled = sw.jit(function, backend=backend, policy="fused")
        np.testing.assert_allclose(compiled(k, v), function(k, v), rtol=1e-4, atol=1e-4)
