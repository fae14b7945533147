"""Softmax, arithmetic, and the ops that only move elements."""

import math
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np
from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import BOOL, Array, Element, element_of
from shapewise.dialects.glue import BroadcastOp, ConcatOp, GatherOp, IotaOp, PadOp, SliceOp, TransposeOp
from shapewise.dialects.pointwise import ArgsortOp, CumsumOp, ElementwiseOp, ReduceOp, SoftmaxOp
from shapewise.dialects.rewriting import operands_of
from shapewise.dialects.scan import ScanOp
from shapewise.dialects.sizes import Shape
from shapewise.runtime.reference.blocks import Piece, take, tiles

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power},
    **{"floordiv": np.floor_divide, "mod": np.mod, "max": np.maximum, "min": np.minimum},
    **{"neg": np.negative, "abs": np.abs, "round": np.rint, "sqrt": np.sqrt, "sin": np.sin, "cos": np.cos},
    **{"exp": np.exp, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf, [np.float64])},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "where": np.where, "cast": np.asarray},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
}


def normalized(scores: Array, plain: bool) -> Array:
    """Softmax along the last axis. A row of -inf gives zeros or, if it is `plain`, NaN."""
    top = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = weights.sum(axis=-1, keepdims=True)
    return weights / (total if plain else np.where(total == 0, 1, total))


def softmax(op: SoftmaxOp, shape: Shape, source: Array) -> Iterator[Piece]:
    for rows in tiles(shape[:-1], shape[-1]):
        weights = normalized(source[rows].astype(np.float64), op.plain)
        yield Piece(rows, weights, weights)


def _exact(array: Array) -> Array:
    """Integers keep their own type, since they wrap in it."""
    return array if array.dtype.kind in "biu" else array.astype(np.float64)


def elementwise(op: ElementwiseOp, shape: Shape, **operands: Array) -> Iterator[Piece]:
    for index in tiles(shape):
        inputs = [_exact(take(array, index)) for array in operands.values()]
        values = _converted(np.asarray(_FUNCTIONS[op.kind](*inputs)), element_of(op.output))
        # A sine errs by a share of its reduced argument, even where it is 0.
        is_periodic = op.kind in ("sin", "cos")
        yield Piece(
            index, values, np.abs(values) + np.minimum(np.abs(inputs[0]), 1) if is_periodic else values
        )


def _converted(values: Array, element: Element) -> Array:
    """A float becomes an integer by truncation: the nearest that the type holds, and 0 for NaN."""
    if element.is_float:
        return values.astype(np.float64)
    if values.dtype.kind != "f" or element is BOOL:
        return values.astype(element.dtype)
    low, high = element.limits
    inside = np.where((values > low) & (values < high), values, 0).astype(element.dtype)
    return np.where(values <= low, low, np.where(values >= high, high, inside))


def reduce(op: ReduceOp, shape: Shape, source: Array) -> Iterator[Piece]:
    element = element_of(op.source)
    for rows in tiles(shape[:-1], source.shape[-1]):
        block = _exact(source[rows])
        if op.kind == "sum":
            yield Piece(rows, block.sum(-1, block.dtype, keepdims=True), np.abs(block).sum(-1))
        else:
            top = block.max(-1, keepdims=True, initial=-np.inf if element.is_float else element.limits[0])
            yield Piece(rows, top, top)


def cumsum(op: CumsumOp, shape: Shape, source: Array) -> Iterator[Piece]:
    for rows in tiles(shape[:-1], shape[-1]):
        block = _exact(source[rows])
        yield Piece(rows, block.cumsum(-1, block.dtype), np.abs(block).cumsum(-1))


def accumulated(op: ScanOp, first: Array, terms: Array) -> Array | None:
    """All the states at once, if a step only joins its input to its state and gives that."""

    def uncast(value: SSAValue) -> SSAValue:
        return next(iter(operands_of(value, "cast")), value) if element_of(value).is_float else value

    total, kind = op.yielded[0], getattr(op.yielded[0].owner, "kind", "")
    used = list(map(uncast, (*operands_of(total, kind), *op.yielded[1:])))
    if kind not in ("add", "mul", "max", "min") or used != [*op.body.block.args, total]:
        return None
    everything = np.empty((1 + len(terms), *first.shape), first.dtype)
    everything[0], np.moveaxis(everything[1:], 0, -1)[...] = first, np.moveaxis(terms, 0, -1)
    return cast(np.ufunc, _FUNCTIONS[kind]).accumulate(everything, 0, first.dtype)


def argsort(op: ArgsortOp, shape: Shape, source: Array) -> Iterator[Piece]:
    for rows in tiles(shape[:-1], source.shape[-1]):
        block = _exact(source[rows])
        if op.descending:  # read from the end, and reversed again, equal values keep their order
            order = block.shape[-1] - 1 - np.argsort(block[..., ::-1], kind="stable")[..., ::-1]
        else:
            order = np.argsort(block, kind="stable")
        yield Piece(rows, order[..., : shape[-1]], np.zeros(1))


def moved(op: SwOp, shape: Shape, *arrays: Array) -> Array:
    """The result of an op that does no arithmetic: a view, where there is one."""
    match op:
        case IotaOp():
            return (np.arange(shape[0]) + op.first([a.shape for a in arrays])).astype(
                element_of(op.output).dtype
            )
        case ConcatOp():
            return np.concatenate(arrays, op.axis)
        case GatherOp():
            return np.asarray(arrays[0][arrays[1].astype(np.int64)])
        case TransposeOp():
            return arrays[0].transpose(op.permutation)
        case BroadcastOp():
            return np.broadcast_to(arrays[0], shape)
        case SliceOp():
            rest = arrays[0][tuple(slice(start, None, step) for start, step in zip(op.corner, op.spacing))]
            return np.asarray(rest[tuple(map(slice, shape))])
        case PadOp():
            result = np.zeros(shape, arrays[0].dtype)
            result[_window(op.corner, arrays[0].shape)] = arrays[0]
            return result
    return arrays[0].reshape(shape)


def _window(corner: tuple[int, ...], shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(corner, shape))
