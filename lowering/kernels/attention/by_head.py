"""Fused attention with the head in the vector lanes, for the few queries of decoding.

Memory sets the pace here. Keys and values are read in place and once, and a partial vector pads the
head. A task's row tiles run on from one head into the next, so that it can walk a cache, whose
heads lie side by side, once from end to end.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.attention.heads import Attention, Head, key_blocks
from shapewise.lowering.kernels.attention.schedule import Schedule, head_schedule
from shapewise.lowering.kernels.attention.scoring import HEADROOM, LOWEST, hide_outside
from shapewise.lowering.kernels.attention.survey import Span, Survey
from shapewise.lowering.loops.buffers import scratch, temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import contract, dot_products, tile_of
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.lanes import across_lanes
from shapewise.lowering.loops.staging import stage_row, vectors
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import CACHE_LINE, View

_Ahead: TypeAlias = Callable[[Size], tuple[Head, Size]]
"""The head and the key to prefetch while a tile reads each key of its own block."""


class _State:
    """Where a row's online softmax lives: its sums, then a vector each for its maximum and its total."""

    def __init__(self, b: Builder, row: View) -> None:
        self.sums = row
        self.maximum = row.after(row.shape[0] - 2 * b.lanes)
        self.total = row.after(row.shape[0] - b.lanes)


