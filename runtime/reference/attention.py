"""Attention, for one batch row and a few queries at a time."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import numpy as np
from xdsl.ir import SSAValue

from shapewise.dialects.attention import (
    AttentionOp,
    CachedAttentionOp,
    HeadMatmulOp,
    MaskedSoftmaxOp,
)
from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import BOOL, F32, Array, element_of
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.scoring import ScoringOp, is_mod_input
from shapewise.dialects.sizes import Shape
from shapewise.runtime.reference.blocks import Index, Piece, loader, multiply, positions, take, tiles
from shapewise.runtime.reference.glue import elementwise, normalized

Read: TypeAlias = Callable[[Array, slice, slice], Array]
"""One batch row's keys or values `[heads, positions, features]`, for the given query heads."""


def attention(op: AttentionOp, shape: Shape, q: Array, k: Array, v: Array, **given: Array) -> Iterator[Piece]:
    batch, heads, queries, _ = shape
    for row in range(batch):
        length = int(given["kv_lengths"][row]) if "kv_lengths" in given else k.shape[2]
        scoring = _Scoring(op, op.causal, (row, heads, queries, length), q.shape[3], given)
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
    beams: Array | None = None,
    **given: Array,
) -> Iterator[Piece]:
    batch, heads, queries, _ = shape
    offsets = np.broadcast_to(offset, batch).tolist()
    for row, first in enumerate(offsets):
        keys[first : first + queries, row] = k[row].swapaxes(0, 1)
        values[first : first + queries, row] = v[row].swapaxes(0, 1)
    for row, first in enumerate(offsets):
        length = first + queries
        slots = np.full(length, row)
        if beams is not None:
            slot = row
            for position in reversed(range(first)):
                if position < offsets[slot]:
                    slot = int(beams[position, slot])
                slots[position] = slot
        scoring = _Scoring(op, "lower_right", (row, heads, queries, length), q.shape[3], given)
        readers = (_cache_reader(cache, slots, heads) for cache in (keys, values))
        yield from _attend(scoring, row, shape, q[row], *readers)


def head_matmul(
    op: HeadMatmulOp, shape: Shape, a: Array, b: Array, kv_lengths: Array | None = None
) -> Iterator[Piece]:
    batch, heads, queries, columns = shape
    for row in range(batch):
        length = b.shape[2] if kv_lengths is None else int(kv_lengths[row])
        left, width = (a[row], length) if op.transpose_b else (a[row, :, :, :length], columns)
        read = _reader(b[row], heads)
        for where in tiles((heads, queries), max(width, left.shape[2])):
            values, sums = _product(left[where], read, where[0], width, op.transpose_b)
            yield Piece((row, *where, slice(width)), values, sums)


def masked_softmax(op: MaskedSoftmaxOp, shape: Shape, scores: Array, **given: Array) -> Iterator[Piece]:
    batch, heads, queries, keys = shape
    for row in range(batch):
        length = int(given["kv_lengths"][row]) if "kv_lengths" in given else keys
        scoring = _Scoring(op, op.causal, (row, heads, queries, length), 1, given)
        for where in tiles((heads, queries), length):
            index = (*where, slice(length))
            weights = scoring.weights(scores[row][index].astype(np.float64), where)
            yield Piece((row, *index), weights, weights)


class _Scoring:
    """What turns the dot products of one batch row into weights."""

    def __init__(
        self, op: ScoringOp, causal: str, place: Shape, head_size: int, given: Mapping[str, Array]
    ) -> None:
        self.op, self.causal, self.given = op, bool(causal), given
        self.row, _, queries, self.length = place
        self.first = self.length - queries if causal == "lower_right" else 0
        self.scale = float(given.get("dynamic_scale", op.scale_for(head_size)))

    def _part(self, name: str, where: Index) -> Array:
        part = take(self.given[name], (slice(self.row, self.row + 1), *where, slice(self.length)))
        return part[0] if part.ndim == 4 else part

    def _modified(self, scores: Array, where: Index) -> tuple[Array, Array]:
        """The scores after `score_mod`, and what `mask_mod` hides."""
        if not self.op.mods:
            return scores, np.zeros((), bool)
        inputs = [self._part(name, where) for name in self.op.named_operands if is_mod_input(name)]
        arrays: dict[SSAValue | None, Array] = dict(zip(self.op.mods.block.args, [scores, *inputs]))
        for op in self.op.mods.ops:
            if isinstance(op, ElementwiseOp):
                operands = {name: arrays[value] for name, value in op.named_operands.items()}
                shape = np.broadcast_shapes(*(array.shape for array in operands.values()))
                arrays[op.output] = result = np.zeros(shape, element_of(op.output).dtype)
                for block in elementwise(op, shape, **operands):
                    result[block.where] = block.values
            elif op.results:
                arrays[op.results[0]] = np.asarray(constant_array(op.results[0]))
        modified = np.broadcast_to(arrays.get(self.op.mod(F32), scores), scores.shape)
        return modified.astype(np.float64), ~arrays.get(self.op.mod(BOOL), np.ones((), bool))

    def weights(self, dots: Array, where: Index) -> Array:
        scores, hidden = self._modified(dots * self.scale, where)
        if softcap := self.given.get("dynamic_softcap", self.op.softcap):
            scores = softcap * np.tanh(scores / softcap)
        ahead = np.arange(self.length) - (self.first + positions(where[1]))[:, None]
        left, right = map(int, self.given.get("dynamic_window", self.op.window))
        hidden = hidden | (self.causal & (ahead > 0))
        hidden = hidden | ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
        if "mask" in self.given and (mask := self._part("mask", where)).dtype == np.bool_:
            hidden = hidden | ~mask
        elif "mask" in self.given:
            scores = scores + mask.astype(np.float64)
            if not self.op.spelled:
                hidden = hidden | (mask == -np.inf)
        scores = np.where(hidden, -np.inf, scores)
        if "sinks" in self.given:
            sinks = np.broadcast_to(self.given["sinks"][where[0], None, None], (*scores.shape[:-1], 1))
            scores = np.concatenate([scores, sinks], -1)
        weights = normalized(scores, self.op.spelled == "plain")[..., : self.length]
        return np.where(np.isnan(weights), 0, weights) if self.op.spelled == "guarded" else weights


def _attend(scoring: _Scoring, row: int, shape: Shape, q: Array, keys: Read, values: Read) -> Iterator[Piece]:
    _, heads, queries, value_size = shape
    for where in tiles((heads, queries), max(scoring.length, value_size)):
        dots, dot_sums = _product(q[where], keys, where[0], scoring.length, transposed=True)
        weights = scoring.weights(dots, where)
        mixed, sums = _product(weights, values, where[0], value_size, transposed=False)
        # Scores are rounded before the exponential, so large ones that compete move the weights.
        doubt = np.nansum(weights * (1 - weights) * dot_sums, -1, keepdims=True)
        yield Piece((row, *where), mixed, sums * (1 + doubt * abs(scoring.scale) / 100))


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
