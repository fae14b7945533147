"""Running a block of tile ops in order. Neighbours that have the same loops become one sweep.

This is loop fusion. `%e = tile.hold %exp` and `%sum = tile.reduce %e` share their loops, since the sum needs
`%e` only at the present point. A store of `%e / %sum` needs the finished sum, so it starts the next sweep.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby

from xdsl.ir import Block, Operation, SSAValue

from shapewise.dialects.elements import element_of
from shapewise.dialects.errors import error_at
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.sizes import shape_of
from shapewise.dialects.tile import ops
from shapewise.dialects.tile.types import Axis, TileType, axes_of, free_axes, names_of
from shapewise.lowering.kernels.product.activations import quantize_row, quantized_words
from shapewise.lowering.loops.buffers import scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, static
from shapewise.lowering.loops.pointwise import narrow
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.dots import DotEmitter
from shapewise.lowering.tiles.lazy import Known, Lazy
from shapewise.lowering.tiles.places import Held, NotAffine, Point, Span
from shapewise.lowering.tiles.sweeps import FEWEST_LANES, Reduction, Sweep, SweepEmitter, Write


class Task(Lazy):
    def __init__(self, b: Builder) -> None:
        super().__init__(b)
        self._sweep: Sweep | None = None
        self._filling: dict[SSAValue, Held | None] = {}
        """What the open sweep writes, with the place of each new tile."""
        self._waiting: set[SSAValue] = set()
        """What cannot be known until that sweep has ended."""
        self._prefetches: list[ops.PrefetchOp] = []
        self._unmultiplied: dict[SSAValue, DotEmitter] = {}

    def room_for(self, value: SSAValue) -> View:
        return scratch(self.b, value.name_hint or "held", *shape_of(value.type), element=element_of(value))

    def allocate(self, value: SSAValue) -> Held:
        return self.placed(self.room_for(value), names_of(value))

    def run(
        self, block: Iterable[Operation], finish: Callable[[list[SSAValue]], None] = lambda values: None
    ) -> None:
        """`finish` is given what they yield."""
        with ExitStack() as unskipped:
            for op in block:
                self.b.scopes.location = op.location
                is_pointwise = isinstance(op, ElementwiseOp | ops.BitcastOp)
                is_waiting = self._must_wait(op.operands, () if is_pointwise else op.operands)
                if ops.is_lazy(op):
                    if is_waiting:
                        self._waiting.update(op.results)
                elif isinstance(op, ops.LoopsOp):
                    self._join_sweep(op)
                else:
                    if is_waiting or not isinstance(op, ops.IndexOp | ops.RangeOp | ops.ScratchOp):
                        self._end_sweep()
                    if isinstance(op, ops.SkipOp):
                        unskipped.enter_context(self.b.when(self.truth(op.clause("if")[0], is_negated=True)))
                    elif isinstance(op, ops.YieldOp):
                        finish(op.values())
                    else:
                        self.define(op)
            self._end_sweep()

    def _must_wait(self, operands: Iterable[SSAValue], read_anywhere: Iterable[SSAValue]) -> bool:
        """For the open sweep to end. Inside it, what it writes is known only at the present point."""
        return not self._waiting.isdisjoint(operands) or any(x in self._filling for x in read_anywhere)

    def define(self, op: Operation) -> None:
        match op:
            case ops.IndexOp():
                self.scalars[op.result] = self.number(self.clause(op)[0])
            case ops.RangeOp():
                self.define_range(op)
            case ops.ScratchOp():
                self.held[op.result] = self.allocate(op.result)
            case ops.DotOp():
                self._dot(op)
            case ops.QuantizeOp():
                self._quantize(op)
            case ops.WhenOp():
                self._when(op)
            case ops.FoldOp():
                self.start_fold(op)
                for state, result in zip(op.body.args[1:], op.results):
                    # A formula, for one, would look for it in scratch.
                    users = (use.operation for use in state.uses)
                    if not axes_of(state) and all(isinstance(x, ElementwiseOp | ops.YieldOp) for x in users):
                        self.carried[state] = Variable(self._single(result))
                for start, size in self.blocks(op, *self.bounds(op)):
                    self.step(op, start, size)
                pairs = zip(op.body.args[1:], op.results)
                self.assign((state, self.held[result]) for state, result in pairs if state in self.carried)

    def _single(self, value: SSAValue) -> Vec:
        with self.b.with_lanes(FEWEST_LANES):
            return self.vector(value, Point(), {})

    def _join_sweep(self, op: ops.LoopsOp) -> None:
        if isinstance(op, ops.PrefetchOp) and (op.spread or op.first):
            if op.spread:
                self._prefetches.append(op)
            return
        loops = ops.loops_of(op)
        target = op.source if isinstance(op, ops.StoreOp) else None
        operands = [x for x in op.operands if x is not target]
        if self._sweep:
            is_alike = self._sweep.axes == loops and not op.transposes and not self._sweep.transposes
            if not is_alike or self._must_wait(operands, operands[1:]):
                self._end_sweep()
        sweep = self._sweep = self._sweep or Sweep(loops, transposes=op.transposes)
        if isinstance(op, ops.PrefetchOp):
            sweep.prefetches.append(op)
        elif target:
            sweep.writes.append(Write(op.operands[0], self.clause(op)[1].atom))
            self._filling[target] = None
            self._waiting.add(target)
        else:
            spent = _last_read_by(op) if isinstance(op, ops.HoldOp) else None
            into = self.held[spent] if spent in self.held else self.allocate(op.result)
            self._filling[op.result] = into
            if isinstance(op, ops.ReduceOp):
                sweep.reductions.append(Reduction(op, into))
                self._waiting.add(op.result)
            else:
                sweep.writes.append(Write(op.operands[0], into))

    def _end_sweep(self) -> None:
        if sweep := self._sweep:
            SweepEmitter(self, sweep).emit()
            self.held |= {value: held for value, held in self._filling.items() if held}
        self._sweep, self._filling, self._waiting = None, {}, set()

    def assign(self, pairs: Iterable[tuple[SSAValue, Held]]) -> None:
        """All at once: each value is computed from what the places held before."""
        pairs = [(self.aliases.get(value, value), into) for value, into in pairs]
        pairs = [(value, into) for value, into in pairs if self.held.get(value) is not into]
        pairs.sort(key=lambda pair: -len(pair[1].names))

        def loops(pair: tuple[SSAValue, Held]) -> tuple[tuple[str, ...], SSAValue | None]:
            return pair[1].names, self._dot_behind(pair[0])

        groups = [(key, list(group)) for key, group in groupby(pairs, loops)]
        copies: list[tuple[SSAValue, Held, Held]] = []
        for number, ((names, dot), group) in enumerate(groups):
            later = {
                buffer for _, other in groups[number + 1 :] for x, _ in other for buffer, _ in self.reads(x)
            }
            later |= {buffer for x, _ in group for buffer, is_pointwise in self.reads(x) if not is_pointwise}
            writes = []
            for value, into in group:
                if into.view.buffer in later:
                    room = scratch(self.b, "next", *map(static, into.view.shape), element=element_of(value))
                    copies.append((value, aside := self.placed(room, into.names), into))
                    into = aside
                writes.append(Write(value, into))
            if dot:
                self._multiply_into(dot, *writes)
            else:
                SweepEmitter(self, Sweep(names, writes)).emit()
        for value, aside, into in copies:
            ir_type = TileType.of((Axis(name, None) for name in into.names), element_of(value).type)
            stand_in = Block(arg_types=[ir_type]).args[0]
            self.held[stand_in] = aside
            SweepEmitter(self, Sweep(into.names, [Write(stand_in, into)])).emit()

    def _in_memory(self, value: SSAValue, user: Operation) -> None:
        """Holds it, unless it is held or loaded."""
        if not self.is_in_memory(value):
            if not all(axis.bound for axis in axes_of(value)):
                op = value.owner if isinstance(value.owner, Operation) else user
                raise error_at(op, "its user needs it held, so each axis needs a bound")
            self.assign([(value, held := self.allocate(value))])
            self.held[value] = held

    def _dot(self, op: ops.DotOp) -> None:
        if op.kernel != "outer":
            for operand in op.values():
                self._in_memory(operand, op)
        emitter, self._prefetches = DotEmitter(self, op, self._prefetches), []
        size = self.spans[emitter.down].computed if emitter.down else 1
        if op.kernel == "outer" and isinstance(size, int) and _only_updates_the_state(op):
            self._unmultiplied[op.result] = emitter
        else:
            self.held[op.result] = emitter.held()

    def _dot_behind(self, value: SSAValue) -> SSAValue | None:
        value = self.aliases.get(value, value)
        if value in self._unmultiplied:
            return value
        if not self._unmultiplied or not isinstance(value.owner, ElementwiseOp):
            return None
        return next(filter(None, map(self._dot_behind, value.owner.inputs)), None)

    def _multiply_into(self, dot: SSAValue, write: Write) -> None:
        """The sums go from their registers through `combine` into the state."""

        def epilogue(sums: Sequence[tuple[Point, Vec]]) -> None:
            known: Known = {(dot, point.key(names_of(dot))): vector for point, vector in sums}
            for point, _ in sums:
                line, count = self.line(write.into, point)
                line.store(0, narrow(self.vector(write.value, point, known), element_of(write.value)), count)

        self._unmultiplied.pop(dot).outer(epilogue)

    def _quantize(self, op: ops.QuantizeOp) -> None:
        b, layout, (value, access) = self.b, op.layout, self.clause(op)
        self._in_memory(value.atom, op)
        (along,), at = names_of(op.values("over")[0]), sum(map(self.number, op.clause("at")))
        span, point = self.spans[along], Point()
        blocks = b.select(b.at_most(layout.depth, span.size), layout.blocks, span.size // layout.block)
        with ExitStack() as loops:
            for name, _ in free_axes(access):
                rows = self.spans[name]
                point = point.moved(name, loops.enter_context(b.loop(rows.start, rows.end)))
            place = self.place_of(value.atom)
            try:
                source = self.line(place, point.along(along, span.start, span.size))[0].after(-at)
            except NotAffine:
                raise error_at(op, f"its operand is not evenly spaced along {along}; hold it first") from None
            words = replace(self.line(access.atom, point)[0], shape=(quantized_words(layout),), strides=(1,))
            quantize_row(b, replace(source, shape=(layout.depth,)), words, layout, at // layout.block, blocks)

    def _when(self, op: ops.WhenOp) -> None:
        """A held tile that nothing else needs is updated in place."""
        places = []
        for old, new in zip(op.values("else"), op.results):
            is_own = all(op.is_ancestor(use.operation) for use in old.uses) and old.owner.parent is op.parent
            is_single = op.values("else").count(old) == 1
            is_free = is_own and is_single and old in self.held and old.type == new.type
            places.append(self.held[old] if is_free else self.allocate(new))
        self.assign(zip(op.values("else"), places))
        held = dict(self.held)
        with self.b.when(self.truth(op.clause()[0])):
            self.run(op.body.ops, lambda values: self.assign(zip(values, places)))
        self.held = held | dict(zip(op.results, places))

    def start_fold(self, op: ops.FoldOp) -> None:
        self.held |= {result: self.allocate(result) for result in op.results}
        self.assign(zip(op.values("init"), map(self.held.__getitem__, op.results)))

    def bounds(self, op: ops.FoldOp) -> tuple[Size, Size]:
        return self.b.max(0, self.number(self.clause(op, "from")[0])), self.number(self.clause(op, "to")[0])

    def blocks(self, op: ops.FoldOp, first: Size, end: Size) -> Iterator[tuple[Size, Size]]:
        """The start and the size of each, which is not positive if the fold is empty."""
        b, most = self.b, next((axis.bound for axis in axes_of(op.body.args[0])), None) or 1
        with b.loop(first // most, ceil_div(end, most)) as number:
            if most == 1:
                yield number, 1
            else:
                start = b.max(number * most, first)
                yield start, b.min((number + 1) * most - start, end - start)

    def enter_block(self, op: ops.FoldOp, start: Size, size: Size) -> None:
        index = op.body.args[0]
        if axes := axes_of(index):
            ((name, bound),) = axes
            size = self.b.clamp(size, 0, bound or 1)
            self.spans[name] = Span(start, size, start + size, bound)
        else:
            self.scalars[index] = start

    def step(self, op: ops.FoldOp, start: Size, size: Size, body: Iterable[Operation] | None = None) -> None:
        state, held = [self.held[result] for result in op.results], dict(self.held)
        self.held |= zip(op.body.args[1:], state)
        with self.b.when(size > 0):
            self.enter_block(op, start, size)
            self.run(body or op.body.ops, lambda values: self.join(op, state, values))
        self.held = held

    def join(self, op: ops.FoldOp, state: Sequence[Held], values: Sequence[SSAValue]) -> None:
        """Takes what a step has yielded into the state."""
        if not (combine := op.combine):
            pairs = [(self.carried.get(own), value) for own, value in zip(op.body.args[1:], values)]
            following = [(carried, self._single(value)) for carried, value in pairs if carried]
            self.assign((value, into) for (carried, value), into in zip(pairs, state) if not carried)
            for carried, vector in following:
                carried.value = vector
            return
        self.held |= zip(combine.args, state)
        self.aliases |= zip(combine.args[len(state) :], values)
        self.run(combine.ops, lambda joined: self.assign(zip(joined, state)))


def _only_updates_the_state(dot: ops.DotOp) -> bool:
    """Whether a fold yields it, and `combine` takes it by a plain chain of pointwise ops to its own place."""
    fold, user = dot.parent_op(), dot.result.get_user_of_unique_use()
    if not isinstance(fold, ops.FoldOp) or not fold.combine:
        return False
    if not isinstance(user, ops.YieldOp) or user.parent is not fold.body:
        return False
    place, *others = _places_of(dot.result, user)
    value: SSAValue = fold.combine.args[len(fold.results) + place]
    while isinstance(user := value.get_user_of_unique_use(), ElementwiseOp):
        value = user.result
    is_yielded = isinstance(user, ops.YieldOp) and _places_of(value, user) == [place]
    return is_yielded and not others and fold.results[place].type == dot.result.type


def _places_of(value: SSAValue, end: ops.YieldOp) -> list[int]:
    return [place for place, yielded in enumerate(end.values()) if yielded is value]


def _last_read_by(hold: ops.HoldOp) -> SSAValue | None:
    """A product, an update of one or a state, whose place the hold can take: nothing reads it again."""

    def is_spent(value: SSAValue) -> bool:
        return all(is_done(use.operation) for use in value.uses)

    def is_done(user: Operation) -> bool:
        if isinstance(user, ElementwiseOp):
            return is_spent(user.result)
        is_sweep = isinstance(user, ops.LoopsOp) and not ops.is_lazy(user)
        return user is hold or (is_sweep and _precedes(user, hold))

    sources = list(hold.operands)
    for value in sources:
        if isinstance(op := value.owner, ElementwiseOp):
            sources += [x for x in op.inputs if x not in sources]
        is_alike = value.type == hold.result.type and not hold.transposes
        is_product = isinstance(op, ops.DotOp | ops.WhenOp) and op.parent is hold.parent
        if is_alike and (is_product or _is_next_state(hold, value)) and is_spent(value):
            return value
    return None


def _is_next_state(hold: ops.HoldOp, state: SSAValue) -> bool:
    if not isinstance(fold := hold.parent_op(), ops.FoldOp) or fold.combine:
        return False
    end = fold.body.last_op
    places = _places_of(hold.result, end) if isinstance(end, ops.YieldOp) else []
    return any(fold.body.args[1 + place] is state for place in places)


def _precedes(op: Operation, other: Operation) -> bool:
    return op.parent is other.parent and op.is_before_in_block(other)
