"""Which ops can be one kernel, and the part that each then plays.

The fusion pass and the lowering both ask here, so a fusion that a user writes meets the same rules.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.glue import BroadcastOp, ConcatOp, GatherOp, IotaOp, ReshapeOp, SliceOp, TransposeOp
from shapewise.dialects.pointwise import ElementwiseOp, RowOp
from shapewise.dialects.sizes import Shape, is_one, shape_of
from shapewise.lowering.kernels.family import Family, ValueShapes

VIEWS = (ReshapeOp, TransposeOp, SliceOp, BroadcastOp)
BODY_OPS = (ElementwiseOp, RowOp, IotaOp, GatherOp, ConcatOp, *VIEWS)
MAX_OPS = 96
"""A body is emitted a few times over, and compiling it takes time."""


class Illegal(Exception):
    """Says why ops cannot be one kernel."""


def require(condition: object, why_not: str) -> None:
    if not condition:
        raise Illegal(why_not)


def joins_rows(op: ConcatOp) -> bool:
    """Whether it only lays rows of known lengths end to end."""
    shapes = [shape_of(part.type) for part in op.parts]
    return op.axis == len(shapes[0]) - 1 and all(isinstance(shape[-1], int) for shape in shapes)


@dataclass
class Anatomy:
    anchors: list[SwOp]
    """Products that share their input, or one attention. A chain has none."""
    prologue: list[SwOp] = field(default_factory=list)
    body: list[SwOp] = field(default_factory=list)
    """The chain, or the epilogue."""
    rank: int = 0
    """How many leading axes are a chain's rows."""
    once_a_row: set[SwOp] = field(default_factory=set)
    """The ops that do not depend on the column."""
    follows: dict[SSAValue, set[SwOp]] = field(default_factory=dict)
    """The anchors that a value depends on."""


def anatomy_of(
    ops: Sequence[SwOp], outputs: Sequence[SSAValue], shapes: ValueShapes, families: Mapping[type, Family]
) -> Anatomy:
    """`ops` are in order, and `shapes` symbolic. Raises Illegal."""
    require(len(ops) <= MAX_OPS, f"a kernel holds {MAX_OPS} ops at most")
    anatomy = Anatomy([op for op in ops if not isinstance(op, BODY_OPS)])
    anatomy.body = [op for op in ops if isinstance(op, BODY_OPS)]
    inside = {op.output for op in ops}
    for op in ops:
        require(
            not (isinstance(op, GatherOp) and inside & set(op.operands)),
            "a gather reads its table and ids from memory",
        )
        require(
            not isinstance(op, ConcatOp) or joins_rows(op), "only a concat of static rows, end to end, fuses"
        )
    if anatomy.anchors:
        _around_anchors(anatomy, outputs, shapes, families)
    else:
        anatomy.rank = _rank_of_rows(ops, outputs, shapes)
        _follow_lanes(anatomy, ops, outputs, anatomy.rank, shapes)
    return anatomy


def _rank_of_rows(ops: Sequence[SwOp], outputs: Sequence[SSAValue], shapes: ValueShapes) -> int:
    """Each result is a row, or one reduced value, for each point of the same leading axes."""
    longest = max((shapes[value] for value in outputs), key=len)
    reduced = [shapes[op.source][:-1] for op in ops if isinstance(op, RowOp)]
    rows = longest if longest in reduced else longest[:-1]
    for shape in (shapes[value] for value in outputs):
        is_reduced = shape == rows and (reduced or not longest)
        require(is_reduced or (shape and shape[:-1] == rows), "its results would not have the same rows")
    return len(rows)


def _follow_lanes(
    anatomy: Anatomy, ops: Sequence[SwOp], outputs: Sequence[SSAValue], rank: int, shapes: ValueShapes
) -> None:
    """Backwards from the results, as `Body` will ask: along which axis do each value's lanes run?

    A concat needs the loop along the row to be cut where its parts meet, which not every user allows.
    """
    asked: dict[SSAValue, set[tuple[int | None, bool]]] = {op.output: set() for op in ops}

    def ask(value: SSAValue, axis: int | None, may_cut: bool) -> None:
        is_along = axis is not None and axis >= 0 and not is_one(shapes[value][axis])
        asked.get(value, set()).add((axis if is_along else None, may_cut))

    for value in outputs:
        ask(value, rank if len(shapes[value]) > rank else None, True)
    for op in reversed(ops):
        shape = shapes[op.output]
        for axis, may_cut in asked[op.output]:
            is_last = axis == len(shape) - 1
            if isinstance(op, RowOp):
                require(axis is None or is_last, "a reduction would run across the kernel's rows")
                ask(op.source, len(shape) - 1, False)
            elif isinstance(op, ConcatOp):
                require(is_last and may_cut, "a concat would be reduced, or read out of order")
            for value, own, keeps_cuts in _lanes_of_operands(op, axis, shapes):
                ask(value, own, may_cut and keeps_cuts)
        if all(axis is None for axis, _ in asked[op.output]):
            anatomy.once_a_row.add(op)


