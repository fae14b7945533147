"""What a kernel of several ops moves, computes and takes, beyond its anchors' own work."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import element_of
from shapewise.dialects.glue import GatherOp, LayoutOp
from shapewise.dialects.panels import panels_of
from shapewise.dialects.plan import Plan
from shapewise.dialects.pointwise import RowOp
from shapewise.lowering.fusions import shared_plan
from shapewise.lowering.kernels.anatomy import Anatomy
from shapewise.lowering.kernels.families import RULES, family_for
from shapewise.lowering.kernels.family import ValueShapes
from shapewise.lowering.kernels.rows.work import chain_work, operations
from shapewise.lowering.kernels.work import Work
from shapewise.machine.target import Target
from shapewise.passes.planning.cost import priced_seconds


class KernelCost(NamedTuple):
    bytes: int
    flops: int
    seconds: float


class FusionCosts:
    def __init__(self, shapes: ValueShapes, target: Target, plan_of: Callable[[SwOp], Plan]) -> None:
        self._shapes, self._target, self._plan_of = shapes, target, plan_of

    def of(self, anatomy: Anatomy, outputs: Sequence[SSAValue]) -> KernelCost:
        ops = [*anatomy.prologue, *anatomy.anchors, *anatomy.body]
        if not (planned := [op for op in anatomy.anchors or ops if not isinstance(op, LayoutOp)]):
            return KernelCost(0, 0, 0)  # a view takes no kernel
        plan = shared_plan(planned, list(map(self._plan_of, planned)))
        inputs = self._input_bytes(ops)
        moved = sum(inputs.values()) + sum(map(self._bytes, outputs))
        if anatomy.anchors:
            work, flops = self._beside_anchors(anatomy, plan)
        else:
            work, flops = self._chain(anatomy, outputs)
        work.footprint = moved
        work.add(load=moved / (4 * self._target.lanes), move=sum(map(self._vectors, outputs)))
        return KernelCost(moved, round(flops), priced_seconds([work], self._target, plan.threads))

    def _chain(self, anatomy: Anatomy, outputs: Sequence[SSAValue]) -> tuple[Work, float]:
        rows = math.prod(self._shapes[outputs[0]][: anatomy.rank])
        flops, lane_operations = self._arithmetic(anatomy.body, rows, anatomy)
        columns = max(1, *map(self._width, anatomy.body))
        reductions = sum(isinstance(op, RowOp) for op in anatomy.body)
        work = chain_work(
            rows, columns, lane_operations / max(1, rows * columns), self._target, not reductions
        )
        return work.add(lane_sum=rows * reductions), flops

    def _beside_anchors(self, anatomy: Anatomy, plan: Plan) -> tuple[Work, float]:
        works = []
        for op in anatomy.anchors:
            problem = RULES[type(op)].describe(op, self._shapes)
            works.append(
                max(family_for(problem).work(problem, self._target, plan), key=lambda work: work.computed)
            )
        work = Work(sum(w.tasks for w in works), max(w.task_size for w in works), 0)
        rows = math.prod(self._shapes[anatomy.anchors[0].output][:-1])
        flops, lane_operations = self._arithmetic(anatomy.body, rows, anatomy)
        if anatomy.prologue:
            passes = (
                works[0].input_passes if works[0].input_passes <= 1 else sum(w.input_passes for w in works)
            )
            rows = math.prod(self._shapes[anatomy.prologue[-1].output][:-1])
            more_flops, more_operations = self._arithmetic(anatomy.prologue, rows * passes, anatomy)
            flops, lane_operations = flops + more_flops, lane_operations + more_operations
            work.add(move=2 * passes * self._vectors(anatomy.prologue[-1].output))
        return work.add(multiply=lane_operations / self._target.lanes), flops

    def _arithmetic(self, ops: Sequence[SwOp], rows: float, anatomy: Anatomy) -> tuple[float, float]:
        """Each op is computed for every row of the kernel. One value a row still takes a whole vector."""
        flops = lane_operations = 0.0
        for op in ops:
            is_once = op in anatomy.once_a_row and not isinstance(op, RowOp)
            flops += rows * operations(op) * (1 if is_once else self._width(op))
            lane_operations += rows * operations(op) * (self._target.lanes if is_once else self._width(op))
        return flops, lane_operations

    def _width(self, op: SwOp) -> int:
        return int((1, *self._shapes[op.source if isinstance(op, RowOp) else op.output])[-1])

    def _input_bytes(self, ops: Sequence[SwOp]) -> dict[SSAValue, int]:
        """Weights and caches are read whatever is fused, and of a table only the rows that are taken."""
        inside, read = {op.output for op in ops}, {}
        for op in ops:
            for value in op.operands[:1] if isinstance(op, LayoutOp) else op.operands:
                if value not in inside and not panels_of(value.type):
                    read[value] = self._bytes(
                        op.output if isinstance(op, GatherOp) and value is op.table else value
                    )
        return read

    def _bytes(self, value: SSAValue) -> int:
        return int(math.prod(self._shapes[value]) * element_of(value).size)

    def _vectors(self, value: SSAValue) -> float:
        return float(math.prod(self._shapes[value]) / self._target.lanes)
