"""Ops that give or change shapes, count positions or pick by them, and leave the elements as they are."""

import itertools
import math

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Dim
from shapewise.graph import Tensor
from shapewise.graph.tensor import symbol_of
from shapewise.onnx.graph import OnnxNode, checked_axes
from shapewise.onnx.translation import (
    FOLDED,
    ModelTranslation,
    Rule,
    Value,
    has_symbols,
    is_integer,
    is_narrow,
)


def _shape(t: ModelTranslation, node: OnnxNode, x: Value) -> Value:
    sizes = x.shape[node.attributes.get("start", 0) : node.attributes.get("end")]
    return np.array([symbol_of(size) for size in sizes], object)


def _size(t: ModelTranslation, node: OnnxNode, x: Value) -> Value:
    return np.array(symbol_of(x.size), object)


def _for_sizes(t: ModelTranslation, x: Value, *sizes: Dim) -> Value:
    """An array is folded only where the sizes that shape it are numbers."""
    return x if all(isinstance(size, int) for size in sizes) else t.tensor(x)


def _reshape(t: ModelTranslation, node: OnnxNode, x: Value, _: Value = None) -> Value:
    asked, shape = t.size_list(node, 1, "shape"), []
    for axis, size in enumerate(asked):
        is_kept = axis < x.ndim and symbol_of(size) == symbol_of(x.shape[axis])
        shape.append(
            x.shape[axis] if not (is_kept or node.attributes.get("allowzero")) and size == 0 else size
        )
    rest = [axis for axis, size in enumerate(shape) if size < 0]
    if len(rest) == 1 and shape[rest[0]] == -1 and (others := -math.prod(shape)) != 0:
        shape[rest[0]] = x.size // others
    if any(size < 0 for size in shape) or math.prod(shape) != x.size:
        raise ShapewiseError(f"an input of shape {list(x.shape)} cannot take the shape {asked}")
    return _for_sizes(t, x, *shape).reshape(tuple(shape))


def _transpose(t: ModelTranslation, node: OnnxNode, x: Value) -> Value:
    return x.transpose(node.attributes.get("perm"))


def _flatten(t: ModelTranslation, node: OnnxNode, x: Value) -> Value:
    axis = x.ndim if node.attributes.get("axis", 1) == x.ndim else node.axis(x.ndim, 1)
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(t: ModelTranslation, node: OnnxNode, x: Value, _: Value = None) -> Value:
    given = checked_axes(t.integers(node, 1, "axes"), x.ndim)
    ones = [axis for axis in given or range(x.ndim) if x.shape[axis] == 1]
    if len(ones) < len(given):
        raise ShapewiseError(f"the axes {given} of the shape {list(x.shape)} are not all of size 1")
    return np.squeeze(x, tuple(ones))


def _unsqueeze(t: ModelTranslation, node: OnnxNode, x: Value, _: Value = None) -> Value:
    return np.expand_dims(x, tuple(t.integers(node, 1, "axes")))


def _window(t: ModelTranslation, x: Value, axis: int, start: Dim, end: Dim, step: int = 1) -> Value:
    return _for_sizes(t, x, start, end)[(slice(None),) * axis + (slice(start, end, step),)]


def _slice(t: ModelTranslation, node: OnnxNode, x: Value, *_: Value) -> Value:
    starts, ends = t.size_list(node, 1, "starts"), t.size_list(node, 2, "ends")
    axes = checked_axes(t.integers(node, 3, "axes") or range(len(starts)), x.ndim)
    steps = t.integers(node, 4, "steps") or [1] * len(axes)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise ShapewiseError("starts, ends and steps other than 0 must have one entry for each sliced axis")
    for axis, start, end, step in zip(axes, starts, ends, steps):
        # Going backward from before the first element, Python takes nothing, and ONNX takes that element.
        x = _window(t, x, axis, 0 if step < 0 and start < -x.shape[axis] else start, end, step)
    return x