def _lanes_of_operands(
    op: SwOp, axis: int | None, shapes: ValueShapes
) -> list[tuple[SSAValue, int | None, bool]]:
    shape = shapes[op.output]
    if isinstance(op, RowOp | IotaOp | GatherOp):
        return []
    operands = op.operands[:1] if isinstance(op, VIEWS) else op.operands
    if axis is None:
        return [(value, None, False) for value in operands]
    source = shapes[operands[0]]
    match op:
        case TransposeOp():
            return [(op.source, op.permutation[axis], True)]
        case SliceOp():
            return [(op.source, axis, op.spacing[axis] == 1)]
        case ReshapeOp():
            own = _last_wide_axis(source)
            require(
                axis == _last_wide_axis(shape) and source and source[own] == shape[axis],
                "a reshape would split or join the rows",
            )
            return [(op.source, own, True)]
    return [(value, axis - len(shape) + len(shapes[value]), True) for value in operands]


def _last_wide_axis(shape: Shape) -> int:
    return max((axis for axis, size in enumerate(shape) if not is_one(size)), default=0)


def _around_anchors(
    anatomy: Anatomy, outputs: Sequence[SSAValue], shapes: ValueShapes, families: Mapping[type, Family]
) -> None:
    first, *siblings = anchors = anatomy.anchors
    for op in anchors:
        require(type(op) in families, f"{op.name} does not fuse")
    prologue_of: Callable[[SwOp], SSAValue | None] = lambda op: families[type(op)].ops[type(op)].prologue(op)  # noqa: E731
    shared = prologue_of(first)
    for op in siblings:
        require(shared and prologue_of(op) is shared, "two kernels fuse only if they share their input")
        require(not (why_not := families[type(first)].why_not_siblings(first, op)), why_not)

    before = {shared}
    for op in reversed(anatomy.body):
        if op.output in before:
            before.update(op.operands)
            anatomy.prologue.insert(0, op)
    anatomy.body = [op for op in anatomy.body if op.output not in before]
    _check_prologue(anatomy, shared, outputs, shapes)
    _check_epilogue(anatomy, outputs, shapes)
    for op in anchors:
        has_epilogue = any(op in anatomy.follows.get(after.output, ()) for after in anatomy.body)
        require(
            not has_epilogue or families[type(op)].ops[type(op)].has_epilogue, f"{op.name} takes no epilogue"
        )


def _check_prologue(
    anatomy: Anatomy, shared: SSAValue | None, outputs: Sequence[SSAValue], shapes: ValueShapes
) -> None:
    results = {op.output for op in (*anatomy.anchors, *anatomy.body)}
    computed = {op.output for op in anatomy.prologue}
    for op in (*anatomy.anchors, *anatomy.prologue):
        require(not results & set(op.operands), f"{op.name} would wait for a part of its own kernel")
    if not (shared and computed):
        return
    users = [value for op in (*anatomy.anchors, *anatomy.body) for value in op.operands if value in computed]
    require(
        len(users) == len(anatomy.anchors) and not computed & set(outputs),
        "a value of the prologue is needed elsewhere too",
    )
    require(
        shapes[shared] and isinstance(shapes[shared][-1], int), "a prologue needs rows of a static length"
    )
    _follow_lanes(anatomy, anatomy.prologue, [shared], len(shapes[shared]) - 1, shapes)


def _check_epilogue(anatomy: Anatomy, outputs: Sequence[SSAValue], shapes: ValueShapes) -> None:
    follows = anatomy.follows = {op.output: {op} for op in anatomy.anchors}
    for op in anatomy.body:
        require(
            not isinstance(op, RowOp | ConcatOp), "an epilogue sees part of a row, and this needs all of it"
        )
        if earlier := [value for value in op.operands if value in follows]:
            require(isinstance(op, ElementwiseOp), "a change of shape stands between them")
            require(
                all(shapes[value] == shapes[op.output] for value in earlier), "the result may be broadcast"
            )
            follows[op.output] = set().union(*map(follows.__getitem__, earlier))
        require(not isinstance(op, ReshapeOp), "a change of shape stands between them")
    require(follows.keys() >= set(outputs), "an input of the epilogue is needed elsewhere too")
