"""Computing tiles on demand, a vector at a time.

Asking for a tile at a point asks for its operands there, down to what lies in memory or in scratch.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterator

from xdsl.ir import Operation, SSAValue

from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import BOOL, F32, I32, Element, element_of
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.rewriting import number_of, operands_of
from shapewise.dialects.tile.formulas import Call, Formula, Index, atom_of
from shapewise.dialects.tile.ops import BitcastOp, HoldOp, IndexOp, LoadOp, ReduceOp
from shapewise.dialects.tile.types import names_of
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.copying import load_spaced
from shapewise.lowering.loops.elementary import LOWEST, softmax_exp, softmax_exp2
from shapewise.lowering.loops.indices import Size, constant_part, identical
from shapewise.lowering.loops.pointwise import COSTLY, compute, in_registers, literal, narrow, widen
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.tiles.places import Held, NotAffine, Places, Point

Known = dict[tuple[SSAValue, Hashable], Vec]
"""What has been computed already, in the block of code that is being built."""
_MOST_UNROLLED = 4
_FAR = 2**30  # beyond any lane's offset, and within i32


def monoid(b: Builder, op: ReduceOp) -> tuple[Vec, Callable[[Vec, Vec], Vec]]:
    """What a reduction starts from, and how it takes a term into its total."""
    element = element_of(op.result)
    if op.kind == "sum":
        return b.splat(0, in_registers(element)), operator.add
    if op.kind == "any":
        return b.splat(False, BOOL), operator.or_
    if op.finite:
        return b.splat(LOWEST), lambda total, term: term.max(total)
    least = literal(b, -math.inf if element.is_float else element.limits[0], element)
    return least, lambda total, term: compute("max", [total, term], element, element)


class Lazy(Places):
    def __init__(self, b: Builder) -> None:
        super().__init__(b)
        self.aliases: dict[SSAValue, SSAValue] = {}
        """What the arguments of a `combine` stand for."""
        self.carried: dict[SSAValue, Variable] = {}
        """A scan's single numbers stay in registers, so no step waits for the last one's store."""

    def vector(self, value: SSAValue, point: Point, known: Known) -> Vec:
        value = self.aliases.get(value, value)
        if (key := (value, point.key(names_of(value)))) not in known:
            known[key] = self._evaluate(value, point, known)
        return known[key]

    def stored(self, value: SSAValue, point: Point, known: Known) -> Vec:
        """As memory takes it. What is only moved keeps its bits."""
        if value not in self.carried and self.is_in_memory(value):
            return self._raw(self.place_of(value), point)
        return narrow(self.vector(value, point, known), element_of(value))

    def is_in_memory(self, value: SSAValue) -> bool:
        return value in self.held or isinstance(value.owner, LoadOp)

    def place_of(self, value: SSAValue) -> Held | Call:
        """Of a held tile or a load."""
        return self.held.get(value) or self.clause(value.owner)[0].atom

    def _evaluate(self, value: SSAValue, point: Point, known: Known) -> Vec:
        op, element = value.owner, element_of(value)
        if value in self.carried:
            carried = self.carried[value].value
            return carried.shuffle([lane % carried.lanes for lane in range(self.b.lanes)])
        if self.is_in_memory(value):
            return widen(self._raw(self.place_of(value), point), element)
        if isinstance(op, ElementwiseOp):
            return self._pointwise(op, point, known)
        if isinstance(op, HoldOp):  # in the loops that fill it
            return self.vector(op.operands[0], point, known)
        if isinstance(op, BitcastOp):
            return self.vector(op.operands[0], point, known).bits_as(element)
        if isinstance(op, ReduceOp):
            return self._short_reduction(op, point, known)
        if (constant := constant_array(value)) is not None:
            return literal(self.b, constant.item(), element)
        index = self.clause(op)[0] if isinstance(op, IndexOp) else Formula.of(value)
        return self._indices(index, point, element)

    def _pointwise(self, op: ElementwiseOp, point: Point, known: Known) -> Vec:
        if op.kind == "exp" and "softmax" in op.attributes:
            return self._weight(op, point, known)
        if op.kind == "mul" and (factor := constant_array(op.b)) is not None and op.a.has_one_use():
            exp = op.a.owner
            if isinstance(exp, ElementwiseOp) and exp.kind == "exp" and "softmax" in exp.attributes:
                return self._weight(exp, point, known, factor.item())
        if op.kind == "add" and "fused" in op.attributes and (factors := operands_of(op.a, "mul")):
            x, y, addend = (self.vector(value, point, known) for value in (*factors, op.b))
            if element_of(op.result) is element_of(op.a) is F32 and op.a not in self.held:
                return x.fma(y, addend)
        operands = [self.vector(operand, point, known) for operand in op.inputs]
        return compute(op.kind, operands, op.element, element_of(op.result))

    def _weight(self, exp: ElementwiseOp, point: Point, known: Known, times: float = 1) -> Vec:
        x, rate = operands_of(exp.a, "mul") or (None, None)
        if x and rate and math.isclose(number_of(rate) or 0, math.log(2), rel_tol=1e-7):
            return softmax_exp2(self.vector(x, point, known), times)
        return softmax_exp(self.vector(exp.a, point, known), times)

    def _raw(self, place: Held | Call, point: Point) -> Vec:
        try:
            line, count = self.line(place, point)
        except NotAffine:
            return self._lane_by_lane(point, lambda one: self._raw(place, one))
        return line.raw_splat(0) if identical(line.strides[0], 0) else load_spaced(line, count)

    def _lane_by_lane(self, point: Point, splat_at: Callable[[Point], Vec]) -> Vec:
        assert point.lane
        b, first = self.b, point.at[point.lane]
        ones = [point.moved(point.lane, first + b.min(lane, point.count - 1)) for lane in range(b.lanes)]
        found = [splat_at(one.along(None, 0, 1)) for one in ones]
        while len(found) > 1:
            half = len(found) // 2
            picks = [lane + b.lanes * (lane // half % 2) for lane in range(b.lanes)]
            found = [low.shuffle(picks, high) for low, high in zip(found[:half], found[half:])]
        return found[0]

    def _indices(self, index: Index, point: Point, element: Element) -> Vec:
        b, atom = self.b, atom_of(index)
        try:
            if element is BOOL and isinstance(atom, Call) and atom.name in ("and", "or"):
                left, right = (self._indices(side, point, BOOL) for side in atom.arguments)
                return left & right if atom.name == "and" else left | right
            if element is BOOL:
                is_comparison = isinstance(atom, Call) and atom.name == "<="
                low, high = atom.arguments if is_comparison else (1, index)
                return self._not_negative(*self.ramp(high - low, point))
            base, step = self.ramp(index, point)
        except NotAffine:
            return self._lane_by_lane(point, lambda one: self._indices(index, one, element))
        wide = in_registers(element)
        if identical(step, 0):
            return b.splat(base, wide)
        return b.lane_numbers(wide) * step + b.splat(base, wide)

    def _not_negative(self, base: Size, step: Size) -> Vec:
        """The constant goes with the lanes, so that neighbouring vectors share one broadcast of the rest."""
        b, constant = self.b, constant_part(base)
        if not isinstance(step, int) or abs(step) * b.lanes > _FAR // 2:
            raise NotAffine
        if abs(constant) >= _FAR // 4:
            constant = 0
        return b.lane_numbers(I32) * step + constant >= b.splat(b.clamp(constant - base, -_FAR, _FAR), I32)

    def _short_reduction(self, op: ReduceOp, point: Point, known: Known) -> Vec:
        """Its terms are taken in order, for a vector of rows at once."""
        (name,), element = names_of(op.operands[-1]), element_of(op.result)
        span, (neutral, combine) = self.spans[name], monoid(self.b, op)
        rows = point.along(None, 0, 1) if point.lane == name else point
        rows = Point(rows.at, rows.lane, rows.count, {n: run for n, run in rows.runs.items() if n != name})

        def term(at: Size, known: Known) -> Vec:
            return self.vector(op.operands[0], rows.moved(name, span.start + at), known)

        needs_no_neutral = op.kind == "max" and not op.finite and self.b.range(span.size).low > 0
        first = 1 if needs_no_neutral else 0
        total = Variable(term(0, known) if first else neutral)
        if isinstance(span.size, int) and span.size <= _MOST_UNROLLED:
            for at in range(first, span.size):
                total.value = combine(total.value, term(at, known))
        else:
            with self.b.loop(first, span.size) as place:
                total.value = combine(total.value, term(place, dict(known)))
        return compute("cast", [total.value], element, element)

    def latency(self, value: SSAValue, known: dict[SSAValue, int]) -> int:
        """The operations in the longest chain that computes it, each of which waits for the last."""
        value = self.aliases.get(value, value)
        if value not in known:
            op, known[value] = value.owner, 0
            if value not in self.held and isinstance(op, ElementwiseOp | BitcastOp | HoldOp | ReduceOp):
                own = COSTLY.get(op.kind, 1) if isinstance(op, ElementwiseOp) else 0
                known[value] = own + max(self.latency(operand, known) for operand in op.operands)
        return known[value]

    def reads(self, value: SSAValue) -> Iterator[tuple[SSAValue, bool]]:
        """The buffers in scratch that it is computed from, each with whether only at the same point."""
        pending, seen = [(value, True)], set()
        while pending:
            value, is_pointwise = entry = pending.pop()
            value = self.aliases.get(value, value)
            if value in self.held:
                yield self.held[value].view.buffer, is_pointwise
            elif entry not in seen and isinstance(op := value.owner, Operation):
                seen.add(entry)
                pending += [(x, is_pointwise and not isinstance(op, LoadOp | ReduceOp)) for x in op.operands]
