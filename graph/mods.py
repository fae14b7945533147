"""Tracing `score_mod` and `mask_mod` into the region of an attention op.

They run on tensors of positions, so a lookup such as `slopes[h]` is an ordinary small gather with an
ordinary guard. Only what depends on the score, or on the key and more, moves into the region.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from xdsl.dialects.builtin import TensorType
from xdsl.ir import Block, Operation, Region, SSAValue

from shapewise.dialects.constants import is_constant
from shapewise.dialects.elements import BOOL, F32, I32, element_of
from shapewise.dialects.fusion import YieldOp
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.sizes import Dim
from shapewise.graph.pointwise import astype, tensor_in
from shapewise.graph.tensor import Tensor


def positions(graph: Any, size: Dim, axis: int) -> Tensor:
    """The numbers along one axis of [B, H, Lq, Lk]."""
    return astype(graph.iota(0, size), I32).reshape(size, *[1] * (3 - axis))


def traced_mods(
    q: Tensor, i: Tensor, j: Tensor, score_mod: Any, mask_mod: Any
) -> tuple[list[Tensor], Region]:
    """The op's extra operands, and its region."""
    graph, body = q.graph, Block(arg_types=[TensorType(F32.type, [])])
    # A value of no graph stands in for the score. The ops built on it are copied, and then dropped as dead.
    score = graph.tensor(Block(arg_types=body.arg_types).args[0], ())
    point = positions(graph, q.shape[0], 0), positions(graph, q.shape[1], 1), i, j
    graph.small |= {i.value, j.value}
    results = []
    if score_mod is not None:
        results.append(astype(_result(graph, "score_mod", score_mod, (score, *point)), F32))
    if mask_mod is not None:
        results.append(shown := _result(graph, "mask_mod", mask_mod, point))
        if shown.element is not BOOL:
            raise graph.error(f"mask_mod must return booleans, not {shown.element}")
    on_score, on_key = _dependents(graph, score), _dependents(graph, j)
    inputs: list[Tensor] = []

    @cache
    def inside(value: SSAValue) -> SSAValue:
        op, rank_0, tensor = value.owner, TensorType(element_of(value).type, []), graph.tensors[value]
        if tensor is score:
            return body.args[0]
        if isinstance(op, ElementwiseOp) and (value in on_score or (value in on_key and tensor.ndim > 1)):
            operands = [inside(operand) for operand in op.inputs]
            copy: Operation = ElementwiseOp.make(rank_0, *operands, kind=op.kind)
            copy.location = op.location
        elif value in on_score:
            raise graph.error("score_mod can only compute on the score element by element")
        elif isinstance(op, Operation) and is_constant(op) and not tensor.ndim:
            copy = op.clone()
        else:
            inputs.append(tensor)
            return body.insert_arg(rank_0, len(body.args))
        body.add_op(copy)
        return copy.results[0]

    body.add_op(YieldOp(*(inside(result.value) for result in results)))
    return inputs, Region(body)


def _result(graph: Any, name: str, mod: Callable[..., Any], arguments: Sequence[Tensor]) -> Tensor:
    """Errors point into the mod, even where the graph follows no other Python."""
    wanted = (
        f"{name} must be a function of ({'score, ' * (len(arguments) > 4)}b, h, i, j) that returns a value"
    )
    followed, graph.follows_python = graph.follows_python, True
    try:
        if not callable(mod) or not _takes(mod, arguments) or (result := mod(*arguments)) is None:
            raise graph.error(wanted)
        return tensor_in(
            graph, result if isinstance(result, Tensor) else np.asarray(result, like=arguments[0])
        )
    finally:
        graph.follows_python = followed


def _takes(mod: Callable[..., Any], arguments: Sequence[Tensor]) -> bool:
    try:
        inspect.signature(mod).bind(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def _dependents(graph: Any, source: Tensor) -> set[SSAValue]:
    found = {source.value}
    for op in graph.block.ops:
        if not found.isdisjoint(op.operands):
            found.update(op.results)
    return found
