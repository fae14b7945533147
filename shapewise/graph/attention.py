"""The attention ops, on tensors."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from shapewise.dialects.attention import AttentionOp, CachedAttentionOp
from shapewise.dialects.elements import F32
from shapewise.graph.pointwise import astype
from shapewise.graph.tensor import Symbolic, Tensor, graph_of

_WANTED = {
    "scale": "a number",
    "softcap": "a number",
    "window": "(left, right), with -1 for an open side",
    "causal": '"upper_left", "lower_right" or None',
}


def _is_side(side: Any) -> bool:
    return isinstance(side, Integral) and abs(int(side)) < 2**63


def _options(graph: Any, **given: Any) -> dict[str, Any]:
    """As attributes, or as operands where they are traced."""
    options: dict[str, Any] = {}
    for name, value in given.items():
        match name:
            case _ if value is None or (name == "causal" and value is False):
                pass
            case "scale" | "softcap" if isinstance(value, Symbolic):
                options[f"dynamic_{name}"] = astype(graph.constant(value), F32)
            case "window" if isinstance(value, Tensor):
                options["dynamic_window"] = value
            case "scale" | "softcap" if isinstance(value, Real) and not isinstance(value, bool):
                # An int too large for a float is refused, like infinity, by the verifier.
                options[name] = np.inf if isinstance(value, int) and abs(value) >= 2**1023 else float(value)
            case "window" if isinstance(value, tuple | list) and all(map(_is_side, value)):
                options[name] = tuple(map(int, value))
            case "causal" if isinstance(value, str):
                options[name] = value
            case _:
                raise graph.error(f"{name} must be {_WANTED[name]}, not {value!r}")
    return options


def _mods(graph: Any, score_mod: Any, mask_mod: Any) -> None:
    if score_mod is not None or mask_mod is not None:
        raise graph.error("score_mod and mask_mod are not supported")


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    kv_lengths: Any = None,
    *,
    score_mod: Any = None,
    mask_mod: Any = None,
    **options: Any,
) -> Tensor:
    graph = graph_of(q)
    _mods(graph, score_mod, mask_mod)
    return graph.add(AttentionOp, q, k, v, mask=mask, kv_lengths=kv_lengths, **_options(graph, **options))


def cached_attention(
    q: Any,
    k: Any,
    v: Any,
    keys: Any,
    values: Any,
    offset: Any,
    mask: Any = None,
    beams: Any = None,
    *,
    score_mod: Any = None,
    mask_mod: Any = None,
    **options: Any,
) -> Tensor:
    graph = graph_of(q)
    _mods(graph, score_mod, mask_mod)
    operands = (q, k, v, graph.cache(keys), graph.cache(values), offset)
    return graph.add(CachedAttentionOp, *operands, mask=mask, beams=beams, **_options(graph, **options))
