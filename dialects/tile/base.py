"""What all `tile` ops share. Each is a list of clauses, and each clause a keyword and some formulas."""

from collections.abc import Hashable, Mapping, Sequence
from io import StringIO
from typing import Any, ClassVar, Self

from xdsl.context import Context
from xdsl.dialects.builtin import IndexType
from xdsl.ir import Attribute, Data, Region, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    prop_def,
    var_operand_def,
    var_region_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.mlir_lexer import MLIRTokenKind

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.options import check_options, to_attribute
from shapewise.dialects.tile.formulas import Index, atoms, parse_formula, renamed, spell

Clauses = Mapping[str, Sequence[Index]]
ONE, OPTIONAL, ANY = range(1, 2), range(2), range(1000)
"""How many formulas a clause takes."""


@irdl_attr_definition
class ClausesAttr(Data[tuple[tuple[str, tuple[Index, ...]], ...]]):
    """An op's clauses, with the number of an operand at each leaf. Only the generic form shows it."""

    name = "tile.clauses"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[tuple[str, tuple[Index, ...]], ...]:
        def clause() -> tuple[str, tuple[Index, ...]]:
            word = parser.parse_str_literal()
            parser.parse_punctuation("=")
            inner = Parser(Context(), parser.parse_str_literal())

            def leaf() -> int:
                return int(inner.parse_identifier().removeprefix("v"))

            return word, tuple(
                inner.parse_comma_separated_list(inner.Delimiter.NONE, lambda: parse_formula(inner, leaf))
            )

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, clause))

    def print_parameter(self, printer: Printer) -> None:
        texts = ((word, ", ".join(spell(x, "v{}".format) for x in formulas)) for word, formulas in self.data)
        printer.print_string("<" + ", ".join(f'"{word}" = "{text}"' for word, text in texts) + ">")


