"""What the planner knows of pointwise ops and reductions, each alone. lowering/fusion emits them."""

import math
from dataclasses import replace

from shapewise.dialects.base import SwOp
from shapewise.dialects.glue import ConcatOp, GatherOp, IotaOp
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import KERNELS, Plan
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp, SoftmaxOp
from shapewise.dialects.products import QuantizeOp
from shapewise.lowering.fusion.nodes import operations
from shapewise.lowering.kernels.family import Family, OpRules, ValueShapes, types_of
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.kernels.work import Work, softmax_work
from shapewise.lowering.loops.copying import element_work, elements_per_task
from shapewise.lowering.loops.indices import product
from shapewise.machine.target import Target

_ARITHMETIC = 8  # up to a division, an op is bound by memory


def describe_rows(op: SwOp, shapes: ValueShapes, kind: Kind = Kind.ELEMENTWISE) -> Problem:
    *rows, columns = (1, *shapes[op.output])
    return Problem(kind, {"rows": math.prod(rows), "columns": columns}, types_of(op))


def describe_softmax(op: SwOp, shapes: ValueShapes) -> Problem:
    return describe_rows(op, shapes, Kind.SOFTMAX)


def _describe_elementwise(op: ElementwiseOp | QuantizeOp, shapes: ValueShapes) -> Problem:
    problem, cost = describe_rows(op, shapes), operations(getattr(op, "kind", "quantize"))
    return replace(problem, options={"operations": cost}) if cost > _ARITHMETIC else problem


def _describe_reduce(op: ReduceOp, shapes: ValueShapes) -> Problem:
    *rows, columns = shapes[op.source]
    sizes = {"rows": math.prod(rows), "columns": columns}
    return Problem(Kind.ELEMENTWISE, sizes, types_of(op), {"reduce": op.kind})


def _work(problem: Problem, target: Target, plan: Plan) -> list[Work]:
    rows, columns = problem.sizes["rows"], problem.sizes["columns"]
    if problem.op is Kind.SOFTMAX:
        return [softmax_work(rows, columns, target)]
    cost, vectors = problem.options.get("operations", 1), ceil_div(rows * columns, target.lanes)
    per_task = elements_per_task(cost)
    work = Work(ceil_div(rows * columns, per_task), per_task * element_work(cost), 8 * rows * columns)
    return [work.add(multiply=cost * vectors, move=2 * vectors)]


def _guard_ids(values: Values, op: GatherOp) -> None:
    b, ids, rows = values.b, values[op.ids], values.shapes[op.table][0]
    with b.loop(0, product(ids.shape)) as number:
        entry = ids[b.unravel(number, ids.shape)].with_unit_axis(0).load_index(0)
        message = f"{op.name}: id {{}} is out of range for {{}} rows"
        b.check((entry >= -rows) & (entry < rows), message, entry, rows)


ROWS = Family(
    kinds=(Kind.SOFTMAX, Kind.ELEMENTWISE),
    ops={
        SoftmaxOp: OpRules(describe_softmax),
        ElementwiseOp: OpRules(_describe_elementwise),
        QuantizeOp: OpRules(_describe_elementwise),
        ReduceOp: OpRules(_describe_reduce),
        IotaOp: OpRules(describe_rows),
        GatherOp: OpRules(describe_rows, guard=_guard_ids),
        ConcatOp: OpRules(describe_rows),
    },
    kernels=lambda problem, fused: KERNELS,
    plans=lambda problem, target, threads: [Plan(False, 1, "rowwise")],
    work=_work,
)