def attention_by_head(b: Builder, attention: Attention, plan: Plan) -> None:
    sizes = attention.heads
    schedule = head_schedule(sizes, b.target, plan)
    survey = Survey(b, attention, schedule)
    (batches, heads, rows), keys, height = (
        attention.extent(schedule),
        attention.keys,
        schedule.tile_rows,
    )
    per_head = b.max(ceil_div(rows, height), 1)
    all_tiles = heads * ceil_div(rows, height)
    state_size = round_up(sizes.value_size, b.lanes) + 2 * b.lanes
    splits = schedule.splits_for(keys, b.min, b.max)
    work = keys // splits * schedule.tiles * height * (sizes.head_size + sizes.value_size)
    of_splits = None
    if b.range(splits).high > 1:
        of_splits = temporary(b, (batches, schedule.splits, heads, rows, state_size)).permuted(0, 2, 3, 1, 4)
        of_splits = of_splits.window((), (batches, heads, rows, splits, state_size))

    grid = (batches, ceil_div(all_tiles, schedule.tiles), splits)
    with b.parallel("attention", grid, schedule.threads, work) as (batch, part, split):
        states = scratch(b, "states", schedule.tiles, height, state_size)
        queries = scratch(b, "queries", schedule.tiles, height, round_up(sizes.head_size, b.lanes))
        first_tile = part * schedule.tiles
        count = b.min(schedule.tiles, all_tiles - first_tile)

        def tile_at(i: Size) -> _Tile:
            head = Head(b, attention, schedule, batch, (first_tile + i) // per_head)
            return _Tile(b, head, schedule, (first_tile + i) % per_head * height, states[i], queries[i])

        def tiles() -> Iterator[_Tile]:
            with b.loop(0, count) as i:
                yield tile_at(i)

        def share_of_next_block(i: Size, start: Size) -> _Ahead:
            """The tiles fetch it between them in the order of memory: every head of a key, then the next."""

            def ahead(row: Size) -> tuple[Head, Size]:
                row += i * schedule.block
                return tile_at(row % schedule.tiles).head, start + row // schedule.tiles

            return ahead

        first, end = _keys_of(b, tile_at(0), tile_at(count - 1))
        if of_splits:
            share = ceil_div(b.max(end - first, 0), splits)
            first, end = first + split * share, b.min(end, first + (split + 1) * share)
        for tile in tiles():
            tile.fetch(first, b.min(end, first + schedule.block))
            tile.begin()
        for block, start, stop in key_blocks(b, first, end, schedule.block):
            with b.loop(0, count) as i:
                tile = tile_at(i)
                span = survey.span(tile.head, tile.row, block, start, stop)
                with b.when(span.count > 0):
                    tile.attend(span, share_of_next_block(i, stop))
        for tile in tiles():
            with b.loop(0, b.min(height, rows - tile.row)) as i:
                if of_splits:
                    stage_row(
                        b, tile.states[i], state_size, of_splits[batch, tile.head.number, tile.row + i, split]
                    )
                else:
                    _finish(b, tile.head, tile.row + i, tile.states[i].with_unit_axis(0))
    if of_splits:
        with b.parallel("merge splits", (batches, heads, rows), 1, 1) as (batch, number, row):
            _finish(b, Head(b, attention, schedule, batch, number), row, of_splits[batch, number, row])


def _keys_of(b: Builder, first: "_Tile", last: "_Tile") -> tuple[Size, Size]:
    """The keys that any tile from one to the other sees."""
    head, is_one_head = first.head, b.equal(first.head.number, last.head.number)
    last_row = b.select(is_one_head, last.row + last.height, head.rows) - 1
    return head.first_key(b.select(is_one_head, first.row, 0)), head.end_key(last_row)


def _finish(b: Builder, head: Head, row: Size, splits: View) -> None:
    """Write a row's result from the states of its splits."""
    maximum, total = Variable(b.splat(LOWEST)), Variable(b.splat(0))
    with b.loop(0, splits.shape[0]) as split:
        maximum.value = _State(b, splits[split]).maximum.load(0).max(maximum.value)
    with b.loop(0, splits.shape[0]) as split:
        state = _State(b, splits[split])
        factor = head.attention.scoring.weight(state.maximum.load(0), maximum.value)
        total.value = state.total.load(0).fma(factor, total.value)
        state.maximum.store(0, factor)
    scale = head.attention.scoring.reciprocal(total.value, head.length)
    for at, count in vectors(b, head.attention.heads.value_size):
        mixed = Variable(b.splat(0))
        with b.loop(0, splits.shape[0]) as split:
            state = _State(b, splits[split])
            mixed.value = state.sums.load(at).fma(state.maximum.load(0), mixed.value)
        if head.attention.scoring.spelled == "guarded":
            mixed.value = head.guarded(mixed.value, total.value, partial(View.load, at=at, count=count))
        head.attention.out.store((*head.point(row), at), 3, count, mixed.value * scale)


class _Tile:
    """The online softmax of a few rows of one head, from `row` on."""

    def __init__(
        self, b: Builder, head: Head, schedule: Schedule, row: Size, states: View, queries: View
    ) -> None:
        self.b, self.head, self.schedule, self.height = b, head, schedule, schedule.tile_rows
        self.sizes, self.scoring = head.attention.heads, head.attention.scoring
        self.row, self.states, self.queries = row, states, queries

    def fetch(self, first: Size, end: Size) -> None:
        """No earlier block prefetches the first, which in a short cache is most of it."""
        for row_of, size in ((self.head.key, self.sizes.head_size), (self.head.value, self.sizes.value_size)):
            with (
                self.b.loop(first, end) as key,
                self.b.loop(0, size, CACHE_LINE // self.sizes.element.size) as at,
            ):
                row_of(key).prefetch(at, level=2)

    def begin(self) -> None:
        b = self.b
        with b.loop(0, self.height) as i:
            state, query = _State(b, self.states[i]), self.head.query(self.row + i)
            for at, count in vectors(b, self.sizes.head_size):
                self.queries[i].store(at, query.load(at, count) * self.scoring.dot_scale(b))
            with b.loop(0, state.sums.shape[0], b.lanes) as at:
                state.sums.store(at, b.splat(0))
            state.maximum.store(0, b.splat(LOWEST))

    def attend(self, span: Span, ahead: _Ahead) -> None:
        """Prefetches stop at L2, which can wait for many more lines at once than L1 can."""
        b = self.b
        scores = scratch(b, "scores", self.height, self.schedule.block)
        factors = scratch(b, "factors", self.height, b.lanes)
        self._score(span, scores, ahead)
        with b.loop(0, self.height) as i:
            factors[i].store(0, self._update_softmax(i, span, scores[i]))
        for start, stop, channels in self.schedule.channels:
            with b.loop(start, stop, channels) as first:
                self._mix(span, scores, factors, ahead, first, channels)

    def _score(self, span: Span, scores: View, ahead: _Ahead) -> None:
        b, head, width = self.b, self.head, self.schedule.tile_keys
        line = CACHE_LINE // self.sizes.element.size
        size = round_up(self.sizes.head_size, line)
        queries = [self.queries[i] for i in range(self.height)]
        with b.loop(0, span.count, width) as first:
            keys = [span.start + b.min(first + i, span.count - 1) for i in range(width)]

            def prefetch(i: int, at: Size) -> None:
                read = at * width + i * line
                later, key = ahead(first + read // size)
                later.key(key).prefetch(read % size, level=2)

            dots = dot_products(b, queries, list(map(head.key, keys)), self.sizes.head_size, prefetch)
            for i, vector in enumerate(dots):
                scores[i].store(first, vector)

    def _update_softmax(self, i: Size, span: Span, scores: View) -> Vec:
        """Turn one row's scores into weights, and return the factor that updates its earlier sums."""
        b, head, scoring, row = self.b, self.head, self.scoring, self.row + i
        state = _State(b, self.states[i])
        running = Variable(before := state.maximum.load(0))
        with b.loop(0, span.count, b.lanes) as at:
            point = (*head.point(row), key := span.start + at)
            visible = b.min(span.count - at, head.end_key(row) - key)
            score = Variable(scoring.score(scores.load(at), point, visible))
            with b.when(span.needs_masks):
                score.value = scoring.masked(score.value, point, visible)
            first = head.first_key(row) - key if scoring.before is not None else 0
            scores.store(at, shown := hide_outside(b, score.value, first, visible))
            running.value = shown.max(running.value)
        # Far into a long cache, the maximum seldom moves.
        maximum, factor = Variable(before), Variable(b.splat(1))
        with b.when((running.value > before).any()):
            maximum.value = across_lanes(running.value, Vec.max)
            factor.value = scoring.weight(before, maximum.value)
            state.maximum.store(0, maximum.value)
        total = Variable(b.splat(0))
        with b.loop(0, span.count, b.lanes) as at:
            scores.store(at, weights := scoring.weight(scores.load(at), maximum.value, HEADROOM))
            total.value += weights
        state.total.store(0, state.total.load(0).fma(factor.value, across_lanes(total.value, Vec.__add__)))
        return factor.value

    def _mix(
        self, span: Span, weights: View, factors: View, ahead: _Ahead, first: Size, channels: int
    ) -> None:
        b, size = self.b, self.sizes.value_size

        def value(vector: int, key: Size) -> Vec:
            # Tall tiles walk down the values in several passes, but the next are fetched row by row.
            source, at = self.head.value(span.start + key), vector * b.lanes
            if source.starts_line(read := first * self.schedule.block + key * channels + at, b.lanes):
                later, later_key = ahead(read // size)
                later.value(later_key).prefetch(read % size, level=2)
            return source.load(first + at, channels - at)

        initial = tile_of(self.height, ceil_div(channels, b.lanes), b.splat(0))
        sums = contract(b, initial, span.count, lambda i, key: weights[i].splat(key), value)
        for i, parts in enumerate(sums):
            output, factor = self.states[i].after(first), factors[i].load(0)
            for at, part in zip(range(0, channels, b.lanes), parts):
                output.store(at, output.load(at).fma(factor, part))
