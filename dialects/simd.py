"""The `simd` dialect: what loops need beyond scf, memref and arith.

Every memref is addressed as flat storage, by an element index from its first element, so that all
address arithmetic stands in the IR. Indices and counts may be i32 or i64.
"""

from typing import ClassVar, Self

from xdsl.dialects import builtin
from xdsl.dialects.builtin import IntegerAttr, MemRefType, VectorType
from xdsl.ir import Attribute, Dialect, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_op_definition,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import MemoryReadEffect, MemoryWriteEffect, NoTerminator, Pure

from shapewise.dialects.base import OpError, integer_from, integers_from, one_of, option
from shapewise.dialects.elements import (
    BF16,
    BOOL,
    F8,
    F16,
    F32,
    I8,
    I16,
    I32,
    U8,
    Element,
    element_of,
    stored_as,
)
from shapewise.dialects.errors import ShapewiseError, location_of
from shapewise.dialects.plan import MAX_THREADS
from shapewise.dialects.sizes import shape_of

INDEX_TYPES = (builtin.i32, builtin.i64)
MAX_LANES = 64
MAX_REPORTED = 4


def lanes_of(value: SSAValue) -> int:
    """How many lanes a vector has; 0 for anything else."""
    return value.type.get_shape()[0] if isinstance(value.type, VectorType) else 0


def _is_kind(ir_type: Attribute, kind: str) -> bool:
    if kind == "v":
        return (
            isinstance(ir_type, VectorType) and len(s := ir_type.get_shape()) == 1 and 1 <= s[0] <= MAX_LANES
        )
    kinds = {"m": isinstance(ir_type, MemRefType), "i": ir_type in INDEX_TYPES, "b": ir_type == builtin.i1}
    return kinds.get(kind, True)


def _parse_value(parser: Parser) -> SSAValue:
    """An operand without its type, so it must be defined already."""
    operand = parser.parse_unresolved_operand()
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error(f"{operand.span.text} is used before it is defined", operand.span)
    return values[operand.index]


