"""Counting the work of a kernel, from the steps and the grid that its emitter follows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import Plan
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, quantized_layout
from shapewise.lowering.fusion.anatomy import Anatomy
from shapewise.lowering.fusion.axes import Axis, Branch, amount, wide
from shapewise.lowering.fusion.grid import Grid
from shapewise.lowering.fusion.nodes import REDUCTIONS, VIEWS, Node, operations
from shapewise.lowering.fusion.positions import Position
from shapewise.lowering.fusion.steps import Sweep, require
from shapewise.lowering.kernels.families import RULES
from shapewise.lowering.kernels.family import ValueShapes
from shapewise.lowering.kernels.product.describe import describe_matmul, problem_operands
from shapewise.lowering.kernels.product.schedule import product_schedule
from shapewise.lowering.kernels.product.work import multiply_work
from shapewise.lowering.kernels.values import memory_order
from shapewise.lowering.kernels.work import Work
from shapewise.machine.target import Target

_LATE_BYTES, _LATE_STORED = 512, 2048
"""What could have been moved while a new run of memory is waited for. Nothing fetches ahead of a store."""
_MOST_LATE = 4
"""Times a run's own bytes. The waits for shorter runs overlap."""
_LOAD_FROM_L1 = 0.5
_LOADS_PER_GATHERED = 4
"""What an element costs that lies in a cache line of its own."""
_LOADS_PER_TRANSPOSED = 8
"""What a vector costs that is loaded, shuffled, held and loaded again."""
_MOST_EVALUATIONS = 2048
"""For one vector. Each is emitted, and a few slices of slices can ask for millions."""


def bytes_of(node: Node, sizes: ValueShapes) -> int:
    size = 1 if node.value and quantized_layout(node.value) else node.element.size
    return int(math.prod(node.shape_in(sizes)) * size)


def distinct_bytes(nodes: Iterable[Node], sizes: ValueShapes) -> list[int]:
    """For each array that they are views of. Views that overlap, or repeat it, read it only once."""
    seen: dict[Node, int] = defaultdict(int)
    for node in nodes:
        array, size = node, bytes_of(node, sizes)
        while array.kind in VIEWS:
            array = array.operands[0]
            size = min(size, bytes_of(array, sizes))
        seen[array] += size
    return [min(size, bytes_of(array, sizes)) for array, size in seen.items()]


def late_bytes(read: int, written: int, run: int) -> float:
    """The wait for memory that is moved in separate runs of so many elements, as bytes."""
    return read * min(_MOST_LATE, _LATE_BYTES / (4 * run)) + written * min(
        _MOST_LATE, _LATE_STORED / (4 * run)
    )


