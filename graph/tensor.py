"""What traced code holds in place of arrays, dynamic sizes and packed weights.

Operators and methods all lead to NumPy's functions, and those to the rules that the other modules
of this package register with `implements`.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Integral
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from xdsl.ir import SSAValue

from shapewise.dialects.elements import Element, element_of
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Dim, Shape
from shapewise.dialects.symbols import Symbol, exact_quotient

F = TypeVar("F", bound=Callable[..., Any])
RULES: dict[Any, Callable[..., Any]] = {}
_PYTHONS = (np.add, np.subtract, np.multiply, np.divide, np.power, np.negative, np.absolute)
"""What the operators of Python's floats stand for."""
_signature = cache(inspect.signature)


def implements(*functions: Any) -> Callable[[F], F]:
    """The rule for these NumPy functions. It takes their arguments, or some of them."""

    def register(rule: F) -> F:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


class NoAttribute(ShapewiseError, AttributeError):
    """`hasattr` expects the one, and a user the other."""


def _refusal(message: str) -> Any:
    def refuse(self: Symbolic, *arguments: Any, **options: Any) -> NoReturn:
        raise self.graph.error(message)

    return refuse


class Symbolic(NDArrayOperatorsMixin):
    """Something whose value is not known until the call."""

    graph: Any

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" and getattr(ufunc, method) in RULES:
            return self.__array_function__(getattr(ufunc, method), (), inputs, options)
        if method != "__call__" or options or ufunc not in RULES:
            name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
            given = f" with {', '.join(options)}=" if options else ""
            raise self.graph.error(f"numpy.{name}{given} cannot be traced")
        result = self.graph.apply(ufunc, inputs, {})
        return (
            Number(self.graph, result.value, ())
            if ufunc in _PYTHONS and all(map(is_weak, inputs)) and result.element.is_float
            else result
        )

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        name = f"{function.__module__ or 'numpy'}.{function.__name__}"
        if (rule := RULES.get(function)) is None:
            raise self.graph.error(f"{name} cannot be traced")
        if "like" in _signature(rule).parameters:
            options = {key: value for key, value in options.items() if key != "device"} | {"like": self}
        try:
            _signature(rule).bind(*arguments, **options)
        except TypeError as error:
            raise self.graph.error(f"{name} cannot be traced with these arguments: {error}") from None
        if not arguments:  # an array that is given by name may still get a view
            options = dict(options)
            arguments = (options.pop(next(iter(_signature(rule).parameters))),)
        return self.graph.apply(function, arguments, options)

    def _new_value(self, other: Any) -> Any:
        """`x += y` rebinds x, as it does for a number."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = _new_value
    __ipow__ = __imatmul__ = __iand__ = __ior__ = __ixor__ = _new_value
    __bool__ = _refusal("a traced value has no truth value until the call; use numpy.where")


def _method(function: Any) -> Any:
    return lambda self, *arguments, **options: self.__array_function__(
        function, (), (self, *arguments), options
    )


class Tensor(Symbolic):
    """A value of a graph. It behaves like a NumPy array that cannot be changed."""

    def __init__(self, graph: Any, value: SSAValue, shape: Shape) -> None:
        self.graph, self.value, self.shape = graph, value, shape
        self.element: Element = element_of(value)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.element.dtype

    @property
    def symbols(self) -> Shape:
        """The shape, to compare without a guard."""
        return tuple(map(symbol_of, self.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    T = property(lambda self: self.transpose())
    mT = property(lambda self: self.swapaxes(-1, -2))

    def reshape(self, *shape: Any, **options: Any) -> Tensor:
        return _method(np.reshape)(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Tensor:
        return self.graph.apply(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def copy(self, order: str = "C") -> Tensor:
        return self.graph.apply(np.copy, (self,), {"order": order})

    def flatten(self, order: str = "C") -> Tensor:
        return self.ravel(order).copy()

    astype, swapaxes, squeeze, repeat = map(_method, (np.astype, np.swapaxes, np.squeeze, np.repeat))
    ravel, take, dot, diagonal, trace = map(_method, (np.ravel, np.take, np.dot, np.diagonal, np.trace))
    sum, mean, var, std, clip, round = map(_method, (np.sum, np.mean, np.var, np.std, np.clip, np.round))
    max, min, argmax, any, all = map(_method, (np.max, np.min, np.argmax, np.any, np.all))
    argmin, argsort, prod = map(_method, (np.argmin, np.argsort, np.prod))
    cumsum, cumprod = map(_method, (np.cumsum, np.cumprod))

    def __getitem__(self, index: Any) -> Tensor:
        return self.graph.apply(operator.getitem, (self, index), {})

    def __len__(self) -> int:
        if not self.shape or isinstance(self.shape[0], Size):
            raise self.graph.error(f"len() and loops need a static first axis, but the shape is {self.shape}")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        raise NoAttribute(*self.graph.error(f".{name} cannot be traced").args)

    def __repr__(self) -> str:
        return f"Tensor({list(self.shape)}, {self.element})"

    __setitem__ = _refusal("a traced array cannot be assigned to; use numpy.where or numpy.concatenate")
    __int__ = __float__ = __index__ = _refusal("a traced value is no Python number until the call")
    __array__ = _refusal(
        "a traced value cannot become a NumPy array; to store it in a new one, make that with like=x, as in "
        "numpy.zeros(shape, like=x); to index one with it, write numpy.asarray(table, like=ids)[ids]"
    )


class Number(Tensor):
    """A float that Python would compute from sizes, such as `n ** -0.5`."""


def is_weak(value: Any) -> bool:
    """A Python number takes the type of the arrays beside it."""
    return isinstance(value, int | float | Size | Number) and not isinstance(value, np.generic)


_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.positive: lambda a: a,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
}
_ORDERS = {np.greater_equal: (1, 0), np.greater: (1, 1), np.less_equal: (-1, 0), np.less: (-1, 1)}
"""a > b means that 1 * (a - b) is at least 1, and so on."""


class Size(Symbolic):
    """A dynamic size, which acts as a Python int. A comparison is answered by `GraphSizes`.

    In a graph that has no call at hand, `==` says whether two sizes are known to be equal.
    """

    def __init__(self, graph: Any, symbol: Symbol) -> None:
        self.graph, self._symbol = graph, symbol

    @property
    def symbol(self) -> Dim:
        return self.graph.sizes.resolved(self._symbol)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and all(isinstance(x, Integral | Size) for x in inputs):
            self.graph.check_own(*inputs)
            if (folded := self._folded(ufunc, *map(symbol_of, inputs))) is not None:
                return self.graph.size(folded)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def _folded(self, ufunc: np.ufunc, a: Dim, *others: Dim) -> Dim | None:
        """A size or a truth value; None where it takes an op."""
        sizes, b = self.graph.sizes, others[0] if others else 0
        if ufunc in _ORDERS:
            sign, least = _ORDERS[ufunc]
            return sizes.at_least((a - b) * sign, least)
        if ufunc in (np.maximum, np.minimum, np.absolute):
            b = -a if ufunc is np.absolute else b
            is_greater = sizes.at_least(a, b)
            return None if is_greater is None else b if is_greater == (ufunc is np.minimum) else a
        if ufunc is np.power and b in range(9):
            return math.prod([a] * b)
        if ufunc in (np.floor_divide, np.remainder):
            if sizes.is_equal(b, 0):
                raise self.graph.error("a size is divided by zero")
            if isinstance(b, Symbol) and exact_quotient(a, b) is None:
                # A formula divides only by a number.
                return None if sizes.example(b) is None else _ARITHMETIC[ufunc](a, sizes.fixed(b))
        return _ARITHMETIC[ufunc](a, *others) if ufunc in _ARITHMETIC else None

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, Tensor | np.ndarray):
            return np.equal(self, other)
        if isinstance(other, float | np.floating) and other.is_integer():
            other = int(other)
        return isinstance(other, Integral | Size) and bool(self.graph.sizes.is_equal(self, other))

    def __ne__(self, other: Any) -> Any:
        return np.not_equal(self, other) if isinstance(other, Tensor | np.ndarray) else not self == other

    def __bool__(self) -> bool:
        if (is_zero := self.graph.sizes.is_equal(self, 0)) is None:
            raise self.graph.error("a dynamic size has no truth value until the call")
        return not is_zero

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __hash__(self) -> int:
        if self.graph.follows_python:  # `n in {1, 2}` would be false without ever comparing
            raise self.graph.error("a dynamic size cannot be a key of a dict or a member of a set")
        return hash(self.symbol)

    def __repr__(self) -> str:
        return repr(self.symbol)

    __int__ = __float__ = __index__ = __array__ = _refusal(
        "a dynamic size is no Python number until the call; "
        "numpy.arange and numpy.full take one if they are given like=x"
    )


def symbol_of(size: Any) -> Dim:
    """An int or a `Symbol`, whose `==` notes no guard."""
    if isinstance(size, Size):
        return size.symbol
    return size if isinstance(size, Symbol) else operator.index(size)


@dataclass(frozen=True, eq=False)
class Weights:
    """Packed weights in a graph: the operands that a product takes for them, and its attributes."""

    graph: Any
    shape: tuple[int, ...]
    operands: Mapping[str, Tensor]
    options: tuple[tuple[str, Any], ...]

    def __getitem__(self, ids: Any) -> Tensor:
        return self.graph.apply(Weights.__getitem__, (self, ids), {})


def graph_of(*values: Any) -> Any:
    """The graph of the first value that is traced, or None."""
    return next((value.graph for value in values if isinstance(value, Symbolic | Weights)), None)
