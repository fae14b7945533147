"""Ops that give or change shapes, and leave the elements as they are."""

import itertools
import math
from typing import Any

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Dim
from shapewise.graph.tensor import symbol_of
from shapewise.onnx.graph import Node, checked_axes
from shapewise.onnx.translation import Rule, Tensor, Translation, Value, has_symbols


def _shape(t: Translation, node: Node, x: Value) -> Value:
    sizes = x.shape[node.attributes.get("start", 0) : node.attributes.get("end")]
    return np.array([symbol_of(size) for size in sizes], object)


def _size(t: Translation, node: Node, x: Value) -> Value:
    return np.array(symbol_of(x.size), object)


def _reshape(t: Translation, node: Node, x: Value, _: Value = None) -> Value:
    asked, sizes = t.size_list(node, 1, "shape") or [], t.sizes
    copies = not node.attributes.get("allowzero")
    copied = [axis for axis, size in enumerate(asked) if copies and sizes.equal(size, 0)]
    rest = [axis for axis, size in enumerate(asked) if sizes.less(size, 0)]
    if [sizes.number(asked[axis]) for axis in rest] not in ([], [-1]) or max(copied, default=-1) >= x.ndim:
        raise ShapewiseError(f"{asked} is no valid shape for an input of rank {x.ndim}")
    shape = [x.shape[axis] if axis in copied else size for axis, size in enumerate(asked)]
    # Copied axes stand on both sides, so the others must hold the same number of elements.
    have = math.prod(size for axis, size in enumerate(x.shape) if axis not in copied)
    given = math.prod(size for axis, size in enumerate(shape) if axis not in copied + rest)
    if rest and given != 0:
        shape[rest[0]] = sizes.quotient(have, given)
    if (rest and given == 0) or not sizes.equal(math.prod(shape), math.prod(x.shape)):
        raise ShapewiseError(f"an input of shape {list(x.shape)} cannot take the shape {asked}")
    return (x if all(isinstance(size, int) for size in shape) else t.tensor(x)).reshape(tuple(shape))


def _flatten(t: Translation, node: Node, x: Value) -> Value:
    axis = x.ndim if node.attributes.get("axis", 1) == x.ndim else node.axis(x.ndim, 1)
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(t: Translation, node: Node, x: Value, _: Value = None) -> Value:
    given = t.integers(node, 1, "axes")
    axes = checked_axes(given, x.ndim) if given else range(x.ndim)
    ones = [axis for axis in axes if t.sizes.equal(x.shape[axis], 1)]
    if given and len(ones) < len(axes):
        raise ShapewiseError(f"the axes {given} of the shape {list(x.shape)} are not all of size 1")
    return x.reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in ones))


def _unsqueeze(t: Translation, node: Node, x: Value, _: Value = None) -> Value:
    given, sizes = t.integers(node, 1, "axes") or [], iter(x.shape)
    axes = checked_axes(given, rank := x.ndim + len(given))
    return x.reshape(tuple(1 if axis in axes else next(sizes) for axis in range(rank)))


def _transpose(t: Translation, node: Node, x: Value) -> Value:
    axes = list(range(x.ndim))
    if sorted(permutation := node.attributes.get("perm", axes[::-1])) != axes:
        raise ShapewiseError(f"perm must list each of the {x.ndim} axes once, not {permutation}")
    return x.transpose(tuple(permutation))


def _slice(t: Translation, node: Node, x: Value, *_: Value) -> Value:
    starts, ends = t.size_list(node, 1, "starts") or [], t.size_list(node, 2, "ends") or []
    axes = checked_axes(t.integers(node, 3, "axes") or range(len(starts)), x.ndim)
    steps = t.integers(node, 4, "steps") or [1] * len(axes)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ShapewiseError("starts, ends and steps other than 0 must have one entry for each sliced axis")
    for axis, start, end, step in zip(axes, starts, ends, steps):
        whole = x.shape[axis] if step == 1 else t.sizes.number(x.shape[axis])
        start, end = (at + whole if t.sizes.less(at, 0) else at for at in (start, end))
        if step > 0:
            start = t.sizes.clamp(start, 0, whole)
            end = t.sizes.clamp(end, start, whole)
        else:
            start, end = t.sizes.clamp(start, 0, whole - 1), t.sizes.clamp(end, -1, whole - 1)
        if step == 1:
            x = window(t, x, axis, start, end - start)
        else:
            start, end = t.sizes.number(start), t.sizes.number(end)
            x = x[(slice(None),) * axis + (slice(start, None if end < 0 else end, step),)]
    return x


