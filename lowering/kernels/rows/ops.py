"""The ops that run a row at a time. Each alone is a chain of one."""

from shapewise.dialects.base import SwOp
from shapewise.dialects.glue import ConcatOp, GatherOp, IotaOp
from shapewise.dialects.plan import KERNELS, Plan
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp, SoftmaxOp
from shapewise.lowering.kernels.anatomy import joins_rows
from shapewise.lowering.kernels.family import Family, OpRules
from shapewise.lowering.kernels.problem import Kind
from shapewise.lowering.kernels.rows.chain import chain, copy
from shapewise.lowering.kernels.rows.describe import (
    describe_elementwise,
    describe_reduce,
    describe_rows,
    describe_softmax,
)
from shapewise.lowering.kernels.rows.work import rows_work
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.indices import Size, product


def lower_alone(values: Values, op: SwOp, plan: Plan) -> None:
    out = values.define(op.output)
    chain(
        values, op.name.removeprefix("sw."), [op], {op.output: out}, max(0, len(out.shape) - 1), plan.threads
    )


def lower_concat(values: Values, op: ConcatOp, plan: Plan) -> None:
    if joins_rows(op):
        lower_alone(values, op, plan)
        return
    out = values.define(op.result)
    corner: list[Size] = [0] * len(out.shape)
    for part in map(values.__getitem__, op.parts):
        copy(values.b, part, out.window(corner, part.shape), "concat")
        corner[op.axis] += part.shape[op.axis]


def guard_ids(values: Values, op: GatherOp) -> None:
    b, ids, rows = values.b, values[op.ids], values.shapes[op.table][0]
    with b.loop(0, product(ids.shape)) as number:
        entry = ids[b.unravel(number, ids.shape)].with_unit_axis(0).load_index(0)
        b.check(
            (entry >= -rows) & (entry < rows),
            f"{op.name}: id {{}} is out of range for {{}} rows",
            entry,
            rows,
        )


ROWS = Family(
    kinds=(Kind.SOFTMAX, Kind.ELEMENTWISE),
    ops={
        SoftmaxOp: OpRules(describe_softmax, lower_alone),
        ElementwiseOp: OpRules(describe_elementwise, lower_alone),
        ReduceOp: OpRules(describe_reduce, lower_alone),
        IotaOp: OpRules(describe_rows, lower_alone),
        GatherOp: OpRules(describe_rows, lower_alone, guard_ids),
        ConcatOp: OpRules(describe_rows, lower_concat),
    },
    kernels=lambda problem, fused: KERNELS,
    plans=lambda problem, target, threads: [Plan(False, 1, "rowwise")],
    work=rows_work,
)
