"""The ops of the product family, and where their weights lie. lowering/fusion emits the products."""

from shapewise.dialects.panels import panels_of
from shapewise.dialects.plan import PRODUCT_KERNELS, Plan
from shapewise.dialects.products import (
    DequantizeOp,
    GatherRowsOp,
    GroupedMatmulOp,
    MatmulOp,
    QMatmulOp,
    WeightedOp,
)
from shapewise.lowering.formats.format import Stored
from shapewise.lowering.formats.pack import dequantize, gather_rows
from shapewise.lowering.formats.weights import PanelWeights
from shapewise.lowering.kernels.family import Family, OpRules, each_within
from shapewise.lowering.kernels.problem import Kind
from shapewise.lowering.kernels.product.describe import (
    describe_grouped,
    describe_matmul,
    describe_qmatmul,
    weight_format,
)
from shapewise.lowering.kernels.product.plans import is_as_asked, is_invariant, product_plans
from shapewise.lowering.kernels.product.work import product_work
from shapewise.lowering.kernels.rows import describe_rows
from shapewise.lowering.kernels.values import Values, rows_of
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.staging import Rows
from shapewise.lowering.loops.views import View


def packed_weights(values: Values, op: WeightedOp, threads: int) -> PanelWeights:
    operands, target = op.named_operands, values.b.target
    given = [layout for value in (*op.operands, op.output) if (layout := panels_of(value.type))]
    layouts = op.packed_layouts(given[0].width if given else target.panel_width)
    name, layout = next(iter(layouts.items()))
    if layout.width % target.lanes:
        raise op.failure(f"weights in panels of {layout.width} are too narrow for target {target.name}")
    views = {name: values.packed(operands[name], layout, threads) for name, layout in layouts.items()}
    stored = Stored(layout, views[name], views.get("scales"), views.get("zero_points"))
    return PanelWeights(weight_format(op, layout), stored)


def weight_matrices(values: Values, op: MatmulOp) -> View:
    """Its second operand, as [..., N, K]."""
    w = values[op.b]
    return w.with_unit_axis(0) if len(w.shape) == 1 else w if op.transpose_b else w.transposed


def lower_dequantize(values: Values, op: DequantizeOp, plan: Plan) -> None:
    dequantize(values.b, packed_weights(values, op, plan.threads), values.define(op.result), plan.threads)


def _each_id(values: Values, op: GatherRowsOp) -> tuple[Size, Rows]:
    ids = values[op.ids]
    return rows_of(ids.with_unit_axis(len(ids.shape)))


def lower_gather_rows(values: Values, op: GatherRowsOp, plan: Plan) -> None:
    (count, ids), out = _each_id(values, op), rows_of(values.define(op.result))[1]
    gather_rows(values.b, packed_weights(values, op, plan.threads), ids, count, out, plan.threads)


def _guard_ids(values: Values, op: GatherRowsOp) -> None:
    b, (count, ids), rows = values.b, _each_id(values, op), op.weight_shape[0]
    with b.loop(0, count) as i:
        given = ids(i).load_index(0)
        b.check(
            (given >= -rows) & (given < rows),
            f"{op.name}: ids holds {{}}, outside {-rows}..{rows - 1}",
            given,
        )


def _guard_grouped(values: Values, op: GroupedMatmulOp) -> None:
    each_within(values, op, "group_ids", -1, values.shapes[op.w][0] - 1)
    each_within(values, op, "row_counts", 0, values.shapes[op.x][1])


PRODUCT = Family(
    kinds=(Kind.MATMUL, Kind.QMATMUL, Kind.GROUPED_MATMUL),
    ops={
        MatmulOp: OpRules(describe_matmul),
        QMatmulOp: OpRules(describe_qmatmul),
        DequantizeOp: OpRules(describe_rows, lower_dequantize),
        GatherRowsOp: OpRules(describe_rows, lower_gather_rows, _guard_ids),
        GroupedMatmulOp: OpRules(describe_grouped, guard=_guard_grouped),
    },
    kernels=lambda problem, fused: PRODUCT_KERNELS,
    plans=product_plans,
    work=product_work,
    is_as_asked=is_as_asked,
    is_invariant=is_invariant,
)
