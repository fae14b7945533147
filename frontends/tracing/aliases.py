"""Updates in place. A value of a graph never changes, so an array gets a new one, which its views see."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from shapewise.graph import Graph, Size, Tensor
from shapewise.graph.captures import StandIn
from shapewise.graph.indexing import assigned
from shapewise.graph.pointwise import astype
from shapewise.graph.shapes import broadcast_to, listed
from shapewise.graph.tensor import RULES

_TRANSPOSES = (np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose)
_RESHAPES = (np.reshape, np.ravel, np.squeeze, np.expand_dims)
_UNSURE = (
    "an array was updated in place, and NumPy may or may not have copied it before; take a .copy() there"
)


class Link(NamedTuple):
    """How a view follows its base. Without `derive`, only NumPy could tell whether it is a view or a copy."""

    base: "TracedArray"
    derive: Callable[[Tensor], Tensor] | None = None
    put_back: Callable[[Tensor, Tensor], Tensor] | None = None
    """The base's new value, from its old one and the view's. A view without it is read-only."""


class TracedArray(Tensor):
    """What the user's code holds. Two that have equal values are still two arrays."""

    def __init__(self, tensor: Tensor, is_dense: bool, link: Link | None = None) -> None:
        """`is_dense` says that NumPy would surely hold it in row-major order, without gaps."""
        self.graph, self.shape, self.element = tensor.graph, tensor.shape, tensor.element
        self.is_dense, self.link = is_dense, link
        self._tensor: Tensor | None = self.graph.constant(tensor)
        self._step = self.graph.step
        self._base_then = link and link.base.current

    @property
    def current(self) -> Tensor:
        if self.link and (base := self.link.base.current) is not self._base_then:
            self._base_then = base
            self._tensor = self.link.derive and self.graph.constant(self.link.derive(base))
        if self._tensor is None:
            raise self.graph.error(_UNSURE)
        return self._tensor

    @property
    def value(self) -> Any:  # type: ignore[override]
        return self.current.value

    @property
    def owner(self) -> "TracedArray":
        """The array whose memory it may lie in."""
        return self.link.base.owner if self.link else self

    def update(self, new: Tensor) -> None:
        if self._step is not self.graph.step:
            raise self.graph.error("the step of a scan cannot update an outer array; make that a state")
        self._tensor = self.graph.constant(new)
        if self.link is None:
            return
        base, derive, put_back = self.link
        if derive is None:
            base.owner._tensor, self.link = None, None
        elif put_back is None:
            raise self.graph.error(
                "a broadcast, a diagonal, an einsum or a view of a captured array is read-only here"
            )
        else:
            base.update(put_back(base.current, self._tensor))
            self._base_then = base.current

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        out, *_ = options.get("out", [None])
        if not isinstance(out, TracedArray) or len(options) > 1:
            return super().__array_ufunc__(ufunc, method, *inputs, **options)
        return out._receive(ufunc, self.graph.constant(getattr(ufunc, method)(*inputs)))

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if not isinstance(out := options.get("out"), TracedArray | None):
            raise self.graph.error("out= takes an argument, or an array that was made with like=")
        others = {name: value for name, value in options.items() if name != "out"}
        result = super().__array_function__(function, types, arguments, others)
        return result if out is None else out._receive(function, result)

    def _receive(self, function: Any, result: Tensor) -> "TracedArray":
        are_floats = result.element.is_float and self.element.is_float
        if not are_floats and not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise self.graph.error(
                f"numpy.{function.__name__} gives {result.dtype}, which {self.dtype} cannot hold"
            )
        self.update(broadcast_to(astype(result, self.element), self.shape))
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        if not _is_basic(key):
            raise self.graph.error("only integers and slices can be assigned to; use numpy.where")
        self.update(assigned(self.current, key, value))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    setattr(TracedArray, f"__i{_name}__", getattr(NDArrayOperatorsMixin, f"__i{_name}__"))


