"""Ops on single elements, with PyTorch's rules for types. Narrow floats are computed in f32."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import torch
from shapewise.dialects.elements import BOOL, F16, F32, Element
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Tensor, layers
from shapewise.graph.pointwise import elementwise
from shapewise.torch.compiler.nodes import fake, name_of
from shapewise.torch.compiler.translation import Rule, Translation, element_for, rounded

_KEEP_A_LONE_OPERAND = ("mul.Tensor", "mul.Scalar", "div.Tensor", "div.Scalar")


def _arithmetic(function: Callable[..., Any]) -> Rule:
    def rule(t: Translation, *operands: Any, **options: Any) -> Tensor:
        first, *others = (_operand(t, x, at) for at, x in enumerate(operands))
        return function(t.tensor(first, _computing_element(t)), *others, **options)

    return rule


def _computing_element(t: Translation) -> Element:
    return F32 if t.element.is_float else t.element


def _operand(t: Translation, x: Any, position: int) -> Any:
    """Rounded to the result's type, as PyTorch does first to all but a lone factor or divisor."""
    if x is None:
        return None
    is_lone = not isinstance(x, Tensor) or x.size == 1
    if position and is_lone and name_of(t.node.target) in _KEEP_A_LONE_OPERAND:
        return t.tensor(x, _computing_element(t))
    # A number stays one, for the builder to simplify by. But in f16, PyTorch takes no power for a root.
    if isinstance(x, int | float) and not (t.element is F16 and abs(x) == 0.5):
        return rounded(x, t.element)
    return t.tensor(x, t.element).astype(_computing_element(t))


def _comparison(function: Callable[..., Any]) -> Rule:
    def rule(t: Translation, a: Any, b: Any) -> Tensor:
        kinds = (1 if isinstance(x, torch.SymInt) else x for x in map(fake, t.node.args))
        element = element_for(torch.result_type(*kinds))
        return function(t.tensor(a, element), t.tensor(b, element))

    return rule


def _scaled(x: Any, alpha: Any) -> Any:
    return x if isinstance(alpha, int | float) and alpha == 1 else x * alpha


def _power(x: Tensor, exponent: Any) -> Any:
    """PyTorch takes a root for this exponent, which differs from a power at -0 and -inf."""
    return 1 / np.sqrt(x) if isinstance(exponent, float) and exponent == -0.5 else x**exponent


def _by_a_positive_integer(function: Callable[..., Any], a: Tensor, b: Any) -> Tensor:
    """PyTorch raises on a divisor of 0, and a kernel cannot."""
    if a.element.is_float or not isinstance(b, int) or b <= 0:
        raise ShapewiseError("shapewise rounds only the quotient of integers by a positive constant")
    return function(a, b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add.Tensor add.Scalar": lambda a, b, alpha=1: a + _scaled(b, alpha),
    "sub.Tensor sub.Scalar": lambda a, b, alpha=1: a - _scaled(b, alpha),
    "rsub.Tensor rsub.Scalar": lambda a, b, alpha=1: b - _scaled(a, alpha),
    "mul.Tensor mul.Scalar": operator.mul,
    "div.Tensor div.Scalar": operator.truediv,
    "floor_divide": partial(_by_a_positive_integer, operator.floordiv),
    "remainder.Scalar": partial(_by_a_positive_integer, operator.mod),
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": _power,
    "maximum clamp_min": np.maximum,
    "minimum clamp_max": np.minimum,
    "clamp clamp.Tensor": lambda x, min=None, max=None: np.clip(x, min, max),
    "bitwise_and.Tensor bitwise_and.Scalar": operator.and_,
    "bitwise_or.Tensor bitwise_or.Scalar": operator.or_,
    "bitwise_xor.Tensor bitwise_xor.Scalar": operator.xor,
    "bitwise_not": operator.invert,
    "neg": operator.neg,
    "sign": lambda x: np.where(np.isnan(x), 0, np.sign(x)),
    "trunc": lambda x: np.where(x < 0, np.ceil(x), np.floor(x)),
    "exp2": lambda x: 2**x,
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": partial(elementwise, "erf"),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": layers.silu,
    "gelu": lambda x, approximate="none": layers.gelu(x, approximate == "tanh"),
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "round", "reciprocal", "sqrt")},
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
}

RULES: dict[str, Rule] = {
    **{names: _arithmetic(function) for names, function in _ARITHMETIC.items()},
    **{
        f"{name}.Tensor {name}.Scalar": _comparison(getattr(operator, name))
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    },
    "logical_and": lambda t, a, b: np.logical_and(a, b),
    "logical_or": lambda t, a, b: np.logical_or(a, b),
    "logical_not": lambda t, x: ~x.astype(BOOL),
    "isnan": lambda t, x: np.isnan(x),
    "where.self": lambda t, chosen, a, b: np.where(chosen, t.tensor(a, t.element), t.tensor(b, t.element)),
    "clone _to_copy lift_fresh_copy prims.convert_element_type": lambda t, x, *dtype, **options: x,
    "copy": lambda t, x, source, non_blocking=False: np.broadcast_to(source, t.shape),
}
