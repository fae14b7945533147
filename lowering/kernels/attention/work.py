"""Counting the work of attention plans. The counts follow the schedule that the emitters follow."""

from dataclasses import replace

from shapewise.dialects.elements import ELEMENTS
from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.attention.describe import heads_of
from shapewise.lowering.kernels.attention.schedule import (
    Schedule,
    head_schedule,
    queries_schedule,
    streamed_keys,
)
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.product.tiling import Order
from shapewise.lowering.kernels.product.work import dense_work
from shapewise.lowering.kernels.work import Work, slots, softmax_work
from shapewise.lowering.loops.contract import even_tiles
from shapewise.machine.target import Target


class _Attention:
    """Its `heads` are groups of query heads, and their `rows` all the queries of one."""

    def __init__(self, problem: Problem, group: int) -> None:
        sizes, self.problem, self.group = problem.sizes, problem, group
        self.heads, self.rows = sizes["batch"] * sizes["heads"] // group, group * sizes["queries"]
        self.keys, self.head_size, self.value_size = sizes["keys"], sizes["head_size"], sizes["value_size"]
        self.channels = self.head_size + self.value_size
        self.element = heads_of(problem).element

    def vectors(self, lanes: int) -> int:
        return int(ceil_div(self.head_size, lanes) + ceil_div(self.value_size, lanes))

    def keys_of_tile(self, rows: int) -> float:
        """A tile visits the keys that any of its queries sees."""
        before, after = self.problem.options.get("window", (-1, -1))
        edges = (before >= 0) + (after >= 0 or "causal" in self.problem.options)
        queries = ceil_div(min(rows, self.rows), self.group)
        return min(self.keys, self.problem.visible_keys + edges * (queries - 1) / 2)

    def fused(self, target: Target, schedule: Schedule, tasks: int, splits: int, computed: float) -> Work:
        task_rows = schedule.tiles * schedule.tile_rows
        head_bytes = self.problem.visible_keys * self.channels * self.element.size
        reads = (
            self.heads * ceil_div(self.rows, task_rows)
            - self.problem.sizes["batch"] * self.problem.sizes["kv_heads"]
        )
        sizes, query_bytes = self.problem.sizes, ELEMENTS[self.problem.types["q"]].size
        key_bytes = sizes["batch"] * sizes["kv_heads"] * self.keys * self.element.size
        return Work(
            tasks=tasks * splits,
            task_size=self.keys * task_rows * self.channels / splits,
            footprint=(self.heads * self.rows * query_bytes + key_bytes) * self.channels,
            rereads=max(0, reads) * head_bytes * min(1, head_bytes / target.l2_bytes),
            useful=self.problem.flops / 2,
            computed=computed,
        )


def attention_work(problem: Problem, target: Target, plan: Plan) -> list[Work]:
    heads = heads_of(problem)
    padded = {name: round_up(problem.sizes[name], plan.pad) for name in ("head_size", "value_size")}
    if (
        problem.op == Kind.ATTENTION
        and (wider := replace(problem, sizes={**problem.sizes, **padded})) != problem
    ):
        kernels = attention_work(wider, target, plan)
        for work in kernels:
            work.useful *= problem.flops / max(1, wider.flops)
        copying = Work(1, 0, problem.bytes + wider.bytes).add(move=wider.bytes / 2 / target.lanes, kernel=6)
        return [copying, *kernels]
    if not plan.fused:
        return _unfused(_Attention(problem, heads.group), target, plan)
    resolve, count = (
        (queries_schedule, _by_queries) if plan.kernel == "queries" else (head_schedule, _by_head)
    )
    schedule = resolve(heads, target, plan)
    return [count(_Attention(problem, schedule.group), target, schedule)]


def _by_queries(a: _Attention, target: Target, schedule: Schedule) -> Work:
    lanes, width, height = target.lanes, schedule.tile_rows, schedule.tile_keys
    vectors, tiles = width // lanes, a.heads * ceil_div(a.rows, width)
    keys = a.keys_of_tile(width)
    score_tiles = ceil_div(a.keys, height) if keys == a.keys else keys / height + 0.5
    passes = 1 + ("mask" in a.problem.types) + len(a.problem.options.keys() & {"softcap", "score_mod"})

    tasks = a.heads * ceil_div(a.rows, schedule.tiles * width)
    work = a.fused(
        target, schedule, tasks, 1, tiles * width * (score_tiles * height * a.head_size + keys * a.value_size)
    )
    work.overlaps = schedule.tiles == 1  # only a lone tile prefetches its keys
    work.add(multiply=tiles * score_tiles * a.head_size * slots(height, vectors))
    for start, stop, size in even_tiles(a.value_size, height, 1):
        work.add(multiply=tiles * keys * (stop - start) / size * slots(size, vectors))
    return work.add(
        tile=tiles * (score_tiles + ceil_div(keys, schedule.block) * ceil_div(a.value_size, height)),
        score=tiles * keys * vectors * passes,
        broadcast=tiles * keys * a.channels,
        fetch=tasks * keys * a.vectors(lanes),
        transpose=tiles * width * a.vectors(lanes),
        move=tiles * score_tiles * height * vectors * schedule.ways * (schedule.ways > 1),
        stage=tasks * keys * a.vectors(lanes) * schedule.is_staged,
    )


def _by_head(a: _Attention, target: Target, schedule: Schedule) -> Work:
    splits = schedule.splits_for(a.keys)
    keys, vectors = max(1, a.keys_of_tile(schedule.tile_rows)), a.vectors(target.lanes)
    tiles, batch = a.heads * ceil_div(a.rows, schedule.tile_rows), a.problem.sizes["batch"]
    rows, blocks = tiles * schedule.tile_rows, ceil_div(keys / splits, schedule.block) * splits
    tasks = batch * ceil_div(tiles // max(1, batch), schedule.tiles)
    work = a.fused(target, schedule, tasks, splits, rows * keys * vectors * target.lanes)
    work.overlaps = schedule.block <= streamed_keys(heads_of(a.problem), target)
    return work.add(
        multiply=rows * keys * vectors,
        load=tiles * keys * vectors,
        lane_sum=rows * keys,
        score=rows * ceil_div(keys, target.lanes),
        row_block=rows * blocks,
        move=rows * vectors * (blocks / 2 + 2 * splits),
        kernel=splits > 1,
    )


def _unfused(a: _Attention, target: Target, plan: Plan) -> list[Work]:
    kernels = [
        dense_work(a.heads, a.rows, a.keys, a.head_size, Order.ALONG_K, a.element, target, plan),
        softmax_work(a.heads * a.rows, a.keys, target),
        dense_work(a.heads, a.rows, a.value_size, a.keys, Order.ALONG_N, a.element, target, plan),
    ]
    for work in kernels:
        work.useful *= a.problem.visible_keys / max(1, a.keys)
    return kernels
