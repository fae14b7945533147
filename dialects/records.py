"""Attributes that hold a dataclass, written `#sw.name<field = value, ...>`."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias, get_type_hints

from xdsl.ir import Data
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from shapewise.dialects.errors import ShapewiseError, unknown_name

Fields: TypeAlias = tuple[tuple[str, bool | int | str], ...]


class RecordAttr(Data[Fields]):
    RECORD: ClassVar[type]

    @classmethod
    def check(cls, fields: Mapping[str, Any]) -> None:
        """Raise ShapewiseError unless the fields, already of the right types, make sense."""

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Fields:
        types = get_type_hints(cls.RECORD)

        def parse_field() -> tuple[str, bool | int | str]:
            start = parser.pos
            name = parser.parse_identifier()
            if name not in types:
                parser.raise_error(unknown_name(f"{cls.name} field", name, types), start)
            parser.parse_punctuation("=")
            if types[name] is str:
                return name, parser.parse_str_literal()
            if types[name] is bool:
                return name, parser.parse_boolean()
            return name, parser.parse_integer(allow_boolean=False)

        start = parser.pos
        fields = tuple(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parse_field))
        try:
            if len(dict(fields)) < len(fields):
                raise ShapewiseError("a field is given twice")
            cls.check(dict(fields))
        except ShapewiseError as error:
            parser.raise_error(f"{cls.name}: {error.message}", start)
        return fields

    def print_parameter(self, printer: Printer) -> None:
        def print_field(field: tuple[str, bool | int | str]) -> None:
            name, value = field
            printer.print_string(f"{name} = ")
            if isinstance(value, str):
                printer.print_string_literal(value)
            else:
                printer.print_string(str(value).lower())

        with printer.in_angle_brackets():
            printer.print_list(self.data, print_field)
