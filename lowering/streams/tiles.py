"""Building a stream's terms as tiles: which lie in the lanes, which are held, and how products run."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, cast

from shapewise.dialects.elements import F32, I32
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import Plan, ProductKernel
from shapewise.dialects.products import quantized_layout
from shapewise.dialects.tile.builder import Tile
from shapewise.dialects.tile.formulas import Formula, Index
from shapewise.dialects.tile.ops import HoldOp
from shapewise.lowering.fusion.axes import Axis, wide
from shapewise.lowering.fusion.steps import is_short
from shapewise.lowering.kernels.attention.schedule import MAX_BROADCASTS, unroll_of_scores
from shapewise.lowering.kernels.product.activations import quantized_words
from shapewise.lowering.kernels.product.describe import asks_for_int8
from shapewise.lowering.kernels.product.ops import packed_weights
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.streams.stream import Stream, unit_axis
from shapewise.lowering.streams.terms import Term, parts
from shapewise.lowering.streams.top_k import TopK
from shapewise.lowering.tiles.kernels import Kernels, formula


class TermTiles:
    row: Formula
    """The task's range of rows."""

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
            if self.values[load.detail[0].value].is_large and unit_axis(load) is self._order(load)[-1]:
                t.lanes_last(*self._layout(load))
                t.prefetch(self._subscript(load, self.plan.block_columns), ordered=True)

    def _prepare(self, term: Term) -> None:
        """Builds first what has loops of its own, which would otherwise part the term's sweep."""
        for part in parts([term], stop=self.known):
            for operand in part.operands if part not in self.known and not self._is_lazy(part) else ():
                if operand.kind == "dot" or (operand.axes < part.axes and part.kind != "dot"):
                    self._operand(part, operand)

    def _has_rows_in_lanes(self, axes: Collection[Axis | None]) -> bool:
        """One vector of rows needs a load for each multiply-add, so long values take the lanes instead."""
        stream, lanes = self.stream, self.t.b.lanes
        widest = max((x.size for x in stream.inner & stream.reader.channels if x in axes), default=0)
        is_narrow = self.plan.block_rows <= lanes and widest >= 4 * lanes
        return stream.has_rows_in_lanes and stream.row in axes and not is_narrow

    def _order(self, term: Term) -> list[Axis]:
        """Its axes that have ranges, with the one for the lanes last."""
        stream = self.stream
        axes = {*term.axes, *wide([term.over])} - set(stream.outer)
        inner = [axis for axis in self.indices if axis in axes & stream.inner]
        long = [axis for axis in inner if not is_short(axis, self.t.b.lanes)]
        if self._has_rows_in_lanes(axes):
            order: list[Axis | None] = [stream.key, *inner, stream.row]
        else:
            order = [stream.row, *(axis for axis in inner if axis not in long), stream.key, *long]
        return [axis for axis in order if axis and axis in axes]

    def _ranges(self, axes: Iterable[Axis]) -> list[Formula]:
        return [cast(Formula, self.indices[axis]) for axis in axes]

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
        def value(atom: Any) -> Index:
            if isinstance(atom, Axis):
                return changes[atom] if atom in changes else self.indices[atom]
            return formula(atom.op.first([self.values.shapes[x] for x in atom.op.operands]))

        return index.constant + sum(value(atom) * factor for atom, factor in index.terms.items())

    def _subscript(self, load: Term, ahead: int = 0) -> Formula:
        node, axes = load.detail
        point = [self.indices[axis] + ahead * (axis is self.stream.key) if axis else 0 for axis in axes]
        return self.t.memory(self.values[node.value])[point]

    def _operand(self, user: Term, term: Term) -> Tile:
        """What is broadcast, or multiplied, is held first unless it is as quick to get again."""
        tile, stream = self.tile(term), self.stream
        is_repeated = term.axes - {*stream.outer} < user.axes - {*stream.outer} or user.kind == "dot"
        is_at_hand = term.kind in (
            "constant",
            "index",
            "state",
            "weights",
            "load",
            "dot",
            "top",
            "checked",
        ) or (term.over and not self._is_lazy(term))
        if is_repeated and not is_at_hand and not isinstance(tile.value.owner, HoldOp):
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
                return top.taking(operands[0], *self._ranges([term.detail[0]])).part(term)
            case "reduce_sum" | "reduce_max":
                over, also = self._ranges([term.detail[0]])[0], self._layout(term)
                return t.reduce(
                    term.kind.removeprefix("reduce_"), operands[0], over, None, also, lazy=self._is_lazy(term)
                )
        return t.map(term.kind, *operands, element=term.element, **{term.detail: True} if term.detail else {})

    def _load(self, load: Term) -> Tile:
        """With rows in the lanes, one that lies along another axis is transposed into scratch."""
        t, order, unit = self.t, self._order(load), unit_axis(load)
        tile = t.load(self._subscript(load), load.detail[0].name)
        if not self._has_rows_in_lanes(order) or unit is self.stream.row:
            return tile
        tile = tile.to(I32) if tile.element.kind == "bool" else tile
        layout = self._ranges([*sorted(order[:-1], key=lambda axis: axis is unit), order[-1]])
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
        if not self._has_rows_in_lanes(self._order(term)):
            rows = (
                min(plan.tile_rows, 4 if stream.has_rows_in_lanes else MAX_BROADCASTS)
                if len(layout) > 1
                else 1
            )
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
            t.prefetch(self._subscript(keys, 2 * MAX_BROADCASTS), spread=True, level=1)
        rows = min(t.b.target.tile_height(vectors), MAX_BROADCASTS)
        return t.dot(
            left,
            right,
            over,
            "scores" if is_scores else "mixed",
            layout,
            rows=rows,
            vectors=vectors,
            unroll=unroll_of_scores(t.b.lanes, vectors) if is_scores else None,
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


def _needed_by_several_sweeps(terms: Sequence[Term], levels: Mapping[Term, int], key: Axis) -> set[Term]:
    """The pointwise terms that are worth holding: the last ones that several sweeps have in common."""
    # A sweep is known by its level, and by its term if that has loops of its own.
    sweeps: dict[Term, set[tuple[int, Term | None]]] = {term: set() for term in terms}
    held = set()
    for term in reversed(terms):
        own = sweeps[term]
        is_computed = key in term.axes and term.element is F32 and any(x.operands for x in term.operands)
        if term.kind in ("dot", "top") or term.over is key:
            own = {(levels[term], term if term.kind in ("dot", "top") else None)}
        elif len(own) > 1 and is_computed:
            held.add(term)
            own = {min(own, key=lambda sweep: (sweep[0], sweep[1].number if sweep[1] else -1))}
        for operand in term.operands:
            sweeps[operand] |= own
    return held
