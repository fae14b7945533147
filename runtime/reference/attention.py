"""Attention, for one batch row and a few queries at a time."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from shapewise.dialects.attention import (
    AttentionOp,
    CachedAttentionOp,
    HeadMatmulOp,
    MaskedSoftmaxOp,
    ScoringOp,
)
from shapewise.dialects.elements import Array
from shapewise.dialects.sizes import Shape
from shapewise.runtime.reference.blocks import Block, Index, loader, multiply, positions, tiles
from shapewise.runtime.reference.glue import normalized

Read: TypeAlias = Callable[[Array, slice, slice], Array]
"""One batch row's keys or values `[heads, positions, features]`, for the given query heads."""


def attention(
    op: AttentionOp,
    shape: Shape,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    kv_lengths: Array | None = None,
) -> Iterator[Block]:
    batch, heads, queries, _ = shape
    for row in range(batch):
        length = k.shape[2] if kv_lengths is None else int(kv_lengths[row])
        first = length - queries if op.causal == "lower_right" else 0
        scoring = _Scoring(op, bool(op.causal), first, length, mask, (batch, heads, queries, k.shape[2]), row)
        yield from _attend(scoring, row, shape, q[row], _reader(k[row], heads), _reader(v[row], heads))


def cached_attention(
    op: CachedAttentionOp,
    shape: Shape,
    q: Array,
    k: Array,
    v: Array,
    keys: Array,
    values: Array,
    offset: Array,
    mask: Array | None = None,
    beams: Array | None = None,
) -> Iterator[Block]:
    batch, heads, queries, _ = shape
    first, length = int(offset), int(offset) + queries
    keys[first:length] = k.transpose(2, 0, 1, 3)
    values[first:length] = v.transpose(2, 0, 1, 3)
    for row in range(batch):
        slots = np.full(length, row)
        if beams is not None:
            slot = row
            for position in reversed(range(first)):
                slots[position] = slot = int(beams[position, slot])
        scoring = _Scoring(op, True, first, length, mask, (batch, heads, queries, length), row)
        readers = (_cache_reader(cache, slots, heads) for cache in (keys, values))
        yield from _attend(scoring, row, shape, q[row], *readers)


def head_matmul(
    op: HeadMatmulOp, shape: Shape, a: Array, b: Array, kv_lengths: Array | None = None
) -> Iterator[Block]:
    batch, heads, queries, columns = shape
    for row in range(batch):
        length = b.shape[2] if kv_lengths is None else int(kv_lengths[row])
        left, width = (a[row], length) if op.transpose_b else (a[row, :, :, :length], columns)
        read = _reader(b[row], heads)
        for where in tiles((heads, queries), max(width, left.shape[2])):
            values, sums = _product(left[where], read, where[0], width, op.transpose_b)
            yield Block((row, *where, slice(width)), values, sums)


def masked_softmax(
    op: MaskedSoftmaxOp,
    shape: Shape,
    scores: Array,
    mask: Array | None = None,
    kv_lengths: Array | None = None,
) -> Iterator[Block]:
    batch, heads, queries, keys = shape
    for row in range(batch):
        length = keys if kv_lengths is None else int(kv_lengths[row])
        first = length - queries if op.causal == "lower_right" else 0
        scoring = _Scoring(op, bool(op.causal), first, length, mask, shape, row)
        for where in tiles((heads, queries), length):
            index = (*where, slice(length))
            weights = scoring.weights(scores[row][index].astype(np.float64) * op.scale_for(1), where)
            yield Block((row, *index), weights, weights)


class _Scoring:
    """What turns the scaled dot products of one batch row into weights. Query i stands at `first + i`."""

    def __init__(
        self, op: ScoringOp, causal: bool, first: int, length: int, mask: Array | None, shape: Shape, row: int
    ) -> None:
        self.op, self.causal, self.first, self.length = op, causal, first, length
        self.mask = None if mask is None else np.broadcast_to(mask, shape)[row, :, :, :length]

    def weights(self, scores: Array, where: Index) -> Array:
        if softcap := self.op.softcap:
            scores = softcap * np.tanh(scores / softcap)
        ahead = np.arange(self.length) - (self.first + positions(where[1]))[:, None]
        left, right = self.op.window
        hidden = (
            (self.causal & (ahead > 0)) | ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
        )
        if self.mask is not None and self.mask.dtype == np.bool_:
            hidden = hidden | ~self.mask[where]
        elif self.mask is not None:
            added = self.mask[where].astype(np.float64)
            hidden, scores = hidden | (added == -np.inf), scores + added
        return normalized(np.where(hidden, -np.inf, scores))


def _attend(scoring: _Scoring, row: int, shape: Shape, q: Array, keys: Read, values: Read) -> Iterator[Block]:
    _, heads, queries, value_size = shape
    for where in tiles((heads, queries), max(scoring.length, value_size)):
        dots, dot_sums = _product(q[where], keys, where[0], scoring.length, transposed=True)
        weights = scoring.weights(dots * scoring.op.scale_for(q.shape[-1]), where)
        mixed, sums = _product(weights, values, where[0], value_size, transposed=False)
        # Scores are rounded before the exponential, so large ones that compete move the weights.
        doubt = np.nansum(weights * (1 - weights) * dot_sums, -1, keepdims=True)
        yield Block((row, *where), mixed, sums * (1 + doubt * abs(scoring.op.scale_for(q.shape[-1])) / 100))


def _product(left: Array, read: Read, heads: slice, width: int, transposed: bool) -> tuple[Array, Array]:
    """Each head of `left` times its keys, `transposed`, or its values; and the sums of absolute products."""

    def right(index: Index) -> Array:
        chosen, n, k = positions(heads)[index[0]], index[1], index[2]
        return (read(chosen, n, k) if transposed else read(chosen, k, n).swapaxes(1, 2)).astype(np.float64)

    values, sums = np.zeros((2, *left.shape[:2], width))
    for block in multiply(loader(left), right, values.shape, left.shape[2]):
        values[block.where], sums[block.where] = block.values, block.sums
    return values, sums


def _reader(array: Array, heads: int) -> Read:
    return lambda chosen, times, features: array[chosen // (heads // len(array)), times, features]


def _cache_reader(cache: Array, slots: Array, heads: int) -> Read:
    def read(chosen: Array, times: slice, features: slice) -> Array:
        kv_heads = chosen // (heads // cache.shape[2])
        return cache[positions(times), slots[times], kv_heads[:, None], features]

    return read
