"""Groups of ops that could be one kernel, and the sizes for which that keeps their meaning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.ir import SSAValue

from shapewise.dialects.attention import MAX_HEAD_SIZE
from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import element_of
from shapewise.dialects.panels import panels_of
from shapewise.dialects.sizes import UNKNOWN, Shape, is_one, shape_of

ValueShapes: TypeAlias = Mapping[SSAValue, Shape]


class NotFusable(Exception):
    """Says why ops that look like a group are none."""


def require(condition: object, why_not: str) -> None:
    if not condition:
        raise NotFusable(why_not)


def _may_enlarge(addend: Shape, full: Shape, trusted: bool) -> bool:
    """Could broadcasting `addend` against `full` give more than `full`? A ? might be 1 at the call."""
    return len(addend) > len(full) or any(
        not is_one(size) and (whole is UNKNOWN or whole == 1) and not (trusted and UNKNOWN in (size, whole))
        for size, whole in zip(reversed(addend), reversed(full))
    )


@dataclass(frozen=True)
class AttentionGroup:
    """softmax(q k * scale + mask) v, spelled out."""

    ops: tuple[SwOp, ...]
    q: SSAValue
    k: SSAValue
    v: SSAValue
    mask: SSAValue | None
    scale: float
    k_is_transposed: bool
    """Whether `k` is [..., D, Lk]."""
    v_is_transposed: bool
    """Whether `v` is [..., Dv, Lk]."""

    def lift(self, shape: Shape) -> Shape:
        """The shape of an operand or of the result, with the axes that `sw.attention` has."""
        declared = [shape_of(value.type) for value in (self.q, self.k, self.v)]
        shared_keys = all(len(keys) == 2 or is_one(keys[0]) for keys in declared[1:])
        # A lone leading axis counts as heads if they share their keys, and else as the batch.
        if max(map(len, declared)) == len(shape) == 3 and not (shared_keys and declared[0][0] is not UNKNOWN):
            return (shape[0], 1, *shape[1:])
        return (1,) * (4 - len(shape)) + shape

    def sizes(self, shapes: ValueShapes) -> tuple[Shape, Shape, Shape]:
        """The shapes of q, k and v as `sw.attention` takes them."""

        def upright(value: SSAValue, transposed: bool) -> Shape:
            batch, heads, rows, columns = self.lift(shapes[value])
            return (batch, heads, columns, rows) if transposed else (batch, heads, rows, columns)

        q = upright(self.q, False)
        return q, upright(self.k, self.k_is_transposed), upright(self.v, self.v_is_transposed)

    def check(self, shapes: ValueShapes, trusted: bool) -> None:
        operands = (self.q, self.k, self.v)
        require(all(2 <= len(shapes[x]) <= 4 for x in operands), "q, k and v must have rank 2, 3 or 4")
        require(not any(panels_of(x.type) for x in operands), "k or v is packed")
        require(len(set(map(element_of, operands))) == 1, "q, k and v hold different types")
        declared = self.sizes({x: shape_of(x.type) for x in operands})
        require(all(UNKNOWN not in x[1::2] for x in declared), "a head count or a head size is dynamic")
        require(
            all(1 <= x[3] <= MAX_HEAD_SIZE for x in declared), f"a head size is not in 1..{MAX_HEAD_SIZE}"
        )

        q, k, v = self.sizes(shapes)
        require(k[1] == v[1] >= 1 and k[1] in (1, q[1]), "q, k and v broadcast over each other's heads")
        batches = {q[0], k[0], v[0]}
        require(len(batches - {UNKNOWN}) <= 1, "q, k and v broadcast over each other's batch")
        require(trusted or UNKNOWN not in batches, "a dynamic batch size may be 1 and broadcast")
        if self.mask:
            mask, rank = shapes[self.mask], max(len(shapes[x]) for x in operands)
            enlarges = len(mask) > rank or _may_enlarge(self.lift(mask), (*q[:3], k[2]), trusted)
            require(not enlarges, "the mask may broadcast the scores to a larger shape")
