"""`score_mod` and `mask_mod` in a kernel: their regions, evaluated for a vector of scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import cast

from xdsl.ir import SSAValue

from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import Element, element_of
from shapewise.dialects.mods import arguments_behind
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.scoring import ScoringOp
from shapewise.lowering.kernels.ports import line_through
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, identical
from shapewise.lowering.loops.pointwise import compute, literal, widen
from shapewise.lowering.loops.vectors import Vec
from shapewise.lowering.loops.views import View

QUERY_AXIS, KEY_AXIS = 2, 3


@dataclass(frozen=True)
class Mod:
    b: Builder
    result: SSAValue
    """In the region."""
    inputs: Mapping[SSAValue, View]
    """For each argument that it needs, but for the score: its operand, broadcast to [B, H, Lq, Lk]."""

    def load(self, argument: SSAValue, point: Sequence[Size], axis: int, count: Size) -> Vec:
        """An input, for `count` lanes along an axis from a point."""
        line = line_through(self.inputs[argument], point, axis)
        raw = line.raw_splat(0) if identical(line.strides[0], 0) else line.raw(0, count)
        return widen(raw, element_of(argument))

    def evaluate(self, load: Callable[[SSAValue], Vec], score: Vec | None = None) -> Vec:
        @cache
        def vector(value: SSAValue) -> Vec:
            if isinstance(op := value.owner, ElementwiseOp):
                return compute(op.kind, [*map(vector, op.inputs)], op.element, element_of(value))
            if (constant := constant_array(value)) is not None:
                return literal(self.b, constant.item(), element_of(value))
            return load(value) if value in self.inputs else cast(Vec, score)

        return vector(self.result)

    def along_keys(self, point: Sequence[Size], count: Size, score: Vec | None = None) -> Vec:
        """Its result for `count` keys from a point on."""
        return self.evaluate(lambda argument: self.load(argument, point, KEY_AXIS, count), score)


def mod_of(values: Values, op: ScoringOp, element: Element, shape: Sequence[Size]) -> Mod | None:
    """The op's `score_mod`, for f32, or its `mask_mod`, for i1."""
    if (result := op.mod(element)) is None:
        return None
    used = [argument for argument in arguments_behind(result) if argument.index]
    return Mod(values.b, result, {a: values[op.mod_inputs[a.index - 1]].broadcast(shape) for a in used})
