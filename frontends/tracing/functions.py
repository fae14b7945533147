"""The ops as Python functions. On traced values they add to the graph; on arrays they are jitted."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from shapewise.dialects.elements import I32, I64, Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.graph import Graph, layers, products, reductions
from shapewise.graph import attention as attention_ops
from shapewise.graph.captures import StandIn
from shapewise.graph.tensor import graph_of
from shapewise.lowering.kernels.problem import bucket
from shapewise.runtime.arguments import as_array
from shapewise.tracing.jit import Jitted, Slot
from shapewise.tracing.packing import PackedWeights
from shapewise.tracing.reach import Reach
from shapewise.tracing.tracing import TRACING, Run

Axes = Callable[[tuple[int, ...]], Sequence[int]]
_INDICES = ("kv_lengths", "beams", "group_ids", "row_counts", "offset")
_READY = {np.ndarray, type(None)}


def _ones(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size == 1]


class _Function(Jitted):
    """It is called with its operands and then its options, by position. An operand with a `?` may be None.

    Sizes are dynamic, but for the axes that `static` gives: what a model fixes, and a 1 that broadcasts.
    """

    def __init__(self, build: Callable[..., Any], operands: str, options: str = "", **static: Axes) -> None:
        super().__init__(build, None, True, {})
        self._operands, self._static = operands.replace("?", "").split(), static
        self._required = len(self._operands) - operands.count("?")
        self._all = [*self._operands, *options.split()]

    def of(self, operands: tuple[Any, ...], *options: Any) -> Any:
        graph = TRACING.get()
        if graph is None and not _READY.issuperset(map(type, operands)):
            graph = graph_of(*operands)
            operands = operands if graph else tuple(map(_as_operand, self._operands, operands))
        return self._nested(graph, operands + options, None) if graph else self._run(operands + options, None)

    def _nested(self, graph: Graph, args: Any, kwargs: Any) -> Any:
        arguments = self._bound((graph.constant(args[0]), *args[1:]), kwargs)[0]
        mods = [value for value in arguments.values() if callable(value)]
        # So that a mod can index the arrays that it reaches.
        with Reach(mods).standing_in(lambda array: StandIn(array, None)):
            return graph.apply(self._function, (), arguments)

    def _bound(self, args: Any, kwargs: Any) -> tuple[dict[str, Any], Run]:
        for name, value in zip(self._operands[: self._required], args):
            if value is None:
                as_array(value, name)
        return dict(zip(self._all, args)), lambda arguments: self._function(**arguments)

    def _slot(self, name: str, array: Array) -> Slot:
        static = self._static.get(name, _ones)(array.shape)
        shape = tuple([size if axis in static else None for axis, size in enumerate(array.shape)])
        is_converted = name in _INDICES and array.dtype != I32.dtype
        return shape, I64.dtype if is_converted else array.dtype, False

    def _new_graph(self) -> Graph:
        """It follows no Python, so one program serves all its callers."""
        return Graph()


def _as_operand(name: str, value: Any) -> Array | None:
    if name in ("keys", "values") and not isinstance(value, np.ndarray):
        raise ShapewiseError(f"argument '{name}' is updated in place, so it must be a writable NumPy array")
    return None if value is None else as_array(value, name)


def _none(shape: tuple[int, ...]) -> Sequence[int]:
    return ()


def _is_round(size: int) -> bool:
    """16, 24, 32, 48 and so on. Models favour them, and a growing length meets two for each doubling."""
    return size >= 16 and size == bucket(size)


def _round_rows(shape: tuple[int, ...]) -> Sequence[int]:
    return (len(shape) - 1,) if shape and (shape[-1] == 1 or _is_round(shape[-1])) else ()


def _last(shape: tuple[int, ...]) -> Sequence[int]:
    return (len(shape) - 1,)


def _heads(shape: tuple[int, ...]) -> Sequence[int]:
    return (1, 3)


def _new_heads(shape: tuple[int, ...]) -> Sequence[int]:
    """A decoding step has code of its own."""
    return (1, 2, 3) if shape[2:3] == (1,) else (1, 3)


def _leading_ones(shape: tuple[int, ...]) -> Sequence[int]:
    return _ones(shape[:-1])


def _batch_ones(shape: tuple[int, ...]) -> Sequence[int]:
    return _ones(shape[:-2])


_SCORING = "scale window softcap score_mod mask_mod"
_OF_ATTENTION: dict[str, Axes] = {"q": _new_heads, "mask": _leading_ones, "window": _last, "sinks": _last}
_attention = _Function(
    attention_ops.attention,
    "q k v mask? kv_lengths? sinks?",
    f"causal {_SCORING}",
    k=_heads,
    v=_heads,
    kv_lengths=_none,
    **_OF_ATTENTION,
)
_cached_attention = _Function(
    attention_ops.cached_attention,
    "q k v keys values offset mask? beams? sinks?",
    _SCORING,
    **dict.fromkeys(("k", "v"), _new_heads),
    **dict.fromkeys(("keys", "values"), lambda shape: (2, 3)),
    **dict.fromkeys(("offset", "beams"), _none),
    **_OF_ATTENTION,
)
_matmul = _Function(products.matmul, "a b bias?", a=_batch_ones, b=_batch_ones)
_qmatmul = _Function(products.qmatmul, "x bias?", "packed activations", x=_last, bias=_last)
_grouped_matmul = _Function(
    products.grouped_matmul,
    "x group_ids? row_counts? row_scales?",
    "packed activations",
    **dict.fromkeys(("x", "row_scales"), _last),
    **dict.fromkeys(("group_ids", "row_counts"), _none),
)
_softmax = _Function(layers.softmax, "x", x=_round_rows)
_top_k = _Function(reductions.top_k, "x", "k", x=_round_rows)
_silu = _Function(layers.silu, "x", x=_round_rows)
_gelu = _Function(layers.gelu, "x", "approximate", x=_round_rows)
_rms_norm = _Function(layers.rms_norm, "x gain", "eps", x=_round_rows, gain=_round_rows)
_layer_norm = _Function(
    layers.layer_norm, "x gain bias", "eps", **dict.fromkeys(("x", "gain", "bias"), _round_rows)
)


def _scoring(scale: Any, window: Any, softcap: Any) -> tuple[Any, Any, Any]:
    """On arrays they are operands, so that a new value needs no compile. The op refuses what is amiss."""
    window = tuple(window) if isinstance(window, list) else window
    if (scale is None and window is None and softcap is None) or TRACING.get():
        return scale, window, softcap
    try:
        sides = _sides(*window) if isinstance(window, tuple) and len(window) == 2 else window
        return _number(scale, -3e38), sides, _number(softcap, 1e-30)
    except TypeError:  # not hashable
        return scale, window, softcap


@lru_cache(256, typed=True)
def _number(value: Any, least: float) -> Any:
    is_valid = isinstance(value, Real) and not isinstance(value, bool) and least <= value < 3e38  # type: ignore[operator]
    return np.array(value, np.float32) if is_valid else value


@lru_cache(256, typed=True)
def _sides(*sides: Any) -> Any:
    is_valid = all(isinstance(side, int | np.integer) and -1 <= side < 2**62 for side in sides)
    if not is_valid or all(side <= 0 or _is_round(side) or _is_round(side + 1) for side in map(int, sides)):
        return tuple(side.item() if isinstance(side, np.generic) else side for side in sides)
    return np.array(sides, np.int64)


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
    sinks: Array | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
) -> Array:
    """Attention of q [B, H, Lq, D] over k [B, Hkv, Lk, D] and v [B, Hkv, Lk, Dv]."""
    scoring = _scoring(scale, window, softcap)
    return _attention.of((q, k, v, mask, kv_lengths, sinks), causal, *scoring, score_mod, mask_mod)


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
    sinks: Array | None = None,
    scale: float | None = None,
    window: Sequence[int] | None = None,
    softcap: float | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
) -> Array:
    """Write k and v into the caches [positions, B, Hkv, D] at `offset`, then attend causally over them."""
    position = np.asarray(offset) if type(offset) is int else offset
    operands = (q, k, v, keys, values, position, mask, beams, sinks)
    return _cached_attention.of(operands, *_scoring(scale, window, softcap), score_mod, mask_mod)


def matmul(a: Array, b: Array, bias: Array | None = None) -> Array:
    """`a @ b + bias`, summed in f32 and rounded once."""
    return _matmul.of((a, b, bias))


def qmatmul(
    x: Array, packed: PackedWeights, bias: Array | None = None, *, activations: str = "float"
) -> Array:
    """x [..., K] times packed weights [N, K], transposed."""
    return _qmatmul.of((x, bias), packed, activations)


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
    return _grouped_matmul.of((x, group_ids, row_counts, row_scales), packed, activations)


def softmax(x: Array) -> Array:
    """Along the last axis. A row of -inf gives zeros."""
    return _softmax.of((x,))


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """The k greatest values along the last axis, and their indices. NaN is the greatest of all."""
    return _top_k.of((x,), int(k) if isinstance(k, np.integer) else k)


def silu(x: Array) -> Array:
    """`x * sigmoid(x)`."""
    return _silu.of((x,))


def gelu(x: Array, approximate: bool = False) -> Array:
    """With erf, or else in its tanh form."""
    return _gelu.of((x,), bool(approximate))


def rms_norm(x: Array, gain: Array, eps: float = 1e-5) -> Array:
    """`x / sqrt(mean(x * x) + eps) * gain`, along the last axis."""
    return _rms_norm.of((x, gain), eps)


def layer_norm(x: Array, gain: Array, bias: Array, eps: float = 1e-5) -> Array:
    """`(x - mean) / sqrt(variance + eps) * gain + bias`, along the last axis."""
    return _layer_norm.of((x, gain, bias), eps)
