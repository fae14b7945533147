"""NumPy's functions of single elements, with its rules for types. There is no f64: f32 takes its place."""

from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from shapewise.dialects.elements import BOOL, F32, I64, U8, U64, Array, Element
from shapewise.dialects.pointwise import FUNCTIONS, ElementwiseOp
from shapewise.graph.constants import element_named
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


@cache
def _promoted(a: Element, b: Element) -> Element:
    try:
        return a if a is b else element_named(np.promote_types(a.dtype, b.dtype))
    except TypeError:  # bf16 beside f16, for one
        return F32


def alike(*operands: Any, to_float: bool = False, as_scalars: bool = False) -> list[Tensor]:
    """The operands as tensors of their common type."""
    graph = graph_of(*operands)
    values = [x if is_weak(x) else tensor_in(graph, x) for x in operands]
    element = reduce(_promoted, [x.element for x in values if not is_weak(x)] or [BOOL])
    if not element.is_float and any(isinstance(x, float | Number) for x in values):
        element = F32
    elif element is BOOL and any(is_weak(x) and not isinstance(x, bool) for x in values):
        element = I64
    if to_float and not element.is_float:
        element = F32
    for size in values:
        if isinstance(size, Size) and _fits(graph, size, element) is False:
            raise graph.error(f"{graph.sizes.example(size)} does not fit in {element}")
    return [
        graph.literal(x, element, as_scalars)
        if isinstance(x, int | float)
        else astype(graph.constant(x), element)
        for x in values
    ]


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
    if kind in (*_COMPARISONS, "add", "sub") and (exact := _exactly(kind, *operands)) is not None:
        return exact
    return _rounding(kind, *operands)


def _rounding(kind: str, *operands: Any) -> Tensor:
    function = FUNCTIONS[kind]
    inputs = alike(*operands, to_float=all(e.is_float for e in function.takes), as_scalars=True)
    if inputs[0].element is BOOL and BOOL not in function.takes:
        if kind == "abs":
            return inputs[0]
        kind = _ON_BOOLEANS.get(kind, kind)
        inputs = [astype(x, U8) for x in inputs] if function.gives else inputs
    return inputs[0].graph.add(ElementwiseOp, *inputs, kind=kind, dtype=BOOL if function.gives else None)


def _exactly(kind: str, a: Any, b: Any) -> Tensor | None:
    """A sum or a comparison that the operands' common type here would get wrong; otherwise None."""
    graph = graph_of(a, b)
    types = [_numpy_type(graph, x) for x in (a, b)]
    if kind in _COMPARISONS and all(np.result_type(x).kind in "biu" for x in types):
        return _integers_compared(graph, kind, a, b)
    # Beside a traced float that has none, a remainder would be lost in that one's own rounding.
    floats = [x for x in (a, b) if isinstance(x, Tensor) and x.element.is_float]
    if all(map(is_weak, (a, b))) or (
        len(floats) == 2 and any(x.value not in graph.remainders for x in floats)
    ):
        return None
    try:
        if np.result_type(*types) != np.float64:
            return None
    except TypeError:  # bf16 has no common type with some
        return None
    # Large numbers that cancel, such as times, are the usual reason for float64. Two f32 hold 48 bits.
    is_sum = kind not in _COMPARISONS
    (x, x_rest), (y, y_rest) = (_in_two_parts(graph, value, 1e-6 if is_sum else 0) for value in (a, b))
    if not is_sum and x_rest is None and y_rest is None:
        return None
    rests = [0.0 if rest is None else rest for rest in (x_rest, y_rest)]
    if not is_sum:
        return where(_rounding("eq", x, y), _rounding(kind, *rests), _rounding(kind, x, y))
    result, lost = _with_error(kind, x, y)
    if x_rest is not None or y_rest is not None:
        result, more = _with_error("add", result, _rounding(kind, *rests))
        lost = _rounding("add", lost, more)
    graph.remainders[result.value] = where(_rounding("eq", lost, lost), lost, 0)
    return result


