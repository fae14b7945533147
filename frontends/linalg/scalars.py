"""The ops of `arith` and `math` on whole tensors. Integers are signed unless an op says not."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from xdsl.dialects import builtin
from xdsl.ir import Attribute

from shapewise.dialects.elements import BOOL, F32, I64, INDEX, Element, element_of
from shapewise.graph import Size, Tensor
from shapewise.graph.pointwise import elementwise
from shapewise.linalg.idioms import divide, known_number, select


def element_for(ir_type: Attribute) -> Element:
    """There is no f64, so f32 takes its place."""
    scalar = getattr(ir_type, "element_type", ir_type)
    element = F32 if scalar == builtin.f64 else element_of(scalar)
    return I64 if element is INDEX else element


def _unsigned(x: Any) -> Any:
    return x.astype(f"u{x.dtype.itemsize}") if isinstance(x, Tensor) and x.element.kind == "signed" else x


def _signed(x: Any) -> Any:
    return -x.astype(np.int8) if isinstance(x, Tensor) and x.element is BOOL else x


def _truncated(a: Any, b: Any) -> Any:
    return np.where((a < 0) ^ (b < 0), -(abs(a) // abs(b)), abs(a) // abs(b))


def _power(x: Tensor, exponent: Any) -> Tensor:
    number = known_number(exponent)
    return x ** (exponent.astype(x.dtype) if number is None else number)


def _unless_nan(choose: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: np.where(np.isnan(a), b, np.where(np.isnan(b), a, choose(a, b)))


def _log1p(x: Any) -> Any:
    """The quotient undoes the rounding of 1 + x."""
    near = 1 + x
    return np.where(near == 1, x, np.log(near) * np.where(x < 1, x / (near - 1), 1))


def _is_equal(a: Any, b: Any) -> Any:
    """A reshape asks whether each size is -1, and must stay a matter of sizes."""
    return False if isinstance(a, Size) and isinstance(b, int) and b < 0 else np.equal(a, b)


def _each(names: str, function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return dict.fromkeys(names.split(), function)


SCALAR_OPS: dict[str, Callable[..., Any]] = {
    **_each("arith.addf arith.addi linalg.add", operator.add),
    **_each("arith.subf arith.subi linalg.sub", operator.sub),
    **_each("arith.mulf arith.muli linalg.mul", operator.mul),
    **_each("arith.maximumf arith.maxsi linalg.max", np.maximum),
    **_each("arith.minimumf arith.minsi linalg.min", np.minimum),
    **_each("arith.negf linalg.negf", operator.neg),
    **_each("arith.select linalg.select", select),
    **_each("arith.extf arith.truncf arith.trunci arith.fptosi linalg.copy", lambda x: x),
    **_each("arith.extsi arith.sitofp arith.index_cast", _signed),
    **_each("arith.extui arith.uitofp arith.index_castui", _unsigned),
    **_each("math.absf math.absi linalg.abs", abs),
    **_each("math.powf math.fpowi linalg.powf", _power),
    **_each("math.rsqrt linalg.rsqrt", lambda x: 1 / np.sqrt(x)),
    **_each("math.erf linalg.erf", lambda x: elementwise("erf", x)),
    **{
        f"{dialect}.{name}": getattr(np, name)
        for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "floor", "ceil")
        for dialect in ("math", "linalg")
    },
    "arith.divf": divide,
    "arith.divsi": _truncated,
    "arith.remsi": lambda a, b: a - _truncated(a, b) * b,
    "arith.floordivsi": operator.floordiv,
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "arith.maxnumf": _unless_nan(np.maximum),
    "arith.minnumf": _unless_nan(np.minimum),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "math.exp2": lambda x: np.exp(x * math.log(2)),
    "math.log2": lambda x: np.log(x) / math.log(2),
    "math.log1p": _log1p,
    "math.expm1": lambda x: np.where(abs(x) < 1, 2 * (half := np.tanh(x / 2)) / (1 - half), np.exp(x) - 1),
    "math.roundeven": np.rint,
    "math.fma": lambda a, b, c: a * b + c,
    "linalg.div": lambda a, b: divide(a, b) if a.element.is_float else _truncated(a, b),
    "linalg.square": np.square,
    "linalg.reciprocal": np.reciprocal,
}

_ORDERS: tuple[Callable[..., Any], ...] = (np.less, np.less_equal, np.greater, np.greater_equal)
_ORDERED: tuple[Any, ...] = (
    lambda a, b: np.less(a, b) & np.greater(a, b),
    *(np.equal, np.greater, np.greater_equal, np.less, np.less_equal),
    lambda a, b: np.less(a, b) | np.greater(a, b),
    lambda a, b: np.equal(a, a) & np.equal(b, b),
)
PREDICATES: dict[str, tuple[Any, ...]] = {
    "arith.cmpi": (
        *(_is_equal, np.not_equal, *_ORDERS),
        *(lambda a, b, order=order: order(_unsigned(a), _unsigned(b)) for order in _ORDERS),
    ),
    # ueq, ugt, uge, ult, ule, une, uno and true deny one, ole, olt, oge, ogt, oeq, ord and false.
    "arith.cmpf": (*_ORDERED, *(lambda a, b, n=n: ~_ORDERED[n](a, b) for n in (6, 5, 4, 3, 2, 1, 7, 0))),
}
"""By the number that MLIR gives each."""

REDUCTIONS: dict[str, tuple[Callable[..., Any], float]] = {
    **dict.fromkeys(("arith.addf", "arith.addi"), (np.sum, 0)),
    **dict.fromkeys(("arith.maximumf", "arith.maxsi"), (np.max, -math.inf)),
    **dict.fromkeys(("arith.minimumf", "arith.minsi"), (np.min, math.inf)),
    "arith.andi": (np.all, 1),
    "arith.ori": (np.any, 0),
    "arith.maxnumf": (
        lambda x, *rest, **more: np.max(np.where(np.isnan(x), -math.inf, x), *rest, **more),
        -math.inf,
    ),
    "arith.minnumf": (
        lambda x, *rest, **more: np.min(np.where(np.isnan(x), math.inf, x), *rest, **more),
        math.inf,
    ),
}
"""For the op that combines two values: how to reduce many, and the start that changes nothing."""
