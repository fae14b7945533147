"""The ops of the `tensor` dialect."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from xdsl.dialects.builtin import DYNAMIC_INDEX
from xdsl.ir import Operation

from shapewise.dialects.constants import constant_array
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Graph, Size, Tensor
from shapewise.linalg.scalars import element_for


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
    element = element_for(op.result_types[0])
    scalar = (
        graph.literal(value, element, False)
        if isinstance(value, int)
        else graph.constant(value).astype(element.dtype)
    )
    return np.broadcast_to(scalar, _mixed(op.result_types[0].get_shape(), iter(sizes)))


def _empty(graph: Graph, op: Any, *sizes: Any) -> Any:
    return _filled(graph, op, 0, *sizes)


def _dim(graph: Graph, op: Any, x: Tensor, axis: int) -> Any:
    return x.shape[axis]


def _sizes(graph: Graph, op: Any, *sizes: Any) -> list[Any]:
    """It serves only as the shape of a reshape."""
    return _mixed([DYNAMIC_INDEX] * len(sizes), iter(sizes))


def _reshape(graph: Graph, op: Any, x: Tensor, shape: Any) -> Tensor:
    known = constant_array(op.shape)
    return x.reshape(_sizes(graph, op, *(shape if known is None else known.tolist())))


def _collapse(graph: Graph, op: Any, x: Tensor) -> Tensor:
    return x.reshape([math.prod(x.shape[axis.value.data] for axis in group) for group in op.reassociation])


def _window(op: Operation, dynamic: tuple[Any, ...]) -> list[slice]:
    parts = zip(*_lists(op, dynamic, "offsets", "sizes", "strides"))
    return [slice(offset, offset + size * stride, stride) for offset, size, stride in parts]


def _extract_slice(graph: Graph, op: Any, x: Tensor, *dynamic: Any) -> Tensor:
    """The result may lack some axes of size 1."""
    part = x[tuple(_window(op, dynamic))]
    open_sizes = (size for size in part.shape if isinstance(size, Size))
    return (
        part
        if part.ndim == len(shape := op.result.type.get_shape())
        else part.reshape(_mixed(shape, open_sizes))
    )


def _insert_slice(graph: Graph, op: Any, part: Any, whole: Tensor, *dynamic: Any) -> Tensor:
    window = _window(op, dynamic)
    if any(span.step != 1 for span in window):
        raise ShapewiseError("its strides must be 1")
    part = part.reshape([span.stop - span.start for span in window])
    for axis in reversed(range(whole.ndim)):
        around = (
            whole[(*window[:axis], side)]
            for side in (slice(window[axis].start), slice(window[axis].stop, None))
        )
        pieces = [
            piece for piece in (next(around), part, next(around)) if piece is part or piece.shape[axis] != 0
        ]
        part = np.concatenate(pieces, axis) if len(pieces) > 1 else part
    return part


def _cast(graph: Graph, op: Any, x: Tensor) -> Tensor:
    return x.reshape(
        [
            own if size == DYNAMIC_INDEX else size
            for own, size in zip(x.shape, op.dest.type.get_shape(), strict=True)
        ]
    )


def pad(op: Operation, x: Tensor, value: Any, *dynamic: Any) -> Any:
    if value is None:
        raise ShapewiseError("it must pad with a constant")
    return np.pad(x, list(zip(*_lists(op, dynamic, "low", "high"))), constant_values=value)


TENSOR_OPS: dict[str, Callable[..., Any]] = {
    "tensor.empty": _empty,
    "tensor.splat": _filled,
    "tensor.dim": _dim,
    "tensor.from_elements": _sizes,
    "tensor.reshape": _reshape,
    "tensor.cast": _cast,
    "tensor.collapse_shape": _collapse,
    "tensor.expand_shape": lambda graph, op, x, *sizes: x.reshape(*_lists(op, sizes, "output_shape")),
    "tensor.extract_slice": _extract_slice,
    "tensor.insert_slice": _insert_slice,
    "tensor.concat": lambda graph, op, *parts: np.concatenate(parts, op.dim.value.data),
    "tensor.extract": lambda graph, op, x, *indices: x[indices],
}
