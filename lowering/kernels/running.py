"""The kernels that run through a row in order: scans, whose tiles lowering/fusion builds, and sorting.

A sort packs each value and its position into one 64-bit key. No two keys are equal, so any network is stable.
"""

import math

from shapewise.dialects.elements import F32, I32, I64, U32, Element, element_of
from shapewise.dialects.glue import AssertOp
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import KERNELS, Plan
from shapewise.dialects.pointwise import ArgsortOp, ReduceOp
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.scan import ScanOp
from shapewise.lowering.fusion.nodes import operations
from shapewise.lowering.fusion.scan_axes import StepAxes, rows_per_task
from shapewise.lowering.kernels.family import Family, OpRules, ValueShapes, types_of
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.values import Values, memory_order
from shapewise.lowering.kernels.work import Work
from shapewise.lowering.loops.buffers import scratch, temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View
from shapewise.machine.target import Target

_FEW = 128
"""Up to this many of the least keys are kept in order while the row is read. For more, it is merge sorted."""
_AFTER_ALL = 2**63 - 1
_STEP_LATENCY = 16
"""The operations that could run while a step waits for the last one's state."""
_ELEMENT_WORK = 256
"""What an element of a sort costs, in the multiply-adds that the thread pool counts in."""


def _argsort(values: Values, op: ArgsortOp, plan: Plan) -> None:
    b, source, out = values.b, values[op.source], values.define(op.result)
    *grid, length = source.shape
    wanted = out.shape[-1]
    is_few = isinstance(wanted, int) and wanted <= _FEW
    kept = ceil_div(wanted if is_few else length, b.lanes) * b.lanes
    halves = None if is_few else temporary(b, (*grid, 2, kept), I64)

    def keys_at(row: View, at: Size) -> Vec:
        order = _in_order(row.raw(at, length - at), element_of(op.source))
        positions = b.lane_numbers(I64) + at
        keys = (~order if op.descending else order).to(I64) << 32 | positions
        return (positions < length).where(keys, _AFTER_ALL)

    with b.parallel("argsort", grid, plan.threads, length * _ELEMENT_WORK) as point:
        if halves is None:
            ordered = scratch(b, "least", max(kept, b.lanes), element=I64)
            with b.loop(0, ordered.shape[0], b.lanes) as at:
                ordered.store(at, b.splat(_AFTER_ALL, I64))
            with b.loop(0, length, b.lanes) as at:
                _insert(b, keys_at(source[point], at), ordered, max(wanted, 1))
        else:
            with b.loop(0, length, b.lanes) as at:
                halves[point][0].store(at, _sorted(keys_at(source[point], at)))
            ordered = _merge_sort(b, halves[point])
        for at, count in b.tiles(wanted, b.lanes):
            out[point].store(at, ordered.raw(at) & 0xFFFFFFFF, count)


def _in_order(raw: Vec, element: Element) -> Vec:
    """An i32 that compares as the value does. The two zeros are equal, and so are all NaNs."""
    if not element.is_float:
        return raw.to(I32) ^ -(2**31) if element is U32 else raw.to(I32)
    bits = raw.to(F32).bits_as(I32)
    size = bits & 0x7FFFFFFF
    return (size > 0x7F800000).where(0x7FFFFFFF, (bits < 0).where(0 - size, size))


def _exchanged(keys: Vec, pattern: int) -> Vec:
    """Each lane meets the one whose number differs by the bits of `pattern`. The lower takes the lesser."""
    lanes = range(keys.lanes)
    others = keys.shuffle([lane ^ pattern for lane in lanes])
    picks = [lane if lane < lane ^ pattern else keys.lanes + lane for lane in lanes]
    return keys.min(others).shuffle(picks, keys.max(others))