def _with_error(kind: str, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """A sum or a difference, and exactly what its rounding lost. If nothing needs that, it is dropped."""
    result, sub = _rounding(kind, x, y), partial(_rounding, "sub")
    from_y = sub(result, x)
    return result, _rounding("add", sub(x, sub(result, from_y)), sub(y if kind == "add" else -y, from_y))


def _numpy_type(graph: Any, x: Any) -> Any:
    """As `numpy.result_type` takes it."""
    if is_weak(x):
        return 0.0 if isinstance(x, float | Number) else 0
    if isinstance(x, Tensor):
        return np.float64 if x.value in graph.remainders else x.dtype
    return x.dtype if isinstance(x, np.ndarray | np.generic) else _checked_array(graph, x).dtype


def _checked_array(graph: Any, x: Any) -> Array:
    if isinstance(x, Weights) or hasattr(x, "_operands"):
        tensor_in(graph, x)
    with graph.located():
        return as_array(x, "operand")


def _in_two_parts(graph: Any, x: Any, negligible: float) -> tuple[Tensor, Tensor | None]:
    """The nearest f32, and what that leaves, if it may leave anything."""
    if not isinstance(x, Symbolic) and (is_weak(x) or _numpy_type(graph, x) == np.float64):
        with np.errstate(all="ignore"):
            exact = np.asarray(x, np.float64)
            rest = np.nan_to_num(exact - exact.astype(np.float32), posinf=0, neginf=0)
        return graph.constant(exact), graph.constant(rest) if (abs(rest) > negligible).any() else None
    near = astype(tensor := tensor_in(graph, x), F32)
    if tensor.element.is_float or tensor.element.bits <= 16:
        return near, graph.remainders.get(tensor.value)
    words = U64 if tensor.element is U64 else I64
    return near, astype(astype(astype(tensor, words) - astype(near, words), I64), F32)


def _integers_compared(graph: Any, kind: str, a: Any, b: Any) -> Tensor | None:
    """A number may lie outside its neighbour's type, and no type holds both int64 and uint64."""
    values = [x if is_weak(x) else tensor_in(graph, x) for x in (a, b)]
    elements = [x.element for x in values if not is_weak(x)]
    if len(elements) == 1 and not _fits(graph, a if is_weak(a) else b, elements[0]):
        values = [tensor_in(graph, x) for x in values]
    elif len(elements) < 2 or not _promoted(*elements).is_float:
        return None
    if not _promoted(values[0].element, values[1].element).is_float:
        return _rounding(kind, *values)
    signed = next(x for x in values if x.element is not U64)
    if_negative = _rounding(kind, *(x if x is signed else 0 for x in values))
    return where(signed < 0, if_negative, _rounding(kind, *(astype(x, U64) for x in values)))


@implements(np.astype)
def astype(x: Tensor, dtype: Any, copy: bool = True) -> Tensor:
    with x.graph.located():
        element = element_named(dtype)
    if element is F32 and dtype is not F32 and np.dtype(dtype) == np.float64:
        raise x.graph.error("a traced value cannot become float64; floats are f32, f16 and bf16")
    return x if element is x.element else x.graph.add(ElementwiseOp, x, kind="cast", dtype=element)


@implements(np.where)
def where(condition: Any, x: Any, y: Any) -> Tensor:
    graph = graph_of(condition, x, y)
    if graph_of(x, y) is None:  # two numbers, or captured arrays
        kinds = (v if is_weak(v) else _numpy_type(graph, v) for v in (x, y))
        element = element_named(np.result_type(*kinds))
        x = graph.literal(x, element, False) if is_weak(x) else graph.constant(x)
    x, y = alike(x, y, as_scalars=True)
    condition = astype(tensor_in(graph, condition), BOOL)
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
    base, exponent = alike(x, exponent, as_scalars=True)
    return base.graph.add(ElementwiseOp, base, exponent, kind="pow")


def _repeated_product(x: Tensor, count: int) -> Tensor:
    if count < 2:
        return x if count else x * 0 + 1
    half = _repeated_product(x * x, count // 2)
    return half * x if count % 2 else half


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Tensor:
    for kind, bound in (("max", a_min), ("max", min), ("min", a_max), ("min", max)):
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
        (x,) = alike(operand, to_float=True)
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


def _periodic(kind: str, angle: Any) -> Tensor:
    """A large integer is no f32, and the difference would be another angle."""
    if isinstance(angle, Size) or angle.element.is_float or angle.element.bits <= 16:
        return elementwise(kind, angle)
    near, rest = _in_two_parts(angle.graph, angle, 0)
    slope = np.cos(near) if kind == "sin" else -np.sin(near)
    return elementwise(kind, near) * elementwise("cos", rest) + slope * elementwise("sin", rest)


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
