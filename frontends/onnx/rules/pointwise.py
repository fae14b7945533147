"""Ops that compute each element from the elements at its place."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Size, Tensor
from shapewise.graph.layers import gelu
from shapewise.graph.pointwise import elementwise
from shapewise.onnx.graph import OnnxNode, dtype_of
from shapewise.onnx.translation import ModelTranslation, Rule, Value, has_symbols, is_integer, widened


def _pointwise(function: Callable[..., Value], on_sizes: Callable[..., Any] | None = None) -> Rule:
    """`on_sizes` does the same to Python's integers, and so to dynamic sizes."""

    def rule(t: ModelTranslation, node: OnnxNode, *given: Value) -> Value:
        if "axis" in node.attributes:
            raise ShapewiseError("broadcasting along an axis, from before opset 7, is not supported")
        operands = list(map(widened, given))
        if not any(isinstance(x, Tensor) for x in operands):
            if not any(map(has_symbols, operands)):
                return function(*operands)
            if on_sizes:
                return np.frompyfunc(lambda *sizes: _folded(t, on_sizes, sizes), len(operands), 1)(*operands)
        rank = max((x.ndim for x in operands if not _is_number(x)), default=0)
        # A lone number needs no axes that another operand has.
        tensors = [t.tensor(x.reshape(()) if _is_number(x) and x.ndim <= rank else x) for x in operands]
        if len(types := {str(x.dtype) for x in tensors[node.op == "Where" :]}) > 1:
            raise ShapewiseError(f"types differ: {' and '.join(sorted(types))}")
        return function(*tensors)

    return rule


def _is_number(x: Value) -> bool:
    return isinstance(x, np.ndarray) and x.size == 1


def _folded(t: ModelTranslation, function: Callable[..., Any], symbols: tuple[Any, ...]) -> Any:
    result = function(*map(t.builder.size, symbols))
    return result.symbol if isinstance(result, Size) else result


def _also_on_sizes(function: Callable[..., Any]) -> Rule:
    return _pointwise(function, function)


def truncated_quotient(a: Any, b: Any) -> Any:
    """Of integers or of sizes, rounded toward zero."""
    if isinstance(a, int | Size) and isinstance(b, int | Size):
        return a // b if (a < 0) == (b < 0) else -(-a // b)
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0))).astype(a.dtype)


def _mod(t: ModelTranslation, node: OnnxNode, a: Value, b: Value) -> Value:
    if not is_integer(a):
        raise ShapewiseError("floats are not supported, only integers")
    remainder = (
        (lambda a, b: a - truncated_quotient(a, b) * b) if node.attributes.get("fmod") else operator.mod
    )
    return _also_on_sizes(remainder)(t, node, a, b)


def _pow(t: ModelTranslation, node: OnnxNode, x: Value, exponent: Value) -> Value:
    if _is_number(exponent) and exponent.item() in (1, 2, 3) and exponent.ndim <= x.ndim:
        return reduce(operator.mul, [widened(x)] * int(exponent.item()))
    # Constants fold, so that a scale such as `size ** -0.5` stays a number.
    if all(isinstance(v, np.ndarray) and not has_symbols(v) for v in (x, exponent)):
        return np.power(x.astype(np.float64), exponent.astype(np.float64)).astype(widened(x).dtype)
    x, exponent = t.wide(x), t.wide(exponent)
    if is_integer(x):
        whole = exponent.astype(np.int64) if exponent.element.is_float else exponent
        power = _integer_power(x, whole)
        if not is_integer(exponent):
            power = np.where(
                exponent == np.floor(exponent), power, (x.astype(np.float32) ** exponent).astype(x.dtype)
            )
        return power
    if not is_integer(exponent):
        return x**exponent
    # A large integer loses its parity as a float.
    size = np.abs(x) ** exponent.astype(np.float32)
    return np.where((exponent % 2 == 1) & ((x < 0) | (1 / x < 0)), -size, size)


