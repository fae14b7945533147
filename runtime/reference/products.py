"""The matrix products."""

from collections.abc import Iterator

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import blaming
from shapewise.dialects.panels import OWN_FORMATS, OwnFormat
from shapewise.dialects.products import (
    DequantizeOp,
    GatherRowsOp,
    GroupedMatmulOp,
    MatmulOp,
    QMatmulOp,
    QuantizedOp,
    WeightedOp,
)
from shapewise.dialects.sizes import Shape
from shapewise.runtime.reference.blocks import Index, Load, Piece, loader, multiply, positions, take, tiles


def matmul(op: MatmulOp, shape: Shape, a: Array, b: Array, bias: Array | None = None) -> Iterator[Piece]:
    # A vector is a matrix of one row or column, and the result lacks that axis.
    missing = [axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1]
    weights = b[None] if b.ndim == 1 else b if op.transpose_b else b.swapaxes(-1, -2)
    return _biased_product(a, loader(weights), bias, shape, missing)


def qmatmul(
    op: QMatmulOp,
    shape: Shape,
    x: Array,
    w: Array,
    scales: Array | None = None,
    zero_points: Array | None = None,
    bias: Array | None = None,
) -> Iterator[Piece]:
    """x is never quantized here: what int8 activations lose counts as their error."""
    return _biased_product(x, _dequantized(op, w, scales, zero_points), bias, shape, [-2] * (x.ndim == 1))


def dequantize(
    op: DequantizeOp, shape: Shape, w: Array, scales: Array | None = None, zero_points: Array | None = None
) -> Iterator[Piece]:
    for index in tiles(shape):
        weights = _dequantized(op, w, scales, zero_points)(index)
        yield Piece(index, weights, weights)


def gather_rows(
    op: GatherRowsOp,
    shape: Shape,
    ids: Array,
    w: Array,
    scales: Array | None = None,
    zero_points: Array | None = None,
) -> Iterator[Piece]:
    load = _dequantized(op, w, scales, zero_points)
    for where in np.ndindex(ids.shape):
        row = int(ids[where]) % len(w)
        weights = load((slice(row, row + 1), slice(0, shape[-1])))[0]
        yield Piece((*where, slice(0, shape[-1])), weights, weights)


def grouped_matmul(
    op: GroupedMatmulOp,
    shape: Shape,
    x: Array,
    w: Array,
    scales: Array | None = None,
    row_scales: Array | None = None,
    group_ids: Array | None = None,
    row_counts: Array | None = None,
    zero_points: Array | None = None,
) -> Iterator[Piece]:
    block_columns, block_depth = op.block_shape or (1, 1)

    def one_expert(expert: int, outer: tuple[int, ...], rows: Array) -> Iterator[Piece]:
        stored = _values(op, w[expert])

        def inputs(index: Index) -> Array:
            chosen, k = rows[index[0]], index[1]
            values = x[outer][chosen, k].astype(np.float64)
            if row_scales is not None:
                values *= row_scales[outer][np.ix_(chosen, positions(k) // block_depth)].astype(np.float64)
            return values

        def weights(index: Index) -> Array:
            values = stored(index)
            if scales is not None:
                n, k = map(positions, index)
                blocks = np.ix_(n // block_columns, k // block_depth)
                if zero_points is not None:
                    values -= zero_points[expert][blocks]
                values *= scales[expert][blocks].astype(np.float64)
            return values

        for (m, n), values, sums in multiply(inputs, weights, (len(rows), shape[-1]), x.shape[-1]):
            yield Piece((*outer, rows[m], n), values, sums)

    for expert in range(len(w)):
        if row_counts is not None:
            yield from one_expert(expert, (expert,), np.arange(int(row_counts[expert])))
        else:
            yield from one_expert(expert, (), np.flatnonzero(group_ids == expert))


def _values(op: WeightedOp, matrix: Array) -> Load:
    if not (layout := op.blocks):
        return lambda index: matrix[index[-2:]].astype(np.float64)
    inputs, size, dequantize, _ = OWN_FORMATS.get(layout.format) or _from_gguf(op, layout.format)
    if layout.depth % inputs or layout.depth // inputs * size != matrix.shape[1]:
        raise op.failure(f"w does not hold {layout.depth} weights a row in a format named {layout.format!r}")

    def load(index: Index) -> Array:
        n, k = index[-2:]
        first, end = k.start // inputs, -(-k.stop // inputs)
        rows = np.array(matrix[n, first * size : end * size], order="C")
        with blaming(f"dequantize of {layout.format}", dequantize):
            values = dequantize(rows.reshape(-1, size)) if rows.size else ()
            values = np.asarray(values, np.float64).reshape(len(rows), (end - first) * inputs)
        return values[:, k.start - first * inputs : k.stop - first * inputs]

    return load


def _from_gguf(op: WeightedOp, name: str) -> OwnFormat:
    """A built-in block format means what the gguf package says that it does."""
    try:
        import gguf
    except ImportError:
        raise op.failure(f"the reference reads {name} weights with the gguf package; install it") from None
    if (kind := gguf.GGMLQuantizationType.__members__.get(name)) is None:
        raise op.failure(f"unknown format {name!r}")
    return OwnFormat(*gguf.GGML_QUANT_SIZES[kind], lambda records: gguf.quants.dequantize(records, kind), "")


def _dequantized(op: QuantizedOp, w: Array, scales: Array | None, zero_points: Array | None) -> Load:
    if scales is None:
        return _values(op, w)

    def load(index: Index) -> Array:
        n, k = index[-2:]
        groups = positions(k) // min(op.group_size or w.shape[1], w.shape[1])
        values = w[n, k].astype(np.float64)
        if zero_points is not None:
            values -= zero_points[n, groups]
        return values * scales[n, groups].astype(np.float64)

    return load


def _biased_product(
    a: Array, b: Load, bias: Array | None, shape: Shape, missing: list[int]
) -> Iterator[Piece]:
    addend = np.expand_dims(np.broadcast_to(0.0 if bias is None else bias, shape), missing)
    dropped = tuple(axis % addend.ndim for axis in missing)
    for where, values, sums in multiply(loader(np.atleast_2d(a)), b, addend.shape, a.shape[-1]):
        extra = take(addend, where).astype(np.float64)
        kept = tuple(span for axis, span in enumerate(where) if axis not in dropped)
        yield Piece(kept, (values + extra).squeeze(dropped), sums + np.abs(extra))
