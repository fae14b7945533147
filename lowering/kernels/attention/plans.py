"""The legal plans of attention."""

from collections.abc import Iterator

from shapewise.dialects.elements import ELEMENTS
from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.product.plans import FEW_ROWS, even_tile, tilings
from shapewise.machine.target import Target

_KEY_BLOCK = 96
_BLOCKS_PER_SUM = 512  # more key blocks than this, added in turn, could round worse than --check allows
_STREAMED_KEY_BYTES = (
    4096  # decoding alternates between keys and values this often, so that both streams keep flowing
)


def attention_plans(problem: Problem, target: Target, threads: int) -> Iterator[Plan]:
    sizes = problem.sizes
    rows = max(1, sizes["heads"] // sizes["kv_heads"] * sizes["queries"])
    keys = sizes["keys"]
    for vectors in range(1, 4 if target.registers <= 16 else 5):
        tile = vectors * target.lanes
        for tiles in (1, 4):
            if tile * tiles < rows + tile or tile * tiles == target.lanes:
                yield Plan(
                    True,
                    1,
                    "queries",
                    tile,
                    tile * tiles,
                    _KEY_BLOCK * (1 if keys <= _KEY_BLOCK * _BLOCKS_PER_SUM else 4),
                )
    if rows <= FEW_ROWS:
        tile = even_tile(rows, target.registers // 4)
        key_bytes = sizes["head_size"] * ELEMENTS[problem.types["k"]].size
        block = min(64, round_up(ceil_div(_STREAMED_KEY_BYTES, key_bytes), target.lanes))
        least = next((n for n in (1, 16) if keys <= n * block * _BLOCKS_PER_SUM), 256)
        for splits in sorted({least, max(least, threads)}):
            yield Plan(
                True, 1, "head", tile, min(round_up(rows, tile), 4 * tile), block, splits, pad=target.lanes
            )
    if problem.op == Kind.ATTENTION:
        yield from tilings(False, rows, target, [256], [256])
