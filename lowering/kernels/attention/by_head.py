"""Fused attention with the head in the vector lanes, for the few queries of decoding.

Memory sets the pace here. Keys and values are read in place and once, and a partial vector pads the
head. Dense keys are cut into a few runs that are read side by side, because hardware prefetchers
serve several streams faster than one. Scattered keys are prefetched by hand.
"""

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.kernels.attention.heads import Attention, Head
from shapewise.lowering.kernels.attention.scoring import LOWEST, hide_outside, key_blocks, reciprocal
from shapewise.lowering.loops.buffers import scratch, temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import contract, dot_columns, dot_products, tile_of
from shapewise.lowering.loops.indices import Size, static
from shapewise.lowering.loops.lanes import across_lanes
from shapewise.lowering.loops.staging import Rows, stage_row, vectors
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View

_MAX_TILE_ROWS = 8
_RUNS = 4
_LEAST_KEYS_PER_SPLIT = 64


class _State:
    """Where a row's online softmax lives: its sums, then a vector each for its maximum and its total."""

    def __init__(self, b: Builder, row: View) -> None:
        self.sums = row
        self.maximum = row.after(row.shape[0] - 2 * b.lanes)
        self.total = row.after(row.shape[0] - b.lanes)


def attention_by_head(b: Builder, attention: Attention, plan: Plan) -> None:
    height = min(plan.tile_rows, _MAX_TILE_ROWS)
    block_rows = round_up(plan.block_rows, height)
    state_size = round_up(attention.value_size, b.lanes) + 2 * b.lanes
    blocks, keys = ceil_div(attention.rows, block_rows), attention.k.shape[2]
    splits = b.clamp(keys // _LEAST_KEYS_PER_SPLIT, 1, plan.splits)
    work = keys // splits * block_rows * (attention.head_size + attention.value_size)
    partial = None
    if b.range(splits).high > 1:
        partial = temporary(b, (*attention.grid, blocks * block_rows, plan.splits, state_size))
        partial = partial.window((), (*partial.shape[:3], splits, state_size))

    grid = (*attention.grid, blocks, splits)
    with b.parallel("attention", grid, plan.threads, work) as (batch, kv_head, block, split):
        head = Head(b, attention, batch, kv_head)
        first_row = block * block_rows
        rows = b.min(block_rows, attention.rows - first_row)
        states = scratch(b, "states", block_rows, state_size)
        first, end = head.first_key(first_row), head.end_key(first_row + block_rows - 1)
        if partial:
            share = ceil_div(b.max(end - first, 0), splits)
            first, end = first + split * share, b.min(end, first + (split + 1) * share)
        task = _Task(b, head, first_row, states, height, plan.block_columns, first, end)

        with b.loop(0, round_up(rows, height)) as row:
            task.begin(row)
        for start, count in key_blocks(b, first, first + task.run_length, task.block):
            with b.loop(0, rows, height) as row:
                task.attend(row, start, count)
        with b.loop(0, rows) as row:
            if partial:
                stage_row(b, states[row], state_size, partial[batch, kv_head, first_row + row, split])
            else:
                _finish(b, head, first_row + row, states[row].with_unit_axis(0))
    if partial:
        with b.parallel("merge splits", (*attention.grid, attention.rows), 1, 1) as (batch, kv_head, row):
            _finish(b, Head(b, attention, batch, kv_head), row, partial[batch, kv_head, row])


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
    scale = reciprocal(across_lanes(total.value, Vec.__add__))
    for at, count in vectors(b, head.attention.value_size):
        mixed = Variable(b.splat(0))
        with b.loop(0, splits.shape[0]) as split:
            state = _State(b, splits[split])
            mixed.value = state.sums.load(at).fma(state.maximum.load(0), mixed.value)
        head.output(row).store(at, mixed.value * scale, count)


class _Task:
    """The online softmax of a few rows, `height` at a time. A step takes `block` keys from each run."""

    def __init__(
        self,
        b: Builder,
        head: Head,
        first_row: Size,
        states: View,
        height: int,
        keys: int,
        first: Size,
        end: Size,
    ) -> None:
        self.b, self.head, self.attention, self.scoring = b, head, head.attention, head.attention.scoring
        self.first_row, self.states, self.height, self.end = first_row, states, height, end
        self.runs = _RUNS if self.attention.is_dense(self.attention.k) else 1
        self.run_length = ceil_div(b.max(end - first, 0), self.runs)
        self.block = round_up(ceil_div(keys, self.runs), b.lanes)
        self.queries = scratch(
            b, "queries", static(states.shape[0]), round_up(self.attention.head_size, b.lanes)
        )
        self.scores = scratch(b, "scores", height, self.runs, self.block)
        self.factors = scratch(b, "factors", height, b.lanes)

    def _key(self, run: Size, key: Size) -> Size:
        """The key of a run that is level with `key` of the first. Past the end, the last stands in."""
        return self.b.min(key + run * self.run_length, self.end - 1)

    def _prefetch(self, tensor: Rows, row: Size, start: Size, key: Size, at: Size) -> None:
        """The row tiles share the next block between them."""
        if self.runs == 1:
            tiles = static(self.states.shape[0]) // self.height
            tensor(start + self.block + (row // self.height * self.block + key) // tiles).prefetch(at)

    def begin(self, row: Size) -> None:
        b, state = self.b, _State(self.b, self.states[row])
        query = self.head.query(self.first_row + row)
        stage_row(b, query, self.attention.head_size, self.queries[row], self.scoring.dot_scale)
        with b.loop(0, state.sums.shape[0], b.lanes) as at:
            state.sums.store(at, b.splat(0))
        state.maximum.store(0, b.splat(LOWEST))

    def attend(self, row: Size, start: Size, count: Size) -> None:
        self._score(row, start, count)
        with self.b.loop(0, self.height) as i:
            self._update_softmax(row, i, start, count)
        self._mix(row, start, count)

    def _score(self, row: Size, start: Size, count: Size) -> None:
        b, head, width = self.b, self.head, dot_columns(self.b.target, self.height)
        queries, runs = [self.queries[row + i] for i in range(self.height)], min(width, self.runs)
        each = width // runs
        with b.loop(0, count, each) as first, b.loop(0, self.runs, runs) as first_run:
            keys = [self._key(first_run + i // each, start + first + i % each) for i in range(width)]

            def prefetch(i: int, at: Size) -> None:
                self._prefetch(head.value, row, start, first + i, at)
                # A tall tile walks down the values in several passes, which no hardware prefetcher follows.
                if self.runs > 1 and self.height > 1:
                    head.value(keys[i]).prefetch(at, level=2)

            for i, dots in enumerate(
                dot_products(b, queries, list(map(head.key, keys)), self.attention.head_size, prefetch)
            ):
                for run in range(runs):
                    self.scores[i, first_run + run].store(
                        first, dots.shuffle(range(run * each, (run + 1) * each))
                    )

    def _update_softmax(self, row: Size, i: Size, start: Size, count: Size) -> None:
        """Turn one row's scores into weights, and leave the factor that updates its earlier sums."""
        b, head, scoring = self.b, self.head, self.scoring
        state, query = _State(b, self.states[row + i]), self.first_row + row + i
        mask, before = head.mask(query), state.maximum.load(0)
        running = Variable(before)
        with b.loop(0, count, b.lanes) as at:
            for run in range(self.runs):
                scores, key = self.scores[i, run], start + run * self.run_length + at
                visible = b.min(count - at, b.min(self.end, head.end_key(query)) - key)
                masking = mask.load_broadcast(key, visible) if mask else None
                score = scoring.adjust(scores.load(at), masking)
                first = head.first_key(query) - key if scoring.before is not None else 0
                scores.store(at, score := hide_outside(b, score, first, visible))
                running.value = score.max(running.value)
        maximum = across_lanes(running.value, Vec.max)
        total = Variable(b.splat(0))
        with b.loop(0, count, b.lanes) as at:
            for scores in (self.scores[i, run] for run in range(self.runs)):
                scores.store(at, weights := scoring.weight(scores.load(at), maximum))
                total.value += weights
        self.factors[i].store(0, factor := scoring.weight(before, maximum))
        state.maximum.store(0, maximum)
        state.total.store(0, state.total.load(0).fma(factor, total.value))

    def _mix(self, row: Size, start: Size, count: Size) -> None:
        b, size = self.b, self.attention.value_size
        most = max(1, (b.target.registers - self.height - 2) // self.height)
        passes = ceil_div(ceil_div(size, b.lanes), most)
        for first, channels in b.tiles(size, round_up(ceil_div(size, passes), b.lanes)):
            self._mix_channels(row, start, count, first, b.range(channels).high)

    def _mix_channels(self, row: Size, start: Size, count: Size, first: Size, channels: int) -> None:
        b, head, runs = self.b, self.head, self.runs

        def weight(i: int, step: Size) -> Vec:
            return self.scores[i, step % runs].splat(step // runs)

        def value(vector: int, step: Size) -> Vec:
            source, at = head.value(self._key(step % runs, start + step // runs)), vector * b.lanes
            if source.starts_line(at):
                self._prefetch(head.key, row, start, step, first + at)
            return source.load(first + at, channels - at)

        initial = tile_of(self.height, ceil_div(channels, b.lanes), b.splat(0))
        sums = contract(b, initial, count * runs, weight, value, unroll=runs)
        for i, parts in enumerate(sums):
            output, factor = self.states[row + i].after(first), self.factors[i].load(0)
            for at, part in zip(range(0, channels, b.lanes), parts):
                output.store(at, output.load(at).fma(factor, part))