def _split(t: ModelTranslation, node: OnnxNode, x: Value, _: Value = None) -> tuple[Value, ...]:
    axis, count = node.axis(x.ndim), len(node.outputs)
    whole, lengths = x.shape[axis], t.size_list(node, 1, "split")
    if not lengths:
        each = -(-whole // count)
        lengths = [each] * (count - 1) + [whole - each * (count - 1)]
    if len(lengths) != count or sum(lengths) != whole or any(length < 0 for length in lengths):
        raise ShapewiseError(f"an axis of size {whole} cannot be split into {count} parts of sizes {lengths}")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return tuple(_window(t, x, axis, start, end) for start, end in bounds)


def _joined(t: ModelTranslation, parts: list[Value], axis: int) -> Value:
    if any(isinstance(part, Tensor) for part in parts):
        parts = [t.tensor(part) for part in parts]
    # A part that is stored narrow, such as a cache, is not widened for the others.
    stored = [part.dtype for part in parts if is_narrow(part.dtype)]
    return np.concatenate([part.astype(stored[0]) if stored else part for part in parts], axis)


def _concat(t: ModelTranslation, node: OnnxNode, *parts: Value) -> Value:
    return _joined(t, list(parts), node.axis(parts[0].ndim))


def _pad(
    t: ModelTranslation, node: OnnxNode, x: Value, _: Value = None, fill: Value = None, __: Value = None
) -> Value:
    pads, mode = t.size_list(node, 1, "pads"), node.attributes.get("mode", b"constant").decode()
    axes = checked_axes(t.integers(node, 3, "axes") or range(x.ndim), x.ndim)
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ShapewiseError(f"the mode {mode!r} is not one of ONNX's")
    if len(pads) != 2 * len(axes):
        raise ShapewiseError("pads must have two entries for each padded axis")
    x = t.tensor(x) if has_symbols(x) else x
    fill = np.array(node.attributes.get("value", 0), x.dtype) if fill is None else fill.reshape(())
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        # A negative amount crops.
        first, last = max(-before, 0), max(-after, 0)
        if (length := x.shape[axis] + before + after) < 0:
            raise ShapewiseError(f"the pads {pads} crop more than there is on axis {axis}")
        if mode == "constant":
            x = _window(
                t, padded(t, x, axis, before + first, after + last, fill), axis, first, first + length
            )
        elif before != 0 or after != 0:
            start, stop, *widths = map(t.number, (first, x.shape[axis] - last, before + first, after + last))
            x = np.take(x, np.pad(np.arange(start, stop), widths, mode), axis)
    return x


def padded(t: ModelTranslation, x: Value, axis: int, before: Dim, after: Dim, fill: Value) -> Value:
    def border(length: Dim) -> list[Value]:
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        return [] if symbol_of(length) == 0 else [t.broadcast(fill, shape)]

    return _joined(t, [*border(before), x, *border(after)], axis)


def _expand(t: ModelTranslation, node: OnnxNode, x: Value, _: Value) -> Value:
    shape = []
    for have, wanted in itertools.zip_longest(x.shape[::-1], _target_shape(t, node, 1)[::-1], fillvalue=1):
        # Asking whether a dynamic size is 1 would give that case a program of its own.
        if 1 in (symbol_of(have), symbol_of(wanted)):
            shape.append(have * wanted)
        elif have == wanted or have == 1 or wanted == 1:
            shape.append(have if have == wanted or wanted == 1 else wanted)
        else:
            raise ShapewiseError(f"an axis of size {t.number(have)} cannot expand to {t.number(wanted)}")
    return t.broadcast(x, tuple(reversed(shape)))


def _constant_of_shape(t: ModelTranslation, node: OnnxNode, _: Value) -> Value:
    value = node.attributes.get("value", np.zeros(1, np.float32))
    return t.broadcast(value.reshape(()), tuple(_target_shape(t, node, 0)))


def _tile(t: ModelTranslation, node: OnnxNode, x: Value, _: Value) -> Value:
    if len(repeats := _target_shape(t, node, 1)) != x.ndim:
        raise ShapewiseError(f"repeats must have one entry for each of the {x.ndim} axes")
    return np.tile(t.tensor(x), repeats)


def _target_shape(t: ModelTranslation, node: OnnxNode, index: int) -> list[Dim]:
    shape = t.size_list(node, index, "shape")
    if any(size < 0 for size in shape):
        raise ShapewiseError(f"{shape} is no valid shape")
    return shape


def _range(t: ModelTranslation, node: OnnxNode, *_: Value) -> Value:
    bounds = [t.known(name) for name in node.inputs]
    start, limit, delta = (t.builder.size(bound.item()) for bound in bounds)
    if any(map(has_symbols, bounds)) and (delta := t.number(delta)):
        return np.arange(start, limit, delta, like=t.count(1)).astype(t.dtype(node.inputs[0]))
    if not delta or not math.isfinite((limit - start) / delta):
        raise ShapewiseError(f"a range from {start} to {limit} in steps of {delta} has no end")
    count = max(
        0, -((start - limit) // delta) if is_integer(bounds[0]) else math.ceil((limit - start) / delta)
    )
    steps = np.arange(count) if count <= FOLDED else t.count(count)
    steps = steps if is_integer(bounds[0]) else steps.astype(np.float32)
    return (steps * delta + start).astype(bounds[0].dtype)


def _gather(t: ModelTranslation, node: OnnxNode, data: Value, indices: Value) -> Value:
    axis = node.axis(data.ndim)
    if isinstance(indices, Tensor) or has_symbols(indices):
        return np.take(t.tensor(data), t.tensor(indices), axis)
    size = data.shape[axis]
    for index in map(int, [indices.min(), indices.max()] if indices.size else []):
        if not -size <= index < size:
            raise ShapewiseError(f"index {index} is out of range for an axis of size {size}")
    return np.take(data, indices if indices.ndim else int(indices), axis)


def _gather_elements(t: ModelTranslation, node: OnnxNode, data: Value, indices: Value) -> Value:
    axis, data = node.axis(data.ndim), t.tensor(data)
    for other, (have, wanted) in enumerate(zip(data.shape, indices.shape)):
        if indices.ndim != data.ndim or (other != axis and have < wanted):
            raise ShapewiseError(f"indices of shape {list(indices.shape)} do not fit {list(data.shape)}")
        data = data if other == axis else _window(t, data, other, 0, wanted)
    return np.take_along_axis(data, t.tensor(indices), axis)


def _gather_nd(t: ModelTranslation, node: OnnxNode, data: Value, indices: Value) -> Value:
    indices, outer = t.tensor(indices), indices.shape[:-1]
    batch = outer[: node.attributes.get("batch_dims", 0)]
    rows = [t.count(size).reshape((size,) + (1,) * (len(outer) - 1 - i)) for i, size in enumerate(batch)]
    return t.tensor(data)[(*rows, *(indices[..., i] for i in range(t.number(indices.shape[-1]))))]


def _trilu(t: ModelTranslation, node: OnnxNode, x: Value, k: Value = None) -> Value:
    triangle = np.triu if node.attributes.get("upper", 1) else np.tril
    return triangle(t.tensor(x), 0 if k is None else t.tensor(k))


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
    "Tile": _tile,
    "ConstantOfShape": _constant_of_shape,
    "Range": _range,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Trilu": _trilu,
}