def _untangled(keys: Vec, size: int) -> Vec:
    """Sorts each group of `size` lanes, if it is bitonic: it rises and then falls."""
    return keys if size == 1 else _untangled(_exchanged(keys, size // 2), size // 2)


def _sorted(keys: Vec) -> Vec:
    for half in (2**power for power in range(keys.lanes.bit_length() - 1)):
        keys = _untangled(_exchanged(keys, 2 * half - 1), half)
    return keys


def _merged(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """The lesser and the greater half of two sorted vectors, sorted."""
    backwards = b.shuffle(range(b.lanes)[::-1])
    return _untangled(a.min(backwards), a.lanes), _untangled(a.max(backwards), a.lanes)


def _insert(b: Builder, keys: Vec, ordered: View, wanted: Size) -> None:
    with b.when((keys < ordered.raw_splat(wanted - 1)).any()):
        rest = Variable(_sorted(keys))
        with b.loop(0, ordered.shape[0], b.lanes) as at:
            lesser, rest.value = _merged(ordered.raw(at), rest.value)
            ordered.store(at, lesser)


def _merge_sort(b: Builder, halves: View) -> View:
    """Each pass merges pairs of runs from one half into the other. At first each vector is a run."""
    total, state = halves.shape[1], scratch(b, "state", 3, element=I64)
    run, side, cursor = (state.after(index) for index in range(3))
    run.store_index(0, b.lanes)
    side.store_index(0, 0)
    with b.loop(0, 31):
        size, now = b.max(b.min(run.load_index(0), total), b.lanes), b.clamp(side.load_index(0), 0, 1)
        with b.when(size < total):
            with b.loop(0, total, 2 * size) as start:
                middle, end = b.min(start + size, total), b.min(start + 2 * size, total)
                _merge(b, halves[now], halves[1 - now], (start, middle, end), cursor)
            run.store_index(0, 2 * size)
            side.store_index(0, 1 - now)
    return halves[b.clamp(side.load_index(0), 0, 1)]


def _merge(b: Builder, source: View, into: View, bounds: tuple[Size, Size, Size], cursor: View) -> None:
    """A vector at a time, from the run whose next key is less. `cursor` is the place in the left run."""
    start, middle, end = bounds
    rest = Variable(source.raw(start))
    cursor.store_index(0, start + b.lanes)
    with b.loop(start + b.lanes, end, b.lanes) as at:
        left = b.clamp(cursor.load_index(0), start, middle)
        right = middle + at - left
        left_key, right_key = (source.load_index(b.min(place, end - 1)) for place in (left, right))
        takes_left = (right >= end) | ((left < middle) & (left_key <= right_key))
        lesser, rest.value = _merged(rest.value, source.raw(b.select(takes_left, left, right)))
        into.store(at - b.lanes, lesser)
        cursor.store_index(0, b.select(takes_left, left + b.lanes, left))
    into.store(end - b.lanes, rest.value)


def _describe(op: ArgsortOp, shapes: ValueShapes) -> Problem:
    *rows, columns = shapes[op.source]
    return Problem(Kind.ARGSORT, {"rows": math.prod(rows), "columns": columns}, types_of(op))


def _describe_scan(op: ScanOp, shapes: ValueShapes) -> Problem:
    """A step is a column, and an element of the largest state a row. `operations` are a whole step's."""
    axes, first = StepAxes(op, shapes), op.given[op.states]
    sizes = {
        "rows": math.prod(shapes[value][n] for value, n in axes.largest),
        "columns": shapes[first][0],
    }
    options = {
        "operations": _operations(op, shapes),
        "independent": math.prod(shapes[value][n] for value, n in axes.independent),
        "along_time": memory_order(first)[0] == 0,
        "bytes": sum(math.prod(shapes[x]) * element_of(x).size for x in (*op.given, *op.results)),
    }
    return Problem(Kind.SCAN, sizes, types_of(op), options)


def _operations(scan: ScanOp, shapes: ValueShapes) -> int:
    total = 0
    for op in scan.step:
        elements = math.prod(shapes[op.source if isinstance(op, ReduceOp) else op.output])
        if isinstance(op, ScanOp):
            total += _operations(op, shapes) * shapes[op.given[op.states]][0]
        elif isinstance(op, MatmulOp):
            total += elements * shapes[op.a][-1]
        else:
            total += elements * operations(getattr(op, "kind", op.name.removeprefix("sw.")))
    return total


def _describe_assert(op: AssertOp, shapes: ValueShapes) -> Problem:
    return Problem(Kind.ELEMENTWISE, {"rows": 1, "columns": 1}, types_of(op))


def _assert(values: Values, op: AssertOp, plan: Plan) -> None:
    """It is no kernel, but it too keeps its place among them."""
    values.views[op.result] = condition = values[op.condition]
    values.b.check(
        condition.with_unit_axis(0).load_index(0) > 0, f"{op.name}: {op.message}".replace("{}", "{ }")
    )


def _work(problem: Problem, target: Target, plan: Plan) -> list[Work]:
    rows, columns = problem.sizes["rows"], problem.sizes["columns"]
    if problem.op is Kind.SCAN:
        independent = problem.options["independent"]
        width = rows_per_task(independent, target.lanes) if problem.options["along_time"] else target.lanes
        tasks = max(1, ceil_div(independent, width))
        step = max(problem.options["operations"] / tasks / max(1, min(rows, width)), _STEP_LATENCY)
        return [
            Work(tasks, columns * step * target.lanes, problem.bytes).add(multiply=tasks * columns * step)
        ]
    task_size = columns * _ELEMENT_WORK
    return [Work(rows, task_size, problem.bytes).add(multiply=rows * task_size / target.lanes)]


RUNNING = Family(
    kinds=(Kind.SCAN, Kind.ARGSORT),
    ops={
        ScanOp: OpRules(_describe_scan),
        ArgsortOp: OpRules(_describe, _argsort),
        AssertOp: OpRules(_describe_assert, _assert),
    },
    kernels=lambda problem, fused: KERNELS,
    plans=lambda problem, target, threads: [Plan(False, 1, "rowwise")],
    work=_work,
)
