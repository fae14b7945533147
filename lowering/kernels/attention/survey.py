"""Which keys of a block a tile of rows sees, so that hidden ones cost nothing and shown ones no masking.

Causality and windows are arithmetic. Masks are surveyed by a kernel of their own, once for all the
heads and batch rows that share them.
"""

from shapewise.dialects.elements import F32, I32
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Formula, Index, clamp, greatest, least, select
from shapewise.lowering.kernels.attention.heads import Attention, Head
from shapewise.lowering.kernels.attention.schedule import Schedule
from shapewise.lowering.kernels.attention.scoring import HIDDEN
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.indices import identical
from shapewise.lowering.tiles.kernels import formulas

_BEFORE, _END, _MASKED = range(3)
"""What is noted of a tile's block: how far before its end the visible keys start, where they end, and
whether any of those needs masking."""
_WORK_PER_SCORE = 8
_TAME = 1e36
"""If the squares of q and k sum to less, no score overflows."""


class Survey:
    def __init__(self, attention: Attention, schedule: Schedule) -> None:
        self.t, self.attention, self.scoring, self.schedule = (
            attention.t,
            attention,
            attention.scoring,
            schedule,
        )
        if not self.scoring.has_masks:
            return
        t, b, keys = self.t, self.t.b, attention.keys
        by_batch, by_head, by_query = (
            any(not identical(view.strides[axis] * (view.shape[axis] - 1), 0) for view in self.scoring.masks)
            for axis in range(3)
        )
        batch, heads, queries, _ = attention.q.shape
        self.rows_differ = by_query or (by_head and schedule.group > 1)
        self.varies = (by_batch or bool(attention.lengths), by_head, self.rows_differ)
        whole = batch, heads // schedule.group, ceil_div(queries * schedule.group, schedule.tile_rows)
        grid = [size if varies else b.min(size, 1) for size, varies in zip(whole, self.varies)]
        self.notes = t.memory(temporary(b, (*grid, ceil_div(attention.k.shape[2], schedule.block), 3), I32))
        rows = least(attention.extent(schedule)[2], schedule.tile_rows) if self.rows_differ else 1
        with (
            t.grid(
                "survey masks",
                dict(zip("bhi", formulas(grid))),
                schedule.threads,
                keys * rows * _WORK_PER_SCORE,
            ) as point,
            t.fold("block", 0, ceil_div(keys, schedule.block)) as blocks,
        ):
            self._note(Head(attention, schedule, *point[:2]), point[2], blocks.index)
        if self.scoring.spelled:
            self.is_tame = t.memory(temporary(b, whole[:2], I32))
            work = keys * (attention.heads.head_size + attention.heads.value_size) * b.lanes
            with t.grid("survey heads", dict(zip("bh", formulas(whole))), schedule.threads, work) as point:
                self._note_tameness(Head(attention, schedule, *point), formulas(grid)[2])

    def _noted(self, head: Head, tile: Index, block: Index, field: int) -> Formula:
        point = head.batch, head.number, tile
        return self.notes[*(at if varies else 0 for at, varies in zip(point, self.varies)), block, field]

    def _note(self, head: Head, tile: Index, block: Index) -> None:
        t, size, height = self.t, self.schedule.block, self.schedule.tile_rows
        first_row = tile * height
        end_row = least(first_row + height, head.rows) if self.rows_differ else head.rows
        end = least(head.end_key(end_row - 1), (block + 1) * size)
        key = t.range("key", greatest(head.first_key(first_row), block * size), end, size)

        def probe(end_row: Index, height: int) -> list[Tile]:
            """For each key, whether the masks show any of its scores, and whether they change any."""
            row = t.range("row", first_row, end_row, height)
            t.lanes_last(row, key)
            added = self.scoring.masked(
                t.constant(0), lambda x: t.load(t.broadcast(x, (*head.point(row), key)))
            )
            return [
                t.reduce("max", flags.to(I32), row, also=[key]) > 0
                for flags in (added.differs(HIDDEN), added.differs(0))
            ]

        def greatest_where(flags: Tile, numbers: Tile | float) -> Tile:
            return t.reduce("max", flags.where(numbers, t.constant(0, I32)), key).max(0)

        if self.rows_differ and self.scoring.adds_mask:
            # One row settles it for a bias, which is then not read twice.
            is_shown, is_changed = probe(end_row, 1)
            is_settled = (
                t.hold(greatest_where(is_changed, 1) - greatest_where(t.map("not", is_shown), 1)).formula > 0
            )
            end_row = select(is_settled, first_row + 1, end_row)
        is_shown, is_changed = probe(end_row, height if self.rows_differ else 1)
        place = t.indices(key - block * size, I32, "place")
        before, stop = (t.hold(greatest_where(is_shown, numbers)) for numbers in (size - place, place + 1))
        is_masked = greatest_where(is_changed & (size - place <= before) & (place < stop), 1)
        for field, note in (_BEFORE, before), (_END, stop), (_MASKED, is_masked):
            t.store(note, self._noted(head, tile, block, field))

    def _note_tameness(self, head: Head, tiles: Index) -> None:
        """Spelled out, a hidden key still spreads NaN: by zero times its value, or by -inf plus its score.

        So a head skips keys only if they are tame: small enough to give neither.
        """
        t, attention, scoring, size = self.t, self.attention, self.scoring, self.schedule.block
        d, channel = (
            t.range("d", 0, attention.heads.head_size),
            t.range("channel", 0, attention.heads.value_size),
        )

        def squares(access: Formula, rows: Formula, along: Formula) -> Tile:
            t.lanes_last(rows, along)
            tile = t.load(access).to(F32)
            return t.reduce("sum", t.reduce("sum", tile * tile, rows), along)

        with t.fold("key", 0, head.length, size, [t.constant(0)], lambda a, b: [a[0] + b[0]]) as fold:
            key, tile = fold.index, t.range("tile", 0, tiles)
            before, end = (
                t.load(self._noted(head, tile, key.first // size, field)) for field in (_BEFORE, _END)
            )
            t.skip(t.reduce("max", size - before - end, tile).formula + key.end - key.first <= 0)
            total = squares(head.of_key(attention.v, key, channel), key, channel)
            fold.yields(
                total + squares(head.of_key(attention.k, key, d), key, d) + 1 if scoring.adds_mask else total
            )
        (total,) = fold.results
        if scoring.adds_mask:
            with t.when(t.hold((total > 0).to(I32)).formula > 0, total) as skipping:  # some keys are skipped
                row = t.range("row", 0, head.rows)
                skipping.yields(total + squares(t.memory(attention.q)[*head.point(row), d], row, d))
            (total,) = skipping.results
        scale = scoring.number(scoring.scale, "scale")
        is_tame = (
            t.constant(0) if scoring.adds_mask and scoring.score_mod else total * (scale * scale + 1) < _TAME
        )
        t.store(is_tame, self.is_tame[head.batch, head.number])

    def visible(self, head: Head, tile: Index, block: Formula) -> tuple[Formula, Index]:
        """The keys of a block that a tile must visit, and whether it must apply the masks to them."""
        t, size = self.t, self.schedule.block
        if not self.scoring.has_masks:
            return block, 0
        number = t.index("block", block.first // size)
        before, end, is_masked = (
            clamp(self._noted(head, tile, number, field), 0, size) for field in range(3)
        )
        if self.scoring.spelled:
            is_wild = t.index("wild", self.is_tame[head.batch, head.number] <= 0)
            before, end, is_masked = (
                select(is_wild, size, before),
                select(is_wild, size, end),
                is_masked | is_wild,
            )
        key = t.range(
            "key",
            greatest(block.first, (number + 1) * size - before),
            least(block.end, number * size + end),
            size,
        )
        t.skip(key.end <= key.first)
        return key, is_masked
