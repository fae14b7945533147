"""A `tile.grid` becomes a `simd.parallel`. Its fold may be interleaved among points, and split among tasks.

With `interleave = 4` a task has four points. It runs what comes before the fold for each, then each step
for each in turn, so that they find its keys in the cache, and then the rest for each. With `splits`, several
tasks each fold a part and save their states; a second kernel joins those by `combine`, and runs the rest.
"""

from collections.abc import Iterable, Iterator, Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, OpResult, SSAValue

from shapewise.dialects import simd
from shapewise.dialects.elements import I64, element_of
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import MAX_THREADS
from shapewise.dialects.sizes import shape_of
from shapewise.dialects.tile import ops
from shapewise.dialects.tile.types import names_of
from shapewise.lowering.loops.buffers import scratch, temporary
from shapewise.lowering.loops.builder import Builder, erase_unused
from shapewise.lowering.loops.indices import Size
from shapewise.lowering.loops.vectors import Variable
from shapewise.lowering.loops.views import View
from shapewise.lowering.tiles.places import Held, Places
from shapewise.lowering.tiles.sweeps import Sweep, SweepEmitter
from shapewise.lowering.tiles.task import Task
from shapewise.machine.target import Target


def lower_tiles(function: FuncOp, target: Target) -> None:
    """In place. The ops around the grids stay."""
    _lower_block(Builder(function.body.block, target), function.body.block)
    erase_unused(function.body.block)


def _lower_block(b: Builder, block: Block) -> None:
    for op in [block.detach_op(op) for op in list(block.ops)]:
        if isinstance(op, ops.GridOp):
            b.scopes.location = op.location
            _lower_grid(b, op)
            op.drop_all_references()
            continue
        if isinstance(op, simd.RoutineOp):
            with b.scopes.nested("routine", block=op.body.block):
                _lower_block(b, op.body.block)
        b.scopes.adopt(op)


