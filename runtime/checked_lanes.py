"""The vector ops that are more than one NumPy expression."""

from typing import Any

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.runtime.checked_buffer import Trap


def dot(sums: Array, a: Array, b: Array) -> Array:
    if sums.dtype == np.float32:
        products: Array = a.astype(np.float32) * b.astype(np.float32)
        return sums + products[1::2] + products[::2]
    exact = sums + (a.astype(np.int64) * b).reshape(len(sums), -1).sum(1)
    if (exact != (result := exact.astype(sums.dtype))).any() or (b.dtype == np.int8 and (b == -128).any()):
        raise Trap("a sum overflows, or b holds -128")
    return result


def look_up(table: tuple[int, ...], places: Array) -> Array:
    if places.max() >= len(table):
        raise Trap(f"looks up entry {places.max()} of {len(table)}")
    return np.array(table, places.dtype).take(places)


def quotient(a: Array, b: Array) -> Array:
    result: Array = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return result


def shift_in_zeros(a: Array, bits: Array) -> Array:
    unsigned = f"u{a.itemsize}"
    return (a.view(unsigned) >> bits.view(unsigned)).view(a.dtype)


def convert(a: Array, dtype: np.dtype[Any]) -> Array:
    if a.dtype.kind != "f" or dtype.kind not in "iu":
        return a.astype(dtype)
    limits = np.iinfo(dtype)
    return np.array([int(max(limits.min, min(x, limits.max))) for x in np.nan_to_num(a).tolist()], dtype)


LANE_HELPERS = {helper.__name__: helper for helper in (dot, look_up, quotient, shift_in_zeros, convert)}
