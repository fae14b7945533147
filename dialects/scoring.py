"""What the ops that turn dot products into attention weights share: their options, and their mods."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from xdsl.dialects.builtin import DenseArrayBase, i32
from xdsl.ir import Attribute, SSAValue
from xdsl.irdl import AttrSizedOperandSegments, VarOperand, opt_region_def
from xdsl.parser import Parser
from xdsl.printer import Printer

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import BOOL, F32, FLOATS, INTEGERS, Element, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.mods import check_mods
from shapewise.dialects.options import finite_number, integers_from, one_of, option
from shapewise.dialects.sizes import shape_of

DYNAMIC = {"scale": ((F32,), ()), "softcap": ((F32,), ()), "window": (INTEGERS, (2,))}
"""The attributes that a clause `dynamic_NAME` may give at the call instead, with its elements and shape."""
_SEGMENTS = AttrSizedOperandSegments.attribute_name


def is_mod_input(name: str) -> bool:
    return name.startswith("mod_inputs")


class ScoringOp(SwOp):
    """Its required operands are followed by `mod_inputs`, and its type by `mods { ... }`."""

    if TYPE_CHECKING:  # each op declares it, in its place among the operands
        mod_inputs: VarOperand

    mods = opt_region_def("single_block")
    scale = option("scale", finite_number, None)
    softcap = option("softcap", finite_number, None)
    window = option("window", integers_from(-1, count=2), (-1, -1))
    spelled = option("spelled", one_of("softmax", "plain", "guarded"), "")
    """It treats NaN and infinities as two products around this kind of softmax would."""
    irdl_options = (AttrSizedOperandSegments(as_property=True),)

    def scale_for(self, head_size: int) -> float:
        return 1 / math.sqrt(head_size) if self.scale is None else self.scale

    def explicit_scale(self, head_size: int) -> float | None:
        """The attribute that keeps its scale when the head size changes."""
        return None if "dynamic_scale" in self.named_operands else self.scale_for(head_size)

    def mod(self, element: Element) -> SSAValue | None:
        """What `mods` yields as the score, for f32, or as the mask, for i1."""
        end = self.mods and self.mods.block.last_op
        return next((value for value in end.operands if element_of(value) is element), None) if end else None

    @property
    def clause_values(self) -> dict[str, SSAValue]:
        return {name: value for name in self.clauses() if (value := getattr(self, name)) is not None}

    @property
    def named_operands(self) -> dict[str, SSAValue]:
        required = [name for name, _ in self.get_irdl_definition().operands[: self.arity()[0]]]
        inputs = {f"mod_inputs[{i}]": value for i, value in enumerate(self.mod_inputs)}
        return dict(zip(required, self.operands)) | inputs | self.clause_values

    def check_scoring(self) -> None:
        self.expect("mask", (BOOL, *FLOATS))
        self.expect("sinks", (F32,), rank=1)
        if self.softcap is not None and self.softcap < 1e-30:
            raise ShapewiseError(f"softcap must be positive, not {self.softcap}")
        edges = {"causal", "window", "dynamic_window", "kv_lengths", "offset", "sinks"}
        if self.spelled and edges & {*self.attributes, *self.named_operands}:
            raise ShapewiseError("spelled attention has no cache, causal, window, kv_lengths or sinks")
        for name, (elements, shape) in DYNAMIC.items():
            self.expect(clause := f"dynamic_{name}", elements)
            if (value := getattr(self, clause)) and (
                name in self.attributes or shape_of(value.type) != shape
            ):
                raise ShapewiseError(f"{clause} must have the shape {list(shape)}, and no {name} beside it")
        for name in filter(is_mod_input, self.named_operands):
            self.expect(name, (BOOL, *FLOATS, *INTEGERS))
        if self.mods:
            check_mods(self.mods.block, self.mod_inputs)
        elif self.mod_inputs:
            raise ShapewiseError(f"it takes {self.arity()[0]} operand(s), and more only for mods")

    @classmethod
    def make(cls, result_type: Attribute, *operands: SSAValue, **named: Any) -> Self:
        """`mods` is a region, which is copied."""
        mods = named.pop("mods", None)
        op = super().make(result_type, *operands, **named)
        if mods:
            op.add_region(mods.clone())
        return op

    @classmethod
    def build(cls, **parts: Any) -> Self:
        parts.setdefault("regions", [None])
        return super().build(**parts)

    @classmethod
    def create(cls, *, properties: Mapping[str, Attribute] = {}, **parts: Any) -> Self:
        """Stored generic IR may not count the last clauses, and that of the first release `mod_inputs`."""
        segments, (fixed, _) = properties.get(_SEGMENTS), cls.arity()
        if isinstance(segments, DenseArrayBase):
            sizes = list(segments.get_values())
            if len(sizes) == fixed + 2:
                sizes.insert(fixed, 0)
            complete = sizes + [0] * (len(cls.get_irdl_definition().operands) - len(sizes))
            properties = {**properties, _SEGMENTS: DenseArrayBase.from_list(i32, complete)}
        return super().create(properties=properties, **parts)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        op = super().parse(parser)
        if parser.parse_optional_keyword("mods"):
            op.add_region(parser.parse_region())
        return op

    def print(self, printer: Printer) -> None:
        super().print(printer)
        if self.mods:
            printer.print_string(" mods ")
            printer.print_region(self.mods)
