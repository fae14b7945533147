"""Lowering `sw.fusion`: a chain, or the kernel of its anchors with the other ops behind its ports."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import F32, element_of
from shapewise.dialects.errors import error_at
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.plan import Plan
from shapewise.dialects.sizes import shape_of
from shapewise.lowering.kernels.anatomy import Anatomy, Illegal, anatomy_of
from shapewise.lowering.kernels.body import Body, Lanes
from shapewise.lowering.kernels.families import FAMILY_OF, RULES
from shapewise.lowering.kernels.family import ValueShapes
from shapewise.lowering.kernels.ports import Sink, Source, line_through
from shapewise.lowering.kernels.rows.chain import chain
from shapewise.lowering.kernels.rows.row_body import RowBody
from shapewise.lowering.kernels.values import OpT, Values
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.pointwise import compute, narrow
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View


def shared_plan(ops: Sequence[SwOp], plans: Sequence[Plan]) -> Plan:
    """That of the op with the longest rows, on the most threads that any of them asks for."""
    lengths = [prod(size for size in shape_of(op.output.type)[-1:] if isinstance(size, int)) for op in ops]
    return replace(plans[lengths.index(max(lengths))], threads=max(plan.threads for plan in plans))


def lower_fusion(values: Values, op: FusionOp, symbols: ValueShapes) -> None:
    try:
        anatomy = anatomy_of(op.members, op.end.operands, symbols, FAMILY_OF)
    except Illegal as why:
        raise error_at(op, f"these ops cannot be one kernel: {why}") from None
    outputs = dict(zip(op.end.operands, map(values.define, op.results)))
    planned = [member for member in anatomy.anchors or anatomy.body if member.plan]
    plan = shared_plan(planned, [member.plan for member in planned if member.plan]) if planned else None
    if not anatomy.anchors:
        chain(values, "chain", anatomy.body, outputs, anatomy.rank, plan.threads if plan else 1)
        return
    assert plan
    (first, *siblings), fused = anatomy.anchors, _FusedValues(values, anatomy, outputs)
    values.b.scopes.location = first.location
    if siblings and (emit := FAMILY_OF[type(first)].emit_siblings):
        emit(fused, anatomy.anchors, plan)
    else:
        RULES[type(first)].emit(fused, first, plan)


class _FusedValues(Values):
    """What an anchor's emitter is given: the function's values, with ports that compute."""

    def __init__(self, values: Values, anatomy: Anatomy, outputs: dict[SSAValue, View]) -> None:
        vars(self).update(vars(values))
        self._anatomy, self._outputs = anatomy, outputs

    def define(self, value: SSAValue) -> View:
        return self._outputs.get(value) or super().define(value)

    def source(self, value: SSAValue) -> Source:
        if not any(op.output is value for op in self._anatomy.prologue):
            return super().source(value)

        def write_row(number: Size, into: View) -> None:
            row = self.b.unravel(number, self.shapes[value][:-1])
            RowBody(self, self._anatomy.prologue).write(row, {value: into})

        return Source(self.shapes[value], None, write_row)

    def together(self, ops: Sequence[OpT]) -> list[list[OpT]]:
        group_of = {op: [op] for op in ops}
        for anchors in self._anatomy.follows.values():
            joined = [op for op in ops if any(other in anchors for other in group_of[op])]
            group_of |= dict.fromkeys(joined, joined)
        return [group for op, group in group_of.items() if group[0] is op]

    def sink(self, *results: SSAValue) -> Sink:
        follows, shape = self._anatomy.follows, self.shapes[results[0]]
        outputs = {
            v: view for v, view in self._outputs.items() if any(r.owner in follows[v] for r in results)
        }
        if tuple(outputs) == results and len(results) == 1:
            return Sink(self.b, shape, outputs[results[0]])
        body = Body(self, self._anatomy.body)

        def epilogue(point: Sequence[Size], axis: int, count: Size, vectors: Sequence[Vec]) -> None:
            lanes = Lanes(tuple(point), axis if point else None, count)
            rounded = {v: compute("cast", [vec], F32, element_of(v)) for v, vec in zip(results, vectors)}
            known = body.knowing(rounded, lanes)
            for value, vec in [(value, body.get(value, lanes, known)) for value in outputs]:
                line_through(outputs[value], point, lanes.axis).store(
                    0, narrow(vec, element_of(value)), count
                )

        return Sink(self.b, shape, None, epilogue)
