"""Reading a `Problem` off the IR."""

from collections.abc import Mapping

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.signature import (
    LOOPS,
    arguments_of,
    entry_function,
    functions,
    infer_shapes,
    tensor_functions,
)
from shapewise.dialects.sizes import UNKNOWN, Shape, shape_of
from shapewise.lowering.kernels.families import RULES
from shapewise.lowering.kernels.problem import Problem, bucket

ASSUMED_SIZE = 64
"""What a `?` is planned for when there is no call to take it from."""
Shapes = Mapping[SSAValue, Shape]


def real_shapes(module: ModuleOp) -> Shapes:
    """The shapes of the call that the arguments' `sw.example` describes, in each function it reaches."""
    if not tensor_functions(module) or (len(functions(module)) > 1 and not _has_main(module)):
        return {}
    entry = entry_function(module)
    shapes = [argument.example or argument.shape for argument in arguments_of(entry)]
    if LOOPS in entry.attributes or any(UNKNOWN in shape for shape in shapes):
        return {}
    return infer_shapes(entry, shapes)


def _has_main(module: ModuleOp) -> bool:
    return any(function.sym_name.data == "main" for function in functions(module))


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


def describe(op: SwOp, shapes: Shapes) -> Problem:
    return RULES[type(op)].describe(op, shapes)
