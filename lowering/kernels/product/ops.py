"""Lowering the products: find their rows and weights, and pick the multiplier that the plan names."""

from collections.abc import Sequence
from dataclasses import replace

from shapewise.dialects.elements import F8, element_of
from shapewise.dialects.panels import Panels, panels_of
from shapewise.dialects.plan import PRODUCT_KERNELS, Plan
from shapewise.dialects.products import DequantizeOp, GroupedMatmulOp, MatmulOp, QMatmulOp, WeightedOp
from shapewise.lowering.formats.pack import dequantize
from shapewise.lowering.formats.weights import DenseWeights, PackedWeights, Weights
from shapewise.lowering.kernels.family import Family, OpRules, each_within
from shapewise.lowering.kernels.problem import Kind
from shapewise.lowering.kernels.product.activations import widen_rows
from shapewise.lowering.kernels.product.describe import describe_grouped, describe_matmul, describe_qmatmul
from shapewise.lowering.kernels.product.experts import groups_by_count, groups_by_id, zero_padding
from shapewise.lowering.kernels.product.frame import Choice, Multiplier, Product, multiply
from shapewise.lowering.kernels.product.integer import Integer, quantize_rows
from shapewise.lowering.kernels.product.multipliers import Blocked, Dotted, Swept
from shapewise.lowering.kernels.product.plans import product_plans
from shapewise.lowering.kernels.product.streamed import Streamed
from shapewise.lowering.kernels.product.work import product_work
from shapewise.lowering.kernels.rows.describe import describe_rows
from shapewise.lowering.kernels.values import Values, rows_of
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, identical, static
from shapewise.lowering.loops.staging import Rows
from shapewise.lowering.loops.views import View


def direct(b: Builder, weights: Weights, plan: Plan) -> Multiplier:
    """Whichever reads these weights in the order that they lie in."""
    if isinstance(weights, PackedWeights):
        return Streamed(b, weights, plan)
    return Dotted(b, weights, plan) if weights.runs_along_depth else Swept(b, weights, plan)


def float_choices(plan: Plan) -> list[Choice]:
    if plan.kernel == "direct":
        return [(direct, plan)]
    few: list[Choice] = [(direct, replace(plan, tile_rows=rows, block_rows=rows)) for rows in (1, 2, 4)]
    return [*(few if plan.kernel == "adaptive" and plan.align_rows == 1 else []), (Blocked, plan)]


def _packed_weights(values: Values, op: WeightedOp, plan: Plan) -> PackedWeights:
    operands, target = op.named_operands, values.b.target
    given = [layout for value in (*op.operands, op.output) if (layout := panels_of(value.type))]
    layouts = op.packed_layouts(given[0].width if given else target.panel_width)
    name, layout = next(iter(layouts.items()))
    if layout.width % target.lanes:
        raise op.failure(f"weights in panels of {layout.width} are too narrow for target {target.name}")
    views = {name: values.packed(operands[name], layout, plan.threads) for name, layout in layouts.items()}
    return PackedWeights(
        layout, element_of(operands[name]), views[name], views.get("scales"), views.get("zero_points")
    )


def _float_rows(values: Values, x: View, layout: Panels, plan: Plan) -> Rows:
    """The rows of x, padded like the weights."""
    count, rows = rows_of(x)
    return (
        rows
        if layout.padded_depth == layout.depth
        else widen_rows(values.b, rows, count, layout, plan.threads)
    )


def _multiply_rows(
    values: Values, op: MatmulOp | QMatmulOp, x: Rows, weights: Weights, choices: list[Choice]
) -> None:
    """Every row of the result, whatever its leading axes, against one matrix."""
    out = values.define(op.result)
    bias = values.optional(op.bias, out.shape)
    rows, results = rows_of(out)
    product = Product(rows, x, weights, results, rows_of(bias)[1] if bias else None)
    multiply(values.b, "matmul", (), (rows, weights.columns, weights.depth), lambda _: product, choices)


