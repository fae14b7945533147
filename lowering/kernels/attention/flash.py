"""Fused attention: a fold over blocks of keys, as in FlashAttention (Dao et al., 2022).

Each block gives its own maximum, the total of its weights, and its values mixed by those. `_combine` joins
two such results, whether of blocks in turn or of tasks side by side.

For many queries, those are in the vector lanes. Keys and values are then only ever broadcast, so any head
size works, and the softmax needs no sum across lanes. For the few queries of decoding, the head is in the
lanes. Memory sets the pace there: a task's points run on from one head into the next, so that it can walk a
cache, whose heads lie side by side, once from end to end.
"""

from shapewise.dialects.elements import BOOL, F32, I32
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import Plan
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Formula, Index, all_of, greatest, least
from shapewise.lowering.kernels.attention.heads import Attention, Head
from shapewise.lowering.kernels.attention.schedule import head_schedule, queries_schedule, unroll_of_scores
from shapewise.lowering.kernels.attention.scoring import only_where
from shapewise.lowering.kernels.attention.survey import Survey
from shapewise.lowering.loops.elementary import HEADROOM, LOWEST
from shapewise.lowering.loops.indices import identical
from shapewise.lowering.loops.views import View


class Flash:
    def __init__(self, attention: Attention, plan: Plan) -> None:
        self.t, self.attention, self.scoring, self.sizes = (
            attention.t,
            attention,
            attention.scoring,
            attention.heads,
        )
        self.by_head = plan.kernel == "head"
        self.schedule = (head_schedule if self.by_head else queries_schedule)(
            self.sizes, self.t.b.target, plan
        )
        self.survey = Survey(attention, self.schedule)

    def emit(self) -> None:
        t, schedule, keys = self.t, self.schedule, self.attention.keys
        batches, heads, rows = self.attention.extent(schedule)
        self.per_head = tiles = ceil_div(rows, schedule.tile_rows)
        sizes = {"b": batches, "i": heads * tiles} if self.by_head else {"b": batches, "h": heads, "i": tiles}
        work = keys * schedule.tile_rows * (self.sizes.head_size + self.sizes.value_size)
        with t.grid(
            "attention", sizes, schedule.threads, work, interleave=schedule.tiles > 1 and schedule.tiles
        ) as point:
            if self.by_head:
                batch, self.tile = point
                head, tile = t.index("h", self.tile // (tiles or 1)), self.tile % (tiles or 1)
            else:
                # Late rows see the most keys under causality, so they go first and threads finish together.
                batch, head, tile = *point[:2], tiles - 1 - point[2] if self.scoring.has_edges else point[2]
            self.head = Head(self.attention, schedule, batch, head)
            self.row = t.range("row", tile * schedule.tile_rows, rows, schedule.tile_rows, padded=True)
            self.d, self.channel = (
                t.range("d", 0, self.sizes.head_size),
                t.range("channel", 0, self.sizes.value_size),
            )
            self._finish(*self._fold(tile))

    def _lanes(self, *others: Formula) -> None:
        self.t.lanes_last(*((self.row, *others) if self.by_head else (*others, self.row)))

    def _fold(self, tile: Index) -> list[Tile]:
        t, head, row, schedule = self.t, self.head, self.row, self.schedule
        t.lanes_last(row, self.d)
        queries = self.scoring.scaled(t.load(t.memory(self.attention.q)[*head.point(row), self.d]).to(F32))
        queries = t.hold(
            queries, "queries", [row, self.d] if self.by_head else [self.d, row], not self.by_head
        )
        first, end = head.first_key(row.first), head.end_key(row.end - 1)
        # One block needs no fold, unless that is what fetches ahead, or passes over what the masks hide.
        keys, has_fold = self.attention.keys, self.by_head or self.scoring.has_masks
        if isinstance(keys, int) and keys <= schedule.block and schedule.tiles == 1 and not has_fold:
            return self._block(queries, tile, t.range("key", first, end, max(1, keys)))
        init = [t.constant(LOWEST, name="lowest"), *[t.constant(0, name="zero")] * 2]
        splits, names = schedule.splits_for(keys, least, greatest), ("top", "total", "mixed")
        with t.fold("key", first, end, schedule.block, init, self._combine, splits, names) as fold:
            fold.yields(*self._block(queries, tile, fold.index))
        return fold.results

    def _block(self, queries: Tile, tile: Index, block: Formula) -> list[Tile]:
        t, schedule = self.t, self.schedule
        key, needs_masks = self.survey.visible(self.head, tile, block)
        keys, values = self._keys_and_values(block, key)
        self._lanes(key)
        scores = self._adjusted(self._scores(keys, queries, block, key), key, needs_masks)
        top = t.reduce("max", scores, key, "top", finite=True)
        weights = t.hold(self.scoring.weight(scores, top) * t.constant(HEADROOM, name="headroom"), "weights")
        total = t.reduce("sum", weights, key, "total", ways=schedule.ways > 1 and schedule.ways)
        self._lanes(self.channel)
        if self.by_head:
            self._fetch_ahead(self.attention.v, key, self.channel)
        mixed = t.dot(values, weights, key, "mixed", rows=schedule.mix_rows, vectors=schedule.mix_vectors)
        return [top, total, mixed]

    def _combine(self, first: list[Tile], second: list[Tile]) -> list[Tile]:
        top = self.t.hold(first[0].max(second[0]), "top")
        factors = [self.t.hold(self.scoring.weight(part[0], top), "factor") for part in (first, second)]
        return [top, *(a.fma(factors[0], b * factors[1]) for a, b in zip(first[1:], second[1:]))]

    def _keys_and_values(self, block: Formula, key: Formula) -> list[Tile]:
        """In place, or else widened to dense f32, once for all the points of a task."""
        t, found = self.t, []
        for view, channel, name in (
            (self.attention.k, self.d, "keys"),
            (self.attention.v, self.channel, "values"),
        ):
            t.lanes_last(block, key, channel)
            if self.schedule.is_staged:
                staged = t.hold(
                    t.load(self.head.of_key(view, block, channel)).to(F32), name, [block, channel]
                )
                found.append(staged if key == block else t.load(staged[key, channel], name))
            else:
                found.append(t.load(self.head.of_key(view, key, channel), name))
        return found

    def _scores(self, keys: Tile, queries: Tile, block: Formula, key: Formula) -> Tile:
        t, head, schedule, k, v = self.t, self.head, self.schedule, self.attention.k, self.attention.v
        if self.by_head:
            t.prefetch(head.of_key(k, block, self.d), first=True)
            t.prefetch(head.of_key(v, block, self.channel), first=True)
            self._fetch_ahead(k, key, self.d)
            return t.dot(queries, keys, self.d, "scores", kernel="inner", rows=schedule.tile_rows)
        if schedule.keys_ahead:
            t.prefetch(head.of_key(v, key, self.channel), spread=True, level=1)
            t.prefetch(
                head.of_key(k, key + schedule.tile_keys + schedule.keys_ahead, self.d), spread=True, level=1
            )
        unroll = unroll_of_scores(t.b.lanes, schedule.mix_vectors)
        ways = schedule.ways > 1 and schedule.ways
        return t.dot(keys, queries, self.d, "scores", rows=schedule.tile_keys, unroll=unroll, ways=ways)

    def _fetch_ahead(self, view: View, key: Formula, channel: Formula) -> None:
        """What the task reads next: its next point's part of this block, or its first point's of the next."""
        points = self.schedule.tiles
        place = self.tile % points + 1
        head = (self.tile - self.tile % points + place % points) // (self.per_head or 1)
        ahead = key + place // points * self.schedule.block
        self.t.prefetch(self.head.of_key(view, ahead, channel, head), spread=True, level=1)

    def _adjusted(self, scores: Tile, key: Formula, needs_masks: Index) -> Tile:
        """Most blocks lie clear of the masks and the edges, and are not touched for them."""
        t, head, row, scoring = self.t, self.head, self.row, self.scoring

        def load(view: View) -> Tile:
            return self._beside_scores(view, key)

        if (modified := scoring.modified(scores, load)) is not scores:
            scores = t.hold(modified, "scores", [row, key] if self.by_head else [key, row])
        if scoring.has_masks:
            with t.when(needs_masks, scores) as masking:
                masking.yields(scoring.masked(scores, load))
            scores = masking.results[0].named("scores")
        if not scoring.has_edges or head.queries == 1:
            return scores
        is_on_edge: Index = 0
        query, shown = key - head.first_position, []
        if scoring.after is not None:
            is_on_edge |= head.end_key(row.first) < key.end
            shown.append(row >= (query - scoring.after) * head.group)
        if scoring.before is not None:
            is_on_edge |= head.first_key(row.end - 1) > key.first
            shown.append(row < (query + scoring.before + 1) * head.group)
        with t.when(is_on_edge, scores) as hiding:
            hiding.yields(only_where(t.indices(all_of(shown), BOOL, "visible"), scores))
        return hiding.results[0].named("scores")

    def _beside_scores(self, view: View, key: Formula) -> Tile:
        """Gathering a column for each key would take several times as long as transposing the tile's part."""
        t, row = self.t, self.row
        tile = t.load(t.broadcast(view, (*self.head.point(row), key)))
        names = [axis.name for axis in tile.axes]
        if self.by_head or "row" not in names or (self.head.group == 1 and identical(view.strides[2], 1)):
            return tile
        if len(names) == 1:
            return t.hold(tile)
        wide = I32 if tile.element is BOOL else F32 if tile.element.is_float else tile.element
        held = t.hold(tile.to(wide), None, [key, row], transposes=True)
        return held.differs(0) if tile.element is BOOL else held

    def _finish(self, top: Tile, total: Tile, mixed: Tile) -> None:
        t, head, row, out = self.t, self.head, self.row, self.attention.out
        if self.scoring.spelled == "guarded":
            mixed = self._guarded(total, mixed)
        factor = self.scoring.reciprocal(top, total, head.length, head.point(row)[1:2], HEADROOM)
        result, point = (
            (mixed * t.hold(factor, "inverse", [row])).named("result"),
            (*head.point(row), self.channel),
        )
        if isinstance(out, View):
            t.store(result, t.memory(out)[point], transposes=not self.by_head)
            return
        if not self.by_head:  # so that the epilogue is emitted once, and not for each lane
            result = t.hold(result, "result", [row, self.channel], transposes=True)
        t.lanes_last(row, self.channel)
        out(t, result, point)

    def _guarded(self, total: Tile, mixed: Tile) -> Tile:
        """A guard makes a row's weights zeros if they are NaN. Zero times a value may still be NaN."""
        t, is_nan = self.t, total.differs(total)
        with t.when(t.reduce("max", is_nan.to(I32), self.row).formula > 0, mixed) as guard:
            key, order = t.range("key", 0, self.head.length), t.order
            t.lanes_last(key, self.channel)
            zeros = t.reduce(
                "sum", t.load(self.head.of_key(self.attention.v, key, self.channel)).to(F32) * 0, key
            )
            t.order = order
            guard.yields(is_nan.where(zeros, mixed))
        return guard.results[0]
