"""Reading a `Problem` off the IR."""

import math
from collections.abc import Mapping
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shapewise.dialects.attention import AttentionOp, CachedAttentionOp, HeadMatmulOp, MaskedSoftmaxOp
from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import element_of
from shapewise.dialects.glue import SliceOp, SoftmaxOp, TransposeOp
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, QMatmulOp
from shapewise.dialects.signature import argument_for, infer_shapes
from shapewise.dialects.sizes import UNKNOWN, Shape, is_one, shape_of
from shapewise.passes.groups import AttentionGroup, BiasGroup
from shapewise.passes.pack_weights import packs_weights
from shapewise.passes.planning.problem import Problem, bucket

ASSUMED_SIZE = 64
"""What a `?` is planned for when there is no call to take it from."""
Shapes = Mapping[SSAValue, Shape]


def planning_shapes(function: FuncOp, real: Shapes | None) -> Shapes:
    """The shape of each value, with a bucket or an assumption in place of each `?`."""
    declared = infer_shapes(function, [shape_of(value.type) for value in function.args])

    def planned(value: SSAValue, axis: int) -> int:
        if (size := declared[value][axis]) is not UNKNOWN:
            return int(size)
        return bucket(real[value][axis]) if real else ASSUMED_SIZE

    return {
        value: tuple(planned(value, axis) for axis in range(len(shape))) for value, shape in declared.items()
    }


def describe(unit: SwOp | AttentionGroup | BiasGroup, shapes: Shapes) -> Problem:
    match unit:
        case AttentionGroup():
            values = {"q": unit.q, "k": unit.k, "v": unit.v, "mask": unit.mask, "result": unit.ops[-1].output}
            return _attention("attention", *unit.sizes(shapes), _names(values), {"spelled_out": True})
        case BiasGroup():
            product = describe(unit.product, shapes)
            return Problem(
                product.op, product.sizes, product.types, {**product.options, "separate_bias": True}
            )
    types = _names({**unit.named_operands, "result": unit.output})
    match unit:
        case AttentionOp():
            return _attention(
                "attention",
                shapes[unit.q],
                shapes[unit.k],
                shapes[unit.v],
                types,
                _scoring(unit, unit.causal),
            )
        case CachedAttentionOp():
            # The offset changes with every call, so the plan is for a cache that is half full.
            (*heads, queries, size), positions = shapes[unit.k], shapes[unit.keys][0]
            k = (*heads, max(queries, positions // 2), size)
            return _attention(
                "cached_attention", shapes[unit.q], k, shapes[unit.v], types, _scoring(unit, "lower_right")
            )
        case MatmulOp():
            return _matmul(unit, shapes, types)
        case HeadMatmulOp():
            (batch, heads, rows, depth), kv_heads = shapes[unit.a], shapes[unit.b][1]
            sizes = _product(batch * kv_heads, heads // kv_heads * rows, shapes[unit.result][3], depth)
            return Problem(
                "matmul", sizes, _as_x_and_w(types), {"weights": "along_k" if unit.transpose_b else "along_n"}
            )
        case QMatmulOp():
            sizes = _product(1, math.prod(shapes[unit.x][:-1]), *shapes[unit.w])
            options = {"group_size": unit.group_size or max(1, sizes["k"]), "activations": unit.activations}
            return Problem("qmatmul", sizes, types, options | {"weights": "packed"})
        case GroupedMatmulOp():
            return _grouped(unit, shapes, types)
    *rows, columns = (1, *shapes[unit.output])
    kind = "softmax" if isinstance(unit, SoftmaxOp | MaskedSoftmaxOp) else "elementwise"
    return Problem(kind, {"rows": math.prod(rows), "columns": columns}, types)


def _names(values: Mapping[str, SSAValue | None]) -> dict[str, str]:
    return {name: element_of(value).name for name, value in values.items() if value is not None}


def _scoring(op: AttentionOp | CachedAttentionOp, causal: str) -> dict[str, Any]:
    options = {
        "causal": causal,
        "window": list(op.window) if max(op.window) >= 0 else None,
        "softcap": op.softcap,
    }
    return {name: value for name, value in options.items() if value}


def _attention(
    op: str, q: Shape, k: Shape, v: Shape, types: dict[str, str], options: dict[str, Any]
) -> Problem:
    names = ("batch", "heads", "kv_heads", "queries", "keys", "head_size", "value_size")
    return Problem(op, dict(zip(names, (q[0], q[1], k[1], q[2], k[2], q[3], v[3]))), types, options)


def _product(batch: int, m: int, n: int, k: int) -> dict[str, int]:
    return {"batch": batch, "m": m, "n": n, "k": k}


def _as_x_and_w(types: Mapping[str, str], x: str = "a", w: str = "b") -> dict[str, str]:
    return {{x: "x", w: "w"}.get(name, name): element for name, element in types.items()}


def _matmul(op: MatmulOp, shapes: Shapes, types: dict[str, str]) -> Problem:
    """As it will be computed: a matrix times a vector is one row against the matrix's weights."""
    a, b = shapes[op.a], shapes[op.b]
    m, n = a[-2] if len(a) > 1 else 1, b[-2 if op.transpose_b else -1] if len(b) > 1 else 1
    batch = math.prod(shapes[op.result]) // max(1, m * n)
    if op.streams_a and not packs_weights(op):
        weights = "along_n" if _unit_axis(op.a) == len(a) - 2 else "along_k"
        return Problem(
            "matmul", _product(batch, n, m, a[-1]), _as_x_and_w(types, "b", "a"), {"weights": weights}
        )
    if len(b) > 1 and math.prod(b[:-2]) == 1:
        batch, m = 1, batch * m
    is_along_n = len(b) > 1 and _unit_axis(op.b) == len(b) - (2 if op.transpose_b else 1)
    weights = "packed" if packs_weights(op) else "along_n" if is_along_n else "along_k"
    return Problem("matmul", _product(batch, m, n, a[-1]), _as_x_and_w(types), {"weights": weights})


def _unit_axis(value: SSAValue) -> int | None:
    """The axis along which a value's elements are adjacent."""
    op, shape = value.owner, shape_of(value.type)
    if isinstance(op, TransposeOp):
        return None if (axis := _unit_axis(op.source)) is None else op.permutation.index(axis)
    if isinstance(op, SliceOp):
        return _unit_axis(op.source)
    if (argument := argument_for(value)) and argument.strides:
        axes = [axis for axis, stride in enumerate(argument.strides) if is_one(stride)]
        return axes[-1] if axes else None
    return len(shape) - 1


def _grouped(op: GroupedMatmulOp, shapes: Shapes, types: dict[str, str]) -> Problem:
    experts, n, k = shapes[op.w]
    rows = math.prod(shapes[op.x][:-1])
    if op.expected_rows is not None:
        rows = min(rows, max(1, op.expected_rows) * experts)
    options: dict[str, Any] = {"weights": "packed"} | (
        {"group_size": op.block_shape[-1]} if op.scales else {}
    )
    return Problem("grouped_matmul", _product(1, rows, n, k) | {"experts": experts}, types, options)