class WorkCounter:
    """`sizes` has a number for each dynamic size, and `plans` are those of the products."""

    def __init__(
        self, anatomy: Anatomy, sizes: ValueShapes, plans: Mapping[Node, Plan], target: Target
    ) -> None:
        self.anatomy, self.sizes, self.target = anatomy, sizes, target
        self.grid = Grid(anatomy, plans, sizes)
        self.column_blocks = sum(self.grid.cuts[branch.columns].tasks for branch in anatomy.branches)
        self.work = Work(self.grid.cuts[anatomy.rows].tasks * self.column_blocks, 0, 0)
        self.work.only_sweeps = not anatomy.products
        self.flops = 0.0
        self.computed: dict[Node, float] = defaultdict(float)
        """How many elements of each pointwise node are computed, with those that are computed again."""
        self._read: set[Node] = set()
        self._written: set[Node] = set()

    def launches(self) -> list[Work]:
        """The tasks; then, after a split reduction, the merges and what follows them."""
        anatomy, work = self.anatomy, self.work
        for branch, steps in anatomy.steps.of.items():
            for step in steps:
                if isinstance(step, Sweep):
                    self._sweep(step, branch)
                elif step.kind == "product":
                    self._product(step)
                else:
                    self._quantize(step, branch)
        moved = [*distinct_bytes(self._read, self.sizes), *map(self._bytes, anatomy.stored)]
        work.footprint += sum(moved)
        work.bytes_apart = sum(moved) if anatomy.products else 0
        # No more than one op has alone, or values would seem to leave the cache because their ops are fused.
        work.working_set = work.weights + 3 * max(moved, default=0)
        if not anatomy.products:
            granules = math.prod(min(cut.length, cut.most) for cut in self.grid.cuts.values())
            work.task_size = granules * self.grid.granule_work
        elif len(anatomy.products) > 1 and self.column_blocks == 1 and work.weights > self.target.l2_bytes:
            work.rereads = max(work.rereads, work.weights * (self._row_passes() - 1))
        launches = [work]
        for node, axis in anatomy.splits.items():
            vectors = self.grid.cut_of(axis).blocks * ceil_div(self._bytes(node), 4 * self.target.lanes)
            launches.append(Work(1, 0, 0).add(move=vectors))
        if anatomy.tail:
            tail = WorkCounter(anatomy.tail, self.sizes, {}, self.target)
            launches += tail.launches()
            self.flops += tail.flops
            for node, elements in tail.computed.items():
                self.computed[node] += elements
        return launches

    def held_bytes(self) -> int:
        """What one task keeps in scratch between its steps."""
        axes = self.anatomy.loops.axes
        held = self.anatomy.steps.held
        return int(sum(math.prod(map(self._share, wide(axes[node]))) * node.element.size for node in held))

    def _row_passes(self) -> int:
        """How many tasks read each weight. An expert's are read by its own rows alone."""
        is_routed = isinstance(self.anatomy.lead_product.op, GroupedMatmulOp)
        return 1 if is_routed or self.anatomy.is_batched(self.anatomy.lead_product) else self.work.tasks

    def _bytes(self, node: Node) -> int:
        return bytes_of(node, self.sizes)

    def _loads(self, node: Node, position: Position, lane: Axis | None) -> int:
        """For one vector. Elements that lie a little apart are picked from as many vectors."""
        if all(index.variable is not lane and not isinstance(index.variable, tuple) for index in position):
            return 0  # it stays in a register
        stride, shape, lanes = 1, node.shape_in(self.sizes), self.target.lanes
        for axis in memory_order(node.value) if node.value and node not in self._written else ():
            if stride == 1 and position[axis].variable in self.anatomy.steps.crosswise - {lane}:
                return _LOADS_PER_TRANSPOSED
            if position[axis].variable is lane:
                stride *= abs(position[axis].step)
                return stride if stride <= lanes // 2 else lanes * _LOADS_PER_GATHERED
            stride *= shape[axis]
        return 1

    def _share(self, axis: Axis) -> int:
        size: int = axis.size_in(self.sizes)
        if axis.role == "moving" and axis.space:
            return min(size, self.grid.cuts[axis.space].most * axis.scale)
        return 1 if axis.role == "outer" else size

    def _elements(self, axes: Sequence[Axis], branch: Branch | None) -> float:
        """Of all the tasks together. Tasks that divide a space that it lacks each repeat it."""
        elements = math.prod(axis.size_in(self.sizes) for axis in axes)
        divided = {axis.space for axis in axes if axis.role == "moving"}
        if self.anatomy.rows not in divided:
            elements *= self.grid.cuts[self.anatomy.rows].blocks
        else:
            elements *= self._repeats_across_rows(axes)
        if not branch:
            elements *= self.column_blocks
        elif branch.columns not in divided:
            elements *= self.grid.cuts[branch.columns].tasks
        return float(elements)

    def _repeats_across_rows(self, axes: Sequence[Axis]) -> float:
        """A value that is broadcast along an outer axis is computed again for each index of that."""
        rows = self.anatomy.rows
        own = [axis for axis in axes if axis.space is rows]
        moving = next(axis for axis in own if axis.role == "moving")
        covered = (*moving.extent, *(axis for axis in own if axis.role == "outer"))
        total, part = (
            amount(extent, lambda axis: axis.size_in(self.sizes)) for extent in (rows.total, covered)
        )
        return float(max(1, total / max(1, part)))

    def _sweep(self, sweep: Sweep, branch: Branch | None) -> None:
        anatomy, elements = self.anatomy, self._elements(sweep.axes, branch)
        lane = sweep.lane
        run = max(1, round(elements) if anatomy.is_one_line else self._share(lane) if lane else 1)
        rows = elements / run
        vectors = rows * ceil_div(run, self.target.lanes)
        computed, read = [(node, 1) for node in sweep.reductions], []
        for count, (node, position) in enumerate(anatomy.steps.evaluated(sweep, self._written)):
            require(count < _MOST_EVALUATIONS, "its values would be needed at too many positions")
            if node in anatomy.loops.axes and node not in self._written:
                computed.append((node, node.operands[0].shape[-1] if node.kind in REDUCTIONS else 1))
                self.computed[node] += elements
                self.work.footprint += elements * node.element.size if node.kind == "gather" else 0
            elif node.kind != "constant":
                read.append((node, position))
        for node, terms in computed:
            self.flops += elements * terms * operations(node.kind)
            self._add(pointwise=vectors * terms * operations(node.kind) * ceil_div(node.element.bits, 32))
        along = sum(anatomy.loops.reduced_axis(node) is lane for node in sweep.reductions)
        self._add(row=rows, lane_sum=rows * along, load=vectors * (len(sweep.reductions) - along))
        self._traffic(sweep, read, vectors, run)
        self._written |= {*sweep.reductions, *(store.into for store in sweep.stores)}

    def _traffic(self, sweep: Sweep, read: list[tuple[Node, Position]], vectors: float, run: int) -> None:
        """A sweep's loads and stores, and the bytes that it waits for again or late."""
        target, lane = self.target, sweep.lane
        bytes_in_task = 4 * math.prod(map(self._share, sweep.axes))
        for node, position in read:
            is_in_l1 = min(bytes_in_task, self._bytes(node)) <= target.l1_bytes
            self._add(load=vectors * self._loads(node, position, lane) * (_LOAD_FROM_L1 if is_in_l1 else 1))
        # A line that leaves the task must first be fetched, or taken from the core that last read it.
        leaving = [s.node for s in sweep.stores if s.into in self.anatomy.stored and self.work.only_sweeps]
        self._add(move=vectors * (len(sweep.stores) + len(leaving)))
        nodes = {node for node, _ in read}
        inputs = nodes - self._written
        if bytes_in_task > target.l2_bytes / 2:
            self.work.rereads += sum(distinct_bytes(inputs & self._read, self.sizes))
            self.work.rereads += sum(map(self._bytes, nodes & self._written))
        if lane and run < lane.size_in(self.sizes):
            read_bytes = sum(distinct_bytes(inputs, self.sizes))
            self.work.rereads += late_bytes(read_bytes, sum(map(self._bytes, leaving)), run)
        self._read |= inputs

    def _add(self, **counts: float) -> None:
        """No weights are on their way while a task does anything but multiply."""
        if self.anatomy.products:
            self.work.add_apart(**counts)
        else:
            self.work.add(**counts)

    def _quantize(self, node: Node, branch: Branch | None) -> None:
        elements = self._elements(wide(self.anatomy.loops.axes[node]), branch)
        self._add(multiply=elements * operations(node.kind) / self.target.lanes)
        self._read |= set(node.operands) - self.anatomy.loops.axes.keys()
        self._written.add(node)
        self.flops += elements * operations(node.kind)

    def _product(self, node: Node) -> None:
        anatomy, work, target, op = self.anatomy, self.work, self.target, node.op
        if isinstance(op, MatmulOp):
            problem = describe_matmul(op, self.sizes, anatomy.is_transposed(node))
        else:
            problem = RULES[type(op)].describe(op, self.sizes)
        schedule = product_schedule(
            problem_operands(problem, target), target, self.grid.plan_for(node, target)
        )
        matrices = batch = problem.sizes["batch"]
        rows, parts = problem.sizes["m"], self.grid.cuts[anatomy.rows].parts
        if isinstance(op, GroupedMatmulOp):
            # The ids are not known when planning, so the rows are taken to be spread evenly.
            matrices = batch = max(1, min(problem.sizes["experts"], rows))
            rows = max(1, ceil_div(rows, batch))
            work.tasks = batch * ceil_div(rows, schedule.block_rows) * self.column_blocks
        elif parts > batch and not anatomy.is_transposed(node):
            batch, rows = parts, ceil_div(batch * rows, parts)
        own = multiply_work(schedule, batch, rows, problem.weight_bytes, target)
        weights = matrices * problem.sizes["n"] * problem.sizes["k"] * problem.weight_bytes
        work.add(**own.counts)
        work.rereads += own.rereads
        work.weights += weights
        work.footprint += weights
        work.task_size = max(work.task_size, own.task_size)
        work.fill = own.fill if len(anatomy.products) == 1 else 1
        if schedule.quantizes and not quantized_layout(op.operands[0]):
            inputs = schedule.column_blocks * batch * rows * problem.sizes["k"]
            self._add(multiply=inputs * operations("quantize") / target.lanes)
        if not anatomy.computes_x(node) and not anatomy.is_transposed(node):
            self._read.add((*node.operands, *node.in_memory)[0])
        self._written.add(node)
        self.flops += problem.flops
