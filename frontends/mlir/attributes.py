"""Parsing attributes and types, without the ways in which xDSL misreads them or runs out of memory."""

import math
import re
from collections import Counter
from functools import cached_property
from typing import Any

from xdsl.dialects.builtin import AnyFloat, BytesAttr, DenseIntOrFPElementsAttr, TensorType
from xdsl.ir import TypeAttribute
from xdsl.parser import Parser
from xdsl.utils.mlir_lexer import MLIRTokenKind

from shapewise.dialects.base import MAX_RANK
from shapewise.dialects.narrow import from_mlir
from shapewise.mlir.lexer import MAX_NESTING, TOO_DEEP, nesting

MAX_CONSTANT_BYTES = 256 << 20
MAX_ALIAS_LENGTH = 1 << 20
MAX_INTEGER_BITS = 1024


class AttributeParser(Parser):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._constant_bytes = 0
        self._alias_lengths: Counter[str] = Counter()
        self._alias_depths: Counter[str] = Counter()

    def parse_dense_int_or_fp_elements_attr(self, type: Any) -> DenseIntOrFPElementsAttr:
        start = self.pos
        self.parse_punctuation("<", " in dense attribute")
        if self._current_token.kind == MLIRTokenKind.GREATER:
            self._resume_from(start)
            return super().parse_dense_int_or_fp_elements_attr(type)
        digits = self.parse_optional_str_literal()
        literals, shape = self._parse_tensor_literal() if digits is None else ([], [])
        self.parse_punctuation(">", " in dense attribute")
        if type is None:
            self.parse_punctuation(":", " in dense attribute")
            type = self._parse_dense_literal_type()
        if digits is not None:
            return DenseIntOrFPElementsAttr(type, BytesAttr(self._bytes_of(digits, type, start)))
        if shape and shape != list(type.get_shape()):
            self.raise_error(f"the values have shape {shape}, which is not that of {type}", start)
        values = [self._value_of(literal, type.element_type) for literal in literals]
        flat = DenseIntOrFPElementsAttr.from_list(TensorType(type.element_type, [len(values)]), values)
        repeats = 1 if shape else math.prod(type.get_shape())
        return DenseIntOrFPElementsAttr(type, BytesAttr(flat.data.data * repeats))

    def _bytes_of(self, digits: str, type: Any, start: int) -> bytes:
        if not re.fullmatch("0x(?:[0-9A-Fa-f]{2})*+", digits):
            self.raise_error("expected 0x and then pairs of hexadecimal digits", start)
        count, size = math.prod(type.get_shape()), type.element_type.compile_time_size
        data = from_mlir(bytes.fromhex(digits[2:]), type.element_type, count)
        if len(data) not in (size, size * count):
            self.raise_error(f"{len(digits) // 2 - 1:,} bytes are not the values of {type}", start)
        return data * count if len(data) == size else data

    def _value_of(self, literal: Any, element: Any) -> Any:
        if not isinstance(element, AnyFloat) or "0x" not in literal.span.text:
            return literal.to_type(self, element)
        # Hexadecimal gives a float's bits, as in 0xFF800000 for -inf. xDSL would read 4.29e9.
        if literal.is_negative or literal.value.bit_length() > element.bitwidth:
            self.raise_error(f"{literal.span.text} is no bit pattern of {element}", literal.span)
        return element.unpack(literal.value.to_bytes(element.compile_time_size, "little"), 1)[0]

    def _parse_dense_literal_type(self) -> Any:
        start = self.pos
        dense_type = super()._parse_dense_literal_type()
        self._constant_bytes += math.prod(dense_type.get_shape()) * dense_type.element_type.compile_time_size
        if self._constant_bytes > MAX_CONSTANT_BYTES:
            self.raise_error(
                f"the constants take {self._constant_bytes:,} bytes, over the limit of "
                f"{MAX_CONSTANT_BYTES >> 20} MiB; pass large arrays as arguments",
                start,
            )
        return dense_type

    def _parse_builtin_dense_resource_attr(self) -> Any:
        """It becomes a plain constant: xDSL keeps resources in one table, which two files would share."""
        start = self.pos
        with self.in_angle_brackets():
            name = self.parse_optional_str_literal() or self.parse_identifier()
        self.parse_punctuation(":")
        type = self._parse_dense_literal_type()
        if name not in self._resources:
            self.raise_error(
                f"dense_resource<{name}> has no data in this file; pass weights as arguments", start
            )
        return DenseIntOrFPElementsAttr(
            type, BytesAttr(self._bytes_of(f"0x{self._resources[name]}", type, start))
        )

    @cached_property
    def _resources(self) -> dict[str, str]:
        """They stand at the end of the file. Each starts with four bytes for its alignment."""
        metadata = self.lexer.input.content.rpartition("{-#")[2]
        return dict(re.findall(r'(?<![\w$.-])"?([\w$.-]++)"?:\s*"0x\w{8}(\w*+)"', metadata))

    def _parse_file_metadata_dictionary(self) -> None:
        if (end := self.lexer.input.content.find("#-}", self.pos)) < 0:
            self.raise_error("the file's resources do not end")
        self._resume_from(end + 3)

    def _parse_optional_integer_or_float_type(self) -> TypeAttribute | None:
        match = self._builtin_integer_type_regex.match(self._current_token.text)
        if match and int(match[1]) > MAX_INTEGER_BITS:
            self.raise_error(f"an integer type is over the limit of {MAX_INTEGER_BITS} bits")
        return super()._parse_optional_integer_or_float_type()

    def _parse_optional_shape_delimiter(self) -> str | None:
        # xDSL lexes the rest of a shape again after each size, so this cannot wait for the verifier.
        if self._current_token.text.count("x") > 4 * MAX_RANK:
            self.raise_error(f"the rank is over the limit of {MAX_RANK}")
        return super()._parse_optional_shape_delimiter()

    def _parse_alias_def(self) -> None:
        """Aliases of aliases can double in length, and grow deeper, with every line."""
        name, start = self._current_token.text, self.pos
        super()._parse_alias_def()
        text = self.lexer.input.content[start : self.pos]
        used = re.findall(r"[#!][\w$.-]+", text)
        inherited = sum(self._alias_lengths[other] for other in used)
        if inherited > MAX_ALIAS_LENGTH:
            self.raise_error(f"{name} expands to over the limit of {MAX_ALIAS_LENGTH:,} characters", start)
        own_depth = max((depth for _, depth in nesting(text)), default=0)
        self._alias_lengths[name] = inherited + len(text)
        self._alias_depths[name] = own_depth + max(self._alias_depths[other] for other in used)
        if self._alias_depths[name] > MAX_NESTING:
            self.raise_error(TOO_DEEP, start)
