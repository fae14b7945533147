"""The attention ops, and the two private ops that unfused attention is made of."""

from typing import Any

from xdsl.dialects.builtin import MemRefType, NoneAttr
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.traits import Pure

from shapewise.dialects.base import Shapes, SwOp
from shapewise.dialects.elements import F32, FLOATS, INTEGERS, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.options import flag, one_of, option
from shapewise.dialects.scoring import ScoringOp, is_mod_input
from shapewise.dialects.sizes import Shape, Sizes, shape_of

MAX_HEAD_SIZE = 2**16
_causal = one_of("upper_left", "lower_right")


class HeadsOp(ScoringOp):
    """An op that takes queries, keys and values."""

    def check_keys(self, keys: str, values: str) -> None:
        """Beside f32 queries, they may be narrower."""
        if element_of(self.named_operands["q"]) is not F32:
            self.expect_same_element("q", keys)
        self.expect_same_element(keys, values)

    def check_heads(self) -> None:
        for name in "qkv":
            self.expect(name, FLOATS, rank=4)
            self.expect_static(name, 1, "head count")
            self.expect_static(name, 3, "head size")
            if not 1 <= (size := shape_of(getattr(self, name).type)[3]) <= MAX_HEAD_SIZE:
                raise ShapewiseError(f"the head size of {name} must be in 1..{MAX_HEAD_SIZE}, not {size}")
        self.check_keys("k", "v")
        self.expect("result", FLOATS)
        self.check_scoring()


def _check_grouping(sizes: Sizes, heads: int, kv_heads: int) -> None:
    sizes.require(kv_heads >= 1, "there must be at least one KV head")
    sizes.require(heads % kv_heads == 0, "{} query heads are no multiple of {} KV heads", heads, kv_heads)


def _heads_result(sizes: Sizes, shapes: Shapes) -> Shape:
    q, k, v = (shapes[name] for name in "qkv")
    batch = sizes.same("batch sizes", q=q[0], k=k[0], v=v[0])
    _check_grouping(sizes, q[1], sizes.same("KV head counts", k=k[1], v=v[1]))
    sizes.same("lengths", k=k[2], v=v[2])
    sizes.same("head sizes", q=q[3], k=k[3])
    return batch, q[1], q[2], v[3]


def _check_mods_and_sinks(sizes: Sizes, shapes: Shapes, scores: Shape) -> None:
    for name in filter(is_mod_input, shapes):
        sizes.broadcasts_to(name, shapes[name], scores)
    if "sinks" in shapes:
        sizes.same("head counts", q=scores[1], sinks=shapes["sinks"][0])


def _check_extras(sizes: Sizes, shapes: Shapes, scores: Shape) -> None:
    _check_mods_and_sinks(sizes, shapes, scores)
    if "mask" in shapes:
        sizes.broadcasts_to("mask", shapes["mask"], scores)
    if "kv_lengths" in shapes:
        sizes.same("batch sizes", q=scores[0], kv_lengths=shapes["kv_lengths"][0])


@irdl_op_definition
class AttentionOp(HeadsOp):
    name = "sw.attention"
    q = operand_def()
    k = operand_def()
    v = operand_def()
    mod_inputs = var_operand_def()
    mask = opt_operand_def()
    kv_lengths = opt_operand_def()
    dynamic_scale = opt_operand_def()
    dynamic_softcap = opt_operand_def()
    dynamic_window = opt_operand_def()
    sinks = opt_operand_def()
    result = result_def()
    causal = option("causal", _causal, "")
    traits = traits_def(Pure())

    def check_types(self) -> None:
        self.check_heads()
        self.expect("kv_lengths", INTEGERS, rank=1)

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        result = _heads_result(sizes, shapes)
        _check_extras(sizes, shapes, (*result[:3], shapes["k"][2]))
        return result


