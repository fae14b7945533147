"""Made-up inputs are valid, varied, repeatable and affordable."""

import numpy as np
import pytest
from front_door import SMALL_EXAMPLES, example, one_op

import shapewise as sw
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import entry_function
from shapewise.lab.samples import make_inputs
from shapewise.lowering.formats.registry import BLOCK_FORMATS
from shapewise.mlir import read_module
from shapewise.runtime.reference import evaluate

DYNAMIC_DECODE = one_op(
    "cached_attention",
    "?x4x?x8xbf16",
    q="?x4x?x8xbf16",
    k="?x2x?x8xbf16",
    v="?x2x?x8xbf16",
    keys="memref<?x?x2x8xbf16>",
    values="memref<?x?x2x8xbf16>",
    offset="index",
    mask="?x1x?x?xi1",
    beams="?x?xui8",
)
DYNAMIC_HEADS = {"q": "?x2x?x4xf16", "k": "?x2x?x4xf16", "v": "?x2x?x4xf16", "kv_lengths": "?xi8"}
PROGRAMS = {name: example(name) for name in SMALL_EXAMPLES} | {
    "decode": DYNAMIC_DECODE,
    "lengths": one_op("attention", "?x2x?x4xf16", mask="?x?xf32", **DYNAMIC_HEADS),
    "int4": one_op(
        "qmatmul", "?x8xf16", x="?x9000xf16", w="8x9000xui4", scales="8x1xf16", zero_points="8x1xui4"
    ),
    "inner size": one_op("matmul", "?x3xf32", a="?x?xf32", b="1000x3xf32"),
    "static result": one_op("reshape", "64x96xf32", source="?x3xf32"),
    "divisible": one_op("reshape", "?x768xf32", source="?xf32"),
    "long slice": one_op("slice", "900xf32", source="?xf32"),
    "short pad": one_op("pad", "3xf32", source="?xf32"),
    "divisor": one_op("elementwise", "?xf16", 'kind = "div"', a="?xf16", b="?xf16"),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("seed", range(3))
def test_inputs_are_valid_and_give_results_of_a_sane_size(name, seed):
    module = read_module(PROGRAMS[name])
    (result,) = evaluate(entry_function(module), list(make_inputs(module, seed=seed).values()))
    assert 0.01 < np.abs(result.astype(float)).max() < 1000


def test_the_seed_alone_decides_an_argument():
    module = read_module(example("unaligned_head"))
    first = make_inputs(module)
    assert np.array_equal(make_inputs(module, {"q": first["q"] * 0})["k"], first["k"])
    assert not np.array_equal(make_inputs(module, seed=1)["k"], first["k"])
    assert not np.array_equal(first["k"], first["v"])


def test_given_sizes_and_offsets_carry_over():
    module = read_module(DYNAMIC_DECODE)
    inputs = make_inputs(module, {"offset": np.array(500)}, {"q": (5, 4, 7, 8)})
    assert inputs["mask"].shape == (5, 1, 7, 507)
    assert inputs["beams"].shape[0] >= 507 and inputs["beams"].max() == 4
    assert make_inputs(module, shapes={"mask": (1, 1, 2, 30)})["offset"] == 28


def test_expert_ids_are_skewed_and_include_padding():
    ids = make_inputs(read_module(example("skewed_experts")), shapes={"x": (1000, 256)})["ids"]
    padding, *rows = np.bincount(ids + 1)
    assert padding > 0 and len(rows) == 4 and max(rows) > 4 * min(rows)


def test_the_rows_of_a_large_matrix_all_differ():
    module = read_module(one_op("matmul", "20000xf16", a="20000x1024xf16", b="1024xf16"))
    assert len({row[:16].tobytes() for row in make_inputs(module)["a"]}) == 20000


def test_declared_strides_are_honoured_for_given_arrays_too():
    module = read_module(example("huge_stride"))
    given = np.arange(50_000).astype(np.float16).reshape(50, 1000)
    matrix = make_inputs(module, {"matrix": given})["matrix"]
    assert matrix.strides == make_inputs(module)["matrix"].strides == (10**8, 2)
    assert np.array_equal(matrix, given)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"idz": (4,)}, "did you mean 'ids'"),
        ({"x": (4, 255)}, r"argument 'x' has shape \[4, 255\]"),
        ({"x": (4, 256), "ids": (5,)}, "x has 4, group_ids has 5"),
        ({"x": (10**12, 256)}, r"making up the inputs.*\d"),
        ({"x": (10**30, 256)}, "no array can have"),
    ],
)
def test_impossible_shapes_are_refused(shapes, message):
    with pytest.raises(ShapewiseError, match=message):
        make_inputs(read_module(example("skewed_experts")), shapes=shapes)


