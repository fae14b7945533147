"""A body that is computed a row at a time, so that it may also hold reductions along the row."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import F32, Element, element_of
from shapewise.dialects.glue import ConcatOp, SliceOp
from shapewise.dialects.pointwise import ReduceOp, RowOp, SoftmaxOp
from shapewise.lowering.kernels.body import Body, Known, Lanes, read, size_key
from shapewise.lowering.kernels.rows.work import operations
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.elementary import LOG2_E, exp2
from shapewise.lowering.loops.indices import Size, identical, static
from shapewise.lowering.loops.lanes import across_lanes
from shapewise.lowering.loops.pointwise import compute, in_registers, literal, narrow
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View

_SUMS = 4  # running side by side, to hide the adder's latency
_TERMS_PER_SUM = 4096  # long rows are summed in two levels, to bound the rounding error
_LONGEST_KEPT_ROW = 1 << 16
_WORTH_KEEPING = 8  # operations; fewer are quicker to do again than to store and load
_LOWEST = -3.4028234663852886e38

Point = tuple[Size, ...]


class RowBody(Body):
    """One is made for each row. It reduces, and computes whatever is the same along the row, just once."""

    def __init__(self, values: Values, ops: Iterable[SwOp]) -> None:
        super().__init__(values, ops)
        self._lines: Mapping[SSAValue, View] = {}
        self._kept: dict[tuple[SSAValue, Hashable], View] = {}
        """Rows that an earlier pass has left in memory."""
        self._softmaxes: dict[tuple[SSAValue, Hashable], Callable[[Lanes, Known], Vec]] = {}
        self._prepared: set[tuple[SSAValue, Hashable]] = set()

    def write(
        self, row: Sequence[Size], lines: Mapping[SSAValue, View], start: Size = 0, size: Size | None = None
    ) -> None:
        """Compute a row of each value into its line: all of it, or `size` columns from `start`."""
        self._lines = lines
        passes: dict[Hashable, list[SSAValue]] = {}
        for value in lines:
            if len(self.shapes[value]) == len(row):
                self._prepare(value, lanes := Lanes(tuple(row), None, 1, 0))
                lines[value].store(0, narrow(self.get(value, lanes, self.known), lines[value].element), 1)
            else:
                passes.setdefault(size_key(self.shapes[value][-1]), []).append(value)
        for together in passes.values():
            cuts = sorted({cut for value in together for cut in self._cuts(value)})
            end = self.shapes[together[0]][-1] if size is None else start + size
            for first, last in pairwise([start, *cuts, end]):
                self._write_columns(tuple(row), together, first, last - first)

    def _write_columns(self, row: Point, together: list[SSAValue], start: Size, size: Size) -> None:
        for value in together:
            self._prepare(value, Lanes((*row, start), len(row), size))
        for at, count in self.b.tiles(size, self.b.lanes):
            lanes, known = Lanes((*row, start + at), len(row), count), dict(self.known)
            for value, vec in [(value, self.get(value, lanes, known)) for value in together]:
                self._lines[value].store(start + at, narrow(vec, self._lines[value].element), count)

    def _cuts(self, value: SSAValue) -> set[int]:
        """The columns at which the parts of a concat meet."""
        if not any(isinstance(op, ConcatOp) for op in self.ops.values()):
            return set()
        cuts: dict[SSAValue, set[int]] = {}
        for result, op in self.ops.items():
            starts = [0] * len(op.operands)
            if isinstance(op, ConcatOp):
                starts = list(
                    accumulate((static(self.shapes[part][-1]) for part in op.parts[:-1]), initial=0)
                )
            elif isinstance(op, SliceOp) and cuts.get(op.source):
                starts = [-static(op.start(self.shapes[op.source])[-1])]
            found = {start + cut for start, v in zip(starts, op.operands) for cut in (0, *cuts.get(v, ()))}
            cuts[result] = {cut for cut in found if 0 < cut < self.b.range(self.shapes[result][-1]).high}
        return cuts[value]

    def _prepare(self, value: SSAValue, lanes: Lanes) -> None:
        """Before a loop along the row: compute what it needs that does not depend on the column."""
        lanes, op = self.simplest(value, lanes), self.ops.get(value)
        if (value, lanes.key) in self._prepared:
            return
        self._prepared.add((value, lanes.key))
        if isinstance(op, RowOp):
            row = lanes.point[:-1]
            self._prepare(op.source, Lanes((*row, 0), len(row), self.b.lanes))
            if isinstance(op, SoftmaxOp) and (key := _row_key(value, lanes)) not in self._softmaxes:
                self._softmaxes[key] = self._softmax(op, row)
        for operand, at in self.sources(op, lanes) if op else ():
            self._prepare(operand, at)
        if lanes.axis is None:
            self.get(value, lanes, self.known)

    def evaluate(self, op: SwOp, lanes: Lanes, known: Known) -> Vec:
        if kept := self._kept.get(_row_key(op.output, lanes)):
            return read(kept, _within_row(lanes))
        if isinstance(op, SoftmaxOp):
            return compute(
                "cast",
                [self._softmaxes[_row_key(op.result, lanes)](lanes, known)],
                F32,
                element_of(op.result),
            )
        if isinstance(op, ReduceOp):
            element = element_of(op.source)
            total = self._fold(op.source, lanes.point[:-1], *self._monoid(op.kind, element))
            return compute("cast", [total], element, element_of(op.result))
        return super().evaluate(op, lanes, known)

    def _monoid(self, kind: str, element: Element) -> tuple[Vec, Callable[[Vec, Vec], Vec]]:
        if kind == "sum":
            return self.b.splat(0, in_registers(element)), operator.add
        least = literal(self.b, -math.inf if element.is_float else element.limits[0], element)
        return least, lambda a, b: compute("max", [a, b], element, F32 if element.is_float else element)

    def _softmax(self, op: SoftmaxOp, row: Point) -> Callable[[Lanes, Known], Vec]:
        """The maximum starts finite, so that a row of -inf never computes inf - inf."""
        b, size = self.b, self.shapes[op.source][-1]
        top = self._fold(op.source, row, b.splat(_LOWEST), lambda total, score: score.max(total))
        kept = self._room_for(size) or self._lines.get(op.result)
        kept = kept if kept and kept.element is F32 else None

        def weigh(score: Vec, lanes: Lanes) -> Vec:
            weights = exp2((score - top) * LOG2_E)
            if kept:
                kept.store(lanes.point[-1], weights, lanes.count)
            return weights

        total = self._fold(op.source, row, b.splat(0), operator.add, weigh)
        scale = 1 / total if op.plain else total.equals(0).where(0, 1 / total)

        def weight(lanes: Lanes, known: Known) -> Vec:
            return (
                read(kept, _within_row(lanes)) if kept else weigh(self.get(op.source, lanes, known), lanes)
            ) * scale

        return weight

    def _fold(
        self,
        value: SSAValue,
        row: Point,
        neutral: Vec,
        combine: Callable[[Vec, Vec], Vec],
        then: Callable[[Vec, Lanes], Vec] = lambda vec, lanes: vec,
    ) -> Vec:
        """One pass over a row. The order of its sums depends on nothing but the row's length."""
        b, size = self.b, self.shapes[value][-1]
        total, keeping = Variable(neutral), dict[tuple[SSAValue, Hashable], View]()
        with b.loop(0, size, _TERMS_PER_SUM) as start:
            parts = [Variable(neutral) for _ in range(_SUMS)]
            for at, count in b.tiles(b.min(_TERMS_PER_SUM, size - start), b.lanes):
                lanes, known = Lanes((*row, start + at), len(row), count), dict(self.known)
                vec = then(self.get(value, lanes, known), lanes)
                vec = vec if identical(count, b.lanes) else (b.lane_numbers() < count).where(vec, neutral)
                # The sums take turns by rotating, which costs no copy of the body.
                oldest, *others = (part.value for part in parts)
                for part, following in zip(parts, [*others, combine(oldest, vec)]):
                    part.value = following
                self._keep(lanes, size, known, keeping)
            first, second, third, fourth = (part.value for part in parts)
            total.value = combine(total.value, combine(combine(first, second), combine(third, fourth)))
        self._kept |= keeping
        return across_lanes(total.value, combine)

    def _keep(
        self, lanes: Lanes, size: Size, known: Known, keeping: dict[tuple[SSAValue, Hashable], View]
    ) -> None:
        """Store what was costly in this pass, if a later one will want it."""
        cost: dict[SSAValue, float] = {}
        for value, op in self.ops.items():
            key = _row_key(value, lanes)
            if (vec := known.get((value, lanes.key))) is None or key in self._kept:
                continue
            cost[value] = operations(op) + sum(cost.get(operand, 0) for operand in op.operands)
            users = [use.operation for use in value.uses]
            is_wanted = any(
                isinstance(user, SoftmaxOp)
                or not user.results
                or (not isinstance(user, ReduceOp) and (user.results[0], lanes.key) not in known)
                for user in users
            )
            is_whole = vec.element is F32 and identical(self.shapes[value][-1], size)
            if (
                is_wanted
                and is_whole
                and cost[value] >= _WORTH_KEEPING
                and (room := keeping.get(key) or self._room_for(size))
            ):
                keeping[key], cost[value] = room, 0
                room.store(lanes.point[-1], vec)

    def _room_for(self, size: Size) -> View | None:
        if isinstance(size, int) and size <= _LONGEST_KEPT_ROW:
            return scratch(self.b, "row", size + self.b.lanes)
        return None


def _row_key(value: SSAValue, lanes: Lanes) -> tuple[SSAValue, Hashable]:
    return value, tuple(map(size_key, lanes.point[:-1]))


def _within_row(lanes: Lanes) -> Lanes:
    return replace(lanes, point=lanes.point[-1:], axis=None if lanes.axis is None else 0)
