"""NumPy's functions of single elements, with its rules for types."""

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from shapewise.dialects.elements import BOOL, F32, F64, FLOATS, I64, U8, U64, Element
from shapewise.dialects.pointwise import FUNCTIONS, ElementwiseOp
from shapewise.graph.bands import unless_banded
from shapewise.graph.constants import element_named
from shapewise.graph.precision import EXACT, narrowed, needs_f64
from shapewise.graph.tensor import (
    RULES,
    Number,
    Size,
    Symbolic,
    Tensor,
    Weights,
    graph_of,
    implements,
    is_weak,
)
from shapewise.runtime.arguments import as_array

_KINDS: dict[Any, str] = {
    **{np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "div"},
    **{np.floor_divide: "floordiv", np.remainder: "mod", np.maximum: "max", np.minimum: "min"},
    **{np.negative: "neg", np.absolute: "abs", np.sqrt: "sqrt"},
    **{np.exp: "exp", np.log: "log", np.tanh: "tanh", np.rint: "round"},
    **{np.equal: "eq", np.not_equal: "ne", np.less: "lt", np.less_equal: "le"},
    **{np.greater: "gt", np.greater_equal: "ge", np.invert: "not"},
    **{np.bitwise_and: "and", np.bitwise_or: "or", np.bitwise_xor: "xor"},
}
_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_TURN = (6.28125, 0.0019359588623046875, -6.51925802230835e-07, 2.430840202602477e-10)
"""2 pi, in parts whose multiples are exact but for the last."""
_NEGLIGIBLE = {"add": 1e-6, "sub": 1e-6, **dict.fromkeys(_COMPARISONS, 0.0)}
"""How far a float64 constant may be moved, to suit an f32 beside it."""


@cache
def _promoted(a: Element, b: Element) -> Element:
    try:
        return a if a is b else element_named(np.promote_types(a.dtype, b.dtype))
    except TypeError:  # bf16 beside f16, for one
        return F32


def alike(
    *operands: Any, to_float: bool = False, as_scalars: bool = False, negligible: float | None = math.inf
) -> list[Tensor]:
    """The operands as tensors of their common type. `negligible` is for `needs_f64`; None rules f64 out."""
    graph = graph_of(*operands)
    values = [x if is_weak(x) else _tensor_or_array(graph, x) for x in operands]
    with graph.located():
        elements = [element_named(x.dtype) for x in values if not is_weak(x)]
    element = reduce(_promoted, elements or [BOOL])
    if not element.is_float and (to_float or any(isinstance(x, float | Number) for x in values)):
        element = F32 if element is BOOL else F64
    elif element is BOOL and any(is_weak(x) and not isinstance(x, bool) for x in values):
        element = I64
    if element is F64 and (negligible is None or not _stays_f64(values, negligible)):
        element = F32
    for size in values:
        if isinstance(size, Size) and _fits(graph, size, element) is False:
            raise graph.error(f"{graph.sizes.example(size)} does not fit in {element}")
    return [
        graph.literal(x, element, as_scalars) if isinstance(x, int | float) else converted(graph, x, element)
        for x in values
    ]


def _stays_f64(values: list[Any], negligible: float) -> bool:
    narrow = [x for x in values if isinstance(x, Tensor) and x.element in FLOATS and not is_weak(x)]
    return not narrow or any(needs_f64(x, negligible) for x in values)


def _tensor_or_array(graph: Any, x: Any) -> Any:
    """A float64 array is not bound until its neighbours have shown how wide it must be."""
    if isinstance(x, Symbolic | Weights) or hasattr(x, "_operands"):
        return tensor_in(graph, x)
    with graph.located():
        array = x if isinstance(x, np.ndarray) else as_array(x, "operand")
    if array.dtype.name == "float64":
        return np.asarray(array)
    tensor = tensor_in(graph, unless_banded(graph, array))
    if type(array) is np.ndarray and array.dtype.kind in "iu" and (abs(array) <= EXACT).all():
        graph.small.add(tensor.value)
    return tensor


def converted(graph: Any, x: Any, dtype: Any) -> Tensor:
    """A tensor or an array in that type, rounded once."""
    with graph.located():
        element = element_named(dtype)
    tensor = tensor_in(graph, graph.constant(unless_banded(graph, x, element), wide=element is F64))
    if isinstance(x, np.ndarray) and x.dtype == np.float64:
        graph.small.add(tensor.value)
    return astype(narrowed(tensor) if element is F32 else tensor, element)


