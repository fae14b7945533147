"""Fused attention with queries in the vector lanes, for many queries.

Scores are [key, query] and outputs [channel, query]. Keys and values are only ever broadcast, so
any head size works without padding, and the softmax needs no sum across lanes.
"""

from collections.abc import Callable, Iterator

from shapewise.dialects.elements import F32
from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.attention.heads import Attention, Head
from shapewise.lowering.kernels.attention.scoring import HIDDEN, LOWEST, key_blocks, reciprocal
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import contract, tile_of
from shapewise.lowering.loops.indices import Size, Truth, identical
from shapewise.lowering.loops.staging import Rows, columns_of, stage_row, store_columns
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import CACHE_LINE, View

_MAX_VECTORS = 4
_MAX_BROADCASTS = 8  # more rows than this run out of address registers


def attention_by_queries(b: Builder, attention: Attention, plan: Plan) -> None:
    width = min(round_up(plan.tile_rows, b.lanes), _MAX_VECTORS * b.lanes)
    block_rows = round_up(plan.block_rows, width)
    blocks = ceil_div(attention.rows, block_rows)
    work = attention.k.shape[2] * block_rows * (attention.head_size + attention.value_size)

    with b.parallel("attention", (*attention.grid, blocks), plan.threads, work) as (batch, kv_head, block):
        head = Head(b, attention, batch, kv_head)
        # Late rows see the most keys under causality, so they go first and threads finish together.
        first_row = (blocks - 1 - block if attention.scoring.has_edges else block) * block_rows
        rows = b.min(block_rows, attention.rows - first_row)
        task = _Task(b, head, width, block_rows // width, plan.block_columns)

        with b.loop(0, rows, width) as row:
            task.begin(row // width, first_row + row)
        visible = head.first_key(first_row), head.end_key(first_row + block_rows - 1)
        for start, count in key_blocks(b, *visible, task.block):
            keys = task.rows_in_f32(head.key, attention.k, start, count)
            values = task.rows_in_f32(head.value, attention.v, start, count)
            with b.loop(0, rows, width) as row:
                task.attend(row // width, first_row + row, start, count, keys, values)
        with b.loop(0, rows, width) as row:
            task.finish(row // width, first_row + row)


class _Task:
    """The online softmax of a few tiles of queries, each `width` wide."""

    def __init__(self, b: Builder, head: Head, width: int, tiles: int, block: int) -> None:
        self.b, self.head, self.attention, self.scoring = b, head, head.attention, head.attention.scoring
        self.width = width
        self.lanes = range(0, width, b.lanes)
        self.height = min(b.target.tile_height(len(self.lanes)), _MAX_BROADCASTS)
        self.block = round_up(block, self.height)
        # A lone tile would wait for every key that it reads in place.
        self.prefetches = tiles == 1 and self._is_in_place(self.attention.k)
        self.queries = scratch(b, "queries", tiles, self.attention.head_size, width)
        self.outputs = scratch(b, "outputs", tiles, self.attention.value_size, width)
        self.maxima = scratch(b, "maxima", tiles, width)
        self.totals = scratch(b, "totals", tiles, width)
        self.scores = scratch(b, "scores", self.block + b.lanes, width)

    def begin(self, tile: Size, row: Size) -> None:
        b = self.b
        with b.loop(0, self.width, b.lanes) as lane:
            rows = [self.head.query(row + lane + i) for i in range(b.lanes)]
            for channel, column in columns_of(b, rows, self.attention.head_size):
                self.queries[tile, channel].store(lane, column * self.scoring.dot_scale)
        for lane in self.lanes:
            self.maxima[tile].store(lane, b.splat(LOWEST))
            self.totals[tile].store(lane, b.splat(0))
        with b.loop(0, self.attention.value_size) as channel:
            for lane in self.lanes:
                self.outputs[tile, channel].store(lane, b.splat(0))

    def _is_in_place(self, tensor: View) -> bool:
        return tensor.element is F32 and self.attention.is_dense(tensor)

    def rows_in_f32(self, row: Rows, tensor: View, start: Size, count: Size) -> Rows:
        """A block of keys or values: in place if dense f32, else widened once for all the tiles."""
        b, size = self.b, tensor.shape[3]
        if self._is_in_place(tensor):
            return lambda key: row(start + key)
        staged = scratch(b, "block", self.block, round_up(size, b.lanes))
        with b.loop(0, count) as key:
            stage_row(b, row(start + key), size, staged[key])
        return staged.__getitem__

    def attend(self, tile: Size, row: Size, start: Size, count: Size, keys: Rows, values: Rows) -> None:
        b, head = self.b, self.head
        last_row = row + self.width - 1
        has_work: Truth = True
        if self.scoring.has_edges:
            count = b.min(count, head.end_key(last_row) - start)
            has_work = (count > 0) & (head.first_key(row) < start + count)
        with b.when(has_work):
            self._score(tile, count, keys, values, lambda i: self._prefetch_ends(row, start, i))
            self._apply_mask(row, start, count)
            if self.scoring.has_edges:
                with b.when((head.end_key(row) < start + count) | (head.first_key(last_row) > start)):
                    self._hide_edges(row, start, count)
            self._mix(tile, count, values, self._update_softmax(tile, count))

    def _prefetch_ends(self, row: Size, start: Size, i: Size) -> None:
        """With few keys, a task would spend long waiting for its queries and for its results' lines."""
        b, head = self.b, self.head
        with b.when((start < self.block) & (i < self.width)):
            for ahead in head.query(row + self.width + i), head.output(row + i):
                with b.loop(0, ahead.shape[0], CACHE_LINE // ahead.element.size) as at:
                    ahead.prefetch(at, level=2)

    def _score(
        self, tile: Size, count: Size, keys: Rows, values: Rows, on_step: Callable[[Size], None]
    ) -> None:
        b, queries = self.b, self.queries[tile]
        with b.loop(0, count, self.height) as first:
            on_step(first // self.height)
            rows = [keys(b.min(first + i, count - 1)) for i in range(self.height)]

            def query(vector: int, channel: Size) -> Vec:
                # The tile's keys adjoin, so one channel stands for `height` of their elements.
                if (
                    self.prefetches
                    and vector == 0
                    and queries.starts_line(at := channel * self.height, self.height)
                ):
                    values(first).prefetch(at)
                    keys(first + 2 * self.height).prefetch(at)
                return queries[channel].load(self.lanes[vector])

            initial = tile_of(self.height, len(self.lanes), b.splat(0))
            dots = contract(
                b, initial, self.attention.head_size, lambda key, channel: rows[key].splat(channel), query
            )
            for key, vectors in enumerate(dots):
                for lane, vector in zip(self.lanes, vectors):
                    self.scores[first + key].store(lane, vector)

    def _rewrite_scores(self, count: Size, rewrite: Callable[[Size, int, Vec], Vec]) -> None:
        with self.b.loop(0, count) as key:
            for lane in self.lanes:
                self.scores[key].store(lane, rewrite(key, lane, self.scores[key].load(lane)))

    def _apply_mask(self, row: Size, start: Size, count: Size) -> None:
        b, scoring, mask = self.b, self.scoring, self.attention.mask
        if scoring.softcap:
            self._rewrite_scores(count, lambda key, lane, score: scoring.cap(score))
        if mask is None:
            return

        def mask_of(row: Size) -> View:
            return (self.head.mask(row) or mask).after(start)

        if identical(mask.strides[2], 0) and (self.attention.group == 1 or identical(mask.strides[1], 0)):
            shared = mask_of(0)
            self._rewrite_scores(count, lambda key, lane, score: scoring.masked(score, shared.splat(key)))
            return
        with b.loop(0, self.width, b.lanes) as lane:
            for key, column in columns_of(b, [mask_of(row + lane + i) for i in range(b.lanes)], count):
                self.scores[key].store(lane, scoring.masked(self.scores[key].load(lane), column))

    def _hide_edges(self, row: Size, start: Size, count: Size) -> None:
        """Apply causality and the window, by comparing each lane's row with the rows that see the key."""
        b, scoring, group = self.b, self.scoring, self.attention.group
        last = self.attention.rows - 1 - row
        rows = {lane: (b.lane_numbers() + lane).min(last) for lane in self.lanes}

        def hide(key: Size, lane: int, score: Vec) -> Vec:
            query = start + key - self.head.first_position
            if scoring.after is not None:
                score = (rows[lane] >= (query - scoring.after) * group - row).where(score, HIDDEN)
            if scoring.before is not None:
                score = (rows[lane] < (query + scoring.before + 1) * group - row).where(score, HIDDEN)
            return score

        self._rewrite_scores(count, hide)

    def _update_softmax(self, tile: Size, count: Size) -> list[Vec]:
        """Turn the scores into weights, and return the factors that bring earlier sums up to date."""
        b, scores, weight = self.b, self.scores, self.scoring.weight
        before = [self.maxima[tile].load(lane) for lane in self.lanes]
        maxima = [Variable(value) for value in before]
        for key in b.unrolled(count, 4):
            for lane, maximum in zip(self.lanes, maxima):
                maximum.value = scores[key].load(lane).max(maximum.value)
        totals = [Variable(b.splat(0)) for _ in self.lanes]
        with b.loop(0, count) as key:
            for lane, maximum, total in zip(self.lanes, maxima, totals):
                scores[key].store(lane, weights := weight(scores[key].load(lane), maximum.value))
                total.value += weights
        factors = [weight(old, maximum.value) for old, maximum in zip(before, maxima)]
        for lane, maximum, total, factor in zip(self.lanes, maxima, totals, factors):
            self.maxima[tile].store(lane, maximum.value)
            self.totals[tile].store(lane, self.totals[tile].load(lane).fma(factor, total.value))
        return factors

    def _mix(self, tile: Size, count: Size, values: Rows, factors: list[Vec]) -> None:
        b = self.b
        for first, height in _even_tiles(b, self.attention.value_size, self.height):
            sums = contract(
                b,
                tile_of(height, len(self.lanes), b.splat(0)),
                count,
                lambda channel, key, first=first: values(key).splat(first + channel),  # type: ignore[misc]
                lambda vector, key: self.scores[key].load(self.lanes[vector]),
            )
            for channel, vectors in enumerate(sums):
                output = self.outputs[tile, first + channel]
                for lane, vector, factor in zip(self.lanes, vectors, factors):
                    output.store(lane, output.load(lane).fma(factor, vector))

    def finish(self, tile: Size, row: Size) -> None:
        b = self.b
        with b.loop(0, self.width, b.lanes) as lane:
            scale = reciprocal(self.totals[tile].load(lane))
            rows = [self.head.output(row + lane + i) for i in range(b.lanes)]
            store_columns(
                b, rows, self.attention.value_size, lambda at: self.outputs[tile, at].load(lane) * scale
            )


def _even_tiles(b: Builder, total: int, most: int) -> Iterator[tuple[Size, int]]:
    """Tiles of nearly equal sizes: 13 is 5, 4, 4, because a tile of 1 takes as long as one of 4."""
    size, larger = divmod(total, ceil_div(total, most))
    for start, stop, step in ((0, larger * (size + 1), size + 1), (larger * (size + 1), total, size)):
        if start < stop:
            with b.loop(start, stop, step) as first:
                yield first, step
