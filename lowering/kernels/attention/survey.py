"""Which keys of a block a tile of rows sees, so that hidden ones cost nothing and shown ones no masking.

Causality and windows are arithmetic. Masks are surveyed by a kernel of their own, once for all the
heads and batch rows that share them.
"""

from dataclasses import dataclass

from shapewise.dialects.elements import I16, I32
from shapewise.dialects.panels import ceil_div
from shapewise.lowering.kernels.attention.heads import Attention, Head, key_blocks
from shapewise.lowering.kernels.attention.schedule import Schedule
from shapewise.lowering.kernels.attention.scoring import HIDDEN, hide_outside
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, Truth, identical
from shapewise.lowering.loops.staging import Rows, vectors
from shapewise.lowering.loops.vectors import Variable
from shapewise.lowering.loops.views import View

_FIRST, _END, _UNMASKED = range(3)
"""What is noted of a tile's block: where its visible keys start and end, and how many need no masking."""
_WORK_PER_SCORE = 8
_TAME = 1e36
"""If the squares in each lane of q and k sum to less, no score overflows."""


@dataclass(frozen=True)
class Span:
    """The keys that a tile must visit. `count` may be negative."""

    start: Size
    count: Size
    needs_masks: Truth


class Survey:
    def __init__(self, b: Builder, attention: Attention, schedule: Schedule) -> None:
        self.b, self.scoring, self.schedule = b, attention.scoring, schedule
        if not self.scoring.has_masks:
            return
        by_batch, by_head, by_query = (
            any(not identical(view.strides[axis] * (view.shape[axis] - 1), 0) for view in self.scoring.masks)
            for axis in range(3)
        )
        batch, heads, rows = attention.extent(schedule)
        self.rows_differ = by_query or (by_head and schedule.group > 1)
        grid = (
            batch if by_batch or attention.lengths else b.min(batch, 1),
            heads if by_head else b.min(heads, 1),
            ceil_div(rows, schedule.tile_rows) if self.rows_differ else b.min(rows, 1),
        )
        self.varies = (by_batch or bool(attention.lengths), by_head, self.rows_differ)
        keys = attention.keys
        self.notes = temporary(b, (*grid, ceil_div(attention.k.shape[2], schedule.block), 3), I16)
        work = keys * (b.min(rows, schedule.tile_rows) if self.rows_differ else 1) * _WORK_PER_SCORE
        with b.parallel("survey masks", grid, schedule.threads, work) as point:
            head = Head(b, attention, schedule, *point[:2])
            first_row = point[2] * schedule.tile_rows
            end_row = b.min(first_row + schedule.tile_rows, rows) if self.rows_differ else rows
            with b.loop(0, ceil_div(keys, schedule.block)) as block:
                self._note(head, first_row, end_row, block * schedule.block, self.notes[(*point, block)])
        if self.scoring.spelled:
            self.is_tame = temporary(b, (batch, heads), I16)
            work = keys * (attention.heads.head_size + attention.heads.value_size) * b.lanes
            with b.parallel("survey heads", (batch, heads), schedule.threads, work) as point:
                self._note_tameness(Head(b, attention, schedule, *point), grid[2])

    def _notes_of(self, head: Head, tile: Size) -> View:
        point = head.batch, head.number, tile
        return self.notes[[at if varies else 0 for at, varies in zip(point, self.varies)]]

    def _note_tameness(self, head: Head, tiles: Size) -> None:
        """Spelled out, a hidden key still spreads NaN: by zero times its value, or by -inf plus its score.

        So a head skips keys only if they are tame: small enough to give neither.
        """
        b, scoring, block = self.b, self.scoring, self.schedule.block
        squares = Variable(b.splat(0))

        def add_squares(row_at: Rows, start: Size, end: Size) -> None:
            with b.loop(start, end) as row:
                line, of_row = row_at(row), Variable(b.splat(0))
                for at, count in vectors(b, line.shape[0]):
                    part = line.load(at, count)
                    of_row.value = part.fma(part, of_row.value)
                squares.value += of_row.value

        for number, start, end in key_blocks(b, 0, head.length, block):
            skips = Variable(b.splat(0, I32))
            with b.loop(0, tiles) as tile:
                first, last = map(self._notes_of(head, tile)[number].load_index, (_FIRST, _END))
                skips.value += b.select(last - first < end - start, 1, 0)
            with b.when((skips.value > 0).any()):
                add_squares(head.value, start, end)
                if scoring.adds_mask:
                    add_squares(head.key, start, end)
                    squares.value += 1
        if scoring.adds_mask:
            with b.when((squares.value > 0).any()):  # some keys are skipped
                add_squares(head.query, 0, head.rows)
        scale = scoring.dot_scale(b)
        is_wild = (~(squares.value * (scale * scale + 1) < _TAME)).any()
        may_be_anything = scoring.adds_mask and scoring.score_mod
        self.is_tame[head.batch].store_index(head.number, 0 if may_be_anything else b.select(is_wild, 0, 1))

    def _note(self, head: Head, first_row: Size, end_row: Size, start: Size, note: View) -> None:
        b, block = self.b, self.schedule.block
        for field, initial in (_FIRST, block), (_END, 0), (_UNMASKED, 0):
            note.store_index(field, initial)
        end = b.min(block, head.end_key(end_row - 1) - start)
        with b.loop(b.clamp(head.first_key(first_row) - start, 0, block), end, b.lanes) as at:
            count = b.min(end - at, b.lanes)
            is_shown, is_masked = self._probe(head, first_row, end_row, start + at, count)
            with b.when(is_shown):
                note.store_index(_FIRST, b.min(note.load_index(_FIRST), at))
                note.store_index(_END, at + count)
                note.store_index(_UNMASKED, note.load_index(_UNMASKED) + b.select(is_masked, 0, count))

    def _probe(
        self, head: Head, first_row: Size, end_row: Size, key: Size, count: Size
    ) -> tuple[Truth, Truth]:
        """Whether the masks show any of these scores, and whether they change any."""
        b, zeros = self.b, self.b.splat(0)
        shown, changed = Variable(zeros), Variable(zeros)

        def look(row: Size) -> None:
            added = self.scoring.masked(zeros, (*head.point(row), key), count)
            shown.value = added.equals(HIDDEN).where(shown.value, 1)
            changed.value = added.equals(0).where(changed.value, 1)

        def any_lane(flags: Variable) -> Truth:
            return (hide_outside(b, flags.value, 0, count) > 0).any()

        look(first_row)
        if self.rows_differ:
            # One row settles it for a bias, which is then not read twice.
            is_settled = any_lane(shown) & any_lane(changed)
            with b.loop(first_row + 1, b.select(is_settled, 0, end_row)) as row:
                look(row)
        return any_lane(shown), any_lane(changed)

    def span(self, head: Head, row: Size, block: Size, start: Size, end: Size) -> Span:
        """What the tile at `row` sees of the keys from `start` to `end`, which lie in one block."""
        b, schedule = self.b, self.schedule
        needs_masks: Truth = False
        if self.scoring.has_edges:
            start, end = (
                b.max(start, head.first_key(row)),
                b.min(end, head.end_key(row + schedule.tile_rows - 1)),
            )
        if self.scoring.has_masks:
            note = self._notes_of(head, row // schedule.tile_rows)[block]
            first, last, unmasked = map(note.load_index, (_FIRST, _END, _UNMASKED))
            if self.scoring.spelled:
                is_tame = self.is_tame[head.batch].load_index(head.number) > 0
                first, last = b.select(is_tame, first, 0), b.select(is_tame, last, schedule.block)
            start, end = (
                b.max(start, block * schedule.block + first),
                b.min(end, block * schedule.block + last),
            )
            needs_masks = unmasked < last - first
        return Span(start, b.min(end - start, schedule.block), needs_masks)
