"""Taking the attention and the products out of any model, each as a function of its own.

The model is translated and raised as the backend does it, at made-up sizes, and the pieces are cut from that
IR. The results of a node that cannot be translated become arguments.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from xdsl.context import Context
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.rewriter import Rewriter

import onnx
from onnx import helper, numpy_helper
from shapewise.dialects import signature
from shapewise.dialects.attention import AttentionOp
from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import F32, Array, element_for, element_of
from shapewise.dialects.errors import ShapewiseError, location_of, printable, unknown_name
from shapewise.dialects.products import MatmulOp, QMatmulOp
from shapewise.dialects.rewriting import tensor
from shapewise.dialects.scoring import is_mod_input
from shapewise.dialects.sizes import shape_of
from shapewise.graph import Size, Tensor
from shapewise.onnx.graph import Declared, OnnxGraph, OnnxNode, declared_type
from shapewise.onnx.quantized import Quantized
from shapewise.onnx.rules import RULES
from shapewise.onnx.translation import FOLDED, ModelTranslation, has_symbols, is_narrow
from shapewise.onnx.weights import fixed, fold_constants, pack_weights
from shapewise.passes.canonicalize import CanonicalizeTensorsPass
from shapewise.passes.decisions import Note, listening
from shapewise.passes.raising import RaisePass
from shapewise.runtime.arguments import unpacked
from shapewise.runtime.reference import evaluate

_MADE_UP_SIZE = 13
_WHOLE_OPS = (AttentionOp, MatmulOp, QMatmulOp)


class ImportedPiece(NamedTuple):
    kind: str
    """The name of its op, without `sw.`."""
    node: OnnxNode
    function: FuncOp
    weights: Mapping[str, Array]


def extract(
    graph: OnnxGraph, fixed_sizes: Mapping[str, int]
) -> tuple[list[ImportedPiece], Counter[tuple[str, str]]]:
    """The pieces, in the model's order; and how many nodes none stands for, by op and reason, if any."""
    graph.inputs = [name for name in graph.inputs if name not in graph.constants]
    shapes = (graph.declared[name].shape or () for name in graph.inputs if name in graph.declared)
    open_sizes = {size for shape in shapes for size in shape if isinstance(size, str) and size}
    for name in fixed_sizes.keys() - open_sizes:
        raise ShapewiseError(unknown_name("dimension", name, open_sizes))
    # A subgraph may read what no node does.
    read = {name for node in graph.nodes for name in node.inputs}
    graph.outputs = [name for name in graph.producers if name in graph.outputs or name not in read]
    fold_constants(graph)
    graph.keep_needed([_on_floats(graph, node) or node for node in graph.nodes])
    pack_weights(graph)

    t = _PartialTranslation(graph, fixed_sizes)
    traced = t.builder.finish([x for name in t.ends if isinstance(x := t.values.get(name), Tensor)])
    main = signature.entry_function(traced.module)
    examples = [tuple(map(t.builder.sizes.example, x.shape)) for x in t.builder.arguments.values()]
    signature.set_examples(main, examples)
    CanonicalizeTensorsPass().apply(Context(), traced.module)
    spelled_out = _places(main)
    with listening() as decisions:
        RaisePass().apply(Context(), traced.module)
    for note in decisions.of(Note):
        # A near miss is told of its first product, which is taken all the same. Its softmax is not.
        after = graph.nodes[graph.nodes.index(t.node_at[note.location]) :]
        if "attention" in note.text and (softmax := next((n for n in after if n.op == "Softmax"), None)):
            t.reasons[softmax] = note.text
    taken, pieces = spelled_out - _places(main), []
    cutter = _Cutter(main, traced.constants)
    for op in main.body.ops:
        if isinstance(op, _WHOLE_OPS):
            node = t.node_at[location_of(op)]
            ops = cutter.with_bias(op)
            taken.update(map(location_of, ops))
            pieces.append(ImportedPiece(op.name.removeprefix("sw."), node, *cutter.cut(ops, t.types[node])))
    left = [node for place, node in t.node_at.items() if place not in taken]
    return pieces, Counter((printable(node.op), t.reasons.get(node, "")) for node in left)


def _places(main: FuncOp) -> set[str]:
    return {location_of(op) for op in main.body.ops if isinstance(op, SwOp)}