def window(t: Translation, x: Value, axis: int, start: Dim, length: Dim) -> Value:
    """`length` elements from `start`, which lie inside the axis."""
    if length == x.shape[axis]:
        return x
    if not all(isinstance(size, int) for size in (start, length)):
        x = t.tensor(x)
    return x[(slice(None),) * axis + (slice(start, start + length),)]


def _split(t: Translation, node: Node, x: Value, _: Value = None) -> tuple[Value, ...]:
    axis, count = node.axis(x.ndim), len(node.outputs)
    whole, lengths = x.shape[axis], t.size_list(node, 1, "split")
    if not lengths:
        each = -t.sizes.quotient(-whole, count)
        lengths = [each] * (count - 1) + [whole - each * (count - 1)]
    if (
        len(lengths) != count
        or not t.sizes.equal(sum(lengths), whole)
        or any(t.sizes.less(n, 0) for n in lengths)
    ):
        raise ShapewiseError(f"an axis of size {whole} cannot be split into {count} parts of sizes {lengths}")
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(window(t, x, axis, start, length) for start, length in zip(starts, lengths))


def _concat(t: Translation, node: Node, *parts: Value) -> Value:
    traced = any(isinstance(part, Tensor) for part in parts)
    return np.concatenate([t.tensor(part) if traced else part for part in parts], node.axis(parts[0].ndim))


def _pad(
    t: Translation, node: Node, x: Value, _: Value = None, fill: Value = None, __: Value = None
) -> Value:
    pads = t.size_list(node, 1, "pads") or []
    axes = checked_axes(t.integers(node, 3, "axes") or range(x.ndim), x.ndim)
    mode = node.attributes.get("mode", b"constant").decode()
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ShapewiseError(f"the mode {mode!r} is not one of ONNX's")
    if len(pads) != 2 * len(axes):
        raise ShapewiseError("pads must have two entries for each padded axis")
    x = t.tensor(x) if has_symbols(x) else x
    fill = np.array(node.attributes.get("value", 0), x.dtype) if fill is None else fill.reshape(())
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        # A negative amount crops.
        first, last = (-n if t.sizes.less(n, 0) else 0 for n in (before, after))
        if t.sizes.less(length := x.shape[axis] + before + after, 0):
            raise ShapewiseError(f"the pads {pads} crop more than there is on axis {axis}")
        if mode == "constant":
            x = window(t, padded(t, x, axis, before + first, after + last, fill), axis, first, length)
        elif before != 0 or after != 0:
            start, stop, *widths = map(
                t.sizes.number, (first, x.shape[axis] - last, before + first, after + last)
            )
            x = np.take(x, np.pad(np.arange(start, stop), widths, mode), axis)
    return x


def padded(t: Translation, x: Value, axis: int, before: Dim, after: Dim, fill: Value) -> Value:
    def border(length: Dim) -> list[Value]:
        return [] if length == 0 else [t.broadcast(fill, (*x.shape[:axis], length, *x.shape[axis + 1 :]))]

    parts = [*border(before), x, *border(after)]
    if any(isinstance(part, Tensor) for part in parts):
        parts = [t.tensor(part) for part in parts]
    return np.concatenate(parts, axis) if len(parts) > 1 else x


def _expand(t: Translation, node: Node, x: Value, _: Value) -> Value:
    asked, shape = _target_shape(t, node, 1), []
    for have, wanted in itertools.zip_longest(reversed(x.shape), reversed(asked), fillvalue=1):
        if have != 1 and wanted != 1 and not t.sizes.equal(have, wanted):
            # A symbol may be 1 at this call, which shows when the translation starts again.
            sizes = t.sizes.number(have), t.sizes.number(wanted)
            raise ShapewiseError(f"an axis of size {sizes[0]} cannot expand to {sizes[1]}")
        shape.append(wanted if have == 1 else have)
    return t.broadcast(x, tuple(reversed(shape)))


def _constant_of_shape(t: Translation, node: Node, _: Value) -> Value:
    value = node.attributes.get("value", np.zeros(1, np.float32))
    return t.broadcast(value.reshape(()), tuple(_target_shape(t, node, 0)))


def _target_shape(t: Translation, node: Node, index: int) -> list[Any]:
    shape = t.size_list(node, index, "shape") or []
    if any(t.sizes.less(size, 0) for size in shape):
        raise ShapewiseError(f"{shape} is no valid shape")
    return shape


RULES: dict[str, Rule] = {
    "Shape": _shape,
    "Size": _size,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Pad": _pad,
    "Expand": _expand,
    "ConstantOfShape": _constant_of_shape,
}
