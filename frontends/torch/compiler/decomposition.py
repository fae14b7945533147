"""An op without a rule may have a definition in PyTorch, in terms of ops that have one."""

from functools import cache
from typing import Any

import torch
from shapewise.torch.compiler.nodes import fake, is_item, is_view, name_of, op_of, size_nodes, tensors_of
from shapewise.torch.compiler.partition import obstacle
from shapewise.torch.compiler.rules import RULES
from torch import fx
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves


def decompose(graph: fx.Graph) -> None:
    """Only where every part runs natively, since PyTorch does the whole op faster than its parts."""
    sizes = size_nodes(graph)
    for node in list(graph.nodes):
        if (parts := _definition(node)) and not any(obstacle(x, sizes) for x in parts.nodes if _computes(x)):
            _inline(parts, node)


def _computes(node: fx.Node) -> bool:
    return op_of(node) is not None and not isinstance(fake(node), torch.SymInt)


@cache
def _inner_definitions() -> dict[Any, Any]:
    return {
        op: definition for op, definition in core_aten_decompositions().items() if name_of(op) not in RULES
    }


def _definition(node: fx.Node) -> fx.Graph | None:
    op, given = op_of(node), list(map(fake, node.all_input_nodes))
    if (
        op is None
        or name_of(op) in RULES
        or op not in decomposition_table
        or op._schema.is_mutable
        or is_view(node)
    ):
        return None
    mode = detect_fake_mode(tensors_of(node))
    if not tensors_of(node) or mode is None or free_unbacked_symbols(given):
        return None

    def defined(*values: Any) -> Any:
        value_of = dict(zip(node.all_input_nodes, values)).__getitem__
        arguments, options = fx.map_arg((node.args, node.kwargs), value_of)
        return tree_leaves(decomposition_table[op](*arguments, **options))

    try:
        with mode, enable_python_dispatcher(), torch.no_grad():
            parts = make_fx(defined, _inner_definitions())(*given).graph
    except Exception:  # a definition need not take all that its op does, which then stays in PyTorch
        return None
    parts.eliminate_dead_code()
    is_whole = not parts.find_nodes(op="get_attr") and parts.output_node().all_input_nodes
    return parts if is_whole else None


def _inline(parts: fx.Graph, node: fx.Node) -> None:
    graph = node.graph
    copies = dict(zip(parts.find_nodes(op="placeholder"), node.all_input_nodes))
    with graph.inserting_before(node):
        results: Any = graph.graph_copy(parts, copies)
        for old in [user for user in node.users if is_item(user)] or [node]:
            if old.users:
                # A copy has the op's own strides, and aliases nothing, whatever the last part does.
                result = results[0 if old is node else old.args[1]]
                new = graph.call_function(torch.ops.aten.clone.default, (result,))
                old.replace_all_uses_with(new, propagate_meta=True)
            if old is not node:
                graph.erase_node(old)
    for part, copy in copies.items():
        if part.op != "placeholder":
            copy.stack_trace = node.stack_trace
    graph.erase_node(node)
