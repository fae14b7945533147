"""Lowering one kernel: an op, or the ops of a `sw.fusion`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from xdsl.ir import SSAValue

from shapewise.dialects.elements import F32
from shapewise.dialects.plan import Plan
from shapewise.lowering.fusion.anatomy import Anatomy
from shapewise.lowering.fusion.axes import Space
from shapewise.lowering.fusion.body import Body, Lanes, apply, monoid, read
from shapewise.lowering.fusion.grid import Cut, cut, shares_of
from shapewise.lowering.fusion.nodes import Node, nominal_size, operations
from shapewise.lowering.fusion.products import Products
from shapewise.lowering.fusion.splits import Split
from shapewise.lowering.fusion.steps import least_size
from shapewise.lowering.fusion.task import Share, Task
from shapewise.lowering.kernels.ports import Sink, line_through
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops import elementary
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.copying import each_vector, element_work, merged
from shapewise.lowering.loops.indices import Size, product
from shapewise.lowering.loops.pointwise import compute, literal, narrow, widen
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View


def lower_kernel(
    values: Values,
    name: str,
    anatomy: Anatomy,
    outputs: Mapping[Node, View],
    plans: Mapping[Node, Plan],
    threads: int,
    given: Mapping[Node, View] | None = None,
) -> None:
    """`plans` are those of the products. `given` has the views of inputs that are no values of the function."""
    b, given = values.b, given or {}
    if _lower_flat(Body(values, anatomy.nodes, dict(given)), name, anatomy, outputs, threads):
        return
    shares = shares_of(anatomy, plans)
    size_of = Task(values, anatomy, given, {}).size_of
    cuts = {space: cut(space, most, size_of, b.max) for space, most in shares.items()}
    partials = {
        node: temporary(b, (cuts[split.axis.space].blocks, *node.shape_in(values.shapes)), node.element)  # type: ignore[index]
        for node, split in anatomy.splits.items()
    }

    def start(numbers: dict[Space, Size]) -> Task:
        task = Task(values, anatomy, given, {})
        task.outputs = {node: outputs[node] for node in anatomy.stored if node not in partials}
        for space, number in numbers.items():
            parts, length, most = cuts[space]
            part, block = b.unravel(number, (parts, cuts[space].blocks))
            task.shares[space] = Share(part * length + block * most, b.min(most, length - block * most), most)
            task.outputs |= {
                n: view[block] for n, view in partials.items() if anatomy.splits[n].axis.space is space
            }
        return task

    if anatomy.products:
        Products(
            values, anatomy, {node: replace(plan, threads=threads) for node, plan in plans.items()}, cuts
        ).emit(start)
    else:
        with b.parallel(
            name, [c.tasks for c in cuts.values()], threads, _task_work(values, anatomy, cuts)
        ) as numbers:
            start(dict(zip(cuts, numbers))).run(
                [step for steps in anatomy.steps.of.values() for step in steps]
            )
    results = {n: outputs.get(n) or temporary(b, view.shape[1:], n.element) for n, view in partials.items()}
    for node, split in anatomy.splits.items():
        _merge(Body(values, anatomy.everything, dict(given)), node, split, partials, results, threads)
    if anatomy.tail:
        lower_kernel(values, "finish", anatomy.tail, outputs, {}, threads, {**given, **results})


def _task_work(values: Values, anatomy: Anatomy, cuts: dict[Space, Cut]) -> Size:
    b = values.b
    sweeps = anatomy.steps.sweeps
    elements = max(nominal_size(tuple(map(least_size, sweep.axes))) for sweep in sweeps) if sweeps else 1024
    cost = element_work(sum(operations(node.kind) for node in anatomy.nodes))
    return product(b.min(c.length, c.most) for c in cuts.values()) * min(elements * cost, 2**20)


def _lower_flat(body: Body, name: str, anatomy: Anatomy, outputs: Mapping[Node, View], threads: int) -> bool:
    """Pointwise ops of one shape need no rows: axes that every operand can walk as one become one."""
    b, nodes = body.b, anatomy.nodes
    if not anatomy.is_flat:
        return False
    operands = dict.fromkeys(operand for node in nodes for operand in node.operands if operand not in nodes)
    inputs = [node for node in operands if node.kind != "constant"]
    views = [
        *map(outputs.__getitem__, anatomy.outputs),
        *(body.view(x).broadcast(body.shape(nodes[0])) for x in inputs),
    ]
    *rows, width = merged(views)[0].shape
    if rows and b.range(width).high <= b.lanes // 2:
        return False
    for lines, count in each_vector(b, name, views, sum(operations(node.kind) for node in nodes), threads):
        vectors = {
            node: literal(b, node.number, node.element) for node in operands if node.kind == "constant"
        }
        for node, line in zip(inputs, lines[len(anatomy.outputs) :]):
            vectors[node] = widen(read(line, Lanes((0,), 0, count)), node.element)
        for node in nodes:
            vectors[node] = apply(node, [vectors[operand] for operand in node.operands])
        for node, line in zip(anatomy.outputs, lines):
            line.store(0, narrow(vectors[node], node.element), count)
    return True


def _merge(
    body: Body, node: Node, split: Split, partials: dict[Node, View], results: dict[Node, View], threads: int
) -> None:
    """Join the tasks' partial results, in order. Those of the maximum that it depends on are joined already."""
    b, top, parts = body.b, split.top or node, partials[node]
    views = [results[node], parts[0], results[top], partials[top][0]]
    cost = operations("exp" if split.top else "add") * min(b.range(parts.shape[0]).high, 1024)
    for (out, first, true_top, first_top), count in each_vector(b, "merge", views, cost, threads):
        neutral, combine = monoid(b, node)
        total = Variable(neutral)
        with b.loop(0, parts.shape[0]) as number:
            part, own_top = (
                widen(
                    replace(line, offset=line.offset + number * view.strides[0]).raw(0, count), owner.element
                )
                for line, view, owner in ((first, parts, node), (first_top, partials[top], top))
            )
            if split.top:
                part = _corrected(body, split, part, own_top, widen(true_top.raw(0, count), top.element))
            total.value = combine(total.value, part)
        out.store(0, narrow(total.value, node.element), count)


