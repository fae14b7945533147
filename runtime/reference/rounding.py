"""The ways to round what the reference computes: as the IR says, not at all, or at random and too coarsely.

Runs of the last kind show how far rounding can move each element of a result, through any chain of ops.
"""

from collections.abc import Mapping

import numpy as np
from xdsl.dialects.func import ReturnOp

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import BF16, Array, computed_in, element_of
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp
from shapewise.dialects.products import GroupedMatmulOp, QMatmulOp
from shapewise.runtime.reference.blocks import Piece

SUM_TOLERANCE = 2e-5
"""How far a sum in f32 may be off, as a share of the sum of its absolute terms."""

_COARSER = 4  # than any right kernel, so that each run errs more than it in most elements
_LONGEST_INT8_BLOCK = 256
_ROUNDED_ONCE = {"add", "sub", "mul", "div", "sqrt", "max", "min", "neg", "abs", "round", "where", "cast"}


def precision(dtype: np.dtype) -> tuple[float, float]:
    """The largest relative gap between two values of a float type, and the least value that is held to it."""
    from ml_dtypes import finfo

    info = finfo(dtype)
    return float(info.eps), max(float(info.smallest_subnormal), float(np.finfo(np.float32).tiny))


class Rounding:
    """Each result is rounded once, to its type."""

    def dtype(self, op: SwOp) -> np.dtype:
        return element_of(op.output).dtype

    def operands(self, op: SwOp, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        return arrays

    def result(self, op: SwOp, block: Piece) -> Array:
        return _round(block.values, self.dtype(op))


class Unrounded(Rounding):
    """Every narrow float is f32, as inside a kernel."""

    def dtype(self, op: SwOp) -> np.dtype:
        return computed_in(element_of(op.output)).dtype


class Shaken(Rounding):
    """Values are snapped to a random grid. Unlike noise, that makes equal terms err alike, as they do."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.has_shaken = False

    def operands(self, op: SwOp, arrays: Mapping[str, Array]) -> Mapping[str, Array]:
        if isinstance(op, QMatmulOp | GroupedMatmulOp) and op.activations == "int8":
            x = arrays["x"].astype(np.float64)
            return {**arrays, "x": self._snapped(x, _largest_nearby(x) / 127, phase=0)}
        return arrays

    def result(self, op: SwOp, block: Piece) -> Array:
        rounded = super().result(op, block)
        is_last = all(isinstance(use.operation, ReturnOp) for use in op.output.uses)
        if is_last or not element_of(op.output).is_float:
            return rounded
        step = _gaps(block.values, rounded.dtype)
        if isinstance(op, ElementwiseOp | ReduceOp) and op.kind in _ROUNDED_ONCE:
            step = np.where(rounded == block.values, 0, step)
        else:
            step = np.maximum(step, SUM_TOLERANCE / 2 * np.abs(block.sums).reshape(step.shape))
        return _round(self._snapped(block.values, step, self.rng.random()), rounded.dtype)

    def _snapped(self, values: Array, step: Array, phase: float) -> Array:
        self.has_shaken = True
        step = step * self.rng.uniform(1, 2)
        error = step * (np.rint(values / step + phase) - phase) - values
        return np.asarray(values + _COARSER * np.where(np.isfinite(error), error, 0))


def _gaps(values: Array, dtype: np.dtype) -> Array:
    """The distance from each value to the next of that type."""
    relative, least = precision(dtype)
    return np.where(values == 0, 0, np.maximum(np.ldexp(relative / 2, np.frexp(values)[1]), 2 * least))


def _largest_nearby(x: Array) -> Array:
    """At least the largest magnitude in each value's block, wherever a kernel starts its blocks."""
    depth = x.shape[-1]
    if not x.size:
        return x
    tops = np.maximum.reduceat(np.abs(x), np.arange(0, depth, _LONGEST_INT8_BLOCK), -1)
    tops = np.pad(tops, [(0, 0)] * (x.ndim - 1) + [(1, 1)])
    tops = np.maximum.reduce([tops[..., :-2], tops[..., 1:-1], tops[..., 2:]])
    return tops[..., np.arange(depth) // _LONGEST_INT8_BLOCK]


def _round(exact: Array, dtype: np.dtype) -> Array:
    if dtype.name != BF16.dtype_name:
        return exact.astype(dtype)
    # The cast to bf16 goes through f32. Rounding that step to odd keeps it from rounding twice.
    near = np.asarray(exact, np.float32)
    toward = np.where(exact > near, np.float32(np.inf), np.float32(-np.inf))
    inexact_and_even = (near != exact) & (near.view(np.uint32) & 1 == 0)
    return np.where(inexact_and_even, np.nextafter(near, toward), near).astype(dtype)