class TileOp(IRDLOperation):
    """`tile.op (block arguments) a, b keyword c {attributes} : types { region }`"""

    CLAUSES: ClassVar[dict[str, range]] = {}
    """In order. The first may have no keyword."""
    RESULTS: ClassVar[range] = ONE
    REGIONS: ClassVar[tuple[str, ...]] = ()
    """The first has no keyword in the text, and the others are optional."""

    inputs = var_operand_def()
    outputs = var_result_def()
    bodies = var_region_def()
    text = prop_def(ClausesAttr)

    @classmethod
    def make(
        cls, clauses: Clauses, types: Sequence[Attribute] = (), regions: Sequence[Region] = (), **named: Any
    ) -> Self:
        """An attribute that is None or False is left out."""
        numbers: dict[Any, int] = {}

        def number(value: SSAValue) -> int:
            return numbers.setdefault(value, len(numbers))

        text = tuple(
            (word, tuple(renamed(x, number) for x in given)) for word, given in clauses.items() if given
        )
        return cls.create(
            operands=list(numbers),
            result_types=types,
            properties={"text": ClausesAttr(text)},
            attributes={k: to_attribute(v) for k, v in named.items() if v is not None and v is not False},
            regions=regions,
        )

    def clause(self, word: str = "") -> list[Any]:
        """Its formulas; none if the op lacks it."""
        found = next((formulas for own, formulas in self.text.data if own == word), ())
        return [renamed(formula, self.operands.__getitem__) for formula in found]

    def values(self, word: str = "") -> list[SSAValue]:
        """Of a clause that only names values."""
        return [formula.atom for formula in self.clause(word)]

    @property
    def result(self) -> SSAValue:
        return self.results[0]

    def check_form(self) -> None:
        """Its clauses, results, regions and attributes, as many and as they are named."""
        given = dict(self.text.data)
        if not all(
            0 <= atom < len(self.operands)
            for f in sum(given.values(), ())
            for atom in atoms(f)
            if isinstance(atom, int)
        ):
            raise ShapewiseError("a formula names an operand that it does not have")
        for word in {*given, *self.CLAUSES}:
            if len(given.get(word, ())) not in (counts := self.CLAUSES.get(word, range(1))):
                wanted = f"at most {counts[-1]}" if len(counts) > 1 else counts[0]
                raise ShapewiseError(
                    f"{f'`{word}`' if word else 'it'} takes {wanted} operand(s) or formula(s)"
                )
        if len(self.results) not in self.RESULTS:
            raise ShapewiseError(f"it has {self.RESULTS[0]} result(s)")
        is_complete = bool(self.REGIONS) <= len(self.regions) <= len(self.REGIONS)
        if not is_complete or any(len(region.blocks) != 1 for region in self.regions):
            raise ShapewiseError(f"its regions, of one block each, are: {', '.join(self.REGIONS) or 'none'}")
        check_options(self)

    @classmethod
    def argument_types(cls, region: int, results: Sequence[Attribute], count: int) -> list[Attribute]:
        """Those that block arguments have if the text gives none."""
        return [IndexType()] * count

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def argument() -> tuple[Parser.UnresolvedArgument, Attribute | None]:
            name = parser.parse_argument(expect_type=False)
            return name, parser.parse_type() if parser.parse_optional_punctuation(":") else None

        def arguments() -> list[tuple[Parser.UnresolvedArgument, Attribute | None]]:
            return parser.parse_comma_separated_list(parser.Delimiter.PAREN, argument)

        def formulas() -> list[Index]:
            return parser.parse_comma_separated_list(
                parser.Delimiter.NONE, lambda: parse_formula(parser, leaf)
            )

        def leaf() -> Hashable:
            operand = parser.parse_unresolved_operand("expected a value, a number or a function")
            if operand.index >= len(defined := parser.ssa_values.get(operand.operand_name, ())):
                parser.raise_error(f"{operand.span.text} is not defined before this op", operand.span)
            return defined[operand.index]

        def region(number: int, given: list[tuple[Parser.UnresolvedArgument, Attribute | None]]) -> Region:
            implied = cls.argument_types(number, types, len(given)) + [IndexType()] * len(given)
            return parser.parse_region(
                [name.resolve(own or other) for (name, own), other in zip(given, implied)]
            )

        first = arguments() if cls.REGIONS and "" not in cls.CLAUSES else []
        clauses = {}
        for word, count in cls.CLAUSES.items():
            is_empty = not word and 0 in count and parser._current_token.kind != MLIRTokenKind.PERCENT_IDENT
            if parser.parse_optional_keyword(word) if word else not is_empty:
                clauses[word] = formulas()
        if cls.REGIONS:
            keyed = parser.parse_optional_attr_dict_with_keyword()
            attributes = dict(keyed.data) if keyed else {}
        else:
            attributes = parser.parse_optional_attr_dict()
        types: list[Attribute] = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        regions = [region(0, first)] if cls.REGIONS else []
        regions += [region(1, arguments()) for word in cls.REGIONS[1:] if parser.parse_optional_keyword(word)]
        op = cls.make(clauses, types, regions)
        op.attributes.update(attributes)
        return op

    def print(self, printer: Printer) -> None:
        def name(value: SSAValue) -> str:
            stream, printer.stream = printer.stream, StringIO()
            printer.print_ssa_value(value)
            text, printer.stream = printer.stream.getvalue(), stream
            return text

        def arguments(number: int) -> str:
            given = self.regions[number].block.args
            implied = self.argument_types(number, self.result_types, len(given))
            texts = [name(x) + f": {x.type}" * (x.type != usual) for x, usual in zip(given, implied)]
            return f" ({', '.join(texts)})"

        if self.regions and "" not in self.CLAUSES:
            printer.print_string(arguments(0))
        for word, _ in self.text.data:
            printer.print_string(f" {word} ".replace("  ", " "))
            printer.print_string(", ".join(spell(formula, name) for formula in self.clause(word)))
        printer.print_op_attributes(self.attributes, print_keyword=bool(self.regions))
        printer.print_string(" : " * bool(self.results))
        printer.print_list(self.result_types, printer.print_attribute)
        for number, region in enumerate(self.regions):
            printer.print_string(f" {self.REGIONS[number]}{arguments(number)} " if number else " ")
            printer.print_region(region, print_entry_block_args=False)