def _on_floats(graph: OnnxGraph, node: OnnxNode) -> OnnxNode | None:
    """A product of quantized operands, as one from floats to floats with quantized weights."""
    get, activations, bias = node.attributes.get, "float", ""
    if node.op in ("QLinearMatMul", "com.microsoft.QGemm"):
        x, sources = node.inputs[0], fixed(graph, *map(node.input, (3, 4, 5)))
        if node.op != "QLinearMatMul" and node.input(6):
            if not (factors := fixed(graph, *map(node.input, (6, 1, 4)))):
                return None
            bias = f"{node.inputs[6]} of {node}"
            graph.constants[bias] = np.prod(np.broadcast_arrays(*factors), axis=0).astype(np.float32)
    elif node.op == "Mul":
        # Cast(MatMulInteger(DynamicQuantizeLinear(x), w)) * (the scale of x * that of w)
        made = {n.op: n for name in node.inputs if (n := graph.producers.get(name))}
        product = (
            graph.producer(made["Cast"].inputs[0], "MatMulInteger")
            if made.keys() == {"Cast", "Mul"}
            else None
        )
        quantize = product and graph.producer(product.inputs[0], "DynamicQuantizeLinear")
        if not product or not quantize or quantize.outputs[1] not in made["Mul"].inputs:
            return None
        scale = max(made["Mul"].inputs, key=lambda name: name != quantize.outputs[1])
        x, sources = quantize.inputs[0], fixed(graph, product.inputs[1], scale, product.input(3))
        node, activations = replace(product, outputs=node.outputs), "int8"
    else:
        return None
    with node.blamed():
        transposed = bool(get("transB"))
        weights = sources and Quantized(*sources)._replace(axis=int(not transposed)).packed(
            transposed, activations
        )
    return replace(node, op="Gemm", inputs=(x, "", bias), weights=weights) if weights else None


class _PartialTranslation(ModelTranslation):
    """Of all that can be translated. A value of which not even the shape can be told has no entry."""

    def __init__(self, graph: OnnxGraph, fixed_sizes: Mapping[str, int]) -> None:
        super().__init__(graph, {})
        self._fixed_sizes = fixed_sizes
        self._sizes: dict[object, Size] = {}
        """Ours, by the text that stands for each in ONNX's shape inference."""
        self.ends = list(graph.outputs)
        """The values that no translated node reads."""
        self.reasons: dict[OnnxNode, str] = {}
        self.types: dict[OnnxNode, np.dtype[Any]] = {}
        """That of each node's first result."""
        self.node_at = {f"{node}:{node.number}:1": node for node in graph.nodes}
        for name in graph.inputs:
            self._make_up(name, graph.declared.get(name))
        for node in graph.nodes:
            if node.weights and node.inputs[0] not in self.values:
                self._make_up(node.inputs[0], Declared(F32.dtype, ("", node.weights.packed.shape[1])))
            if not self._translate(node):
                self.ends += node.inputs
                inferred = self._inferred(node)
                for name in filter(None, node.outputs):
                    self._make_up(name, inferred.get(name) or graph.declared.get(name))

    def _translate(self, node: OnnxNode) -> bool:
        if node.op in ("If", "Loop", "Scan"):
            self.reasons[node] = "subgraphs are not searched"
        elif node.op in RULES and not all(name in self.values for name in node.inputs):
            self.reasons[node] = "the shape of an operand cannot be inferred"
        elif node.op in RULES:
            try:
                self.apply(RULES[node.op], node)
                self.types[node] = self.dtype(node.outputs[0])
            except ShapewiseError as error:
                self.reasons[node] = error.message.removeprefix(f"{node}: ")
        return node in self.types

    def _made_up_size(self, said: int | str) -> int | None:
        if isinstance(said, int) or said in self._sizes:
            return self.builder.sizes.example(self._sizes.get(said, said))
        # A name such as "past_length + 1" stands for the sum of two lengths.
        return sum(self._fixed_sizes.get(term.strip(), _MADE_UP_SIZE) for term in said.split("+"))

    def _make_up(self, name: str, declared: Declared | None) -> None:
        if declared is None or declared.shape is None:
            return
        shape = [
            self._fixed_sizes.get(size, size) if isinstance(size, str) else size for size in declared.shape
        ]
        with suppress(ShapewiseError):  # no tensor holds its type
            self.declare(name, declared.dtype, shape, tuple(map(self._made_up_size, shape)))
            x = self.values[name]
            self.values[name] = x.reshape([self._sizes.get(said, own) for said, own in zip(shape, x.shape)])

    def _inferred(self, node: OnnxNode) -> dict[str, Declared]:
        """The types of its results, by ONNX's own rule for the op."""
        names = [name for name in node.inputs if name]
        if not onnx.defs.has(node.op, node.opset) or not all(name in self.values for name in names):
            return {}
        types, contents = {}, {}
        for name in names:
            x = self.values[name]
            self._sizes |= {f"({size})": size for size in x.shape if isinstance(size, Size)}
            shape = [f"({size})" if isinstance(size, Size) else size for size in x.shape]
            types[name] = helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(self.dtype(name)), shape
            )
            if isinstance(x, np.ndarray) and not has_symbols(x) and x.size <= FOLDED:
                contents[name] = numpy_helper.from_array(x)
        try:
            proto = helper.make_node(node.op, node.inputs, node.outputs, **node.attributes)
            schema = onnx.defs.get_schema(node.op, node.opset)
            found = onnx.shape_inference.infer_node_outputs(schema, proto, types, contents)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError, TypeError):
            return {}
        return {
            name: d for name, proto in found.items() if (d := declared_type(proto)) and d.shape is not None
        }


