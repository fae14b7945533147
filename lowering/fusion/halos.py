"""Stencils by overlapped tiles: a value that is read at several shifts is held, with a halo around its tile.

With `y = tanh(x)`, a task that writes `y[:-2] + y[1:-1] + y[2:]` from 512 to 1024 first holds y from 512 to
1026. It takes 514 `tanh`s, where computing y for each shift would take 1,536. Neighbouring tasks each compute
the halo that they share, so they never wait for each other.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import HALO, Plan
from shapewise.dialects.pointwise import FUNCTIONS
from shapewise.dialects.sizes import is_one
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Index, atom_of, least
from shapewise.dialects.tile.types import axes_of
from shapewise.lowering.fusion.anatomy import MAX_OPS
from shapewise.lowering.fusion.body import Body, Point
from shapewise.lowering.fusion.nodes import Node, operations
from shapewise.lowering.fusion.work import distinct_bytes, late_bytes
from shapewise.lowering.kernels.family import ValueShapes
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.kernels.work import Work
from shapewise.lowering.loops.copying import element_work
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.kernels import Kernels
from shapewise.machine.target import Target

Shift = tuple[int, ...]
_BLOCKS = ((16, 512), (64, 512), (16, 2048), (32, 2048))
"""The rows and the columns of a task's results that are offered."""


class Stage(NamedTuple):
    """A sweep over the results' tile, with its first corner moved by `low` and its last by `high`."""

    holds: Node | None
    low: Shift
    high: Shift