def lower_matmul(values: Values, op: MatmulOp, plan: Plan) -> None:
    x = values[op.a]
    if panels_of(op.b.type):
        packed = _packed_weights(values, op, plan)
        _multiply_rows(values, op, _float_rows(values, x, packed.layout, plan), packed, float_choices(plan))
        return
    w = values[op.b]
    is_vector = len(w.shape) == 1
    w = w.with_unit_axis(0) if is_vector else w if op.transpose_b else w.transposed
    if not op.streams_a and not is_vector and all(identical(size, 1) for size in w.shape[:-2]):
        matrix = w[(0,) * (len(w.shape) - 2)]
        _multiply_rows(values, op, rows_of(x)[1], DenseWeights(matrix), float_choices(plan))
        return

    def as_matrices(result: View) -> View:
        result = result.with_unit_axis(len(result.shape)) if is_vector else result
        result = result.with_unit_axis(len(result.shape) - 1) if len(values.shapes[op.a]) == 1 else result
        return result.transposed if op.streams_a else result

    out = as_matrices(values.define(op.result))
    bias = as_matrices(values[op.bias].broadcast(values.shapes[op.result])) if op.bias else None
    x = x.with_unit_axis(0) if len(x.shape) == 1 else x
    x, w = (
        operand.broadcast((*out.shape[:-2], *operand.shape[-2:]))
        for operand in ((w, x) if op.streams_a else (x, w))
    )
    *batch, rows, columns = out.shape
    w = replace(w, shape=(*batch, columns, x.shape[-1]))

    def product_at(point: Sequence[Size]) -> Product:
        addend = bias[point].__getitem__ if bias else None
        return Product(rows, x[point].__getitem__, DenseWeights(w[point]), out[point].__getitem__, addend)

    multiply(values.b, "matmul", batch, (rows, columns, x.shape[-1]), product_at, float_choices(plan))


def lower_qmatmul(values: Values, op: QMatmulOp, plan: Plan) -> None:
    x, weights = values[op.x], _packed_weights(values, op, plan)
    if op.activations == "int8" and plan.kernel == "direct":
        count, rows = rows_of(x)
        quantized = quantize_rows(values.b, rows, count, weights.layout, plan.threads)
        _multiply_rows(values, op, quantized, weights, [(Integer, plan)])
    else:
        _multiply_rows(values, op, _float_rows(values, x, weights.layout, plan), weights, float_choices(plan))


def lower_dequantize(values: Values, op: DequantizeOp, plan: Plan) -> None:
    dequantize(values.b, _packed_weights(values, op, plan), values.define(op.result), plan.threads)


def lower_grouped_matmul(values: Values, op: GroupedMatmulOp, plan: Plan) -> None:
    b, weights, out = values.b, _packed_weights(values, op, plan), values.define(op.result)
    experts, (count, results) = static(values.shapes[op.w][0]), rows_of(out)
    if op.group_ids:
        groups = groups_by_id(b, values[op.group_ids], experts)
    else:
        groups = groups_by_count(b, values[op.named_operands["row_counts"]], out.shape[1])
    source, layout = values[op.x], weights.layout
    x = rows_of(source)[1]
    if op.row_scales or source.element is F8 or layout.padded_depth != layout.depth:
        scales = (rows_of(values[op.row_scales])[1], op.block_shape[-1]) if op.row_scales else None
        x = widen_rows(b, x, count, layout, plan.threads, scales, lambda row: groups.is_padding(row) >= 0)
    zero_padding(b, groups, results, count, weights.columns, plan.threads)

    def product_at(point: Sequence[Size]) -> Product:
        (expert,) = point
        return Product(
            groups.count(expert),
            lambda i: x(groups.row(expert, i)),
            weights.expert(expert),
            lambda i: results(groups.row(expert, i)),
        )

    multiply(
        b, "experts", (experts,), (None, weights.columns, weights.depth), product_at, float_choices(plan)
    )


def _guard_grouped(values: Values, op: GroupedMatmulOp) -> None:
    each_within(values, op, "group_ids", -1, values.shapes[op.w][0] - 1)
    each_within(values, op, "row_counts", 0, values.shapes[op.x][1])


PRODUCT = Family(
    kinds=(Kind.MATMUL, Kind.QMATMUL, Kind.GROUPED_MATMUL),
    ops={
        MatmulOp: OpRules(describe_matmul, lower_matmul),
        QMatmulOp: OpRules(describe_qmatmul, lower_qmatmul),
        DequantizeOp: OpRules(describe_rows, lower_dequantize),
        GroupedMatmulOp: OpRules(describe_grouped, lower_grouped_matmul, _guard_grouped),
    },
    kernels=lambda problem, fused: PRODUCT_KERNELS,
    plans=product_plans,
    work=product_work,
)
