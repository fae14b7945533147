"""Reading `arith.constant` as an array."""

import numpy as np
from xdsl.dialects.arith import ConstantOp
from xdsl.dialects.builtin import DenseIntOrFPElementsAttr, FloatAttr, IntegerAttr
from xdsl.ir import Operation, OpResult, SSAValue

from shapewise.dialects.elements import BOOL, Array, element_of
from shapewise.dialects.errors import error_at
from shapewise.dialects.sizes import shape_of


def is_constant(op: Operation) -> bool:
    return isinstance(op, ConstantOp)


def constant_array(value: SSAValue) -> Array | None:
    """The contents of a constant in its element's dtype (0-d for a scalar); None for other values."""
    if not isinstance(value, OpResult) or not is_constant(value.op):
        return None
    attribute, element = value.op.properties["value"], element_of(value)
    if isinstance(attribute, FloatAttr | IntegerAttr):
        return np.array(attribute.value.data).astype(element.dtype)
    if not isinstance(attribute, DenseIntOrFPElementsAttr):
        raise error_at(value.op, "only scalars and dense<...> are supported; pass weights as arguments")
    stored = np.frombuffer(attribute.data.data, np.uint8 if element is BOOL else element.dtype)
    return (stored != 0 if element is BOOL else stored).reshape(shape_of(value.type))
