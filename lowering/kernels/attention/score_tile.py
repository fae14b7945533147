"""Mods, the cap, masks and edges, applied to scores that have queries in their lanes."""

from collections.abc import Callable

from xdsl.ir import SSAValue

from shapewise.dialects.elements import BOOL, I32, element_of
from shapewise.lowering.kernels.attention.heads import Head
from shapewise.lowering.kernels.attention.mods import KEY_AXIS, QUERY_AXIS, Mod
from shapewise.lowering.kernels.attention.scoring import only_where
from shapewise.lowering.kernels.attention.survey import Span
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, identical, static
from shapewise.lowering.loops.lanes import transpose
from shapewise.lowering.loops.pointwise import in_registers, widen
from shapewise.lowering.loops.staging import columns_of
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View


class ScoreTile:
    """`scores` is [key, query], for the keys of the span and the rows from `row` on."""

    def __init__(self, b: Builder, head: Head, scores: View, row: Size, span: Span) -> None:
        self.b, self.head, self.scores, self.row, self.span = b, head, scores, row, span
        self.scoring, self.width = head.attention.scoring, static(scores.shape[1])
        self.lanes = range(0, self.width, b.lanes)

    def adjust(self) -> None:
        b, head, scoring, span = self.b, self.head, self.scoring, self.span
        if scoring.score_mod:
            modified = self._prepared(scoring.score_mod)
            self._rewrite(lambda key, lane, score: scoring.cap(modified(key, lane, score)))
        elif scoring.softcap:
            self._rewrite(lambda key, lane, score: scoring.cap(score))
        with b.when(span.needs_masks):
            if scoring.mask:
                self._apply_mask(scoring.mask)
            if scoring.mask_mod:
                shows = self._prepared(scoring.mask_mod)
                self._rewrite(lambda key, lane, score: only_where(shows(key, lane, None), score))
        if scoring.has_edges:
            last_row = self.row + self.width - 1
            with b.when(
                (head.end_key(self.row) < span.start + span.count) | (head.first_key(last_row) > span.start)
            ):
                self._hide_edges()

    def _rewrite(self, rewrite: Callable[[Size, int, Vec], Vec]) -> None:
        with self.b.loop(0, self.span.count) as at:
            for lane in self.lanes:
                self.scores[at].store(lane, rewrite(self.span.start + at, lane, self.scores[at].load(lane)))

    def _prepared(self, mod: Mod) -> Callable[[Size, int, Vec | None], Vec]:
        """The mod at a key and a lane. What is quicker to load before a loop over the keys is loaded now."""
        loaders = {argument: self._loader(mod, argument) for argument in mod.inputs}
        return lambda key, lane, score: mod.evaluate(lambda argument: loaders[argument](key, lane), score)

    def _loader(self, mod: Mod, argument: SSAValue) -> Callable[[Size, int], Vec]:
        b, head, view, element = self.b, self.head, mod.inputs[argument], element_of(argument)

        def load(key: Size, lane: int) -> Vec:
            row = self.row + lane
            return mod.load(argument, (*head.point(row), key), QUERY_AXIS, b.max(head.rows - row, 0))

        if identical(view.strides[KEY_AXIS], 0):
            shared = {lane: load(0, lane) for lane in self.lanes}
            return lambda key, lane: shared[lane]
        if any(identical(view.strides[QUERY_AXIS], stride) for stride in (0, 1)):
            return load
        # Gathering a column for each key would take several times as long as transposing the tile's part.
        wide = I32 if element is BOOL else in_registers(element)
        columns = scratch(b, "columns", *map(static, self.scores.shape), element=wide)
        with b.loop(0, self.width, b.lanes) as lane:
            rows = [view[head.point(self.row + lane + i)].after(self.span.start) for i in range(b.lanes)]
            for start, count in b.tiles(self.span.count, b.lanes):
                for i, column in enumerate(transpose([row.raw(start, count).to(wide) for row in rows])):
                    columns[start + i].store(lane, column)
        return lambda key, lane: widen(columns[key - self.span.start].raw(lane), element)

    def _apply_mask(self, mask: View) -> None:
        b, head, under_mask = self.b, self.head, self.scoring.under_mask
        if identical(mask.strides[2], 0) and (head.group == 1 or identical(mask.strides[1], 0)):
            self._rewrite(lambda key, lane, score: under_mask(score, mask[head.point(0)].splat(key)))
            return
        with b.loop(0, self.width, b.lanes) as lane:
            rows = [mask[head.point(self.row + lane + i)].after(self.span.start) for i in range(b.lanes)]
            for at, column in columns_of(b, rows, self.span.count):
                self.scores[at].store(lane, under_mask(self.scores[at].load(lane), column))

    def _hide_edges(self) -> None:
        """Apply causality and the window, by comparing each lane's row with the rows that see the key."""
        scoring, head, row = self.scoring, self.head, self.row
        rows = {lane: (self.b.lane_numbers() + lane).min(head.rows - 1 - row) for lane in self.lanes}

        def hide(key: Size, lane: int, score: Vec) -> Vec:
            query = key - head.first_position
            if scoring.after is not None:
                score = only_where(rows[lane] >= (query - scoring.after) * head.group - row, score)
            if scoring.before is not None:
                score = only_where(rows[lane] < (query + scoring.before + 1) * head.group - row, score)
            return score

        self._rewrite(hide)
