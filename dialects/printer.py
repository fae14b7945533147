"""Printing a module so that it reads back the same, here and in `xdsl-opt`."""

import json
import re
from collections.abc import Iterator, Mapping
from io import StringIO
from itertools import count
from typing import Any

import numpy as np
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, ModuleOp, StringAttr, TensorType, i1
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.printer import Printer

from shapewise.dialects.narrow import to_mlir
from shapewise.dialects.signature import NAME

_SSA_NAME = re.compile(r"[0-9]+|[a-zA-Z$._-][a-zA-Z0-9$._-]*")
_MAX_LISTED_VALUES = 100
# Only a list of i1 means the same to MLIR and to xDSL, but a long one is slow to read.
_MAX_LISTED_BOOLEANS = 1 << 14


def print_module(module: ModuleOp, *, highlight: bool = False, **options: bool) -> str:
    """`options` are those of xDSL's printer, such as `print_debuginfo`."""
    printer_type: Any = _Printer
    if highlight:
        from xdsl.syntax_printer import SyntaxPrinter

        printer_type = type("HighlightingPrinter", (_Printer, SyntaxPrinter), {})
    stream = StringIO()
    printer_type(stream, **options).print_op(module)
    return stream.getvalue() + "\n"


class _Printer(Printer):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._taken: set[str] = set()
        self._spelled: set[Attribute] = set()

    def print_op(self, op: Operation) -> None:
        if not isinstance(op, FuncOp) or not op.body.blocks:
            return super().print_op(op)
        outside = self._taken
        self._taken, self._spelled = set(outside), set()
        for value, attributes in zip(op.body.blocks[0].args, op.arg_attrs or ()):
            name = attributes.data.get(NAME)
            if (
                isinstance(name, StringAttr)
                and _SSA_NAME.fullmatch(name.data)
                and name.data not in self._taken
            ):
                self._ssa_values[value] = name.data
                self._taken.add(name.data)
                self._spelled.add(name)
        super().print_op(op)
        self._taken = outside

    def print_ssa_value(self, value: SSAValue) -> str:
        if value not in self._ssa_values:
            name = next(name for name in self._names_for(value.name_hint) if name not in self._taken)
            self._ssa_values[value] = name
            self._taken.add(name)
        return super().print_ssa_value(value)

    def _names_for(self, hint: str | None) -> Iterator[str]:
        while not hint or not _SSA_NAME.fullmatch(hint):
            yield self._get_new_valid_name_id()
        for number in count(self.ssa_names.get(hint, 0)):
            self.ssa_names[hint] = number + 1
            yield f"{hint}_{number}" if number else hint

    def print_op_attributes(self, attributes: Mapping[str, Attribute], **options: Any) -> bool:
        """An argument's name is left out where its SSA name already says it."""
        shown = {key: value for key, value in attributes.items() if key != NAME or value not in self._spelled}
        return super().print_op_attributes(shown, **options)

    def print_attribute(self, attribute: Attribute) -> None:
        if not isinstance(attribute, DenseIntOrFPElementsAttr) or not len(attribute):
            return super().print_attribute(attribute)
        self.print_string(f"dense<{_dense_contents(attribute)}> : ")
        self.print_attribute(attribute.get_type())


def _dense_contents(dense: DenseIntOrFPElementsAttr) -> str:
    """Numbers where xDSL reads them back exactly, and otherwise the bytes: so for -inf, NaN and -0.0."""
    data = dense.data.data
    first = data[: len(data) // len(dense)]
    if is_splat := data == first * len(dense):
        data = first
        dense = DenseIntOrFPElementsAttr(TensorType(dense.get_element_type(), [1]), type(dense.data)(first))
    # xDSL takes a mix of 0.0 and -0.0 for a splat.
    if len(dense) <= _MAX_LISTED_VALUES and dense.is_splat() == is_splat:
        stream = StringIO()
        dense.print_without_type(Printer(stream))
        if "0x" not in (text := stream.getvalue()):
            return text.removeprefix("dense<").removesuffix(">")
    if dense.get_element_type() == i1 and len(dense) <= _MAX_LISTED_BOOLEANS:
        return json.dumps(np.frombuffer(data, np.uint8).astype(bool).reshape(dense.get_shape()).tolist())
    return f'"0x{to_mlir(data, dense.get_element_type()).hex().upper()}"'
