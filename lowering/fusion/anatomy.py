"""Which ops can be one kernel, and how its tasks divide the work.

The fusion pass and the lowering both ask here, so a fusion that a user writes meets the same rules.

Take `x.sum(0) / n`, with x of [4096, 512]. Its axes give a space of 4096 rows and one of 512 columns. The
summed axis is long, so the sum is *split*: each task stores the sum of its own rows. The division needs the
merged sum, so it is the *tail*, a kernel of its own. With x of [64, 512], a task has all the rows.
"""

from __future__ import annotations

from collections.abc import Sequence

from shapewise.dialects.attention import HeadsOp
from shapewise.dialects.pointwise import FUNCTIONS
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp
from shapewise.dialects.scan import ScanOp
from shapewise.dialects.sizes import shape_of
from shapewise.lowering.fusion.axes import Axes, Axis, Branch, Extent, Loops, Space, amount, wide
from shapewise.lowering.fusion.nodes import REDUCTIONS, VIEWS, Node, cone, downstream, nominal_size
from shapewise.lowering.fusion.splits import splits_along
from shapewise.lowering.fusion.steps import Illegal, Steps, Untileable, is_short, require
from shapewise.lowering.kernels.product.describe import has_one_matrix

MAX_OPS = 96
"""A body is emitted a few times over, and compiling it takes time."""
_LONGEST_WHOLE = {"along a row": 16384, "along a product": 1024, "across rows": 256}
"""A longer axis of a reduction is divided among tasks, where it can be."""
_SMALL_BOX = 1024


