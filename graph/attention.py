"""The attention ops, on tensors."""

from numbers import Integral, Real
from typing import Any

import numpy as np
from xdsl.traits import Pure

from shapewise.dialects.attention import AttentionOp, CachedAttentionOp
from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import F32, I32
from shapewise.graph.mods import positions, traced_mods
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


def _check(graph: Any, kind: type[SwOp], operands: list[Any], named: dict[str, Any]) -> None:
    """Positions are made from the operands' shapes, so the op first checks those without its mods."""
    draft = graph.add(kind, *operands, **named).value.owner
    if not draft.has_trait(Pure):  # else it is dropped as dead, unless an equal op is in use
        graph.block.erase_op(draft)


def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    kv_lengths: Any = None,
    sinks: Any = None,
    *,
    score_mod: Any = None,
    mask_mod: Any = None,
    **options: Any,
) -> Tensor:
    graph = graph_of(q)
    operands = [q, k, v]
    named = _options(graph, **options) | {"mask": mask, "kv_lengths": kv_lengths, "sinks": sinks}
    if score_mod is not None or mask_mod is not None:
        _check(graph, AttentionOp, operands, named)
        queries, keys = q.shape[2], graph.constant(k).shape[2]
        i = positions(graph, queries, 2)
        if named.get("causal") == "lower_right":
            length = (
                keys if kv_lengths is None else astype(graph.constant(kv_lengths), I32)[:, None, None, None]
            )
            i = i + (length - queries)
        inputs, named["mods"] = traced_mods(q, i, positions(graph, keys, 3), score_mod, mask_mod)
        operands += inputs
    return graph.add(AttentionOp, *operands, **named)


def cached_attention(
    q: Any,
    k: Any,
    v: Any,
    keys: Any,
    values: Any,
    offset: Any,
    mask: Any = None,
    beams: Any = None,
    sinks: Any = None,
    *,
    score_mod: Any = None,
    mask_mod: Any = None,
    **options: Any,
) -> Tensor:
    graph = graph_of(q)
    operands = [q, k, v, cache := graph.cache(keys), graph.cache(values), offset]
    named = _options(graph, **options) | {"mask": mask, "beams": beams, "sinks": sinks}
    if score_mod is not None or mask_mod is not None:
        _check(graph, CachedAttentionOp, operands, named)
        first, queries = astype(graph.constant(offset), I32), q.shape[2]
        if first.ndim:
            first = first[:, None, None, None]
        # Positions that are not written yet are never scored, and must not index past a table's end.
        j = np.minimum(positions(graph, cache.shape[0], 3), first + (queries - 1))
        inputs, named["mods"] = traced_mods(q, positions(graph, queries, 2) + first, j, score_mod, mask_mod)
        operands += inputs
    return graph.add(CachedAttentionOp, *operands, **named)
