"""What an FX node says about itself. Its `meta["val"]` is a fake of its result, with symbolic sizes."""

import operator
import re
from collections.abc import Hashable
from typing import Any

import torch
from shapewise.graph.places import Place
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

_FRAME = re.compile(r'File "(.*)", line (\d+)')


def fake(value: Any) -> Any:
    return value.meta.get("val") if isinstance(value, fx.Node) else value


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in tree_leaves(fake(node)) if isinstance(x, torch.Tensor)]


def op_of(node: fx.Node) -> OpOverload | None:
    return node.target if isinstance(node.target, OpOverload) else None


def name_of(op: Any) -> str:
    """Such as "mm" or "add.Tensor". A name serves even before its library is imported."""
    return str(op).removeprefix("aten.").removesuffix(".default")


def is_item(node: fx.Node) -> bool:
    """Whether it picks one of an op's several results."""
    return node.target is operator.getitem


def is_view(node: fx.Node) -> bool:
    if is_item(node):
        return is_view(node.all_input_nodes[0])
    return (op := op_of(node)) is not None and (op.is_view or op is torch.ops.aten._unsafe_view.default)


def likeness(node: fx.Node) -> Hashable:
    """Equal for nodes that differ only in which tensors they read, as those of equal layers do."""

    def described(source: fx.Node) -> Any:
        if not isinstance(x := fake(source), torch.Tensor):
            return x
        origin = (source.all_input_nodes[0].target, source.args[1]) if is_item(source) else None
        return origin, x.dtype, x.device, x.layout, x.is_neg(), x.shape

    return node.target, repr(fx.map_arg((node.args, node.kwargs), described)), frozenset(used_results(node))


def used_results(node: fx.Node) -> set[Any]:
    return {user.args[1] for user in node.users if is_item(user) and user.users}


def size_nodes(graph: fx.Graph) -> dict[Any, fx.Node]:
    """The inputs that are dynamic sizes, by their symbols."""
    sizes = [node for node in graph.find_nodes(op="placeholder") if isinstance(fake(node), torch.SymInt)]
    return {symbol: node for node in sizes if (symbol := fake(node).node.expr).is_Symbol}


def axes_in_memory(tensor: torch.Tensor) -> list[int]:
    """From the outermost to the innermost. Comparing symbolic strides themselves would add guards."""

    def typical(stride: Any) -> int:
        if isinstance(stride, int):
            return stride
        return int(stride.node.expr.xreplace(dict.fromkeys(stride.node.expr.free_symbols, 1024)))

    return sorted(range(tensor.ndim), key=lambda axis: -typical(tensor.stride(axis)))


def place_of(node: fx.Node) -> Place | None:
    """The innermost line of the model's Python."""
    frames = _FRAME.findall(node.stack_trace or "")
    return (frames[-1][0], int(frames[-1][1]), 1) if frames else None


def label(node: fx.Node) -> str:
    return f"{node.name} at {place[0]}:{place[1]}" if (place := place_of(node)) else node.name
