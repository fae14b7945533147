"""The ops that compute on each element, or on each row: arithmetic, reductions, softmax and sorting."""

from typing import NamedTuple

from xdsl.dialects.builtin import MemRefType, ShapedType
from xdsl.ir import SSAValue
from xdsl.irdl import irdl_op_definition, operand_def, result_def, traits_def, var_operand_def
from xdsl.traits import Pure

from shapewise.dialects.base import Shapes, SwOp
from shapewise.dialects.elements import BOOL, ELEMENTS, F64, FLOATS, I64, INTEGERS, Element, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.options import flag, integer_from, one_of, option
from shapewise.dialects.sizes import Shape, Sizes, shape_of

NUMBERS = (*FLOATS, F64, *INTEGERS)


class Function(NamedTuple):
    operands: int
    takes: tuple[Element, ...]
    gives: tuple[Element, ...] | None = None
    """None for the operands' own element, or from narrow floats any of those."""


def _each(kinds: str, function: Function) -> dict[str, Function]:
    return dict.fromkeys(kinds.split(), function)


FUNCTIONS = {
    **_each("add sub mul max min", Function(2, NUMBERS)),
    "div": Function(2, (*FLOATS, F64)),
    "pow": Function(2, FLOATS),
    **_each("floordiv mod", Function(2, INTEGERS)),
    **_each("neg abs", Function(1, NUMBERS)),
    **_each("sqrt round", Function(1, (*FLOATS, F64))),
    **_each("exp log tanh erf sin cos", Function(1, FLOATS)),
    **_each("eq ne", Function(2, (*NUMBERS, BOOL), (BOOL,))),
    **_each("lt le gt ge", Function(2, NUMBERS, (BOOL,))),
    **_each("and or xor", Function(2, (BOOL, *INTEGERS))),
    "not": Function(1, (BOOL, *INTEGERS)),
    "where": Function(3, (*NUMBERS, BOOL)),
    "cast": Function(1, tuple(ELEMENTS.values()), (*NUMBERS, BOOL)),
}


@irdl_op_definition
class ElementwiseOp(SwOp):
    """A function of `FUNCTIONS`, on operands that broadcast."""

    name = "sw.elementwise"
    inputs = var_operand_def()
    result = result_def()
    kind = option("kind", one_of(*FUNCTIONS), "")
    traits = traits_def(Pure())

    @property
    def a(self) -> SSAValue:
        return self.inputs[0]

    @property
    def b(self) -> SSAValue:
        return self.inputs[1]

    @property
    def element(self) -> Element:
        """What it computes on: not the condition of a `where`, nor a float scalar beside a tensor."""
        values = self.inputs[1:] if len(self.inputs) == 3 else self.inputs
        return element_of(next((v for v in values if isinstance(v.type, ShapedType)), values[0]))

    def check_types(self) -> None:
        if not self.kind:
            raise ShapewiseError(f"kind is missing: one of {', '.join(FUNCTIONS)}")
        function, operands = FUNCTIONS[self.kind], self.named_operands
        if len(operands) != function.operands:
            raise ShapewiseError(f"{self.kind} takes {function.operands} operand(s), not {len(operands)}")
        if any(isinstance(value.type, MemRefType) for value in self.inputs):
            raise ShapewiseError("each operand must be a tensor or a scalar, not a memref")
        if len(operands) == 3 and (condition := element_of(operands.pop("a"))) is not BOOL:
            raise ShapewiseError(f"the condition must hold i1, not {condition}")
        element = self.element
        for name, value in operands.items():
            if (own := element_of(value)) not in function.takes:
                raise ShapewiseError(f"{name} must hold {' or '.join(map(str, function.takes))}, not {own}")
            is_float_scalar = own in FLOATS and element in FLOATS and not isinstance(value.type, ShapedType)
            if own is not element and not is_float_scalar:
                kind = "tensor" if isinstance(value.type, ShapedType) else "scalar"
                raise ShapewiseError(
                    f"types differ: the {kind} operand {name} holds {own}, another {element}"
                )
        self.expect("result", function.gives or (FLOATS if element in FLOATS else (element,)))

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        result, *others = shapes.values()
        for shape in others:
            result = sizes.broadcast(result, shape)
        return result


class RowOp(SwOp):
    """An op along the last axis."""

    source = operand_def()
    result = result_def()

    def check_rank(self) -> None:
        if not shape_of(self.source.type):
            raise ShapewiseError("source must have rank 1 or more")


@irdl_op_definition
class ReduceOp(RowOp):
    """The axis stays, with size 1. An empty row gives 0, or the least value of its type."""

    name = "sw.reduce"
    kind = option("kind", one_of("sum", "max"), "")
    traits = traits_def(Pure())

    def check_types(self) -> None:
        if not self.kind:
            raise ShapewiseError('kind is missing: "sum" or "max"')
        self.expect("source", NUMBERS)
        self.expect("result", FLOATS if element_of(self.source) in FLOATS else (element_of(self.source),))
        self.check_rank()

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        return (*shapes["source"][:-1], 1)


@irdl_op_definition
class SoftmaxOp(RowOp):
    """A row of -inf gives zeros or, if it is `plain`, NaN as exp(x - max(x)) / sum does."""

    name = "sw.softmax"
    plain = option("plain", flag, False)
    traits = traits_def(Pure())

    def check_types(self) -> None:
        self.expect("source", FLOATS)
        self.expect("result", FLOATS)
        self.check_rank()

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        return shapes["source"]


@irdl_op_definition
class CumsumOp(SwOp):
    """The running sums along the last axis. It is short for a `sw.scan`, which it becomes."""

    name = "sw.cumsum"
    source = operand_def()
    result = result_def()
    traits = traits_def(Pure())

    def check_types(self) -> None:
        self.expect("source", NUMBERS)
        self.expect("result", (element_of(self.source),))

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        sizes.require(len(shapes["source"]) > 0, "source must have rank 1 or more")
        return shapes["source"]


@irdl_op_definition
class ArgsortOp(SwOp):
    """The positions that sort the last axis, or the `first` few of them.

    NaN is the greatest value, and of equal values the earlier comes first, in either direction.
    """

    name = "sw.argsort"
    source = operand_def()
    result = result_def()
    descending = option("descending", flag, False)
    first = option("first", integer_from(0), None)
    traits = traits_def(Pure())

    def check_types(self) -> None:
        # A value and its position are sorted as one 64-bit word.
        self.expect("source", [element for element in NUMBERS if element.bits <= 32])
        self.expect("result", (I64,))

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        sizes.require(len(shapes["source"]) > 0, "source must have rank 1 or more")
        *rows, length = shapes["source"]
        sizes.require(length <= 2**31, "a row of {} is too long to sort; the limit is 2^31", length)
        if self.first is None:
            return (*rows, length)
        sizes.require(length >= self.first, f"a row of {{}} has no first {self.first}", length)
        return (*rows, self.first)
