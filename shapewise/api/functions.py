"""The ops as Python functions. Each builds the same IR, and runs the same pipeline, as a file would."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shapewise.api.one_op import dispatcher_for
from shapewise.api.packing import PackedWeights
from shapewise.dialects.attention import AttentionOp, CachedAttentionOp
from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, QMatmulOp
from shapewise.execution.dispatch import LAYOUT
from shapewise.execution.settings import ambient
from shapewise.execution.variants import remember
from shapewise.runtime.arguments import as_array

# For each op: its operands, of which the first few are required, and its options.
_NAMES: dict[type[SwOp], tuple[int, tuple[str, ...], tuple[str, ...]]] = {
    AttentionOp: (3, ("q", "k", "v", "mask", "kv_lengths"), ("causal", "scale", "window", "softcap")),
    CachedAttentionOp: (
        6,
        ("q", "k", "v", "keys", "values", "offset", "mask", "beams"),
        ("scale", "window", "softcap"),
    ),
    MatmulOp: (2, ("a", "b", "bias"), ()),
    QMatmulOp: (1, ("x", "bias"), ("activations",)),
    GroupedMatmulOp: (1, ("x", "group_ids", "row_counts", "row_scales"), ()),
}
_launches: dict[Any, Any] = {}


def _call(kind: type[SwOp], operands: tuple[Any, ...], options: tuple[Any, ...], packed: Any = None) -> Array:
    """A call like an earlier one goes straight to that one's launch."""
    given = [operand for operand in operands if operand is not None]
    try:
        signature = packed and packed._signature
        key: Any = (kind, options, ambient(), signature, *map(type, operands), *map(LAYOUT, given))
        launch = _launches.get(key)
    except (AttributeError, TypeError):  # not arrays
        key = launch = None
    if packed:
        given += packed._arrays
    if launch:
        return launch(tuple(given))[0]

    required, operand_names, option_names = _NAMES[kind]
    pairs = enumerate(zip(operand_names, operands))
    arrays = {name: as_array(value, name) for i, (name, value) in pairs if i < required or value is not None}
    dispatcher = dispatcher_for(kind, arrays, dict(zip(option_names, options)), packed)
    (result,) = dispatcher(tuple(given))
    if key and (launch := dispatcher.known_launch(given)):
        remember(_launches, key, launch)
    return result


def _sides(window: Any) -> Any:
    return tuple(window) if isinstance(window, list) else window


def _checked(packed: Any) -> PackedWeights:
    if not isinstance(packed, PackedWeights):
        raise ShapewiseError(
            f"argument 'packed' must come from pack_weights, not be a {type(packed).__name__}"
        )
    return packed


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    causal: str | None = None,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    kv_lengths: Array | None = None,
) -> Array:
    """Attention of q [B, H, Lq, D] over k [B, Hkv, Lk, D] and v [B, Hkv, Lk, Dv]."""
    return _call(AttentionOp, (q, k, v, mask, kv_lengths), (causal, scale, _sides(window), softcap))


def cached_attention(
    q: Array,
    k: Array,
    v: Array,
    keys: Array,
    values: Array,
    offset: int,
    mask: Array | None = None,
    *,
    beams: Array | None = None,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
) -> Array:
    """Write k and v into the caches [positions, B, Hkv, D] at `offset`, then attend causally over them."""
    position = np.asarray(offset) if type(offset) is int else offset
    operands = (q, k, v, keys, values, position, mask, beams)
    return _call(CachedAttentionOp, operands, (scale, _sides(window), softcap))


def matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    """`a @ b + bias`, summed in f32 and rounded once."""
    return _call(MatmulOp, (a, b, bias), ())


def qmatmul(
    x: Array, packed: PackedWeights, bias: Array | None = None, *, activations: str = "float"
) -> Array:
    """x [..., K] times packed weights [N, K], transposed."""
    return _call(QMatmulOp, (x, bias), (activations,), _checked(packed))


def grouped_matmul(
    x: Array,
    packed: PackedWeights,
    group_ids: Array | None = None,
    *,
    row_counts: Array | None = None,
    row_scales: Array | None = None,
) -> Array:
    """Each row times its expert's weights: x [M, K] with `group_ids`, or [G, M, K] with `row_counts`."""
    return _call(GroupedMatmulOp, (x, group_ids, row_counts, row_scales), (), _checked(packed))
