"""`sw.scan`: a recurrence, whose step is tensor ops."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.irdl import irdl_op_definition, region_def, traits_def, var_operand_def, var_result_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, Pure

from shapewise.dialects.base import SwOp
from shapewise.dialects.constants import is_constant
from shapewise.dialects.elements import element_of
from shapewise.dialects.errors import ShapewiseError, error_at
from shapewise.dialects.fusion import YieldOp
from shapewise.dialects.glue import ConcatOp, GatherOp, IotaOp, LayoutOp
from shapewise.dialects.options import integer_from, option, to_attribute
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp, SoftmaxOp
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.rewriting import tensor
from shapewise.dialects.sizes import Shape, Sizes, shape_of

Shapes = Mapping[SSAValue, Shape]
LONGEST = 256


@irdl_op_definition
class ScanOp(SwOp):
    """Its operands are the first `states`, then the `inputs`, then whatever else the step reads.

    The step takes the same, but only one element along the first axis of each input. It yields the next
    states, and then its outputs. The results are the last states, and the outputs of all the steps, stacked.
    """

    name = "sw.scan"
    given = var_operand_def()
    outputs = var_result_def()
    body = region_def("single_block")
    states = option("states", integer_from(0), 0)
    inputs = option("inputs", integer_from(1), 1)
    longest = option("longest", integer_from(1), LONGEST)
    """A bound on each `?` that the step needs all of, as a sum does, since scratch must hold that."""
    traits = traits_def(Pure(), IsolatedFromAbove())

    @classmethod
    def around(
        cls, step: Block, given: Sequence[SSAValue], types: Sequence[Attribute], **counts: int
    ) -> Self:
        attributes = {name: to_attribute(count) for name, count in counts.items()}
        return cls.create(operands=given, result_types=types, attributes=attributes, regions=[Region(step)])

    @property
    def step(self) -> list[SwOp]:
        return [op for op in self.body.block.ops if isinstance(op, SwOp)]

    @property
    def yielded(self) -> Sequence[SSAValue]:
        assert self.body.block.last_op
        return self.body.block.last_op.operands

    def is_input(self, number: int) -> bool:
        return 0 <= number - self.states < self.inputs

    def entering(self, shapes: Shapes) -> Iterator[tuple[SSAValue, Shape]]:
        """The shapes of the step's arguments, given those of the operands."""
        for argument, value in zip(self.body.block.args, self.given):
            yield argument, shapes[value][self.is_input(argument.index) :]

    def leaving(self, sizes: Sizes, shapes: Shapes) -> list[tuple[SSAValue, Shape]]:
        """The shapes of the results, given those of the step's values too."""
        lengths = {f"input {n}": shapes[self.given[self.states + n]][0] for n in range(self.inputs)}
        sizes.begin(self)
        try:
            length = sizes.same("lengths", **lengths)
            for first, following in zip(self.given[: self.states], self.yielded):
                for before, after in zip(shapes[first], shapes[following]):
                    sizes.same("the sizes of a state", before=before, after=after)
        except ShapewiseError as error:
            raise self.failure(error.message) from None
        stacked = [(length, *shapes[value]) for value in self.yielded[self.states :]]
        return list(zip(self.results, [*(shapes[value] for value in self.given[: self.states]), *stacked]))

    def verify_(self) -> None:
        if not self.results or not isinstance(self.body.block.last_op, YieldOp):
            raise self.failure("it must have a result, and its step must end with sw.yield")
        try:
            self.check_operands()
        except ShapewiseError as error:
            raise error if error.location else self.failure(error.message) from None

    def check_types(self) -> None:
        block, states = self.body.block, self.given[: self.states]
        if self.states + self.inputs > len(self.given) or self.states > len(self.yielded):
            raise ShapewiseError("it has fewer operands, or yields fewer values, than its states and inputs")
        if not all(isinstance(value.type, TensorType) for value in (*self.given, *self.yielded)):
            raise ShapewiseError("it takes and yields only tensors")
        for op in block.ops:
            if not (isinstance(op, STEP_OPS) or is_constant(op) or op is block.last_op):
                raise error_at(op, "this op cannot stand in the step of a scan")
        shapes = {value: shape_of(value.type) for value in (*self.given, *self.yielded)}
        if not all(shapes[value] for value in self.given[self.states :][: self.inputs]):
            raise ShapewiseError("an input must have rank 1 or more")
        _expect("the step's arguments", block.args, self.given, [shape for _, shape in self.entering(shapes)])
        _expect("the next states", self.yielded[: self.states], states, [shapes[value] for value in states])
        _expect(
            "the results", self.results, self.yielded, [shape for _, shape in self.leaving(Sizes(), shapes)]
        )

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_unresolved_operand)
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        types = parser.parse_function_type()
        values = parser.resolve_operands(operands, types.inputs.data, parser.pos)
        return cls.create(
            operands=values,
            result_types=types.outputs.data,
            attributes=attributes,
            regions=[parser.parse_region()],
        )

    def print(self, printer: Printer) -> None:
        super().print(printer)
        printer.print_string(" ")
        printer.print_region(self.body)


STEP_OPS = (ElementwiseOp, ReduceOp, SoftmaxOp, MatmulOp, LayoutOp, ConcatOp, GatherOp, IotaOp, ScanOp)


def _expect(what: str, values: Sequence[SSAValue], like: Sequence[SSAValue], shapes: Sequence[Shape]) -> None:
    wanted = [tensor(shape, element_of(value)) for value, shape in zip(like, shapes)]
    if len(values) != len(like) or [value.type for value in values] != wanted:
        raise ShapewiseError(f"{what} must be ({', '.join(map(str, wanted))})")
