"""Ops on single elements, with PyTorch's rules for types. Narrow floats are computed in f32."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import torch
from shapewise.dialects.elements import BOOL, F32
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Tensor, layers
from shapewise.graph.pointwise import elementwise
from shapewise.torch.compiler.nodes import fake
from shapewise.torch.compiler.translation import Rule, Translation, element_for

aten = torch.ops.aten


def _arithmetic(function: Callable[..., Any]) -> Rule:
    def rule(t: Translation, *operands: Any, **options: Any) -> Tensor:
        element = F32 if t.element.is_float else t.element
        # The others stay numbers, for the builder to simplify by.
        first, *others = (
            t.tensor(x, element) if at == 0 or not isinstance(x, int | float | None) else x
            for at, x in enumerate(operands)
        )
        return function(first, *others, **options)

    return rule


def _comparison(function: Callable[..., Any]) -> Rule:
    def rule(t: Translation, a: Any, b: Any) -> Tensor:
        kinds = (1 if isinstance(x, torch.SymInt) else x for x in map(fake, t.node.args))
        element = element_for(torch.result_type(*kinds))
        return function(t.tensor(a, element), t.tensor(b, element))

    return rule


def _scaled(x: Any, alpha: Any) -> Any:
    return x if isinstance(alpha, int | float) and alpha == 1 else x * alpha


def _by_a_positive_integer(function: Callable[..., Any], a: Tensor, b: Any) -> Tensor:
    """PyTorch raises on a divisor of 0, and a kernel cannot."""
    if a.element.is_float or not isinstance(b, int) or b <= 0:
        raise ShapewiseError("shapewise rounds only the quotient of integers by a positive constant")
    return function(a, b)


def _where(t: Translation, condition: Tensor, a: Any, b: Any) -> Any:
    return np.where(condition, t.tensor(a, t.element), t.tensor(b, t.element))


def _convert(t: Translation, x: Tensor, *dtype: Any, **options: Any) -> Tensor:
    return x


_ARITHMETIC: dict[tuple[Any, ...], Callable[..., Any]] = {
    (aten.add.Tensor, aten.add.Scalar): lambda a, b, alpha=1: a + _scaled(b, alpha),
    (aten.sub.Tensor, aten.sub.Scalar): lambda a, b, alpha=1: a - _scaled(b, alpha),
    (aten.rsub.Tensor, aten.rsub.Scalar): lambda a, b, alpha=1: b - _scaled(a, alpha),
    (aten.mul.Tensor, aten.mul.Scalar): operator.mul,
    (aten.div.Tensor, aten.div.Scalar): operator.truediv,
    (aten.floor_divide.default,): partial(_by_a_positive_integer, operator.floordiv),
    (aten.remainder.Scalar,): partial(_by_a_positive_integer, operator.mod),
    (aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar): operator.pow,
    (aten.maximum.default, aten.clamp_min.default): np.maximum,
    (aten.minimum.default, aten.clamp_max.default): np.minimum,
    (aten.clamp.default, aten.clamp.Tensor): lambda x, min=None, max=None: np.clip(x, min, max),
    (aten.bitwise_and.Tensor, aten.bitwise_and.Scalar): operator.and_,
    (aten.bitwise_or.Tensor, aten.bitwise_or.Scalar): operator.or_,
    (aten.bitwise_xor.Tensor, aten.bitwise_xor.Scalar): operator.xor,
    (aten.bitwise_not.default,): operator.invert,
    (aten.rsqrt.default,): lambda x: 1 / np.sqrt(x),
    (aten.erf.default,): partial(elementwise, "erf"),
    (aten.relu.default,): lambda x: np.maximum(x, 0),
    (aten.sigmoid.default,): lambda x: 1 / (1 + np.exp(-x)),
    (aten.silu.default,): layers.silu,
    (aten.gelu.default,): lambda x, approximate="none": layers.gelu(x, approximate == "tanh"),
    (aten.neg.default,): operator.neg,
}
_AS_IN_NUMPY = ("abs", "exp", "log", "tanh", "sqrt", "sin", "cos", "floor", "ceil", "round", "reciprocal")
_ARITHMETIC |= {(getattr(aten, name).default,): getattr(np, name) for name in _AS_IN_NUMPY}

RULES: dict[Any, Rule] = {
    **{op: _arithmetic(function) for ops, function in _ARITHMETIC.items() for op in ops},
    **{
        getattr(getattr(aten, name), overload): _comparison(getattr(operator, name))
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
        for overload in ("Tensor", "Scalar")
    },
    aten.logical_and.default: lambda t, a, b: np.logical_and(a, b),
    aten.logical_or.default: lambda t, a, b: np.logical_or(a, b),
    aten.logical_not.default: lambda t, x: ~x.astype(BOOL),
    aten.isnan.default: lambda t, x: np.isnan(x),
    aten.where.self: _where,
    aten._to_copy.default: _convert,
    aten.clone.default: _convert,
    aten.lift_fresh_copy.default: _convert,
    torch.ops.prims.convert_element_type.default: _convert,
    aten.copy.default: lambda t, x, source, non_blocking=False: np.broadcast_to(source, t.shape),
}
