"""Lowering the glue. Changes of shape become views wherever strides can express them."""

import operator
from dataclasses import replace

from shapewise.dialects.glue import ElementwiseOp, LayoutOp, PadOp, SliceOp, SoftmaxOp, TransposeOp
from shapewise.dialects.plan import Plan
from shapewise.lowering.buffers import temporary
from shapewise.lowering.kernels.elementwise import copy, elementwise, fill_with_zeros
from shapewise.lowering.kernels.scoring import Scoring
from shapewise.lowering.kernels.softmax import softmax
from shapewise.lowering.values import Values
from shapewise.lowering.views import row_major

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