class SimdOp(IRDLOperation):
    """`simd.op %a, %b {attributes} : result type`"""

    TAKES: ClassVar[str] = ""
    """A letter an operand: vector, memref, index, boolean, or `*` for anything."""
    GIVES: ClassVar[str] = "v"

    inputs = var_operand_def()
    outputs = var_result_def()

    def is_valid(self) -> bool:
        return True

    def verify_(self) -> None:
        kinds = self.TAKES.ljust(len(self.operands), "i") if isinstance(self, CheckOp) else self.TAKES
        types = (*self.operand_types, *self.result_types)
        try:
            counts_match = len(self.operands) == len(kinds) and len(self.results) == len(self.GIVES)
            if not (counts_match and all(map(_is_kind, types, kinds + self.GIVES)) and self.is_valid()):
                raise ShapewiseError(f"invalid for ({', '.join(map(str, types))}). {self.__doc__}")
        except ShapewiseError as error:
            raise OpError(f"{self.name}: {error.message}", location_of(self)) from None

    @classmethod
    def parse_operands(cls, parser: Parser) -> tuple[list[SSAValue], dict[str, Attribute]]:
        return parser.parse_comma_separated_list(
            parser.Delimiter.NONE, parser.parse_operand
        ) if cls.TAKES else [], {}

    def print_operands(self, printer: Printer) -> None:
        printer.print_list(self.operands, printer.print_ssa_value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands, attributes = cls.parse_operands(parser)
        attributes |= parser.parse_optional_attr_dict()
        types = [parser.parse_type()] if parser.parse_optional_punctuation(":") else []
        return cls.create(operands=operands, result_types=types, attributes=attributes)

    def print(self, printer: Printer) -> None:
        printer.print_string(" " * bool(self.operands))
        self.print_operands(printer)
        printer.print_op_attributes(self.attributes, reserved_attr_names=("offset",))
        for result in self.results:
            printer.print_string(" : ")
            printer.print_attribute(result.type)


class AccessOp(SimdOp):
    """`simd.op %buffer[%index + offset], %more...`; the constant offset is added in 64 bits."""

    @property
    def offset(self) -> int:
        attribute = self.attributes.get("offset")
        return attribute.value.data if isinstance(attribute, IntegerAttr) else 0

    def is_valid(self) -> bool:
        data = [value for value in (*self.results, *self.operands[2:3]) if lanes_of(value)]
        stored = stored_as(element_of(self.operands[0]))
        if data:
            return element_of(data[0]) is stored
        scalars = (*self.result_types, *self.operand_types[2:3])
        return not scalars or (not stored.is_float and scalars[0] in INDEX_TYPES)

    @classmethod
    def parse_operands(cls, parser: Parser) -> tuple[list[SSAValue], dict[str, Attribute]]:
        operands = [_parse_value(parser)]
        with parser.in_square_brackets():
            operands.append(_parse_value(parser))
            offset = parser.parse_integer() if parser.parse_optional_punctuation("+") else 0
        while parser.parse_optional_punctuation(","):
            operands.append(_parse_value(parser))
        return operands, {"offset": IntegerAttr(offset, 64)} if offset else {}

    def print_operands(self, printer: Printer) -> None:
        printer.print_ssa_value(self.operands[0])
        with printer.in_square_brackets():
            printer.print_ssa_value(self.operands[1])
            printer.print_string(f" + {self.offset}" if self.offset else "")
        for operand in self.operands[2:]:
            printer.print_string(", ")
            printer.print_ssa_value(operand)


@irdl_op_definition
class LoadOp(AccessOp):
    """Reads adjacent elements as a vector, or one integer as an index (a ui64 saturates)."""

    name = "simd.load"
    TAKES: ClassVar = "mi"
    GIVES: ClassVar = "*"
    traits = traits_def(MemoryReadEffect())


@irdl_op_definition
class LoadSplatOp(AccessOp):
    """Reads one element into every lane."""

    name = "simd.load_splat"
    TAKES: ClassVar = "mi"
    traits = traits_def(MemoryReadEffect())


@irdl_op_definition
class GatherOp(AccessOp):
    """Takes a count and a stride. Reads the first `count` lanes, `stride` apart; the others are zero."""

    name = "simd.gather"
    TAKES: ClassVar = "miii"
    traits = traits_def(MemoryReadEffect())


@irdl_op_definition
class StoreOp(AccessOp):
    """Writes a vector to adjacent elements, or an index to one integer."""

    name = "simd.store"
    TAKES: ClassVar = "mi*"
    GIVES: ClassVar = ""
    traits = traits_def(MemoryWriteEffect())


@irdl_op_definition
class ScatterOp(AccessOp):
    """Takes a vector, a count and a stride. Writes the first `count` lanes, `stride` apart."""

    name = "simd.scatter"
    TAKES: ClassVar = "mivii"
    GIVES: ClassVar = ""
    traits = traits_def(MemoryWriteEffect())


@irdl_op_definition
class PrefetchOp(AccessOp):
    """Hints at a later read, into cache `level` 1 or 2. It may point anywhere."""

    name = "simd.prefetch"
    TAKES: ClassVar = "mi"
    GIVES: ClassVar = ""
    level = option("level", integer_from(1), 1)

    def is_valid(self) -> bool:
        return self.level in (1, 2)


class PureOp(SimdOp):
    traits = traits_def(Pure())


class LanewiseOp(PureOp):
    """Operands and result are vectors of one type."""

    TAKES: ClassVar = "vv"
    ELEMENTS: ClassVar[tuple[Element, ...]] = (F32,)

    def is_valid(self) -> bool:
        result = self.results[0]
        return element_of(result) in self.ELEMENTS and all(t == result.type for t in self.operand_types)


def _lanewise(name: str, takes: str, elements: tuple[Element, ...], meaning: str) -> type[LanewiseOp]:
    members = {"name": f"simd.{name}", "TAKES": takes, "ELEMENTS": elements, "__doc__": meaning}
    members["__annotations__"] = {"TAKES": ClassVar, "ELEMENTS": ClassVar}
    return irdl_op_definition(type(name, (LanewiseOp,), members))


AddOp = _lanewise("add", "vv", (F32,), "a + b on f32.")
SubOp = _lanewise("sub", "vv", (F32,), "a - b on f32.")
MulOp = _lanewise("mul", "vv", (F32,), "a * b on f32.")
DivOp = _lanewise("div", "vv", (F32,), "a / b on f32.")
FmaOp = _lanewise("fma", "vvv", (F32,), "a * b + c on f32, rounded once where the CPU can.")
MaxOp = _lanewise("max", "vv", (F32,), "a if a > b, else b, on f32: NaN in either gives b.")
MinOp = _lanewise("min", "vv", (F32,), "a if a < b, else b, on f32: NaN in either gives b.")
AndOp = _lanewise("and", "vv", (I32, BOOL), "Bitwise and, on i32 or i1.")
OrOp = _lanewise("or", "vv", (I32, BOOL), "Bitwise or, on i32 or i1.")
XorOp = _lanewise("xor", "vv", (I32, BOOL), "Bitwise exclusive or, on i32 or i1.")
ShlOp = _lanewise("shl", "vv", (I32,), "Shift left, on i32.")
ShrSignedOp = _lanewise("shr_signed", "vv", (I32,), "Shift right on i32, copying the sign.")
ShrUnsignedOp = _lanewise("shr_unsigned", "vv", (I32,), "Shift right on i32, bringing in zeros.")


@irdl_op_definition
class CompareOp(PureOp):
    """Compares two f32 vectors by `predicate`; NaN gives false."""

    name = "simd.compare"
    TAKES: ClassVar = "vv"
    predicate = option("predicate", one_of("eq", "lt", "le"), "eq")

    def is_valid(self) -> bool:
        (a, b), mask = self.operands, VectorType(builtin.i1, [lanes_of(self.operands[0])])
        return (
            bool(self.predicate)
            and element_of(a) is F32
            and a.type == b.type
            and self.results[0].type == mask
        )


@irdl_op_definition
class SelectOp(PureOp):
    """Takes an i1 vector, then the lanes for true and for false."""

    name = "simd.select"
    TAKES: ClassVar = "vvv"

    def is_valid(self) -> bool:
        mask, a, b = self.operands
        return mask.type == VectorType(builtin.i1, [lanes_of(a)]) and a.type == b.type == self.results[0].type


@irdl_op_definition
class SplatOp(PureOp):
    """An f32 or an index in every lane of an f32 vector, or an index in every lane of an i32 or i16 vector."""

    name = "simd.splat"
    TAKES: ClassVar = "*"

    def is_valid(self) -> bool:
        scalar, element = self.operands[0].type, element_of(self.results[0])
        return (
            element in (F32, I32, I16) if scalar in INDEX_TYPES else scalar == builtin.f32 and element is F32
        )


@irdl_op_definition
class IotaOp(PureOp):
    """The f32 vector 0, 1, 2, ..."""

    name = "simd.iota"

    def is_valid(self) -> bool:
        return element_of(self.results[0]) is F32


CONVERSIONS = {(source, F32) for source in (F16, BF16, F8, I8, U8, I32)} | {
    (F32, F16),
    (F32, BF16),
    (I32, I8),
}


@irdl_op_definition
class ConvertOp(PureOp):
    """Widens to f32, rounds f32 to the nearest f16 or bf16, or truncates i32 to i8."""

    name = "simd.convert"
    TAKES: ClassVar = "v"

    def is_valid(self) -> bool:
        source, result = self.operands[0], self.results[0]
        return (element_of(source), element_of(result)) in CONVERSIONS and lanes_of(source) == lanes_of(
            result
        )


@irdl_op_definition
class BitcastOp(PureOp):
    """The same bytes as another vector type."""

    name = "simd.bitcast"
    TAKES: ClassVar = "v"

    def is_valid(self) -> bool:
        values = (self.operands[0], self.results[0])
        is_stored = all(stored_as(element_of(value)) is element_of(value) for value in values)
        return is_stored and len({lanes_of(value) * element_of(value).size for value in values}) == 1


@irdl_op_definition
class ShuffleOp(PureOp):
    """Picks `lanes` from two vectors of one type, laid end to end."""

    name = "simd.shuffle"
    TAKES: ClassVar = "vv"
    lanes = option("lanes", integers_from(0), ())

    def is_valid(self) -> bool:
        (a, b), result = self.operands, self.results[0]
        fits = lanes_of(result) == len(self.lanes) and max(self.lanes) < 2 * lanes_of(a)
        return fits and a.type == b.type and element_of(a) is element_of(result)


DOTS = {(I16, U8, I8): 2, (I32, I16, I16): 2, (I32, U8, I8): 4, (I32, I8, I8): 4}


@irdl_op_definition
class DotOp(PureOp):
    """Takes sums, a and b, all as many bytes wide, and adds to each sum the products of the lanes beside it.

    No sum may overflow, and an i8 b may not hold -128.
    """

    name = "simd.dot"
    TAKES: ClassVar = "vvv"

    def is_valid(self) -> bool:
        sums, a, b = self.operands
        group = DOTS.get((element_of(sums), element_of(a), element_of(b)), 0)
        return sums.type == self.results[0].type and lanes_of(a) == lanes_of(b) == group * lanes_of(sums)


class ExtentOp(PureOp):
    TAKES: ClassVar = "m"
    GIVES: ClassVar = "i"
    axis = option("axis", integer_from(0), None)

    def is_valid(self) -> bool:
        return self.axis in range(len(shape_of(self.operands[0].type)))


@irdl_op_definition
class DimOp(ExtentOp):
    """The size of an argument on `axis`."""

    name = "simd.dim"


@irdl_op_definition
class StrideOp(ExtentOp):
    """The stride of an argument on `axis`, in elements. It may be zero or negative."""

    name = "simd.stride"


@irdl_op_definition
class DataOp(PureOp):
    """A constant buffer of static shape, whose bytes are given in `hex`."""

    name = "simd.data"
    GIVES: ClassVar = "m"
    hex = option("hex", one_of(), "")

    def is_valid(self) -> bool:
        digits = 2 * element_of(self.results[0]).size
        for size in shape_of(self.results[0].type):
            digits *= size
        return len(self.hex) == digits and not self.hex.strip("0123456789abcdef")


@irdl_op_definition
class CheckOp(SimdOp):
    """Ends the call with `message` unless its i1 operand holds; up to four indices fill the `{}`s."""

    name = "simd.check"
    TAKES: ClassVar = "b"
    GIVES: ClassVar = ""
    message = option("message", one_of(), "")

    def is_valid(self) -> bool:
        return self.message.count("{}") == len(self.operands) - 1 <= MAX_REPORTED


@irdl_op_definition
class ParallelOp(SimdOp):
    """Takes a count and a grain. Runs its body for each task, on up to `threads` that claim `grain` at a time."""

    name = "simd.parallel"
    TAKES: ClassVar = "ii"
    GIVES: ClassVar = ""
    body = region_def("single_block")
    threads = option("threads", integer_from(1), 1)
    kernel = option("kernel", one_of(), "kernel")
    traits = traits_def(NoTerminator())

    def is_valid(self) -> bool:
        takes_task = self.body.block.arg_types == (self.operands[0].type,)
        return takes_task and (self.threads or 1) <= MAX_THREADS and bool(self.kernel)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        task = parser.parse_argument(expect_type=False)
        parser.parse_keyword("in")
        count = _parse_value(parser)
        parser.parse_keyword("by")
        operands, attributes = [count, _parse_value(parser)], parser.parse_optional_attr_dict_with_keyword()
        body = parser.parse_region([task.resolve(count.type)])
        return cls.create(operands=operands, attributes=attributes.data if attributes else {}, regions=[body])

    def print(self, printer: Printer) -> None:
        for word, value in zip((" ", " in ", " by "), (self.body.block.args[0], *self.operands)):
            printer.print_string(word)
            printer.print_ssa_value(value)
        printer.print_op_attributes(self.attributes, print_keyword=True)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)


SIMD = Dialect(
    "simd",
    [
        *(LoadOp, LoadSplatOp, GatherOp, StoreOp, ScatterOp, PrefetchOp),
        *(AddOp, SubOp, MulOp, DivOp, FmaOp, MaxOp, MinOp),
        *(AndOp, OrOp, XorOp, ShlOp, ShrSignedOp, ShrUnsignedOp),
        *(CompareOp, SelectOp, SplatOp, IotaOp, ConvertOp, BitcastOp, ShuffleOp, DotOp),
        *(DimOp, StrideOp, DataOp, CheckOp, ParallelOp),
    ],
    [],
)
