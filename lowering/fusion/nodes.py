"""A function's values as small steps. A softmax is several nodes, and a bias is an addition."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import BOOL, F32, Element, computed_in, element_of
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.glue import BroadcastOp, ConcatOp, GatherOp, IotaOp, ReshapeOp, SliceOp, TransposeOp
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp, SoftmaxOp
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, QMatmulOp, QuantizeOp
from shapewise.dialects.scan import ScanOp
from shapewise.dialects.signature import symbolic_shapes
from shapewise.dialects.sizes import Shape
from shapewise.lowering.loops.elementary import LOWEST
from shapewise.lowering.loops.pointwise import COSTLY

VIEW_OPS = (ReshapeOp, TransposeOp, SliceOp, BroadcastOp)
PRODUCT_OPS = (MatmulOp, QMatmulOp, GroupedMatmulOp)
TILED_OPS = (ElementwiseOp, ReduceOp, SoftmaxOp, IotaOp, GatherOp, ConcatOp, QuantizeOp, *PRODUCT_OPS)
"""The ops whose kernels are generated here."""
VIEWS = ("reshape", "transpose", "slice", "broadcast")
REDUCTIONS = ("reduce_sum", "reduce_max")

_FREE = dict.fromkeys([*VIEWS, "input", "constant", "concat", "product", "other"], 0)
_OPERATIONS = _FREE | COSTLY | {"floordiv": 100, "mod": 100, "quantize": 12, "gather": 2}


def operations(kind: str) -> int:
    """What one vector costs, in the time of one addition."""
    return _OPERATIONS.get(kind, 1)


@dataclass(eq=False, repr=False)
class Node:
    kind: str
    """A function of `sw.elementwise`, a view, a reduction, an op's name, "product", "constant" or "input"."""
    operands: tuple[Node, ...]
    element: Element
    shape: Shape
    """With a symbol for each dynamic size."""
    value: SSAValue | None = None
    """The IR value that has its shape, but for the last axis of a reduction's."""
    op: Any = None
    """The op that it is a part of."""
    number: float = 0
    """What a constant holds."""
    in_memory: tuple[Node, ...] = ()
    """What it reads that its own kernel cannot compute."""

    @property
    def name(self) -> str | None:
        return self.value.name_hint if self.value else None

    def shape_in(self, shapes: Mapping[SSAValue, Shape]) -> Shape:
        if self.value is None:
            return self.shape
        return tuple(1 if own == 1 else size for own, size in zip(self.shape, shapes[self.value]))


class Nodes:
    """`nodes[value]` computes a value of the function, and `parts[op]` are all the nodes of an op."""

    def __init__(self, function: FuncOp) -> None:
        self.shapes = symbolic_shapes(function)
        self._nodes: dict[SSAValue, Node] = {}
        self.parts: dict[Operation, list[Node]] = {}
        for op in function.body.block.ops:
            self._visit(op)

    def _visit(self, op: Operation) -> None:
        for inner in op.body.ops if isinstance(op, FusionOp | ScanOp) else ():
            self._visit(inner)
        if isinstance(op, ScanOp):
            given, walked = tuple(self[value] for value in op.given), op.states + op.inputs
            self.parts[op] = [
                Node("other", given[:walked], element_of(x), self.shapes[x], x, op, in_memory=given[walked:])
                for x in op.results
            ]
            self._nodes |= zip(op.results, self.parts[op])
        elif isinstance(op, SwOp):
            self.parts[op] = []
            self._nodes[op.output] = self._expand(op)

    def __getitem__(self, value: SSAValue) -> Node:
        if value not in self._nodes:
            node = self._nodes[value] = Node("input", (), element_of(value), self.shapes[value], value)
            if (array := constant_array(value)) is not None and array.size == 1:
                node.kind, node.number = "constant", array.item()
        return self._nodes[value]

    def of(self, ops: Iterable[Operation]) -> list[Node]:
        return [node for op in ops for node in self.parts[op]]

    def _add(self, op: SwOp, kind: str, *operands: Node, element: Element | None = None) -> Node:
        node = Node(kind, operands, element or element_of(op.output), self.shapes[op.output], op.output, op)
        self.parts[op].append(node)
        return node

    def _rounded(self, op: SwOp, node: Node) -> Node:
        return node if node.element is element_of(op.output) else self._add(op, "cast", node)

    def _expand(self, op: SwOp) -> Node:
        operands = [self[value] for value in op.operands]
        match op:
            case ElementwiseOp():
                return self._add(op, op.kind, *operands)
            case ReduceOp():
                element = computed_in(operands[0].element)
                return self._rounded(op, self._add(op, f"reduce_{op.kind}", *operands, element=element))
            case SoftmaxOp():
                return self._rounded(op, self._softmax(op, operands[0]))
            case MatmulOp() | QMatmulOp() | GroupedMatmulOp():
                node = self._product(op, *operands)
                if bias := op.named_operands.get("bias"):
                    node = self._add(op, "add", node, self[bias], element=F32)
                return self._rounded(op, node)
            case GatherOp():
                node = self._add(op, "gather", *operands)
                node.in_memory = node.operands
                return node
            case ConcatOp() | QuantizeOp():
                return self._add(op, op.name.removeprefix("sw."), *operands)
            case IotaOp():
                return self._add(op, "iota")
        if isinstance(op, VIEW_OPS):
            return self._add(op, op.name.removeprefix("sw."), operands[0])
        node = self._add(op, "other")
        node.in_memory = tuple(operands)
        return node

    def _product(self, op: SwOp, x: Node, *others: Node) -> Node:
        """x is its operand only if each row of x gives one row of the result."""
        node = self._add(op, "product", element=F32)
        node.in_memory = tuple(self[value] for name, value in op.named_operands.items() if name != "bias")
        if node.shape and len(others[0].shape) > 1 and x.shape[:-1] == node.shape[:-1]:
            node.operands, node.in_memory = (x,), node.in_memory[1:]
        return node

    def _softmax(self, op: SoftmaxOp, x: Node) -> Node:
        def each(kind: str, *operands: Node) -> Node:
            return self._add(op, kind, *operands, element=F32)

        def per_row(kind: str, *operands: Node | float, element: Element = F32) -> Node:
            nodes = [x if isinstance(x, Node) else Node("constant", (), F32, (), number=x) for x in operands]
            node = self._add(op, kind, *nodes, element=element)
            node.shape = (*node.shape[:-1], 1)
            return node

        # The maximum is finite, so that a row of -inf never computes inf - inf.
        top = per_row("max", per_row("reduce_max", x), LOWEST)
        total = per_row("reduce_sum", weights := each("exp", each("sub", x, top)))
        scale = per_row("div", 1, total)
        if not op.plain:
            scale = per_row("where", per_row("eq", total, 0, element=BOOL), 0, scale)
        return each("mul", weights, scale)


def cone(results: Iterable[Node], among: Sequence[Node], stop: Iterable[Node] = ()) -> list[Node]:
    """Those of some nodes, which are in order, that the results are computed from."""
    needed, stopped, found = set(results), set(stop), []
    for node in reversed(among):
        if node in needed and node not in stopped:
            needed.update(node.operands)
            found.append(node)
    return found[::-1]


def downstream(sources: Iterable[Node], among: Sequence[Node]) -> set[Node]:
    """The sources, and whatever is computed from them."""
    found = set(sources)
    for node in among:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def nominal_size(shape: Shape) -> int:
    """For comparing shapes before a call. A dynamic size counts as a large one."""
    return math.prod(size if isinstance(size, int) else 1024 for size in shape)
