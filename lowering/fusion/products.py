"""Kernels with products: their grid of tasks, and where each product finds its rows and its weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

from shapewise.dialects.elements import F8, F32, I32
from shapewise.dialects.panels import round_up
from shapewise.dialects.plan import Plan
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, quantized_layout
from shapewise.lowering.formats.weights import DenseWeights, PackedWeights, Weights
from shapewise.lowering.fusion.anatomy import Anatomy
from shapewise.lowering.fusion.axes import Branch, Space, amount
from shapewise.lowering.fusion.grid import Cut, fitted_plan
from shapewise.lowering.fusion.nodes import Node
from shapewise.lowering.fusion.task import Share, Task
from shapewise.lowering.kernels.family import types_of
from shapewise.lowering.kernels.product.accumulation import Part, sum_part
from shapewise.lowering.kernels.product.activations import quantize_row, quantized_words, widen_row
from shapewise.lowering.kernels.product.describe import as_x_and_w, asks_for_int8, is_all_bf16, operands_of
from shapewise.lowering.kernels.product.experts import Groups, groups_of
from shapewise.lowering.kernels.product.ops import packed_weights, weight_matrices
from shapewise.lowering.kernels.product.schedule import LEAST_ROWS, ProductSchedule, product_schedule
from shapewise.lowering.kernels.values import Values, rows_of
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.indices import Size, identical, product
from shapewise.lowering.loops.staging import Rows
from shapewise.lowering.loops.views import View, row_major

_FEW_COLUMNS = 256

Start = Callable[[dict[Space, Size]], Task]
"""Makes a task, given its number in each space."""


class Products:
    def __init__(
        self, values: Values, anatomy: Anatomy, plans: Mapping[Node, Plan], cuts: dict[Space, Cut]
    ) -> None:
        self.b, self.values, self.anatomy, self.cuts = values.b, values, anatomy, cuts
        self.threads = max(plan.threads for plan in plans.values())
        self._branch = {node: branch for branch in anatomy.branches for node in branch.nodes}
        self._weights = {node: self._find_weights(node, plans[node]) for node in anatomy.products}
        self._schedules = {node: self._schedule(node, plans[node]) for node in anatomy.products}
        self._expert: Size = 0
        self._is_padding: Size = 0

    def _find_weights(self, node: Node, plan: Plan) -> PackedWeights | View:
        """Packed weights, or matrices [*batch, N, K]."""
        op = node.op
        if not isinstance(op, MatmulOp) or op.has_packed_weights:
            return packed_weights(self.values, op, plan)  # type: ignore[arg-type]
        matrices = self.values[op.a] if self.anatomy.is_transposed(node) else weight_matrices(self.values, op)
        if not self.anatomy.is_batched(node):
            return matrices[(0,) * (len(matrices.shape) - 2)]
        return self._for_each_batch(
            node, replace(matrices, shape=(*matrices.shape[:-1], self.values.shapes[op.a][-1]))
        )

    def _for_each_batch(self, node: Node, matrices: View) -> View:
        batch = node.shape_in(self.values.shapes)[: len(self.anatomy.rows_and_columns(node)[0])]
        return matrices.broadcast((*batch, *matrices.shape[-2:]))

    def _schedule(self, node: Node, plan: Plan) -> ProductSchedule:
        weights = self._weights[node]
        if isinstance(weights, View):
            weights = DenseWeights(weights[(0,) * (len(weights.shape) - 2)])  # type: ignore[assignment]
        shares = {space: cut.most for space, cut in self.cuts.items()}
        plan = fitted_plan(self.anatomy, self._branch[node], node, plan, shares, self.b.target)
        operands = operands_of(self.b, weights, asks_for_int8(node.op))  # type: ignore[arg-type]
        operands = replace(operands, may_pair=is_all_bf16(as_x_and_w(types_of(node.op))))
        return product_schedule(operands, self.b.target, plan)

    def emit(self, start: Start) -> None:
        """The column blocks of the branches lie side by side."""
        b, anatomy = self.b, self.anatomy
        ends = [0, *accumulate(self.cuts[branch.columns].tasks for branch in anatomy.branches)]
        with self._tasks(start, ends[-1]) as (task, block):
            task.run(anatomy.steps.of[None])
            for branch, first, end in zip(anatomy.branches, ends, ends[1:]):
                with b.when(len(ends) == 2 or (block >= first) & (block < end)):
                    own = task.branched()
                    own.join(start({branch.columns: b.max(0, block - first)}))
                    own.run(anatomy.steps.of[branch], self._multiply)

    @contextmanager
    def _tasks(self, start: Start, blocks: Size) -> Iterator[tuple[Task, Size]]:
        """Gives a task that has its rows, and the number of its column block."""
        b, rows, op = self.b, self.cuts[self.anatomy.rows], self.anatomy.products[0].op
        if not isinstance(op, GroupedMatmulOp):
            with b.parallel("matmul", (rows.tasks, blocks), self.threads, self._work(rows.length)) as (
                number,
                block,
            ):
                yield start({self.anatomy.rows: number}), block
            return
        groups: Groups = groups_of(self.values, op)
        # Experts take turns, so that those bound by memory run beside those bound by arithmetic.
        with b.parallel("experts", (blocks, groups.total), self.threads, self._work(rows.most)) as (
            block,
            turn,
        ):
            # Each block starts at another expert, or threads would meet the same ones in step.
            group = (block * groups.total // b.max(1, blocks) + turn) % max(1, groups.total)
            self._expert, self._is_padding = b.min(group, groups.experts - 1), group - groups.experts + 1
            count = groups.count(group)
            with b.loop(0, count, rows.most) as first:
                task = start({})
                size = b.min(rows.most, count - first)
                task.shares[self.anatomy.rows] = Share(
                    0, size, rows.most, lambda i: groups.row(group, first + i)
                )
                yield task, block

    def _work(self, granules: Size) -> Size:
        """The multiply-adds of one task, roughly."""
        b, total = self.b, 0
        for node in self.anatomy.branches[0].nodes.intersection(self._weights):
            schedule, weights = self._schedules[node], self._weights[node]
            depth = weights.shape[-1] if isinstance(weights, View) else weights.depth
            rows = granules * amount(self.anatomy.rows.granule)
            rows = (
                schedule.block_rows if self.anatomy.is_transposed(node) else b.min(rows, schedule.block_rows)
            )
            total += depth * schedule.block_columns * b.max(LEAST_ROWS, rows)
        return total

    def _multiply(self, task: Task, node: Node) -> View:
        b, anatomy, schedule, branch = self.b, self.anatomy, self._schedules[node], self._branch[node]
        batch, matrix, columns = (
            [task.size_of(a) if a else 1 for a in axes] for axes in anatomy.rows_and_columns(node)
        )
        first_row, rows = (size * amount(anatomy.rows.granule) for size in task.shares[anatomy.rows][:2])
        first_column, width = self._columns(task, branch, product(columns))
        weights: Weights | View = self._weights[node]
        point: list[Size] = []
        if anatomy.is_batched(node):
            point = b.unravel(first_row // b.max(1, product(matrix)), batch)
            first_row = first_row % b.max(1, product(matrix)) if batch else first_row
        if isinstance(weights, View):
            weights = DenseWeights(weights[point])
        elif isinstance(node.op, GroupedMatmulOp):
            weights = weights.expert(self._expert)  # type: ignore[union-attr]
        if anatomy.is_transposed(node):
            vectors = self._for_each_batch(node, weight_matrices(self.values, node.op))[point]  # type: ignore[arg-type]
            return sum_part(
                b, schedule, vectors.__getitem__, weights, Part(width, first_row, rows)
            ).transposed
        x = self._converted(task, node, self._rows(task, node, point, first_row), weights, rows)
        return sum_part(
            b,
            schedule,
            x,
            weights,
            Part(rows, first_column, width, self._following(task, node, point, first_row + rows)),
            self._is_padding <= 0,
        )

    def _following(self, task: Task, node: Node, point: list[Size], first: Size) -> View | None:
        """A product with few columns takes about as long as its x takes to arrive."""
        if self.anatomy.computes_x(node) or task.shares[self.anatomy.rows].scattered or not node.op:
            return None
        x, columns = self.values[node.op.operands[0]], self._schedules[node].operands.columns
        is_large = self.b.range(product(x.shape)).high * x.element.size > self.b.target.l2_bytes
        if not is_large or columns > _FEW_COLUMNS or not all(map(identical, x.strides, row_major(x.shape))):
            return None
        return self._rows(task, node, point, first)(0)

    def _columns(self, task: Task, branch: Branch, total: Size) -> tuple[Size, Size]:
        if branch.columns.is_whole:
            return 0, total
        first, count = (size * amount(branch.columns.granule) for size in task.shares[branch.columns][:2])
        return first, count

    def _rows(self, task: Task, node: Node, point: list[Size], first: Size) -> Rows:
        if self.anatomy.computes_x(node):
            return task.rows[node.operands[0]]
        assert node.op
        x = self.values[node.op.operands[0]]
        if self.anatomy.is_batched(node):
            matrix = self._for_each_batch(node, x if len(x.shape) > 1 else x.with_unit_axis(0))[point]
            return lambda row: matrix[first + row]
        return self._rows_in_memory(task, x, first)

    def _rows_in_memory(self, task: Task, view: View, first: Size) -> Rows:
        scattered, rows = task.shares[self.anatomy.rows].scattered, rows_of(view)[1]
        return lambda row: rows(scattered(row) if scattered else first + row)

    def _converted(self, task: Task, node: Node, x: Rows, weights: Weights, count: Size) -> Rows:
        """x as the multiplier reads it: quantized, or padded like the weights and times its own scales."""
        b, op, schedule = self.b, node.op, self._schedules[node]
        assert op
        scales = op.row_scales if isinstance(op, GroupedMatmulOp) else None
        if given := quantized_layout(op.operands[0]):
            if not schedule.quantizes or (given.group, given.block) != (
                weights.layout.group,
                weights.layout.block,
            ):  # type: ignore[union-attr]
                raise op.failure("its plan and its weights do not take x as sw.quantize gives it")  # type: ignore[attr-defined]
            return x
        if not isinstance(weights, PackedWeights) or not (
            schedule.converts_x or scales or node.operands[0].element is F8
        ):
            return x
        layout = weights.layout
        length, element = (quantized_words(layout), I32) if schedule.quantizes else (layout.padded_depth, F32)
        rows = scratch(b, "rows", schedule.block_rows, round_up(length, b.lanes), element=element)
        with b.when(self._is_padding <= 0), b.loop(0, count) as row:
            if schedule.quantizes:
                quantize_row(b, x(row), rows[row], layout, 0, layout.blocks)
            else:
                factors = scales and (
                    self._rows_in_memory(task, self.values[scales], 0)(row),
                    op.block_shape[-1],
                )  # type: ignore[attr-defined]
                widen_row(b, x(row), rows[row], layout, factors)
        return rows.__getitem__
