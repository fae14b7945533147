"""Where things lie while a task runs: its ranges, its held tiles, and the addresses that formulas give.

A formula is worked out for a whole vector at once, as a ramp: its value in the first lane, and its step from
lane to lane. With `%d` in the lanes, `%k[%key, %d * 2 + 1]` is then one strided load.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from xdsl.dialects.builtin import MemRefType
from xdsl.ir import SSAValue

from shapewise.dialects.elements import element_of, stored_as
from shapewise.dialects.sizes import shape_of
from shapewise.dialects.tile.base import TileOp
from shapewise.dialects.tile.formulas import SUBSCRIPT, Call, Index, atom_of
from shapewise.dialects.tile.ops import IndexOp, RangeOp, ViewOp
from shapewise.dialects.tile.types import axes_of, names_of
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, Truth, identical, size_key
from shapewise.lowering.loops.views import View, row_major


class NotAffine(Exception):
    """A formula's lanes are not evenly spaced."""


class Ramp(NamedTuple):
    base: Size
    step: Size = 0


class Span(NamedTuple):
    """The indices of a range."""

    start: Size
    size: Size
    limit: Size
    """Where the ranges like it end, such as the number of a matrix's columns."""
    bound: int | None
    is_padded: bool = False
    cut: Size | None = None

    @property
    def end(self) -> Size:
        return self.start + self.size

    @property
    def computed(self) -> Size:
        """How many of its indices a held tile has."""
        return self.bound if self.is_padded and self.bound else self.size


@dataclass(frozen=True)
class Point:
    """One vector of a loop nest: an index of each axis, and `count` of them along the `lane` axis."""

    at: Mapping[str, Size] = field(default_factory=dict)
    lane: str | None = None
    count: Size = 1
    runs: Mapping[str, Size] = field(default_factory=dict)
    """For each range that is cut, the number of the stretch that the point lies in."""

    def moved(self, name: str | None, index: Size) -> Point:
        return self if name is None else Point({**self.at, name: index}, self.lane, self.count, self.runs)

    def along(self, name: str | None, index: Size, count: Size) -> Point:
        return Point(self.moved(name, index).at, name, count, self.runs)

    def key(self, names: Iterable[str]) -> Hashable:
        return tuple((size_key(self.at[name]), name == self.lane) for name in names)


class Held(NamedTuple):
    """A tile in scratch. The view is shifted, so that it takes the indices of the ranges as they are."""

    view: View
    names: tuple[str, ...]


