"""Finding attention in a model, as one node or spelled out, and writing it as `sw.attention`."""

import math
from dataclasses import dataclass, field
from typing import Any

from shapewise import graph as building
from shapewise.dialects.attention import AttentionOp
from shapewise.dialects.elements import BOOL, I64
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import UNKNOWN, Shape, Sizes
from shapewise.graph import Tensor
from shapewise.onnx.graph import Graph, Node
from shapewise.onnx.rules.attention import Scoring, split_shape
from shapewise.onnx.shapes import ModelShapes, Typed

_HIDES = -1e4
"""Exporters hide a key with any score from here down to -inf."""
_COPIES = ("Cast", "Identity", "Dropout")


def attention_node(
    graph: Graph, shapes: ModelShapes, node: Node, builder: building.Graph
) -> tuple[Tensor, list[Node]]:
    scoring, element = Scoring.of(node), shapes.tensor(node.inputs[0]).element
    q, k, v = (
        split_shape(node, operand, shapes.tensor(name).shape) for operand, name in zip("QKV", node.inputs)
    )
    new, past = k[2], 0
    if node.input(4):
        past = split_shape(node, "past_key", shapes.tensor(node.input(4)).shape)[2]
        k, v = ((*shape[:2], past + new, shape[3]) for shape in (k, v))
    operands = [Typed(element, shape).argument(builder, name) for name, shape in zip("qkv", (q, k, v))]
    options: dict[str, Any] = {"scale": scoring.scale, "softcap": scoring.softcap, "window": scoring.window}
    if node.input(3):
        mask = shapes.tensor(node.input(3))
        # From opset 24 on a short mask is padded, which the caller of this function must do.
        mask = Typed(mask.element, (*mask.shape[:-1], k[2])) if node.opset >= 24 else mask
        options["mask"] = mask.argument(builder, "mask")
    if node.input(6):
        options["kv_lengths"] = Typed(I64, q[:1]).argument(builder, "kv_lengths")
        if scoring.window and not scoring.causal:
            raise ShapewiseError("a window over cached keys needs is_causal")
    if not node.input(4):
        options["causal"] = ("lower_right" if node.input(6) else "upper_left") if scoring.causal else None
    elif scoring.causal and shapes.always_equal(node.inputs[0], node.inputs[1], axis=-2):
        options["causal"] = "lower_right"
    elif scoring.causal or scoring.window:
        # The first query stands just after the past keys, which is at neither corner.
        if past is UNKNOWN and new is UNKNOWN:
            raise ShapewiseError(
                "its queries stand after past keys of unknown number; fix a length with --dim"
            )
        queries, keys = (x.shape[2] for x in operands[:2])
        positions = builder.iota(keys - new if past is UNKNOWN else past, queries).reshape((queries, 1))
        options |= {
            "mask": scoring.restrict(options.get("mask"), builder.iota(0, keys) - positions),
            "window": None,
        }
    return builder.add(AttentionOp, *operands, **options), [node]


def spelled_out(
    graph: Graph, shapes: ModelShapes, softmax: Node, builder: building.Graph
) -> tuple[Tensor, list[Node]]:
    """MatMul, then any of scale, softcap and masks in that order, then this Softmax, then MatMul."""
    rank = len(shapes.tensor(softmax.inputs[0]).shape)
    if not 2 <= rank <= 4 or softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1) not in (
        -1,
        rank - 1,
    ):
        raise ShapewiseError("it is not over the last axis of attention scores")
    walk = _Walk(graph, shapes, [softmax])
    mixing = walk.to_product(softmax.outputs[0])
    capped, factor = walk.past_scales(walk.past_masks(softmax.inputs[0]))
    softcap = None
    if tanh := walk.take(capped, "Tanh"):
        softcap = factor
        capped, factor = walk.past_scales(tanh.inputs[0])
        factor *= softcap
    if not mixing or not (dots := walk.take(capped, "MatMul")):
        raise ShapewiseError("it does not stand between two products, as in attention")
    scale = factor * math.prod(walk.past_scales(name)[1] for name in dots.inputs)

    q, transposed, v = (shapes.tensor(name) for name in (*dots.inputs, mixing.inputs[1]))
    if not len(q.shape) == len(transposed.shape) == len(v.shape) == rank:
        raise ShapewiseError("queries, keys and values differ in rank")
    k = (*transposed.shape[:-2], transposed.shape[-1], transposed.shape[-2])
    operands = [
        Typed(q.element, _with_heads(s)).argument(builder, n) for n, s in zip("qkv", (q.shape, k, v.shape))
    ]
    mask = None
    if walk.masks:
        shape: Shape = (1,) * rank
        for tensor in walk.masks:
            shape = Sizes().broadcast(shape, tensor.shape)
        element = BOOL if all(tensor.element is BOOL for tensor in walk.masks) else q.element
        mask = Typed(element, _with_heads(shape)).argument(builder, "mask")
    return builder.add(AttentionOp, *operands, mask=mask, scale=scale, softcap=softcap), walk.nodes


