"""Parsing a module: xDSL's parser, plus locations, argument names and helpful errors."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseArrayBase,
    DictionaryAttr,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    LocationAttr,
    ModuleOp,
    StringAttr,
)
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.parser import ParserState, UnresolvedOperand
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input, Span
from xdsl.utils.mlir_lexer import MLIRTokenKind

from shapewise.dialects.base import OWN_OPS
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.signature import NAME
from shapewise.dialects.sw import SW
from shapewise.mlir.attributes import AttributeParser
from shapewise.mlir.lexer import Lexer, check_text

_SEGMENTS = "operandSegmentSizes"
_ALIAS = re.compile(r"^[ \t]*+([#!][\w$.-]++)[ \t]*+=", re.MULTILINE)


def parse_module(
    context: Context, text: str, name: str, *, implicit_module: bool = True, record_names: bool = True
) -> ModuleOp:
    """The module, not yet verified."""
    source = Input(text, name)
    try:
        check_text(source)
        return _Parser(context, source, record_names).parse_module(implicit_module)
    except ParseError as error:
        raise ShapewiseError(error.msg, str(error.span.get_location())) from None


class _Parser(AttributeParser):
    def __init__(self, context: Context, source: Input, record_names: bool) -> None:
        super().__init__(context, "")
        self._parser_state = ParserState(Lexer(source))
        self._file = StringAttr(source.name)
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", source.content))]
        self._record_names = record_names
        self._op_start = 0
        self._argument_names: dict[SSAValue, str] = {}
        self._read_ahead: dict[int, int] = {}

    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        if self._current_token.kind == MLIRTokenKind.EOF:
            self.raise_error("the input is empty; expected a func.func", 0)
        try:
            self._parse_aliases()
            module = super().parse_module(allow_implicit_module)
        except ParseError as error:
            if error.msg == "Could not parse entire input!":
                error.msg = f"expected an operation, not {error.span.text[:20]!r}"
            raise
        except OverflowError:
            self.raise_error("a number is too large for its type", self._op_start)
        except Exception as error:
            # xDSL's constructors meet a bad value with whatever exception comes to hand.
            self.raise_error(f"invalid value: {str(error) or type(error).__name__}", self._op_start)
        self._stamp(module, 0)
        return module

    def _parse_aliases(self) -> None:
        """mlir-opt defines those of locations after their uses, so aliases are read first."""
        start = self.pos
        for match in _ALIAS.finditer(self.lexer.input.content):
            self._resume_from(match.start(1))
            super()._parse_alias_def()
            self._read_ahead[match.start(1)] = self.pos
        self._resume_from(start)

    def _parse_alias_def(self) -> None:
        if self.pos in self._read_ahead:
            self._resume_from(self._read_ahead[self.pos])
        else:
            super()._parse_alias_def()

    def _parse_location(self) -> LocationAttr:
        """Also two forms that xDSL lacks: `fused<metadata>[...]`, and a range, `"file":1:2 to 3:4`."""
        start = self.pos
        if self.parse_optional_keyword("fused") and self.parse_optional_punctuation("<"):
            metadata = self.parse_attribute()
            self.parse_punctuation(">")
            parts = self.parse_comma_separated_list(self.Delimiter.SQUARE, self._parse_location)
            return FusedLoc(ArrayAttr(parts), metadata)
        self._resume_from(start)
        location = super()._parse_location()
        if isinstance(location, FileLineColLoc) and self.parse_optional_keyword("to"):
            self.parse_optional_integer()
            self.parse_punctuation(":")
            self.parse_integer()
        return location

    def parse_operation(self) -> Operation:
        start = self._op_start = self.pos
        op = super().parse_operation()
        self._stamp(op, start)
        if op.name == "sw.grouped_matmul" and isinstance(
            given := op.properties.get(_SEGMENTS), DenseArrayBase
        ):
            # A generic op that was stored before it had zero points counts one operand fewer.
            counts = [*given.get_values(), 0] if len(given) == 6 else given.get_values()
            op.properties[_SEGMENTS] = DenseArrayBase.from_list(given.elt_type, counts)
        if self._record_names and isinstance(op, FuncOp) and op.body.blocks:
            self._name_arguments(op)
        return op

    def _stamp(self, op: Operation, position: int) -> None:
        if not isinstance(op.location, FileLineColLoc):
            line = bisect_right(self._line_starts, position)
            column = position - self._line_starts[line - 1] + 1
            op.location = FileLineColLoc(self._file, IntAttr(line), IntAttr(column))

    def _name_arguments(self, function: FuncOp) -> None:
        """xDSL's name hints drop suffixes, so that %w_1 and %w_2 would both be "w"."""
        names = [StringAttr(self._argument_names[value]) for value in function.body.blocks[0].args]
        given: list[Any] = [entry.data for entry in function.arg_attrs or ()] or [{}] * len(names)
        if names and len(given) == len(names):
            function.arg_attrs = ArrayAttr(DictionaryAttr({NAME: n, **rest}) for n, rest in zip(names, given))

    def _register_ssa_definition(self, name: str, values: Sequence[SSAValue], span: Span) -> None:
        super()._register_ssa_definition(name, values, span)
        if values and isinstance(values[0], BlockArgument):
            self._argument_names[values[0]] = name

    def resolve_operand(self, operand: UnresolvedOperand, type: Any) -> Any:
        # Only branches between blocks, which programs do not have, can justify a forward reference.
        if operand.operand_name not in self.ssa_values and len(self.blocks) <= 1:
            name = operand.span.text
            if re.search(rf"{re.escape(name)}\s*=", self.lexer.input.content):
                self.raise_error(f"{name} is used before it is defined, or outside its region", operand.span)
            nearest = [f"%{known}" for known in self.ssa_values][-100:]
            self.raise_error(
                f"use of an undefined value: {unknown_name('name', name, nearest)}", operand.span
            )
        return super().resolve_operand(operand, type)

    def _get_op_by_name(self, name: str) -> type[Operation]:
        if name in OWN_OPS:
            return OWN_OPS[name]
        if op_type := self.ctx.get_optional_op(name, dialect_stack=self._parser_state.dialect_stack):
            return op_type
        if (dialect := name.partition(".")[0]) == "linalg":
            from shapewise.mlir.linalg_syntax import structured_op

            return structured_op(name)
        known = {op.name for op in SW.operations} | {"func.func", "func.return", "arith.constant", *OWN_OPS}
        known |= {op.name for op in self.ctx.loaded_ops if op.dialect_name() == dialect}
        foreign = "." in name and name.partition(".")[2] not in {op.partition(".")[2] for op in known}
        if foreign and dialect not in {
            *self.ctx.registered_dialect_names,
            *(n.split(".")[0] for n in OWN_OPS),
        }:
            message = f"op {name!r} is not supported; a program is made of sw ops and arith.constant"
            message += ", and --load adds ops of your own"
        else:
            message = unknown_name("op", name, known)
        self.raise_error(message, max(0, self.lexer.input.content.rfind(name, 0, self.pos)))
