"""Taking the attention and the products out of a whole model, each as a function of its own."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from shapewise import graph as building
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.signature import entry_function
from shapewise.onnx import find_attention, find_products
from shapewise.onnx.graph import NBITS, QGEMM, Graph, Node, printable
from shapewise.onnx.shapes import ModelShapes

# Attention goes first, since it claims the products around a Softmax.
_FINDERS = {
    "Attention": find_attention.attention_node,
    "Softmax": find_attention.spelled_out,
    "MatMul": find_products.matmul,
    "Gemm": find_products.gemm,
    "MatMulInteger": find_products.matmul_integer,
    "QLinearMatMul": find_products.qlinear,
    QGEMM: find_products.qlinear,
    NBITS: find_products.matmul_nbits,
}


@dataclass(frozen=True)
class Piece:
    kind: str
    """The name of its op, without `sw.`."""
    node: Node
    module: ModuleOp
    weights: Mapping[str, Array]


@dataclass(frozen=True)
class Extraction:
    pieces: list[Piece]
    """In the model's order."""
    left_out: Counter[tuple[str, str]]
    """How many nodes no piece stands for, by op and reason. Ops that are never taken have no reason."""


def extract(graph: Graph, fixed_sizes: Mapping[str, int]) -> Extraction:
    for symbol in fixed_sizes:
        if symbol not in graph.symbols:
            raise ShapewiseError(
                unknown_name("dimension", symbol, map(printable, filter(None, graph.symbols)))
            )
    shapes = ModelShapes(graph, fixed_sizes)
    pieces: dict[Node, Piece] = {}
    claimed: set[Node] = set()
    reasons = {
        node: "subgraphs are not searched" for node in graph.nodes if node.op in ("If", "Loop", "Scan")
    }
    for op, find in _FINDERS.items():
        for node in (node for node in graph.nodes if node.op == op and node not in claimed):
            builder = building.Graph()
            try:
                result, nodes = find(graph, shapes, node, builder)
            except ShapewiseError as error:
                reasons[node] = error.message
                continue
            claimed.update(nodes)
            kind = getattr(result.value.owner, "name", "").removeprefix("sw.")
            traced = builder.finish([result])
            _name_arguments(builder, traced.module)
            pieces[node] = Piece(kind, node, traced.module, traced.constants)
    left_out = Counter(
        (printable(node.op), reasons.get(node, "")) for node in graph.nodes if node not in claimed
    )
    return Extraction([pieces[node] for node in graph.nodes if node in pieces], left_out)


def _name_arguments(builder: building.Graph, module: ModuleOp) -> None:
    """A file reads better with `%q` than with an attribute that says so."""
    entry_function(module).arg_attrs = None
    for name, tensor in builder.arguments.items():
        tensor.value.name_hint = name
