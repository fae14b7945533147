"""Fused attention with the head in the vector lanes, for the few queries of decoding.

Memory sets the pace here. Keys and values are read in place and once, a partial vector pads the
head, and each product prefetches what the other will read next.
"""

from shapewise.dialects.panels import ceil_div, round_up
from shapewise.dialects.plan import Plan
from shapewise.lowering.buffers import scratch, temporary
from shapewise.lowering.builder import Builder
from shapewise.lowering.indices import Size, Truth
from shapewise.lowering.kernels.contract import contract, dot_columns, dot_products, tile_of
from shapewise.lowering.kernels.heads import Attention, Head
from shapewise.lowering.kernels.lanes import across_lanes
from shapewise.lowering.kernels.scoring import LOWEST, hide_outside, key_blocks, reciprocal
from shapewise.lowering.kernels.staging import stage_row, vectors
from shapewise.lowering.vectors import Variable, Vec
from shapewise.lowering.views import View

_MAX_TILE_ROWS = 8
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
        task = _Task(b, head, first_row, states, height, plan.block_columns)

        first, end = head.first_key(first_row), head.end_key(first_row + block_rows - 1)
        if partial:
            share = ceil_div(b.max(end - first, 0), splits)
            first, end = first + split * share, b.min(end, first + (split + 1) * share)
        with b.loop(0, round_up(rows, height)) as row:
            task.begin(row)
        for start, count in key_blocks(b, first, end, task.block):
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
    """The online softmax of a few rows, taken `height` at a time."""

    def __init__(
        self, b: Builder, head: Head, first_row: Size, states: View, height: int, block: int
    ) -> None:
        self.b, self.head, self.attention, self.scoring = b, head, head.attention, head.attention.scoring
        self.first_row, self.states, self.height = first_row, states, height
        self.block = round_up(block, b.lanes)
        self.queries = scratch(
            b, "queries", b.range(states.shape[0]).high, round_up(self.attention.head_size, b.lanes)
        )
        self.scores = scratch(b, "scores", height, self.block)
        self.factors = scratch(b, "factors", height, b.lanes)

    def begin(self, row: Size) -> None:
        b, state = self.b, _State(self.b, self.states[row])
        query = self.head.query(self.first_row + row)
        stage_row(b, query, self.attention.head_size, self.queries[row], self.scoring.dot_scale)
        with b.loop(0, state.sums.shape[0], b.lanes) as at:
            state.sums.store(at, b.splat(0))
        state.maximum.store(0, b.splat(LOWEST))

    def attend(self, row: Size, start: Size, count: Size) -> None:
        b, head, top = self.b, self.head, self.first_row + row
        has_work: Truth = True
        if self.scoring.has_edges and b.range(row).high > 0:
            has_work = (head.end_key(top + self.height - 1) > start) & (head.first_key(top) < start + count)
        with b.when(has_work):
            self._score(row, start, count)
            with b.loop(0, self.height) as i:
                self._update_softmax(row, i, start, count)
            self._mix(row, start, count)

    def _score(self, row: Size, start: Size, count: Size) -> None:
        b, width = self.b, dot_columns(self.b, self.height)
        queries = [self.queries[row + i] for i in range(self.height)]
        with b.loop(0, count, width) as first:
            keys = [start + b.min(first + i, count - 1) for i in range(width)]
            values = [self.head.value(key) for key in keys]
            rows = [self.head.key(key) for key in keys]
            dots = dot_products(
                b, queries, rows, self.attention.head_size, lambda i, at: values[i].prefetch(at)
            )
            for i, vector in enumerate(dots):
                self.scores[i].store(first, vector)

    def _update_softmax(self, row: Size, i: Size, start: Size, count: Size) -> None:
        """Turn one row's scores into weights, and leave the factor that updates its earlier sums."""
        b, head, scoring = self.b, self.head, self.scoring
        scores, state, query = self.scores[i], _State(b, self.states[row + i]), self.first_row + row + i
        mask, end = head.mask(query), b.min(count, head.end_key(query) - start)
        before = state.maximum.load(0)
        running = Variable(before)
        with b.loop(0, count, b.lanes) as at:
            score = scoring.adjust(
                scores.load(at), mask.load_broadcast(start + at, count - at) if mask else None
            )
            scores.store(at, score := hide_outside(b, score, head.first_key(query) - start - at, end - at))
            running.value = score.max(running.value)
        maximum = across_lanes(running.value, Vec.max)
        total = Variable(b.splat(0))
        with b.loop(0, count, b.lanes) as at:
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
        b, head = self.b, self.head

        def value(vector: int, key: Size) -> Vec:
            at = vector * b.lanes
            if (next_key := head.key(start + key + self.block)).starts_line(at):
                next_key.prefetch(first + at)
            return head.value(start + key).load(first + at, channels - at)

        initial = tile_of(self.height, ceil_div(channels, b.lanes), b.splat(0))
        sums = contract(b, initial, count, lambda i, key: self.scores[i].splat(key), value, unroll=1)
        for i, parts in enumerate(sums):
            output, factor = self.states[row + i].after(first), self.factors[i].load(0)
            for at, part in zip(range(0, channels, b.lanes), parts):
                output.store(at, output.load(at).fma(factor, part))
