"""What all `sw` ops share: their syntax, their typed attributes and the frame of their verifier."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Self, cast

from xdsl.dialects import builtin
from xdsl.dialects.builtin import FunctionType, MemRefType, TensorType
from xdsl.ir import Attribute, OpResult, SSAValue
from xdsl.irdl import IRDLOperation, OptOperandDef, VariadicDef
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from shapewise.dialects.elements import Element, element_of
from shapewise.dialects.errors import ShapewiseError, location_of, unknown_name
from shapewise.dialects.options import check_options, flag, one_of, option, plan_attribute, to_attribute
from shapewise.dialects.panels import panels_of
from shapewise.dialects.plan import Plan
from shapewise.dialects.sizes import Shape, Sizes, shape_of
from shapewise.dialects.tile.types import TileType

Shapes = Mapping[str, Shape]

BUILT_IN_POLICIES = ("default", "never", "search", "fused", "unfused", "invariant")
MAX_SIZE = 2**48
MAX_RANK = 16
OWN_OPS: dict[str, type["SwOp"]] = {}
"""Those that users have registered, by name."""


class OpError(VerifyException, ShapewiseError):
    """A failed verification, which both xDSL's tools and our callers catch."""


def check_type(ir_type: Attribute) -> None:
    """Refuse types that no op takes: other containers, foreign layouts, absurd sizes."""
    element_of(ir_type)
    if isinstance(ir_type, builtin.ContainerType | TileType) and not isinstance(
        ir_type, TensorType | MemRefType
    ):
        raise ShapewiseError(f"type {ir_type} is not supported; use a ranked tensor")
    encoding = getattr(ir_type, "encoding", builtin.NoneAttr())
    if not isinstance(encoding, builtin.NoneAttr) and not panels_of(ir_type):
        raise ShapewiseError(f"tensor encoding {encoding} is not supported")
    shape = shape_of(ir_type)
    if len(shape) > MAX_RANK:
        raise ShapewiseError(f"rank {len(shape)} is over the limit of {MAX_RANK}")
    if math.prod(size or 1 for size in shape if isinstance(size, int)) > MAX_SIZE:
        raise ShapewiseError(f"{ir_type} is over the limit of 2^48 elements")


