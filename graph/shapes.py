"""NumPy's functions that make arrays, and those that rearrange whole ones."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from shapewise.dialects.base import SwOp
from shapewise.dialects.glue import BroadcastOp, ConcatOp, PadOp, ReshapeOp, TransposeOp
from shapewise.dialects.sizes import Shape
from shapewise.dialects.symbols import Symbol, exact_quotient
from shapewise.graph.pointwise import alike, converted, tensor_in, where
from shapewise.graph.tensor import RULES, Size, Symbolic, Tensor, graph_of, implements, symbol_of


def listed(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, Sequence | np.ndarray) else (values,)


def axes_of(x: Tensor, axes: Any, rank: int | None = None) -> tuple[int, ...]:
    rank = x.ndim if rank is None else rank
    try:
        return np.lib.array_utils.normalize_axis_tuple(listed(axes), rank)
    except (TypeError, ValueError):
        raise x.graph.error(f"axis {axes} does not name distinct axes of an array of rank {rank}") from None


def _shape(graph: Any, sizes: Any, least: int = 0) -> Shape:
    shape = tuple(int(size) if isinstance(size, Integral) else size for size in listed(sizes))
    if not all(isinstance(size, Size) or (isinstance(size, int) and size >= least) for size in shape):
        raise graph.error(f"{sizes} is no shape")
    return shape


def made_by(x: Tensor, kind: type[SwOp]) -> tuple[Any, Tensor]:
    """The op of this kind that gave x, and its source; or None and x."""
    op = x.value.owner
    return (op, x.graph.tensors[op.operands[0]]) if isinstance(op, kind) else (None, x)


@implements(np.reshape)
def reshape(a: Tensor, shape: Any, order: str = "C") -> Tensor:
    if order == "F":
        return transpose(reshape(transpose(a), listed(shape)[::-1]))
    if order != "C":
        raise a.graph.error(f'only the orders "C" and "F" can be traced, not {order!r}')
    graph, sizes = a.graph, tuple(map(symbol_of, _shape(a.graph, shape, least=-1)))
    count, rest = math.prod(a.symbols), -math.prod(sizes)
    if sizes.count(-1) == 1 and rest != 0:
        left = exact_quotient(count, rest) if isinstance(rest, Symbol) else count // rest
        if left is None:
            with graph.located():
                left = count // max(1, graph.sizes.fixed(rest))
        sizes = tuple(left if size == -1 else size for size in sizes)
    difference = count - math.prod(sizes)
    if -1 in sizes or (isinstance(difference, int) and difference):
        raise graph.error(f"cannot reshape {list(a.shape)} into {list(listed(shape))}")
    # An earlier reshape may be skipped if it cannot fail, which of dynamic sizes only the builder knows.
    op, source = made_by(a, ReshapeOp)
    a = source if op and math.prod(source.symbols) == count else a
    if sizes == a.symbols:
        return a
    if sum(isinstance(size, Symbol) for size in sizes) == 1 and difference == 0 and 0 not in sizes:
        return graph.add(ReshapeOp, a, shape=sizes)
    return graph.add_sized(ReshapeOp, a, shape=sizes)


@implements(np.transpose)
def transpose(a: Tensor, axes: Any = None) -> Tensor:
    order = axes_of(a, range(a.ndim)[::-1] if axes is None else axes)
    if len(order) != a.ndim:
        raise a.graph.error(f"transpose needs each of the {a.ndim} axes once, not {axes}")
    return a if order == tuple(range(a.ndim)) else a.graph.add(TransposeOp, a, permutation=order)


@implements(np.swapaxes)
def swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    (i,), (j,) = axes_of(a, axis1), axes_of(a, axis2)
    return transpose(a, [{i: j, j: i}.get(axis, axis) for axis in range(a.ndim)])


@implements(np.moveaxis)
def moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    sources, destinations = axes_of(a, source), axes_of(a, destination)
    if len(sources) != len(destinations):
        raise a.graph.error("moveaxis needs as many destinations as sources")
    moved, rest = dict(zip(destinations, sources)), (axis for axis in range(a.ndim) if axis not in sources)
    return transpose(a, [moved[axis] if axis in moved else next(rest) for axis in range(a.ndim)])


@implements(np.expand_dims)
def expand_dims(a: Tensor, axis: Any) -> Tensor:
    rank, old = a.ndim + len(listed(axis)), iter(a.shape)
    new = axes_of(a, axis, rank)
    return reshape(a, [1 if i in new else next(old) for i in range(rank)])


@implements(np.squeeze)
def squeeze(a: Tensor, axis: Any = None) -> Tensor:
    if axis is None and None in map(a.graph.sizes.example, a.shape):
        raise a.graph.error("squeeze needs an axis, since a dynamic size may or may not be 1")
    gone = [i for i, size in enumerate(a.shape) if size == 1] if axis is None else axes_of(a, axis)
    return reshape(a, [size for i, size in enumerate(a.shape) if i not in gone])


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any) -> Tensor:
    graph = graph_of(array, *listed(shape))
    x, sizes = tensor_in(graph, array), _shape(graph, shape)
    return x if tuple(map(symbol_of, sizes)) == x.symbols else graph.add_sized(BroadcastOp, x, shape=sizes)


@implements(np.concatenate)
def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Tensor:
    parts = alike(*arrays)
    if axis is None:
        parts, axis = [reshape(part, -1) for part in parts], 0
    first, (axis,) = parts[0], axes_of(parts[0], axis)
    return first if len(parts) == 1 else first.graph.add(ConcatOp, *parts, axis=axis)


@implements(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    return concatenate([expand_dims(part, axis) for part in alike(*arrays)], axis)


@implements(np.repeat)
def repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    if not isinstance(repeats, Integral | Size):
        raise a.graph.error("numpy.repeat can be traced only with one count for all")
    a, axis = (reshape(a, -1), 0) if axis is None else (a, axes_of(a, axis)[0])
    before, size, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    copies = broadcast_to(expand_dims(a, axis + 1), (*before, size, repeats, *after))
    return reshape(copies, (*before, size * repeats, *after))


@implements(np.tile)
def tile(A: Any, reps: Any) -> Tensor:
    graph = graph_of(A, *listed(reps))
    x, counts = tensor_in(graph, A), _shape(graph, reps)
    rank = max(x.ndim, len(counts))
    pairs = list(zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - x.ndim) + x.shape))
    spaced = reshape(x, [n for _, size in pairs for n in (1, size)])
    copies = broadcast_to(spaced, [n for pair in pairs for n in pair])
    return reshape(copies, [count * size for count, size in pairs])


def _diagonals(m: Tensor) -> Tensor:
    """The number of each element's diagonal, which is 0 for the main one. A vector stands for its rows."""
    if not m.ndim:
        raise m.graph.error("an array of rank 0 has no triangle")
    rows, columns = (m.shape * 2)[-2:]
    return m.graph.iota(0, columns) - reshape(m.graph.iota(0, rows), (rows, 1))


