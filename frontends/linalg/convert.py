"""sw-from-linalg: each function of linalg on tensors is run once on the graph builder."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects import arith, builtin, cf, tensor
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp, TensorType
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.dialects.linalg import ops as stock
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, error_at, location_of
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.signature import arguments_of, functions
from shapewise.dialects.sizes import UNKNOWN, shape_of
from shapewise.graph import Graph, Tensor
from shapewise.linalg.idioms import before_flattening, known_number
from shapewise.linalg.loops import Loops
from shapewise.linalg.scalars import PREDICATES, SCALAR_OPS, element_for
from shapewise.linalg.structured import NAMED_OPS, WITH_BODIES
from shapewise.linalg.tensors import TENSOR_OPS, pad
from shapewise.mlir.linalg_syntax import IndexOp
from shapewise.passes.verifier import is_linalg

# An assertion is dropped: sizes and ids are checked by the ops that use them.
_FRAME = (arith.ConstantOp, IndexOp, stock.YieldOp, ReturnOp, cf.AssertOp, tensor.PadOp, tensor.YieldOp)
_SUPPORTED = {*SCALAR_OPS, *PREDICATES, *NAMED_OPS, *WITH_BODIES, *TENSOR_OPS, *(op.name for op in _FRAME)}


class _Converter:
    def __init__(self, function: FuncOp) -> None:
        self.graph, self.values = Graph(assume_equal=True), dict[SSAValue, Any]()
        self._place(function)
        for value, argument in zip(function.args, arguments_of(function)):
            shape = [None if size is UNKNOWN else size for size in argument.shape]
            is_scalar = not isinstance(value.type, TensorType)
            self.values[value] = self.graph.argument(
                argument.name, shape, value.type if is_scalar else argument.element
            )
            self.values[value].value.name_hint = value.name_hint
            if is_scalar:
                self.values[value] = self.graph.add(ElementwiseOp, self.values[value], kind="cast")

    def _place(self, op: Operation) -> None:
        if isinstance(place := op.location, FileLineColLoc):
            self.graph.location = place.filename.data, place.line.data, place.column.data

    def run(self, op: Operation) -> None:
        self._place(op)
        try:
            with self.graph.located(f"{op.name}: "):
                results = self._results(op, [self.values[value] for value in op.operands])
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            # Most structured ops have no verifier here, so what they lack shows only now.
            raise error_at(op, f"the op is malformed ({type(error).__name__}: {error})") from error
        for result, x in zip(op.results, results):
            declared = shape_of(result.type)
            if isinstance(x, Tensor) and (
                len(declared) != x.ndim
                or any(
                    isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(declared, x.shape)
                )
            ):
                raise error_at(op, f"its result is declared {result.type}, but has the shape {list(x.shape)}")
            self.values[result] = x

    def _results(self, op: Operation, operands: list[Any]) -> list[Any]:
        if op.name in WITH_BODIES:
            return WITH_BODIES[op.name](self._in_body, op, *operands)
        if op.name in NAMED_OPS:
            return [NAMED_OPS[op.name](op, *operands)]
        if op.name in TENSOR_OPS:
            return [TENSOR_OPS[op.name](self.graph, op, *operands)]
        if isinstance(op, tensor.PadOp):
            *_, end = op.region.block.ops
            value = self._in_body(end.operands[0], {}, None)
            return [pad(op, operands[0], known_number(value), *operands[1:])]
        return [self._scalar(op, operands)] if op.results else []

    def _in_body(self, value: SSAValue, known: dict[SSAValue, Any], loops: Loops | None) -> Any:
        if value in self.values:
            return self.values[value]
        if value not in known:
            if not isinstance(op := value.owner, Operation):
                raise ShapewiseError("its value cannot depend on the position")
            operands = [self._in_body(operand, known, loops) for operand in op.operands]
            if loops and isinstance(op, IndexOp | stock.IndexOp):
                known[value] = loops.counter(op.dim.value.data)
            elif loops and isinstance(op, tensor.ExtractOp):
                known[value] = loops.extract(operands[0], operands[1:])
            else:
                known[value] = self._results(op, operands)[0]
        return known[value]

    def _scalar(self, op: Any, operands: list[Any]) -> Any:
        """Integers that are known, and sizes, stay numbers, so that they can still be sizes."""
        if isinstance(op, arith.ConstantOp):
            return self._constant(op)
        function = (
            PREDICATES[op.name][op.predicate.value.data] if op.name in PREDICATES else SCALAR_OPS[op.name]
        )
        result, element = before_flattening(function, operands), element_for(op.result_types[0])
        if not isinstance(result, Tensor) and not element.is_float:
            return (
                int(np.asarray(result).astype(element.dtype))
                if isinstance(result, int | np.generic | np.ndarray) and element.bits > 1
                else result
            )
        return self.graph.constant(result).astype(element.dtype)

    def _constant(self, op: arith.ConstantOp) -> Any:
        attribute: Any = op.value
        element = element_for(op.result.type)
        if isinstance(attribute, builtin.IntegerAttr) and element.bits == 64:
            return attribute.value.data
        if isinstance(attribute, builtin.FloatAttr | builtin.IntegerAttr):
            return self.graph.literal(attribute.value.data, element, as_scalar=False)
        array: Array | None
        if attribute.type.element_type == builtin.f64:
            array = (
                np.frombuffer(attribute.data.data).astype(element.dtype).reshape(attribute.type.get_shape())
            )
        else:
            array = constant_array(op.result)
        assert array is not None
        if array.size and array.tobytes() == array.flat[:1].tobytes() * array.size:
            return np.broadcast_to(self.graph.literal(array.flat[0], element, False), array.shape)
        ir_type: Any = TensorType(element.type, array.shape)
        dense = builtin.DenseIntOrFPElementsAttr(ir_type, builtin.BytesAttr(array.tobytes()))
        return self.graph.tensor(self.graph.append(arith.ConstantOp(dense)).results[0], array.shape)


def _converted(function: FuncOp) -> FuncOp:
    if len(function.body.blocks) > 1:
        raise error_at(function, "a function must have a single block")
    converter = _Converter(function)
    *body, end = function.body.block.ops
    for op in body:
        converter.run(op)
    for value in end.operands:
        if getattr(value.type, "element_type", value.type) == builtin.f64:
            raise error_at(end, "type f64 is not supported as a result; floats are f32, f16 and bf16")
    return converter.graph.function(
        function.sym_name.data, [converter.values[value] for value in end.operands]
    )


def from_linalg(module: ModuleOp) -> None:
    chosen = list(filter(is_linalg, functions(module)))
    if lacking := [op for function in chosen for op in function.body.walk() if op.name not in _SUPPORTED]:
        places = {op.name: location_of(op) for op in reversed(lacking)}
        listed = ", ".join(f"{name} at {places[name]}" for name in dict.fromkeys(op.name for op in lacking))
        raise ShapewiseError(f"these ops are not supported: {listed}", location_of(lacking[0]))
    for function in chosen:
        Rewriter.replace_op(function, _converted(function))


@dataclass(frozen=True)
class FromLinalgPass(ModulePass):
    name = "sw-from-linalg"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        from_linalg(op)
