"""Counting the work of attention plans. Each count mirrors a loop nest in lowering/kernels."""

from shapewise.dialects.elements import ELEMENTS
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.product.tiling import Order
from shapewise.lowering.kernels.product.work import dense_work
from shapewise.lowering.kernels.work import Work, slots, softmax_work
from shapewise.machine.target import Target


class _Attention:
    """Its `heads` are KV heads, and their `rows` all the queries that share one."""

    def __init__(self, problem: Problem) -> None:
        sizes, self.problem = problem.sizes, problem
        self.group = max(1, sizes["heads"] // sizes["kv_heads"])
        self.heads, self.rows = sizes["batch"] * sizes["kv_heads"], self.group * sizes["queries"]
        self.keys, self.head_size, self.value_size = sizes["keys"], sizes["head_size"], sizes["value_size"]
        self.channels = self.head_size + self.value_size
        self.element_bytes = ELEMENTS[problem.types["k"]].size

    def vectors(self, lanes: int) -> int:
        return int(ceil_div(self.head_size, lanes) + ceil_div(self.value_size, lanes))

    def fused(self, target: Target, plan: Plan, splits: int, computed: float) -> Work:
        blocks = ceil_div(self.rows, plan.block_rows)
        head_bytes = self.problem.visible_keys * self.channels * self.element_bytes
        return Work(
            tasks=self.heads * blocks * splits,
            task_size=self.keys * plan.block_rows * self.channels / splits,
            footprint=self.problem.bytes,
            rereads=self.heads * max(0, blocks - 1) * head_bytes * min(1, head_bytes / target.l2_bytes),
            useful=self.problem.flops / 2,
            computed=computed,
        )


def attention_work(problem: Problem, target: Target, plan: Plan) -> list[Work]:
    if not plan.fused:
        return _unfused(_Attention(problem), target, plan)
    return [(_by_queries if plan.kernel == "queries" else _by_head)(_Attention(problem), target, plan)]


def _by_queries(a: _Attention, target: Target, plan: Plan) -> Work:
    lanes, problem = target.lanes, a.problem
    vectors, tiles = ceil_div(plan.tile_rows, lanes), a.heads * ceil_div(a.rows, plan.tile_rows)
    height = min(8, target.tile_height(vectors))
    # A tile visits the keys that any of its queries sees.
    keys = min(a.keys, problem.visible_keys + min(plan.tile_rows, a.rows) / a.group / 2)
    score_tiles = max(keys / height, ceil_div(min(keys, plan.block_columns), height))
    mix_tiles = ceil_div(a.value_size, height)
    passes = 1 + ("mask" in problem.types) + ("softcap" in problem.options)

    work = a.fused(target, plan, 1, tiles * vectors * lanes * keys * a.channels)
    work.overlaps = plan.block_rows == plan.tile_rows  # only a lone tile prefetches its keys
    work.add(multiply=tiles * score_tiles * a.head_size * slots(height, vectors))
    work.add(multiply=tiles * keys * mix_tiles * slots(a.value_size / mix_tiles, vectors))
    return work.add(
        tile=tiles * (score_tiles + ceil_div(keys, plan.block_columns) * mix_tiles),
        score=tiles * keys * vectors * passes,
        broadcast=tiles * keys * a.channels,
        fetch=work.tasks * keys * a.vectors(lanes),
        transpose=tiles * vectors * lanes * a.vectors(lanes),
        stage=work.tasks
        * keys
        * a.vectors(lanes)
        * (a.element_bytes < 4 or problem.op == Kind.CACHED_ATTENTION),
    )


def _by_head(a: _Attention, target: Target, plan: Plan) -> Work:
    splits, keys = max(1, min(plan.splits, a.keys // 64)), max(1, a.problem.visible_keys)
    tiles, vectors = a.heads * ceil_div(a.rows, plan.tile_rows), a.vectors(target.lanes)
    rows, blocks = (
        tiles * plan.tile_rows,
        ceil_div(keys / splits, max(plan.block_columns, 4 * target.lanes)) * splits,
    )
    return a.fused(target, plan, splits, rows * keys * vectors * target.lanes).add(
        multiply=rows * keys * vectors,
        load=tiles * keys * vectors,
        lane_sum=rows * keys,
        score=rows * ceil_div(keys, 4 * target.lanes) * 4,
        row_block=rows * blocks,
        move=rows * vectors * (blocks / 2 + 2 * splits),
        kernel=splits > 1,
    )


def _unfused(a: _Attention, target: Target, plan: Plan) -> list[Work]:
    element = ELEMENTS[a.problem.types["k"]]
    kernels = [
        dense_work(a.heads, a.rows, a.keys, a.head_size, Order.ALONG_K, element, target, plan),
        softmax_work(a.heads * a.rows, a.keys, target),
        dense_work(a.heads, a.rows, a.value_size, a.keys, Order.ALONG_N, element, target, plan),
    ]
    for work in kernels:
        work.useful *= a.problem.visible_keys / max(1, a.keys)
    return kernels
