"""Element types, under their IR names, with the NumPy dtype that stores each."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute, SSAValue

from shapewise.dialects.errors import ShapewiseError

Array: TypeAlias = np.ndarray[Any, Any]


@dataclass(frozen=True, eq=False)
class Element:
    name: str
    kind: Literal["float", "signed", "unsigned", "bool"]
    bits: int
    dtype_name: str = field(repr=False)
    """How arrays hold it. Booleans and 4-bit values take a byte each."""
    type: Attribute = field(repr=False)

    def __str__(self) -> str:
        return self.name

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if hasattr(np, self.dtype_name):
            return np.dtype(self.dtype_name)
        import ml_dtypes  # late, since most programs need none of its types

        return np.dtype(getattr(ml_dtypes, self.dtype_name))

    @property
    def size(self) -> int:
        return max(1, self.bits // 8)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        if self.kind == "signed":
            return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1
        return 0, 2**self.bits - 1


def _signed(bits: int) -> Element:
    return Element(f"i{bits}", "signed", bits, f"int{max(bits, 8)}", builtin.IntegerType(bits))


def _unsigned(bits: int) -> Element:
    ir_type = builtin.IntegerType(bits, builtin.Signedness.UNSIGNED)
    return Element(f"ui{bits}", "unsigned", bits, f"uint{max(bits, 8)}", ir_type)


F64 = Element("f64", "float", 64, "float64", builtin.f64)
F32 = Element("f32", "float", 32, "float32", builtin.f32)
F16 = Element("f16", "float", 16, "float16", builtin.f16)
BF16 = Element("bf16", "float", 16, "bfloat16", builtin.bf16)
F8 = Element("f8E4M3FN", "float", 8, "float8_e4m3fn", builtin.f8E4M3FN)
BOOL = Element("i1", "bool", 1, "bool", builtin.i1)
INDEX = Element("index", "signed", 64, "int64", builtin.IndexType())
I4, I8, I16, I32, I64 = map(_signed, (4, 8, 16, 32, 64))
U4, U8, U16, U32, U64 = map(_unsigned, (4, 8, 16, 32, 64))

FLOATS = (F32, F16, BF16)
"""What every op takes. Only pointwise ops, reductions and views take f64 too."""
INTEGERS = (I8, I16, I32, I64, U8, U16, U32, U64, INDEX)
QUANTIZED = (I8, U8, I4, U4)
ELEMENTS = {element.name: element for element in (*FLOATS, F64, F8, BOOL, *INTEGERS, I4, U4)}

_BY_TYPE = {element.type: element for element in ELEMENTS.values()}
# Reversed, so that i8 and i64 win over i4 and index, which share their dtypes.
_BY_DTYPE = {element.dtype_name: element for element in reversed(ELEMENTS.values())}


def element_of(typed: Attribute | SSAValue) -> Element:
    """The element of a scalar, tensor, memref or vector, given as a type or a value."""
    ir_type = typed.type if isinstance(typed, SSAValue) else typed
    scalar = getattr(ir_type, "element_type", ir_type)
    if (element := _BY_TYPE.get(scalar)) is None:
        raise ShapewiseError(f"type {scalar} is not supported; floats are f32, f16, bf16 and f64")
    return element


def element_for(array: Array, name: str) -> Element:
    """The element that an array holds, whatever its byte order. A caller's float64 is refused."""
    if (element := _BY_DTYPE.get(array.dtype.name, F64)) is F64:
        raise ShapewiseError(
            f"argument '{name}' has dtype {array.dtype}, which is not supported; "
            "floats are float32, float16 and bfloat16"
        )
    return element


def computed_in(element: Element) -> Element:
    """Narrow floats are computed and summed in f32."""
    return F32 if element.is_float and element is not F64 else element


def stored_as(element: Element) -> Element:
    """What a load gives: booleans and 4-bit values come as bytes."""
    return U8 if element is BOOL else _BY_DTYPE[element.dtype_name]