class SwOp(IRDLOperation):
    """`sw.op %a, %b clause(%c : type) {attributes} : (types of %a, %b) -> type`"""

    PACKABLE: ClassVar[tuple[str, ...]] = ()
    """The operands that may be stored in panels."""
    POSITIONAL: ClassVar[tuple[str, ...]] = ()
    """Optional operands that are written after the required ones, without a clause."""

    pinned = option("plan", plan_attribute, None)
    kept = option("kept", flag, False)
    """Its plan comes from the IR, so it is not chosen again when the op is fused."""
    reason = option("reason", one_of(), "")
    policy = option("policy", one_of(*BUILT_IN_POLICIES), "")

    def check_types(self) -> None:
        raise NotImplementedError

    def infer_shape(self, sizes: Sizes, shapes: Shapes) -> Shape:
        """Check the operands' shapes, given by name, and return the result's."""
        raise NotImplementedError

    @classmethod
    def make(cls, result_type: Attribute, *operands: SSAValue, **named: Any) -> Self:
        """Build the op from its operands, then clauses and attributes by name; None and False omit one."""
        clauses = [[value] if (value := named.pop(name, None)) else [] for name in cls.clauses()]
        given = {name: value for name, value in named.items() if value is not None and value is not False}
        attributes = {name: to_attribute(value) for name, value in given.items()}
        fixed, is_variadic = cls.arity()
        listed: list[Any] = [*operands[:fixed], operands[fixed:]] if is_variadic else [*operands]
        listed += [()] * (fixed + len(cls.POSITIONAL) - len(listed))
        return cls.build(operands=[*listed, *clauses], result_types=[result_type], attributes=attributes)

    @property
    def output(self) -> OpResult:
        return self.results[0]

    @property
    def plan(self) -> Plan | None:
        return self.pinned.plan if self.pinned else None

    @property
    def named_operands(self) -> dict[str, SSAValue]:
        """Those of a list go by a letter for their place among all: a, b, c."""
        names, (fixed, is_variadic) = [name for name, _ in self.get_irdl_definition().operands], self.arity()
        if is_variadic:
            letters = (chr(97 + i % 26) * (1 + i // 26) for i in range(fixed, len(self.operands)))
            return dict(zip([*names[:fixed], *letters], self.operands))
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def result_shape(self, sizes: Sizes, shape_for: Callable[[SSAValue], Shape]) -> Shape:
        """Run the shape rule, and hold its answer against the declared result."""
        try:
            inferred = self.infer_shape(sizes, {n: shape_for(v) for n, v in self.named_operands.items()})
            declared = shape_of(self.output.type)
            sizes.require(len(declared) == len(inferred), f"the result must have rank {len(inferred)}")
            for axis, (size, wanted) in enumerate(zip(declared, inferred)):
                if isinstance(size, int):
                    message = f"the result has size {size} on axis {axis}, but the operands give {{}}"
                    sizes.require(sizes.equal(size, wanted), message, wanted)
        except ShapewiseError as error:
            raise self.failure(error.message) from None
        return tuple(size if isinstance(size, int) else wanted for size, wanted in zip(declared, inferred))

    def failure(self, message: str) -> OpError:
        return OpError(f"{self.name}: {message}", location_of(self))

    def expect(
        self, name: str, elements: Sequence[Element], rank: int | None = None, kind: type = TensorType
    ) -> None:
        """Check the container, element and rank of an operand, if it is present, or of the "result"."""
        if (value := getattr(self, name) if hasattr(self, name) else self.named_operands[name]) is None:
            return
        if not isinstance(value.type, kind) and not isinstance(self.output.type, TileType):
            raise ShapewiseError(
                f"{name} must be a {'memref' if kind is MemRefType else 'tensor'}, not {value.type}"
            )
        if element_of(value) not in elements:
            raise ShapewiseError(
                f"{name} must hold {' or '.join(map(str, elements))}, not {element_of(value)}"
            )
        if rank not in (None, given := len(shape_of(cast(Attribute, value.type)))):
            raise ShapewiseError(f"{name} must have rank {rank}, not {given}")

    def expect_same_element(self, first: str, *others: str) -> None:
        wanted = element_of(getattr(self, first))
        for name in others:
            if (value := getattr(self, name)) is not None and element_of(value) is not wanted:
                raise ShapewiseError(
                    f"types differ: {first} holds {wanted}, {name} holds {element_of(value)}"
                )

    def expect_static(self, name: str, axis: int, what: str) -> None:
        if not isinstance(shape_of(getattr(self, name).type)[axis], int):
            raise ShapewiseError(
                f"the {what} of {name} must be static; only batches, rows and lengths may be ?"
            )

    def check_operands(self) -> None:
        check_options(self)
        for name, value in (*self.named_operands.items(), ("result", self.output)):
            check_type(value.type)
            if panels_of(value.type) and name not in self.PACKABLE:
                raise ShapewiseError(f"{name} cannot be packed")
        self.check_types()

    def verify_(self) -> None:
        if (parent := self.parent_op()) and parent.dialect_name() == "tile":
            return  # the grid verifies it
        try:
            self.check_operands()
        except ShapewiseError as error:
            raise self.failure(error.message) from None
        self.result_shape(Sizes(), lambda value: shape_of(value.type))

    @classmethod
    @cache
    def arity(cls) -> tuple[int, bool]:
        """How many operands it must have, and whether a list of more may follow."""
        kinds = [
            kind for _, kind in cls.get_irdl_definition().operands if not isinstance(kind, OptOperandDef)
        ]
        fixed = sum(not isinstance(kind, VariadicDef) for kind in kinds)
        return fixed, fixed < len(kinds)

    @classmethod
    def clauses(cls) -> list[str]:
        optional = (
            name for name, kind in cls.get_irdl_definition().operands if isinstance(kind, OptOperandDef)
        )
        return [name for name in optional if name not in cls.POSITIONAL]

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start, allowed = parser.pos, cls.clauses()
        operands = (
            parser.parse_optional_undelimited_comma_separated_list(
                parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
            )
            or []
        )
        clauses: dict[str, SSAValue] = {}
        while (position := parser.pos) and (name := parser.parse_optional_identifier()):
            if name not in allowed:
                parser.raise_error(f"{cls.name}: {unknown_name('clause', name, allowed)}", position)
            if any(later in clauses for later in allowed[allowed.index(name) :]):
                parser.raise_error(
                    f"{cls.name}: clauses come once, in the order {', '.join(allowed)}", position
                )
            with parser.in_parens():
                operand = parser.parse_unresolved_operand()
                parser.parse_punctuation(":")
                clauses[name] = parser.resolve_operand(operand, parser.parse_type())
        attributes = parser.parse_optional_attr_dict()
        parser.parse_punctuation(":")
        if isinstance(types := parser.parse_type(), TileType):
            known = [parser.ssa_values.get(x.operand_name, ())[x.index : x.index + 1] for x in operands]
            types = FunctionType.from_lists([value[0].type if value else types for value in known], [types])
        if not isinstance(types, FunctionType):
            parser.raise_error(f"{cls.name}: expected (operand types) -> result type", start)
        fixed, is_variadic = cls.arity()
        wanted = max(fixed, len(operands) if is_variadic else min(len(operands), fixed + len(cls.POSITIONAL)))
        if not len(operands) == len(types.inputs) == wanted or len(types.outputs) != 1:
            parser.raise_error(
                f"{cls.name} takes {wanted} operand(s), each with a type, and has one result", start
            )
        values = map(parser.resolve_operand, operands, types.inputs.data)
        op = cls.make(types.outputs.data[0], *values, **clauses)
        op.attributes.update(attributes)
        return op

    def print(self, printer: Printer) -> None:
        clauses = self.clauses()
        operands = [value for name, value in self.named_operands.items() if name not in clauses]
        printer.print_string(" " * bool(operands))
        printer.print_list(operands, printer.print_ssa_value)
        for name, value in self.named_operands.items():
            if name in clauses:
                printer.print_string(f" {name}")
                with printer.in_parens():
                    printer.print_ssa_value(value)
                    printer.print_string(" : ")
                    printer.print_attribute(value.type)
        printer.print_op_attributes(self.attributes)
        printer.print_string(" : ")
        if isinstance(self.output.type, TileType):
            printer.print_attribute(self.output.type)
        else:
            printer.print_function_type([value.type for value in operands], self.result_types)
