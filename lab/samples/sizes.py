"""Choosing a size for each `?` of a program's arguments: the first likely one that the ops' rules accept."""

import math
from collections.abc import Iterator, Mapping

from xdsl.dialects.builtin import MemRefType
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shapewise.dialects.attention import CachedAttentionOp
from shapewise.dialects.errors import ShapewiseError, location_of
from shapewise.dialects.signature import infer_shapes
from shapewise.dialects.sizes import UNKNOWN, Shape, shape_of

_ROWS = 37  # a multiple of no tile, so that the remainders run too
_BATCH = 2
_NEW_TOKENS = 3
_FREE_POSITIONS = 64

ValueShapes = dict[SSAValue, Shape]
Axis = tuple[SSAValue, int]
"""An argument and one of its axes."""


def choose_sizes(function: FuncOp, known: ValueShapes, offset: int | None) -> ValueShapes:
    """The shapes of all values. `known` has the arguments', and `offset` is a cache's, if it is given."""

    def inferred(chosen: Mapping[Axis, int]) -> ValueShapes:
        arguments = [[chosen.get((x, axis), n) for axis, n in enumerate(shape)] for x, shape in known.items()]
        return infer_shapes(function, list(map(tuple, arguments)))

    def fits(chosen: Mapping[Axis, int]) -> bool:
        try:
            shapes = inferred(chosen)
        except ShapewiseError:
            return False
        cached = (op for op in function.body.ops if isinstance(op, CachedAttentionOp))
        return all(_mask_suits_cache(op, shapes, offset) for op in cached)

    inferred({})  # a mismatch among the given sizes gets the op's own message
    axes = [(value, axis) for value, shape in known.items() for axis, n in enumerate(shape) if n is UNKNOWN]
    usual, chosen = {axis: _usual_size(axis, offset or 0) for axis in axes}, dict[Axis, int]()
    while usual and not fits(chosen | usual):
        # A size that the others already force goes first, so that no choice has to be undone.
        axis = next((axis for axis in usual if not fits(chosen | {axis: usual[axis]})), next(iter(usual)))
        likely = dict.fromkeys([usual.pop(axis), *_likely_sizes(axis, inferred(chosen), offset or 0)])
        size = next((size for size in likely if fits(chosen | {axis: size})), None)
        if size is None:
            message = "found no sizes for the ? that suit every op; give them with --shape NAME=4x256"
            raise ShapewiseError(message, location_of(function))
        chosen[axis] = size
    return inferred(chosen | usual)


def _usual_size(place: Axis, offset: int) -> int:
    value, axis = place
    if isinstance(value.type, MemRefType):
        return max(0, offset) + _FREE_POSITIONS if axis == 0 else _BATCH
    users = [use.operation for use in value.uses]
    if axis == 2 and any(isinstance(op, CachedAttentionOp) and value in (op.q, op.k, op.v) for op in users):
        return _NEW_TOKENS
    return _BATCH if axis < len(shape_of(value.type)) - 2 else _ROWS


def _likely_sizes(place: Axis, shapes: ValueShapes, offset: int) -> Iterator[int]:
    """Another value's size, or what gives the argument as many elements as that value; else a small one."""
    others = [[size for size in shape if size is not UNKNOWN] for shape in shapes.values()]
    others += [[size for size in shape_of(value.type) if size is not UNKNOWN] for value in shapes]
    sizes = sorted({size for shape in others for size in shape if size > 1})
    elements = math.prod(size or 1 for size in shapes[place[0]] if size is not UNKNOWN)
    yield from sizes
    yield from (math.prod(shape) // elements for shape in others if math.prod(shape) > elements)
    yield from (offset + size for size in (*sizes, 1))
    yield from range(2 * _FREE_POSITIONS, -1, -1)


def _mask_suits_cache(op: CachedAttentionOp, shapes: ValueShapes, offset: int | None) -> bool:
    """The op checks this only when it runs: a mask has one column, or one for each key so far."""
    queries, capacity = shapes[op.q][2], shapes[op.keys][0]
    columns = shapes[op.mask][-1] if op.mask and shapes[op.mask] else 1
    if columns == 1 or UNKNOWN in (columns, queries):
        return (queries <= capacity) is not False
    if offset is not None:
        return bool(columns == offset + queries)
    return queries <= columns and (columns <= capacity) is not False
