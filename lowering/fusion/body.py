"""Building the tiles of nodes on demand.

Asking for a node at some indices asks for its operands at the indices that those come from, down to what lies
in memory or in scratch. So views leave no op: `y[1:] + y[:-1]` at `%i` builds y at `%i + 1` and at `%i`.
"""

from collections.abc import Callable, Collection, Sequence

from shapewise.dialects.glue import IotaOp, SliceOp, TransposeOp
from shapewise.dialects.pointwise import FUNCTIONS, SoftmaxOp
from shapewise.dialects.sizes import is_one
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Index, clamp, ravel, select
from shapewise.lowering.fusion.axes import Axes, Axis, reshape_groups
from shapewise.lowering.fusion.nodes import REDUCTIONS, Node
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.kernels import Kernels, formula, formulas

Point = tuple[Index, ...]
"""An index for each axis of a node."""
Reader = Callable[[Point], Tile]


def pointwise(t: Kernels, node: Node, operands: Sequence[Tile]) -> Tile:
    is_weight = node.kind == "exp" and isinstance(node.op, SoftmaxOp)
    return t.map(node.kind, *operands, element=node.element, softmax=is_weight).named(node.name)


class Body:
    def __init__(self, t: Kernels, values: Values, nodes: Collection[Node], views: dict[Node, View]) -> None:
        """Of the nodes, those in `views` are read from there. Any other is one of the function's values."""
        self.t, self.values, self.nodes, self.views = t, values, nodes, views
        self.held: dict[Node, Reader] = {}
        self.known: dict[tuple[Node, Point], Tile] = {}

    def shape(self, node: Node) -> Point:
        return formulas(node.shape_in(self.values.shapes))

    def view(self, node: Node) -> View:
        assert node.value
        return self.views.get(node) or self.values[node.value]

    def axes_read(self, node: Node | None, place: int, operand: Node) -> Axes:
        """The loops that an operand of a node varies along or, without that node, its own."""
        return (None,) * len(operand.shape)

    def in_whole(self, axis: Axis | None, index: Index) -> Index:
        """An index in the whole of an axis, from one in a task's range of it."""
        return index

    def in_memory(self, axes: Axes, point: Point) -> Point:
        return tuple(map(self.in_whole, axes, point))

    def get(self, node: Node, point: Point, axes: Axes | None = None) -> Tile:
        """A node that is not the kernel's own has `axes` only where it is read."""
        axes = self.axes_read(None, 0, node) if axes is None else axes
        point = tuple(0 if is_one(size) else index for size, index in zip(node.shape, point))
        is_loaded = node not in self.held and (node in self.views or node not in self.nodes)
        key = node, self.in_memory(axes, point) if is_loaded else point
        if key not in self.known:
            if node.kind == "constant":
                self.known[key] = self.t.constant(node.number, node.element)
            elif is_loaded:
                self.known[key] = self.load(node, key[1])
            elif node in self.held:
                self.known[key] = self.held[node](point)
            else:
                self.known[key] = self._compute(node, point, axes)
        return self.known[key]

    def load(self, node: Node, point: Point) -> Tile:
        return self.t.load(self.t.broadcast(self.view(node), point), node.name)

    def operand(self, node: Node, place: int, point: Point) -> Tile:
        return self.get(node.operands[place], point, self.axes_read(node, place, node.operands[place]))

    def _compute(self, node: Node, point: Point, axes: Axes) -> Tile:
        t = self.t
        if node.kind in REDUCTIONS:
            (length,) = self.shape(node.operands[0])[-1:]
            terms = t.range("term", 0, length)
            term = self.operand(node, 0, (*point[:-1], terms)).to(node.element)
            return t.reduce(node.kind.removeprefix("reduce_"), term, terms, node.name, lazy=True)
        if node.kind == "gather":
            return self._gather(node, self.in_memory(axes, point))
        if isinstance(node.op, IotaOp):
            first = formula(node.op.first([self.values.shapes[value] for value in node.op.operands]))
            return t.indices(first + self.in_memory(axes, point)[0], node.element, node.name)
        places = range(len(node.operands))
        operands = [self.operand(node, place, self._sources(node, place, point, axes)) for place in places]
        return pointwise(t, node, operands) if node.kind in FUNCTIONS else operands[0]

    def _sources(self, node: Node, place: int, point: Point, axes: Axes) -> Point:
        """The point of an operand that this point of a node is computed from."""
        operand = node.operands[place]
        theirs, sizes = self.axes_read(node, place, operand), self.shape(operand)
        if isinstance(node.op, TransposeOp):
            return tuple(point[node.op.permutation.index(own)] for own in range(len(point)))
        if node.kind == "reshape":
            return self._before_reshape(node, point, axes, theirs)
        added = len(node.shape) - len(operand.shape)
        linked = zip(point[added:], axes[added:], theirs)
        point = tuple(at if own is other else self.in_whole(own, at) for at, own, other in linked)
        if isinstance(node.op, SliceOp):
            return tuple(
                first + at * step for first, at, step in zip(node.op.start(sizes), point, node.op.spacing)
            )
        # A dynamic size may turn out to be 1.
        broadcast = zip(point, sizes, operand.shape, node.shape[added:])
        return tuple(
            at if own == whole else at * select(size <= 1, 0, 1) for at, size, own, whole in broadcast
        )

    def _before_reshape(self, node: Node, point: Point, axes: Axes, theirs: Axes) -> Point:
        """Axes that it joins lie row-major in scratch, so the last of them takes the whole index."""
        sizes = self.shape(node)
        source: list[Index] = [0] * len(theirs)
        for old, new in reshape_groups(node.operands[0].shape, node.shape):
            old = [place for place in old if not _is_outer(theirs[place])]
            new = [place for place in new if not _is_outer(axes[place])]
            if old:
                source[old[-1]] = ravel([point[place] for place in new], [sizes[place] for place in new])
        return tuple(source)

    def _gather(self, node: Node, point: Point) -> Tile:
        t, (table, ids) = self.t, map(self.view, node.operands)
        rank, rows = len(ids.shape), formula(table.shape[0])
        # The guard has checked the id; the clamp lets range analysis know.
        given = t.index("id", clamp(t.broadcast(ids, point[:rank]), -rows, rows - 1))
        return t.load(t.memory(table)[select(given < 0, given + rows, given), *point[rank:]], node.name)


def _is_outer(axis: Axis | None) -> bool:
    return axis is not None and axis.role == "outer"