def _with_heads(shape: Shape) -> Shape:
    """Products of rank 3 have batch and heads on one axis; each counts as a batch row with one head."""
    return (*shape[:-2], 1, 1)[:2] + shape[-2:]


@dataclass
class _Walk:
    """Steps from a Softmax towards its two products, and collects the nodes on the way."""

    graph: Graph
    shapes: ModelShapes
    nodes: list[Node]
    masks: list[Typed] = field(default_factory=list)

    def take(self, name: str, *ops: str) -> Node | None:
        if node := self.graph.producer(name, *ops):
            self.nodes.append(node)
        return node

    def to_product(self, name: str) -> Node | None:
        """Forwards, past copies and past the Where that turns a fully hidden row's NaNs into zeros."""
        while True:
            users = self.graph.users.get(name, [])
            if product := next((n for n in users if n.op == "MatMul" and n.inputs[0] == name), None):
                self.nodes.append(product)
                return product
            guards = (n for n in users if n.op == "Where" and self.shapes.number(n.inputs[1]) == 0)
            guard = next((n for n in guards if self.take(n.inputs[0], "IsNaN")), None)
            if not (step := guard or next((n for n in users if n.op in _COPIES), None)):
                return None
            self.nodes.append(step)
            name = step.outputs[0]

    def past_masks(self, name: str) -> str:
        while node := self.graph.producer(name, "Add", "Where", *_COPIES):
            scores, mask = node.inputs[0], ""
            if node.op == "Add":
                scores, mask = sorted(node.inputs, key=self._distance_to_product)
            elif node.op == "Where":
                mask, (scores, filler) = (
                    node.inputs[0],
                    sorted(node.inputs[1:], key=self._distance_to_product),
                )
                if (self.shapes.number(filler) or 0) > _HIDES:
                    break
            self.nodes.append(node)
            self.masks += [self._mask(mask, node)] if mask else []
            name = scores
        return name

    def past_scales(self, name: str) -> tuple[str, float]:
        """The value before any constant factors, and their product."""
        factor = 1.0
        while node := self.graph.producer(name, "Mul", "Div", *_COPIES):
            numbers = [self.shapes.number(operand) for operand in node.inputs]
            if node.op in _COPIES:
                name = node.inputs[0]
            elif numbers[1]:
                name, factor = (
                    node.inputs[0],
                    factor * numbers[1] if node.op == "Mul" else factor / numbers[1],
                )
            elif numbers[0] and node.op == "Mul":
                name, factor = node.inputs[1], factor * numbers[0]
            else:
                break
            self.nodes.append(node)
        return name, factor

    def _mask(self, name: str, user: Node) -> Typed:
        if self.shapes.shape(name) is not None:
            return self.shapes.tensor(name)
        scores = self.shapes.tensor(user.outputs[0])
        return Typed(BOOL if user.op == "Where" else scores.element, (UNKNOWN,) * len(scores.shape))

    def _distance_to_product(self, name: str) -> float:
        """Tells the scores from the mask that is added to them."""
        front = {name}
        for distance in range(8):
            if any(self.graph.producer(value, "MatMul") for value in front):
                return distance
            steps = (
                self.graph.producer(value, "Add", "Where", "Mul", "Div", "Tanh", *_COPIES) for value in front
            )
            front = {value for node in steps if node for value in node.inputs}
        return math.inf
