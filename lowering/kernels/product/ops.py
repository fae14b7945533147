"""Lowering the products: find their rows, their weights and where their results go."""

from collections.abc import Sequence
from dataclasses import replace

from shapewise.dialects.elements import F8, F32, I32, element_of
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
from shapewise.lowering.formats.weights import DenseWeights, PackedWeights, Weights
from shapewise.lowering.kernels.family import Family, OpRules, each_within
from shapewise.lowering.kernels.ports import line_through
from shapewise.lowering.kernels.problem import Kind
from shapewise.lowering.kernels.product.activations import quantize_row, quantized_words, widen_row
from shapewise.lowering.kernels.product.describe import (
    asks_for_int8,
    describe_grouped,
    describe_matmul,
    describe_qmatmul,
    has_one_matrix,
    operands_of,
    shared_input,
    weight_format,
    why_not_siblings,
)
from shapewise.lowering.kernels.product.experts import groups_by_count, groups_by_id, zero_padding
from shapewise.lowering.kernels.product.frame import (
    Product,
    RowStore,
    Store,
    into_rows,
    multiply_experts,
    multiply_matrices,
    multiply_siblings,
)
from shapewise.lowering.kernels.product.inputs import Recipe, input_for
from shapewise.lowering.kernels.product.plans import is_as_asked, is_invariant, product_plans
from shapewise.lowering.kernels.product.schedule import product_schedule
from shapewise.lowering.kernels.product.work import product_work
from shapewise.lowering.kernels.rows.describe import describe_rows
from shapewise.lowering.kernels.values import Values, rows_of
from shapewise.lowering.loops.indices import Size, product, static
from shapewise.lowering.loops.staging import Rows
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View


def _packed_weights(values: Values, op: WeightedOp, plan: Plan) -> PackedWeights:
    operands, target = op.named_operands, values.b.target
    given = [layout for value in (*op.operands, op.output) if (layout := panels_of(value.type))]
    layouts = op.packed_layouts(given[0].width if given else target.panel_width)
    name, layout = next(iter(layouts.items()))
    if layout.width % target.lanes:
        raise op.failure(f"weights in panels of {layout.width} are too narrow for target {target.name}")
    views = {name: values.packed(operands[name], layout, plan.threads) for name, layout in layouts.items()}
    stored = Stored(layout, views[name], views.get("scales"), views.get("zero_points"))
    return PackedWeights(weight_format(op, layout), stored)


def _matrices(values: Values, op: MatmulOp) -> View:
    """Its second operand, as [..., N, K]."""
    w = values[op.b]
    return w.with_unit_axis(0) if len(w.shape) == 1 else w if op.transpose_b else w.transposed


def _one_matrix(values: Values, op: MatmulOp | QMatmulOp, plan: Plan) -> Weights:
    if isinstance(op, QMatmulOp) or panels_of(op.b.type):
        return _packed_weights(values, op, plan)
    w = _matrices(values, op)
    return DenseWeights(w[(0,) * (len(w.shape) - 2)])


def _store_rows(values: Values, ops: Sequence[MatmulOp | QMatmulOp]) -> Store:
    """Adds each op's bias, and hands the results on together."""
    sink = values.sink(*(op.result for op in ops))
    biases = [values.optional(op.bias, sink.shape) for op in ops]

    def store_row(row: Size) -> RowStore:
        addends = [rows_of(bias)[1](row) if bias else None for bias in biases]
        plain, point = sink.view and into_rows(rows_of(sink.view)[1])(row), sink.point(row)

        def store(column: Size, count: Size, sums: Sequence[Vec]) -> None:
            sums = [
                total + bias.load_broadcast(column, count) if bias else total
                for total, bias in zip(sums, addends)
            ]
            if plain:
                plain(column, count, sums)
            else:
                sink.store([*point, column], -1, count, *sums)

        return store

    return store_row


def lower_siblings(values: Values, ops: Sequence[MatmulOp | QMatmulOp], plan: Plan) -> None:
    """Every row of one x, whatever its leading axes, against one matrix for each op."""
    b, x = values.b, ops[0].operands[0]
    weights = {op: _one_matrix(values, op, plan) for op in ops}
    schedules = {
        op: product_schedule(operands_of(b, weights[op], asks_for_int8(op)), b.target, plan) for op in ops
    }
    rows, inputs = product(values.shapes[x][:-1]), input_for(values, x, weights[ops[0]], schedules[ops[0]])
    products = [
        (
            Product(rows, inputs, [weights[op] for op in group], _store_rows(values, group)),
            [schedules[op] for op in group],
        )
        for group in values.together(ops)
    ]
    multiply_siblings(b, "matmul", products)


