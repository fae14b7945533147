"""Fused attention with queries in the vector lanes, for many queries.

Scores are [key, query] and outputs [channel, query]. Keys and values are only ever broadcast, so
any head size works without padding, and the softmax needs no sum across lanes.
"""

from collections.abc import Callable, Iterator, Sequence

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.attention.heads import Attention, Head, key_blocks
from shapewise.lowering.kernels.attention.schedule import Schedule, queries_schedule
from shapewise.lowering.kernels.attention.score_tile import ScoreTile
from shapewise.lowering.kernels.attention.scoring import HEADROOM, LOWEST
from shapewise.lowering.kernels.attention.survey import Span, Survey
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import UNROLL, contract, tile_of
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.lanes import order_across_lanes, order_of_sum_each
from shapewise.lowering.loops.staging import Rows, columns_of, stage_row, store_columns, vectors
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import CACHE_LINE


def attention_by_queries(b: Builder, attention: Attention, plan: Plan) -> None:
    heads = attention.heads
    schedule = queries_schedule(heads, b.target, plan)
    survey = Survey(b, attention, schedule)
    *grid, all_rows = attention.extent(schedule)
    width, task_rows = schedule.tile_rows, schedule.tiles * schedule.tile_rows
    tasks = ceil_div(all_rows, task_rows)
    work = attention.keys * task_rows * (heads.head_size + heads.value_size)

    with b.parallel("attention", (*grid, tasks), schedule.threads, work) as (batch, number, part):
        head = Head(b, attention, schedule, batch, number)
        # Late rows see the most keys under causality, so they go first and threads finish together.
        first_row = (tasks - 1 - part if attention.scoring.has_edges else part) * task_rows
        rows = b.min(task_rows, all_rows - first_row)
        task = _Task(b, head, schedule)

        with b.loop(0, rows, width) as row:
            task.begin(row // width, first_row + row)
        visible = head.first_key(first_row), head.end_key(first_row + task_rows - 1)
        for block, start, end in key_blocks(b, *visible, schedule.block):
            unstaged = Variable(b.splat(1))
            with b.loop(0, rows, width) as row:
                span = survey.span(head, first_row + row, block, start, end)
                with b.when(span.count > 0):
                    keys, values = task.rows_in_f32(start, end, unstaged)
                    task.attend(row // width, first_row + row, span, keys, values)
        with b.loop(0, rows, width) as row:
            task.finish(row // width, first_row + row)


class _Task:
    """The online softmax of a few tiles of queries."""

    def __init__(self, b: Builder, head: Head, schedule: Schedule) -> None:
        self.b, self.head, self.schedule = b, head, schedule
        self.heads, self.scoring = head.attention.heads, head.attention.scoring
        self.width = width = schedule.tile_rows
        self.lanes = range(0, width, b.lanes)
        self.queries = scratch(b, "queries", schedule.tiles, self.heads.head_size, width)
        self.outputs = scratch(b, "outputs", schedule.tiles, self.heads.value_size, width)
        self.maxima = scratch(b, "maxima", schedule.tiles, width)
        self.totals = scratch(b, "totals", schedule.tiles, width)
        self.scores = scratch(b, "scores", schedule.block + b.lanes, width)

    def begin(self, tile: Size, row: Size) -> None:
        b, scale = self.b, self.scoring.dot_scale(self.b)
        with b.loop(0, self.width, b.lanes) as lane:
            rows = [self.head.query(row + lane + i) for i in range(b.lanes)]
            for channel, column in columns_of(b, rows, self.heads.head_size):
                self.queries[tile, channel].store(lane, column * scale)
        for lane in self.lanes:
            self.maxima[tile].store(lane, b.splat(LOWEST))
            self.totals[tile].store(lane, b.splat(0))
        with b.loop(0, self.heads.value_size) as channel:
            for lane in self.lanes:
                self.outputs[tile, channel].store(lane, b.splat(0))

    def rows_in_f32(self, start: Size, end: Size, unstaged: Variable) -> tuple[Rows, Rows]:
        """A block's keys and values: in place, or else widened by the first tile that sees any."""
        b, head = self.b, self.head
        if not self.schedule.is_staged:
            return head.key, head.value
        sizes = self.heads.head_size, self.heads.value_size
        keys, values = (scratch(b, "block", self.schedule.block, round_up(size, b.lanes)) for size in sizes)
        with b.when((unstaged.value > 0).any()), b.loop(start, end) as key:
            for source, size, staged in zip((head.key, head.value), sizes, (keys, values)):
                stage_row(b, source(key), size, staged[key - start])
        unstaged.value = b.splat(0)
        return lambda key: keys[key - start], lambda key: values[key - start]

    def attend(self, tile: Size, row: Size, span: Span, keys: Rows, values: Rows) -> None:
        self._score(tile, span, keys, values, lambda i: self._prefetch_ends(row, span.start, i))
        ScoreTile(self.b, self.head, self.scores, row, span).adjust()
        self._mix(tile, span, values, self._update_softmax(tile, span.count))

    def _prefetch_ends(self, row: Size, start: Size, i: Size) -> None:
        """With few keys, a task would spend long waiting for its queries and for its results' lines."""
        b, head, out = self.b, self.head, self.head.attention.out.view
        with b.when((start < self.schedule.block) & (i < self.width)):
            for ahead in filter(None, (head.query(row + self.width + i), out and out[head.point(row + i)])):
                with b.loop(0, ahead.shape[0], CACHE_LINE // ahead.element.size) as at:
                    ahead.prefetch(at, level=2)

    def _score(
        self, tile: Size, span: Span, keys: Rows, values: Rows, on_step: Callable[[Size], None]
    ) -> None:
        b, queries, schedule = self.b, self.queries[tile], self.schedule
        height, ahead, ways = schedule.tile_keys, schedule.keys_ahead, schedule.ways
        # On AVX-512, LLVM moves all the broadcasts of an unrolled loop to its top, and then spills the sums.
        unroll = 1 if b.lanes >= 16 and len(self.lanes) > 1 else UNROLL
        with b.loop(0, span.count, height) as first:
            on_step(first // height)
            rows = [keys(span.start + b.min(first + i, span.count - 1)) for i in range(height)]

            def query(vector: int, channel: Size) -> Vec:
                # The tile's keys adjoin, so one channel stands for `height` of their elements.
                if ahead and vector == 0 and queries.starts_line(at := channel * height, height):
                    values(span.start + first).prefetch(at)
                    keys(span.start + first + height + ahead).prefetch(at)
                return queries[channel].load(self.lanes[vector])

            def dots(way: Size) -> list[Vec]:
                sums = contract(
                    b,
                    tile_of(height, len(self.lanes), b.splat(0)),
                    ceil_div(self.heads.head_size - way, ways),
                    lambda key, step: rows[key].splat(step * ways + way),
                    lambda vector, step: query(vector, step * ways + way),
                    unroll,
                )
                return [part for parts in sums for part in parts]

            for i, dot in enumerate(self._sums(dots, order_of_sum_each(ways))):
                self.scores[first + i // len(self.lanes)].store(self.lanes[i % len(self.lanes)], dot)

    def _sums(self, terms: Callable[[Size], list[Vec]], order: Sequence[int]) -> Iterator[Vec]:
        """Each of `terms(way)` summed over the schedule's ways, by pairs of neighbours in `order`."""
        b = self.b
        if len(order) == 1:
            yield from terms(0)
            return
        with b.loop(0, len(order)) as way:
            parts = terms(way)
            kept = scratch(b, "ways", len(parts), len(order) * b.lanes)
            for i, part in enumerate(parts):
                kept[i].store(way * b.lanes, part)
        for i in range(len(parts)):
            sums = [kept[i].load(way * b.lanes) for way in order]
            while len(sums) > 1:
                sums = [left + right for left, right in zip(sums[::2], sums[1::2])]
            yield sums[0]

    def _update_softmax(self, tile: Size, count: Size) -> list[Vec]:
        """Turn the scores into weights, and return the factors that bring earlier sums up to date."""
        b, scores, weight = self.b, self.scores, self.scoring.weight
        before = [self.maxima[tile].load(lane) for lane in self.lanes]
        maxima = [Variable(value) for value in before]
        for key in b.unrolled(count, 4):
            for lane, maximum in zip(self.lanes, maxima):
                maximum.value = scores[key].load(lane).max(maximum.value)

        def weigh(way: Size) -> list[Vec]:
            totals = [Variable(b.splat(0)) for _ in self.lanes]
            with b.loop(way, count, self.schedule.ways) as key:
                for lane, maximum, total in zip(self.lanes, maxima, totals):
                    scores[key].store(
                        lane, weights := weight(scores[key].load(lane), maximum.value, HEADROOM)
                    )
                    total.value += weights
            return [total.value for total in totals]

        totals = list(self._sums(weigh, order_across_lanes(self.schedule.ways)))
        factors = [weight(old, maximum.value) for old, maximum in zip(before, maxima)]
        for lane, maximum, total, factor in zip(self.lanes, maxima, totals, factors):
            self.maxima[tile].store(lane, maximum.value)
            self.totals[tile].store(lane, self.totals[tile].load(lane).fma(factor, total))
        return factors

    def _mix(self, tile: Size, span: Span, values: Rows, factors: list[Vec]) -> None:
        b = self.b
        for start, stop, height in self.schedule.channels:
            with b.loop(start, stop, height) as first:
                sums = contract(
                    b,
                    tile_of(height, len(self.lanes), b.splat(0)),
                    span.count,
                    lambda channel, key, first=first: values(span.start + key).splat(first + channel),  # type: ignore[misc]
                    lambda vector, key: self.scores[key].load(self.lanes[vector]),
                )
                for channel, parts in enumerate(sums):
                    output = self.outputs[tile, first + channel]
                    for lane, part, factor in zip(self.lanes, parts, factors):
                        output.store(lane, output.load(lane).fma(factor, part))

    def finish(self, tile: Size, row: Size) -> None:
        b, head, size = self.b, self.head, self.heads.value_size
        out, rows = head.attention.out, b.min(self.width, head.rows - row)
        if self.scoring.spelled == "guarded":
            with b.loop(0, rows, b.lanes) as lane:
                total = self.totals[tile].load(lane)
                with b.when((~total.equals(total)).any()), b.loop(0, size) as channel:
                    sums = self.outputs[tile, channel]
                    sums.store(lane, head.guarded(sums.load(lane), total, lambda value: value.splat(channel)))

        def transpose_into(lines: Rows, length: int) -> None:
            with b.loop(0, rows, b.lanes) as lane:
                scale = self.scoring.reciprocal(self.totals[tile].load(lane), head.length)
                some = [lines(lane + i) for i in range(b.lanes)]
                store_columns(
                    b, some, length, lambda at: self.outputs[tile, b.min(at, size - 1)].load(lane) * scale
                )

        if view := out.view:
            transpose_into(lambda i: view[head.point(row + i)], size)
            return
        # Through scratch, so that the epilogue is emitted once and not for each lane.
        results = scratch(b, "results", self.width, padded := round_up(size, b.lanes))
        transpose_into(results.__getitem__, padded)
        with b.loop(0, rows) as i:
            for at, count in vectors(b, size):
                out.store((*head.point(row + i), at), 3, count, results[i].load(at))
