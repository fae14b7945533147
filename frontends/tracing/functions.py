"""The ops as Python functions. On traced values they add to the graph; on arrays they run at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import attention as attention_ops
from shapewise.graph import layers, products, reductions
from shapewise.graph.tensor import graph_of
from shapewise.runtime.arguments import as_array
from shapewise.runtime.calls.dispatch import LAYOUT
from shapewise.runtime.calls.settings import ambient
from shapewise.runtime.calls.variants import remember
from shapewise.tracing.closures import with_arrays
from shapewise.tracing.packing import PackedWeights
from shapewise.tracing.plain import Function, program_for
from shapewise.tracing.tracing import TRACING

_SCORING = ("scale", "window", "softcap", "score_mod", "mask_mod")
# For each function: its operands, of which the first few are required, and its options.
_NAMES: dict[Function, tuple[int, tuple[str, ...], tuple[str, ...]]] = {
    attention_ops.attention: (3, ("q", "k", "v", "mask", "kv_lengths"), ("causal", *_SCORING)),
    attention_ops.cached_attention: (
        6,
        ("q", "k", "v", "keys", "values", "offset", "mask", "beams"),
        _SCORING,
    ),
    products.matmul: (2, ("a", "b", "bias"), ()),
    products.qmatmul: (1, ("x", "bias"), ("activations",)),
    products.grouped_matmul: (1, ("x", "group_ids", "row_counts", "row_scales"), ("activations",)),
    reductions.top_k: (1, ("x",), ("k",)),
    layers.softmax: (1, ("x",), ()),
    layers.silu: (1, ("x",), ()),
    layers.gelu: (1, ("x",), ("approximate",)),
    layers.rms_norm: (2, ("x", "gain"), ("eps",)),
    layers.layer_norm: (3, ("x", "gain", "bias"), ("eps",)),
}
_launches: dict[Any, Any] = {}


def _call(
    function: Function,
    operands: tuple[Any, ...],
    options: tuple[Any, ...],
    packed: Any = None,
    has_mods: bool = False,
) -> Any:
    """A call like an earlier one goes straight to that one's launch."""
    if graph := TRACING.get():
        return _traced(graph, function, operands, options, packed)
    given = [operand for operand in operands if operand is not None]
    numbers = options
    if has_mods:
        with_arrays(list(filter(callable, options)), given.append, parts := list[Any]())
        numbers = (*(callable(option) or option for option in options), *parts)
    try:
        signature = None if packed is None else packed._signature
        key: Any = (function, numbers, ambient(), signature, *map(type, operands), *map(LAYOUT, given))
        launch = _launches.get(key)
    except (AttributeError, TypeError):  # not arrays
        key = launch = None
    if launch:
        results = launch((*given, *packed._arrays) if packed else tuple(given))
        return results[0] if len(results) == 1 else tuple(results)
    if graph := graph_of(*given, packed):
        return _traced(graph, function, operands, options, packed)

    required, operand_names, option_names = _NAMES[function]
    pairs = enumerate(zip(operand_names, operands))
    arrays = {name: as_array(value, name) for i, (name, value) in pairs if i < required or value is not None}
    if function in (products.qmatmul, products.grouped_matmul):
        given += _checked(packed)._arrays
    dispatcher, late = program_for(function, arrays, dict(zip(option_names, options)), packed)
    results = dispatcher((*given, *late))
    if key and all(isinstance(x, np.ndarray) for x in given):
        known = dispatcher.launch_for((*given, *late))
        remember(_launches, key, (lambda arrays: known(arrays + late)) if late else known)
    return results[0] if len(results) == 1 else tuple(results)


def _traced(graph: Any, function: Function, operands: Any, options: Any, packed: Any) -> Any:
    _, operand_names, option_names = _NAMES[function]
    named = dict(zip(operand_names, (graph.constant(operands[0]), *operands[1:])))
    for name, value in zip(option_names, options):
        named[name] = with_arrays(value, graph.constant, []) if callable(value) else value
    if function in (products.qmatmul, products.grouped_matmul):
        named["packed"] = packed
    return function(**named)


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
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
) -> Array:
    """Attention of q [B, H, Lq, D] over k [B, Hkv, Lk, D] and v [B, Hkv, Lk, Dv]."""
    options = (causal, scale, _sides(window), softcap, score_mod, mask_mod)
    has_mods = score_mod is not None or mask_mod is not None
    return _call(attention_ops.attention, (q, k, v, mask, kv_lengths), options, None, has_mods)


def cached_attention(
    q: Array,
    k: Array,
    v: Array,
    keys: Array,
    values: Array,
    offset: Any,
    mask: Array | None = None,
    *,
    beams: Array | None = None,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
) -> Array:
    """Write k and v into the caches [positions, B, Hkv, D] at `offset`, then attend causally over them."""
    position = np.asarray(offset) if type(offset) is int else offset
    operands = (q, k, v, keys, values, position, mask, beams)
    options = (scale, _sides(window), softcap, score_mod, mask_mod)
    has_mods = score_mod is not None or mask_mod is not None
    return _call(attention_ops.cached_attention, operands, options, None, has_mods)


def matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    """`a @ b + bias`, summed in f32 and rounded once."""
    return _call(products.matmul, (a, b, bias), ())


def qmatmul(
    x: Array, packed: PackedWeights, bias: Array | None = None, *, activations: str = "float"
) -> Array:
    """x [..., K] times packed weights [N, K], transposed."""
    return _call(products.qmatmul, (x, bias), (activations,), packed)


def grouped_matmul(
    x: Array,
    packed: PackedWeights,
    group_ids: Array | None = None,
    *,
    row_counts: Array | None = None,
    row_scales: Array | None = None,
    activations: str = "float",
) -> Array:
    """Each row times its expert's weights: x [M, K] with `group_ids`, or [G, M, K] with `row_counts`."""
    return _call(products.grouped_matmul, (x, group_ids, row_counts, row_scales), (activations,), packed)


def softmax(x: Array) -> Array:
    """Along the last axis. A row of -inf gives zeros."""
    return _call(layers.softmax, (x,), ())


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """The k greatest values along the last axis, and their indices. NaN is the greatest of all."""
    return _call(reductions.top_k, (x,), (k,))


def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return _call(layers.silu, (x,), ())


def gelu(x: Array, approximate: bool = False) -> Array:
    """With erf, or else in its tanh form."""
    return _call(layers.gelu, (x,), (approximate,))


def rms_norm(x: Array, gain: Array, eps: float = 1e-5) -> Array:
    """`x / sqrt(mean(x * x) + eps) * gain`, along the last axis."""
    return _call(layers.rms_norm, (x, gain), (eps,))


def layer_norm(x: Array, gain: Array, bias: Array, eps: float = 1e-5) -> Array:
    """`(x - mean) / sqrt(variance + eps) * gain + bias`, along the last axis."""
    return _call(layers.layer_norm, (x, gain, bias), (eps,))
