"""A plan of fused attention, resolved into the loops that the emitters write and the cost model counts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shapewise.dialects.elements import F32, Element
from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.loops.contract import dot_columns
from shapewise.lowering.loops.views import CACHE_LINE
from shapewise.machine.target import Target

BLOCKS_PER_SUM = 512
"""More key blocks than this, added in turn, could round worse than --check allows."""
INVARIANT_BLOCK = 48
"""Every tile of scores divides it, so both kernels can step by it."""
_MAX_STREAMED_KEYS = 64
_KEYS_PER_SPLIT = 64  # fewer are not worth a task of their own
_MAX_VECTORS = 4
MAX_BROADCASTS = 8  # more rows than this run out of address registers


@dataclass(frozen=True)
class Heads:
    """What is known of attention's operands before a call."""

    group: int
    """How many query heads share a KV head."""
    head_size: int
    value_size: int
    element: Element
    """Of the keys and values."""
    is_dense: bool
    """Whether the keys of a head follow each other in memory, and likewise its values."""
    has_mods: bool


@dataclass(frozen=True)
class Schedule:
    threads: int
    group: int
    """How many query heads are interleaved as the rows of one head, so that they read their keys once."""
    tile_rows: int
    tiles: int
    """The row tiles of one task."""
    block: int
    """The keys of one softmax step. Blocks start at its multiples, whichever rows see them."""
    tile_keys: int
    """The keys of one register tile of scores."""
    mix_rows: int
    mix_vectors: int
    """The most rows and vectors of a register tile of the result."""
    keys_ahead: int = 0
    """How far beyond a tile of scores it prefetches the keys that it only broadcasts; 0 for not at all."""
    splits: int = 1
    """The most tasks that share the keys of one row."""
    ways: int = 1
    """The interleaved parts that a score, or a block's total, is summed in, as if each had a lane."""
    is_staged: bool = False
    """Whether each block of keys and values is copied to dense f32, once for all the tiles."""

    def splits_for(self, keys: Any, least: Callable[..., Any] = min, most: Callable[..., Any] = max) -> Any:
        """Enough to occupy the threads and to keep sums short, however full a cache is. Takes indices too."""
        busy = least(keys // _KEYS_PER_SPLIT, max(2, self.threads))
        return most(least(most(busy, ceil_div(keys, self.block * BLOCKS_PER_SUM)), self.splits), 1)


def is_invariant(plan: Plan) -> bool:
    """Under such plans both kernels add the same terms in the same order, whatever their tiles and tasks."""
    return plan.fused and (plan.block_columns, plan.splits) == (INVARIANT_BLOCK, 1)


def unroll_of_scores(lanes: int, vectors: int) -> int | None:
    """On AVX-512, LLVM moves all the broadcasts of an unrolled loop to its top, and then spills the sums."""
    return 1 if lanes >= 16 and vectors > 1 else None


def streamed_keys(heads: Heads, target: Target) -> int:
    """The largest block that decoding prefetches well."""
    keys = target.profile.prefetch["key_bytes"] // (heads.head_size * heads.element.size)
    return round_up(min(max(keys, 8), _MAX_STREAMED_KEYS), target.lanes)


def queries_schedule(heads: Heads, target: Target, plan: Plan) -> Schedule:
    vectors = min(ceil_div(plan.tile_rows, target.lanes), _MAX_VECTORS)
    tiles = ceil_div(plan.block_rows, vectors * target.lanes)
    height = min(target.tile_height(vectors), MAX_BROADCASTS)
    # Rows of a few bytes take as long to copy as to use.
    is_tiny = max(heads.head_size, heads.value_size) * F32.size <= CACHE_LINE // 2
    is_staged = heads.element is not F32 or not (heads.is_dense or is_tiny)
    ways = target.lanes if is_invariant(plan) else 1
    return Schedule(
        plan.threads,
        # The operands of a mod are loaded along one axis, so the lanes must not mix heads.
        group=1 if heads.has_mods else heads.group,
        tile_rows=vectors * target.lanes,
        tiles=tiles,
        block=round_up(plan.block_columns, height),
        tile_keys=height,
        mix_rows=height,
        mix_vectors=vectors,
        # A lone tile would wait for every key that it reads in place.
        keys_ahead=target.profile.prefetch["scored_keys"]
        if tiles == ways == 1 and not (is_staged or is_tiny)
        else 0,
        ways=ways,
        is_staged=is_staged,
    )


def head_schedule(heads: Heads, target: Target, plan: Plan) -> Schedule:
    height = min(plan.tile_rows, MAX_BROADCASTS)
    vectors = max(1, (target.registers - height - 2) // height)
    return Schedule(
        plan.threads,
        group=heads.group,
        tile_rows=height,
        tiles=ceil_div(plan.block_rows, height),
        block=round_up(plan.block_columns, target.lanes),
        tile_keys=dot_columns(target, height),
        mix_rows=height,
        mix_vectors=vectors,
        splits=plan.splits,
        ways=target.lanes,
    )
