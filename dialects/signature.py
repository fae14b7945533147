"""A program's entry function and its arguments, which read the same at every stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from xdsl.dialects import builtin
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, MemRefType, ModuleOp, StringAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Block, BlockArgument, SSAValue

from shapewise.dialects.base import SwOp, check_type
from shapewise.dialects.calls import callee_of
from shapewise.dialects.constants import is_constant
from shapewise.dialects.elements import Element, element_of
from shapewise.dialects.errors import ShapewiseError, location_of, unknown_name
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.options import integers_from, to_attribute
from shapewise.dialects.panels import Panels, panels_of
from shapewise.dialects.scan import ScanOp
from shapewise.dialects.sizes import UNKNOWN, Dim, Shape, Sizes, shape_of
from shapewise.dialects.symbols import Symbol, SymbolicSizes

NAME = "sw.name"
CONSTANT = "sw.constant"
"""The argument is bound once, so sw-pack-weights may ask for it packed."""
STRIDES = "sw.strides"
"""Its strides in elements, with -1 for one given at the call. Without it, row-major."""
SIZES = "sw.sizes"
"""A name for each of its `?` sizes, as in "batch, length". Sizes of one name must be equal."""
EXAMPLE = "sw.example"
"""Its shape at the call that the program is compiled for, or was recorded at. Made-up inputs take it."""
TRANSPOSED = "sw.transposed"
"""The argument is packed as [N, K], and its array arrives as [K, N]."""
SIGNLESS = "sw.signless"
"""The argument holds i8 as MLIR means it, so an array of uint8 gives its bits."""
DECLARED = "sw.type"
"""At the loop level, the type that the argument had among tensors."""
MODEL_BYTES = "sw.model_bytes"
"""On a module that is one layer of a model: the size of all that model's weights."""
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
    size_names: tuple[str, ...] = ()
    example: Shape | None = None
    signless: bool = False

    @cached_property
    def element(self) -> Element:
        return element_of(self.type)

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.type)

    @cached_property
    def panels(self) -> Panels | None:
        return panels_of(self.type)

    @cached_property
    def stored_shape(self) -> Shape:
        return self.panels.stored_shape(self.shape[:-2]) if self.panels else self.shape

    @cached_property
    def stored_element(self) -> Element:
        return self.panels.stored_element(self.element) if self.panels else self.element

    @cached_property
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
    everything = list(function.arg_attrs or [DictionaryAttr({})] * len(function.args))
    everything[index] = DictionaryAttr({**everything[index].data, name: to_attribute(value)})
    function.arg_attrs = ArrayAttr(everything)


def set_examples(function: FuncOp, shapes: Sequence[Shape] | None) -> None:
    """Say at which shapes of its arguments a function is to be planned, or with None at no shapes."""
    everything = []
    for value in function.args:
        attributes = {k: v for k, v in argument_attributes(function, value.index).items() if k != EXAMPLE}
        if shapes is not None and UNKNOWN in shape_of(value.type):
            attributes[EXAMPLE] = to_attribute(shapes[value.index])
        everything.append(DictionaryAttr(attributes))
    function.arg_attrs = ArrayAttr(everything) if any(entry.data for entry in everything) else None


def argument_for(value: SSAValue) -> Argument | None:
    """The function argument that a value is, if it is one."""
    if not isinstance(value, BlockArgument) or not isinstance(function := value.block.parent_op(), FuncOp):
        return None
    attributes = argument_attributes(function, value.index)
    name = attributes.get(NAME, StringAttr(value.name_hint or f"arg{value.index}"))
    declared, strides = attributes.get(DECLARED, value.type), None
    try:
        known = (NAME, CONSTANT, STRIDES, SIZES, EXAMPLE, TRANSPOSED, SIGNLESS, DECLARED)
        for key in attributes.keys() - known:
            if key.startswith("sw."):
                raise ShapewiseError(unknown_name("attribute", key, known))
        if not isinstance(name, StringAttr) or not isinstance(declared, builtin.TypeAttribute):
            raise ShapewiseError(f"{NAME} must be a string, and {DECLARED} a type")
        check_type(declared)
        size_names = _size_names(attributes[SIZES], shape_of(declared)) if SIZES in attributes else ()
        example = _example(attributes[EXAMPLE], shape_of(declared)) if EXAMPLE in attributes else None
        if STRIDES in attributes:
            given = integers_from(-1, len(shape_of(declared)))(attributes[STRIDES])
            strides = tuple(UNKNOWN if stride == -1 else stride for stride in given)
    except ValueError as wanted:
        raise ShapewiseError(f"argument {name}: {STRIDES} must be {wanted}", location_of(function)) from None
    except ShapewiseError as error:
        raise ShapewiseError(f"argument {name}: {error.message}", location_of(function)) from None
    constant, transposed, signless = (flag in attributes for flag in (CONSTANT, TRANSPOSED, SIGNLESS))
    return Argument(name.data, declared, strides, constant, transposed, size_names, example, signless)


