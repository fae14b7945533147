"""A sweep is one nest of loops, which writes some tiles, reduces others, and prefetches.

In a sweep over (row, column), the columns are in the lanes. A sum over the columns goes *along* the lanes: it
keeps vectors of partial sums, and adds their lanes at the row's end. A sum over the rows goes *across* them,
with a total in each lane.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.dialects.builtin import MemRefType
from xdsl.ir import SSAValue

from shapewise.dialects.elements import element_of
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.tile.formulas import Call
from shapewise.dialects.tile.ops import LoadOp, PrefetchOp, ReduceOp
from shapewise.dialects.tile.types import names_of
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.copying import store_interleaved
from shapewise.lowering.loops.indices import Size, identical, static
from shapewise.lowering.loops.lanes import across_lanes, order_across_lanes, transpose
from shapewise.lowering.loops.pointwise import narrow, widen
from shapewise.lowering.loops.staging import vectors
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import CACHE_LINE
from shapewise.lowering.tiles.lazy import Known, Lazy, monoid
from shapewise.lowering.tiles.places import Held, NotAffine, Point

FEWEST_LANES = 4  # for a single number
_SIBLINGS = 4  # reductions of one row that fit in half the registers
_FEW_VECTORS = 4  # a row of so few is unrolled, and its reductions stay in registers
_LONG_CHAIN = 14  # operations, as in an exponential
_TERMS_ALONG, _TERMS_ACROSS = 4096, 256  # longer sums go in two levels, to bound the rounding error


class Write(NamedTuple):
    value: SSAValue
    into: Held | Call


class Reduction(NamedTuple):
    op: ReduceOp
    into: Held

    @property
    def axis(self) -> str:
        return names_of(self.op.operands[-1])[0]


@dataclass
class Sweep:
    axes: tuple[str, ...]
    """Its loops, outermost first. The last is in the lanes."""
    writes: list[Write] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)
    prefetches: list[PrefetchOp] = field(default_factory=list)
    transposes: bool = False


def interleaved_sums(b: Builder, terms: Callable[[Size], list[Vec]], order: Sequence[int]) -> Iterator[Vec]:
    """Each of `terms(way)` summed over the ways, by pairs of neighbours in `order`."""
    if len(order) == 1:
        yield from terms(0)
        return
    with b.loop(0, len(order)) as way:
        parts = terms(way)
        kept = scratch(b, "ways", len(parts), len(order) * b.lanes)
        for i, part in enumerate(parts):
            kept[i].store(way * b.lanes, part)
    for i in range(len(parts)):
        yield _by_pairs([kept[i].load(way * b.lanes) for way in order], Vec.__add__)


def _by_pairs(parts: list[Vec], combine: Callable[[Vec, Vec], Vec]) -> Vec:
    while len(parts) > 1:
        parts = list(map(combine, parts[::2], parts[1::2]))
    return parts[0]


def _apart(wide: Vec, lanes: int) -> list[Vec]:
    return [wide.shuffle(range(first, first + lanes)) for first in range(0, wide.lanes, lanes)]


def _add_in_turn(parts: Sequence[Variable], term: Vec, combine: Callable[[Vec, Vec], Vec]) -> None:
    """The parts take turns by rotating, which costs no copy of the body."""
    oldest, *others = (part.value for part in parts)
    for part, following in zip(parts, [*others, combine(oldest, term)]):
        part.value = following


class SweepEmitter:
    def __init__(self, tiles: Lazy, sweep: Sweep) -> None:
        self.tiles, self.sweep, self.b = tiles, sweep, tiles.b
        self.outer, self.lane = sweep.axes[:-1], sweep.axes[-1] if sweep.axes else None
        self.along = [one for one in sweep.reductions if one.axis == self.lane]
        self.across = [one for one in sweep.reductions if one.axis != self.lane]
        self.recent: dict[ReduceOp, Held] = {}
        """Of a long sum across rows, the part since it was last added to the total."""
        self.extents: dict[str | None, tuple[Size, Size]] = {None: (0, 1)}
        """The start and the size of each loop."""

    def emit(self) -> None:
        with self._each_run() as run, self.b.with_lanes(self.b.lanes if self.lane else FEWEST_LANES):
            if self.sweep.transposes:
                self._transposed(run)
            elif self._fits_in_registers():
                self._reduce_in_registers(run)
            else:
                self._row_by_row(run)

    @contextmanager
    def _each_run(self) -> Iterator[Point]:
        """Loops over the stretches of the ranges that are cut."""
        b, reduced, runs = self.b, {one.axis for one in self.sweep.reductions}, {}
        sources = [into.source for _, into in self.sweep.writes if isinstance(into, Call)]
        stores = any(isinstance(source.type, MemRefType) for source in sources)
        with ExitStack() as loops:
            for name in self.sweep.axes:
                span = self.tiles.spans[name]
                self.extents[name] = span.start, span.size if stores or name in reduced else span.computed
                if span.cut is not None and name not in reduced:
                    cut = b.max(span.cut, 1)
                    run = runs[name] = loops.enter_context(b.loop(span.start // cut, ceil_div(span.end, cut)))
                    start = b.max(span.start, run * cut)
                    size = b.min(span.end, (run + 1) * cut) - start
                    self.extents[name] = start, b.clamp(size, 0, b.range(b.min(span.size, cut)).high)
            yield Point(runs=runs)

    @contextmanager
    def _each_point(self, names: Sequence[str], point: Point) -> Iterator[Point]:
        with ExitStack() as loops:
            for name in names:
                start, size = self.extents[name]
                point = point.moved(name, start + loops.enter_context(self.b.loop(0, size)))
            yield point

    def _side_by_side(self) -> int:
        """How many vectors to compute at once. A CPU looks too little ahead to overlap long chains."""
        values = [x for x, _ in self.sweep.writes] + [op.operands[0] for op, _ in self.sweep.reductions]
        known: dict[SSAValue, int] = {}
        longest = max((self.tiles.latency(value, known) for value in values), default=0)
        return _FEW_VECTORS if longest >= _LONG_CHAIN else 1

    def _vectors(
        self, row: Point, part: tuple[Size, Size] | None = None, side_by_side: int = 1
    ) -> Iterator[Point]:
        b, sweep, (start, size) = self.b, self.sweep, part or self.extents[self.lane]
        if not sweep.writes and not sweep.reductions:
            with b.loop(0, size, CACHE_LINE // element_of(sweep.prefetches[0].source).size) as at:
                yield row.along(self.lane, start + at, 1)
            return
        while side_by_side > 1 and side_by_side * b.lanes > b.range(size).high:
            side_by_side //= 2
        if (wide := side_by_side * b.lanes) > b.lanes:
            whole = size // wide * wide
            with b.with_lanes(wide), b.loop(0, whole, wide) as at:
                yield row.along(self.lane, start + at, wide)
            if not identical(rest := size % wide, 0):
                with b.loop(0, rest, b.lanes) as at:
                    yield row.along(self.lane, start + whole + at, b.min(b.lanes, rest - at))
            return
        is_unrolled = self.lane and self.tiles.spans[self.lane].is_padded
        is_copy = not sweep.reductions and all(_is_loaded(value) for value, _ in sweep.writes)
        for at, count in vectors(b, size) if is_unrolled or is_copy else b.tiles(size, b.lanes):
            yield row.along(self.lane, start + at, count)

    def _row_by_row(self, run: Point) -> None:
        for one in self.across:
            self._start_across(one, run)
        outer = self.outer
        width = self.extents[outer[-1]][1] if outer else None
        is_short = isinstance(width, int) and 1 < width <= self.b.lanes // 2 and not self.sweep.reductions
        with self._each_point(outer[:-1] if is_short else outer, run) as row:
            if self.along:
                self._reduce_along(row)
            else:
                for point in self._vectors(row, None, 1 if is_short else self._side_by_side()):
                    if is_short and self._is_interleaved(point):
                        self._short_rows(point)
                    else:
                        with self._each_point(outer[-1:] if is_short else [], point) as inner:
                            self._vector(inner)

    def _results(self, point: Point, known: Known) -> list[Vec]:
        """All are computed before any is stored."""
        return [self.tiles.stored(x, point, known) for x, _ in self.sweep.writes]

    def _store(self, into: Held | Call, point: Point, vector: Vec) -> None:
        try:
            line, count = self.tiles.line(into, point)
        except NotAffine:
            lanes = scratch(self.b, "lanes", self.b.lanes, element=vector.element)
            lanes.store(0, vector)
            assert point.lane
            with self.b.loop(0, point.count) as lane:
                one = point.moved(point.lane, point.at[point.lane] + lane).along(None, 0, 1)
                self._store(into, one, lanes.raw_splat(lane))
        else:
            line.store(0, vector, count)

    def _vector(self, point: Point, adds_across: bool = True) -> Known:
        known: Known = {}
        for op in self.sweep.prefetches:
            for lane in range(0, self.b.lanes, self.b.target.lanes):
                first = point.moved(point.lane, point.at.get(point.lane or "", 0) + lane).along(None, 0, 1)
                self.tiles.line(self.tiles.clause(op)[0].atom, first)[0].prefetch(0, op.level)
        for (_, into), vector in zip(self.sweep.writes, self._results(point, known)):
            self._store(into, point, vector)
        for one in self.across if adds_across else ():
            self._add_across(one, point, self.tiles.vector(one.op.operands[0], point, known))
        return known

    def _transposed(self, run: Point) -> None:
        """Where the last index repeats, the first vector's lane is kept."""
        b, ((_, into),), down = self.b, self.sweep.writes, self.outer[-1]
        (top, height), (left, width) = self.extents[down], self.extents[self.lane]
        is_whole = identical(height % b.lanes, 0)
        with self._each_point(self.outer[:-1], run) as row:
            for across, count in _squares(b, width, is_unrolled=is_whole):
                for first, rows in _squares(b, height, is_unrolled=not is_whole):
                    corner = row.along(self.lane, left + across, count)
                    points = [corner.moved(down, top + first + i) for i in _up_to(b, rows)]
                    given = [self._results(point, {})[0] for point in points]
                    columns = transpose(given + given[-1:] * (b.lanes - len(given)))
                    for lane, column in reversed(list(zip(_up_to(b, count), columns))):
                        point = corner.moved(self.lane, left + across + lane).along(down, top + first, rows)
                        self._store(into, point, column)

    def _is_interleaved(self, rows: Point) -> bool:
        """Whether what it writes are dense, short rows, each of which lies in one lane."""
        short, (start, width) = self.outer[-1], self.extents[self.outer[-1]]
        points = rows.along(short, start, width), rows.moved(short, start)
        try:
            strides = [
                self.tiles.line(into, at)[0].strides[0] for _, into in self.sweep.writes for at in points
            ]
        except NotAffine:
            return False
        return bool(strides) and all(map(identical, strides, [1, width] * len(self.sweep.writes)))

    def _short_rows(self, rows: Point) -> None:
        """A vector of rows, a column at a time. They are stored whole, once all the columns are known."""
        b, short = self.b, self.outer[-1]
        start, width = self.extents[short]
        with self._each_point([short], rows) as point:
            results = self._results(point, {})
            columns = [scratch(b, "columns", static(width), b.lanes, element=x.element) for x in results]
            for kept, vector in zip(columns, results):
                kept[point.at[short] - start].store(0, vector)
        for (_, into), kept in zip(self.sweep.writes, columns):
            line, count = self.tiles.line(into, rows.moved(short, start))
            store_interleaved(line, [kept[index].raw(0) for index in range(static(width))], count)

    def _reduce_along(self, row: Point) -> None:
        """The order of a row's sums depends on nothing but its length."""
        b, (first, size) = self.b, self.extents[self.lane]
        longest, monoids = b.range(size).high, {op: monoid(b, op) for op, _ in self.along}
        # Several partial sums run side by side, to hide the adder's latency.
        is_long = ceil_div(longest, b.lanes) > 2 and not any(op.ways for op in monoids)
        ways = b.target.registers // (2 * _SIBLINGS) if is_long else 1
        totals = {op: Variable(neutral) for op, (neutral, _) in monoids.items()}
        with b.loop(0, size, _TERMS_ALONG) as start:
            parts = {op: [Variable(neutral) for _ in range(ways)] for op, (neutral, _) in monoids.items()}
            for point in self._vectors(
                row, (first + start, b.min(_TERMS_ALONG, size - start)), self._side_by_side()
            ):
                known = self._vector(point)
                for op, (neutral, combine) in monoids.items():
                    term = self.tiles.vector(op.operands[0], point, known)
                    if not identical(point.count, b.lanes):
                        term = (b.lane_numbers() < point.count).where(term, neutral)
                    for vector in _apart(term, neutral.lanes):
                        _add_in_turn(parts[op], vector, combine)
            for op, (_, combine) in monoids.items():
                joined = _by_pairs([part.value for part in parts[op]], combine)
                totals[op].value = combine(totals[op].value, joined) if longest > _TERMS_ALONG else joined
        for op, into in self.along:
            if op.kind == "any":
                into.view.with_unit_axis(0).store_index(0, b.select(totals[op].value.any(), 1, 0))
            else:
                total = across_lanes(totals[op].value, monoids[op][1])
                self._store(into, row, narrow(total, element_of(op.result)))

    def _is_long(self, one: Reduction) -> bool:
        is_rounded = one.op.kind == "sum" and element_of(one.op.result).is_float
        return is_rounded and self.b.range(self.extents[one.axis][1]).high > 2 * _TERMS_ACROSS

    def _fits_in_registers(self) -> bool:
        """Whether it reduces a few vectors down the loop just around them."""
        width, b = self.extents[self.lane][1], self.b
        if self.along or not self.across or not isinstance(width, int) or width == 0:
            return False
        is_down = all(one.axis == self.outer[-1] and not self._is_long(one) for one in self.across)
        totals = ceil_div(width, b.lanes) * len(self.across)
        return is_down and width <= _FEW_VECTORS * b.lanes and totals <= b.target.registers // 2

    def _reduce_in_registers(self, run: Point) -> None:
        b, down = self.b, self.outer[-1]
        (top, height), (left, width) = self.extents[down], self.extents[self.lane]
        are_sums = all(op.kind == "sum" for op, _ in self.across)
        ways = max(op.ways or 1 for op, _ in self.across) if are_sums else 1
        with self._each_point(self.outer[:-1], run) as row:
            points = [row.along(self.lane, left + at, count) for at, count in vectors(b, width) if width]
            monoids = [monoid(b, op) for op, _ in self.across]

            def reduce(way: Size) -> list[Vec]:
                totals = [[Variable(neutral) for neutral, _ in monoids] for _ in points]
                for step in b.unrolled(ceil_div(height - way, ways), 1 if self.sweep.writes else 4):
                    for column, own in zip(points, totals):
                        point = column.moved(down, top + step * ways + way)
                        known = self._vector(point, adds_across=False)
                        for (op, _), (_, combine), total in zip(self.across, monoids, own):
                            so_far = total.value
                            total.value = combine(so_far, self.tiles.vector(op.operands[0], point, known))
                return [total.value for own in totals for total in own]

            places = [(point, one) for point in points for one in self.across]
            results = interleaved_sums(b, reduce, order_across_lanes(ways))
            for (point, (op, into)), total in zip(places, results):
                self._store(into, point, narrow(total, element_of(op.result)))

    def _start_across(self, one: Reduction, run: Point) -> None:
        """Its running results lie in scratch, so that the terms can be read in the order of memory."""
        element, places = element_of(one.op.result), [one.into]
        if self._is_long(one):
            room = scratch(self.b, "recent", *map(static, one.into.view.shape), element=element)
            places.append(self.recent.setdefault(one.op, self.tiles.placed(room, one.into.names)))
        neutral = narrow(monoid(self.b, one.op)[0], element)
        with self._each_point([name for name in self.outer if name != one.axis], run) as row:
            for point in self._vectors(row):
                for place in places:
                    self._store(place, point, neutral)

    def _add_across(self, one: Reduction, point: Point, term: Vec) -> None:
        b, element = self.b, element_of(one.op.result)
        neutral, combine = monoid(b, one.op)

        def add(place: Held, term: Vec) -> Vec:
            line, count = self.tiles.line(place, point)
            total = combine(widen(line.raw(0, count), element), term)
            line.store(0, narrow(total, element), count)
            return total

        total = add(self.recent.get(one.op, one.into), term)
        if one.op in self.recent:
            start, size = self.extents[one.axis]
            done = point.at[one.axis] - start + 1
            with b.when(b.equal(done % _TERMS_ACROSS, 0) | (done >= size)):
                add(one.into, total)
                self._store(self.recent[one.op], point, neutral)


def _is_loaded(value: SSAValue) -> bool:
    """Whether it is a load, perhaps cast."""
    if isinstance(op := value.owner, ElementwiseOp) and op.kind == "cast":
        value = op.a
    return isinstance(value.owner, LoadOp)


def _squares(b: Builder, size: Size, is_unrolled: bool) -> Iterator[tuple[Size, Size]]:
    """A square is much code, so only one of its two loops has a copy for the rest."""
    if is_unrolled and isinstance(size, int):
        yield from b.tiles(size, b.lanes)
    else:
        with b.loop(0, size, b.lanes) as start:
            yield start, b.min(b.lanes, size - start)


def _up_to(b: Builder, count: Size) -> list[Size]:
    """The numbers below the count, with the last again for as long as the count may be."""
    return [b.min(number, count - 1) for number in range(b.range(count).high)]
