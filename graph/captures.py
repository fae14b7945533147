"""The arrays that a graph is given while it is built. Each becomes an argument, which no caller passes.

A constant is bound once. An array that may change is lent: each call reads or updates it where it lies.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partialmethod
from itertools import chain, count
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from shapewise.dialects.elements import Array, element_for
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph.constants import element_named
from shapewise.graph.places import users_place
from shapewise.graph.tensor import Symbolic, Tensor, Weights, graph_of
from shapewise.machine.memory import require_memory
from shapewise.runtime.calls.aliasing import share_memory
from shapewise.runtime.calls.constants import shared

_FORM = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides", "flags"}
_VIEWS = {"T", "mT", "reshape", "ravel", "transpose", "matrix_transpose", "swapaxes", "moveaxis", "squeeze"}
_VIEWS |= {"expand_dims", "broadcast_to", "flip", "split", "astype", "getitem"}


@dataclass(eq=False)
class Loan:
    """An array that may change between calls, and what a trace did with it."""

    array: Array
    shape: tuple[int | None, ...]
    """As its argument is declared."""
    contents: bytes | None = None
    """What it held, if Python or NumPy has read it. The trace is right only while it holds the same."""
    is_measured: bool = False
    """Whether they have used its shape."""
    caches: list[Array] = field(default_factory=list)
    """The array or its views, where the program updates them. No other array can take a view's place."""

    def note_reading(self) -> None:
        if self.contents is None:
            self.contents, self.is_measured = self.array.tobytes("A"), True

    def has_changed(self) -> bool:
        """`startswith` compares with any buffer, without copying it."""
        return self.contents is not None and not self.contents.startswith(self.array.ravel("A"))  # type: ignore[arg-type]

    def as_it_was(self) -> Array:
        """Before the trace wrote to it."""
        if not self.has_changed():
            return self.array
        order: Any = "F" if self.array.flags.fnc else "C"
        return np.ndarray(self.array.shape, self.array.dtype, self.contents, order=order)


class StandIn(NDArrayOperatorsMixin):
    """Takes the place of a captured array while a function is traced, to tell how it is used.

    Beside a traced value, it and its views are read at each call. For anything else it is the array itself.
    """

    __class__ = property(lambda self: np.ndarray)

    def __init__(self, array: Array, loan: Loan | None, view: Callable[[Any], Any] | None = None) -> None:
        """A constant has no loan. `view` makes the array from that of the loan."""
        self._array, self._loan, self._view = array, loan, view

    def _read(self) -> Array:
        if self._loan:
            if any(share_memory(self._array, cache) for cache in self._loan.caches):
                place = ":".join(map(str, users_place() or ()))
                raise ShapewiseError(
                    "a cache that is updated in place cannot also be used as an array", place
                )
            self._loan.note_reading()
        return self._array

    def _apply(self, name: str, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if graph := graph_of(*_leaves((arguments, *options.values()))):
            return function(graph.constant(self), *arguments, **options)
        arguments, options = _concrete(arguments), {key: _concrete(x) for key, x in options.items()}
        if name not in _VIEWS and name not in _FORM:
            return function(self._read(), *arguments, **options)
        if self._loan:
            self._loan.is_measured = True

        def view(source: Any) -> Any:
            return function(self._view(source) if self._view else source, *arguments, **options)

        result = function(self._array, *arguments, **options)
        if isinstance(result, list):
            return [StandIn(x, self._loan, lambda source, i=i: view(source)[i]) for i, x in enumerate(result)]  # type: ignore[misc]
        if isinstance(result, np.ndarray) and np.may_share_memory(result, self._array):
            return StandIn(result, self._loan, view)
        if name not in _FORM:
            self._read()
        return result

    def __getattr__(self, name: str) -> Any:
        if name in ("__array_struct__", "__array_interface__"):  # they lose bf16; `__array__` does not
            raise AttributeError(name)
        if not callable(getattr(self._array, name)):
            return self._apply(name, operator.attrgetter(name))
        return lambda *arguments, **options: self._apply(name, _method(name), *arguments, **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if any(issubclass(kind, Symbolic) for kind in types):
            return NotImplemented
        if arguments and arguments[0] is self:
            return self._apply(function.__name__, function, *arguments[1:], **options)
        return function(*_concrete(arguments), **{key: _concrete(x) for key, x in options.items()})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if graph_of(*inputs):
            return NotImplemented
        return getattr(ufunc, method)(*_concrete(inputs), **{key: _concrete(x) for key, x in options.items()})

    def __getitem__(self, key: Any) -> Any:
        return self._apply("getitem", operator.getitem, key)

    def __len__(self) -> int:
        return self.shape[0] if self.ndim else len(self._array)


def _method(name: str) -> Callable[..., Any]:
    return lambda array, *arguments, **options: getattr(array, name)(*arguments, **options)


for _name in (
    "array",
    "bool",
    "int",
    "float",
    "index",
    "setitem",
    "contains",
    "copy",
    "str",
    "repr",
    "format",
):
    setattr(StandIn, f"__{_name}__", partialmethod(StandIn._apply, _name, _method(f"__{_name}__")))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, tuple | list):
        yield from chain.from_iterable(map(_leaves, value))
    else:
        yield value


def _concrete(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_concrete, value))
    return value._read() if isinstance(value, StandIn) else value