def _example(attribute: Attribute, shape: Shape) -> Shape:
    try:
        return integers_from(0, len(shape))(attribute)
    except ValueError as wanted:
        raise ShapewiseError(f"{EXAMPLE} must be {wanted}") from None


def _size_names(attribute: Attribute, shape: Shape) -> tuple[str, ...]:
    names = [name.strip() for name in attribute.data.split(",")] if isinstance(attribute, StringAttr) else []
    if len(names) != shape.count(UNKNOWN) or not all(map(str.isidentifier, names)):
        raise ShapewiseError(f'{SIZES} must give each ? a name, as in "batch, length"')
    return tuple(names)


_ARGUMENTS: WeakKeyDictionary[FuncOp, tuple[object, list[Argument]]] = WeakKeyDictionary()


def arguments_of(function: FuncOp) -> list[Argument]:
    """They are kept until the function's signature changes, since a model has hundreds and each pass asks."""
    state = function.arg_attrs, [(value.type, value.name_hint) for value in function.args]
    if (known := _ARGUMENTS.get(function)) is None or known[0] != state:
        found = [argument for value in function.args if (argument := argument_for(value))]
        known = _ARGUMENTS[function] = state, found
    return list(known[1])


def unified_shapes(arguments: Sequence[Argument], shapes: Sequence[Shape], sizes: Sizes) -> list[Shape]:
    """The arguments' shapes, with the first size of each name standing for the later ones."""
    first: dict[str, tuple[str, Dim]] = {}
    result = []
    for argument, shape in zip(arguments, map(list, shapes)):
        axes = [axis for axis, size in enumerate(argument.shape) if size is UNKNOWN]
        for axis, name in zip(axes, argument.size_names):
            owner, size = first.setdefault(name, (argument.name, shape[axis]))
            names = (f"argument '{n}'".replace("{", "(").replace("}", ")") for n in (owner, argument.name))
            message = "sizes differ: {} has {{}}, {} has {{}} on axis {}".format(*names, axis)
            sizes.require(sizes.equal(size, shape[axis]), message, size, shape[axis])
            shape[axis] = size
        result.append(tuple(shape))
    return result


def infer_shapes(
    function: FuncOp, argument_shapes: Sequence[Shape], sizes: Sizes | None = None
) -> dict[SSAValue, Shape]:
    """The shape of every value of a tensor function, given those of its arguments.

    The values of a function that it calls have the shapes of the first call.
    """
    sizes = sizes or Sizes()
    calls: dict[object, dict[SSAValue, Shape]] = {}
    shapes: dict[SSAValue, Shape] = dict(
        zip(function.args, unified_shapes(arguments_of(function), argument_shapes, sizes))
    )

    def visit(block: Block) -> None:
        for op in block.ops:
            if isinstance(op, ScanOp):
                shapes.update(op.entering(shapes))
                visit(op.body.block)
                shapes.update(op.leaving(sizes, shapes))
            elif isinstance(op, SwOp):
                sizes.begin(op)
                shapes[op.output] = op.result_shape(sizes, shapes.__getitem__)
            elif is_constant(op):
                shapes[op.results[0]] = shape_of(op.results[0].type)
            elif isinstance(op, FusionOp):
                visit(op.body.block)
                shapes.update(zip(op.results, map(shapes.__getitem__, op.end.operands)))
            elif isinstance(op, CallOp):
                callee, given = callee_of(op), tuple(shapes[value] for value in op.operands)
                if (callee, given) not in calls:
                    calls[callee, given] = infer_shapes(callee, given, sizes)
                    shapes.update(calls[callee, given] | shapes)
                shapes.update(zip(op.results, map(calls[callee, given].__getitem__, returned(callee))))

    visit(function.body.block)
    return shapes


def size_name(argument: int, axis: int) -> str:
    return f"{argument}.{axis}"


def symbolic_shapes(function: FuncOp, sizes: SymbolicSizes | None = None) -> dict[SSAValue, Shape]:
    """The shape of every value, in terms of a symbol for each `?` of the arguments."""
    given = [
        tuple(
            Symbol.named(size_name(value.index, axis)) if size is UNKNOWN else size
            for axis, size in enumerate(shape_of(value.type))
        )
        for value in function.args
    ]
    return infer_shapes(function, given, sizes or SymbolicSizes())


def returned(function: FuncOp) -> Sequence[SSAValue]:
    assert function.body.block.last_op
    return function.body.block.last_op.operands
