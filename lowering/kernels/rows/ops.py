"""Lowering the glue. Changes of shape become views wherever strides can express them."""

import operator
from dataclasses import replace

from shapewise.dialects.glue import LayoutOp, PadOp, SliceOp, TransposeOp
from shapewise.dialects.plan import KERNELS, Plan
from shapewise.dialects.pointwise import ElementwiseOp, SoftmaxOp
from shapewise.lowering.kernels.attention.scoring import Scoring
from shapewise.lowering.kernels.family import Family, OpRules
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.rows.describe import describe_rows, describe_softmax
from shapewise.lowering.kernels.rows.elementwise import copy, elementwise, fill_with_zeros
from shapewise.lowering.kernels.rows.softmax import softmax
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.kernels.work import Work, elementwise_work, softmax_work
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.views import row_major
from shapewise.machine.target import Target

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


def lower_softmax(values: Values, op: SoftmaxOp, plan: Plan) -> None:
    softmax(values.b, values[op.source], values.define(op.result), plan.threads, Scoring())


def lower_elementwise(values: Values, op: ElementwiseOp, plan: Plan) -> None:
    elementwise(
        values.b, _ARITHMETIC[op.kind], values[op.a], values[op.b], values.define(op.result), plan.threads
    )


def lower_layout(values: Values, op: LayoutOp) -> None:
    b, source, shape = values.b, values[op.source], values.shapes[op.result]
    if isinstance(op, PadOp):
        fill_with_zeros(b, out := values.define(op.result))
        copy(b, source, out.window(op.corner, source.shape))
    elif isinstance(op, SliceOp):
        values.views[op.result] = source.window(op.corner, shape)
    elif isinstance(op, TransposeOp):
        values.views[op.result] = source.permuted(*op.permutation)
    elif view := values.already_written(op.result) or source.reshaped(shape):
        values.views[op.result] = view
    else:
        copy(b, source, dense := temporary(b, source.shape, source.element))
        values.views[op.result] = replace(dense, shape=shape, strides=row_major(shape))


def _work(problem: Problem, target: Target, plan: Plan) -> list[Work]:
    count = softmax_work if problem.op is Kind.SOFTMAX else elementwise_work
    return [count(problem.sizes["rows"], problem.sizes["columns"], target)]


ROWS = Family(
    kinds=(Kind.SOFTMAX, Kind.ELEMENTWISE),
    ops={
        SoftmaxOp: OpRules(describe_softmax, lower_softmax),
        ElementwiseOp: OpRules(describe_rows, lower_elementwise),
    },
    kernels=lambda problem, fused: KERNELS,
    plans=lambda problem, target, threads: [Plan(False, 1, "rowwise")],
    work=_work,
)
