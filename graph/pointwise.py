"""NumPy's functions of single elements, with its rules for types. There is no f64: f32 takes its place."""

from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np

from shapewise.dialects.elements import BOOL, F32, I64, U8, Element
from shapewise.dialects.pointwise import FUNCTIONS, ElementwiseOp
from shapewise.graph.constants import element_named
from shapewise.graph.tensor import RULES, Size, Tensor, graph_of, implements

_KINDS: dict[Any, str] = {
    **{np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "div"},
    **{np.floor_divide: "floordiv", np.remainder: "mod", np.maximum: "max", np.minimum: "min"},
    **{np.negative: "neg", np.absolute: "abs", np.fabs: "abs", np.sqrt: "sqrt", np.sin: "sin", np.cos: "cos"},
    **{np.exp: "exp", np.log: "log", np.tanh: "tanh", np.rint: "round"},
    **{np.equal: "eq", np.not_equal: "ne", np.less: "lt", np.less_equal: "le"},
    **{np.greater: "gt", np.greater_equal: "ge", np.invert: "not"},
    **{np.bitwise_and: "and", np.bitwise_or: "or", np.bitwise_xor: "xor"},
}
_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def _is_weak(value: Any) -> bool:
    """A Python number takes the type of the arrays beside it."""
    return isinstance(value, int | float | Size)


@cache
def _promoted(a: Element, b: Element) -> Element:
    try:
        return a if a is b else element_named(np.promote_types(a.dtype, b.dtype))
    except TypeError:  # bf16 beside f16, for one
        return F32


def alike(*operands: Any, to_float: bool = False, as_scalars: bool = False) -> list[Tensor]:
    """The operands as tensors of their common type."""
    graph = graph_of(*operands)
    values = [x if _is_weak(x) else tensor_in(graph, x) for x in operands]
    element = reduce(_promoted, [x.element for x in values if not _is_weak(x)] or [BOOL])
    if not element.is_float and any(isinstance(x, float) for x in values):
        element = F32
    elif element is BOOL and any(_is_weak(x) and not isinstance(x, bool) for x in values):
        element = I64
    if to_float and not element.is_float:
        element = F32
    return [
        graph.literal(x, element, as_scalars)
        if isinstance(x, int | float)
        else astype(graph.constant(x), element)
        for x in values
    ]


def tensor_in(graph: Any, value: Any) -> Tensor:
    if not isinstance(tensor := graph.constant(value), Tensor):
        raise graph.error("packed weights are no array; multiply by them with qmatmul or grouped_matmul")
    return tensor


def elementwise(kind: str, *operands: Any) -> Tensor:
    """Any kind of `sw.elementwise` but `where` and `cast`."""
    function = FUNCTIONS[kind]
    inputs = alike(*operands, to_float=all(e.is_float for e in function.takes), as_scalars=True)
    if inputs[0].element is BOOL and BOOL not in function.takes:
        kind = _ON_BOOLEANS.get(kind, kind)
        inputs = [astype(x, U8) for x in inputs] if function.gives else inputs
    return inputs[0].graph.add(ElementwiseOp, *inputs, kind=kind, dtype=BOOL if function.gives else None)


@implements(np.astype)
def astype(x: Tensor, dtype: Any, copy: bool = True) -> Tensor:
    with x.graph.located():
        element = element_named(dtype)
    return x if element is x.element else x.graph.add(ElementwiseOp, x, kind="cast", dtype=element)


@implements(np.where)
def where(condition: Any, x: Any, y: Any) -> Tensor:
    graph = graph_of(condition, x, y)
    if graph_of(x, y) is None:  # two numbers, or captured arrays
        kinds = (np.asarray(v).dtype if not _is_weak(v) else v for v in (x, y))
        element = element_named(np.result_type(*kinds))
        x = graph.literal(x, element, False) if _is_weak(x) else graph.constant(x)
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
        if exponent in (0.5, -0.5, -1):
            root = x if exponent == -1 else elementwise("sqrt", x)
            return root if exponent > 0 else 1 / root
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


@implements(np.sign)
def _sign(operand: Any) -> Tensor:
    (x,) = alike(operand)
    if x.element is BOOL:
        raise x.graph.error("booleans have no sign")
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
    np.positive: lambda x: x,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: astype(1 / x, x.dtype),
    np.isnan: lambda x: np.not_equal(x, x),
}
