"""Where NumPy's float64 is an f64, and where an f32 takes its place.

What NumPy computes in float64 from integers is f64, so that `times - times.mean()` cancels. But float64 is
also its default, in `x / np.sqrt(d)` and in `x + 0.5 * (i - j)`, and x's own f32 serves those as well.
"""

from typing import Any

import numpy as np
from xdsl.ir import Operation

from shapewise.dialects.elements import F32, F64, element_of
from shapewise.dialects.glue import IotaOp
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.rewriting import number_of
from shapewise.graph.tensor import Tensor

EXACT = 2**24
"""An f32 holds every integer up to this."""


def may_be_large(x: Tensor) -> bool:
    """Whether it comes from given integers that an f32 may not hold, as positions and counts do not."""
    seen, left = set(), [x.value]
    while left:
        value = left.pop()
        element = element_of(value)
        if value in seen or value in x.graph.small or element.bits <= 16 or element is F32:
            continue
        seen.add(value)
        if not isinstance(op := value.owner, Operation):
            return True
        if not element.is_float and abs(number_of(value) or 0) > EXACT:
            return True
        if not isinstance(op, IotaOp):
            left += op.operands
    x.graph.small |= seen
    return False


def needs_f64(x: Any, negligible: float) -> bool:
    """Beside an f32. A constant does if rounding would move it by more than `negligible`."""
    if not isinstance(x, np.ndarray):
        return isinstance(x, Tensor) and may_be_large(x)
    with np.errstate(all="ignore"):
        return bool((abs(x - x.astype(np.float32)) > negligible).any())


def narrowed(x: Any) -> Any:
    """An f32 for an f64. A product of small numbers loses nothing by being taken in f32 to begin with."""
    if not isinstance(x, Tensor) or x.element is not F64:
        return x
    if not x.ndim and (number := number_of(x.value)) is not None:
        return x.graph.literal(number, F32, as_scalar=False)
    kind, operands = "cast", [x]
    if isinstance(op := x.value.owner, ElementwiseOp):
        inputs = [x.graph.tensors[value] for value in op.inputs]
        if op.kind == "cast":
            operands = inputs
        elif op.kind in ("mul", "div") and not may_be_large(x):
            kind, operands = op.kind, list(map(narrowed, inputs))
    if kind == "cast" and operands[0].element is F32:
        return operands[0]
    return x.graph.add(ElementwiseOp, *operands, kind=kind, dtype=F32)
