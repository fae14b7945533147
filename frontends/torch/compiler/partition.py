"""Which nodes of a graph run natively, and the graph that calls their segments."""

import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from shapewise.dialects.errors import ShapewiseError
from shapewise.torch.compiler.nodes import fake, is_item, is_view, likeness, name_of, op_of, size_nodes
from shapewise.torch.compiler.rules import RULES
from shapewise.torch.compiler.rules.layers import ATTENTION
from shapewise.torch.compiler.segment import Segment
from shapewise.torch.compiler.translation import Translation
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols


def obstacles(graph: fx.Graph) -> dict[fx.Node, str | None]:
    """For each op, why it stays in PyTorch, or None. Only translating it can tell."""
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    for node in nodes:
        if name_of(node.target) == ATTENTION:
            # It is compiled for its heads and their size. Asking for a size's value makes Dynamo guard it.
            for x in map(fake, node.args[:3]):
                int(x.shape[1]), int(x.shape[3])
    reasons: dict[fx.Node, str | None] = {}
    sizes, tried = size_nodes(graph), dict[Hashable, str | None]()
    for node in nodes:
        if is_item(node):
            reasons[node] = reasons[node.all_input_nodes[0]]
        else:
            key = likeness(node)
            reasons[node] = tried[key] = tried[key] if key in tried else obstacle(node, sizes)
    return reasons


def obstacle(node: fx.Node, sizes: Mapping[Any, fx.Node]) -> str | None:
    if name_of(node.target) not in RULES:
        return "shapewise has no such op"
    try:
        Translation(sizes).apply(RULES[name_of(node.target)], node)
    except ShapewiseError as error:
        return error.message
    return None


def with_segments(module: fx.GraphModule, reasons: Mapping[fx.Node, str | None]) -> fx.GraphModule:
    """A segment grows until PyTorch needs one of its results. PyTorch's own ops keep their order.

    A view belongs to no one segment. Each side takes its own of the same base, so that those
    which PyTorch sees have the strides and the aliasing that it expects.
    """
    native = {node for node, reason in reasons.items() if not reason}
    views, sizes = set(filter(is_view, native)), size_nodes(module.graph)
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    pending: dict[fx.Node, None] = {}

    def base(node: fx.Node) -> fx.Node:
        return base(node.all_input_nodes[0]) if node in views else node

    def with_views(nodes: Iterable[fx.Node]) -> list[fx.Node]:
        return [
            x for node in nodes for x in (*with_views(filter(views.__contains__, node.all_input_nodes)), node)
        ]

    def is_needed_outside(node: fx.Node) -> bool:
        return any(is_needed_outside(user) if user in views else user not in pending for user in node.users)

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    def as_declared(node: fx.Node) -> fx.Node:
        """Some of PyTorch's kernels, such as batch norm's, give another type than their fakes do."""
        if base(node).op == "placeholder" or base(node) in native or not isinstance(fake(node), torch.Tensor):
            return copy_of(node)
        return graph.call_method("to", (copy_of(node), fake(node).dtype))

    def end_segment() -> None:
        if outputs := list(filter(is_needed_outside, pending)):
            segment = Segment(list(dict.fromkeys(with_views(pending))), outputs, sizes)
            call = graph.call_function(segment.run, tuple(map(as_declared, segment.inputs)))
            for index, node in enumerate(outputs):
                copies[node] = graph.call_function(operator.getitem, (call, index))
        pending.clear()

    for node in module.graph.nodes:
        if node in views or (node in native and is_item(node)):
            continue
        if node in native:
            pending.update(dict.fromkeys([node, *filter(is_item, node.users)]))
        elif node.op == "placeholder" or not _is_arithmetic(node):
            is_update = (op := op_of(node)) is not None and op._schema.is_mutable
            if is_update or any(base(x) in pending for x in _sources(node)):
                end_segment()
            copy_of(node)
    return fx.GraphModule(module, graph)


def _is_arithmetic(node: fx.Node) -> bool:
    """On sizes. Segments fold it, so PyTorch does only what its own ops ask for."""
    is_size = isinstance(fake(node), torch.SymInt)
    return is_size and not free_unbacked_symbols(fake(node))


def _sources(node: fx.Node) -> list[fx.Node]:
    """What it reads, also through the sizes and views that are copied only on demand."""
    direct = node.all_input_nodes
    return direct + [
        x for source in direct if _is_arithmetic(source) or is_view(source) for x in _sources(source)
    ]
