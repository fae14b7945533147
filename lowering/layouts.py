"""Lowering changes of shape: to views, wherever strides can express them."""

from dataclasses import replace

from shapewise.dialects.glue import BroadcastOp, LayoutOp, PadOp, SliceOp, TransposeOp
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.copying import copy
from shapewise.lowering.loops.views import View, row_major


def lower_layout(values: Values, op: LayoutOp) -> View:
    b, source, shape = values.b, values[op.source], values.shapes[op.result]
    match op:
        case PadOp():
            copy(b, None, out := values.define(op.result), "fill")
            copy(b, source, out.window(op.corner, source.shape))
            return out
        case SliceOp():
            strides = tuple(stride * step for stride, step in zip(source.strides, op.spacing))
            return replace(source.window(op.start(source.shape), shape), strides=strides)
        case TransposeOp():
            return source.permuted(*op.permutation)
        case BroadcastOp():
            return source.broadcast(shape)
    if view := values.already_written(op.result) or source.reshaped(shape):
        return view
    copy(b, source, dense := temporary(b, source.shape, source.element))
    return replace(dense, shape=shape, strides=row_major(shape))