@implements(np.tril)
def tril(m: Tensor, k: Any = 0) -> Tensor:
    return where(_diagonals(m) <= k, m, False)


@implements(np.triu)
def triu(m: Tensor, k: Any = 0) -> Tensor:
    return where(_diagonals(m) >= k, m, False)


@implements(np.pad)
def pad(array: Tensor, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    if mode != "constant":
        raise array.graph.error(f'numpy.pad can be traced only with mode="constant", not {mode!r}')
    widths = _pad_widths(array, pad_width)
    is_static = all(isinstance(width, int) for pair in widths for width in pair)
    is_zero = isinstance(constant_values, int | float) and constant_values == 0
    is_open_at_the_end = any(
        isinstance(n, Size) and symbol_of(w[1]) != 0 for n, w in zip(array.shape, widths)
    )
    if is_static and not is_open_at_the_end and is_zero:
        shape = tuple(size + sum(pair) for size, pair in zip(array.shape, widths))
        return array.graph.add(PadOp, array, shape=shape, offsets=tuple(before for before, _ in widths))
    if np.ndim(constant_values):
        raise array.graph.error("numpy.pad can be traced only with one constant for all sides")
    for axis, (before, after) in enumerate(widths):
        parts = [array]
        for place, width in ((1, after), (0, before)):
            if symbol_of(width) != 0:
                shape = (*array.shape[:axis], width, *array.shape[axis + 1 :])
                parts.insert(place, full(shape, constant_values, array.dtype, like=array))
        array = concatenate(parts, axis)
    return array


def _pad_widths(x: Tensor, widths: Any) -> list[Shape]:
    """Before and after each axis."""
    pairs = widths if any(isinstance(item, Sequence | np.ndarray) for item in listed(widths)) else [widths]
    pairs = [_shape(x.graph, pair) for pair in pairs]
    if len(pairs) not in (1, x.ndim) or any(len(pair) not in (1, 2) for pair in pairs):
        raise x.graph.error(f"{widths} gives no widths for {x.ndim} axes")
    return [(pair[0], pair[-1]) for pair in (pairs * x.ndim)[: x.ndim]]


@implements(np.asarray, np.array)
def asarray(a: Any, dtype: Any = None, *, like: Symbolic) -> Tensor:
    """Packed weights pass too, so that captured ones can be indexed."""
    return like.graph.constant(a) if dtype is None else converted(like.graph, a, dtype)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", *, like: Symbolic) -> Tensor:
    if dtype is not None and isinstance(fill_value, int | float):
        fill_value = like.graph.literal(fill_value, dtype, as_scalar=False)
    if dtype is not None and isinstance(fill_value, Size):  # which must fit
        fill_value, _ = alike(fill_value, like.graph.literal(0, dtype, as_scalar=False))
    return broadcast_to(asarray(fill_value, dtype, like=like), shape)


@implements(np.full_like)
def full_like(a: Tensor, fill_value: Any, dtype: Any = None) -> Tensor:
    return full(a.shape, fill_value, a.dtype if dtype is None else dtype, like=a)


@implements(np.arange)
def arange(start: Any, stop: Any = None, step: int = 1, dtype: Any = None, *, like: Symbolic) -> Tensor:
    graph = like.graph
    if stop is None:
        start, stop = 0, start
    if graph_of(start, stop, step) is None and not all(isinstance(n, Integral) for n in (start, stop, step)):
        return asarray(np.arange(start, stop, step), dtype, like=like)
    if (
        not all(isinstance(n, Integral | Size) for n in (start, stop))
        or not isinstance(step, Integral)
        or not step
    ):
        raise graph.error("arange takes integers and sizes; for a traced start, add it to arange(length)")
    length = steps_between(start, stop, step)
    counted = graph.iota(start, length) if step == 1 else graph.iota(0, length) * int(step) + start
    return asarray(counted, dtype, like=like)


def steps_between(start: Any, stop: Any, step: Any) -> Any:
    """The length of that range. Without a call at hand, one that makes it negative will be refused."""
    length = ((stop - start if step > 0 else start - stop) + (abs(int(step)) - 1)) // abs(int(step))
    if not isinstance(length, Size):
        return max(0, int(length))
    return 0 if length.graph.sizes.at_least(length, 0) is False else length


def _new(fill: float, shape: Any, dtype: Any = None, order: str = "C", *, like: Symbolic) -> Tensor:
    return full(shape, fill, dtype, like=like)


RULES |= {
    np.zeros: partial(_new, 0.0),
    np.ones: partial(_new, 1.0),
    np.zeros_like: lambda a, dtype=None: full_like(a, 0.0, dtype),
    np.ones_like: lambda a, dtype=None: full_like(a, 1.0, dtype),
    np.empty: partial(_new, 0.0),
    np.empty_like: lambda prototype, dtype=None: full_like(prototype, 0.0, dtype),
    np.ravel: lambda a, order="C": reshape(a, -1, order),
    np.copy: lambda a, order="K": a,
    np.matrix_transpose: lambda x: swapaxes(x, -1, -2),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
}
