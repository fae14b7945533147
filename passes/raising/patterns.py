"""Finding the groups that could be fused, and saying why a near miss could not.

The planner and `sw-fuse` both ask here, so they agree on what a group is.
"""

from collections.abc import Iterator
from itertools import pairwise

from xdsl.dialects.builtin import ShapedType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.constants import constant_array
from shapewise.dialects.pointwise import ElementwiseOp, SoftmaxOp
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.signature import infer_shapes
from shapewise.dialects.sizes import shape_of
from shapewise.passes.raising.groups import AttentionGroup, NotFusable, ValueShapes, require

Group = AttentionGroup

_ARITHMETIC = ("add", "sub", "mul", "div")
_MAX_STEPS = 6  # between the first product and the softmax


def find_groups(
    function: FuncOp, shapes: ValueShapes | None = None
) -> tuple[list[Group], dict[Operation, str]]:
    """The groups in the order of their last ops, and for the first op of each near miss, why it is one.

    A `?` that might broadcast rules a group out, unless `shapes` has the real sizes of a call, or a
    plan made from those already says to fuse.
    """
    shapes = shapes or infer_shapes(function, [shape_of(value.type) for value in function.args])
    ops = list(function.body.block.ops)
    group_of: dict[Operation, Group] = {}
    misses: dict[Operation, str] = {}
    # Attention goes first: its mask would pass for the bias of its first product.
    attempts = [(path, _attention) for op in ops if isinstance(op, SoftmaxOp) for path in _paths_to(op)]
    for path, match in attempts:
        if any(op in group_of for op in path):
            continue
        try:
            group = match(path)
            require(not any(op in group_of for op in group.ops), "an op already belongs to another group")
            group.check(shapes, trusted=False)
        except NotFusable as why:
            misses.setdefault(path[0], f"not fused as attention: {why}")
        else:
            group_of |= dict.fromkeys(group.ops, group)
    return [group_of[op] for op in ops if op in group_of and group_of[op].ops[-1] is op], misses


def _paths_to(op: SwOp, steps: int = _MAX_STEPS) -> Iterator[tuple[SwOp, ...]]:
    """Each way from a matmul, through elementwise ops, to `op`."""
    for value in op.operands:
        if isinstance(value.owner, MatmulOp):
            yield value.owner, op
        elif isinstance(value.owner, ElementwiseOp) and value.owner.kind in _ARITHMETIC and steps:
            yield from ((*path, op) for path in _paths_to(value.owner, steps - 1))


def _is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, ShapedType)


def _other_operand(op: SwOp, producer: SwOp) -> SSAValue:
    return op.operands[op.operands[0] is producer.output]


def _attention(path: tuple[SwOp, ...]) -> Group:
    first, weights = path[0], path[-1].output
    assert isinstance(first, MatmulOp)
    require(all(op.output.has_one_use() for op in path[:-1]), "the scores have a second user")
    require(len(list(weights.uses)) <= 1, "the softmax has a second user")
    last = weights.get_user_of_unique_use()
    if not isinstance(last, MatmulOp) or last.a is not weights:
        raise NotFusable("the softmax is not the left operand of a matmul")
    require(not last.bias, "the second matmul has a bias")

    scale = 1.0
    mask: SSAValue | None = first.bias
    for producer, step in pairwise(path[:-1]):
        assert isinstance(step, ElementwiseOp)
        other = _other_operand(step, producer)
        if step.kind == "add":
            require(not mask, "more than one mask is added to the scores")
            require(_is_tensor(other), "a scalar is added to the scores")
            mask = other
        else:
            require(step.kind != "sub", "the scores go through a subtraction")
            require(not mask, "the scores are scaled after the mask is added")
            scale *= _factor(step, other)
    require(scale == 0 or 1e-30 < abs(scale) < 1e30, "the scale is out of range")
    transposed = (not first.transpose_b, last.transpose_b)
    return AttentionGroup((*path, last), first.a, first.b, last.b, mask, scale, *transposed)


def _factor(step: ElementwiseOp, other: SSAValue) -> float:
    """What a multiplication or a division of the scores multiplies them by."""
    if (constant := constant_array(other)) is None:
        raise NotFusable("the scale is not a constant")
    scores = step.b if other is step.a else step.a
    require(constant.size == 1 and constant.ndim <= len(shape_of(scores.type)), "the scale is not a scalar")
    number = float(constant.ravel()[0])
    if step.kind == "mul":
        return number
    require(other is step.b and number != 0, "the scores are not divided by a nonzero number")
    return 1 / number
