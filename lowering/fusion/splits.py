"""Reductions whose axis is divided among tasks. Each task gives a partial result, and a merge joins them.

In `x.sum(0) / n`, each task sums some of the rows, the merge adds their sums, and a tail divides. A reduction
that needs an earlier one along the same axis cannot be divided so. It may be a stream.
"""

from collections.abc import Sequence

from shapewise.lowering.fusion.axes import Axis, Loops
from shapewise.lowering.fusion.nodes import REDUCTIONS, Node, cone, downstream


def splits_along(
    axis: Axis, nodes: Sequence[Node], outputs: Sequence[Node], loops: Loops, earlier: dict[Node, Axis]
) -> dict[Node, Axis]:
    """The reductions along an axis, if tasks can divide it: nothing may need it after them."""
    in_tail = downstream(earlier, nodes)
    splits = {
        node: axis
        for node in nodes
        if node.kind in REDUCTIONS and node not in in_tail and loops.reduced_axis(node) is axis
    }
    after = downstream(splits, nodes)
    tail = cone([node for node in outputs if node in after], nodes, stop=earlier | splits)
    is_needed = any(node.kind == "product" or axis in loops.axes[node] for node in tail)
    is_chained = any(not after.isdisjoint(node.operands) for node in splits)
    return {} if is_needed or is_chained or not after.isdisjoint(earlier) else splits
