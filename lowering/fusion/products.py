"""Kernels with products: their tasks, and where each product finds its rows and its weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate

from shapewise.dialects.elements import F8, F32, I32
from shapewise.dialects.panels import panels_of, round_up
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, quantized_layout
from shapewise.lowering.formats.weights import DenseWeights, PanelWeights, Weights
from shapewise.lowering.fusion.axes import Space, amount, wide
from shapewise.lowering.fusion.grid import Grid
from shapewise.lowering.fusion.nodes import Node
from shapewise.lowering.fusion.sweeps import run_steps
from shapewise.lowering.fusion.task import Share, Task
from shapewise.lowering.kernels.family import types_of
from shapewise.lowering.kernels.product.accumulation import Part, sum_part
from shapewise.lowering.kernels.product.activations import quantize_row, quantized_words, widen_row
from shapewise.lowering.kernels.product.describe import as_x_and_w, asks_for_int8, is_all_bf16, operands_of
from shapewise.lowering.kernels.product.experts import groups_of
from shapewise.lowering.kernels.product.ops import packed_weights, weight_matrices
from shapewise.lowering.kernels.product.schedule import LEAST_ROWS, ProductSchedule, product_schedule
from shapewise.lowering.kernels.values import rows_of
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.indices import Size, identical, product
from shapewise.lowering.loops.staging import Rows
from shapewise.lowering.loops.views import View, row_major

Numbered = Callable[[Task, Space, Size], Task]
"""Gives a task its share of a space, from its number there."""
_FEW_COLUMNS = 256


class Products:
    def __init__(self, task: Task, grid: Grid, threads: int) -> None:
        """The task has no share yet."""
        self.b, self.values, self.anatomy = task.values.b, task.values, task.anatomy
        self._task, self._grid, self._threads = task, grid, threads
        self._stored = {node: self._find_weights(node) for node in self.anatomy.products}
        self._schedules = {node: self._schedule(node) for node in self.anatomy.products}
        self._expert: Size = 0
        self._past_experts: Size = 0
        """Positive in a task whose rows are padding."""

    def _find_weights(self, node: Node) -> PanelWeights | View:
        """Packed weights, or matrices [*batch, N, K]."""
        op = node.op
        if not isinstance(op, MatmulOp) or panels_of(op.b.type):
            return packed_weights(self.values, op, self._threads)
        matrices = self.values[op.a] if self.anatomy.is_transposed(node) else weight_matrices(self.values, op)
        if not self.anatomy.is_batched(node):
            return matrices[(0,) * (len(matrices.shape) - 2)]
        depth = self.values.shapes[op.a][-1]
        return self._for_each_batch(node, replace(matrices, shape=(*matrices.shape[:-1], depth)))

    def _for_each_batch(self, node: Node, matrices: View) -> View:
        batch = node.shape_in(self.values.shapes)[: len(self.anatomy.rows_and_columns(node)[0])]
        return matrices.broadcast((*batch, *matrices.shape[-2:]))

    def _weights(self, node: Node, batch: list[Size]) -> Weights:
        if isinstance(stored := self._stored[node], View):
            return DenseWeights(stored[batch or [0] * (len(stored.shape) - 2)])
        return stored

    def _schedule(self, node: Node) -> ProductSchedule:
        operands = operands_of(self.b, self._weights(node, []), asks_for_int8(node.op))
        operands = replace(operands, may_pair=is_all_bf16(as_x_and_w(types_of(node.op))))
        return product_schedule(operands, self.b.target, self._grid.plan_for(node, self.b.target))

    def emit(self, numbered: Numbered) -> None:
        """The column blocks of the branches lie side by side."""
        b, branches = self.b, self.anatomy.branches
        ends = [0, *accumulate(self._grid.cuts[branch.columns].tasks for branch in branches)]
        is_routed = isinstance(self.anatomy.lead_product.op, GroupedMatmulOp)
        with self._by_expert(ends[-1]) if is_routed else self._by_rows(ends[-1], numbered) as (task, block):
            run_steps(task, self.anatomy.steps.of[None])
            for branch, first, end in zip(branches, ends, ends[1:]):
                with b.when(len(branches) == 1 or (block >= first) & (block < end)):
                    own = numbered(task, branch.columns, b.max(0, block - first))
                    run_steps(own, self.anatomy.steps.of[branch], self._multiply)

    @contextmanager
    def _by_rows(self, blocks: Size, numbered: Numbered) -> Iterator[tuple[Task, Size]]:
        """Gives a task that has its rows, and the number of its column block."""
        rows = self._grid.cuts[self.anatomy.rows]
        with self.b.parallel("matmul", (rows.tasks, blocks), self._threads, self._work(rows.length)) as point:
            yield numbered(self._task, self.anatomy.rows, point[0]), point[1]

    @contextmanager
    def _by_expert(self, blocks: Size) -> Iterator[tuple[Task, Size]]:
        """Experts take turns, so that those bound by memory run beside those bound by arithmetic."""
        b, most = self.b, self._grid.cuts[self.anatomy.rows].most
        groups = groups_of(self.values, self.anatomy.lead_product.op)
        with b.parallel("experts", (blocks, groups.total), self._threads, self._work(most)) as (block, turn):
            # Each block starts at another expert, or threads would meet the same ones in step.
            group = (block * groups.total // b.max(1, blocks) + turn) % max(1, groups.total)
            self._expert, self._past_experts = b.min(group, groups.experts - 1), group - groups.experts + 1
            count = groups.count(group)
            with b.loop(0, count, most) as first:
                share = Share(0, b.min(most, count - first), most, lambda row: groups.row(group, first + row))
                yield self._task.given(self.anatomy.rows, share, {}), block

    def _work(self, granules: Size) -> Size:
        """The multiply-adds of one task, roughly."""
        b, anatomy, works = self.b, self.anatomy, []
        for node, schedule in self._schedules.items():
            if node in anatomy.branches[0].nodes:
                rows = (
                    schedule.block_rows
                    if anatomy.is_transposed(node)
                    else granules * amount(anatomy.rows.granule)
                )
                rows = b.max(LEAST_ROWS, b.min(rows, schedule.block_rows))
                works.append(self._weights(node, []).depth * schedule.block_columns * rows)
        return sum(works)

    def _multiply(self, task: Task, node: Node) -> None:
        b, anatomy, schedule = self.b, self.anatomy, self._schedules[node]
        batch_axes, row_axes, column_axes = anatomy.rows_and_columns(node)
        first, rows = self._stretch(task, anatomy.rows)
        if (space := anatomy.branch_of(node).columns).is_whole:
            column, columns = 0, product(map(task.size_of, wide(column_axes)))
        else:
            column, columns = self._stretch(task, space)  # type: ignore[assignment]
        batch: list[Size] = []
        if anatomy.is_batched(node) and batch_axes:
            height = b.max(1, product(map(task.size_of, wide(row_axes))))
            batch = b.unravel(first // height, [task.size_of(axis) if axis else 1 for axis in batch_axes])
            first %= height
        weights = self._weights(node, batch)
        if isinstance(node.op, GroupedMatmulOp) and isinstance(weights, PanelWeights):
            weights = weights.expert(self._expert)
        if anatomy.is_transposed(node):
            vectors = self._for_each_batch(node, weight_matrices(self.values, node.op))[batch]
            sums = sum_part(b, schedule, vectors.__getitem__, weights, Part(columns, first, rows)).transposed
        else:
            x = self._x(task, node, batch, first)
            part = Part(rows, column, columns, x(rows) if self._fetches_ahead(task, node) else None)
            if isinstance(weights, PanelWeights):
                x = self._converted(task, node, x, weights, rows)
            sums = sum_part(b, schedule, x, weights, part, self._past_experts <= 0)
        task.hold_rows(node, sums, len(batch_axes) + len(row_axes))

    @staticmethod
    def _stretch(task: Task, space: Space) -> tuple[Size, Size]:
        """The first row, or column, of the task's share, and their number."""
        share, granule = task.shares[space], amount(space.granule)
        return share.first * granule, share.size * granule

    def _x(self, task: Task, node: Node, batch: list[Size], first: Size) -> Rows:
        if self.anatomy.computes_x(node):
            return task.rows[node.operands[0]]
        x = self.values[node.op.operands[0]]
        if not self.anatomy.is_batched(node):
            return self._rows_in_memory(task, x, first)
        matrix = self._for_each_batch(node, x if len(x.shape) > 1 else x.with_unit_axis(0))[batch]
        return lambda row: matrix[first + row]

    def _rows_in_memory(self, task: Task, view: View, first: Size) -> Rows:
        scattered, rows = task.shares[self.anatomy.rows].scattered, rows_of(view)[1]
        return lambda row: rows(scattered(row) if scattered else first + row)

    def _fetches_ahead(self, task: Task, node: Node) -> bool:
        """A product with few columns takes about as long as a large, dense x takes to arrive."""
        if self.anatomy.computes_x(node) or task.shares[self.anatomy.rows].scattered:
            return False
        x = self.values[node.op.operands[0]]
        is_large = self.b.range(product(x.shape)).high * x.element.size > self.b.target.l2_bytes
        is_dense = all(map(identical, x.strides, row_major(x.shape)))
        return is_large and is_dense and self._schedules[node].operands.columns <= _FEW_COLUMNS

    def _converted(self, task: Task, node: Node, x: Rows, weights: PanelWeights, count: Size) -> Rows:
        """x as the multiplier reads it: quantized, or padded like the weights and times its own scales."""
        b, op, schedule, layout = self.b, node.op, self._schedules[node], weights.layout
        if given := quantized_layout(op.operands[0]):
            if not schedule.quantizes or (given.group, given.block) != (layout.group, layout.block):
                raise op.failure("its plan and its weights do not take x as sw.quantize gives it")
            return x
        scales = op.named_operands.get("row_scales")
        if not (schedule.converts_x or scales or node.operands[0].element is F8):
            return x
        length, element = (quantized_words(layout), I32) if schedule.quantizes else (layout.padded_depth, F32)
        rows = scratch(b, "rows", schedule.block_rows, round_up(length, b.lanes), element=element)
        with b.when(self._past_experts <= 0), b.loop(0, count) as row:
            if schedule.quantizes:
                quantize_row(b, x(row), rows[row], layout, 0, layout.blocks)
            elif scales:
                factors = self._rows_in_memory(task, self.values[scales], 0)(row)
                widen_row(b, x(row), rows[row], layout, (factors, op.block_shape[-1]))
            else:
                widen_row(b, x(row), rows[row], layout)
        return rows.__getitem__