class Anatomy:
    """`nodes` are in order, and `outputs` are those that are stored. Raises Illegal."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node], lanes: int) -> None:
        self.nodes, self.outputs, self.lanes = list(nodes), list(outputs), lanes
        self.everything = self.nodes
        """With the tail, which `nodes` loses."""
        self.products = [node for node in nodes if node.kind == "product"]
        self.splits: dict[Node, Axis] = {}
        self.branches = self._branches()
        self.loops = self._loops()
        self.rows = self._add_product_spaces() if self.products else self._add_chain_spaces()
        self.loops.follow_reshapes()
        self._divide()
        self.tail = self._tail()
        """What is computed from merged reductions, once all the tasks have ended."""
        self._check_products()
        self.steps = Steps(self.nodes, self.stored, self.loops, self.branches, lanes)

    @property
    def stored(self) -> list[Node]:
        """What the tasks write: results, and the partial results of split reductions."""
        after = downstream(self.splits, self.everything)
        return [*self.splits, *(node for node in self.outputs if node not in after)]

    @property
    def is_flat(self) -> bool:
        return all(node.kind in FUNCTIONS and node.shape == self.nodes[0].shape for node in self.nodes)

    @property
    def is_one_line(self) -> bool:
        """Whether it is flat, and so are its inputs, so that its rows run on into each other."""
        shapes = {x.shape for node in self.nodes for x in (node, *node.operands) if set(x.shape) - {1}}
        return self.is_flat and len(shapes) == 1

    @property
    def lead_product(self) -> Node:
        """The one whose plan gives the kernel its blocks: of the first ones, that with the longest rows."""
        first = (node for branch in self.branches for node in branch.products)
        return max(first, key=lambda node: nominal_size(node.shape[-1:]))

    def branch_of(self, node: Node) -> Branch:
        return next(branch for branch in self.branches if node in branch.nodes)

    def order_of(self, node: Node) -> object:
        """Equal for kernels in which a sum takes its terms in the same order. None if it is split."""
        if node not in self.nodes:
            return self.tail and self.tail.order_of(node)
        if not self.steps.is_loop(node):
            return "short"
        axis = self.loops.reduced_axis(node)
        is_along = any(node in sweep.reductions and sweep.axes[-1] is axis for sweep in self.steps.sweeps)
        return None if node in self.splits else is_along

    def is_transposed(self, product: Node) -> bool:
        """Whether its second operand is so narrow that the first plays the weights."""
        return isinstance(product.op, MatmulOp) and product.op.streams_a and not self.computes_x(product)

    def computes_x(self, product: Node) -> bool:
        return any(x in self.loops.axes for x in product.operands)

    def is_batched(self, product: Node) -> bool:
        """Whether each index of its leading axes has weights of its own, or it is transposed."""
        return isinstance(product.op, MatmulOp) and (
            self.is_transposed(product) or not has_one_matrix(product.op)
        )

    def rows_and_columns(self, product: Node) -> tuple[Axes, Axes, Axes]:
        """The axes of its result: those of the batch, that of one matrix's rows, and that of its columns."""
        axes, op = self.loops.axes[product], product.op
        has_rows, has_columns = (len(shape_of(x.type)) > 1 for x in op.operands[:2])
        end = len(axes) - has_columns
        return axes[: end - has_rows], axes[end - has_rows : end], axes[end:]

    def _branches(self) -> list[Branch]:
        branches: list[Branch] = []
        for product in self.products:
            if not any(product in branch.nodes for branch in branches):
                new = Branch([product], downstream([product], self.nodes))
                for other in [branch for branch in branches if branch.nodes & new.nodes]:
                    branches.remove(other)
                    new = Branch(other.products + new.products, other.nodes | new.nodes)
                branches.append(new)
        return branches or [Branch([], set(self.nodes))]

    def _loops(self) -> Loops:
        branch_of = {node: branch for branch in self.branches for node in branch.nodes}
        for node in reversed(self.nodes):  # what only feeds a branch counts with it
            for operand in node.operands if node in branch_of and node.kind != "product" else ():
                branch_of.setdefault(operand, branch_of[node])
        for shares_inputs in (True, False):
            loops = Loops(self.nodes, lambda node: branch_of.get(node, self.branches[0]), shares_inputs)
            if loops.resolve():
                return loops
        raise Untileable("a value would be needed along the kernel's rows and across them")

    def _add_chain_spaces(self) -> Space:
        """The rows and the columns are those of the largest value that is reduced or stored."""
        loops = self.loops
        reductions = [node for node in self.nodes if node.kind in REDUCTIONS]
        largest = [
            loops.source_axes(n) for n in reductions if not is_short(loops.reduced_axis(n), self.lanes)
        ]
        largest += [loops.axes[node] for node in self.outputs]
        root = max(map(wide, largest), key=lambda axes: nominal_size(tuple(axis.size for axis in axes)))
        self._lane_axis = min(
            reversed(root), key=lambda a: (is_short(a, self.lanes), a.depth[1]), default=None
        )
        # A task that has all of some small axes can span several indices of the next one.
        for start in range(1, len(root) - 1):
            if isinstance(size := amount(root[start:]), int) and size <= _SMALL_BOX:
                root[start].is_whole = True
        rows = loops.add_space(root[:-1])
        self.branches[0].columns = loops.add_space(root[-1:])
        return rows

    def _add_product_spaces(self) -> Space:
        self._lane_axis = None
        batch, matrix, _ = self.rows_and_columns(self.products[0])
        rows = self.loops.add_space((*batch, *matrix))
        for branch in self.branches:
            branch.columns = self.loops.add_space(self.rows_and_columns(branch.products[0])[2])
            for product in branch.products:
                batch, matrix, columns = self.rows_and_columns(product)
                require(
                    amount(wide((*batch, *matrix))) == amount(rows.total),
                    "their products have different rows",
                )
                self.loops.place((*batch, *matrix), rows, ())
                if amount(wide(columns)) == amount(branch.columns.total):
                    self.loops.place(columns, branch.columns, ())
                else:
                    branch.columns.granule = branch.columns.total
            if any(product in branch.nodes and product not in branch.products for product in self.products):
                branch.columns.granule = branch.columns.total
        return rows

    def _long_axes(self) -> list[Axis]:
        def is_long(axis: Axis) -> bool:
            if self.products and axis.space and axis.space is not self.rows:
                return _exceeds(axis, "along a product") and axis.space.ends_at(axis.extent)
            return _exceeds(axis, "along a row" if axis is self._lane_axis else "across rows")

        axes = (self.loops.reduced_axis(node) for node in self.nodes if node.kind in REDUCTIONS)
        return [axis for axis in dict.fromkeys(axes) if axis and axis.space and is_long(axis)]

    def _divide(self) -> None:
        """Tries to split all the long axes, and gives up one at a time until the rest suit their spaces."""
        long_axes = self._long_axes()
        self._split(long_axes)
        while unsuited := [axis for axis in self.splits.values() if not _is_one_stretch(axis)]:
            long_axes.remove(unsuited[0])
            self._split(long_axes)
        for axis in self.splits.values():
            assert axis.space
            axis.space.aligned_to = axis.space.period

    def _split(self, long_axes: list[Axis]) -> None:
        """Splits the reductions along them that can be, and keeps the axes of the others whole."""
        self.splits = {}
        for axis in long_axes:
            self.splits |= splits_along(axis, self.everything, self.outputs, self.loops, self.splits)
        self.nodes = cone(self.stored, self.everything)
        for node in self.nodes:
            is_unsplit = node.kind in REDUCTIONS and node not in self.splits
            if is_unsplit and (whole := self.loops.reduced_axis(node)):
                whole.is_whole = True
        self._settle_spaces()
        # Granules only grow, and at most to their whole spaces, so this ends.
        while gap := self._first_gap():
            space, granule = gap
            space.granule = granule
            self._settle_spaces()

    def _tail(self) -> Anatomy | None:
        after = downstream(self.splits, self.everything)
        later = [node for node in self.outputs if node in after and node not in self.splits]
        return Anatomy(cone(later, self.everything, stop=self.splits), later, self.lanes) if later else None

    def _settle_spaces(self) -> None:
        for space in self.loops.spaces:
            space.settle()
            space.aligned_to = space.total if self.products else space.period

    def _first_gap(self) -> tuple[Space, Extent] | None:
        """A space whose granule must grow so that each element of a result has one writer, and to what."""
        for node in self.stored:
            axes = self.loops.source_axes(node) if node in self.splits else self.loops.axes[node]
            branches = [branch for branch in self.branches if node in branch.nodes]
            require(
                branches or len(self.branches) == 1, "a value before the products is needed elsewhere too"
            )
            for space in (self.rows, (branches or self.branches)[0].columns):
                if (gap := space.first_gap(axes)) is not None:
                    return space, gap
        return None

    def _check_products(self) -> None:
        experts = {_routing(product) for product in self.products}
        require(len(experts) <= 1, "products fuse with experts only if they send each row to the same one")
        divides_rows = any(axis.space is self.rows for axis in self.splits.values())
        if any(experts) and (divides_rows or amount(self.rows.granule) != 1):
            raise Illegal("an expert has only some of the rows")
        for product in self.products:
            batch, matrix, _ = self.rows_and_columns(product)
            require(self.rows.is_flattened(wide((*batch, *matrix))), "their products have different rows")
            if self.is_transposed(product):
                require(len(self.products) == 1, "a product by a few vectors runs alone")
            if self.is_batched(product):
                require(self.rows.fits_in(wide(matrix)), "a task has rows of only one matrix")
                self.rows.align(wide(matrix))
        if self.products and not all(isinstance(amount(space.granule), int) for space in self.loops.spaces):
            raise Untileable("a task would need all of an axis whose size is dynamic")