def _corrected(body: Body, split: Split, part: Vec, own_top: Vec, true_top: Vec) -> Vec:
    if not split.fill:
        # A task that has only -inf has summed NaNs, and counts for nothing.
        factor = elementary.exp(own_top - true_top)
        return factor.equals(0).where(0, part * factor)
    fill = body.get(split.fill, Lanes((0,) * len(split.fill.shape), None, 1), {})
    fill = compute("not", [fill], split.fill.element, split.fill.element) if split.is_mirrored else fill
    return (own_top.equals(true_top) | ~own_top.equals(own_top)).where(part, fill)


class WithEpilogue(Values):
    """What the emitter of attention is given: the function's values, with a sink that computes the epilogue."""

    def __init__(self, values: Values, nodes: Sequence[Node], outputs: Mapping[Node, View]) -> None:
        vars(self).update(vars(values))
        self._nodes, self._outputs = nodes, outputs

    def sink(self, result: SSAValue) -> Sink:
        body = Body(self, self._nodes, {})
        (anchor,) = [node for node in self._nodes if node.kind == "other"]

        def epilogue(point: Sequence[Size], axis: int, count: Size, vector: Vec) -> None:
            lanes = Lanes(tuple(point), axis, count)
            known = {
                (anchor, body.simplest(anchor, lanes).key): compute("cast", [vector], F32, anchor.element)
            }
            for node, vec in [(node, body.get(node, lanes, known)) for node in self._outputs]:
                line_through(self._outputs[node], point, axis).store(0, narrow(vec, node.element), count)

        return Sink(self.b, self.shapes[result], None, epilogue)
