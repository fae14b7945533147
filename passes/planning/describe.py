"""Reading a `Problem` off the IR."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import element_of
from shapewise.dialects.signature import LOOPS, entry_function, infer_shapes
from shapewise.dialects.sizes import UNKNOWN, Shape, shape_of
from shapewise.lowering.kernels.attention.describe import attention_problem
from shapewise.lowering.kernels.families import RULES
from shapewise.lowering.kernels.problem import Kind, Problem, bucket
from shapewise.passes.groups import AttentionGroup, BiasGroup

ASSUMED_SIZE = 64
"""What a `?` is planned for when there is no call to take it from."""
Shapes = Mapping[SSAValue, Shape]


def real_shapes(module: ModuleOp, given: Sequence[Shape] | None) -> Shapes:
    """The shapes of a call with arguments of these shapes, in every function that it reaches."""
    if given is None or LOOPS in (entry := entry_function(module)).attributes:
        return {}
    declared = (shape_of(value.type) for value in entry.args)
    return infer_shapes(entry, [shape if UNKNOWN in own else own for own, shape in zip(declared, given)])


def planning_shapes(function: FuncOp, real: Shapes | None) -> Shapes:
    """The shape of each value, with a bucket or an assumption in place of each `?`."""
    declared = infer_shapes(function, [shape_of(value.type) for value in function.args])

    def planned(value: SSAValue, axis: int) -> int:
        if (size := declared[value][axis]) is not UNKNOWN:
            return int(size)
        return bucket(real[value][axis]) if real and value in real else ASSUMED_SIZE

    return {
        value: tuple(planned(value, axis) for axis in range(len(shape))) for value, shape in declared.items()
    }


def describe(unit: SwOp | AttentionGroup | BiasGroup, shapes: Shapes) -> Problem:
    match unit:
        case AttentionGroup():
            values = {"q": unit.q, "k": unit.k, "v": unit.v, "mask": unit.mask, "result": unit.ops[-1].output}
            types = {name: element_of(value).name for name, value in values.items() if value}
            return attention_problem(Kind.ATTENTION, *unit.sizes(shapes), types, {"spelled_out": True})
        case BiasGroup():
            product = describe(unit.product, shapes)
            return replace(product, options={**product.options, "separate_bias": True})
    return RULES[type(unit)].describe(unit, shapes)
