"""Reading the `Problem` of a row-wise op off the IR."""

import math

from shapewise.dialects.base import SwOp
from shapewise.lowering.kernels.family import ValueShapes, types_of
from shapewise.lowering.kernels.problem import Kind, Problem


def describe_rows(op: SwOp, shapes: ValueShapes, kind: Kind = Kind.ELEMENTWISE) -> Problem:
    *rows, columns = (1, *shapes[op.output])
    return Problem(kind, {"rows": math.prod(rows), "columns": columns}, types_of(op))


def describe_softmax(op: SwOp, shapes: ValueShapes) -> Problem:
    return describe_rows(op, shapes, Kind.SOFTMAX)
