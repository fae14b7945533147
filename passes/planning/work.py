"""Counting what a plan does, kernel by kernel. Each count mirrors a loop nest in lowering/kernels."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shapewise.dialects.elements import ELEMENTS
from shapewise.dialects.panels import MAX_BLOCK, ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.dialects.target import SUMS_IN_FLIGHT, Target
from shapewise.passes.planning.problem import Problem


@dataclass
class Kernel:
    tasks: int
    task_size: float
    """What the kernel tells the thread pool of one task: its multiply-adds, roughly."""
    counts: dict[str, float]
    """How often it does each thing that cost.py has a price for."""
    traffic: float
    """The bytes that it moves, counting each time that they leave the cache."""
    footprint: float
    """The distinct bytes among them."""
    useful: float = 0
    computed: float = 0
    """Multiply-adds without and with padding."""


def kernels_of(problem: Problem, target: Target, plan: Plan) -> list[Kernel]:
    sizes = problem.sizes
    if problem.is_attention:
        if plan.fused:
            return [(_by_queries if plan.kernel == "queries" else _by_head)(problem, target, plan)]
        return _unfused_attention(problem, target, plan)
    if not problem.is_product:
        return [_rowwise(sizes["rows"], sizes["columns"], target, is_softmax=problem.op == "softmax")]
    shape = _Shape.of(problem)
    if problem.op == "grouped_matmul":
        return [_experts(shape, sizes["experts"], target, plan)]
    kernels = []
    if problem.op == "qmatmul" and not plan.fused:
        vectors = shape.n * shape.k / target.lanes
        size = shape.n * shape.k * (4 + shape.weight_bytes)
        panels = ceil_div(shape.n, target.panel_width)
        kernels.append(
            Kernel(panels, 8 * target.panel_width * shape.k, {"stage_weight": vectors}, 2 * size, size)
        )
        shape = _Shape(shape.batch, shape.m, shape.n, shape.k, "packed", 4)
    kernels.append(_product(shape, target, plan))
    if problem.options.get("separate_bias") and not plan.fused:
        kernels.append(_rowwise(shape.batch * shape.m, shape.n, target, is_softmax=False))
    return kernels


def _slots(rows: float, vectors: float) -> float:
    """The multiply-add slots that one step of a register tile takes: a small tile waits on latency or loads."""
    return max(rows * vectors, rows + vectors, SUMS_IN_FLIGHT)


def _by_queries(problem: Problem, target: Target, plan: Plan) -> Kernel:
    s, lanes = problem.sizes, target.lanes
    heads, group = s["batch"] * s["kv_heads"], s["heads"] // s["kv_heads"]
    rows, channels = group * s["queries"], s["head_size"] + s["value_size"]
    vectors, tiles = ceil_div(plan.tile_rows, lanes), heads * ceil_div(rows, plan.tile_rows)
    height, tasks = min(8, target.tile_height(vectors)), heads * ceil_div(rows, plan.block_rows)
    keys = min(s["keys"], problem.visible_keys + min(plan.tile_rows, rows) / max(1, group) / 2)
    blocks, passes = ceil_div(keys, plan.block_columns), ceil_div(s["value_size"], height)
    score_tiles = max(keys / height, ceil_div(min(keys, plan.block_columns), height))
    counts = {
        "multiply": tiles * score_tiles * s["head_size"] * _slots(height, vectors)
        + tiles * keys * passes * _slots(s["value_size"] / passes, vectors),
        "tile": tiles * (score_tiles + blocks * passes),
        "score": tiles
        * keys
        * vectors
        * (1 + ("mask" in problem.types) + bool(problem.options.get("softcap"))),
        "transpose": tiles
        * vectors
        * lanes
        * (ceil_div(s["head_size"], lanes) + ceil_div(s["value_size"], lanes)),
        "move": tasks * keys * channels / lanes * (problem.types["k"] != "f32"),
        "task": tasks,
    }
    return _attention(problem, target, plan, tasks, counts, tiles * vectors * lanes * keys * channels)


def _by_head(problem: Problem, target: Target, plan: Plan) -> Kernel:
    s, lanes, height = problem.sizes, target.lanes, plan.tile_rows
    splits = max(1, min(plan.splits, s["keys"] // 64))
    heads, rows = s["batch"] * s["kv_heads"], s["heads"] // s["kv_heads"] * s["queries"]
    tiles, tasks = heads * ceil_div(rows, height), heads * ceil_div(rows, plan.block_rows) * splits
    vectors = ceil_div(s["head_size"], lanes) + ceil_div(s["value_size"], lanes)
    keys = max(1, problem.visible_keys)
    blocks = ceil_div(keys / splits, plan.block_columns) * splits
    counts = {
        "multiply": tiles * keys * vectors * height,
        "load": tiles * keys * vectors,
        "lane_sum": tiles * height * round_up(keys, lanes),
        "row_block": tiles * height * blocks,
        "move": tiles * height * vectors * (blocks / 2 + 2 * splits),
        "task": tasks,
        "kernel": splits > 1,
    }
    return _attention(problem, target, plan, tasks, counts, tiles * height * keys * vectors * lanes)


def _attention(
    problem: Problem, target: Target, plan: Plan, tasks: int, counts: dict[str, Any], computed: float
) -> Kernel:
    s = problem.sizes
    channels = s["head_size"] + s["value_size"]
    size = s["keys"] * plan.block_rows * channels / plan.splits
    return Kernel(tasks, size, counts, problem.bytes, problem.bytes, problem.flops / 2, computed)


def _unfused_attention(problem: Problem, target: Target, plan: Plan) -> list[Kernel]:
    s, size = problem.sizes, ELEMENTS[problem.types["k"]].size
    heads, rows = s["batch"] * s["kv_heads"], s["heads"] // s["kv_heads"] * s["queries"]
    kernels = [
        _product(_Shape(heads, rows, s["keys"], s["head_size"], "along_k", size), target, plan),
        _rowwise(heads * rows, s["keys"], target, is_softmax=True),
        _product(_Shape(heads, rows, s["value_size"], s["keys"], "along_n", size), target, plan),
    ]
    for kernel in kernels:
        kernel.footprint = problem.bytes + 8 * heads * rows * s["keys"]
        kernel.useful *= problem.visible_keys / max(1, s["keys"])
    return kernels


def _rowwise(rows: int, columns: int, target: Target, *, is_softmax: bool) -> Kernel:
    vectors, size = rows * ceil_div(columns, target.lanes), 8 * rows * columns
    if is_softmax:
        return Kernel(
            rows, 32 * columns, {"score": vectors, "move": 2 * vectors, "row_block": 2 * rows}, size, size
        )
    return Kernel(ceil_div(rows * columns, 8192), 65536, {"move": 2 * vectors}, size, size)


@dataclass(frozen=True)
class _Shape:
    batch: int
    m: int
    n: int
    k: int
    weights: str
    weight_bytes: float
    bits: int = 32
    block: int = field(default=MAX_BLOCK)
    """The inputs between two scalings."""
    int8_activations: bool = False

    @classmethod
    def of(cls, problem: Problem) -> "_Shape":
        options, sizes = problem.options, [problem.sizes[name] for name in ("batch", "m", "n", "k")]
        bits, block = ELEMENTS[problem.types["w"]].bits, min(options.get("group_size", MAX_BLOCK), MAX_BLOCK)
        return cls(
            *sizes,
            options["weights"],
            problem.weight_bytes,
            bits,
            block,
            options.get("activations") == "int8",
        )  # type: ignore[call-arg, arg-type]


def _row_tiles(rows: int, height: int) -> Iterator[tuple[int, int]]:
    """(count, height) of the tiles that cover the rows."""
    step = max(2, height // 3)
    yield rows // height, height
    if rest := rows % height:
        yield 1, height - (height - rest) // step * step


def _product(shape: _Shape, target: Target, plan: Plan) -> Kernel:
    lanes, batch, k = target.lanes, shape.batch, shape.k
    row_blocks, column_blocks = ceil_div(shape.m, plan.block_rows), ceil_div(shape.n, plan.block_columns)
    tiles = list(_row_tiles(round_up(shape.m, plan.align_rows), plan.tile_rows))
    rows, passes = sum(count * height for count, height in tiles), sum(count for count, _ in tiles)
    is_dotted = plan.kernel == "direct" and shape.weights == "along_k"
    vectors = ceil_div(shape.n, lanes) if is_dotted else 2 * ceil_div(shape.n, target.panel_width)
    counts: Counter[str] = Counter()
    add: Any = counts.update

    if plan.kernel != "direct":
        staging = "transpose" if shape.weights == "along_k" else "stage_weight"
        add({staging: row_blocks * vectors * k * (shape.weights != "packed" or shape.bits != 32)})
        add({"multiply": sum(count * _slots(height, 2) for count, height in tiles) * vectors / 2 * k})
        add({"tile": passes * vectors / 2 * ceil_div(k, MAX_BLOCK), "move": rows * column_blocks * k / lanes})
    elif is_dotted:
        steps = vectors * round_up(k, lanes)
        add(
            {
                "multiply": rows * steps,
                "load": passes * steps,
                "lane_sum": rows * shape.n,
                "tile": passes * vectors,
            }
        )
    elif shape.int8_activations:
        quads = vectors * k / 4
        add(
            {
                "byte_dot": rows * quads * (1 + (shape.bits == 8 and target.byte_dot == "pairs")),
                "decode": passes * quads,
            }
        )
        add({"move": rows * vectors * k / shape.block * 2, "score": shape.m * k / lanes, "kernel": 1})
    else:
        block = shape.block if shape.weights == "packed" else 8
        add({"multiply": rows * vectors * k, "decode" if shape.bits < 32 else "load": passes * vectors * k})
        add({"move": rows * vectors * k / block + rows * column_blocks * k / lanes})
    add({"move": 2 * rows * vectors, "task": row_blocks * column_blocks, "row": shape.m * column_blocks})

    weights, activations = shape.n * k * shape.weight_bytes, 4 * shape.m * (k + shape.n)
    rereads = row_blocks if weights > target.l2_bytes else 1
    # Short runs of weights that lie along N waste the prefetchers' reach.
    scatter = 1 + 256 / min(plan.block_columns, shape.n) * (
        shape.weights == "along_n" and plan.block_columns < shape.n
    )
    return Kernel(
        batch * row_blocks * column_blocks,
        k * min(plan.block_columns, shape.n) * max(4, min(plan.block_rows, shape.m)),
        {name: batch * count for name, count in counts.items()},
        batch * (weights * rereads * scatter + activations),
        batch * (weights + activations),
        batch * shape.m * shape.n * k,
        batch * rows * vectors * lanes * k,
    )


def _experts(shape: _Shape, experts: int, target: Target, plan: Plan) -> Kernel:
    """The ids are not known when planning, so the rows are taken to be spread evenly."""
    used = max(1, min(experts, shape.m))
    rows = ceil_div(shape.m, used)
    if plan.kernel == "adaptive" and rows <= 4:
        plan = Plan(True, plan.threads, "direct", max(1, rows), max(1, rows), plan.block_columns)
    each = _Shape(used, rows, shape.n, shape.k, shape.weights, shape.weight_bytes, shape.bits, shape.block)
    kernel = _product(each, target, plan)
    kernel.task_size = shape.k * plan.block_columns * plan.block_rows
    return kernel
