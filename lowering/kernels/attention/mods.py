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


@dataclass(frozen=True)
class Mod:
    b: Builder
    result: SSAValue
    """In the region."""
    inputs: Mapping[SSAValue, View]
    """For each argument that it needs, but for the score: its operand, broadcast to [B, H, Lq, Lk]."""

    def at(self, point: Sequence[Size], axis: int, count: Size, score: Vec | None = None) -> Vec:
        """Its result for `count` lanes along an axis from a point."""
        return self.for_keys(point[:3], axis, count)(point[3], score)

    def for_keys(self, row: Sequence[Size], axis: int, count: Size) -> Callable[[Size, Vec | None], Vec]:
        """As `at`, taking the key later. What all keys share is loaded now, ahead of a loop over them."""

        def load(argument: SSAValue, key: Size) -> Vec:
            line = line_through(self.inputs[argument], (*row, key), axis)
            raw = line.raw_splat(0) if identical(line.strides[0], 0) else line.raw(0, count)
            return widen(raw, element_of(argument))

        shared = {
            value: load(value, 0) for value, view in self.inputs.items() if identical(view.strides[3], 0)
        }

        def for_key(key: Size, score: Vec | None) -> Vec:
            @cache
            def vector(value: SSAValue) -> Vec:
                if isinstance(op := value.owner, ElementwiseOp):
                    return compute(op.kind, [*map(vector, op.inputs)], op.element, element_of(value))
                if (constant := constant_array(value)) is not None:
                    return literal(self.b, constant.item(), element_of(value))
                return shared.get(value) or load(value, key) if value in self.inputs else cast(Vec, score)

            return vector(self.result)

        return for_key


def mod_of(values: Values, op: ScoringOp, element: Element, shape: Sequence[Size]) -> Mod | None:
    """The op's `score_mod`, for f32, or its `mask_mod`, for i1."""
    if (result := op.mod(element)) is None:
        return None
    used = [argument for argument in arguments_behind(result) if argument.index]
    return Mod(values.b, result, {a: values[op.mod_inputs[a.index - 1]].broadcast(shape) for a in used})
