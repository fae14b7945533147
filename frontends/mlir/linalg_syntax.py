"""Reading linalg as MLIR prints it. xDSL lacks most named ops, and they all share one syntax."""

from functools import cache
from typing import Self

from xdsl.dialects.builtin import I64, DenseArrayBase, IndexType, IntegerAttr, i64
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import YieldOp
from xdsl.ir import Attribute, Block, Data, Dialect, Operation, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    irdl_op_definition,
    prop_def,
    result_def,
    traits_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer


class StructuredOp(Operation):
    """`linalg.name {payload} key = ... ins(...) outs(...) key = ... {attributes} (values) {body} -> types`

    Its results have the types of its `outs`, which are its last operands.
    """

    traits = traits_def()

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        payload, attributes = _parse_head(parser)
        attributes |= _parse_keywords(parser)
        inputs, outputs = _parse_operands(parser, "ins"), _parse_operands(parser, "outs")
        is_generic = "iterator_types" in attributes
        if not is_generic or (parser.parse_optional_keyword("attrs") and parser.parse_punctuation("=")):
            attributes |= _parse_keywords(parser) | parser.parse_optional_attr_dict()
        if is_generic:
            regions = [parser.parse_region()]
        elif payload:
            regions = [
                _body_of(payload, inputs if cls.name == "linalg.map" else [*outputs, *inputs], outputs)
            ]
        elif (
            arguments := parser.parse_optional_comma_separated_list(
                parser.Delimiter.PAREN, parser.parse_argument
            )
        ) is not None:
            regions = [parser.parse_region(arguments)]
        else:
            regions = []
        if parser.parse_optional_punctuation("->") and not parser.parse_optional_comma_separated_list(
            parser.Delimiter.PAREN, parser.parse_type
        ):
            parser.parse_type()
        types = [value.type for value in outputs]
        return cls.create(
            operands=[*inputs, *outputs], result_types=types, attributes=attributes, regions=regions
        )


def _parse_head(parser: Parser) -> tuple[type[Operation] | None, dict[str, Attribute]]:
    """Braces at the start hold attributes, or the one op that stands for a body, as in `{ arith.addf }`."""
    start = parser.pos
    if not parser.parse_optional_punctuation("{"):
        return None, {}
    if payload := parser.ctx.get_optional_op(parser.parse_optional_identifier() or ""):
        parser.parse_optional_attr_dict()
        parser.parse_punctuation("}")
        return payload, {}
    parser._resume_from(start)
    return None, parser.parse_optional_attr_dict()


def _parse_keywords(parser: Parser) -> dict[str, Attribute]:
    found: dict[str, Attribute] = {}
    for name in ("kind", "indexing_maps", "permutation", "dimensions", "dimension"):
        if not parser.parse_optional_keyword(name):
            continue
        if name == "dimension":
            found[name] = _integers(parser, parser.Delimiter.PAREN)
        else:
            parser.parse_punctuation("=")
            is_list = name in ("permutation", "dimensions")
            found[name] = _integers(parser, parser.Delimiter.SQUARE) if is_list else parser.parse_attribute()
    return found


def _integers(parser: Parser, brackets: Parser.Delimiter) -> Attribute:
    return DenseArrayBase.from_list(i64, parser.parse_comma_separated_list(brackets, parser.parse_integer))


def _parse_operands(parser: Parser, keyword: str) -> list[SSAValue]:
    if not parser.parse_optional_keyword(keyword):
        return []
    start = parser.pos
    with parser.in_parens():
        names = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_unresolved_operand)
        parser.parse_punctuation(":")
        types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
    return list(parser.resolve_operands(names, types, start))


def _body_of(payload: type[Operation], operands: list[SSAValue], outputs: list[SSAValue]) -> Region:
    block = Block(arg_types=[getattr(value.type, "element_type", value.type) for value in operands])
    result = getattr(outputs[0].type, "element_type", outputs[0].type)
    op = payload.create(operands=block.args, result_types=[result])
    block.add_ops([op, YieldOp(*op.results)])
    return Region(block)


@cache
def structured_op(name: str) -> type[StructuredOp]:
    return type(name, (StructuredOp,), {"name": name})


@irdl_op_definition
class IndexOp(IRDLOperation):
    """xDSL's own may stand only in xDSL's `linalg.generic`."""

    name = "linalg.index"
    dim = prop_def(IntegerAttr[I64])
    result = result_def(IndexType)
    assembly_format = "$dim attr-dict `:` type($result)"


class WordAttr(Data[str]):
    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> str:
        with parser.in_angle_brackets():
            return parser.parse_identifier()

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@irdl_attr_definition
class CastKindAttr(WordAttr):
    name = "linalg.type_fn"


@irdl_attr_definition
class ElementwiseKindAttr(WordAttr):
    name = "linalg.elementwise_kind"


LINALG = Dialect("linalg", [IndexOp, YieldOp], [IteratorTypeAttr, CastKindAttr, ElementwiseKindAttr])
