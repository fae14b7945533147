"""Which axes of a kernel's values run in step, and which of them its tasks can divide among themselves.

Axes that run in step are unified into one loop, by union-find. The loops lie in two kinds of `Space`, or
flattened iteration space: the kernel's rows, and its columns. A task takes a range of each, its *share*, and
every value then needs only the same share of its operands.

Take `(x @ w).reshape(n, 3, 64)`. Its 192 columns are one space, with three axes. An axis's *unit* is its
stride in the space, and its *extent* is that times its size. Its *role* says what a task has of it:

    axis      size  unit  extent   role                   role if RoPE follows
    column     192     1     192   moving: a range        moving
    head         3    64     192   outer: one at a time   moving
    channel     64     1      64   moving                 inner: all of it

Shares are counted in *granules*, the least that must stay together. Here that is one column; but RoPE slices
a head, so with it a granule is 64. The *period* is the least extent of a moving axis, where that wraps
around: 64, or with RoPE 192. A share is swept in *runs* that end there, so each is a box in every value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypeAlias

from shapewise.dialects.glue import ConcatOp, SliceOp, TransposeOp
from shapewise.dialects.products import QuantizeOp
from shapewise.dialects.sizes import Dim, Shape, is_one
from shapewise.lowering.fusion.nodes import REDUCTIONS, Node, nominal_size
from shapewise.lowering.kernels.family import ValueShapes
from shapewise.lowering.kernels.values import memory_order


class Axis:
    """One loop of a kernel. All the values that vary along it share it."""

    def __init__(self, node: Node, index: int) -> None:
        self.node, self.index, self.size = node, index, node.shape[index]
        self.same_as = self
        self.is_whole = False
        """Whether some op needs all of it at once."""
        self.multiple = 1
        self.depth: tuple[float, int] = (0, len(node.shape) - 1 - index)
        """The negated size of the largest input that has it, and its place in that input's `memory_order`."""
        self.space: Space | None = None
        self.unit: Extent = ()
        """The rows, or columns, that one step along it passes."""
        self.role = "inner"
        """A task has all of an "inner" axis, a range of a "moving" one, and one index of an "outer" one."""

    @property
    def root(self) -> Axis:
        while self.same_as.same_as is not self.same_as:
            self.same_as = self.same_as.same_as
        return self.same_as

    @property
    def extent(self) -> Extent:
        return (*self.unit, self)

    @property
    def scale(self) -> int:
        """The steps along a moving axis that make a granule."""
        assert self.space
        return int(amount(self.space.granule) // amount(self.unit))

    @property
    def least_size(self) -> Dim:
        """What a task has of it, if it has one granule."""
        if self.role == "moving":
            return self.scale
        return self.size if self.role == "inner" else 1

    def size_in(self, shapes: ValueShapes) -> Dim:
        return self.node.shape_in(shapes)[self.index]


Extent: TypeAlias = tuple[Axis | int, ...]
"""A number of rows or columns, as a product of sizes. It can be worked out with symbols, or at a call."""
Axes: TypeAlias = tuple[Axis | None, ...]
"""Those of a node, with None where its size is 1."""
SizeOf: TypeAlias = Callable[[Axis], Dim]


def wide(axes: Iterable[Axis | None]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if axis)


def closest_axis(array: Node, axes: Axes) -> Axis | None:
    """That along which its elements lie closest together."""
    order = memory_order(array.value) if array.value else []
    return next(filter(None, (axes[place] for place in order)), None)


def in_task(axes: Axes) -> list[tuple[int, Axis]]:
    """Those along which one task's share varies, each after its place."""
    return [(place, axis) for place, axis in enumerate(axes) if axis and axis.role != "outer"]


def amount(extent: Extent, size_of: SizeOf = lambda axis: axis.size) -> Dim:
    return math.prod(part if isinstance(part, int) else size_of(part) for part in extent)


def _divides(small: Extent, large: Extent) -> bool:
    divisor, dividend = amount(small), amount(large)
    if isinstance(dividend, int):
        return divisor == dividend or (isinstance(divisor, int) and divisor != 0 and dividend % divisor == 0)
    return bool(divisor != 0 and dividend // divisor * divisor == dividend)


@dataclass(eq=False)
class Space:
    total: Extent
    axes: list[Axis] = field(default_factory=list)
    granule: Extent = ()
    period: Extent = ()
    """A share that does not cross a multiple of this is a box in every value."""
    aligned_to: Extent = ()
    """No task's share crosses a multiple of this."""

    def in_granules(self, extent: Extent, size_of: SizeOf) -> Dim:
        if isinstance(granule := amount(self.granule), int):
            return amount(extent, size_of) // granule
        return amount(tuple(part for part in extent if part not in self.granule), size_of)

    def keep_together(self, extent: Extent) -> None:
        if not _divides(extent, self.granule):
            self.granule = extent if _divides(self.granule, extent) else self.total

    def settle(self) -> None:
        """Find the granule, the period, and each axis's role."""
        for axis in self.axes:
            if axis.is_whole:
                self.keep_together(axis.extent)
            elif axis.multiple > 1:
                self.keep_together((*axis.unit, axis.multiple))
        cuts = {self.granule, *(cut for axis in self.axes for cut in (axis.unit, axis.extent))}
        is_nested = all(_divides(a, b) or _divides(b, a) for a in cuts for b in cuts)
        is_reshaped = any(axis not in self.total for axis in self.axes)
        if not is_nested or (is_reshaped and not isinstance(amount(self.granule), int)):
            self.granule = self.total
        self.period = self.total
        for axis in self.axes:
            if self.granule is self.total or _divides(axis.extent, self.granule):
                axis.role = "inner"
            elif _divides(axis.unit, self.granule):
                axis.role = "moving"
                self.period = axis.extent if _divides(axis.extent, self.period) else self.period
            else:
                axis.role = "outer"

    def ends_at(self, extent: Extent) -> bool:
        return bool(amount(extent) == amount(self.total))

    @property
    def is_one_run(self) -> bool:
        """Whether each task's share is one box."""
        return _divides(self.aligned_to, self.period)

    def is_flattened(self, axes: Sequence[Axis]) -> bool:
        """Whether it is just these axes, in this order."""
        units = [amount(tuple(axes[index + 1 :])) for index in range(len(axes))]
        is_in_order = all(axis.space is self and amount(axis.unit) == unit for axis, unit in zip(axes, units))
        return is_in_order and self.ends_at(tuple(axes))

    def fits_in(self, extent: Extent) -> bool:
        return _divides(self.granule, extent)

    def align(self, extent: Extent) -> None:
        if _divides(extent, self.aligned_to):
            self.aligned_to = extent

    @property
    def is_whole(self) -> bool:
        return all(axis.role == "inner" for axis in self.axes)

    def first_gap(self, axes: Axes) -> Extent | None:
        """The granule that gives each element of a value one writer, or None if the present one does.

        If a value has `channel` and lacks `head`, the tasks of all three heads would write the same 64
        elements. One task must then have all 192 columns.
        """
        own = [axis for axis in axes if axis and axis.space is self and axis.role != "inner"]
        reach = self.total if self.is_whole else self.granule
        while own:
            lowest = next(axis for axis in own if all(_divides(axis.unit, other.unit) for other in own))
            if not _divides(lowest.unit, reach):
                return lowest.unit
            reach = lowest.extent
            own.remove(lowest)
        return None if amount(reach) == amount(self.total) else self.total


@dataclass(eq=False)
class Branch:
    """Products whose results meet, with the space of their columns. A chain is one branch without any."""

    products: list[Node]
    """Those that read no other product of the kernel."""
    nodes: set[Node]
    """All that depends on them."""
    columns: Space = field(init=False)


def reshape_groups(source: Shape, result: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, on both sides of a reshape, that hold equally many elements.

    From [8, 192] to [8, 3, 64], they are ([0], [0]) and ([1], [1, 2]). MLIR calls this a reassociation.
    """
    sides = [[axis for axis, size in enumerate(shape) if not is_one(size)] for shape in (source, result)]
    groups = []
    while sides[0] and sides[1]:
        i, j = _equal_prefixes([source[a] for a in sides[0]], [result[a] for a in sides[1]])
        groups.append((sides[0][:i], sides[1][:j]))
        sides = [sides[0][i:], sides[1][j:]]
    if sides[0] or sides[1]:  # sizes that only the call shows to be 1
        before = groups.pop() if groups else ([], [])
        groups.append((before[0] + sides[0], before[1] + sides[1]))
    return groups


def _equal_prefixes(old: Sequence[Dim], new: Sequence[Dim]) -> tuple[int, int]:
    """The lengths of the shortest ones that have one product, or else the whole lengths."""
    for i in range(1, len(old) + 1):
        for j in range(1, len(new) + 1):
            if math.prod(old[:i]) == math.prod(new[:j]) != 0:
                return i, j
    return len(old), len(new)


def _links(node: Node) -> Iterator[tuple[Node, dict[int, int]]]:
    """Each operand, with the node's axis for each of the operand's axes that may run in step with one."""
    rank, op = len(node.shape), node.op
    for place, operand in enumerate(node.operands):
        own = range(len(operand.shape))
        if node.kind == "transpose" and isinstance(op, TransposeOp):
            yield operand, {axis: op.permutation.index(axis) for axis in own}
        elif node.kind == "slice" and isinstance(op, SliceOp):
            yield operand, {axis: axis for axis in own if op.corner[axis] == 0 and op.spacing[axis] == 1}
        elif node.kind == "reshape":
            groups = reshape_groups(operand.shape, node.shape)
            yield operand, {old[0]: new[0] for old, new in groups if len(old) == len(new) == 1}
        elif node.kind == "concat" and isinstance(op, ConcatOp):
            yield operand, {axis: axis for axis in own if axis != op.axis}
        elif node.kind == "gather":
            shift = rank - len(own) if place == 0 else 0
            yield operand, {axis: axis + shift for axis in own if place == 1 or axis > 0}
        elif node.kind in (*REDUCTIONS, "product"):
            yield operand, {axis: axis for axis in own[:-1]}
        else:
            yield operand, {axis: axis + rank - len(own) for axis in own}


class Loops:
    """The axes of each node, and the spaces that they lie in."""

    def __init__(
        self, nodes: Sequence[Node], group_of: Callable[[Node], object], shares_inputs: bool
    ) -> None:
        """With `shares_inputs`, ops that read one input run in step along its axes."""
        self.axes: dict[Node, Axes] = {}
        self.reads: dict[Node, list[tuple[Node, Axes]]] = {}
        """For each node, the axes at which it reads each operand."""
        self.spaces: list[Space] = []
        self._inputs: dict[object, Axes] = {}
        self._reshapes: list[tuple[Sequence[Axis], Sequence[Axis]]] = []
        self._group_of, self._shares_inputs = group_of, shares_inputs
        self._all: list[Axis] = []
        for node in nodes:
            self._visit(node)

    def source_axes(self, node: Node) -> Axes:
        return self.reads[node][0][1]

    def reduced_axis(self, reduction: Node) -> Axis | None:
        return self.source_axes(reduction)[-1]

    def _new_axes(self, node: Node) -> Axes:
        axes = tuple(None if is_one(size) else Axis(node, index) for index, size in enumerate(node.shape))
        self._all += filter(None, axes)
        return axes

    def _input_axes(self, node: Node, user: Node) -> Axes:
        if node.kind == "transpose" and isinstance(node.op, TransposeOp):
            source = self._input_axes(node.operands[0], user)
            return tuple(source[axis] for axis in node.op.permutation)
        key = (node, self._group_of(user) if self._shares_inputs else object())
        if key not in self._inputs:
            axes = self._inputs[key] = self._new_axes(node)
            order = [axes[index] for index in memory_order(node.value)] if node.value else []
            for depth, axis in enumerate(filter(None, order)):
                axis.depth = (-nominal_size(node.shape), depth)
        return self._inputs[key]

    def _visit(self, node: Node) -> None:
        axes = self.axes[node] = self._new_axes(node)
        self.reads[node] = []
        for operand, links in _links(node):
            theirs = self.axes[operand] if operand in self.axes else self._input_axes(operand, node)
            if node.kind == "product" and operand not in self.axes:
                theirs = (*theirs[:-1], None)  # it reads whole rows from memory, whoever else tiles them
            self.reads[node].append((operand, theirs))
            for index, axis in enumerate(theirs):
                own = axes[links[index]] if index in links else None
                if axis and own and (axis.size == own.size or node.kind == "concat"):
                    self.unite(axis, own)
                elif axis and node.kind != "reshape" and not (node.kind in REDUCTIONS and index not in links):
                    axis.is_whole = True
            if node.kind == "reshape":
                for old, new in reshape_groups(operand.shape, node.shape):
                    self._reshapes.append((wide(theirs[i] for i in old), wide(axes[i] for i in new)))
        if node.kind == "product":
            for depth, axis in enumerate(filter(None, reversed(axes))):
                axis.depth = (-math.inf, depth)
        if isinstance(node.op, ConcatOp) and (joined := axes[node.op.axis]):
            joined.is_whole = True
        if isinstance(node.op, QuantizeOp) and (row := axes[-1]):
            row.multiple, row.is_whole = node.op.layout.block, node.op.layout.padded_depth != row.size

    @staticmethod
    def unite(a: Axis, b: Axis) -> None:
        b.root.same_as = a.root

    def resolve(self) -> bool:
        """Make united axes one object. Returns whether every node's axes are still distinct."""
        for axis in self._all:
            root = axis.root
            root.is_whole, root.depth = root.is_whole or axis.is_whole, min(root.depth, axis.depth)
            root.multiple = math.lcm(root.multiple, axis.multiple)

        def roots(axes: Iterable[Axis | None]) -> Axes:
            return tuple(axis and axis.root for axis in axes)

        self.axes = {node: roots(axes) for node, axes in self.axes.items()}
        self.reads = {n: [(x, roots(axes)) for x, axes in reads] for n, reads in self.reads.items()}
        self._reshapes = [([a.root for a in old], [a.root for a in new]) for old, new in self._reshapes]
        everything = [*self.axes.values(), *(axes for reads in self.reads.values() for _, axes in reads)]
        return all(len(wide(axes)) == len(set(wide(axes))) for axes in everything)

    def add_space(self, axes: Axes) -> Space:
        """Of these axes, flattened."""
        space = Space(wide(axes))
        self.spaces.append(space)
        self.place(axes, space, ())
        return space

    def place(self, axes: Sequence[Axis | None], space: Space, unit: Extent) -> None:
        for axis in filter(None, reversed(axes)):
            if not axis.space:
                axis.space, axis.unit = space, unit
                space.axes.append(axis)
            elif axis.space is not space or amount(axis.unit) != amount(unit):
                space.granule, axis.space.granule = space.total, axis.space.total
            unit = (*unit, axis)

    def follow_reshapes(self) -> None:
        """A reshape carries a space on if it only splits or joins neighbours in it."""
        pending = [(old, new) for old, new in self._reshapes if old != new]
        while ready := [pair for pair in pending if any(axis.space for axis in (*pair[0], *pair[1]))]:
            for pair in ready:
                pending.remove(pair)
                known, other = pair if pair[0] and all(axis.space for axis in pair[0]) else pair[::-1]
                is_run = all(
                    major.space is minor.space and amount(major.unit) == amount(minor.extent)
                    for major, minor in pairwise(known)
                )
                sizes = [amount(tuple(side)) for side in pair]
                if known and is_run and (space := known[-1].space) and sizes[0] == sizes[1]:
                    self.place(other, space, known[-1].unit)
                else:
                    for axis in (*known, *other):
                        axis.is_whole = True
