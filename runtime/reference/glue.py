"""Softmax, arithmetic, and the ops that only move elements."""

from collections.abc import Iterator

import numpy as np

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import Array
from shapewise.dialects.glue import ElementwiseOp, PadOp, SliceOp, SoftmaxOp, TransposeOp
from shapewise.dialects.sizes import Shape
from shapewise.runtime.reference.blocks import Block, loader, tiles

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}


def normalized(scores: Array) -> Array:
    """Softmax along the last axis, with zeros for a row of -inf."""
    top = scores.max(axis=-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(top == -np.inf, 0, top))
    total = weights.sum(axis=-1, keepdims=True)
    return weights / np.where(total == 0, 1, total)


def softmax(op: SoftmaxOp, shape: Shape, source: Array) -> Iterator[Block]:
    for rows in tiles(shape[:-1], shape[-1]):
        weights = normalized(source[rows].astype(np.float64))
        yield Block(rows, weights, weights)


def elementwise(op: ElementwiseOp, shape: Shape, a: Array, b: Array) -> Iterator[Block]:
    for index in tiles(shape):
        left, right = loader(a)(index), loader(b)(index)
        values = np.asarray(_ARITHMETIC[op.kind](left, right))
        yield Block(index, values, np.abs(left) + np.abs(right) if op.kind in ("add", "sub") else values)


def moved(op: SwOp, shape: Shape, source: Array) -> Array:
    """The result of a reshape, transpose, slice, pad or pack: a view, where there is one."""
    if isinstance(op, TransposeOp):
        return source.transpose(op.permutation)
    if isinstance(op, SliceOp):
        return np.asarray(source[_window(op.corner, shape)])
    if isinstance(op, PadOp):
        result = np.zeros(shape, source.dtype)
        result[_window(op.corner, source.shape)] = source
        return result
    return source.reshape(shape)


def _window(corner: tuple[int, ...], shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(corner, shape))