class Places:
    def __init__(self, b: Builder) -> None:
        self.b = b
        self.scalars: dict[SSAValue, Size] = {}
        self.spans: dict[str, Span] = {}
        self.held: dict[SSAValue, Held] = {}
        self.clause: Callable[..., list[Any]] = cache(TileOp.clause)
        self.memory = cache(self._memory)

    def _memory(self, value: SSAValue) -> View:
        if not isinstance(op := value.owner, ViewOp):
            shape = shape_of(value.type)
            return View(self.b, value, stored_as(element_of(value)), shape, row_major(shape))
        sizes, strides = (tuple(map(self.number, op.clause(word))) for word in ("sizes", "strides"))
        offset = sum(map(self.number, op.clause("at")))
        return View(self.b, op.operands[0], stored_as(element_of(value)), sizes, strides, offset)

    def define_range(self, op: RangeOp) -> None:
        b, ((name, bound),) = self.b, axes_of(op.result)
        start, limit, *cut = (self.number(x) for word in op.CLAUSES for x in self.clause(op, word))
        size = b.clamp(limit - start, 0, bound) if bound else b.max(limit - start, 0)
        self.spans[name] = Span(start, size, limit, bound, op.padded, *cut)

    def placed(self, view: View, names: tuple[str, ...]) -> Held:
        """A view whose first element is at the start of each range."""
        return Held(view.window([-self.spans[name].start for name in names], view.shape), names)

    def number(self, index: Index) -> Size:
        """Of a formula that has no range in it."""
        return self.ramp(index, Point()).base

    def truth(self, index: Index, is_negated: bool = False) -> Truth:
        atom = atom_of(index)
        if isinstance(atom, Call) and atom.name == "<=":
            low, high = map(self.number, atom.arguments)
            return self.b.at_most(high + 1, low) if is_negated else self.b.at_most(low, high)
        number = self.number(index)
        return self.b.at_most(number, 0) if is_negated else self.b.at_most(1, number)

    def ramp(self, index: Index, point: Point, is_clamped: bool = False) -> Ramp:
        """If it `is_clamped`, an index in the padding of a range stands for the last valid one."""
        if isinstance(index, int):
            return Ramp(index)
        base: Size = index.constant
        step: Size = 0
        for atom, factor in index.terms.items():
            if isinstance(atom, Call):
                own = self._call(atom, point, is_clamped)
            else:
                own = self._leaf(atom, point, is_clamped)
            base, step = base + own.base * factor, step + own.step * factor
        return Ramp(base, step)

    def _leaf(self, value: SSAValue, point: Point, is_clamped: bool) -> Ramp:
        if value in self.scalars:
            return Ramp(self.scalars[value])
        if value in self.held:
            return Ramp(self.line(self.held[value], point)[0].load_index(0))
        if isinstance(op := value.owner, IndexOp):
            return self.ramp(self.clause(op)[0], point, is_clamped)
        if not axes_of(value):
            return Ramp(self.b.wrap(value))
        (name,) = names_of(value)
        span, index = self.spans[name], point.at[name]
        if name == point.lane:
            return Ramp(index, 1)
        return Ramp(self.b.min(index, span.end - 1) if is_clamped and span.is_padded else index)

    def _call(self, call: Call, point: Point, is_clamped: bool) -> Ramp:
        b, first = self.b, call.source
        names = names_of(first) if isinstance(first, SSAValue) else ()
        if call.name in ("first", "end"):
            span = self.spans[names[0]]
            return Ramp(span.start if call.name == "first" else span.end)
        if call.name == SUBSCRIPT:
            line, _ = self.line(call, point)
            _require_uniform(line.strides[0])
            return Ramp(line.load_index(0))
        ramps = [self.ramp(argument, point, is_clamped) for argument in call.arguments]
        x, y, *_ = (ramp.base for ramp in ramps)
        if call.name == "*":
            _require_uniform(ramps[0].step * ramps[1].step)
            return Ramp(x * y, ramps[0].step * y + ramps[1].step * x)
        if call.name in ("floordiv", "mod") and names and names[0] in point.runs:
            cut, run = self.spans[names[0]].cut, point.runs[names[0]]
            if cut is not None and identical(y, cut) and not isinstance(first.owner, IndexOp):
                return Ramp(run) if call.name == "floordiv" else Ramp(x - run * y, ramps[0].step)
        _require_uniform(*(ramp.step for ramp in ramps))
        match call.name:
            case "floordiv":
                return Ramp(x // b.max(y, 1))
            case "mod":
                return Ramp(x % b.max(y, 1))
            case "min" | "and":
                return Ramp(b.min(x, y))
            case "max" | "or":
                return Ramp(b.max(x, y))
            case "<=":
                return Ramp(b.select(b.at_most(x, y), 1, 0))
        return Ramp(b.select(b.at_most(1, x), y, ramps[2].base))

    def line(self, place: Held | Call, point: Point) -> tuple[View, Size]:
        """The elements at a point's lanes, and how many of them may be touched. Raises NotAffine."""
        count = point.count
        if isinstance(place, Held):
            view = place.view
            ramps = [Ramp(point.at[name], int(name == point.lane)) for name in place.names]
        else:
            value, indices = place.source, place.arguments[1:]
            is_memory = isinstance(value.type, MemRefType)
            view = self.memory(value) if is_memory else self.held[value].view
            ramps = [self.ramp(index, point, is_memory) for index in indices]
            if is_memory and point.lane and self.spans[point.lane].is_padded:
                count = self.b.min(count, self.spans[point.lane].end - point.at[point.lane])
        stride = sum(ramp.step * stride for ramp, stride in zip(ramps, view.strides))
        first = view[[ramp.base for ramp in ramps]].offset
        return View(self.b, view.buffer, view.element, (self.b.lanes,), (stride,), first), count


def _require_uniform(*steps: Size) -> None:
    if not all(identical(step, 0) for step in steps):
        raise NotAffine
