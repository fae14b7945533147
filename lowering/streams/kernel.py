"""The tiles of a stream: a fold over blocks of keys, whose body and `combine` are those that were derived."""

import math
from collections.abc import Mapping, Sequence

from shapewise.dialects.elements import F32, I32
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Formula, Index, all_of, clamp, greatest, least, select
from shapewise.lowering.fusion.axes import Axis, wide
from shapewise.lowering.fusion.nodes import Node
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.indices import product
from shapewise.lowering.loops.views import View
from shapewise.lowering.streams.stream import unit_axis
from shapewise.lowering.streams.terms import Term, parts
from shapewise.lowering.streams.tiles import TermTiles
from shapewise.lowering.streams.top_k import TopK
from shapewise.lowering.tiles.kernels import formula

_TAME = 1e30
"""If the squares of a head's values sum to less, their products stay finite."""


class StreamKernel(TermTiles):
    def emit(self, outputs: Mapping[Node, View]) -> None:
        t, stream, plan = self.t, self.stream, self.plan
        flags = [(load, self._survey(load)) for load in stream.bounds.tame]
        tiles, keys = ceil_div(self.size(stream.row), plan.block_rows), self.size(stream.key)
        sizes = {f"b{n or ''}": self.size(axis) for n, axis in enumerate(stream.outer)} | {"i": tiles}
        work = keys * plan.block_rows * (16 + sum(axis.size for axis in stream.inner))
        with t.grid("stream", sizes, plan.threads, work) as (*point, tile):
            # Under a causal mask late rows see the most keys, so they go first and threads finish together.
            first = (tiles - 1 - tile if stream.bounds.shown else tile) * plan.block_rows
            is_padded = stream.has_rows_in_lanes and plan.block_rows == plan.tile_rows
            self.row = t.range("row", first, self.size(stream.row), plan.block_rows, padded=is_padded)
            self._begin(point)
            self.indices[stream.row] = self.row
            results = self._fold(flags) if stream.derivation else self._whole_rows()
            for (node, axes), result in zip(stream.reader.axes.items(), results):
                self._store(result, outputs[node], axes)

    def _begin(self, point: Sequence[Index]) -> None:
        stream = self.stream
        self.indices, self.known = dict(zip(stream.outer, point)), {}
        for axis in sorted(
            stream.inner, key=lambda axis: (axis in stream.reader.channels, axis.size, axis.index)
        ):
            self.indices[axis] = self.t.range(
                "channel" if axis in stream.reader.channels else "d", 0, axis.size
            )

    def _survey(self, load: Term) -> Formula:
        """For each point of the outer axes, the sum of the load's squares."""
        t, outer = self.t, [axis if axis in load.axes else None for axis in self.stream.outer]
        sizes = [axis.size_in(self.values.shapes) if axis else 1 for axis in outer]
        is_tame = t.memory(temporary(t.b, sizes, I32))
        work = formula(product(axis.size_in(self.values.shapes) for axis in load.axes - {*outer})) * t.b.lanes
        with t.grid(
            "survey", {f"b{n}": formula(size) for n, size in enumerate(sizes)}, self.plan.threads, work
        ) as point:
            self._begin(point)
            self.indices |= {
                axis: t.range("index", 0, self.size(axis))
                for axis in (self.stream.row, self.stream.key)
                if axis
            }
            axes = sorted(
                load.axes - {*outer},
                key=lambda axis: (
                    axis is unit_axis(load),
                    axis in self.stream.inner,
                    load.detail[1].index(axis),
                ),
            )
            t.lanes_last(*(ranges := self._ranges(axes)))
            total = t.load(self._subscript(load)).to(F32)
            total *= total
            for over in ranges if all(axis in self.stream.inner for axis in axes[1:]) else ranges[::-1]:
                total = t.reduce(
                    "sum",
                    total,
                    over,
                    lazy=len(total.axes) > 1
                    and not all(x.bound for x in total.axes if x not in over.atom.type.axes),
                )
            t.store(total < _TAME, is_tame[point])
        return is_tame

    def _visible_keys(self, flags: Sequence[tuple[Term, Formula]]) -> tuple[Index, Index]:
        """A mask `a * key + b >= 0` bounds them by the row at which b is greatest."""
        stream, keys = self.stream, self.size(self.stream.key)
        first: Index = 0
        end = keys
        for shown in stream.bounds.shown:
            step, row = (
                shown.terms[stream.key],
                self.row.end - 1 if shown.terms.get(stream.row, 0) > 0 else self.row.first,
            )
            rest = self._index(shown, {stream.key: 0, stream.row: row})
            if step < 0:
                end = least(end, greatest(rest - step, 0) // -step)
            else:
                first = greatest(first, greatest(step - 1 - rest, 0) // step)
        points = (
            [self.indices[axis] if axis in load.axes else 0 for axis in stream.outer] for load, _ in flags
        )
        is_tame = self.t.index("tame", all_of([flag[point] > 0 for (_, flag), point in zip(flags, points)]))
        return select(is_tame, first, 0), select(is_tame, end, keys)

    def _whole_rows(self) -> list[Term]:
        self.indices[self.stream.key] = self.t.range("key", 0, self.size(self.stream.key))
        self._compute(self.stream.reducers)
        return list(self.stream.reader.outputs.values())

    def _fold(self, flags: Sequence[tuple[Term, Formula]]) -> list[Term]:
        t, stream, derivation, plan = self.t, self.stream, self.stream.derivation, self.plan
        assert derivation
        states, combined = [state for state in stream.states if state.kind != "top"], derivation.combined()
        for term in parts(stream.states):  # what is the same for all blocks comes first
            for operand in term.operands if stream.key in term.axes or term.over is stream.key else ():
                if all(
                    stream.key not in part.axes and part.over is not stream.key for part in parts([operand])
                ):
                    self._operand(term, operand)

        def combine(first: Sequence[Tile], second: Sequence[Tile]) -> list[Tile]:
            inside = self.known
            self.known = dict(outside) | {
                derivation.leaf(state, side): tile
                for side, tiles in enumerate((first, second))
                for state, tile in zip(states, tiles)
            }
            for state in states:
                self._prepare(combined[state])
            joined = [self.tile(combined[state]) for state in states]
            self.known = inside
            return joined

        init = [t.constant(_identity(state), state.element) for state in states]
        names = [{"reduce_max": "top", "reduce_sum": "total"}.get(state.kind, "mixed") for state in states]
        tops = {
            term.detail[:3] + term.operands: TopK(t, term, self._ranges(wide([term.detail[1]])), self.row)
            for term in stream.states
            if term.kind == "top"
        }
        if tops:  # each insertion looks at the state, so this is a scan
            init = [t.hold(tile, None, self._layout(state)) for tile, state in zip(init, states)]
            init += [tile for top in tops.values() for tile in top.state]
        outside, self._tops = self.known, tops
        first, end = self._visible_keys(flags)
        splits = clamp(self.size(stream.key) // plan.block_columns, 1, plan.splits)
        with t.fold(
            "key",
            first,
            end,
            plan.block_columns,
            init,
            None if tops else combine,
            1 if tops else splits,
            names,
        ) as fold:
            self.indices[stream.key], self.known = fold.index, dict(outside)
            self._carry(fold.state[len(states) :])
            self._compute(stream.states)
            own = [self.tile(state) for state in states]
            fold.yields(
                *(combine(fold.state, own) if tops else own),
                *(tile for top in tops.values() for tile in top.state),
            )
        self.known = outside | {derivation.leaf(state): tile for state, tile in zip(states, fold.results)}
        self._carry(fold.results[len(states) :])
        self.known |= {
            derivation.leaf(x): tops[x.detail[:3] + x.operands].part(x)
            for x in stream.states
            if x.kind == "top"
        }
        return derivation.outputs

    def _build(self, term: Term) -> Tile:
        return self._checked(term) if term.kind == "checked" else super()._build(term)

    def _checked(self, term: Term) -> Tile:
        """Where a sum is not finite, a second fold takes its terms as written, now that all else is known."""
        t, key, (derived,), as_written = self.t, self.stream.key, term.operands, term.detail
        self._prepare(derived)
        total, layout = self.tile(derived), self._layout(term)
        t.lanes_last(*layout)
        total = t.hold(total, "total", layout)
        any_odd = (is_odd := (total - total).differs(0)).to(I32)
        for axis in reversed(layout):
            any_odd = t.reduce("max", any_odd, axis)
        outside, zero = self.known, t.constant(0, name="zero")
        with t.when(t.hold(any_odd).formula > 0, total) as again:
            with t.fold("key", 0, self.size(key), self.plan.block_columns, [zero], _added) as fold:
                self.indices[key], self.known = fold.index, dict(outside)
                self._compute([as_written])
                fold.yields(self.tile(as_written))
            t.lanes_last(*layout)
            again.yields(is_odd.where(fold.results[0], total))
        self.known = outside
        return again.results[0]

    def _carry(self, tiles: Sequence[Tile]) -> None:
        for number, top in enumerate(self._tops.values()):
            top.state = list(tiles[3 * number : 3 * number + 3])

    def _store(self, term: Term, view: View, axes: Sequence[Axis | None]) -> None:
        t, stream = self.t, self.stream
        self._prepare(term)
        tile, own = self.tile(term), [axis for axis in wide(axes) if axis not in stream.outer]
        transposes = self._has_rows_in_lanes(own) and len(own) > 1 and own[-1] is not stream.row
        if transposes:
            own.sort(key=lambda axis: axis is stream.row)
        t.lanes_last(*self._ranges(own))
        t.store(tile, t.memory(view)[[self.indices[axis] if axis else 0 for axis in axes]], transposes)


def _added(first: Sequence[Tile], second: Sequence[Tile]) -> list[Tile]:
    return [first[0] + second[0]]


def _identity(state: Term) -> float:
    if state.kind != "reduce_max":
        return 0
    return -math.inf if state.element.is_float else state.element.limits[0]
