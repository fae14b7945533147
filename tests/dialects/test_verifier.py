"""Each op's verifier: a valid program, then one change at a time, each refused at the op's line."""

import pytest
from front_door import one_op

from shapewise.dialects.base import SwOp
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sw import SW
from shapewise.mlir import new_context, read_module
from shapewise.mlir.parser import parse_module
from shapewise.passes.verifier import verify_ops

HEADS = {"q": "2x4x3x8xf32", "k": "2x2x5x8xf32", "v": "2x2x5x6xf32", "result": "2x4x3x6xf32"}
PANELS = '#sw.panels<holds = "weights", width = 16, columns = 4, depth = 8>'
VALID = {
    "attention": HEADS,
    "cached_attention": HEADS
    | {"k": "2x2x3x8xf32", "v": "2x2x3x6xf32"}
    | {"keys": "memref<9x2x2x8xf32>", "values": "memref<9x2x2x6xf32>", "offset": "index"},
    "matmul": {"a": "2x3x8xf32", "b": "8x4xf32", "result": "2x3x4xf32"},
    "qmatmul": {"x": "?x8xf16", "w": "4x8xi4", "scales": "4x1xf32", "result": "?x4xf16"},
    "grouped_matmul": {"x": "5x8xf32", "w": "3x4x8xf32", "group_ids": "5xi32", "result": "5x4xf32"},
    "softmax": {"source": "2x3xf32", "result": "2x3xf32"},
    "elementwise": {"a": "2x3xf32", "b": "3xf32", "result": "2x3xf32", "attributes": 'kind = "add"'},
    "reshape": {"source": "2x3xf32", "result": "6xf32"},
    "transpose": {"source": "2x3xf32", "result": "3x2xf32", "attributes": "permutation = array<i64: 1, 0>"},
    "slice": {"source": "4x4xf32", "result": "2x2xf32"},
    "pad": {"source": "2x2xf32", "result": "4x4xf32"},
    "cumsum": {"source": "2x3xi32", "result": "2x3xi32"},
    "argsort": {"source": "2x3xf32", "result": "2x2xi64", "attributes": "first = 2"},
    "reduce": {"source": "2x3xi32", "result": "2x1xi32", "attributes": 'kind = "max"'},
    "broadcast": {"source": "1x3xf32", "b": "?xi1", "result": "?x3xf32", "attributes": 'sizes = "2 * b0"'},
    "iota": {"result": "4xi64"},
    "assert": {"condition": "tensor<i1>", "result": "tensor<i1>"},
    "gather": {"table": "9x3xf16", "ids": "2x?xi64", "result": "2x?x3xf16"},
    "gather_rows": {"ids": "?xi32", "w": "4x8xf16", "result": "?x8xf32"},
    "concat": {"a": "2x3xf32", "b": "?x3xf32", "result": "?x3xf32"},
    "head_matmul": {"a": "2x4x3x5xf32", "b": "2x2x5x6xf32", "result": "2x4x3x6xf32"},
    "masked_softmax": {"scores": "2x4x3x5xf32", "result": "2x4x3x5xf32"},
    "dequantize": {"w": "4x8xi8", "scales": "4x1xf32", "result": f"4x8xf32, {PANELS}"},
    "quantize": {"source": "4x8xf32", "result": "4x8xf32"},
    "pack": {"source": "4x8xf32", "result": f"4x8xf32, {PANELS}"},
}
FAULTS = [
    ("attention", {"q": "4x3x8xf32"}, "q must have rank 4"),
    ("attention", {"k": "2x2x5x8xf16"}, "k holds f16, v holds f32"),
    ("attention", {"q": "2x4x3x8xf16"}, "q holds f16, k holds f32"),
    ("attention", {"result": "2x4x3x6xf64"}, "or bf16, not f64"),
    ("attention", {"v": "2x2x6x6xf32"}, "k has 5, v has 6"),
    ("attention", {"k": "2x2x5x7xf32"}, "head sizes differ"),
    ("attention", {"k": "2x2x5x?xf32"}, "must be static"),
    ("attention", {"k": "2x0x5x8xf32", "v": "2x0x5x6xf32"}, "at least one KV head"),
    ("attention", {"k": "2x3x5x8xf32", "v": "2x3x5x6xf32"}, "no multiple of 3"),
    ("attention", {"mask": "3x4xi1"}, "does not broadcast to 5"),
    ("attention", {"mask": "3x5xi32"}, "mask must hold"),
    ("attention", {"kv_lengths": "3xi32"}, "batch sizes differ"),
    ("attention", {"kv_lengths": "2xf32"}, "kv_lengths must hold"),
    ("attention", {"result": "2x4x3x8xf32"}, "size 8 on axis 3"),
    ("attention", {"attributes": 'casual = "upper_left"'}, "did you mean 'causal'"),
    ("attention", {"attributes": 'causal = "upper"'}, '"upper_left" or "lower_right"'),
    ("attention", {"attributes": "window = array<i64: -2, 0>"}, "window must be"),
    ("attention", {"attributes": "softcap = 0.0"}, "softcap must be positive"),
    ("attention", {"attributes": "scale = 0x7FC00000 : f32"}, "finite number"),
    ("attention", {"attributes": 'policy = "fast"'}, "policy must be"),
    ("attention", {"attributes": "plan = #sw.plan<thread = 1>"}, "did you mean 'threads'"),
    ("cached_attention", {"keys": "9x2x2x8xf32"}, "keys must be a memref"),
    ("cached_attention", {"values": "memref<8x2x2x6xf32>"}, "positions differ"),
    ("cached_attention", {"offset": "f32"}, "offset must be an index"),
    ("cached_attention", {"beams": "9x3xi32"}, "batch sizes differ"),
    ("cached_attention", {"k": "2x2x4x8xf32", "v": "2x2x4x6xf32"}, "lengths differ"),
    ("cached_attention", {"attributes": 'causal = "upper_left"'}, "unknown attribute 'causal'"),
    ("matmul", {"b": "7x4xf32"}, "a has 8, b has 7"),
    ("matmul", {"b": "3x8x4xf32"}, "do not broadcast"),
    ("matmul", {"b": "8x4xf16"}, "types differ"),
    ("matmul", {"bias": "3xf32"}, "bias has size 3"),
    ("matmul", {"b": "8xf32", "attributes": "transpose_b"}, "rank 2 or more"),
    ("matmul", {"attributes": "transpose_b = false"}, "without a value"),
    ("matmul", {"c": "4xf32"}, "takes 2 operand"),
    ("qmatmul", {"w": "4x8xf32"}, "w must hold"),
    ("qmatmul", {"w": "?x8xi4"}, "static shape"),
    ("qmatmul", {"attributes": "group_size = 3"}, r"= \[4, 3\], not \[4, 1\]"),
    ("qmatmul", {"attributes": "group_size = 0"}, "at least 1"),
    ("qmatmul", {"zero_points": "4x1xui4"}, "types differ"),
    ("qmatmul", {"result": "?x4xf32"}, "types differ"),
    ("qmatmul", {"attributes": 'activations = "int4"'}, '"float" or "int8"'),
    ("grouped_matmul", {"row_counts": "3xi32"}, "exactly one of"),
    ("grouped_matmul", {"group_ids": "4xi32"}, "row counts differ"),
    ("grouped_matmul", {"scales": "3x1x1xf32"}, "need block_shape"),
    ("grouped_matmul", {"scales": "3x1x1xf32", "attributes": "block_shape = array<i64: 4, 4>"}, "needs 2"),
    ("softmax", {"source": "2x3xi32"}, "source must hold"),
    ("softmax", {"result": "6xf32"}, "must have rank 2"),
    ("elementwise", {"attributes": ""}, "kind is missing"),
    ("elementwise", {"b": "2xf32"}, "do not broadcast"),
    ("elementwise", {"b": "i32"}, "scalar operand"),
    ("reshape", {"result": "7xf32"}, "element counts differ"),
    ("reshape", {"result": "?x?xf32"}, r"one \?"),
    ("transpose", {"attributes": "permutation = array<i64: 1, 1>"}, "each of the 2 axes once"),
    ("slice", {"attributes": "offsets = array<i64: 3, 0>"}, "reaches 5 on axis 0"),
    ("slice", {"attributes": "offsets = array<i64: 1>"}, "one rank"),
    ("pad", {"attributes": "offsets = array<i64: 0, 3>"}, "reaches 5 on axis 1"),
    ("slice", {"attributes": "steps = array<i64: 4, 1>"}, "reaches 5 on axis 0"),
    ("slice", {"attributes": "offsets = array<i64: -5, 0>"}, "reaches -1 on axis 0"),
    ("slice", {"attributes": "steps = array<i64: 0, 1>"}, "not 0"),
    ("elementwise", {"attributes": 'kind = "exp"'}, "takes 1 operand"),
    ("elementwise", {"attributes": 'kind = "lt"'}, "result must hold i1"),
    ("elementwise", {"c": "3xf32", "attributes": 'kind = "where"'}, "condition must hold i1"),
    ("cumsum", {"result": "2x3xf32"}, "result must hold i32"),
    ("argsort", {"source": "2x1xf32"}, "a row of 1 has no first 2"),
    ("argsort", {"source": "2x3xi64"}, "source must hold"),
    ("reduce", {"result": "2xi32"}, "must have rank 2"),
    ("broadcast", {"attributes": ""}, "must give each"),
    ("broadcast", {"attributes": 'sizes = "b1"'}, "no axis of an operand"),
    ("broadcast", {"attributes": 'sizes = "b0 ** 9"'}, "must be formulas"),
    ("broadcast", {"attributes": 'sizes = "__import__"'}, "must be formulas"),
    ("assert", {"condition": "2xi1"}, "condition must have rank 0"),
    ("iota", {"result": "4xf32"}, "result must hold"),
    ("gather", {"ids": "2x?xf32"}, "ids must hold"),
    ("concat", {"b": "?x4xf32"}, "sizes on axis 1 differ"),
    ("head_matmul", {"attributes": "transpose_b"}, "inner sizes differ"),
    ("masked_softmax", {"scores": "2x4x3x5xf16"}, "scores must hold f32"),
    ("gather_rows", {"w": "4x8xi8"}, "w needs scales"),
    ("dequantize", {"result": "4x8xf32"}, "must be packed"),
    ("quantize", {"source": "4x?xf32"}, "must be static"),
    ("pack", {"result": "4x8xf32"}, "must be packed"),
]


def test_every_op_has_a_valid_form_and_a_fault():
    assert {op.name for op in SW.operations if issubclass(op, SwOp)} == {
        "sw.scan",
        *(f"sw.{op}" for op, _, _ in FAULTS),
    }
    for op, parts in VALID.items():
        # Not read_module: a program cannot return the packed results of the private ops.
        verify_ops(parse_module(new_context(), one_op(op, **parts), "valid"))


@pytest.mark.parametrize(("op", "change", "message"), FAULTS, ids=[f"{op}-{text}" for op, _, text in FAULTS])
def test_fault_is_located(op, change, message):
    with pytest.raises(ShapewiseError, match=rf"^<text>:2:\d+: error: .*{message}"):
        read_module(one_op(op, **VALID[op] | change))


def test_misspelt_clause():
    with pytest.raises(ShapewiseError, match=r"2:27: error: .*did you mean 'bias'"):
        read_module(one_op("matmul", **VALID["matmul"], bias="4xf32").replace(" bias(", " bais("))