def _is_one_stretch(axis: Axis) -> bool:
    """Whether a period of its space is just this axis, a granule to an index, so that shares divide it."""
    assert axis.space
    is_lowest = amount(axis.unit) == amount(axis.space.granule)
    return axis.role == "moving" and is_lowest and amount(axis.extent) == amount(axis.space.period)


def _exceeds(axis: Axis, way: str) -> bool:
    return not isinstance(axis.size, int) or axis.size > _LONGEST_WHOLE[way]


def _routing(product: Node) -> object:
    op = product.op
    return isinstance(op, GroupedMatmulOp) and (op.group_ids or op.row_counts, op.weight_shape[0])


def anatomy_of(nodes: Sequence[Node], outputs: Sequence[Node], lanes: int) -> Anatomy | None:
    """None for an op that has a kernel of its own, such as attention, with any epilogue. Raises Illegal."""
    require(len({node.op for node in nodes}) <= MAX_OPS, f"a kernel holds {MAX_OPS} ops at most")
    inside = set(nodes)
    for node in nodes:
        if not inside.isdisjoint(node.in_memory):
            raise Illegal(f"{node.op.name} reads that operand from memory")
    if len({node.op for node in nodes}) > 1 and any(0 in node.shape for node in nodes):
        raise Untileable("one of its values is empty")
    if not (others := [node for node in nodes if node.kind == "other"]):
        if 0 in outputs[0].shape:
            raise Untileable("its result is empty")
        return Anatomy(nodes, outputs, lanes)
    if isinstance(others[0].op, ScanOp):
        require(after_scan(nodes).keys() >= set(outputs), "an input of the scan is needed elsewhere too")
    elif len(nodes) > 1:
        _check_epilogue(others[0], nodes, outputs)
    return None


def _check_epilogue(anchor: Node, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
    """Attention hands on its results a vector at a time."""
    require(isinstance(anchor.op, HeadsOp), f"{anchor.op.name} does not fuse")
    after = downstream([anchor], nodes)
    require(after.issuperset(outputs), "an input of the epilogue is needed elsewhere too")
    for node in nodes:
        is_pointwise = node.kind in FUNCTIONS and (node not in after or node.shape == anchor.shape)
        is_input = node not in after and node.kind in ("iota", "gather", *VIEWS) and node.kind != "reshape"
        require(
            node is anchor or is_pointwise or is_input, "attention takes only pointwise ops of its own shape"
        )


def after_scan(nodes: Sequence[Node]) -> dict[Node, tuple[Node, tuple[int, ...]]]:
    """For each node that follows a scan: the result that it comes from, and the order of its axes."""
    results = [node for node in nodes if node.kind == "other"]
    require(len({node.op for node in results}) == 1, "a scan joins no other op that has a kernel of its own")
    found = {node: (node, tuple(range(len(node.shape)))) for node in results}
    for node in (node for node in nodes if node.kind != "other"):
        sources = [x for x in node.operands if x in found]
        if not sources:
            require(
                node.kind in (*FUNCTIONS, *VIEWS, "iota", "gather"), "only pointwise ops can precede a scan"
            )
        elif node.kind == "transpose":
            result, order = found[sources[0]]
            found[node] = result, tuple(order[axis] for axis in node.op.permutation)
        else:
            is_aligned = all(x.shape == node.shape and found[x] == found[sources[0]] for x in sources)
            require(
                node.kind in FUNCTIONS and is_aligned, "only pointwise ops of one result can follow a scan"
            )
            found[node] = found[sources[0]]
    return found
