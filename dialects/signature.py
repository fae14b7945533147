"""A program's entry function and its arguments, which read the same at every stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.dialects import builtin
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, MemRefType, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, BlockArgument, SSAValue

from shapewise.dialects.base import SwOp, check_type
from shapewise.dialects.constants import is_constant
from shapewise.dialects.elements import Element, element_of
from shapewise.dialects.errors import ShapewiseError, location_of, unknown_name
from shapewise.dialects.options import integers_from, to_attribute
from shapewise.dialects.panels import Panels, panels_of
from shapewise.dialects.sizes import UNKNOWN, Shape, Sizes, shape_of

NAME = "sw.name"
CONSTANT = "sw.constant"
"""The argument is bound once, so sw-pack-weights may ask for it packed."""
STRIDES = "sw.strides"
"""Its strides in elements, with -1 for one given at the call. Without it, row-major."""
TRANSPOSED = "sw.transposed"
"""The argument is packed as [N, K], and its array arrives as [K, N]."""
DECLARED = "sw.type"
"""At the loop level, the type that the argument had among tensors."""
LOOPS = "sw.loops"
"""Marks a function that is lowered."""


@dataclass(frozen=True)
class Argument:
    name: str
    type: Attribute
    """A tensor, a scalar, or a memref that the program updates in place."""
    strides: Shape | None = None
    constant: bool = False
    transposed: bool = False

    @property
    def element(self) -> Element:
        return element_of(self.type)

    @property
    def shape(self) -> Shape:
        return shape_of(self.type)

    @property
    def panels(self) -> Panels | None:
        return panels_of(self.type)

    @property
    def stored_shape(self) -> Shape:
        return self.panels.stored_shape(self.shape[:-2]) if self.panels else self.shape

    @property
    def stored_element(self) -> Element:
        return self.panels.stored_element(self.element) if self.panels else self.element

    @property
    def is_updated(self) -> bool:
        return isinstance(self.type, MemRefType)


def functions(module: ModuleOp) -> list[FuncOp]:
    return [op for op in module.ops if isinstance(op, FuncOp) and not op.is_declaration]


def tensor_functions(module: ModuleOp) -> list[FuncOp]:
    """The functions that are not lowered yet."""
    return [function for function in functions(module) if LOOPS not in function.attributes]


def entry_function(module: ModuleOp) -> FuncOp:
    """`@main`, or the only function."""
    found = functions(module)
    entries = found if len(found) == 1 else [f for f in found if f.sym_name.data == "main"]
    if not entries:
        problem = "none of the functions is @main" if found else "there is no function to run"
        raise ShapewiseError(problem, location_of(found[0] if found else module))
    return entries[0]


def argument_attributes(function: FuncOp, index: int) -> Mapping[str, Attribute]:
    return function.arg_attrs.data[index].data if function.arg_attrs else {}


def annotate_argument(function: FuncOp, index: int, name: str, value: object) -> None:
    everything = [dict(argument_attributes(function, i)) for i in range(len(function.args))]
    everything[index][name] = to_attribute(value)
    function.arg_attrs = ArrayAttr(map(DictionaryAttr, everything))


def argument_for(value: SSAValue) -> Argument | None:
    """The function argument that a value is, if it is one."""
    if not isinstance(value, BlockArgument) or not isinstance(function := value.block.parent_op(), FuncOp):
        return None
    attributes = argument_attributes(function, value.index)
    name = attributes.get(NAME, StringAttr(value.name_hint or f"arg{value.index}"))
    declared, strides = attributes.get(DECLARED, value.type), None
    try:
        known = (NAME, CONSTANT, STRIDES, TRANSPOSED, DECLARED)
        for key in attributes.keys() - known:
            if key.startswith("sw."):
                raise ShapewiseError(unknown_name("attribute", key, known))
        if not isinstance(name, StringAttr) or not isinstance(declared, builtin.TypeAttribute):
            raise ShapewiseError(f"{NAME} must be a string, and {DECLARED} a type")
        check_type(declared)
        if STRIDES in attributes:
            given = integers_from(-1, len(shape_of(declared)))(attributes[STRIDES])
            strides = tuple(UNKNOWN if stride == -1 else stride for stride in given)
    except ValueError as wanted:
        raise ShapewiseError(f"argument {name}: {STRIDES} must be {wanted}", location_of(function)) from None
    except ShapewiseError as error:
        raise ShapewiseError(f"argument {name}: {error.message}", location_of(function)) from None
    return Argument(name.data, declared, strides, CONSTANT in attributes, TRANSPOSED in attributes)


def arguments_of(function: FuncOp) -> list[Argument]:
    return [argument for value in function.args if (argument := argument_for(value))]


def infer_shapes(function: FuncOp, argument_shapes: Sequence[Shape]) -> dict[SSAValue, Shape]:
    """The shape of every value of a tensor function, given those of its arguments."""
    shapes: dict[SSAValue, Shape] = dict(zip(function.args, argument_shapes))
    for op in function.body.block.ops:
        if isinstance(op, SwOp):
            shapes[op.output] = op.result_shape(Sizes(), shapes.__getitem__)
        elif is_constant(op):
            shapes[op.results[0]] = shape_of(op.results[0].type)
    return shapes
