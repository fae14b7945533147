"""Hexadecimal constants of integers narrower than a byte, which MLIR and xDSL lay out differently.

MLIR packs i1 eight to a byte, and keeps an i4 in the low bits of one. xDSL gives every value a byte of
its own, sign-extended.
"""

import numpy as np
from xdsl.dialects.builtin import IntegerType, Signedness
from xdsl.ir import Attribute


def from_mlir(data: bytes, element: Attribute, count: int) -> bytes:
    """xDSL's bytes for the `count` values, or for the one value of a splat."""
    if not isinstance(element, IntegerType) or not 0 < element.bitwidth < 8:
        return data
    values, spare = np.frombuffer(data, np.uint8), 8 - element.bitwidth
    if element.bitwidth == 1:
        is_packed = len(data) == -(-count // 8)
        values = np.unpackbits(values, count=count, bitorder="little") if is_packed else np.sign(values)
    is_unsigned = element.signedness.data == Signedness.UNSIGNED
    return ((values << spare).view(np.uint8 if is_unsigned else np.int8) >> spare).tobytes()


def to_mlir(data: bytes, element: Attribute) -> bytes:
    if not isinstance(element, IntegerType) or not 0 < element.bitwidth < 8:
        return data
    values = np.frombuffer(data, np.uint8) & (1 << element.bitwidth) - 1
    return (np.packbits(values, bitorder="little") if element.bitwidth == 1 else values).tobytes()