class AliasingGraph(Graph):
    """Hands each result to the user's code as a new array or a view, as NumPy would."""

    _is_in_a_rule = False

    def apply(self, function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
        if self._is_in_a_rule:
            return super().apply(function, arguments, options)
        self._is_in_a_rule = True
        try:
            result = super().apply(function, arguments, options)
        finally:
            self._is_in_a_rule = False
        source = arguments[0] if arguments else None
        if function is np.einsum and _gives_a_view(*arguments):
            return TracedArray(result, False, Link(arguments[1], partial(RULES[function], source)))
        if isinstance(source, StandIn) and function is np.asarray:
            source = self.constant(source)
        if type(source) is Tensor and source.ndim:  # it was captured, so its views are read-only
            source = TracedArray(source, False, Link(TracedArray(source, False), lambda base: base))
        if isinstance(source, TracedArray):
            if function is np.split:
                return _parts(source, result, *arguments[2:], options.get("axis", 0))
            may_be_itself = function is np.asarray or (function is np.astype and options.get("copy") is False)
            if may_be_itself and result.element is source.element:
                return source
            if (view := _view(function, source, result, arguments[1:], options)) is not None:
                return view
        is_dense = function not in (operator.getitem, np.einsum) and _is_dense(
            [*arguments, *options.values()]
        )
        is_dense = is_dense or (function is np.copy and options.get("order") == "C")
        if isinstance(result, tuple):
            return tuple(new_array(x, is_dense) for x in result)
        return new_array(result, is_dense)


def new_array(value: Any, is_dense: bool) -> Any:
    """A result of rank 0 is a scalar, which cannot change."""
    return (
        TracedArray(value, is_dense or value.ndim == 1) if isinstance(value, Tensor) and value.ndim else value
    )


def _gives_a_view(subscripts: str, x: Any, *others: Any) -> bool:
    if others or not isinstance(x, TracedArray):
        return False
    return np.shares_memory(like := np.zeros((1,) * x.ndim), np.einsum(subscripts, like))


def _is_dense(operand: Any) -> bool:
    if isinstance(operand, list | tuple):
        return all(map(_is_dense, operand))
    if isinstance(operand, TracedArray):
        return operand.is_dense or operand.ndim < 2
    return operand.flags.c_contiguous if isinstance(operand, np.ndarray) else True


def _is_basic(key: Any) -> bool:
    items = key if isinstance(key, tuple) else (key,)
    return all(item is ... or isinstance(item, Integral | Size | slice | None) for item in items)


def _view(
    function: Any, base: TracedArray, result: Tensor, arguments: Sequence[Any], options: Mapping[str, Any]
) -> TracedArray | None:
    def derive(source: Tensor) -> Tensor:
        return RULES[function](source, *arguments, **options)

    if function in _TRANSPOSES:
        order = function(np.broadcast_to(0, range(base.ndim)), *arguments, **options).shape
        link = Link(base, derive, lambda old, new: new.transpose(np.argsort(order)))
    elif function in _RESHAPES:
        sizes = [[n for n in x.symbols if n != 1] for x in (base, result)]
        is_view = base.is_dense or (sizes[0] == sizes[1] and function is not np.ravel)
        is_view &= "F" not in [x for x in (*arguments, *options.values()) if isinstance(x, str)]
        link = Link(base, derive, lambda old, new: new.reshape(old.shape)) if is_view else Link(base)
        return TracedArray(result, base.is_dense and is_view, link)
    elif function is operator.getitem and _is_basic(key := arguments[0]):
        if not result.ndim and not any(item is ... for item in listed(key)):
            return None
        takes_rows = not isinstance(key, tuple) and getattr(key, "step", None) is None
        link = Link(base, derive, lambda old, new: assigned(old, key, new))
        return TracedArray(result, base.is_dense and takes_rows, link)
    elif function is np.flip:
        link = Link(base, derive, lambda old, new: derive(new))
    elif function in (np.broadcast_to, np.diagonal):
        link = Link(base, derive)
    else:
        return None
    return TracedArray(result, False, link)


def _parts(base: TracedArray, parts: Sequence[Tensor], axis: int, *_: Any) -> list[Any]:
    views, start = [], 0
    for part in parts:
        key = (*[slice(None)] * (axis % base.ndim), slice(start, start + part.shape[axis]))
        views.append(_view(operator.getitem, base, part, [key], {}))
        start += part.shape[axis]
    return views