@irdl_op_definition
class CachedAttentionOp(HeadsOp):
    name = "sw.cached_attention"
    q = operand_def()
    k = operand_def()
    v = operand_def()
    keys = operand_def()
    values = operand_def()
    offset = operand_def()
    mod_inputs = var_operand_def()
    mask = opt_operand_def()
    beams = opt_operand_def()
    dynamic_scale = opt_operand_def()
    dynamic_softcap = opt_operand_def()
    dynamic_window = opt_operand_def()
    sinks = opt_operand_def()
    result = result_def()

    def check_types(self) -> None:
        self.check_heads()
        for name in ("keys", "values"):
            self.expect(name, FLOATS, rank=4, kind=MemRefType)
            self.expect_static(name, 2, "head count")
            self.expect_static(name, 3, "head size")
            cache: Any = getattr(self, name).type
            if not isinstance(cache.layout, NoneAttr):
                raise ShapewiseError(f"{name} takes no layout; arrays of any strides are accepted")
        self.check_keys("keys", "values")
        self.expect("beams", INTEGERS, rank=2)
        if self.keys is self.values:
            raise ShapewiseError("keys and values must be two caches")
        if shape_of(self.offset.type):
            self.expect("offset", INTEGERS, rank=1)
        elif element_of(self.offset) not in INTEGERS:
            raise ShapewiseError(f"offset must be an index, or one for each row, not {self.offset.type}")

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        result = _heads_result(sizes, shapes)
        k, v, keys, values = (shapes[name] for name in ("k", "v", "keys", "values"))
        sizes.same("lengths", q=result[2], k=k[2])
        positions = sizes.same("positions", keys=keys[0], values=values[0])
        sizes.same("batch sizes", q=result[0], keys=keys[1], values=values[1])
        sizes.same("KV head counts", k=k[1], keys=keys[2], values=values[2])
        sizes.same("head sizes", k=k[3], keys=keys[3])
        sizes.same("head sizes", v=v[3], values=values[3])
        if shapes["offset"]:
            sizes.same("batch sizes", q=result[0], offset=shapes["offset"][0])
        if "beams" in shapes:
            sizes.same("positions", keys=positions, beams=shapes["beams"][0])
            sizes.same("batch sizes", q=result[0], beams=shapes["beams"][1])
        _check_mods_and_sinks(sizes, shapes, (*result[:3], positions))
        if mask := shapes.get("mask"):
            # Its last axis depends on the offset's value, so it is checked beside the offset.
            sizes.broadcasts_to("mask", (*mask[:-1], 1), (*result[:3], 1))
        return result


@irdl_op_definition
class HeadMatmulOp(SwOp):
    """Private. Each head of `a` times its KV head of `b`, whose rows from `kv_lengths` on are never read.

    With `transpose_b`, the result's columns from `kv_lengths` on are undefined.
    """

    name = "sw.head_matmul"
    a = operand_def()
    b = operand_def()
    kv_lengths = opt_operand_def()
    result = result_def()
    transpose_b = option("transpose_b", flag, False)
    traits = traits_def(Pure())

    def check_types(self) -> None:
        for name in "ab":
            self.expect(name, FLOATS, rank=4)
            self.expect_static(name, 1, "head count")
        self.expect("kv_lengths", INTEGERS, rank=1)
        self.expect("result", FLOATS)

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        a, b = shapes["a"], shapes["b"]
        batch = sizes.same("batch sizes", a=a[0], b=b[0])
        _check_grouping(sizes, a[1], b[1])
        _check_extras(sizes, shapes, a)
        depth, columns = (b[3], b[2]) if self.transpose_b else (b[2], b[3])
        sizes.same("inner sizes", a=a[3], b=depth)
        return batch, a[1], a[2], columns


@irdl_op_definition
class MaskedSoftmaxOp(ScoringOp):
    """Private. Everything that `sw.attention` does between its two products; `scale` defaults to 1."""

    name = "sw.masked_softmax"
    scores = operand_def()
    mod_inputs = var_operand_def()
    mask = opt_operand_def()
    kv_lengths = opt_operand_def()
    dynamic_scale = opt_operand_def()
    dynamic_softcap = opt_operand_def()
    dynamic_window = opt_operand_def()
    sinks = opt_operand_def()
    result = result_def()
    causal = option("causal", _causal, "")
    traits = traits_def(Pure())

    def check_types(self) -> None:
        self.expect("scores", (F32,), rank=4)
        self.expect("kv_lengths", INTEGERS, rank=1)
        self.expect("result", (F32,))
        self.check_scoring()

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        _check_extras(sizes, shapes, shapes["scores"])
        return shapes["scores"]