class _Cutter:
    def __init__(self, main: FuncOp, bound: Mapping[str, Array]) -> None:
        arguments = zip(main.args, signature.arguments_of(main))
        self._bound: dict[SSAValue, Any] = {
            value: (a, bound[a.name]) for value, a in arguments if a.name in bound
        }
        self._fixed = set(self._bound)
        """The weights, and what follows from them alone."""
        for op in main.body.ops:
            if self._fixed.issuperset(op.operands) and not isinstance(op, _WHOLE_OPS):
                self._fixed.update(op.results)

    def with_bias(self, op: SwOp) -> list[SwOp]:
        add: Any = op.output.get_user_of_unique_use()
        if (
            getattr(add, "kind", None) == "add"
            and not isinstance(op, AttentionOp)
            and "bias" not in op.named_operands
        ):
            bias = add.b if add.a is op.output else add.a
            if bias in self._fixed and shape_of(bias.type) == shape_of(op.output.type)[-1:]:
                return [op, add]
        return [op]

    def cut(self, ops: list[SwOp], dtype: np.dtype[Any]) -> tuple[FuncOp, dict[str, Array]]:
        """The operands become plain arguments. What the translation holds in f32 gets the model's type."""
        first, weights = ops[0], {}
        named = first.named_operands
        if isinstance(first, MatmulOp) and first.b in self._fixed:
            named = dict(zip(("x", "w", "bias"), named.values()))
        for add in ops[1:]:
            named["bias"] = add.operands[add.operands[0] is first.output]
        block, masks = Block(), ("mask" + "_" * n for n in itertools.count("mask" in named))
        for name, value in named.items():
            argument = block.insert_arg(_plain(value, None if is_mod_input(name) else dtype), len(block.args))
            argument.name_hint = name = next(masks) if is_mod_input(name) else name
            if value in self._fixed:
                weights[name] = self._contents(value).astype(element_of(argument).dtype)
        # One value may be several operands, as when queries are keys too.
        operands: Sequence[SSAValue] = block.args[: len(first.operands)]
        for op in ops:
            block.add_op(copy := op.clone())
            copy.operands = operands
            result = Rewriter.replace_value_with_new_type(copy.output, _plain(op.output, dtype))
            operands = (result, block.args[-1])
        return _function(block, result), weights

    def _contents(self, value: SSAValue) -> Array:
        if value in self._bound:
            return np.asarray(unpacked(*self._bound[value]))
        op: Any = value.owner
        block = Block(arg_types=op.operand_types)
        block.add_op(copy := op.clone(dict(zip(op.operands, block.args))))
        return evaluate(_function(block, copy.results[0]), list(map(self._contents, op.operands)))[0]


def _plain(value: SSAValue, dtype: np.dtype[Any] | None) -> Attribute:
    is_widened = element_of(value) is F32 and dtype is not None and is_narrow(dtype)
    return tensor(
        shape_of(value.type), element_for(np.empty(0, dtype), "") if is_widened else element_of(value)
    )


def _function(block: Block, result: SSAValue) -> FuncOp:
    block.add_op(ReturnOp(result))
    return FuncOp("main", (block.arg_types, [result.type]), Region(block))
