"""Reading the `Problem` of a row-wise op off the IR."""

import math
from dataclasses import replace

from shapewise.dialects.base import SwOp
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp
from shapewise.lowering.kernels.family import ValueShapes, types_of
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.rows.work import operations

_ARITHMETIC = 8  # up to a division, an op is bound by memory


def describe_rows(op: SwOp, shapes: ValueShapes, kind: Kind = Kind.ELEMENTWISE) -> Problem:
    *rows, columns = (1, *shapes[op.output])
    return Problem(kind, {"rows": math.prod(rows), "columns": columns}, types_of(op))


def describe_softmax(op: SwOp, shapes: ValueShapes) -> Problem:
    return describe_rows(op, shapes, Kind.SOFTMAX)


def describe_elementwise(op: ElementwiseOp, shapes: ValueShapes) -> Problem:
    problem = describe_rows(op, shapes)
    return (
        replace(problem, options={"operations": operations(op)}) if operations(op) > _ARITHMETIC else problem
    )


def describe_reduce(op: ReduceOp, shapes: ValueShapes) -> Problem:
    *rows, columns = shapes[op.source]
    return Problem(
        Kind.ELEMENTWISE, {"rows": math.prod(rows), "columns": columns}, types_of(op), {"reduce": op.kind}
    )
