"""Ops that compute each element from the elements at its place."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.graph.layers import gelu
from shapewise.graph.pointwise import elementwise
from shapewise.onnx.graph import Node, dtype_of
from shapewise.onnx.rules.spellings import plainer_where
from shapewise.onnx.sizes import OpenSizes
from shapewise.onnx.translation import Rule, Tensor, Translation, Value, has_symbols, is_integer


def _pointwise(function: Callable[..., Value], on_sizes: Callable[..., Any] | None = None) -> Rule:
    """`on_sizes` does the same to symbolic sizes, one at a time."""

    def rule(t: Translation, node: Node, *operands: Value) -> Value:
        if "axis" in node.attributes:
            raise ShapewiseError("broadcasting along an axis, from before opset 7, is not supported")
        if not any(isinstance(x, Tensor) for x in operands):
            if not any(map(has_symbols, operands)):
                return function(*operands)
            if on_sizes:
                return np.frompyfunc(lambda *sizes: on_sizes(t.sizes, *sizes), len(operands), 1)(*operands)
        t.sizes.meet(x.shape for x in operands)
        rank = max((x.ndim for x in operands if x.size != 1), default=0)
        # A lone number needs no axes that another operand has.
        tensors = [t.tensor(x.reshape(()) if x.size == 1 and x.ndim <= rank else x) for x in operands]
        if len(types := {str(x.dtype) for x in tensors[node.op == "Where" :]}) > 1:
            raise ShapewiseError(f"types differ: {' and '.join(sorted(types))}")
        return function(*tensors)

    return rule


def _arithmetic(function: Callable[..., Any]) -> Rule:
    return _pointwise(function, lambda sizes, *operands: function(*operands))


def _comparison(test: Callable[[Any, Any], Any]) -> Rule:
    return _pointwise(test, lambda sizes, a, b: sizes.holds(test, a, b))


def _extreme(function: Callable[[Any, Any], Any], beats: Callable[[Any, Any], Any]) -> Rule:
    return _pointwise(
        lambda *operands: reduce(function, operands),
        lambda sizes, *operands: reduce(lambda a, b: b if sizes.holds(beats, b, a) else a, operands),
    )


def _divide(a: Value, b: Value) -> Value:
    if not is_integer(a):
        return a / b
    # Integers round toward zero.
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0))).astype(a.dtype)


def _divide_sizes(sizes: OpenSizes, a: Any, b: Any) -> Any:
    if sizes.less(a, 0) or sizes.less(b, 1):
        sizes.fix_all()
    return sizes.quotient(a, b)


def _mod(t: Translation, node: Node, a: Value, b: Value) -> Value:
    if has_symbols(a) or has_symbols(b):
        t.sizes.fix_all()
    if not is_integer(a):
        raise ShapewiseError("floats are not supported, only integers")
    return _pointwise(lambda a, b: a - _divide(a, b) * b if node.attributes.get("fmod") else a % b)(
        t, node, a, b
    )


def _pow(t: Translation, node: Node, x: Value, exponent: Value) -> Value:
    if t.number(node.inputs[1]) in (1, 2, 3) and exponent.ndim <= x.ndim:
        return reduce(operator.mul, [x] * int(exponent.item()))
    if is_integer(x):
        raise ShapewiseError("an integer can only be raised to a constant 1, 2 or 3")
    return _pointwise(operator.pow)(t, node, x, _cast(t, exponent, x.dtype))


def _cast(t: Translation, x: Value, dtype: np.dtype[Any]) -> Value:
    if has_symbols(x) and dtype == np.int64:
        return x
    x = t.tensor(x) if has_symbols(x) else x
    if (
        dtype.kind in "OSU"
        or dtype.name.startswith("float8")
        or (isinstance(x, Tensor) and dtype == np.float64)
    ):
        raise ShapewiseError(f"a cast to {dtype} is not supported")
    return x if x.dtype == dtype else x.astype(dtype)


def _clip(t: Translation, node: Node, x: Value, low: Value = None, high: Value = None) -> Value:
    for op, bound in (("Max", node.attributes.get("min", low)), ("Min", node.attributes.get("max", high))):
        if bound is not None:
            x = RULES[op](t, node, x, np.array(bound, x.dtype) if isinstance(bound, float) else bound)
    return x


def _where(t: Translation, node: Node, *operands: Value) -> Value:
    if (plainer := plainer_where(t, node)) is not None:
        return plainer
    return _pointwise(np.where, lambda sizes, chosen, a, b: a if chosen else b)(t, node, *operands)


def _gelu(t: Translation, node: Node, x: Value) -> Value:
    return gelu(t.tensor(x), approximate=node.attributes.get("approximate") == b"tanh")


RULES: dict[str, Rule] = {
    "Add": _arithmetic(operator.add),
    "Sub": _arithmetic(operator.sub),
    "Mul": _arithmetic(operator.mul),
    "Neg": _arithmetic(operator.neg),
    "Sum": _arithmetic(lambda *terms: reduce(operator.add, terms)),
    "Div": _pointwise(_divide, _divide_sizes),
    "Mod": _mod,
    "Pow": _pow,
    "Max": _extreme(np.maximum, operator.gt),
    "Min": _extreme(np.minimum, operator.lt),
    "Clip": _clip,
    "Equal": _comparison(operator.eq),
    "Less": _comparison(operator.lt),
    "LessOrEqual": _comparison(operator.le),
    "Greater": _comparison(operator.gt),
    "GreaterOrEqual": _comparison(operator.ge),
    "And": _pointwise(operator.and_),
    "Or": _pointwise(operator.or_),
    "Xor": _pointwise(operator.xor),
    "Not": _pointwise(operator.invert),
    "IsNaN": _pointwise(lambda x: x != x),
    "Where": _where,
    "Abs": _pointwise(np.abs),
    "Exp": _pointwise(np.exp),
    "Log": _pointwise(np.log),
    "Tanh": _pointwise(np.tanh),
    "Sqrt": _pointwise(np.sqrt),
    "Sin": _pointwise(np.sin),
    "Cos": _pointwise(np.cos),
    "Round": _pointwise(np.rint),
    "Floor": _pointwise(np.floor),
    "Ceil": _pointwise(np.ceil),
    "Reciprocal": _pointwise(lambda x: 1 / x),
    "Relu": _pointwise(lambda x: np.maximum(x, 0)),
    "Sigmoid": _pointwise(lambda x: 1 / (1 + np.exp(-x))),
    "Erf": lambda t, node, x: elementwise("erf", t.tensor(x)),
    "Gelu": _gelu,
    "Cast": lambda t, node, x: _cast(t, x, dtype_of(node.attributes["to"])),
    "CastLike": lambda t, node, x, like: _cast(t, x, np.dtype(np.int64) if has_symbols(like) else like.dtype),
    "Identity": lambda t, node, x: x,
}
