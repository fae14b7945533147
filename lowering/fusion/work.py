"""Counting the work of a kernel, from the steps and the grid that its emitter follows."""

import math
from collections.abc import Mapping

from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import Plan
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, quantized_layout
from shapewise.lowering.fusion.anatomy import Anatomy
from shapewise.lowering.fusion.axes import Axis, Branch
from shapewise.lowering.fusion.grid import cut, fitted_plan, shares_of
from shapewise.lowering.fusion.nodes import Node, operations
from shapewise.lowering.fusion.splits import reduced_axis
from shapewise.lowering.fusion.steps import Sweep
from shapewise.lowering.kernels.families import RULES
from shapewise.lowering.kernels.family import ValueShapes
from shapewise.lowering.kernels.problem import Problem
from shapewise.lowering.kernels.product.describe import describe_matmul, problem_operands
from shapewise.lowering.kernels.product.schedule import product_schedule
from shapewise.lowering.kernels.product.work import multiply_work
from shapewise.lowering.kernels.work import Work
from shapewise.lowering.loops.copying import element_work
from shapewise.machine.target import Target

_LATE_BYTES = 512
"""What could have been read while a new run of memory is waited for."""


class WorkCounter:
    """`sizes` has a number for each dynamic size, and `plans` are those of the products."""

    def __init__(
        self, anatomy: Anatomy, sizes: ValueShapes, plans: Mapping[Node, Plan], target: Target
    ) -> None:
        self.anatomy, self.sizes, self.plans, self.target = anatomy, sizes, plans, target
        self.shares = shares_of(anatomy, plans)
        self.cuts = {space: cut(space, most, self.size_of) for space, most in self.shares.items()}
        self.blocks = sum(self.cuts[branch.columns].tasks for branch in anatomy.branches)
        self.work = Work(self.cuts[anatomy.rows].tasks * self.blocks, 0, 0)
        self.flops = 0.0
        self._read: set[Node] = set()

    def size_of(self, axis: Axis) -> int:
        return int(axis.node.shape_in(self.sizes)[axis.index])

    def bytes_of(self, node: Node) -> int:
        size = 1 if node.value and quantized_layout(node.value) else node.element.size
        return int(math.prod(node.shape_in(self.sizes)) * size)

    def launches(self) -> list[Work]:
        """The tasks; then, after a split reduction, the merges and what follows them."""
        anatomy, work = self.anatomy, self.work
        available: set[Node] = set()
        for branch, steps in anatomy.steps.of.items():
            for step in steps:
                if isinstance(step, Sweep):
                    self._sweep(step, branch, available)
                    available |= {*step.reductions, *(store.into for store in step.stores)}
                else:
                    self._product(step, branch) if step.kind == "product" else self._quantize(step, branch)
                    available.add(step)
        work.footprint += sum(map(self.bytes_of, (*self._read, *anatomy.stored)))
        if work.weights > self.target.l2_bytes and len(anatomy.products) > 1 and self.blocks == 1:
            work.rereads = max(work.rereads, work.weights * (work.tasks - 1))
        launches = [work]
        for node, split in anatomy.splits.items():
            vectors = self.cuts[split.axis.space].blocks * ceil_div(
                self.bytes_of(node), 4 * self.target.lanes
            )  # type: ignore[index]
            launches.append(
                Work(1, 0, 0).add(move=vectors, multiply=vectors * operations("exp") * bool(split.top))
            )
        if anatomy.tail:
            launches += (tail := WorkCounter(anatomy.tail, self.sizes, {}, self.target)).launches()
            self.flops += tail.flops
        return launches

    def _share(self, axis: Axis) -> int:
        if axis.role == "moving" and axis.space:
            return min(self.size_of(axis), self.shares[axis.space] * axis.space.scale(axis))
        return 1 if axis.role == "outer" else self.size_of(axis)

    def _elements(self, axes: list[Axis], branch: Branch | None) -> float:
        """Of all the tasks together. Those that divide an axis that it lacks each repeat it."""
        spaces = {axis.space for axis in axes if axis.role == "moving"}
        rows = 1 if self.anatomy.rows in spaces else self.cuts[self.anatomy.rows].blocks
        columns = (
            self.blocks if not branch else 1 if branch.columns in spaces else self.cuts[branch.columns].tasks
        )
        return math.prod(map(self.size_of, axes)) * rows * columns

    def _sweep(self, sweep: Sweep, branch: Branch | None, available: set[Node]) -> None:
        anatomy, work, lanes = self.anatomy, self.work, self.target.lanes
        elements = self._elements(sweep.axes, branch)
        run = max(1, self._share(sweep.axes[-1])) if sweep.axes else 1
        shapes = {x.shape for node in anatomy.nodes for x in (node, *node.operands) if set(x.shape) - {1}}
        if anatomy.is_flat and len(shapes) == 1:  # its rows run on into each other
            run = max(1, round(elements))
        vectors, cost, loads = elements / run * ceil_div(run, lanes), float(len(sweep.reductions)), 0.0
        in_task = math.prod(map(self._share, sweep.axes)) * 4
        for node, times in anatomy.steps.evaluated(sweep, available):
            if node in anatomy.loops.axes and node not in available:
                cost += operations(node.kind) * times
                work.footprint += elements * node.element.size * (node.kind == "gather")
            elif node.kind != "constant":
                loads += times * times  # a short row is picked from as many vectors as it has elements
                is_far = in_task > self.target.l2_bytes / 2 and (node in self._read or node in available)
                work.rereads += self.bytes_of(node) * is_far
                if node not in available and run < self.size_of(sweep.axes[-1]) if sweep.axes else False:
                    work.rereads += self.bytes_of(node) * min(4, _LATE_BYTES / (4 * run))
                self._read |= {node} - available
        across = sum(reduced_axis(anatomy.loops, node) is not sweep.axes[-1] for node in sweep.reductions)
        counts = {
            "multiply": vectors * cost,
            "load": vectors * loads * (1 + (in_task > self.target.l1_bytes)) / 2,
            "move": vectors * (len(sweep.stores) + across),
            "lane_sum": elements / run * (len(sweep.reductions) - across),
            "row": elements / run,
        }
        work.add(overlapping=not anatomy.products, **counts)
        work.task_size += in_task / 4 * element_work(cost) * (not anatomy.products)
        self.flops += elements * cost

    def _quantize(self, node: Node, branch: Branch | None) -> None:
        elements = self._elements([axis for axis in self.anatomy.loops.axes[node] if axis], branch)
        self.work.add(overlapping=not self.anatomy.products, score=elements / self.target.lanes)
        self.work.task_size += elements / max(1, self.work.tasks) * element_work(operations(node.kind))
        self._read |= set(node.operands) - self.anatomy.loops.axes.keys()
        self.flops += elements * operations(node.kind)

    def _problem(self, node: Node) -> Problem:
        if isinstance(node.op, MatmulOp):
            return describe_matmul(node.op, self.sizes, self.anatomy.is_transposed(node))
        return RULES[type(node.op)].describe(node.op, self.sizes)  # type: ignore[index]

    def _product(self, node: Node, branch: Branch | None) -> None:
        assert branch
        problem, work = self._problem(node), self.work
        plan = fitted_plan(self.anatomy, branch, node, self.plans[node], self.shares, self.target)
        schedule = product_schedule(problem_operands(problem, self.target), self.target, plan)
        batch, rows = problem.sizes["batch"], problem.sizes["m"]
        if isinstance(node.op, GroupedMatmulOp):
            batch = max(1, min(problem.sizes["experts"], rows))
            rows = max(1, ceil_div(rows, batch))
            work.tasks = batch * ceil_div(rows, schedule.block_rows) * self.blocks
        elif not self.anatomy.is_transposed(node) and (parts := self.cuts[self.anatomy.rows].parts) > batch:
            batch, rows = parts, ceil_div(batch * rows, parts)
        own = multiply_work(schedule, batch, rows, problem.weight_bytes, self.target)
        work.add(**own.counts)
        work.rereads += own.rereads
        weights = problem.sizes["n"] * problem.sizes["k"] * problem.weight_bytes
        weights *= batch if isinstance(node.op, GroupedMatmulOp) else problem.sizes["batch"]
        work.weights, work.footprint = work.weights + weights, work.footprint + weights
        work.task_size = max(work.task_size, own.task_size)
        work.fill = own.fill if len(self.anatomy.products) == 1 else 1
        if schedule.quantizes and node.op and not quantized_layout(node.op.operands[0]):
            work.add(score=schedule.column_blocks * batch * rows * problem.sizes["k"] / self.target.lanes)
        if not self.anatomy.computes_x(node) and not self.anatomy.is_transposed(node):
            self._read.add((*node.operands, *node.in_memory)[0])
        self.flops += problem.flops
