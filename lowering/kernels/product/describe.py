"""Reading a product off the IR: its `Problem`, what it can fuse with, and its `Operands`."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from xdsl.ir import Operation, SSAValue

from shapewise.dialects.constants import is_constant
from shapewise.dialects.elements import Element, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.panels import Panels, panels_of
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, QMatmulOp, WeightedOp
from shapewise.dialects.signature import argument_for
from shapewise.dialects.sizes import UNKNOWN, is_one, shape_of
from shapewise.lowering.formats.format import Format
from shapewise.lowering.formats.registry import FORMATS, format_of
from shapewise.lowering.formats.weights import PanelWeights, Weights
from shapewise.lowering.kernels.family import ValueShapes, types_of
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.product.tiling import Operands, Order
from shapewise.lowering.kernels.values import memory_order
from shapewise.lowering.loops.builder import Builder
from shapewise.machine.target import Target


def is_bound_once(value: SSAValue) -> bool:
    return bool((argument := argument_for(value)) and argument.constant)


def packs_weights(op: Operation) -> bool:
    """Whether the op's weights are in panels after this pass."""
    if not isinstance(op, MatmulOp):
        return isinstance(op, WeightedOp)
    shape, owner = shape_of(op.b.type), op.b.owner
    constant = is_bound_once(op.b) or (isinstance(owner, Operation) and is_constant(owner))
    return bool(panels_of(op.b.type)) or (constant and len(shape) == 2 and UNKNOWN not in shape)


def product_sizes(batch: int, m: int, n: int, k: int) -> dict[str, int]:
    return {"batch": batch, "m": m, "n": n, "k": k}


def as_x_and_w(types: Mapping[str, str], x: str = "a", w: str = "b") -> dict[str, str]:
    return {{x: "x", w: "w"}.get(name, name): element for name, element in types.items()}


def describe_matmul(op: MatmulOp, shapes: ValueShapes, may_transpose: bool = True) -> Problem:
    """As it will be computed: a matrix times a vector is one row against the matrix's weights."""
    a, b, types = shapes[op.a], shapes[op.b], types_of(op)
    m, n = a[-2] if len(a) > 1 else 1, b[-2 if op.transpose_b else -1] if len(b) > 1 else 1
    batch = math.prod(shapes[op.result]) // max(1, m * n)
    if may_transpose and op.streams_a and not packs_weights(op):
        weights = Order.ALONG_N if _unit_axis(op.a) == len(a) - 2 else Order.ALONG_K
        return Problem(
            Kind.MATMUL,
            product_sizes(batch, n, m, a[-1]),
            as_x_and_w(types, "b", "a"),
            {"weights": weights.value},
        )
    if len(b) > 1 and math.prod(b[:-2]) == 1:
        batch, m = 1, batch * m
    is_along_n = len(b) > 1 and _unit_axis(op.b) == len(b) - (2 if op.transpose_b else 1)
    weights = Order.PACKED if packs_weights(op) else Order.ALONG_N if is_along_n else Order.ALONG_K
    return Problem(
        Kind.MATMUL, product_sizes(batch, m, n, a[-1]), as_x_and_w(types), {"weights": weights.value}
    )


def _unit_axis(value: SSAValue) -> int:
    return memory_order(value)[0]


def describe_grouped(op: GroupedMatmulOp, shapes: ValueShapes) -> Problem:
    experts, n, k = op.weight_shape
    rows = math.prod(shapes[op.x][:-1])
    if op.expected_rows is not None:
        rows = min(rows, max(1, op.expected_rows) * experts)
    options: dict[str, Any] = {"weights": Order.PACKED.value} | (
        {"group_size": op.block_shape[-1]} if op.scales else {}
    )
    if asks_for_int8(op):
        options["activations"] = op.activations
    sizes = product_sizes(1, rows, n, k) | {"experts": experts}
    return _with_format(op, Problem(Kind.GROUPED_MATMUL, sizes, types_of(op), options))


def _with_format(op: WeightedOp, problem: Problem) -> Problem:
    """To a policy, a block format is the type of w."""
    if not (layout := op.blocks):
        return problem
    types = {**problem.types, "w": weight_format(op, layout).name}
    return replace(problem, types=types, options={**problem.options, "group_size": layout.group})


def weight_format(op: WeightedOp, layout: Panels) -> Format:
    try:
        return format_of(layout, element_of(op.weights), shape_of(op.weights.type))
    except ShapewiseError as error:
        raise op.failure(error.message) from None


def describe_qmatmul(op: QMatmulOp, shapes: ValueShapes) -> Problem:
    sizes = product_sizes(1, math.prod(shapes[op.x][:-1]), *op.weight_shape)
    options = {"group_size": op.group_size or max(1, sizes["k"]), "activations": op.activations}
    return _with_format(
        op, Problem(Kind.QMATMUL, sizes, types_of(op), options | {"weights": Order.PACKED.value})
    )


def asks_for_int8(op: Operation) -> bool:
    return isinstance(op, QMatmulOp | GroupedMatmulOp) and op.activations == "int8"


def has_one_matrix(op: MatmulOp | QMatmulOp) -> bool:
    """Whether every row of the first operand meets the same weights."""
    if isinstance(op, QMatmulOp) or panels_of(op.b.type):
        return True
    shape = shape_of(op.b.type)
    return len(shape) > 1 and all(map(is_one, shape[:-2]))


def _packed_operands(layout: Panels, element: Element, may_quantize: bool) -> Operands:
    depth, block = layout.padded_depth, layout.block if layout.group else 0
    return Operands(
        layout.columns,
        depth,
        Order.PACKED,
        element,
        layout.width,
        block,
        depth != layout.depth,
        may_quantize,
        layout.format,
    )


def operands_of(b: Builder, weights: Weights, may_quantize: bool = False) -> Operands:
    """As the emitter finds them."""
    if isinstance(weights, PanelWeights):
        return _packed_operands(weights.layout, weights.element, may_quantize)
    order = Order.ALONG_K if weights.runs_along_depth else Order.ALONG_N
    return Operands(
        b.range(weights.columns).high,
        b.range(weights.depth).high,
        order,
        weights.matrix.element,
        weights.width,
    )


def problem_operands(problem: Problem, target: Target) -> Operands:
    """As the planner expects them."""
    columns, depth, chosen = problem.sizes["n"], problem.sizes["k"], FORMATS[problem.types["w"]]
    if (order := Order(problem.options["weights"])) is not Order.PACKED:
        operands = Operands(columns, depth, order, chosen.element, target.panel_width)
    else:
        layout = chosen.layout(target.panel_width, columns, depth, problem.options.get("group_size"))
        operands = _packed_operands(layout, chosen.element, problem.options.get("activations") == "int8")
    return replace(operands, may_pair=is_all_bf16(problem.types))


def is_all_bf16(types: Mapping[str, str]) -> bool:
    return types["x"] == types["w"] == "bf16" and not {"scales", "row_scales"} & types.keys()
