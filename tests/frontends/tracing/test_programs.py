"""What random programs lack: sizes that broadcast at some calls only, IR constants, shared caches."""

import itertools

import numpy as np
import pytest
from front_door import one_op
from support import EXECUTORS, plan, run_checked, values

import shapewise as sw

pytestmark = pytest.mark.parametrize("backend", EXECUTORS)


def some_ones(*shape):
    return itertools.product(*[(1, size) for size in shape])


@pytest.mark.parametrize("kernel", ["queries", "head", "blocked"])
def test_a_dynamic_mask_broadcasts_wherever_it_is_one(backend, kernel):
    heads, keys, attributes = "?x2x?x3xf32", "?x1x?x3xf32", plan(kernel, fused=kernel != "blocked")
    text = one_op("attention", heads, attributes, q=heads, k=keys, v=keys, mask="?x?x?x?xf32")
    program, (k, v) = sw.compile(text, backend), values((2, 2, 1, 9, 3))
    for shape in some_ones(2, 2, 3, 9):
        run_checked(program, {"q": values((2, 2, 3, 3), seed=1), "k": k, "v": v, "mask": values(shape)})


def test_dynamic_operands_broadcast_wherever_they_are_one(backend):
    matrix, batch = "?x?xf32", "?x?x?xf32"
    subtract = sw.compile(one_op("elementwise", matrix, 'kind = "sub"', a=matrix, b=matrix), backend)
    for a, b in itertools.product(some_ones(3, 9), repeat=2):
        run_checked(subtract, {"a": values(a), "b": values(b, seed=1)})
    multiply = sw.compile(one_op("matmul", batch, plan("blocked"), a=batch, b=batch, bias=matrix), backend)
    for (a, b), bias in itertools.product(some_ones(2, 2), some_ones(3, 9)):
        run_checked(multiply, {"a": values((a, 3, 5)), "b": values((b, 5, 9), seed=1), "bias": values(bias)})


def test_weights_written_in_the_ir(backend):
    text = """func.func @main(%x: tensor<?x3xf32>) -> tensor<?x9xf32> {
      %w = arith.constant dense<[[1, -8, 7], [0, 2, -3]]> : tensor<2x3xi4>
      %scales = arith.constant dense<[[0.5, 2.0], [1.0, 3.0]]> : tensor<2x2xf16>
      %b = arith.constant dense<1.5> : tensor<2x9xf32>
      %y = sw.qmatmul %x, %w, %scales {group_size = 2}
        : (tensor<?x3xf32>, tensor<2x3xi4>, tensor<2x2xf16>) -> tensor<?x2xf32>
      %z = sw.matmul %y, %b : (tensor<?x2xf32>, tensor<2x9xf32>) -> tensor<?x9xf32>
      func.return %z : tensor<?x9xf32>
    }"""
    out = sw.compile(text, backend)(np.eye(3, dtype=np.float32))
    assert out.tolist() == [[0.75] * 9, [-3] * 9, [7.5] * 9]


def test_two_steps_on_one_cache_write_nothing_unless_both_are_valid(backend):
    new, cache = "tensor<1x1x1x4xf32>", "memref<3x1x1x4xf32>"
    types = f"({new}, {new}, {new}, {cache}, {cache}, index) -> {new}"
    text = f"""func.func @main(%x: {new}, %keys: {cache}, %values: {cache}, %i: index, %j: index) -> {new} {{
      %unused = sw.cached_attention %x, %x, %x, %keys, %values, %i : {types}
      %y = sw.softmax %x : ({new}) -> {new}
      %z = sw.cached_attention %x, %y, %y, %keys, %values, %j : {types}
      func.return %z : {new}
    }}"""
    program, x, caches = sw.compile(text, backend), values((1, 1, 1, 4)), values((2, 3, 1, 1, 4), seed=1)
    run_checked(program, {"x": x, "keys": caches[0], "values": caches[1], "i": np.array(1), "j": np.array(2)})
    before = caches.copy()
    with pytest.raises(sw.ShapewiseError, match=r":4:7: error: .* cache is full"):
        program(x, *caches, 1, 3)
    assert np.array_equal(caches, before)
