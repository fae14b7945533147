"""The tiles of a stream: a fold over blocks of keys, whose body and `combine` are those that were derived."""

import math
from collections.abc import Iterable, Mapping, Sequence

from shapewise.dialects.elements import F32, I32
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import Plan, ProductKernel
from shapewise.dialects.products import quantized_layout
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Formula, Index, all_of, clamp, greatest, least, select
from shapewise.lowering.fusion.axes import Axis, wide
from shapewise.lowering.fusion.nodes import Node
from shapewise.lowering.fusion.steps import is_short
from shapewise.lowering.kernels.product.activations import quantized_words
from shapewise.lowering.kernels.product.describe import asks_for_int8
from shapewise.lowering.kernels.product.ops import packed_weights
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.indices import product
from shapewise.lowering.loops.views import View
from shapewise.lowering.streams.stream import Stream, unit_axis
from shapewise.lowering.streams.terms import Term, parts
from shapewise.lowering.streams.top_k import TopK
from shapewise.lowering.tiles.kernels import Kernels, formula

_TAME = 1e30
"""If the squares of a head's values sum to less, their products stay finite."""
_MOST_BROADCASTS = 8  # more rows than this run out of address registers


class StreamKernel:
    def __init__(self, values: Values, stream: Stream, plan: Plan) -> None:
        self.t, self.values, self.stream, self.plan = Kernels(values.b), values, stream, plan
        self.indices: dict[Axis | None, Index] = {}
        self.known: dict[Term, Tile] = {}
        self._held: set[Term] = set()
        self._tops: dict[object, TopK] = {}
        self._weights = {
            term: self.t.weights(packed_weights(values, term.detail.op, plan.threads))
            for term in stream.terms
            if term.kind == "weights"
        }

    def size(self, axis: Axis | None) -> Index:
        return formula(axis.size_in(self.values.shapes)) if axis else 1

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
        first, end = 0, keys
        for shown in stream.bounds.shown:
            step, row = (
                shown.terms[stream.key],
                self.row.end - 1 if shown.terms.get(stream.row, 0) > 0 else self.row.first,
            )
            rest = self._index(shown, {stream.key: 0, stream.row: row})
            if step < 0:
                end = least(end, greatest(rest - step, 0) // -step)
            else:
                first = greatest(first, greatest(step - 1 - rest, 0) // step)  # type: ignore[assignment]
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

    def _carry(self, tiles: Sequence[Tile]) -> None:
        for number, top in enumerate(self._tops.values()):
            top.state = list(tiles[3 * number : 3 * number + 3])

    def _compute(self, reducers: Sequence[Term]) -> None:
        """Level by level, so that reductions which need nothing of each other share a sweep."""
        everything, levels = parts(reducers), dict[Term, int]()
        for term in everything:
            levels[term] = max((levels[x] + (x.over is self.stream.key) for x in term.operands), default=0)
        self._held |= _needed_by_several_sweeps(everything, levels, self.stream.key)
        for level in sorted({levels[term] for term in reducers}):
            ready = sorted(
                (term for term in reducers if levels[term] == level), key=lambda term: term.kind == "dot"
            )
            for term in ready:
                self._prepare(term)
            self._prefetch(everything if level == max(map(levels.__getitem__, reducers)) else [])
            for term in ready:
                self.tile(term)

    def _prefetch(self, terms: Iterable[Term]) -> None:
        """The next block of a large matrix, during the sweep that has the most arithmetic."""
        t, stream = self.t, self.stream
        for load in (
            term
            for term in terms
            if term.kind == "load" and term.axes - {*stream.outer, stream.row} == {stream.key}
        ):
            view = self.values[load.detail[0].value]
            if (
                t.b.range(product(view.shape)).high * view.element.size > t.b.target.l2_bytes
                and unit_axis(load) is self._order(load)[-1]
            ):
                t.lanes_last(*self._layout(load))
                t.prefetch(self._subscript(load, self.plan.block_columns), ordered=True)

    def _prepare(self, term: Term) -> None:
        """Builds first what has loops of its own, which would otherwise part the term's sweep."""
        for part in parts([term], stop=self.known):
            for operand in part.operands if part not in self.known and not self._is_lazy(part) else ():
                if operand.kind == "dot" or (operand.axes < part.axes and part.kind != "dot"):
                    self._operand(part, operand)

    def _order(self, term: Term) -> list[Axis]:
        """Its axes that have ranges, with the one for the lanes last."""
        stream = self.stream
        axes = {*term.axes, *wide([term.over])} - set(stream.outer)
        inner = [axis for axis in self.indices if axis in axes & stream.inner]
        long = [axis for axis in inner if not is_short(axis, self.t.b.lanes)]
        if stream.has_rows_in_lanes and stream.row in axes:
            order = [stream.key, *inner, stream.row]
        else:
            order = [stream.row, *(axis for axis in inner if axis not in long), stream.key, *long]
        return [axis for axis in order if axis in axes]  # type: ignore[misc]

    def _ranges(self, axes: Iterable[Axis]) -> list[Formula]:
        return [self.indices[axis] for axis in axes]  # type: ignore[misc]

    def _layout(self, term: Term) -> list[Formula]:
        return self._ranges(axis for axis in self._order(term) if axis is not term.over)

    def _is_lazy(self, term: Term) -> bool:
        """Whether it is a reduction that takes its terms in turn, for a whole vector of results."""
        return (
            term.kind.startswith("reduce")
            and term.over is not self.stream.key
            and self._order(term)[-1] is not term.over
        )

    def _index(self, index: Formula, changes: Mapping[Axis | None, Index] = {}) -> Index:
        def value(atom: object) -> Index:
            if isinstance(atom, Axis):
                return changes[atom] if atom in changes else self.indices[atom]
            return formula(atom.op.first([self.values.shapes[x] for x in atom.op.operands]))  # type: ignore[attr-defined]

        return index.constant + sum(value(atom) * factor for atom, factor in index.terms.items())

    def _subscript(self, load: Term, ahead: int = 0) -> Formula:
        node, axes = load.detail
        point = [self.indices[axis] + ahead * (axis is self.stream.key) if axis else 0 for axis in axes]
        return self.t.memory(self.values[node.value])[point]

    def _operand(self, user: Term, term: Term) -> Tile:
        """What is broadcast, or multiplied, is held first unless it is as quick to get again."""
        tile, stream = self.tile(term), self.stream
        is_repeated = term.axes - {*stream.outer} < user.axes - {*stream.outer} or user.kind == "dot"
        is_at_hand = term.kind in ("constant", "index", "state", "weights", "load", "dot", "top") or (
            term.over and not self._is_lazy(term)
        )
        if is_repeated and not is_at_hand and tile.value.owner.name != "tile.hold":  # type: ignore[union-attr]
            self.t.lanes_last(*self._layout(term))
            tile = self.known[term] = self.t.hold(tile, tile.value.name_hint, self._layout(term))
        return tile

    def tile(self, term: Term) -> Tile:
        if term not in self.known:
            tile = self._build(term)
            self.known[term] = (
                self.t.hold(tile, tile.value.name_hint, self._layout(term)) if term in self._held else tile
            )
        return self.known[term]

    def _build(self, term: Term) -> Tile:
        t = self.t
        if term.kind == "dot":
            return self._dot(term)
        operands = [self._operand(term, operand) for operand in term.operands]
        t.lanes_last(*self._ranges(self._order(term)))
        match term.kind:
            case "constant":
                return t.constant(term.detail[0], term.element)
            case "index":
                index = self._index(term.detail)
                return t.indices(index >= 0 if term.element.kind == "bool" else index, term.element)
            case "load":
                return self._load(term)
            case "top":
                top = self._tops.get(key := term.detail[:3] + term.operands)
                top = self._tops[key] = top or TopK(t, term, self._ranges(wide([term.detail[1]])), self.row)
                return top.taking(operands[0], self.indices[term.over]).part(term)  # type: ignore[arg-type]
            case "reduce_sum" | "reduce_max":
                over, also = self._ranges([term.over])[0], self._layout(term)  # type: ignore[list-item]
                return t.reduce(
                    term.kind.removeprefix("reduce_"), operands[0], over, None, also, lazy=self._is_lazy(term)
                )
        return t.map(term.kind, *operands, element=term.element, **{term.detail: True} if term.detail else {})

    def _load(self, load: Term) -> Tile:
        """With rows in the lanes, one that lies along another axis is transposed into scratch."""
        t, order, unit = self.t, self._order(load), unit_axis(load)
        tile = t.load(self._subscript(load), load.detail[0].name)
        if not self.stream.has_rows_in_lanes or self.stream.row not in order or unit is self.stream.row:
            return tile
        tile = tile.to(I32) if tile.element.kind == "bool" else tile
        layout = self._ranges(
            [*(axis for axis in order[:-1] if axis is not unit), *[unit] * (unit in order), order[-1]]
        )  # type: ignore[list-item]
        held = t.hold(tile, load.detail[0].name, layout, transposes=unit in order)
        return held.differs(0) if load.element.kind == "bool" else held

    def _dot(self, term: Term) -> Tile:
        t, stream, plan, (over,) = self.t, self.stream, self.plan, self._ranges(wide([term.over]))
        if term.axes & {stream.key} and not stream.has_rows_in_lanes:
            return self._scores_by_plan(term, over)
        left, right = (self._operand(term, operand) for operand in term.operands)
        t.lanes_last(*(layout := self._layout(term)))
        if not layout:
            return t.reduce("sum", left.to(F32) * right.to(F32), over)
        if not stream.has_rows_in_lanes or stream.row not in term.axes:
            rows = min(plan.tile_rows, _MOST_BROADCASTS) if len(layout) > 1 else 1
            return t.dot(
                left,
                right,
                over,
                "mixed",
                layout,
                rows=rows,
                vectors=min(16, (t.b.target.registers - rows - 2) // rows),
            )
        vectors, is_scores = min(4, ceil_div(plan.tile_rows, t.b.lanes)), stream.key in term.axes
        keys = next(
            (
                x
                for x in term.operands
                if x.kind == "load" and is_scores and stream.key in x.axes and stream.row not in x.axes
            ),
            None,
        )
        if keys and len(self._order(keys)) == 2 and unit_axis(keys) is term.over:
            t.prefetch(self._subscript(keys, 2 * _MOST_BROADCASTS), spread=True, level=1)
        rows = min(t.b.target.tile_height(vectors), _MOST_BROADCASTS)
        # On AVX-512, LLVM moves all the broadcasts of an unrolled loop to its top, and then spills the sums.
        unroll = is_scores and t.b.lanes >= 16 and vectors > 1 and 1
        return t.dot(
            left,
            right,
            over,
            "scores" if is_scores else "mixed",
            layout,
            rows=rows,
            vectors=vectors,
            unroll=unroll,
        )

    def _scores_by_plan(self, term: Term, over: Formula) -> Tile:
        t, stream, (key,) = self.t, self.stream, self._ranges([self.stream.key])
        rows, keys = sorted(term.operands, key=lambda operand: stream.key in operand.axes)
        op, activations = keys.detail.op if keys.kind == "weights" else None, None
        if op and (layout := quantized_layout(op.operands[0])):
            self.indices[term.over], activations = t.range("word", 0, quantized_words(layout)), "quantized"
            x, self.indices[term.over] = t.load(self._subscript(rows), "x"), over
        else:
            x, activations = self._operand(term, rows), "int8" if op and asks_for_int8(op) else None
        w = t.load(self._weights[keys][key, over], "w") if op else self._operand(term, keys)
        kernel = ProductKernel.DIRECT if activations or self.plan.block_rows <= 32 else ProductKernel.BLOCKED
        scores = t.dot(
            x,
            w,
            over,
            "scores",
            [self.row, key],
            kernel=kernel,
            rows=self.plan.tile_rows,
            activations=activations,
        )
        return scores if stream.row in term.axes else t.load(scores[self.row.first, key], "scores")

    def _store(self, term: Term, view: View, axes: Sequence[Axis | None]) -> None:
        t, stream = self.t, self.stream
        self._prepare(term)
        tile, own = self.tile(term), [axis for axis in wide(axes) if axis not in stream.outer]
        transposes = stream.has_rows_in_lanes and len(own) > 1 and own[-1] is not stream.row
        if transposes:
            own = [*(axis for axis in own if axis is not stream.row), stream.row]  # type: ignore[list-item]
        t.lanes_last(*self._ranges(own))
        t.store(tile, t.memory(view)[[self.indices[axis] if axis else 0 for axis in axes]], transposes)


def _identity(state: Term) -> float:
    if state.kind != "reduce_max":
        return 0
    return -math.inf if state.element.is_float else state.element.limits[0]


def _needed_by_several_sweeps(terms: Sequence[Term], levels: Mapping[Term, int], key: Axis) -> set[Term]:
    """The pointwise terms that are worth holding: the last ones that several sweeps have in common."""
    sweeps: dict[Term, set[object]] = {term: set() for term in terms}
    held = set()
    for term in reversed(terms):
        if term.kind in ("dot", "top") or term.over is key:
            own = {term if term.kind in ("dot", "top") else levels[term]}
        elif (
            len(sweeps[term]) > 1
            and key in term.axes
            and any(x.operands for x in term.operands)
            and term.element is F32
        ):
            held.add(term)
            own = {min(sweeps[term], key=lambda sweep: sweep if isinstance(sweep, int) else levels[sweep])}  # type: ignore[index]
        else:
            own = sweeps[term]
        for operand in term.operands:
            sweeps[operand] |= own
    return held
