"""Recurrences. A step is traced among the other ops. What depends on its arguments then moves into a scan."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from shapewise.dialects.constants import is_constant
from shapewise.dialects.elements import BOOL, F64, U8, computed_in
from shapewise.dialects.errors import error_at
from shapewise.dialects.fusion import YieldOp
from shapewise.dialects.glue import AssertOp, GatherOp, ReshapeOp
from shapewise.dialects.options import to_attribute
from shapewise.dialects.panels import panels_of
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.scan import LONGEST, STEP_OPS, ScanOp
from shapewise.graph.constants import tensor_type
from shapewise.graph.pointwise import astype, elementwise
from shapewise.graph.precision import may_be_large
from shapewise.graph.reductions import terms
from shapewise.graph.shapes import axes_of, full, made_by, moveaxis, reshape
from shapewise.graph.tensor import RULES, Tensor, implements

_SHORT = 256
Step = Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]]
"""From the states and an element of each input, the next states and then the outputs."""


def scan(step: Step, states: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The last states, and then the stacked outputs."""
    graph, given, count = inputs[0].graph, [*states, *inputs], len(states)
    with graph.located():
        length = graph.sizes.same("lengths", **{f"input {n}": x.symbols[0] for n, x in enumerate(inputs)})
    shapes = [x.symbols for x in states] + [x.symbols[1:] for x in inputs]
    body = Block(arg_types=[tensor_type(x.element, shape) for x, shape in zip(given, shapes)])
    arguments, last_before = list(map(graph.tensor, body.args, shapes)), graph.block.last_op
    graph.small.update(inner.value for inner, outer in zip(arguments, given) if not may_be_large(outer))
    wanted = list(map(graph.constant, step(arguments[:count], arguments[count:])))
    yielded = wanted[:count] + [_before_joining(x) for x in wanted[count:]]
    inside = _move_dependents(last_before.next_op if last_before else graph.block.first_op, body)

    # A kernel cannot stop halfway, so the steps give their ids too, to be checked afterwards.
    gathers = [
        (graph.tensors[op.ids], graph.tensors[op.table]) for op in body.ops if isinstance(op, GatherOp)
    ]
    yielded += [ids for ids, _ in gathers]
    body.add_op(YieldOp(*(x.value for x in yielded)))
    shapes = shapes[:count] + [(length, *x.symbols) for x in yielded[count:]]
    types = [tensor_type(x.element, shape) for x, shape in zip(yielded, shapes)]
    operands = [x.value for x in given] + _isolate(body, inside)
    op = ScanOp.around(body, operands, types, states=count, inputs=len(inputs))
    if len({x.symbols for x in yielded}) > 1 or not all(isinstance(x, ElementwiseOp) for x in op.step):
        _bound_sizes(graph, op, [*states, *map(graph.tensors.get, inside)])
    results = list(map(graph.tensor, graph.append(op).results, shapes))
    for ids, (_, table) in zip(results[len(wanted) :], gathers):
        are_valid = ((ids >= -table.shape[0]) & (ids < table.shape[0])).all()
        graph.add(AssertOp, are_valid, message="an index in the step of a scan is out of range")
    for value in inside:
        del graph.tensors[value]
    stacked = [reshape(x, (x.shape[0], *y.shape)) for x, y in zip(results[count:], wanted[count:])]
    return results[:count] + stacked


def _before_joining(x: Tensor) -> Tensor:
    """An output is reshaped afterwards, since tasks cannot divide two axes that the step joins."""
    return max(x, made_by(x, ReshapeOp)[1], key=lambda x: sum(size != 1 for size in x.symbols))


def _bound_sizes(graph: Any, op: ScanOp, tensors: list[Tensor]) -> None:
    """A task may need all of a dynamic axis. A call that outgrows the bound is traced again."""
    sizes, longest = {size for x in tensors for size in x.symbols if not isinstance(size, int)}, LONGEST
    while any(graph.sizes.at_least(longest, size) is False for size in sizes):
        op.attributes["longest"] = to_attribute(longest := 2 * longest)


def _move_dependents(op: Operation | None, body: Block) -> set[SSAValue]:
    """From this op on. Returns the values of the body."""
    inside: set[SSAValue] = set(body.args)
    while op:
        following = op.next_op
        if not inside.isdisjoint(op.operands):
            if not isinstance(op, STEP_OPS) or any(panels_of(value.type) for value in op.operands):
                raise error_at(op, "the step of a scan cannot sort, attend, call or use packed weights")
            op.detach()
            body.add_op(op)
            inside.update(op.results)
        op = following
    return inside


def _isolate(body: Block, inside: set[SSAValue]) -> list[SSAValue]:
    """The body gets its own copy of each constant, and an argument for each other value. Returns those."""
    outer, own = [], {value: value for value in inside}
    for op in list(body.ops):
        for value in (value for value in op.operands if value not in own):
            if isinstance(value.owner, Operation) and is_constant(value.owner):
                body.insert_op_before(copy := value.owner.clone(), op)
                own[value] = copy.results[0]
            else:
                own[value] = body.insert_arg(value.type, len(body.args))
                outer.append(value)
        op.operands = [own[value] for value in op.operands]
    return outer


def _running(kind: str, a: Tensor, has_outputs: bool = True) -> list[Tensor]:
    """Along the first axis. A long sum is kept in f64, to bound its error. A short one has NumPy's bits."""
    if a.element is BOOL:
        return [
            astype(x, BOOL)
            for x in _running("max" if kind in ("add", "max") else "min", astype(a, U8), has_outputs)
        ]
    is_long_sum = kind == "add" and a.element.is_float and not a.graph.sizes.at_least(_SHORT, a.shape[0])
    wide = F64 if is_long_sum else computed_in(a.element)
    least, greatest = (-np.inf, np.inf) if wide.is_float else wide.limits
    first = full(a.shape[1:], {"add": -0.0, "mul": 1, "max": least, "min": greatest}[kind], wide, like=a)

    def step(states: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        total = elementwise(kind, states[0], astype(inputs[0], wide))
        return [total, astype(total, a.element)] if has_outputs else [total]

    return scan(step, [first], [a])


def _accumulate(kind: str, a: Tensor, axis: int | None = 0, dtype: Any = None) -> Tensor:
    """Without an axis, the array is flattened."""
    if axis is None or not a.ndim:
        a, axis = reshape(a, -1), 0
    a = terms(a, dtype) if kind in ("add", "mul") or dtype else a
    return moveaxis(_running(kind, moveaxis(a, axis, 0))[1], 0, axis)


@implements(np.prod)
def product(a: Tensor, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    axes, a = range(a.ndim) if axis is None else axes_of(a, axis), terms(a, dtype)
    moved = moveaxis(a, axes, range(len(axes)))
    factors = reshape(moved, (math.prod(moved.shape[: len(axes)]), *moved.shape[len(axes) :]))
    result = astype(_running("mul", factors, has_outputs=False)[0], a.element)
    return (
        reshape(result, [1 if n in axes else size for n, size in enumerate(a.shape)]) if keepdims else result
    )


RULES |= {
    np.cumsum: lambda a, axis=None, dtype=None: _accumulate("add", a, axis, dtype),
    np.cumprod: lambda a, axis=None, dtype=None: _accumulate("mul", a, axis, dtype),
    np.add.accumulate: partial(_accumulate, "add"),
    np.multiply.accumulate: partial(_accumulate, "mul"),
    np.maximum.accumulate: partial(_accumulate, "max"),
    np.minimum.accumulate: partial(_accumulate, "min"),
}
