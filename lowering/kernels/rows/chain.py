"""Kernels that go through their results a row at a time: chains of ops, and copies."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.glue import ConcatOp
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.pointwise import ElementwiseOp, RowOp
from shapewise.lowering.kernels.rows.row_body import RowBody
from shapewise.lowering.kernels.rows.work import RowSchedule, operations
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, identical, product
from shapewise.lowering.loops.views import View


def chain(
    values: Values, name: str, ops: Sequence[SwOp], outputs: Mapping[SSAValue, View], rank: int, threads: int
) -> None:
    """The outputs share their first `rank` axes, and have one more at most."""
    b, body = values.b, RowBody(values, ops)
    shapes = [values.shapes[op.output] for op in ops]
    is_flat = all(
        isinstance(op, ElementwiseOp) and _same(shape, shapes[-1]) for op, shape in zip(ops, shapes)
    )
    if is_flat:
        # Short rows would waste lanes, so axes that every operand can walk as one become one.
        inputs = {v: values[v].broadcast(shapes[-1]) for op in ops for v in op.operands if v not in body.ops}
        body.views = dict(zip([*outputs, *inputs], _merged([*outputs.values(), *inputs.values()])))
        outputs = {value: body.views[value] for value in outputs}
        shape = next(iter(outputs.values())).shape
        body.shapes.update(dict.fromkeys([*body.ops, *inputs], shape))
        rank = len(shape) - 1

    rows = next(iter(outputs.values())).shape[:rank]
    widths = [
        body.shapes[v][-1]
        for op in ops
        for v in (op.output, *op.operands[: isinstance(op, RowOp)])
        if len(body.shapes[v]) > rank
    ]
    results = [(*view.shape, 1)[rank] for view in outputs.values()]
    splits = _same(results, results[-1:] * len(results)) and not any(
        isinstance(op, RowOp | ConcatOp) for op in ops
    )
    width = results[-1] if splits else max(widths, key=lambda size: b.range(size).high, default=1)
    cost = sum(map(operations, ops))
    with _each_row(b, name, rows, width, splits, cost, threads) as (row, start, size):
        lines = {
            value: (view if len(view.shape) > rank else view.with_unit_axis(rank))[row]
            for value, view in outputs.items()
        }
        body.write(row, lines, start, size if splits else None)


def _same(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(identical, a, b))


def _merged(views: Sequence[View]) -> list[View]:
    """The views with as few axes as all of them allow, and at least one."""
    axes: list[tuple[Size, list[Size]]] = []
    for axis, size in enumerate(views[0].shape):
        strides = [view.strides[axis] for view in views]
        if identical(size, 1):
            continue
        if axes and all(identical(outer, size * inner) for outer, inner in zip(axes[-1][1], strides)):
            axes[-1] = (axes[-1][0] * size, strides)
        else:
            axes.append((size, strides))
    axes = axes or [(1, [1 for _ in views])]
    shape = tuple(size for size, _ in axes)
    return [replace(view, shape=shape, strides=tuple(s[i] for _, s in axes)) for i, view in enumerate(views)]


@contextmanager
def _each_row(
    b: Builder, name: str, rows: Sequence[Size], width: Size, splits: bool, cost: float, threads: int
) -> Iterator[tuple[list[Size], Size, Size]]:
    """A kernel. Gives a row's coordinates, and the first column and the size of the task's share of it."""
    schedule, count = RowSchedule.of(b.range(width).high, splits, cost), product(rows)
    grid = (ceil_div(count, schedule.height), ceil_div(width, schedule.span) if splits else 1)
    work = b.min(count, schedule.height) * b.min(width, schedule.span) * schedule.element_work
    with b.parallel(name, grid, threads, work) as (row_block, column_block):
        first, start = row_block * schedule.height, column_block * schedule.span
        with b.loop(first, b.min(first + schedule.height, count)) as row:
            yield b.unravel(row, rows), start, b.min(schedule.span, width - start)


def copy(b: Builder, source: View | None, out: View, kernel: str = "copy") -> None:
    """Without a source, it writes zeros."""
    out, read = _merged([out, source or out])
    with _each_row(b, kernel, out.shape[:-1], out.shape[-1], True, 0, 1) as (row, start, size):
        for at, lanes in b.tiles(size, b.lanes):
            out[row].store(start + at, read[row].raw(start + at, lanes if source else 0), lanes)