class Captures:
    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self.arrays: dict[str, Array] = {}
        """The constants, by their argument's name."""
        self.loans: dict[str, Loan] = {}
        self._origins: dict[str, tuple[Any, str | None]] = {}
        """For each argument, what a caller would capture for it, and which part of packed weights it is."""
        self._known: dict[Hashable, Any] = {}

    def _fresh_name(self, name: str | None, kind: str) -> str:
        numbered = (f"{name or kind}{number}" for number in count(len(self._origins)))
        names, taken = chain([name] if name else [], numbered), self._graph.arguments
        return next(n for n in names if n not in taken and f"{n}.w" not in taken)

    def packed(self, weights: Any, name: str | None) -> Weights:
        if weights not in self._known:
            self._known[weights] = self._graph.weights(name := self._fresh_name(name, "packed"), weights)
            for part, array in zip(weights._operands, weights._arrays):
                self.arrays[f"{name}.{part.name}"] = array
                self._origins[f"{name}.{part.name}"] = weights, part.name
        return self._known[weights]

    def array(self, array: Array, name: str | None, copy: bool) -> Tensor:
        """A constant. Equal contents are copied once, for all the graphs that capture them."""
        element, source = element_named(array.dtype), array
        if copy or array.dtype != element.dtype:
            require_memory(array.size * element.size, "copying a captured array")
            array = shared(source, element, lambda: np.array(source, element.dtype, order="C"))
            array.flags.writeable = False
        if (key := _memory_of(array)) not in self._known:
            name = self._fresh_name(name, "constant")
            self._known[key] = self._graph.argument(name, array.shape, element)
            self.arrays[name], self._origins[name] = array, (array, None)
        return self._known[key]

    def standing_in(self, value: StandIn) -> Any:
        """The tensor that reads it at each call. Where there can be none, the array as it is now."""
        if loan := value._loan:
            with suppress(ShapewiseError, TypeError):  # an unsupported dtype, or a view that cannot be traced
                element_for(loan.array, "operand")
                if loan.has_changed():  # and it may change again before the program runs
                    loan = Loan(loan.array.copy(), loan.array.shape)
                lent = self._lent(loan, StandIn(loan.array, loan))
                return value._view(lent) if value._view else lent
        return value._read()

    def cache(self, value: Any) -> Tensor:
        """An array that is updated where it lies."""
        array = value
        if isinstance(value, StandIn):
            array, loan = value._array, value._loan
            if loan and not value._view and not loan.has_changed():
                loan.caches.append(array)
                return self._lent(loan, value)
            if loan:
                loan.caches.append(array[...])
        return self._lent(
            self._known.setdefault(("cache", _memory_of(array)), Loan(array, array.shape)), value
        )

    def _lent(self, loan: Loan, origin: Any) -> Tensor:
        if loan not in self._known:
            name = self._fresh_name(None, "captured")
            self._known[loan] = self._graph.argument(name, loan.shape, loan.array.dtype, loan.array.shape)
            self.loans[name], self._origins[name] = loan, (origin, None)
        return self._known[loan]

    def passed_by(self, caller: Any) -> list[Any]:
        """What a graph that calls this one must give for the arguments that were captured."""
        origins = [self._origins[name] for name in self._graph.arguments if name in self._origins]
        return [caller.constant(value).operands[part] if part else value for value, part in origins]

    def clear(self) -> None:
        """A graph is full of cycles, so it must not keep the arrays alive."""
        self.arrays, self.loans, self._origins, self._known = {}, {}, {}, {}


def _memory_of(array: Array) -> Hashable:
    return array.ctypes.data, array.shape, array.strides, array.dtype
