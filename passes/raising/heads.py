"""Giving the operands of spelled-out attention the axes [B, H, L, D], by views that need no copy."""

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from shapewise.dialects.elements import F32, element_of
from shapewise.dialects.glue import BroadcastOp, ReshapeOp, TransposeOp
from shapewise.dialects.rewriting import Rewrite, number_of, operands_of, producer
from shapewise.dialects.sizes import Dim, Shape, is_one
from shapewise.passes.raising.matching import KnownShapes, NearMiss


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


class HeadViews:
    """Builds views whose `?` sizes are read from their source, or else from one of `sized_by`."""

    def __init__(self, rewrite: Rewrite, shapes: KnownShapes, sized_by: Sequence[SSAValue]) -> None:
        self.rewrite, self.shapes, self.sized_by = rewrite, shapes, sized_by

    def _view(self, op_type: type[ReshapeOp | BroadcastOp], value: SSAValue, shape: Shape) -> SSAValue:
        dynamic, operands = [size for size in shape if not isinstance(size, int)], [value]
        is_implied = op_type is ReshapeOp and dynamic == [
            n for n in self.shapes[value] if not isinstance(n, int)
        ]
        sizes = None if is_implied else ", ".join(self._formula(size, operands) for size in dynamic) or None
        return self.shapes.record(self.rewrite.add(op_type, *operands, shape=shape, sizes=sizes), shape)

    def _formula(self, size: Dim, operands: list[SSAValue]) -> str:
        """It adds the operand that it needs."""
        for value in (operands[0], *self.sized_by):
            for axis, own in enumerate(self.shapes[value]):
                if isinstance(own, int) or not any(isinstance(n, int) for n in (size // own, own // size)):
                    continue
                if value not in operands:
                    operands.append(value)
                name = f"{chr(ord('a') + operands.index(value))}{axis}"
                if own == size:
                    return name
                return (
                    f"{name} * {size // own}" if isinstance(size // own, int) else f"{name} // {own // size}"
                )
        raise NearMiss("a dynamic batch size may be 1 and broadcast")

    def reshaped(self, value: SSAValue, shape: Shape) -> SSAValue:
        source = value
        while self.shapes[source] != shape and (inner := producer(source, ReshapeOp)):
            source = inner.source
        return source if self.shapes[source] == shape else self._view(ReshapeOp, source, shape)

    def transposed(self, value: SSAValue, order: Sequence[int]) -> SSAValue:
        shape = tuple(self.shapes[value][axis] for axis in order)
        return self.shapes.record(self.rewrite.transposed(value, order), shape)

    def with_last_axes_swapped(self, value: SSAValue) -> SSAValue:
        *leading, rows, columns = self.shapes[value]
        if (inner := producer(value, ReshapeOp)) and self.shapes[inner.source][-2:] == (rows, columns):
            return self.reshaped(self.with_last_axes_swapped(inner.source), (*leading, columns, rows))
        return self.transposed(value, [*range(len(leading)), len(leading) + 1, len(leading)])

    def broadcast(self, value: SSAValue, leading: Shape) -> SSAValue:
        return self._view(BroadcastOp, value, (*leading, *padded(self.shapes[value], 2)[-2:]))

    def unscaled(self, value: SSAValue) -> tuple[SSAValue, float]:
        """The same views of q or k before a constant factor, and that factor."""
        if isinstance(view := value.owner, ReshapeOp | TransposeOp):
            source, factor = self.unscaled(view.source)
            if source is view.source:
                return value, 1.0
            return self.shapes.record(self.rewrite.copy(view, source=source), self.shapes[value]), factor
        product, quotient = operands_of(value, "mul"), operands_of(value, "div")
        for source, by in filter(None, (product, product[::-1], quotient)):
            number = number_of(by) or 0
            # In a narrower type, the scores might overflow before they are scaled.
            is_wide = element_of(source) is element_of(value) is F32
            if is_wide and 1e-6 < abs(number) < 1e6 and self.shapes[source] == self.shapes[value]:
                return source, 1 / number if quotient else number
        return value, 1.0

    def unrepeated(self, value: SSAValue, axis: int) -> SSAValue | None:
        """The keys or values before each head on this axis was repeated, if it was."""
        if transpose := producer(value, TransposeOp):
            source = self.unrepeated(transpose.source, transpose.permutation[axis])
            return source and self.transposed(source, transpose.permutation)
        reshape = producer(value, ReshapeOp)
        if not (broadcast := producer(reshape.source if reshape else value, BroadcastOp)):
            return None
        wide, shape = self.shapes[broadcast.result], self.shapes[value]
        narrow = padded(self.shapes[broadcast.source], len(wide))
        end = len(wide) - (len(shape) - axis - 1)
        if end <= axis or not (wide[:axis], wide[end:]) == (narrow[:axis], narrow[end:]) == (
            shape[:axis],
            shape[axis + 1 :],
        ):
            return None
        heads = list(narrow[axis:end])
        while heads and is_one(heads[-1]):
            heads.pop()
        if heads != list(wide[axis : axis + len(heads)]):
            return None
        return self.reshaped(broadcast.source, (*shape[:axis], math.prod(heads), *shape[axis + 1 :]))