def _integer_power(x: Tensor, exponent: Tensor) -> Value:
    """By squaring. Only 0, 1 and -1 have powers past the 63rd, and for them the last bits tell all."""
    power, square = x * 0 + 1, x
    for bit in range(6):
        power, square = np.where(exponent // 2**bit % 2 == 1, power * square, power), square * square
    is_zero = ((x == 0) & (exponent > 0)) | ((x // 2 > 0) | (x < -1)) & (exponent < 0)
    return np.where(is_zero, 0, power)


def _cast(t: ModelTranslation, x: Value, dtype: np.dtype[Any]) -> Value:
    if has_symbols(x) and dtype == np.int64:
        return x
    # A matrix of bytes stays one, so that `sw-raise` can see it dequantized.
    if has_symbols(x) or (x.ndim > 1 and x.dtype in (np.int8, np.uint8) and dtype.kind not in "iub"):
        x = t.tensor(x)
    if (
        dtype.kind in "OSU"
        or dtype.name.startswith("float8")
        or (isinstance(x, Tensor) and dtype == np.float64)
    ):
        raise ShapewiseError(f"a cast to {dtype} is not supported")
    return x.astype(dtype, copy=False)


def _clip(t: ModelTranslation, node: OnnxNode, x: Value, low: Value = None, high: Value = None) -> Value:
    """A bound that is left out is the end of the type's finite range."""
    dtype, get = t.dtype(node.inputs[0]), node.attributes.get
    limits = np.iinfo(dtype) if is_integer(x) else ml_dtypes.finfo(dtype)
    for op, bound, name in (("Max", low, "min"), ("Min", high, "max")):
        x = RULES[op](
            t, node, x, np.array(get(name, getattr(limits, name)), dtype) if bound is None else bound
        )
    return x


def _constant(t: ModelTranslation, node: OnnxNode) -> Value:
    for kind, value in node.attributes.items():
        if kind.startswith(("value_float", "value_int")):
            return np.array(value, np.float32 if "float" in kind else np.int64)
        if kind == "value" and value.dtype != object:
            return value
    raise ShapewiseError("strings and sparse tensors are not supported")


RULES: dict[str, Rule] = {
    "Add": _also_on_sizes(operator.add),
    "Sub": _also_on_sizes(operator.sub),
    "Mul": _also_on_sizes(operator.mul),
    "Neg": _also_on_sizes(operator.neg),
    "Abs": _also_on_sizes(abs),
    "Sum": _also_on_sizes(lambda *terms: reduce(operator.add, terms)),
    "Div": _pointwise(lambda a, b: truncated_quotient(a, b) if is_integer(a) else a / b, truncated_quotient),
    "Mod": _mod,
    "Pow": _pow,
    "Max": _pointwise(lambda *operands: reduce(np.maximum, operands), lambda *sizes: max(sizes)),
    "Min": _pointwise(lambda *operands: reduce(np.minimum, operands), lambda *sizes: min(sizes)),
    "Clip": _clip,
    "Equal": _also_on_sizes(operator.eq),
    "Less": _also_on_sizes(operator.lt),
    "LessOrEqual": _also_on_sizes(operator.le),
    "Greater": _also_on_sizes(operator.gt),
    "GreaterOrEqual": _also_on_sizes(operator.ge),
    "And": _pointwise(operator.and_),
    "Or": _pointwise(operator.or_),
    "Xor": _pointwise(operator.xor),
    "Not": _pointwise(operator.invert),
    "IsNaN": _pointwise(np.isnan),
    "Where": _pointwise(np.where, lambda chosen, a, b: a if chosen else b),
    **{op: _pointwise(getattr(np, op.lower())) for op in ("Exp", "Log", "Tanh", "Sqrt", "Sin", "Cos")},
    **{op: _pointwise(getattr(np, op.lower())) for op in ("Floor", "Ceil", "Round", "Sign", "Reciprocal")},
    "Relu": _pointwise(lambda x: np.maximum(x, 0)),
    "Sigmoid": _pointwise(lambda x: 1 / (1 + np.exp(-x))),
    "Erf": lambda t, node, x: elementwise("erf", t.wide(x)),
    "Gelu": lambda t, node, x: gelu(t.wide(x), node.attributes.get("approximate") == b"tanh"),
    "Cast": lambda t, node, x: _cast(t, x, dtype_of(node.attributes["to"])),
    "CastLike": lambda t, node, x, like: _cast(t, x, t.dtype(node.inputs[1])),
    "Identity": lambda t, node, x: x,
    "Constant": _constant,
}
