"""Where a node reads its operands, as affine maps of a sweep's loops.

A value that is needed at two positions is computed twice. With `y = tanh(x)`, element `i` of
`y[:-2] + y[1:-1] + y[2:]` needs `y` at `i`, `i + 1` and `i + 2`: three positions, so three `tanh`s. A second
such stencil needs `y` at five positions and not at nine, since `(i + 1) + 1` is `i + 2`.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple, TypeAlias

from shapewise.dialects.sizes import Dim, is_one
from shapewise.lowering.fusion.axes import Axes, reshape_groups
from shapewise.lowering.fusion.nodes import REDUCTIONS, Node


class Affine(NamedTuple):
    """The index `variable * step + start`. The variable is a loop's axis, or what a reshape made of some."""

    variable: Hashable = None
    step: int = 0
    start: Dim = 0


Position: TypeAlias = tuple[Affine, ...]


def position_at(axes: Axes) -> Position:
    return tuple(Affine(axis, 1) if axis else Affine() for axis in axes)


def operand_positions(node: Node, position: Position) -> Iterator[tuple[Node, Position]]:
    """A reduction here is a short one, whose terms are computed on demand."""
    for operand in node.operands:
        if node.kind in REDUCTIONS:
            yield from ((operand, (*position[:-1], Affine(start=at))) for at in range(operand.shape[-1]))
        else:
            indices = zip(_before(node, operand, position), operand.shape)
            yield operand, tuple(Affine() if is_one(size) else index for index, size in indices)


def _before(node: Node, operand: Node, position: Position) -> Position:
    if node.kind == "transpose":
        return tuple(position[node.op.permutation.index(axis)] for axis in range(len(position)))
    if node.kind == "slice":
        return tuple(
            Affine(index.variable, index.step * step, index.start * step + start)
            for index, start, step in zip(position, node.op.start(operand.shape), node.op.spacing)
        )
    if node.kind == "reshape":
        indices = [Affine()] * len(operand.shape)
        for old, new in reshape_groups(operand.shape, node.shape):
            flat = tuple((position[axis], node.shape[axis]) for axis in new)
            for axis in old:
                is_kept = len(old) == len(new) == 1
                indices[axis] = position[new[0]] if is_kept else Affine((flat, operand.shape[axis:]), 1)
        return tuple(indices)
    return position[len(position) - len(operand.shape) :]