def _fits(graph: Any, number: Any, element: Element) -> bool | None:
    """Whether an int or a size is a value of that type; None if only a call could tell."""
    if element.is_float or (element.limits == I64.limits and isinstance(number, Size)):
        return True
    low, high = element.limits
    return graph.sizes.at_least(number, low) and graph.sizes.at_least(
        min(high, 2**62) if isinstance(number, Size) else high, number
    )


def tensor_in(graph: Any, value: Any) -> Tensor:
    if not isinstance(tensor := graph.constant(value), Tensor):
        raise graph.error("packed weights are no array; multiply by them with qmatmul or grouped_matmul")
    return tensor


def elementwise(kind: str, *operands: Any) -> Tensor:
    """Any kind of `sw.elementwise` but `where` and `cast`."""
    if kind in _COMPARISONS and (exact := _integers_compared(kind, *operands)) is not None:
        return exact
    return _in_common_type(kind, *operands)


def _in_common_type(kind: str, *operands: Any) -> Tensor:
    function = FUNCTIONS[kind]
    to_float = all(element.is_float for element in function.takes)
    negligible = _NEGLIGIBLE.get(kind, math.inf) if F64 in function.takes or not to_float else None
    inputs = alike(*operands, to_float=to_float, as_scalars=True, negligible=negligible)
    if inputs[0].element is BOOL and BOOL not in function.takes:
        if kind == "abs":
            return inputs[0]
        kind = _ON_BOOLEANS.get(kind, kind)
        inputs = [astype(x, U8) for x in inputs] if function.gives else inputs
    return inputs[0].graph.add(ElementwiseOp, *inputs, kind=kind, dtype=BOOL if function.gives else None)


def _integers_compared(kind: str, a: Any, b: Any) -> Tensor | None:
    """A number may lie outside its neighbour's type, and no type holds both int64 and uint64."""
    graph = graph_of(a, b)
    values = [x if is_weak(x) else _tensor_or_array(graph, x) for x in (a, b)]
    if not all(
        isinstance(x, int | Size) or (isinstance(x, Tensor) and not x.element.is_float) for x in values
    ):
        return None
    elements = [x.element for x in values if not is_weak(x)]
    if len(elements) == 1 and not _fits(graph, a if is_weak(a) else b, elements[0]):
        values = [tensor_in(graph, x) for x in values]
    elif len(elements) < 2 or not _promoted(*elements).is_float:
        return None
    if not _promoted(values[0].element, values[1].element).is_float:
        return _in_common_type(kind, *values)
    signed = next(x for x in values if x.element is not U64)
    if_negative = _in_common_type(kind, *(x if x is signed else 0 for x in values))
    return where(signed < 0, if_negative, _in_common_type(kind, *(astype(x, U64) for x in values)))


@implements(np.astype)
def astype(x: Tensor, dtype: Any, copy: bool = True) -> Tensor:
    with x.graph.located():
        element = element_named(dtype)
    return x if element is x.element else x.graph.add(ElementwiseOp, x, kind="cast", dtype=element)


@implements(np.where)
def where(condition: Any, x: Any, y: Any) -> Tensor:
    graph = graph_of(condition, x, y)
    if graph_of(x, y) is None:  # two numbers, or captured arrays
        kinds = (v if is_weak(v) else _tensor_or_array(graph, v).dtype for v in (x, y))
        element = element_named(np.result_type(*kinds))
        if element is F64 and not any(
            needs_f64(np.asarray(v, float).clip(-(2**62), 2**62), 1e-6) for v in (x, y)
        ):
            element = F32  # as for a mask of 0 and -1e30
        x = graph.literal(x, element, False) if is_weak(x) else converted(graph, x, element)
    x, y = alike(x, y, as_scalars=True)
    condition = astype(tensor_in(graph, unless_banded(graph, condition, BOOL)), BOOL)
    return graph.add(ElementwiseOp, condition, x, y, kind="where", dtype=x.element)