def test_sizes_with_no_solution_are_reported():
    with pytest.raises(ShapewiseError, match="found no sizes"):
        make_inputs(read_module(one_op("reshape", "7xf32", source="?x2xf32")))


def test_inputs_suit_gathers_and_arithmetic_through_a_call():
    module = read_module("""
    func.func @embed(%table: tensor<5x4xf32>, %ids: tensor<?xi32>) -> tensor<?x4xf32> {
      %wide = sw.elementwise %ids {kind = "cast"} : (tensor<?xi32>) -> tensor<?xi64>
      %rows = sw.gather %table, %wide : (tensor<5x4xf32>, tensor<?xi64>) -> tensor<?x4xf32>
      %logs = sw.elementwise %rows {kind = "log"} : (tensor<?x4xf32>) -> tensor<?x4xf32>
      func.return %logs : tensor<?x4xf32>
    }
    func.func @main(%table: tensor<5x4xf32>, %ids: tensor<?xi32>, %a: tensor<?xi32>, %b: tensor<?xi32>)
        -> (tensor<?x4xf32>, tensor<?x4xf32>, tensor<?xi32>) {
      %direct = func.call @embed(%table, %ids) : (tensor<5x4xf32>, tensor<?xi32>) -> tensor<?x4xf32>
      %twice = sw.elementwise %a, %a {kind = "add"} : (tensor<?xi32>, tensor<?xi32>) -> tensor<?xi32>
      %computed = func.call @embed(%table, %twice) : (tensor<5x4xf32>, tensor<?xi32>) -> tensor<?x4xf32>
      %rest = sw.elementwise %ids, %b {kind = "mod"} : (tensor<?xi32>, tensor<?xi32>) -> tensor<?xi32>
      func.return %direct, %computed, %rest : tensor<?x4xf32>, tensor<?x4xf32>, tensor<?xi32>
    }""")
    inputs = make_inputs(module)
    direct, computed, rest = sw.compile(module, "reference")(**inputs)
    assert set(inputs["ids"]) == set(range(5)) and inputs["b"].min() > 0 and rest.any()
    assert np.isfinite(direct).all() and np.isfinite(computed).all()


@pytest.mark.parametrize(("name", "rows"), [("Q4_0", 30_000), ("Q6_K", 64), ("MXFP4", 64)])
def test_block_weights_use_every_code_and_give_results_near_one(name, rows):
    kind = BLOCK_FORMATS[name]
    packed = sw.pack_weights(np.zeros((rows, 256 // kind.inputs * kind.file_bytes), np.uint8), format=name)
    module = read_module(sw.jit(lambda x, w: sw.qmatmul(x, w)).ir(np.ones((2, 256), np.float32), packed))
    x, w = make_inputs(module).values()
    assert len(np.unique(w.reshape(-1, kind.file_bytes)[:, 4:16])) > 200
    y = sw.qmatmul(x, sw.pack_weights(w, format=name))
    assert 0.05 < y.std() < 20 and 0.05 < y[:, -64:].std() < 20
