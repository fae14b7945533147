"""Emitting one kernel: its tasks and, after a split reduction, the merges and what follows them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from shapewise.dialects.elements import F32
from shapewise.dialects.plan import Plan
from shapewise.lowering.fusion.anatomy import Anatomy
from shapewise.lowering.fusion.axes import Space
from shapewise.lowering.fusion.body import Body, Lanes, apply, monoid, read
from shapewise.lowering.fusion.grid import Grid
from shapewise.lowering.fusion.nodes import Node, operations
from shapewise.lowering.fusion.products import Products
from shapewise.lowering.fusion.splits import Split
from shapewise.lowering.fusion.sweeps import run_steps
from shapewise.lowering.fusion.task import Share, Task
from shapewise.lowering.kernels.ports import Sink, line_through
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops import elementary
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.copying import each_vector, merged
from shapewise.lowering.loops.indices import Size, product
from shapewise.lowering.loops.pointwise import compute, literal, narrow, widen
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View

Views = dict[Node, View]


def lower_kernel(
    values: Values,
    name: str,
    anatomy: Anatomy,
    given: Views,
    outputs: Views,
    plans: Mapping[Node, Plan],
    threads: int,
) -> None:
    """`given` are inputs that are no values of the function, and `plans` those of the products."""
    b, body = values.b, Body(values, anatomy.everything, given)
    if anatomy.is_flat and _lower_flat(body, name, anatomy, outputs, threads):
        return
    grid, partials = Grid(anatomy, plans, values.shapes, b.max), {}
    for node, split in anatomy.splits.items():
        partials[node] = temporary(b, (grid.cuts[split.space].blocks, *body.shape(node)), node.element)

    def numbered(task: Task, space: Space, number: Size) -> Task:
        cut = grid.cuts[space]
        part, block = b.unravel(number, (cut.parts, cut.blocks))
        share = Share(
            part * cut.length + block * cut.most, b.min(cut.most, cut.length - block * cut.most), cut.most
        )
        own = {node: view[block] for node, view in partials.items() if anatomy.splits[node].space is space}
        return task.given(space, share, own)

    task = Task(
        values, anatomy, given, {node: outputs[node] for node in anatomy.stored if node not in partials}
    )
    if anatomy.products:
        Products(task, grid, threads).emit(numbered)
    else:
        work = product(b.min(cut.length, cut.most) for cut in grid.cuts.values()) * min(
            grid.granule_work, 2**20
        )
        with b.parallel(name, [cut.tasks for cut in grid.cuts.values()], threads, work) as numbers:
            for space, number in zip(grid.cuts, numbers):
                task = numbered(task, space, number)
            run_steps(task, [step for steps in anatomy.steps.of.values() for step in steps])

    results = {node: outputs.get(node) or temporary(b, body.shape(node), node.element) for node in partials}
    for node, split in anatomy.splits.items():
        _merge(body, node, split, partials, results, threads)
    if anatomy.tail:
        lower_kernel(values, "finish", anatomy.tail, given | results, outputs, {}, threads)


def _lower_flat(body: Body, name: str, anatomy: Anatomy, outputs: Views, threads: int) -> bool:
    """Pointwise ops of one shape need no rows, unless an operand keeps short ones apart."""
    b, nodes = body.b, anatomy.nodes
    operands = dict.fromkeys(operand for node in nodes for operand in node.operands if operand not in nodes)
    inputs = [node for node in operands if node.kind != "constant"]
    views = [outputs[node] for node in anatomy.outputs]
    views += [body.view(node).broadcast(body.shape(nodes[0])) for node in inputs]
    *rows, width = merged(views)[0].shape
    if rows and b.range(width).high <= b.lanes // 2:
        return False
    for lines, count in each_vector(b, name, views, sum(operations(node.kind) for node in nodes), threads):
        vectors = {node: literal(b, node.number, node.element) for node in operands if node not in inputs}
        for node, line in zip(inputs, lines[len(anatomy.outputs) :]):
            vectors[node] = widen(read(line, Lanes((0,), 0, count)), node.element)
        for node in nodes:
            vectors[node] = apply(node, [vectors[operand] for operand in node.operands])
        for node, line in zip(anatomy.outputs, lines):
            line.store(0, narrow(vectors[node], node.element), count)
    return True


def _merge(body: Body, node: Node, split: Split, partials: Views, results: Views, threads: int) -> None:
    """Join the tasks' partial results, in order. A maximum that they depend on is joined already."""
    b, top = body.b, split.top or node
    tasks = partials[node].shape[0]
    views = [results[node], results[top], partials[node][0], partials[top][0]]
    cost = operations("exp" if split.top else "add") * min(b.range(tasks).high, 1024)
    for (out, true_top, *firsts), count in each_vector(b, "merge", views, cost, threads):
        neutral, combine = monoid(b, node)
        total = Variable(neutral)
        with b.loop(0, tasks) as task:
            lines = [replace(line, offset=line.offset + task * partials[node].strides[0]) for line in firsts]
            part = widen(lines[0].raw(0, count), node.element)
            if split.top:
                own_top, whole_top = (widen(line.raw(0, count), top.element) for line in (lines[1], true_top))
                part = _corrected(body, split, part, own_top, whole_top)
            total.value = combine(total.value, part)
        out.store(0, narrow(total.value, node.element), count)


def _corrected(body: Body, split: Split, part: Vec, own_top: Vec, true_top: Vec) -> Vec:
    if not split.fill:
        # A task that has only -inf has summed NaNs, and counts for nothing.
        factor = elementary.softmax_exp(own_top - true_top)
        return factor.equals(0).where(0, part * factor)
    fill = body.get(split.fill, Lanes((0,) * len(split.fill.shape), None, 1), {})
    if split.is_mirrored:
        fill = compute("not", [fill], split.fill.element, split.fill.element)
    return (own_top.equals(true_top) | ~own_top.equals(own_top)).where(part, fill)


class WithEpilogue(Values):
    """What the emitter of attention is given: the function's values, with a sink that computes more."""

    def __init__(self, values: Values, nodes: Sequence[Node], outputs: Views) -> None:
        vars(self).update(vars(values))
        self._nodes, self._outputs = nodes, outputs

    def sink(self, result: SSAValue) -> Sink:
        body = Body(self, self._nodes, {})
        (anchor,) = [node for node in self._nodes if node.kind == "other"]

        def epilogue(point: Sequence[Size], axis: int, count: Size, vector: Vec) -> None:
            lanes, rounded = Lanes(tuple(point), axis, count), compute("cast", [vector], F32, anchor.element)
            known = {(anchor, body.simplest(anchor, lanes).key): rounded}
            for node, result in [(node, body.get(node, lanes, known)) for node in self._outputs]:
                line_through(self._outputs[node], point, axis).store(0, narrow(result, node.element), count)

        return Sink(self.b, self.shapes[result], None, epilogue)
