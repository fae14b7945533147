"""The ops of the `tensor` dialect."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.ir import Attribute, Operation

from shapewise.dialects.constants import constant_array
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Graph, Size, Tensor
from shapewise.linalg.scalars import element_for, known_number


def tensor_of(graph: Graph, x: Any, ir_type: Attribute) -> Tensor:
    """A value as a tensor of its declared type, even if it was kept as a number or a size."""
    element = element_for(ir_type)
    return graph.literal(x, element, False) if isinstance(x, int) else graph.constant(x).astype(element.dtype)


def _mixed(static: Any, dynamic: Iterator[Any]) -> list[Any]:
    """A list of numbers that has holes for operands."""
    sizes = [next(dynamic) if number == DYNAMIC_INDEX else number for number in static]
    if any(isinstance(size, Tensor) for size in sizes):
        raise ShapewiseError("a size or an offset must follow from the arguments' shapes by + - * and //")
    return [size if isinstance(size, Size) else int(size) for size in sizes]


def _lists(op: Operation, dynamic: tuple[Any, ...], *names: str) -> list[list[Any]]:
    holes = iter(dynamic)
    return [_mixed(op.properties[f"static_{name}"].get_values(), holes) for name in names]  # type: ignore[attr-defined]


def _filled(graph: Graph, op: Any, value: Any, *sizes: Any) -> Any:
    scalar = tensor_of(graph, value, op.result_types[0])
    return np.broadcast_to(scalar, _mixed(op.result_types[0].get_shape(), iter(sizes)))


def _empty(graph: Graph, op: Any, *sizes: Any) -> Any:
    return _filled(graph, op, 0, *sizes)


def _dim(graph: Graph, op: Any, x: Tensor, axis: int) -> Any:
    return x.shape[axis]


def _from_elements(graph: Graph, op: Any, *elements: Any) -> Any:
    """A reshape takes its sizes as a list."""
    if all(use.operation.name == "tensor.reshape" and use.index == 1 for use in op.result.uses):
        return elements
    parts = [tensor_of(graph, element, op.result.type) for element in elements]
    return np.stack(parts).reshape(op.result.type.get_shape())


def _reshape(graph: Graph, op: Any, x: Tensor, shape: Any) -> Tensor:
    known = constant_array(op.shape)
    sizes = shape if known is None else known.tolist()
    return x.reshape(_mixed([DYNAMIC_INDEX] * len(sizes), iter(sizes)))


def _collapse(graph: Graph, op: Any, x: Tensor) -> Tensor:
    return x.reshape([math.prod(x.shape[axis.value.data] for axis in group) for group in op.reassociation])


def _extract_slice(graph: Graph, op: Any, x: Tensor, *dynamic: Any) -> Tensor:
    """The result may lack some axes of size 1."""
    window = []
    for offset, size, stride in zip(*_lists(op, dynamic, "offsets", "sizes", "strides")):
        stop = offset + size * stride
        # Going backwards, a stop before the first element must not count from the end.
        window.append(slice(offset, None if isinstance(stop, int) and stop < 0 else stop, stride))
    part = x[tuple(window)]
    open_sizes = (size for size in part.shape if isinstance(size, Size))
    shape = op.result.type.get_shape()
    return part if part.ndim == len(shape) else part.reshape(_mixed(shape, open_sizes))


def _insert_slice(graph: Graph, op: Any, part: Any, whole: Tensor, *dynamic: Any) -> Any:
    offsets, sizes, strides = _lists(op, dynamic, "offsets", "sizes", "strides")
    if 0 in sizes:
        return whole
    part = part.reshape(sizes)
    if any(stride != 1 for stride in strides):
        return _scattered(part, whole, offsets, strides)
    window = [slice(offset, offset + size) for offset, size in zip(offsets, sizes)]
    for axis in reversed(range(whole.ndim)):
        before = whole[(*window[:axis], slice(window[axis].start))]
        after = whole[(*window[:axis], slice(window[axis].stop, None))]
        part = np.concatenate([x for x in (before, part, after) if x is part or x.shape[axis] != 0], axis)
    return part


def _scattered(part: Any, whole: Tensor, offsets: Sequence[Any], strides: Sequence[Any]) -> Any:
    """Each element of the whole looks up the one that lands on it, if any does."""
    is_inside: Any = True
    for axis, (offset, stride) in enumerate(zip(offsets, strides)):
        distance, size = np.arange(whole.shape[axis], like=whole) - offset, part.shape[axis]
        source = distance // stride
        lands = (distance % stride == 0) & (source >= 0) & (source < size)
        is_inside = is_inside & lands.reshape(whole.shape[axis], *[1] * (whole.ndim - 1 - axis))
        if size != 1:
            part = np.take(part, np.where(lands, source, 0), axis)
    return np.where(is_inside, part, whole)


def _insert(graph: Graph, op: Any, element: Any, whole: Tensor, *indices: Any) -> Any:
    part = tensor_of(graph, element, op.result.type).reshape((1,) * whole.ndim)
    return _scattered(part, whole, indices, [1] * whole.ndim)


def _cast(graph: Graph, op: Any, x: Tensor) -> Tensor:
    sizes = zip(x.shape, op.dest.type.get_shape(), strict=True)
    return x.reshape([own if size == DYNAMIC_INDEX else size for own, size in sizes])


def pad(op: Operation, x: Tensor, filler: Tensor, *dynamic: Any) -> Any:
    if (number := known_number(filler)) is None:
        raise ShapewiseError("it must pad with a constant")
    return np.pad(x, list(zip(*_lists(op, dynamic, "low", "high"))), constant_values=number)


TENSOR_OPS: dict[str, Callable[..., Any]] = {
    "tensor.empty": _empty,
    "tensor.splat": _filled,
    "tensor.dim": _dim,
    "tensor.from_elements": _from_elements,
    "tensor.reshape": _reshape,
    "tensor.cast": _cast,
    "tensor.collapse_shape": _collapse,
    "tensor.expand_shape": lambda graph, op, x, *sizes: x.reshape(*_lists(op, sizes, "output_shape")),
    "tensor.extract_slice": _extract_slice,
    "tensor.insert_slice": _insert_slice,
    "tensor.insert": _insert,
    "tensor.concat": lambda graph, op, *parts: np.concatenate(parts, op.dim.value.data),
    "tensor.extract": lambda graph, op, x, *indices: x[indices],
}
