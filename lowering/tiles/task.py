"""Running a block of tile ops in order. Neighbours that have the same loops become one sweep."""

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
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.pointwise import narrow
from shapewise.lowering.loops.vectors import Variable, Vec
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.dots import DotEmitter
from shapewise.lowering.tiles.lazy import Known, Lazy
from shapewise.lowering.tiles.places import Held, NotAffine, Point, Span
from shapewise.lowering.tiles.sweeps import Reduction, Sweep, SweepEmitter, Write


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
                reads = () if isinstance(op, ElementwiseOp | ops.BitcastOp) else op.operands
                is_waiting = not self._waiting.isdisjoint(op.operands) or any(
                    x in self._filling for x in reads
                )
                if ops.is_lazy(op):
                    self._waiting.update(op.results if is_waiting else ())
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
                    if not axes_of(state):
                        self.carried[state] = Variable(self.vector(result, Point(), {}))
                for start, size in self.blocks(op, *self.bounds(op)):
                    self.step(op, start, size)

    def _join_sweep(self, op: ops.LoopsOp) -> None:
        if isinstance(op, ops.PrefetchOp) and (op.spread or op.first):
            self._prefetches += [op] * op.spread
            return
        loops = ops.loops_of(op)
        target = op.source if isinstance(op, ops.StoreOp) else None
        operands = [x for x in op.operands if x is not target]
        is_waiting = not self._waiting.isdisjoint(operands) or any(x in self._filling for x in operands[1:])
        if self._sweep and (
            is_waiting or self._sweep.axes != loops or op.transposes or self._sweep.transposes
        ):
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
            into = self._filling[op.result] = (
                self.held[spent] if spent in self.held else self.allocate(op.result)
            )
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
        pairs = sorted(
            (pair for pair in pairs if self.held.get(pair[0]) is not pair[1]), key=lambda p: -len(p[1].names)
        )

        def loops(pair: tuple[SSAValue, Held]) -> tuple[object, ...]:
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
                    room = scratch(self.b, "next", *into.view.shape, element=element_of(value))  # type: ignore[arg-type]
                    copies.append((value, aside := self.placed(room, into.names), into))
                    into = aside
                writes.append(Write(value, into))
            if dot:
                self._multiply_into(dot, *writes)  # type: ignore[arg-type]
            else:
                SweepEmitter(self, Sweep(names, writes)).emit()  # type: ignore[arg-type]
        for value, aside, into in copies:
            ir_type = TileType.of((Axis(name, None) for name in into.names), element_of(value).type)
            stand_in = Block(arg_types=[ir_type]).args[0]
            self.held[stand_in] = aside
            SweepEmitter(self, Sweep(into.names, [Write(stand_in, into)])).emit()

    def _in_memory(self, value: SSAValue) -> None:
        """Holds it, unless it is held or loaded."""
        if value not in self.held and not isinstance(value.owner, ops.LoadOp):
            if not all(axis.bound for axis in axes_of(value)):
                raise error_at(value.owner, "its user needs it held, so each axis needs a bound")  # type: ignore[arg-type]
            self.assign([(value, held := self.allocate(value))])
            self.held[value] = held

    def _dot(self, op: ops.DotOp) -> None:
        for operand in op.values() if op.kernel != "outer" else ():
            self._in_memory(operand)
        emitter, self._prefetches = DotEmitter(self, op, self._prefetches), []
        size = self.spans[emitter.down].computed if emitter.down else 1
        if op.kernel == "outer" and isinstance(size, int) and _only_updates_the_state(op):
            self._unmultiplied[op.result] = emitter
        else:
            self.held[op.result] = emitter.held()

    def _dot_behind(self, value: SSAValue) -> SSAValue | None:
        value = self.aliases.get(value, value)
        if (
            value in self._unmultiplied
            or not self._unmultiplied
            or not isinstance(value.owner, ElementwiseOp)
        ):
            return value if value in self._unmultiplied else None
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
        self._in_memory(value.atom)
        (along,), at = names_of(op.values("over")[0]), sum(map(self.number, op.clause("at")))
        span, point = self.spans[along], Point()
        blocks = b.select(b.at_most(layout.depth, span.size), layout.blocks, span.size // layout.block)
        with ExitStack() as loops:
            for name, _ in free_axes(access):
                point = point.moved(
                    name, loops.enter_context(b.loop(self.spans[name].start, self.spans[name].end))
                )
            place = self.held.get(value.atom) or self.clause(value.atom.owner)[0].atom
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
            is_free = (
                is_own and old in self.held and old.type == new.type and op.values("else").count(old) == 1
            )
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
            start = b.max(number * most, first) if most > 1 else number
            yield start, b.min((number + 1) * most - start, end - start) if most > 1 else 1

    def enter_block(self, op: ops.FoldOp, start: Size, size: Size) -> None:
        index = op.body.args[0]
        if axes := axes_of(index):
            size = self.b.clamp(size, 0, axes[0].bound)  # type: ignore[arg-type]
            self.spans[axes[0].name] = Span(start, size, start + size, axes[0].bound)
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
            following = [(carried, self.vector(value, Point(), {})) for carried, value in pairs if carried]
            self.assign(zip(values, state))
            for carried, vector in following:
                carried.value = vector
            return
        self.held |= zip(combine.args, state)
        self.aliases |= zip(combine.args[len(state) :], values)
        self.run(combine.ops, lambda joined: self.assign(zip(joined, state)))


def _only_updates_the_state(dot: ops.DotOp) -> bool:
    """Whether a fold yields it, and `combine` takes it by a plain chain of pointwise ops to its own place."""
    fold, user = dot.parent_op(), dot.result.get_user_of_unique_use()
    if not isinstance(fold, ops.FoldOp) or not fold.combine or user is not fold.body.last_op:
        return False
    (place, *others) = [place for place, value in enumerate(user.values()) if value is dot.result]  # type: ignore[union-attr]
    value = fold.combine.args[len(fold.results) + place]
    while isinstance(user := value.get_user_of_unique_use(), ElementwiseOp):
        value = user.result  # type: ignore[assignment]
    is_yielded = isinstance(user, ops.YieldOp) and [x is value for x in user.values()] == [
        n == place for n in range(len(fold.results))
    ]
    return is_yielded and not others and fold.results[place].type == dot.result.type


def _last_read_by(hold: ops.HoldOp) -> SSAValue | None:
    """A product, an update of one or a state, whose place the hold can take: nothing reads it again."""

    def is_spent(value: SSAValue) -> bool:
        users = [use.operation for use in value.uses]
        return all(
            is_spent(user.results[0])
            if isinstance(user, ElementwiseOp)
            else user is hold
            or (isinstance(user, ops.LoopsOp) and not ops.is_lazy(user) and _precedes(user, hold))
            for user in users
        )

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
    return isinstance(end, ops.YieldOp) and (state, hold.result) in zip(fold.body.args[1:], end.values())


def _precedes(op: Operation, other: Operation) -> bool:
    return op.parent is other.parent and op.is_before_in_block(other)
