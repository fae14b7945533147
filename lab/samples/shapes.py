"""Choosing a size for each `?` of a program's arguments, so that every op accepts them."""

from collections.abc import Iterator, Mapping
from itertools import count

from xdsl.dialects.builtin import MemRefType
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shapewise.dialects.attention import CachedAttentionOp
from shapewise.dialects.errors import ShapewiseError, location_of
from shapewise.dialects.signature import infer_shapes
from shapewise.dialects.sizes import UNKNOWN, Dim, Shape, Sizes, shape_of

_ROWS = 37  # a multiple of no tile, so that the remainders run too
_BATCH = 2
_NEW_TOKENS = 3
_CACHE_POSITIONS = 64
_MAX_TRIALS = 20_000

Place = tuple[SSAValue, int]
"""An argument and one of its axes."""


def solve_shapes(
    function: FuncOp, known: Mapping[SSAValue, Shape], offsets: Mapping[SSAValue, int]
) -> dict[SSAValue, Shape]:
    """The shapes of all values. `known` has the arguments', and `offsets` the scalars that are fixed."""
    solver = _Solver(function, known, offsets)
    solver.infer({})  # a mismatch among the given sizes gets the op's own message
    places = [
        (value, axis) for value, shape in known.items() for axis, size in enumerate(shape) if size is UNKNOWN
    ]
    if (chosen := solver.search({}, places)) is None:
        message = "found no sizes for the ? that suit every op; give them with --shape NAME=4x256"
        raise ShapewiseError(message, location_of(function))
    return solver.infer(chosen)


def _preferred(place: Place) -> int:
    value, axis = place
    if isinstance(value.type, MemRefType):
        return _CACHE_POSITIONS if axis == 0 else _BATCH
    users = [use.operation for use in value.uses]
    if axis == 2 and any(isinstance(op, CachedAttentionOp) and value in (op.q, op.k, op.v) for op in users):
        return _NEW_TOKENS
    return _BATCH if axis < len(shape_of(value.type)) - 2 else _ROWS


class _Solver(Sizes):
    """Tries sizes against the ops' own shape rules, and learns from the sizes that they compare."""

    def __init__(
        self, function: FuncOp, known: Mapping[SSAValue, Shape], offsets: Mapping[SSAValue, int]
    ) -> None:
        self.function, self.ops, self.known, self.offsets = function, list(function.body.ops), known, offsets
        self.mismatches: list[tuple[int, int]] = []
        self.trials = count()

    def equal(self, a: Dim, b: Dim) -> Dim:
        if (answer := super().equal(a, b)) is False:
            self.mismatches.append((a, b))
        return answer

    def infer(self, chosen: Mapping[Place, int]) -> dict[SSAValue, Shape]:
        arguments = [
            tuple(chosen.get((value, axis), size) for axis, size in enumerate(shape))
            for value, shape in self.known.items()
        ]
        shapes = infer_shapes(self.function, arguments, self)
        for op in self.ops:
            if isinstance(op, CachedAttentionOp):
                self._leave_room_for_offset(op, shapes)
        return shapes

    def _leave_room_for_offset(self, op: CachedAttentionOp, shapes: Mapping[SSAValue, Shape]) -> None:
        queries, capacity = shapes[op.q][2], shapes[op.keys][0]
        columns = shapes[op.mask][-1] if op.mask and shapes[op.mask] else 1
        offset = self.offsets.get(op.offset)
        end = (offset or 0) + queries
        if (end <= capacity) is False:
            raise op.failure(
                f"the cache is full: offset {offset or 0} + {queries} is past its {capacity} positions"
            )
        if columns != 1 and offset is not None and self.equal(columns, end) is False:
            raise op.failure(f"mask has {columns} columns, but offset + queries is {end}")
        if columns != 1 and ((columns >= queries) is False or (columns <= capacity) is False):
            raise op.failure(
                f"mask has {columns} columns, but offset + queries lies in {queries}..{capacity}"
            )

    def fits(self, chosen: Mapping[Place, int]) -> bool:
        self.mismatches = []
        try:
            self.infer(chosen)
        except ShapewiseError:
            return False
        return True

    def search(self, chosen: dict[Place, int], places: list[Place]) -> dict[Place, int] | None:
        if self.fits(everything := chosen | {place: _preferred(place) for place in places}):
            return everything
        if not places:
            return None
        # Sizes that the choices so far already force come first, which leaves little to undo.
        place = next((p for p in places if not self.fits(chosen | {p: _preferred(p)})), places[0])
        for size in dict.fromkeys(self._candidates(chosen, place)):
            if next(self.trials) > _MAX_TRIALS:
                break
            trial = chosen | {place: size}
            if (
                size >= 0
                and self.fits(trial)
                and (found := self.search(trial, [p for p in places if p != place]))
            ):
                return found
        return None

    def _candidates(self, chosen: dict[Place, int], place: Place) -> Iterator[int]:
        yield (size := _preferred(place))
        self.fits(chosen | {place: size})
        for pair in reversed(self.mismatches[-4:]):
            for got, wanted in (pair, pair[::-1]):
                # The size that was compared is this one times a factor, or plus an offset.
                if wanted > 1 and got and size * wanted % got == 0:
                    yield size * wanted // got
                if wanted > 1:
                    yield size + wanted - got
        yield from range(size, 1, -1)
        shapes = [*self.known.values(), *(shape_of(value.type) for op in self.ops for value in op.results)]
        yield from sorted(
            {other for shape in shapes for other in shape if other is not UNKNOWN and other > 1}
        )
        yield from (size << doublings for doublings in range(1, 24))
        yield from (1, 0)
