"""The tiles of one kernel: its tasks and, after a split reduction, the merges and what follows them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from xdsl.ir import SSAValue

from shapewise.dialects.plan import Plan
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Formula, Index, greatest, least, product, unravel
from shapewise.lowering.fusion.anatomy import Anatomy
from shapewise.lowering.fusion.axes import Space
from shapewise.lowering.fusion.body import Body, Point, pointwise
from shapewise.lowering.fusion.grid import Grid
from shapewise.lowering.fusion.nodes import Node, operations
from shapewise.lowering.fusion.products import Products
from shapewise.lowering.fusion.task import Share, Task
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.copying import merged
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.kernels import Kernels, formula, formulas

Views = dict[Node, View]


def tile_kernel(
    values: Values,
    name: str,
    anatomy: Anatomy,
    given: Views,
    outputs: Views,
    plans: Mapping[Node, Plan],
    threads: int,
) -> None:
    """`given` are inputs that are no values of the function, and `plans` those of the products."""
    b, t = values.b, Kernels(values.b)
    body = Body(t, values, anatomy.everything, given)
    if anatomy.is_flat and _flat(body, name, anatomy, outputs, threads):
        return
    grid, partials = Grid(anatomy, plans, _Sizes(values), greatest), {}
    for node, axis in anatomy.splits.items():
        blocks = Grid(anatomy, plans, values.shapes, b.max).cut_of(axis).blocks
        partials[node] = temporary(b, (blocks, *node.shape_in(values.shapes)), node.element)

    def numbered(task: Task, space: Space, number: Index) -> Task:
        cut = grid.cuts[space]
        part, block = unravel(number, (cut.parts, cut.blocks))
        own = {
            node: partial(_part, t.memory(view), block)
            for node, view in partials.items()
            if anatomy.splits[node].space is space
        }
        return task.given(space, Share(part * cut.length, block * cut.most, cut.length, cut.most), own)

    task = Task(t, values, anatomy, given)
    task.outputs = {node: outputs[node] for node in anatomy.stored if node not in partials}
    if anatomy.products:
        Products(task, grid, threads).emit(numbered)
    else:
        granules = product(least(cut.length, cut.most) for cut in grid.cuts.values())
        sizes = dict(zip("ij", (grid.cuts[space].tasks for space in grid.cuts)))
        with t.grid(name, sizes, threads, granules * min(grid.granule_work, 2**20)) as numbers:
            for space, number in zip(grid.cuts, numbers):
                task = numbered(task, space, number)
            task.run([step for steps in anatomy.steps.of.values() for step in steps])

    results = {n: outputs.get(n) or temporary(b, n.shape_in(values.shapes), n.element) for n in partials}
    for node in anatomy.splits:
        _merge(t, node, partials[node], results[node], threads)
    if anatomy.tail:
        tile_kernel(values, "finish", anatomy.tail, given | results, outputs, {}, threads)


class _Sizes(dict[SSAValue, Point]):
    """The shapes of a function's values, as formulas."""

    def __init__(self, values: Values) -> None:
        self._shapes = values.shapes

    def __missing__(self, value: SSAValue) -> Point:
        return formulas(self._shapes[value])


def _part(partials: Formula, block: Index, point: Point) -> Formula:
    return partials[block, *point]


def _flat(body: Body, name: str, anatomy: Anatomy, outputs: Views, threads: int) -> bool:
    """Pointwise ops of one shape need no rows, unless an operand keeps short ones apart."""
    t, b, nodes = body.t, body.values.b, anatomy.nodes
    operands = dict.fromkeys(operand for node in nodes for operand in node.operands if operand not in nodes)
    inputs = [node for node in operands if node.kind != "constant"]
    views = [outputs[node] for node in anatomy.outputs]
    views += [body.view(node).broadcast(nodes[0].shape_in(body.values.shapes)) for node in inputs]
    *rows, width = merged(views)[0].shape
    if rows and b.range(width).high <= b.lanes // 2:
        return False
    with t.flat_grid(name, views, sum(operations(node.kind) for node in nodes), threads) as (views, point):
        tiles = {node: t.constant(node.number, node.element) for node in operands if node not in inputs}
        for node, view in zip(inputs, views[len(anatomy.outputs) :]):
            tiles[node] = t.read(view, point, node.name)
        for node in nodes:
            tiles[node] = pointwise(t, node, [tiles[operand] for operand in node.operands])
        for node, view in zip(anatomy.outputs, views):
            t.write(tiles[node], view, point)
    return True


def _merge(t: Kernels, node: Node, partials: View, result: View, threads: int) -> None:
    """Joins the tasks' partial results, in order."""
    tasks = partials.shape[0]
    cost = min(t.b.range(tasks).high, 1024)
    with t.flat_grid("merge", [result, partials[0]], cost, threads) as ((out, first), point):
        task = t.range("task", 0, formula(tasks))
        t.order.insert(0, "task")
        stack = replace(first, shape=(tasks, *first.shape), strides=(partials.strides[0], *first.strides))
        part = t.load(t.memory(stack)[task, *point]).to(node.element)
        t.store(t.reduce(node.kind.removeprefix("reduce_"), part, task, lazy=True), t.memory(out)[point])


def epilogue(
    values: Values, nodes: Sequence[Node], outputs: Views, t: Kernels, tile: Tile, point: Point
) -> None:
    """Stores what is computed from a tile of attention's result, which lies at that point."""
    body = Body(t, values, nodes, {})
    (anchor,) = [node for node in nodes if node.kind == "other"]
    body.held[anchor] = lambda _: tile.to(anchor.element)
    for node, view in outputs.items():
        t.store(body.get(node, point), t.memory(view)[point])