@implements(np.power)
def power(x: Any, exponent: Any) -> Tensor:
    """Small constant exponents become products and roots, which are exact and faster."""
    if isinstance(exponent, np.generic):
        x, exponent = alike(x, exponent)[0], exponent.item()
    if isinstance(exponent, int | float):
        x = alike(x, exponent)[0]
        if not x.element.is_float and exponent < 0:
            raise x.graph.error("integers cannot be raised to a negative power")
        if exponent == 0.5:
            return elementwise("sqrt", x)
        if exponent == -0.5:  # unlike a root, this power of -0 or -inf is positive
            return 1 / abs(elementwise("sqrt", where(x == -np.inf, np.inf, x)))
        if exponent == -1:
            return 1 / x
        if exponent in (1, 2, 3, 4) or not x.element.is_float:
            return _repeated_product(x, int(exponent))
    base, exponent = alike(x, exponent, as_scalars=True, negligible=None)
    return base.graph.add(ElementwiseOp, base, exponent, kind="pow")


def _repeated_product(x: Tensor, count: int) -> Tensor:
    if count < 2:
        return x if count else x * 0 + 1
    half = _repeated_product(x * x, count // 2)
    return half * x if count % 2 else half


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    for kind, bound in (("max", a_min), ("max", min), ("min", a_max), ("min", max)):
        if type(bound) is int and isinstance(a, Tensor) and a.element.kind in ("signed", "unsigned"):
            low, high = a.element.limits
            bound = None if (bound < low if kind == "max" else bound > high) else bound
        a = a if bound is None else elementwise(kind, a, bound)
    return a


@implements(np.round, np.around)
def _round(a: Tensor) -> Tensor:
    return elementwise("round", a) if a.element.is_float else a


def _rounded(is_past: Callable[..., Any], step: int, x: Any) -> Tensor:
    nearest = _round(x := graph_of(x).constant(x))
    return where(is_past(nearest, x), nearest + step, nearest) if x.element.is_float else x


def _in_f32(function: Callable[[Tensor], Tensor]) -> Callable[[Any], Tensor]:
    """A function of several steps, whose result is rounded once."""

    def rule(operand: Any) -> Tensor:
        (x,) = alike(operand, to_float=True, negligible=None)
        return astype(function(astype(x, F32)), x.element)

    return rule


@implements(np.log1p)
@_in_f32
def _log1p(x: Tensor) -> Tensor:
    """The quotient makes up for the rounding of 1 + x."""
    near = 1 + x
    return where((near == 1) | (near == np.inf), x, np.log(near) * (x / (near - 1)))


@implements(np.expm1)
@_in_f32
def _expm1(x: Tensor) -> Tensor:
    """In a form that does not cancel near 0."""
    return np.tanh(x * 0.5) * (np.exp(x) + 1)


def _periodic(kind: str, operand: Any) -> Tensor:
    """Whole turns are taken off an f64, since the nearest f32 would be another angle."""
    (angle,) = alike(operand, to_float=True)
    if angle.element is F64:
        turns = np.rint(angle * (1 / math.tau))
        angle = reduce(lambda rest, part: rest - turns * part, _TURN, angle)
    return elementwise(kind, angle)


def _positive(operand: Any) -> Tensor:
    (x,) = alike(operand)
    if x.element is BOOL:
        raise x.graph.error("booleans have no sign")
    return x


@implements(np.sign)
def _sign(operand: Any) -> Tensor:
    x = _positive(operand)
    signs = astype(x > 0, x.element) - astype(x < 0, x.element)
    return where(x != x, x, signs) if x.element.is_float else signs


def _logical(kind: str, *operands: Any) -> Tensor:
    graph = graph_of(*operands)
    return elementwise(kind, *(astype(tensor_in(graph, x), BOOL) for x in operands))


RULES |= {ufunc: partial(elementwise, kind) for ufunc, kind in _KINDS.items()}
RULES |= {getattr(np, f"logical_{kind}"): partial(_logical, kind) for kind in ("and", "or", "xor", "not")}
RULES |= {
    np.floor: partial(_rounded, np.greater, -1),
    np.ceil: partial(_rounded, np.less, 1),
    np.positive: _positive,
    np.fabs: lambda x: abs(*alike(x, to_float=True)),
    np.sin: partial(_periodic, "sin"),
    np.cos: partial(_periodic, "cos"),
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: astype(1 / x, x.dtype),
    np.isnan: lambda x: np.not_equal(x, x),
}
