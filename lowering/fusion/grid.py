"""A kernel's grid of tasks, which both its emitter and its count of work follow.

With 4 matrices of 100 rows, and at most 48 rows to a task, the rows' cut is `Cut(4, 100, 48)`: three blocks
in each matrix, so 12 tasks for each block of columns.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan, ProductKernel
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.sizes import Dim
from shapewise.lowering.fusion.anatomy import Anatomy
from shapewise.lowering.fusion.axes import Axis, Space, amount, wide
from shapewise.lowering.fusion.nodes import Node, operations
from shapewise.lowering.fusion.steps import MOST_HELD
from shapewise.lowering.kernels.family import ValueShapes
from shapewise.lowering.kernels.product.schedule import WIDEST_PANEL
from shapewise.lowering.loops.copying import element_work, elements_per_task
from shapewise.machine.target import Target

_LEAST_RUN, _RUN_ACROSS = 128, 2048
"""The elements that a task reads in a row: at least, and where rows are reduced. Short runs are slow."""
_LEAST_TERMS = 64
"""Of a split reduction, so that the partial results are small."""
_SPLIT_SCALE = 4
"""For the same reason, a task of a split reduction has so many times the usual elements."""


class Cut(NamedTuple):
    """A space is `parts` stretches of `length` granules, and each is cut into shares of `most`."""

    parts: Dim
    length: Dim
    most: int

    @property
    def blocks(self) -> Dim:
        return ceil_div(self.length, self.most)

    @property
    def tasks(self) -> Dim:
        return self.parts * self.blocks


class Grid:
    def __init__(
        self,
        anatomy: Anatomy,
        plans: Mapping[Node, Plan],
        shapes: ValueShapes,
        greater: Callable[[Dim, Dim], Dim] = max,
    ) -> None:
        """`plans` are those of the products. `shapes` hold numbers or, with the builder's `max`, indices."""
        self.anatomy, self._plans = anatomy, plans
        shares = (
            self._product_shares(plans[anatomy.lead_product]) if anatomy.products else self._chain_shares()
        )
        self.cuts: dict[Space, Cut] = {}
        for space, most in shares.items():
            total = space.in_granules(space.total, lambda axis: axis.size_in(shapes))
            length = space.in_granules(space.aligned_to, lambda axis: axis.size_in(shapes))
            parts = 1 if space.ends_at(space.aligned_to) else total // greater(1, length)
            self.cuts[space] = Cut(parts, length, most)

    def cut_of(self, axis: Axis) -> Cut:
        assert axis.space
        return self.cuts[axis.space]

    @property
    def _operations(self) -> int:
        return sum(operations(node.kind) for node in self.anatomy.nodes)

    @property
    def granule_work(self) -> int:
        """Without products: the work of a task that has one granule of each space, for the thread pool."""
        return self.anatomy.steps.least_elements * element_work(self._operations)

    def _room(self, space: Space) -> int:
        """The most granules of a space whose held values fit in scratch."""
        steps, axes = self.anatomy.steps, self.anatomy.loops.axes
        held = [n for n in steps.held if any(a.space is space and a.role == "moving" for a in wide(axes[n]))]
        return int(MOST_HELD // max(1, sum(map(steps.room, held))))

    def _chain_shares(self) -> dict[Space, int]:
        """A task's values should stay in the first cache, and the lanes should have long runs."""
        anatomy = self.anatomy
        lane = anatomy.steps.lane_axis
        lane_space = lane.space if lane and lane.role == "moving" else None
        split_spaces = {split.space for split in anatomy.splits.values()}
        elements, held, shares = anatomy.steps.least_elements, 1, {}
        for space in sorted(anatomy.loops.spaces, key=lambda space: space is not lane_space):
            most = (
                elements_per_task(self._operations)
                * (_SPLIT_SCALE if space in split_spaces else 1)
                // elements
            )
            if lane and space is lane_space:
                most = _RUN_ACROSS if split_spaces - {space} else max(most, _LEAST_RUN)
                most = round_up(ceil_div(most, lane.scale), anatomy.lanes)
            elif space in split_spaces:
                most = max(most, _LEAST_TERMS)
            if any(axis.space is space for axis in anatomy.steps.crosswise):
                most = max(most, anatomy.lanes)
            shares[space] = _capped(space, min(most, self._room(space) // held))
            elements *= shares[space]
            if self._room(space) < MOST_HELD // 64:
                held *= shares[space]
        return shares

    def _product_shares(self, plan: Plan) -> dict[Space, int]:
        """The plan's blocks, fitted to whole granules."""
        anatomy, rows = self.anatomy, self.anatomy.rows
        if anatomy.is_transposed(anatomy.lead_product):
            columns = anatomy.branches[0].columns
            most = round_up(plan.block_columns, WIDEST_PANEL) // amount(rows.granule)
            return {rows: _capped(rows, most), columns: _capped(columns, WIDEST_PANEL)}
        most = min(round_up(plan.block_rows, plan.align_rows) // amount(rows.granule), self._room(rows))
        # Single rows keep the plan's block however few they are, since it also selects the multiplier.
        shares = {rows: _capped(rows, most) if amount(rows.granule) > 1 else max(1, most)}
        for branch in anatomy.branches:
            granule = amount(branch.columns.granule)
            most = round_up(plan.block_columns, math.lcm(granule, WIDEST_PANEL)) // granule
            shares[branch.columns] = _capped(branch.columns, most)
        return shares

    def plan_for(self, product: Node, target: Target) -> Plan:
        """A product's plan, with the rows and the columns that a task has of it."""
        anatomy, plan = self.anatomy, self._plans[product]
        own = anatomy.branch_of(product).columns
        rows, columns = (self.cuts[space].most * amount(space.granule) for space in (anatomy.rows, own))
        if own.is_whole:
            columns = amount(wide(anatomy.rows_and_columns(product)[2]))
        if anatomy.is_transposed(product):
            rows, columns = columns, rows
        elif isinstance(product.op, MatmulOp) and product.op.streams_a:
            # Its own plan is for the transposed product, which needs x in memory.
            plan = replace(plan, kernel=ProductKernel.BLOCKED, tile_rows=target.tile_height(2))
        return replace(plan, block_rows=rows, block_columns=columns)


def _capped(space: Space, most: int) -> int:
    length = space.in_granules(space.aligned_to, lambda axis: axis.size)
    return max(1, min(most, length) if isinstance(length, int) else most)
