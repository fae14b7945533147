"""Top-k as a reducer: each row keeps its best few in order, and a key that beats the last is inserted.

Rows are in the lanes. Far along the keys, few are inserted, and the others cost one comparison.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from shapewise.dialects.elements import BOOL, F32, I32
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Formula, greatest
from shapewise.lowering.streams.terms import Term
from shapewise.lowering.tiles.kernels import Kernels

_INFINITY, _AFTER_ALL = 0x7F800000, 0x7FFFFFFF


class TopK:
    def __init__(self, t: Kernels, term: Term, slots: Sequence[Formula], row: Formula) -> None:
        """`slots` has the range of the results, unless there is only one."""
        self.t, self.row, self.is_descending = t, row, term.detail[2]
        self.slot = slots[0] if slots else t.range("slot", 0, 1)
        self.count = term.detail[1].size if slots else 1
        starts = {
            "ranks": t.constant(_AFTER_ALL, I32),
            "positions": t.constant(0, I32),
            "values": t.constant(math.nan),
        }
        t.lanes_last(self.slot, row)
        self.state = [t.hold(tile, name, [self.slot, row]) for name, tile in starts.items()]
        self._taken: object = None

    def _rank(self, x: Tile) -> Tile:
        """An i32 that is less for what comes earlier. The two zeros are equal, and NaN is the greatest."""
        bits = self.t.bitcast(x, I32)
        size = bits & _AFTER_ALL
        rank = (size > _INFINITY).where(_INFINITY + 1, (bits < 0).where(0 - size, size))
        return 0 - rank if self.is_descending else rank

    def taking(self, scores: Tile, keys: Formula) -> TopK:
        t, row, slot = self.t, self.row, self.slot
        if self._taken is scores:
            return self
        self._taken, is_turned = scores, len(scores.axes) > 1 and scores.axes[-1] == keys.atom.type.axes[0]
        t.lanes_last(keys, row)
        scores = t.hold(scores.to(F32), "scores", [keys, row], transposes=is_turned)
        with t.fold(
            "position", keys.first, keys.end, None, self.state, names=("ranks", "positions", "values")
        ) as fold:
            t.lanes_last(slot, row)
            ranks, score = fold.state[0], t.load(scores[fold.index, row], "score")
            last = t.load(fold.state[2][self.count - 1, row], "last")
            # No NaN loses here, so ranks decide those, and fill the empty slots.
            loses = t.map("le" if self.is_descending else "ge", score, last)
            t.skip(t.reduce("any", t.map("not", loses), row).formula <= 0)
            rank = self._rank(score).named("rank")
            earlier = [t.load(tile[greatest(slot - 1, 0), row], "earlier") for tile in fold.state]
            is_passed = t.indices(slot >= 1, BOOL) & (rank < earlier[0])
            new = rank, t.indices(fold.index, I32), score
            fold.yields(
                *(
                    (rank < ranks).where(is_passed.where(*pair), own)
                    for *pair, own in zip(earlier, new, fold.state)
                )
            )
        self.state = fold.results
        return self

    def part(self, term: Term) -> Tile:
        tile = self.state[1 if term.detail[3] == "positions" else 2]
        point = (
            self.slot if term.detail[1] else 0,
            self.row if term.axes - {term.detail[1]} else self.row.first,
        )
        return self.t.load(tile[point], term.detail[3]).to(term.element)
