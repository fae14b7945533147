"""Reading the `Problem` of an attention op off the IR."""

from typing import Any

from shapewise.dialects.attention import AttentionOp, CachedAttentionOp, HeadMatmulOp
from shapewise.dialects.elements import BOOL, ELEMENTS, F32
from shapewise.dialects.sizes import Shape
from shapewise.lowering.kernels.attention.schedule import Heads
from shapewise.lowering.kernels.family import ValueShapes, types_of
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.product.describe import as_x_and_w, product_sizes


def _scoring(op: AttentionOp | CachedAttentionOp, causal: str) -> dict[str, Any]:
    options = {
        "causal": causal,
        "window": list(op.window) if max(op.window) >= 0 else None,
        "softcap": op.softcap or bool(op.dynamic_softcap),
        "score_mod": bool(op.mod(F32)),
        "mask_mod": bool(op.mod(BOOL)),
    }
    return {name: value for name, value in options.items() if value}


def attention_problem(
    op: Kind, q: Shape, k: Shape, v: Shape, types: dict[str, str], options: dict[str, Any]
) -> Problem:
    names = ("batch", "heads", "kv_heads", "queries", "keys", "head_size", "value_size")
    types = {
        name: element for name, element in types.items() if not name.startswith(("dynamic_", "mod_inputs"))
    }
    return Problem(op, dict(zip(names, (q[0], q[1], k[1], q[2], k[2], q[3], v[3]))), types, options)


def heads_of(problem: Problem) -> Heads:
    """A problem has no strides: keys are taken to be dense, unless they lie in a cache among other heads."""
    sizes, is_cached = problem.sizes, problem.op == Kind.CACHED_ATTENTION
    return Heads(
        max(1, sizes["heads"] // sizes["kv_heads"]),
        sizes["head_size"],
        sizes["value_size"],
        ELEMENTS[problem.types["keys" if is_cached else "k"]],
        is_dense=not is_cached,
        has_mods=bool(problem.options.keys() & {"score_mod", "mask_mod"}),
    )


def describe_attention(op: AttentionOp, shapes: ValueShapes) -> Problem:
    q, k, v = shapes[op.q], shapes[op.k], shapes[op.v]
    return attention_problem(Kind.ATTENTION, q, k, v, types_of(op), _scoring(op, op.causal))


def describe_cached(op: CachedAttentionOp, shapes: ValueShapes) -> Problem:
    """The offset changes with every call, so the plan is for a cache that is half full."""
    (*heads, queries, size), positions = shapes[op.k], shapes[op.keys][0]
    k, options = (*heads, max(queries, positions // 2), size), _scoring(op, "lower_right")
    return attention_problem(Kind.CACHED_ATTENTION, shapes[op.q], k, shapes[op.v], types_of(op), options)


def describe_head_matmul(op: HeadMatmulOp, shapes: ValueShapes) -> Problem:
    (batch, heads, rows, depth), kv_heads = shapes[op.a], shapes[op.b][1]
    sizes = product_sizes(batch * kv_heads, heads // kv_heads * rows, shapes[op.result][3], depth)
    options = {"weights": "along_k" if op.transpose_b else "along_n"}
    return Problem(Kind.MATMUL, sizes, as_x_and_w(types_of(op)), options)