class Stencil:
    """`stages` are in order, and the last stores the results. `reads` says where each node is needed."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.nodes, self.outputs = nodes, outputs
        zero = (0,) * len(outputs[0].shape)
        self.stages = [Stage(None, zero, zero)]
        self.reads: dict[Node, set[tuple[Stage, Shift]]] = defaultdict(set)
        self.computed: dict[Node, set[tuple[Stage, Shift]]] = {}
        for node in outputs:
            self.reads[node].add((self.stages[0], zero))
        for node in reversed(nodes):
            places = self.reads[node]
            if node.kind in FUNCTIONS and len(places) > 1:
                low = tuple(map(min, zip(*(_moved(stage.low, shift) for stage, shift in places))))
                high = tuple(map(max, zip(*(_moved(stage.high, shift) for stage, shift in places))))
                self.stages.insert(0, Stage(node, low, high))
                places = {(self.stages[0], zero)}
            self.computed[node] = places
            corner = node.op.corner if node.kind == "slice" else zero
            for operand in node.operands:
                self.reads[operand] |= {(stage, _moved(shift, corner)) for stage, shift in places}

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.reads if node not in self.computed and node.kind != "constant"]

    def plans(self) -> Iterator[Plan]:
        if sum(not is_one(size) for size in self.outputs[0].shape) == 1:
            return (Plan(False, 1, HALO, block_columns=columns) for columns in (1024, 4096))
        return (Plan(False, 1, HALO, 1, rows, columns) for rows, columns in _BLOCKS)

    def blocks(self, plan: Plan) -> list[int]:
        """A task has one index of a leading axis, unless there are shifts along that."""
        shape = self.outputs[0].shape
        *leading, last = (axis for axis, size in enumerate(shape) if not is_one(size))
        blocks = [1] * len(shape)
        for axis in leading:
            is_shifted = any(stage.low[axis] != stage.high[axis] for stage in self.stages)
            blocks[axis] = plan.block_rows if is_shifted or axis == leading[-1] else 1
        blocks[last] = plan.block_columns
        return [min(block, size) if isinstance(size, int) else block for block, size in zip(blocks, shape)]


def _moved(shift: Shift, by: Shift) -> Shift:
    return tuple(a + b for a, b in zip(shift, by))


def stencil_of(nodes: Sequence[Node], outputs: Sequence[Node]) -> Stencil | None:
    """None unless they are pointwise ops and plain slices, and some value is read at several shifts."""
    shape, slices = outputs[0].shape, [node.op for node in nodes if node.kind == "slice"]
    ones = list(map(is_one, shape))
    if not slices or len(nodes) > 2 * MAX_OPS or 0 in shape or all(ones):
        return None
    is_plain = all(min(op.corner) >= 0 and set(op.spacing) == {1} for op in slices)
    is_pointwise = all(node.kind in FUNCTIONS or node.kind == "slice" for node in nodes)
    has_broadcast = any(list(map(is_one, node.shape)) != ones for node in nodes)
    if not is_plain or not is_pointwise or has_broadcast or any(node.shape != shape for node in outputs):
        return None
    inside = set(nodes)
    for node in nodes:  # a dynamic size that turns out to be 1 would broadcast
        if node.kind in FUNCTIONS and any(x in inside and x.shape != node.shape for x in node.operands):
            return None
    stencil = Stencil(nodes, outputs)
    return stencil if len(stencil.stages) > 1 else None


def tile_stencil(values: Values, stencil: Stencil, plan: Plan, outputs: dict[Node, View]) -> None:
    t = Kernels(values.b)
    body = Body(t, values, stencil.nodes, {})
    shape, blocks = body.shape(stencil.outputs[0]), stencil.blocks(plan)
    sizes = {f"i{axis}": ceil_div(size, block) for axis, (size, block) in enumerate(zip(shape, blocks))}
    work = math.prod(blocks) * element_work(sum(operations(node.kind) for node in stencil.nodes))
    with t.grid("stencil", sizes, plan.threads, min(work, 2**30)) as numbers:
        for place, (node, low, high) in enumerate(stencil.stages):
            point = [number * block + first for number, block, first in zip(numbers, blocks, low)]
            bounds = [block + last - first for block, first, last in zip(blocks, low, high)]
            spanned = [axis for axis, bound in enumerate(bounds) if bound > 1] or [len(shape) - 1]
            for axis in spanned:
                end = least(shape[axis] + high[axis], point[axis] + bounds[axis])
                if axis == spanned[-1]:  # held rows start on whole vectors
                    point[axis] = t.range("column", point[axis], end, round_up(bounds[axis], values.b.lanes))
                else:
                    point[axis] = t.range("row", point[axis], end, bounds[axis])
            t.lanes_last(*(ranges := [point[axis] for axis in spanned]))
            # Memory would idle between the first stage and the last, so other stages fetch for them.
            if node and place == 1:
                next_task = [at + blocks[axis] * (axis == spanned[-1]) for axis, at in enumerate(point)]
                _prefetch(t, map(body.view, stencil.inputs), next_task)
            if node and place == len(stencil.stages) - 2:
                _prefetch(t, outputs.values(), point)
            if node:
                tile = t.hold(body.get(node, tuple(point)), node.name)
                body.held[node] = partial(_read, tile, [a for a, r in zip(spanned, ranges) if _has(tile, r)])
        for node, view in outputs.items():
            t.store(body.get(node, tuple(point)), t.memory(view)[point])


def _prefetch(t: Kernels, views: Iterable[View], point: Sequence[Index]) -> None:
    for view in views:
        if view.is_large and len(view.shape) == len(point) and view.is_unit_stride:
            t.prefetch(t.memory(view)[point], ordered=True)


def _has(tile: Tile, index: Index) -> bool:
    """A tile lacks the axes that all its inputs are broadcast along."""
    return axes_of(atom_of(index))[0] in tile.axes


def _read(tile: Tile, axes: Sequence[int], point: Point) -> Tile:
    return tile.t.load(tile[[point[axis] for axis in axes]]) if axes else tile


class StencilCounter:
    def __init__(self, stencil: Stencil, sizes: ValueShapes, plan: Plan, target: Target) -> None:
        self.stencil, self.sizes, self.target = stencil, sizes, target
        self.shape, self.blocks = stencil.outputs[0].shape_in(sizes), stencil.blocks(plan)
        self.tasks = [ceil_div(size, block) for size, block in zip(self.shape, self.blocks)]
        self.flops = sum(operations(n.kind) * self.elements(stencil.computed[n]) for n in stencil.nodes)

    def elements(self, places: set[tuple[Stage, Shift]]) -> int:
        """Of all the tasks together, each with its halo."""
        return sum(
            math.prod(
                n + tasks * (b - a) for n, tasks, a, b in zip(self.shape, self.tasks, stage.low, stage.high)
            )
            for stage, _ in places
        )

    def held_bytes(self) -> int:
        return sum(
            math.prod(n + b - a for n, a, b in zip(self.blocks, low, high)) * node.element.size
            for node, low, high in self.stencil.stages
            if node
        )

    def launches(self) -> list[Work]:
        stencil, lanes = self.stencil, self.target.lanes
        inputs = stencil.inputs
        read, written = (distinct_bytes(nodes, self.sizes) for nodes in (inputs, stencil.outputs))
        work = Work(math.prod(self.tasks), math.prod(self.blocks) * element_work(len(stencil.nodes)), 0)
        # Only the first stage reads and only the last writes, and prefetches hide little of it.
        work.footprint = work.bytes_apart = sum(read) + sum(written)
        work.only_sweeps, work.working_set = True, 3 * max(*read, *written)
        width = next(block for block in reversed(self.blocks) if block > 1) if max(self.blocks) > 1 else 1
        work.rereads = late_bytes(sum(read), sum(written), width) if math.prod(self.blocks) > width else 0
        for stage in stencil.stages:
            elements = self.elements({(stage, stage.low)})
            rows = elements / (width + stage.high[-1] - stage.low[-1])
            work.add(row=rows, move=elements / lanes + rows)
            work.rereads += 4 * elements * max(0, 1 - self.target.l2_bytes / self.held_bytes())
        loaded = [*inputs, *(stage.holds for stage in stencil.stages if stage.holds)]
        loads = sum(self.elements(stencil.reads[node]) for node in loaded) / lanes
        return [work.add(pointwise=self.flops / lanes, load=loads)]
