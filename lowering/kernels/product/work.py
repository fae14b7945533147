"""Counting the work of product plans. Each count mirrors a loop nest in lowering/kernels."""

from dataclasses import dataclass, replace

from shapewise.dialects.elements import ELEMENTS
from shapewise.dialects.panels import MAX_BLOCK, ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.work import Work, elementwise_work, slots
from shapewise.machine.target import Target

_STREAM_COLUMNS = 256  # weights that lie along N lose half their bandwidth in runs this short
_ROWS_TO_HIDE_DECODING = 8  # weights are decoded on other ports, while the rows are multiplied
_LATE_BYTES = 32768  # what could have been read while a task waits for its first, unprefetched, weights


@dataclass(frozen=True)
class Product:
    batch: int
    m: int
    n: int
    k: int
    weights: str
    """"packed", or which way they lie in the caller's memory: "along_k" or "along_n"."""
    weight_bytes: float
    bits: int = 32
    block: int = MAX_BLOCK
    """The inputs between two scalings."""
    int8_activations: bool = False


def product_work(problem: Problem, target: Target, plan: Plan) -> list[Work]:
    s, options = problem.sizes, problem.options
    product = Product(
        *(s["batch"], s["m"], s["n"], s["k"], options["weights"], problem.weight_bytes),
        bits=ELEMENTS[problem.types["w"]].bits,
        block=min(options.get("group_size", MAX_BLOCK), MAX_BLOCK),
        int8_activations=options.get("activations") == "int8",
    )
    if problem.op == Kind.GROUPED_MATMUL:
        return [_experts(product, s["experts"], target, plan)]
    kernels = []
    if problem.op == Kind.QMATMUL and not plan.fused:
        weights, width = product.n * product.k, target.panel_width
        dequantize = Work(
            ceil_div(product.n, width),
            8 * width * product.k,
            weights * (8 + product.weight_bytes),
            overlaps=False,
        )
        kernels.append(dequantize.add(stage=weights / target.lanes))
        product = Product(product.batch, product.m, product.n, product.k, "packed", 4)
    kernels.append(multiply_work(product, target, plan))
    rows = product.batch * product.m
    if options.get("separate_bias") and not plan.fused:
        kernels.append(elementwise_work(rows, product.n, target))
    elif options.get("separate_bias") or "bias" in problem.types:
        kernels[-1].add(move=rows * ceil_div(product.n, target.lanes), row=rows)
    return kernels


def _experts(product: Product, experts: int, target: Target, plan: Plan) -> Work:
    """The ids are not known when planning, so the rows are taken to be spread evenly."""
    used = max(1, min(experts, product.m))
    rows, task_size = max(1, ceil_div(product.m, used)), product.k * plan.block_columns * plan.block_rows
    if plan.kernel == "adaptive" and rows <= 4:
        plan = replace(plan, kernel="direct", tile_rows=rows)
    return replace(multiply_work(replace(product, batch=used, m=rows), target, plan), task_size=task_size)


def _row_tiles(rows: int, height: int) -> list[tuple[int, int]]:
    """(count, height) of the tiles that cover the rows."""
    step, (whole, rest) = max(2, height // 3), divmod(rows, height)
    return [(whole, height), (rest > 0, height - (height - rest) // step * step)]


def multiply_work(p: Product, target: Target, plan: Plan) -> Work:
    lanes, k = target.lanes, p.k
    row_blocks, column_blocks = ceil_div(p.m, plan.block_rows), ceil_div(p.n, plan.block_columns)
    tiles = _row_tiles(round_up(p.m, plan.align_rows), plan.tile_rows)
    rows, passes = sum(count * height for count, height in tiles), sum(count for count, _ in tiles)
    is_dotted = plan.kernel == "direct" and p.weights == "along_k"
    vectors = p.batch * (ceil_div(p.n, lanes) if is_dotted else 2 * ceil_div(p.n, target.panel_width))
    x_vectors, weight_bytes = p.batch * rows * k / lanes, p.n * k * p.weight_bytes

    work = Work(
        tasks=p.batch * row_blocks * column_blocks,
        task_size=k * min(plan.block_columns, p.n) * max(4, min(plan.block_rows, p.m)),
        footprint=p.batch * (weight_bytes + 4 * p.m * (k + p.n)),
        rereads=p.batch * weight_bytes * max(0, row_blocks - 1) * (weight_bytes > target.l2_bytes),
        useful=p.batch * p.m * p.n * k,
        computed=rows * vectors * lanes * k,
        fill=p.n / (column_blocks * plan.block_columns) if column_blocks > 1 else 1,
    )
    if p.weights == "along_n" and plan.block_columns < p.n:
        work.rereads += p.batch * weight_bytes * _STREAM_COLUMNS / plan.block_columns
    work.add(move=2 * rows * vectors, row=p.batch * p.m * column_blocks)

    if plan.kernel != "direct":
        is_read_in_place = p.weights == "packed" and p.bits == 32
        entry = "transpose" if p.weights == "along_k" else "fetch" if is_read_in_place else "stage"
        work.counts[entry] += row_blocks * vectors * k
        work.add(move=row_blocks * vectors * k / 2 * (p.bits == 4))  # splitting bytes in two
        work.add(broadcast=rows * vectors / 2 * k)
        work.add(multiply=sum(count * slots(height, 2) for count, height in tiles) * vectors / 2 * k)
        return work.add(tile=passes * vectors / 2 * ceil_div(k, MAX_BLOCK), stage=x_vectors * column_blocks)
    work.rereads += work.tasks * _LATE_BYTES
    if is_dotted:
        steps = vectors * round_up(k, lanes)
        return work.add(
            multiply=rows * steps, load=passes * steps, lane_sum=p.batch * rows * p.n, tile=passes * vectors
        )
    if p.int8_activations:
        quads, is_split = vectors * k / 4, p.bits == 8 and target.byte_dot in ("pairs", "none")
        work.add(byte_dot=rows * quads * (1 + is_split), decode=passes * quads)
        return work.add(move=2 * rows * vectors * k / p.block, score=x_vectors, kernel=1)
    if p.bits <= 8:
        work.add(decode=max(0, passes - rows / _ROWS_TO_HIDE_DECODING) * vectors * k)
    else:
        work.add(load=passes * vectors * k)
    block = p.block if p.weights == "packed" else 8
    return work.add(multiply=rows * vectors * k, move=rows * vectors * k / block + x_vectors * column_blocks)
