"""The loop builder: loops, branches and kernels as Python constructs that build IR."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects import scf
from xdsl.dialects.builtin import FunctionType, StringAttr, i1
from xdsl.ir import Attribute, Block, BlockArgument, Region, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from shapewise.dialects import simd
from shapewise.dialects.elements import F32, I32, Element
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import WORK_PER_CLAIM
from shapewise.lowering.loops.indices import Index, IndexMath, Size, Truth, integer_attribute, product
from shapewise.lowering.loops.ranges import Range
from shapewise.lowering.loops.scopes import Scopes
from shapewise.lowering.loops.vectors import Vec, splat, vector_type
from shapewise.machine.target import Target


class Builder(IndexMath):
    def __init__(self, block: Block, target: Target) -> None:
        super().__init__(Scopes(block))
        self.target = target
        self.lanes = target.lanes

    def splat(self, number: float | Index, element: Element = F32, lanes: int | None = None) -> Vec:
        return splat(self, number, element, lanes or self.lanes)

    def lane_numbers(self, element: Element = F32) -> Vec:
        counted = F32 if element is F32 else I32
        value = self.scopes.numbered(simd.IotaOp, (), vector_type(counted, self.lanes), hoist=True)
        return Vec(self, value, counted, self.lanes).to(element)

    @contextmanager
    def with_lanes(self, lanes: int) -> Iterator[None]:
        """LLVM splits each op on more lanes than the target's, so that the parts' steps alternate."""
        outside, self.lanes = self.lanes, lanes
        yield
        self.lanes = outside

    @contextmanager
    def loop(self, start: Size, stop: Size, step: Size = 1) -> Iterator[Size]:
        """The counter in the IR steps by one, so that what it yields is visibly a multiple of `step`."""
        trips = ceil_div(stop - start, step)
        if isinstance(trips, int) and trips == 1:
            yield start
            return
        if self.range(trips).high <= 1:
            with self.when(start < stop):
                yield start
            return
        bounds = self.of_one_width(self.constant(0), self.value(trips), self.constant(1))
        with self.scopes.nested("loop", bounds[0].type) as scope:
            self.scopes.ranges.count(scope.block.args[0], Range(0, 0), self.range(trips))
            yield start + self.wrap(scope.block.args[0]) * step
        carried = scope.assigned()
        scope.block.add_op(scf.YieldOp.create(operands=[scope.current[variable] for variable in carried]))
        for variable, (outside, entry) in scope.inherited.items():
            if variable not in carried:
                assert isinstance(entry, BlockArgument)
                entry.replace_all_uses_with(outside)
                scope.block.erase_arg(entry)
        initial = [scope.inherited[variable][0] for variable in carried]
        types = [value.type for value in initial]
        op = scf.ForOp.create(operands=[*bounds, *initial], result_types=types, regions=[Region(scope.block)])
        for variable, result in zip(carried, self.scopes.append(op).results):
            self.scopes.write(variable, result)

    @contextmanager
    def when(self, condition: Truth) -> Iterator[None]:
        if condition is True:
            yield
            return
        with self.scopes.nested("branch") as scope:
            yield
        if isinstance(condition, bool):
            scope.block.drop_all_references()
            return
        assigned = scope.assigned()
        before = [scope.inherited[variable][0] for variable in assigned]
        scope.block.add_op(scf.YieldOp.create(operands=[scope.current[variable] for variable in assigned]))
        regions = [Region(scope.block), Region([Block([scf.YieldOp(*before)])] if assigned else [])]
        op = scf.IfOp.create(
            operands=[condition.value], result_types=[v.type for v in before], regions=regions
        )
        for variable, result in zip(assigned, self.scopes.append(op).results):
            self.scopes.write(variable, result)

    def tiles(self, total: Size, step: int) -> Iterator[tuple[Size, Size]]:
        """Yields (start, size) twice at most: in a loop over the whole tiles, then for what is left."""
        whole = total // step * step
        if self.range(total).high >= step:
            with self.loop(0, whole, step) as start:
                yield start, step
        if (has_rest := (rest := total % step) > 0) is not False:
            with self.when(has_rest):
                yield whole, rest

    def unrolled(self, count: Size, factor: int) -> Iterator[Size]:
        """Yields each step below `count`, `factor` of them to a loop iteration."""
        for start, size in self.tiles(count, factor):
            if isinstance(size, int):
                yield from (start + offset for offset in range(size))
            else:
                with self.loop(start, start + size) as step:
                    yield step

    @contextmanager
    def parallel(self, kernel: str, grid: Sequence[Size], threads: int, work: Size) -> Iterator[list[Size]]:
        """One kernel, with a task for each point of the grid. `work` is a task's multiply-adds, roughly."""
        count = product(grid)
        grain = 1 if threads == 1 else WORK_PER_CLAIM // self.clamp(work, 1, WORK_PER_CLAIM)
        operands, location = [self.value(count), self.value(grain)], self.scopes.location
        with self.scopes.nested("kernel", operands[0].type) as scope:
            self.scopes.ranges.count(scope.block.args[0], Range(0, 0), self.range(count))
            yield self.unravel(Index(self, {scope.block.args[0]: 1}), grid)
        self.scopes.location = location
        if self.range(count).high <= 0:
            scope.block.drop_all_references()
            return
        attributes = {"kernel": StringAttr(kernel), "threads": integer_attribute(threads)}
        self.scopes.append(
            simd.ParallelOp.create(operands=operands, attributes=attributes, regions=[Region(scope.block)])
        )

    @contextmanager
    def routine(self, buffer_types: Sequence[Attribute]) -> Iterator[tuple[SSAValue, Sequence[SSAValue]]]:
        """Code to `call`. Even if it is built inside another routine, it sees only the function's values."""
        location = self.scopes.location
        with self.scopes.apart():
            with self.scopes.nested("routine", *buffer_types) as scope:
                signature = FunctionType.from_lists(buffer_types, [])
                op = simd.RoutineOp.create(result_types=[signature], regions=[Region(scope.block)])
                yield op.results[0], scope.block.args
            self.scopes.location = location
            self.scopes.append(op)

    def call(self, routine: SSAValue, buffers: Sequence[SSAValue]) -> None:
        self.scopes.append(simd.CallOp.create(operands=[routine, *buffers]))

    def unravel(self, flat: Size, shape: Sequence[Size]) -> list[Size]:
        """The row-major coordinates of a flat index that lies within the shape."""
        coordinates: list[Size] = [0] * len(shape)
        axes = [axis for axis, size in enumerate(shape) if not isinstance(size, int) or size > 1]
        for axis in reversed(axes[1:]):
            coordinates[axis], flat = flat % shape[axis], flat // shape[axis]
        if axes:
            coordinates[axes[0]] = flat
        return coordinates

    def check(self, condition: Truth, message: str, *sizes: Size) -> None:
        """End the call with an error unless the condition holds."""
        if condition is not True:
            holds = self.constant(0, i1) if isinstance(condition, bool) else condition.value
            operands = [holds, *map(self.value, sizes)]
            self.scopes.append(
                simd.CheckOp.create(operands=operands, attributes={"message": StringAttr(message)})
            )


def erase_unused(block: Block) -> None:
    """The builder is eager: a transpose, for one, builds columns that nobody stores. One sweep finds them."""
    for op in list(block.walk(reverse=True, region_first=True)):
        if op.results and not op.results[0].first_use and is_trivially_dead(op):
            Rewriter.erase_op(op)
