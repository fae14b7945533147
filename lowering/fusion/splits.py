"""Reductions whose axis is divided among tasks. Each task gives a partial result, and a merge joins them.

A later reduction may depend on a maximum along the same axis. It then runs on each task's own maximum,
and the merge makes up for that.
"""

from collections.abc import Sequence
from typing import NamedTuple

from shapewise.lowering.fusion.axes import Axis, Loops, Space
from shapewise.lowering.fusion.nodes import REDUCTIONS, Node, cone, downstream


class Split(NamedTuple):
    axis: Axis
    top: Node | None = None
    """The maximum that it depends on. A sum of `exp(x - top)` is rescaled to the true maximum."""
    fill: Node | None = None
    """For a maximum of `where(x == top, a, fill)`: what a task with a lesser `top` counts for."""
    is_mirrored: bool = False
    """Whether a `not` stands after that `where`, as in a minimum."""

    @property
    def space(self) -> Space:
        assert self.axis.space
        return self.axis.space


def _peeled(node: Node) -> tuple[Node, bool]:
    """What lies behind transposes, axes of size 1 and mirrors, and whether it is mirrored."""
    is_mirrored = False
    while node.kind in ("transpose", "reshape", "neg", "not"):
        (source,) = node.operands
        if node.kind == "reshape" and [n for n in node.shape if n != 1] != [
            n for n in source.shape if n != 1
        ]:
            break
        node, is_mirrored = source, is_mirrored ^ (node.kind in ("neg", "not"))
    return node, is_mirrored


def _own_maximum(x: Node, extreme: Node) -> Node | None:
    """The reduction behind `extreme`, if that is the greatest or the least of x."""
    (top, top_mirrored), (base, x_mirrored) = _peeled(extreme), _peeled(x)
    return (
        top
        if top.kind == "reduce_max" and _peeled(top.operands[0]) == (base, top_mirrored ^ x_mirrored)
        else None
    )


def _dependent_split(node: Node, axis: Axis, after: set[Node]) -> Split | None:
    """`after` is all that depends on an earlier reduction along the axis."""
    term, is_mirrored = _peeled(node.operands[0])
    if node.kind == "reduce_sum" and term.kind == "exp" and not is_mirrored:
        difference, is_negated = _peeled(term.operands[0])
        if difference.kind == "sub" and not is_negated and not _peeled(difference.operands[1])[1]:
            top = _own_maximum(*difference.operands)
            return Split(axis, top) if top and difference.operands[0] not in after else None
    if node.kind == "reduce_max" and term.kind == "where" and not (term.element.is_float and is_mirrored):
        condition, chosen, fill = term.operands
        test, is_negated = _peeled(condition)
        test, or_nan = test.operands if test.kind == "or" else (test, None)
        if test.kind != "eq" or is_negated or {chosen, fill} & after or any(n != 1 for n in fill.shape):
            return None
        if or_nan and (or_nan.kind != "ne" or set(or_nan.operands) != {test.operands[0]}):
            return None
        top = _own_maximum(*test.operands)
        return Split(axis, top, fill, is_mirrored) if top and test.operands[0] not in after else None
    return None


def splits_along(
    axis: Axis, nodes: Sequence[Node], outputs: Sequence[Node], loops: Loops, earlier: dict[Node, Split]
) -> dict[Node, Split]:
    """The reductions along an axis, if tasks can divide it: nothing but these may need it after them."""
    splits: dict[Node, Split] = {}
    in_tail = downstream(earlier, nodes)
    for node in nodes:
        if node.kind in REDUCTIONS and node not in in_tail and loops.reduced_axis(node) is axis:
            after = downstream(splits, nodes)
            split = _dependent_split(node, axis, after) if node in after else Split(axis)
            if not split or (
                split.top
                and (splits.get(split.top) != Split(axis) or loops.axes[split.top] != loops.axes[node])
            ):
                return {}
            if split.fill and any(
                part.kind in (*REDUCTIONS, "product") for part in cone([split.fill], nodes)
            ):
                return {}
            splits[node] = split
    after = downstream(splits, nodes)
    tail = cone([node for node in outputs if node in after], nodes, stop=earlier | splits)
    if not after.isdisjoint(earlier) or any(
        node.kind == "product" or axis in loops.axes[node] for node in tail
    ):
        return {}
    return splits
