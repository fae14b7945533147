"""Kernels with products: their tasks, and where each product finds its rows and its weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any

from shapewise.dialects.elements import F8, F32, element_of
from shapewise.dialects.panels import panels_of
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, quantized_layout
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Formula, Index, clamp, least, ravel, select, unravel
from shapewise.lowering.formats.weights import PanelWeights
from shapewise.lowering.fusion.axes import Space, amount, in_task, wide
from shapewise.lowering.fusion.body import Point
from shapewise.lowering.fusion.grid import Grid
from shapewise.lowering.fusion.nodes import Node
from shapewise.lowering.fusion.task import Share, Task
from shapewise.lowering.kernels.product.activations import quantized_words
from shapewise.lowering.kernels.product.describe import asks_for_int8
from shapewise.lowering.kernels.product.experts import groups_of
from shapewise.lowering.kernels.product.ops import packed_weights, weight_matrices
from shapewise.lowering.kernels.product.schedule import LEAST_ROWS
from shapewise.lowering.loops.indices import identical, product
from shapewise.lowering.loops.views import View, row_major
from shapewise.lowering.tiles.kernels import formula, formulas

Numbered = Callable[[Task, Space, Index], Task]
"""Gives a task its share of a space, from its number there."""
_FEW_COLUMNS = 256


class Products:
    def __init__(self, task: Task, grid: Grid, threads: int) -> None:
        """The task has no share yet."""
        self.t, self.values, self.anatomy = task.t, task.values, task.anatomy
        self._task, self._grid, self._threads = task, grid, threads
        self._weights = {node: self._find_weights(node) for node in self.anatomy.products}
        self._expert: Index = 0
        self._is_real: Index = 1
        """It is not in a task whose rows are padding."""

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

    def emit(self, numbered: Numbered) -> None:
        """The column blocks of the branches lie side by side."""
        branches = self.anatomy.branches
        ends = [0, *accumulate(self._grid.cuts[branch.columns].tasks for branch in branches)]
        is_routed = isinstance(self.anatomy.lead_product.op, GroupedMatmulOp)
        with self._by_expert(ends[-1]) if is_routed else self._by_rows(ends[-1], numbered) as (task, block):
            task.run(self.anatomy.steps.of[None])
            for branch, first, end in zip(branches, ends, ends[1:]):
                with self.t.when(1 if len(branches) == 1 else (block >= first) & (block < end)):
                    number = block if len(branches) == 1 else clamp(block - first, 0, end - first - 1)
                    own = numbered(task, branch.columns, number)
                    own.run(self.anatomy.steps.of[branch], self._multiply)

    @contextmanager
    def _by_rows(self, blocks: Index, numbered: Numbered) -> Iterator[tuple[Task, Index]]:
        """Gives a task that has its rows, and the number of its column block."""
        rows = self._grid.cuts[self.anatomy.rows]
        sizes = {"i": rows.tasks, "j": blocks}
        with self.t.grid("matmul", sizes, self._threads, self._work(rows.length)) as (down, across):
            yield numbered(self._task, self.anatomy.rows, down), across

    @contextmanager
    def _by_expert(self, blocks: Index) -> Iterator[tuple[Task, Index]]:
        """Experts take turns, so that those bound by memory run beside those bound by arithmetic."""
        t, most = self.t, self._grid.cuts[self.anatomy.rows].most
        groups = groups_of(t, self.values, self.anatomy.lead_product.op)
        sizes = {"j": blocks, "turn": groups.total}
        with t.grid("experts", sizes, self._threads, self._work(most)) as (block, turn):
            # Each block starts at another expert, or threads would meet the same ones in step.
            group = t.index("group", (block * groups.total // (blocks or 1) + turn) % max(1, groups.total))
            self._expert, self._is_real = least(group, groups.experts - 1), group < groups.experts
            count = t.index("count", groups.count(group))
            with t.fold("i", 0, (count + (most - 1)) // most) as rows:
                share = Share(0, rows.index * most, count, most, lambda row: groups.row(group, row))
                yield self._task.given(self.anatomy.rows, share, {}), block

    def _work(self, granules: Index) -> Index:
        """The multiply-adds of one task, roughly."""
        anatomy = self.anatomy
        total: Index = 0
        for node in filter(anatomy.branches[0].nodes.__contains__, anatomy.products):
            plan, weights = self._grid.plan_for(node, self.values.b.target), self._weights[node]
            rows = plan.block_rows if anatomy.is_transposed(node) else granules * amount(anatomy.rows.granule)
            depth = formula(weights.shape[-1]) if isinstance(weights, View) else weights.depth
            total += depth * plan.block_columns * clamp(rows, LEAST_ROWS, max(LEAST_ROWS, plan.block_rows))
        return total

    def _multiply(self, task: Task, node: Node) -> None:
        t, anatomy, weights = self.t, self.anatomy, self._weights[node]
        batch_axes, row_axes, column_axes = anatomy.rows_and_columns(node)
        granule, space = amount(anatomy.rows.granule), anatomy.branch_of(node).columns
        row, first = task.share_range(anatomy.rows, granule), task.shares[anatomy.rows].base * granule
        if space.is_whole:
            column = task.range_of(*wide(column_axes)) if wide(column_axes) else t.range("column", 0, 1)
        else:
            column = task.share_range(space, amount(space.granule))
        batch: list[Index] = []
        if anatomy.is_batched(node) and batch_axes:
            height = amount(wide(row_axes), task.size_of) or 1
            batch = unravel(first // height, [task.size_of(axis) if axis else 1 for axis in batch_axes])
            first = 0 if amount(anatomy.rows.aligned_to) == amount(wide(row_axes)) else first % height
        k = t.range("k", 0, formula(weights.shape[-1]) if isinstance(weights, View) else weights.layout.depth)
        t.lanes_last(row, column, k)
        plan = self._grid.plan_for(node, self.values.b.target)
        named: dict[str, Any] = {
            "kernel": plan.kernel,
            "rows": plan.tile_rows,
            "align_rows": plan.align_rows if plan.align_rows > 1 else None,
        }
        if anatomy.is_transposed(node):
            assert isinstance(weights, View)
            vectors = self._for_each_batch(node, weight_matrices(self.values, node.op))
            x = t.load(t.memory(vectors)[*batch, column, k], "x")
            w = t.load(t.memory(weights)[*batch, first + row, k], "w")
            sums = t.dot(x, w, k, node.name, [column, row], **named)
        else:
            if isinstance(weights, View):
                w = t.load(t.memory(weights)[*batch, column, k], "w")
            else:
                expert = [self._expert] if isinstance(node.op, GroupedMatmulOp) else []
                w = t.load(t.weights(weights)[*expert, column, k], "w")
            x = self._x(task, node, batch, first + row, row, k)
            named |= {"activations": self._activations(node), "prefetch": self._fetches_ahead(task, node)}
            sums = t.dot(x, w, k, node.name, [row, column], self._is_real, **named)
        axes, rank = anatomy.loops.axes[node], len(batch_axes) + len(row_axes)

        def indices(point: Point) -> list[Index]:
            rows = in_task(axes[:rank])
            flat = ravel([point[place] for place, _ in rows], [task.size_of(axis) for _, axis in rows])
            own = [flat if rows else row.first, point[-1] if wide(column_axes) else 0]
            return own[::-1] if anatomy.is_transposed(node) else own

        task.read_from(node, sums, indices)

    def _activations(self, node: Node) -> str | None:
        weights = self._weights[node]
        if not (given := quantized_layout(node.op.operands[0])):
            return "int8" if asks_for_int8(node.op) else None
        layout = None if isinstance(weights, View) else weights.layout
        if not layout or (given.group, given.block) != (layout.group, layout.block):
            raise node.op.failure("its plan and its weights do not take x as sw.quantize gives it")
        return "quantized"

    def _x(
        self, task: Task, node: Node, batch: Sequence[Index], number: Index, row: Formula, k: Formula
    ) -> Tile:
        """`number` is that of each row, in its matrix."""
        t, op = self.t, node.op
        given, scales = quantized_layout(op.operands[0]), op.named_operands.get("row_scales")
        along = t.range("word", 0, quantized_words(given)) if given else k
        if not scales and element_of(op.operands[0]) is not F8:
            return self._rows(task, node, batch, number, row, along)
        # They are widened once for all the column tiles, and not at all if they are padding.
        share, granule = task.shares[self.anatomy.rows], amount(self.anatomy.rows.granule)
        real = t.range("row", row.first, select(self._is_real, row.end, 0), share.most * granule)
        group = op.block_shape[-1] if scales else 0
        along = t.range("k", 0, k.end, k.atom.type.axes[0].bound, cut=group)
        t.lanes_last(real, along)
        x = self._rows(task, node, batch, number - row + real, real, along).to(F32)
        if scales:
            x *= self._in_memory(task, self.values[scales], number - row + real, along // group)
        widened = t.hold(x, "x", [real, along])
        t.lanes_last(row, k)
        return t.load(widened[row, k], "x")

    def _rows(
        self, task: Task, node: Node, batch: Sequence[Index], number: Index, row: Formula, k: Formula
    ) -> Tile:
        t, anatomy = self.t, self.anatomy
        if anatomy.computes_x(node):
            (x,) = node.operands
            point: list[Index] = [0] * len(x.shape)
            rows = in_task(anatomy.loops.axes[x][:-1])
            for (place, _), at in zip(rows, unravel(row, [task.size_of(axis) for _, axis in rows])):
                point[place] = at
            return task.held[x]((*point[:-1], k))
        view = self.values[node.op.operands[0]]
        if not anatomy.is_batched(node):
            return self._in_memory(task, view, number, k)
        matrices = self._for_each_batch(node, view if len(view.shape) > 1 else view.with_unit_axis(0))
        return t.load(t.memory(matrices)[*batch, number, k], "x")

    def _in_memory(self, task: Task, view: View, number: Index, k: Index) -> Tile:
        t, scattered = self.t, task.shares[self.anatomy.rows].scattered
        view = view.reshaped((product(view.shape[:-1]), view.shape[-1])) or view
        row = scattered(number) if scattered else number
        return t.load(t.memory(view)[*unravel(row, formulas(view.shape[:-1])), k], "x")

    def _fetches_ahead(self, task: Task, node: Node) -> bool:
        """A product with few columns takes about as long as a large, dense x takes to arrive."""
        if self.anatomy.computes_x(node) or task.shares[self.anatomy.rows].scattered:
            return False
        b, x, weights = self.values.b, self.values[node.op.operands[0]], self._weights[node]
        is_dense = all(map(identical, x.strides, row_major(x.shape)))
        columns = weights.shape[-2] if isinstance(weights, View) else weights.columns
        return x.is_large and is_dense and b.range(columns).high <= _FEW_COLUMNS