def lower_matmul(values: Values, op: MatmulOp, plan: Plan) -> None:
    if has_one_matrix(op):
        lower_siblings(values, [op], plan)
        return
    x, w, sink = values[op.a], _matrices(values, op), values.sink(op.result)
    bias, has_rows, has_columns = (
        values.optional(op.bias, sink.shape),
        len(x.shape) > 1,
        len(values.shapes[op.b]) > 1,
    )
    batch = sink.shape[: len(sink.shape) - has_rows - has_columns]
    x = x if has_rows else x.with_unit_axis(0)
    x, w = (
        matrices.broadcast((*batch, *matrices.shape[-2:]))
        for matrices in ((w, x) if op.streams_a else (x, w))
    )
    w = replace(w, shape=(*w.shape[:-1], x.shape[-1]))
    lanes_axis = -1 - (op.streams_a and has_columns)

    def product_at(point: Sequence[Size]) -> Product:
        def store_row(row: Size) -> RowStore:
            def store(column: Size, count: Size, sums: Sequence[Vec]) -> None:
                i, j = (column, row) if op.streams_a else (row, column)
                place, total = [*point, *[i] * has_rows, *[j] * has_columns], sums[0]
                if bias:
                    total += line_through(bias, place, lanes_axis).load_broadcast(0, count)
                sink.store(place, lanes_axis, count, total)

            return store

        return Product(x.shape[-2], x[point].__getitem__, [DenseWeights(w[point])], store_row)

    multiply_matrices(values.b, "matmul", plan, w, x.shape[-2], product_at)


def lower_qmatmul(values: Values, op: QMatmulOp, plan: Plan) -> None:
    lower_siblings(values, [op], plan)


def lower_dequantize(values: Values, op: DequantizeOp, plan: Plan) -> None:
    dequantize(values.b, _packed_weights(values, op, plan), values.define(op.result), plan.threads)


def _each_id(values: Values, op: GatherRowsOp) -> tuple[Size, Rows]:
    ids = values[op.ids]
    return rows_of(ids.with_unit_axis(len(ids.shape)))


def lower_gather_rows(values: Values, op: GatherRowsOp, plan: Plan) -> None:
    (count, ids), out = _each_id(values, op), rows_of(values.define(op.result))[1]
    gather_rows(values.b, _packed_weights(values, op, plan), ids, count, out, plan.threads)


def _guard_ids(values: Values, op: GatherRowsOp) -> None:
    b, (count, ids), rows = values.b, _each_id(values, op), op.weight_shape[0]
    with b.loop(0, count) as i:
        given = ids(i).load_index(0)
        b.check(
            (given >= -rows) & (given < rows),
            f"{op.name}: ids holds {{}}, outside {-rows}..{rows - 1}",
            given,
        )


def lower_grouped_matmul(values: Values, op: GroupedMatmulOp, plan: Plan) -> None:
    b, weights, sink = values.b, _packed_weights(values, op, plan), values.sink(op.result)
    experts, (count, x) = static(values.shapes[op.w][0]), rows_of(values[op.x])
    if op.group_ids:
        groups = groups_by_id(b, values[op.group_ids], experts)
    else:
        groups = groups_by_count(b, values[op.named_operands["row_counts"]], sink.shape[1])
    schedule, given = product_schedule(operands_of(b, weights, asks_for_int8(op)), b.target, plan), x

    def widen(row: Size, into: View) -> None:
        with b.when(groups.is_padding(row) >= 0):
            scales = (rows_of(values[op.row_scales])[1](row), op.block_shape[-1]) if op.row_scales else None
            widen_row(b, given(row), into, weights.layout, scales)

    def quantize(row: Size, into: View) -> None:
        with b.when(groups.is_padding(row) >= 0):
            quantize_row(b, given(row), into, weights.layout)

    def store_row(row: Size) -> RowStore:
        point = sink.point(row)
        return lambda column, count, sums: sink.store([*point, column], -1, count, *sums)

    def product_of(expert: Size) -> Product:
        return Product(
            groups.count(expert),
            lambda i: x(groups.row(expert, i)),
            [weights.expert(expert)],
            lambda i: store_row(groups.row(expert, i)),
        )

    if schedule.quantizes:
        x = Recipe("quantize", quantized_words(weights.layout), I32, quantize).in_memory(
            b, count, plan.threads
        )
    elif op.row_scales or element_of(op.x) is F8 or schedule.converts_x:
        x = Recipe("widen rows", weights.depth, F32, widen).in_memory(b, count, plan.threads)
    zero_padding(b, groups, store_row, count, weights.columns, plan.threads)
    multiply_experts(b, schedule, experts, product_of)


def _guard_grouped(values: Values, op: GroupedMatmulOp) -> None:
    each_within(values, op, "group_ids", -1, values.shapes[op.w][0] - 1)
    each_within(values, op, "row_counts", 0, values.shapes[op.x][1])


PRODUCT = Family(
    kinds=(Kind.MATMUL, Kind.QMATMUL, Kind.GROUPED_MATMUL),
    ops={
        MatmulOp: OpRules(describe_matmul, lower_matmul, has_epilogue=True, prologue=shared_input),
        QMatmulOp: OpRules(describe_qmatmul, lower_qmatmul, has_epilogue=True, prologue=shared_input),
        DequantizeOp: OpRules(describe_rows, lower_dequantize),
        GatherRowsOp: OpRules(describe_rows, lower_gather_rows, _guard_ids),
        GroupedMatmulOp: OpRules(describe_grouped, lower_grouped_matmul, _guard_grouped, has_epilogue=True),
    },
    kernels=lambda problem, fused: PRODUCT_KERNELS,
    plans=product_plans,
    work=product_work,
    is_as_asked=is_as_asked,
    is_invariant=is_invariant,
    emit_siblings=lower_siblings,
    why_not_siblings=why_not_siblings,
)