def _lower_grid(b: Builder, grid: ops.GridOp) -> None:
    outside, body = Places(b), list(grid.body.ops)
    sizes = [b.max(0, outside.number(x)) for x in grid.clause("in")]
    work = outside.number(grid.clause("work")[0])
    fold = next((op for op in body if isinstance(op, ops.FoldOp)), None)
    if not fold or not ops.is_shared(fold):
        with b.parallel(grid.kernel, sizes, grid.threads, work) as point:
            task = Task(b)
            task.scalars |= zip(grid.body.args, point)
            task.run(body)
        return
    splits = b.clamp(outside.number(*fold.clause("splits") or [1]), 1, MAX_THREADS)
    saved = [
        temporary(b, (*sizes, most, *shape_of(result.type)), element_of(result))
        for result in fold.results
        if (most := b.range(splits).high) > 1
    ]
    *outer, last = sizes or [1]
    parts = (*outer, ceil_div(last, grid.interleave), splits)
    with b.parallel(grid.kernel, parts, grid.threads, work * grid.interleave // splits) as coordinates:
        *point, part, split = coordinates
        first = part * grid.interleave
        task = _Interleaved(b, grid, fold, [*point, first], b.min(grid.interleave, last - first))
        task.fold(split, splits)
        for at in task.members():
            if saved:
                task.assign(zip(fold.results, task.saved_states(saved, at, split)))
            else:
                task.run(task.after)
    if saved:
        with b.parallel("merge splits", sizes, 1, 1) as point:
            _Interleaved(b, grid, fold, point or [0], 1).merge(saved, splits)


def _needed_by(users: Iterable[Operation], among: Sequence[Operation]) -> list[Operation]:
    """Those of some ops, which are in order, that the users' operands are computed from."""
    needed, found = {x for user in users for op in user.walk() for x in op.operands}, []
    for op in reversed(among):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            found.append(op)
    return found[::-1]


class _Interleaved(Task):
    """A task whose *members* are `count` points of the grid, from `first` on along its last axis."""

    def __init__(
        self, b: Builder, grid: ops.GridOp, fold: ops.FoldOp, first: list[Size], count: Size
    ) -> None:
        super().__init__(b)
        self._grid, self._fold, self._first, self._count = grid, fold, first, count
        body = list(grid.body.ops)
        self.before, self.after = body[: body.index(fold)], body[body.index(fold) + 1 :]
        self._own = {value for op in (*self.before, fold) for value in op.results}
        self._rooms: dict[SSAValue, View] = {}
        """Of what each member holds for itself."""
        self._member: Size = 0
        self._varying: set[SSAValue] = set(grid.body.args[-1:]) if grid.interleave > 1 else set()
        """What differs from member to member."""
        for op in (*self.before, *fold.body.ops):
            if not self._varying.isdisjoint(op.operands):
                self._varying.update(op.results)

    def room_for(self, value: SSAValue) -> View:
        if value not in self._own:
            return super().room_for(value)
        shape = (self.b.range(self._count).high, *shape_of(value.type))
        self._rooms[value] = scratch(self.b, value.name_hint or "held", *shape, element=element_of(value))
        return self._rooms[value][self._member]

    def members(self, is_begun: bool = True) -> Iterator[list[Size]]:
        """Loops over them, with their coordinates. Once they are begun, each finds its own tiles held."""
        with self.b.loop(0, self._count) as self._member:
            point = [*self._first[:-1], self._first[-1] + self._member][: len(self._grid.body.args)]
            self.scalars |= zip(self._grid.body.args, point)
            if is_begun:
                for op in self.before:
                    if isinstance(op, ops.RangeOp | ops.IndexOp) and not ops.is_lazy(op):
                        self.define(op)
                    self._place(op.results)
                self._place(self._fold.results)
            yield point

    def _place(self, values: Iterable[SSAValue]) -> None:
        for value in filter(self._rooms.__contains__, values):
            self.held[value] = self.placed(self._rooms[value][self._member], names_of(value))

    def saved_states(self, saved: Sequence[View], point: Sequence[Size], split: Size) -> list[Held]:
        return [self.placed(view[*point, split], names_of(x)) for view, x in zip(saved, self._fold.results)]

    def fold(self, split: Size, splits: Size) -> None:
        b, op = self.b, self._fold
        for _ in self.members(is_begun=False):
            self.run(self.before)
            self.start_fold(op)
        differ = any(not self._varying.isdisjoint(ops.values_in(op.clause(word))) for word in ("from", "to"))
        first, end = self._all_bounds(differ)
        share = ceil_div(b.max(end - first, 0), splits)
        first += split * share
        if b.range(splits).high > 1:
            end = b.min(end, first + share)
        if prefetches := ops.first_prefetches(op):
            for _ in self.members():
                self.enter_block(op, first, end - first)
                self.run(_needed_by(prefetches, list(op.body.ops)))
                for prefetch in prefetches:
                    SweepEmitter(self, Sweep(ops.loops_of(prefetch), prefetches=[prefetch])).emit()
        for start, size in self.blocks(op, first, end):
            unstaged = Variable(b.splat(1))
            for _ in self.members():
                own_first, own_end = self.bounds(op) if differ else (start, start + size)
                own = b.max(start, own_first)
                own_size = b.min(start + size, own_end) - own
                self.step(op, own, own_size, self._sharing(unstaged, (start, size), (own, own_size)))

    def _all_bounds(self, differ: bool) -> tuple[Size, Size]:
        """What any member folds over."""
        b = self.b
        if not differ:
            count, self._count = self._count, 1
            (bounds,) = [self.bounds(self._fold) for _ in self.members()]
            self._count = count
            return bounds
        extremes = scratch(b, "bounds", 2, element=I64)
        for _ in self.members():
            bounds, is_first = self.bounds(self._fold), b.equal(self._member, 0)
            for place, (bound, extreme) in enumerate(zip(bounds, (b.min, b.max))):
                so_far = extreme(bound, extremes.load_index(place))
                extremes.store_index(place, b.select(is_first, bound, so_far))
        first, end = (
            b.clamp(extremes.load_index(place), *b.range(bound)) for place, bound in enumerate(bounds)
        )
        return first, end

    def _sharing(
        self, unstaged: Variable, block: tuple[Size, Size], own: tuple[Size, Size]
    ) -> Iterator[Operation]:
        """The body's ops. Loads that are the same for all members are held by the first that gets to them."""
        b, body = self.b, list(self._fold.body.ops)
        shared = [
            op
            for op in body
            if isinstance(op, ops.HoldOp) and self._varying and op.result not in self._varying
            if all(map(ops.is_lazy, _needed_by([op], body))) and not isinstance(op.operands[0].owner, Block)
        ]
        for op in body:
            if op not in shared:
                yield op
            elif op is shared[0]:
                self.run([])
                self.enter_block(self._fold, *block)
                with b.when((unstaged.value > 0).any()):
                    self.run(shared)
                unstaged.value = b.splat(0)
                self.enter_block(self._fold, *own)

    def merge(self, saved: Sequence[View], splits: Size) -> None:
        op = self._fold
        for point in self.members(is_begun=False):
            assert op.combine
            inits = [value.op for value in op.values("init") if isinstance(value, OpResult)]
            users = [*self.after, *op.combine.ops, *inits]
            needed = {*_needed_by(users, self.before), *users}
            self.run(x for x in self.before if x in needed or isinstance(x, ops.RangeOp | ops.IndexOp))
            self.start_fold(op)
            state = [self.held[result] for result in op.results]
            with self.b.loop(0, splits) as split:
                parts = Block(arg_types=op.result_types).args
                self.held |= zip(parts, self.saved_states(saved, point, split))
                self.join(op, state, parts)
            self.run(self.after)
