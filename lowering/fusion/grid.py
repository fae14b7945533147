"""How many granules each task has, which both the emitter and the count of work follow."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan, ProductKernel
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.sizes import Dim
from shapewise.lowering.fusion.anatomy import Anatomy
from shapewise.lowering.fusion.axes import Axis, Branch, SizeOf, Space, amount
from shapewise.lowering.fusion.nodes import Node, nominal_size, operations
from shapewise.lowering.fusion.steps import MOST_HELD, Sweep, least_size
from shapewise.lowering.kernels.product.schedule import WIDEST_PANEL
from shapewise.lowering.loops.copying import elements_per_task
from shapewise.machine.target import Target

_LEAST_RUN, _RUN_ACROSS = 128, 2048
"""The elements that a task reads in a row, at least and where rows are reduced. Memory is slow in short runs."""
_LEAST_TERMS = 64
"""Of a split reduction, so that the partial results are small."""


class Cut(NamedTuple):
    """A space is `parts` runs of `length` granules, and each run is cut into shares of `most`."""

    parts: Dim
    length: Dim
    most: int

    @property
    def blocks(self) -> Dim:
        return ceil_div(self.length, self.most)

    @property
    def tasks(self) -> Dim:
        return self.parts * self.blocks


def cut(space: Space, most: int, size_of: SizeOf, at_least_one: object = max) -> Cut:
    total, length = (space.in_granules(extent, size_of) for extent in (space.total, space.aligned_to))
    parts = 1 if space.ends_at(space.aligned_to) else total // at_least_one(1, length)  # type: ignore[operator]
    return Cut(parts, length, most)


def _capped(space: Space, most: int) -> int:
    length = space.in_granules(space.aligned_to, lambda axis: axis.size)
    return max(1, min(most, length) if isinstance(length, int) else most)


def _room(anatomy: Anatomy, space: Space) -> int:
    """The most granules of a space whose held values fit in scratch."""
    axes = anatomy.loops.axes
    held = [node for node in anatomy.steps.held if any(_moves(axis, space) for axis in axes[node])]
    return int(MOST_HELD // max(1, sum(map(anatomy.steps.room, held))))


def _moves(axis: Axis | None, space: Space) -> bool:
    return bool(axis and axis.space is space and axis.role == "moving")


def lead_product(anatomy: Anatomy) -> Node:
    """The one whose plan gives a kernel its blocks: of those that come first, the one with the longest rows."""
    first = (node for branch in anatomy.branches for node in branch.products)
    return max(first, key=lambda node: nominal_size(node.shape[-1:]))


def shares_of(anatomy: Anatomy, plans: Mapping[Node, Plan]) -> dict[Space, int]:
    """The most granules of each space that a task has. `plans` are those of the products."""
    return (
        _product_shares(anatomy, plans[lead_product(anatomy)]) if anatomy.products else _chain_shares(anatomy)
    )


def _chain_shares(anatomy: Anatomy) -> dict[Space, int]:
    """A task's values should stay in the first cache, and the lanes should have long runs."""
    sweeps = anatomy.steps.sweeps
    sweeps = sweeps or [Sweep([axis for axis in anatomy.loops.axes[anatomy.outputs[0]] if axis])]
    main = max(sweeps, key=lambda sweep: nominal_size(tuple(axis.size for axis in sweep.axes)))
    elements = max(1, *(nominal_size(tuple(map(least_size, sweep.axes))) for sweep in sweeps))
    lane_space = main.axes[-1].space if main.axes and main.axes[-1].role == "moving" else None
    is_split = {split.axis.space for split in anatomy.splits.values()}
    budget = elements_per_task(sum(operations(node.kind) for node in anatomy.nodes))
    shares, held = {}, 1
    for space in sorted(anatomy.loops.spaces, key=lambda space: space is not lane_space):
        most = budget * (4 if space in is_split else 1) // elements
        if space is lane_space:
            most = _RUN_ACROSS if is_split - {space} else max(most, _LEAST_RUN)
            most = round_up(ceil_div(most, space.scale(main.axes[-1])), anatomy.lanes)
        elif space in is_split:
            most = max(most, _LEAST_TERMS)
        shares[space] = _capped(space, min(most, _room(anatomy, space) // held))
        elements *= shares[space]
        held *= shares[space] if _room(anatomy, space) < MOST_HELD // 64 else 1
    return shares


def _product_shares(anatomy: Anatomy, plan: Plan) -> dict[Space, int]:
    """The plan's blocks, fitted to whole granules."""
    rows = anatomy.rows
    if anatomy.is_transposed(anatomy.products[0]):
        columns = anatomy.branches[0].columns
        most = round_up(plan.block_columns, WIDEST_PANEL) // max(1, amount(rows.granule))
        return {rows: _capped(rows, most), columns: _capped(columns, WIDEST_PANEL)}
    most = round_up(plan.block_rows, plan.align_rows) // max(1, amount(rows.granule))
    shares = {rows: max(1, min(most, _room(anatomy, rows)))}
    if amount(rows.granule) > 1:  # otherwise the plan's block also says which multiplier to use
        shares[rows] = _capped(rows, shares[rows])
    for branch in anatomy.branches:
        granule = max(1, amount(branch.columns.granule))
        columns = round_up(plan.block_columns, math.lcm(granule, WIDEST_PANEL))
        shares[branch.columns] = _capped(branch.columns, columns // granule)
    return shares


def fitted_plan(
    anatomy: Anatomy, branch: Branch, product: Node, plan: Plan, shares: dict[Space, int], target: Target
) -> Plan:
    """A product's plan, with the rows and the columns that a task has of it."""
    rows, columns = (
        shares[space] * max(1, amount(space.granule)) for space in (anatomy.rows, branch.columns)
    )
    if branch.columns.is_whole:
        columns = max(1, amount(tuple(filter(None, anatomy.rows_and_columns(product)[2]))))
    if anatomy.is_transposed(product):
        rows, columns = columns, rows
    elif (
        isinstance(product.op, MatmulOp) and product.op.streams_a
    ):  # its own plan is for the transposed product
        plan = replace(plan, kernel=ProductKernel.BLOCKED, tile_rows=target.tile_height(2))
    return replace(plan, block_rows=rows, block_columns=columns)
