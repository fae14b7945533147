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
from shapewise.dialects.elements import I8, element_of
from shapewise.dialects.errors import ShapewiseError, error_at, location_of
from shapewise.dialects.glue import AssertOp
from shapewise.dialects.pointwise import ElementwiseOp
from shapewise.dialects.rewriting import constant_op
from shapewise.dialects.signature import SIGNLESS, annotate_argument, arguments_of, functions
from shapewise.dialects.sizes import UNKNOWN, Shape, shape_of
from shapewise.graph import Graph, Size, Tensor
from shapewise.linalg.doubles import compared, constant_doubles, is_double
from shapewise.linalg.loops import LoopNest
from shapewise.linalg.scalars import PREDICATES, SCALAR_OPS, converted, element_for
from shapewise.linalg.structured import NAMED_OPS, WITH_BODIES
from shapewise.linalg.tensors import TENSOR_OPS, pad, tensor_of
from shapewise.mlir.linalg_syntax import IndexOp
from shapewise.passes.canonicalize import CanonicalizeTensorsPass
from shapewise.passes.verifier import is_linalg

_FRAME = (arith.ConstantOp, IndexOp, stock.YieldOp, ReturnOp, cf.AssertOp, tensor.PadOp, tensor.YieldOp)
_SUPPORTED = {*SCALAR_OPS, *PREDICATES, *NAMED_OPS, *WITH_BODIES, *TENSOR_OPS, *(op.name for op in _FRAME)}
_FIRST_UNSIGNED_PREDICATE = 6
_ON_SIZES: dict[str, Any] = {
    **{"arith.addi": np.add, "arith.subi": np.subtract, "arith.muli": np.multiply},
    **{"arith.maxsi": np.maximum, "arith.minsi": np.minimum, "arith.index_cast": np.positive},
}


def _may_be_equal(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(m == n for m, n in zip(a, b) if isinstance(m, int) and isinstance(n, int))


class _Converter:
    """A value is a tensor; or, for an integer that the shapes decide, a Python number or a `Size`."""

    def __init__(self, function: FuncOp) -> None:
        self.graph, self.values = Graph(assume_equal=True), dict[SSAValue, Any]()
        self._place(function)
        for value, argument in zip(function.args, arguments_of(function)):
            shape = [None if size is UNKNOWN else size for size in argument.shape]
            is_scalar = not isinstance(value.type, TensorType)
            x = self.graph.argument(argument.name, shape, value.type if is_scalar else argument.element)
            x.value.name_hint = value.name_hint
            self.values[value] = (
                self.graph.add(ElementwiseOp, x, kind="cast", dtype=element_for(value.type))
                if is_scalar
                else x
            )
        self.doubles = constant_doubles(function.body.block)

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
            if isinstance(x, Tensor) and not _may_be_equal(declared, x.shape):
                raise error_at(op, f"its result is declared {result.type}, but has the shape {list(x.shape)}")
            self.values[result] = x

    def _results(self, op: Operation, operands: list[Any]) -> list[Any]:
        if op.name in WITH_BODIES:
            return WITH_BODIES[op.name](self._in_body, op, *self._tensors(op, operands))
        if op.name in NAMED_OPS:
            return [NAMED_OPS[op.name](op, *self._tensors(op, operands))]
        if op.name in TENSOR_OPS:
            return [TENSOR_OPS[op.name](self.graph, op, *operands)]
        if isinstance(op, tensor.PadOp):
            *_, end = op.region.block.ops
            return [pad(op, operands[0], self._in_body(end.operands[0], {}, None), *operands[1:])]
        if isinstance(op, cf.AssertOp):
            self._assert(op, operands[0])
            return []
        return [self._constant(op) if isinstance(op, arith.ConstantOp) else self._scalar(op, operands)]

    def _tensors(self, op: Operation, operands: list[Any]) -> list[Tensor]:
        return [tensor_of(self.graph, x, value.type) for x, value in zip(operands, op.operands)]

    def _in_body(
        self, value: SSAValue | cf.AssertOp, known: dict[SSAValue, Any], loops: LoopNest | None
    ) -> Any:
        """A value as a tensor. An assertion is checked."""

        def evaluate(value: SSAValue) -> Any:
            if value in self.values:
                return self.values[value]
            if value not in known:
                if not isinstance(op := value.owner, Operation):
                    raise ShapewiseError("its value cannot depend on the position")
                operands = list(map(evaluate, op.operands))
                if loops and isinstance(op, IndexOp | stock.IndexOp):
                    known[value] = loops.counter(op.dim.value.data)
                elif loops and isinstance(op, tensor.ExtractOp):
                    known[value] = loops.extract(operands[0], operands[1:])
                else:
                    known[value] = self._results(op, operands)[0]
            return known[value]

        if isinstance(value, cf.AssertOp):
            return self._assert(value, evaluate(value.arg))
        return tensor_of(self.graph, evaluate(value), value.type)

    def _assert(self, op: cf.AssertOp, holds: Any) -> None:
        """Two sizes that are asserted equal get one name, which a call checks for nothing."""
        if isinstance(test := op.arg.owner, arith.CmpiOp) and test.predicate.value.data == 0:
            sizes = [self.values.get(value) for value in test.operands]
            holds = (all(isinstance(size, Size) for size in sizes) and self.graph.sizes.meet(*sizes)) or holds
        if holds is not True:
            outer = self.graph.location
            self._place(op)
            self.graph.add(AssertOp, np.all(tensor_of(self.graph, holds, op.arg.type)), message=op.msg.data)
            self.graph.location = outer

    def _scalar(self, op: Any, operands: list[Any]) -> Any:
        result, element = op.results[0], element_for(op.result_types[0])
        doubles = [self.doubles.get(value) for value in op.operands]
        is_scalar = not isinstance(result.type, TensorType)
        if is_scalar and result in self.doubles:
            return self.graph.literal(self.doubles[result], element, as_scalar=False)
        if op.name == "arith.select" and isinstance(operands[0], bool):
            return operands[1 if operands[0] else 2]
        if (size := _on_sizes(op, operands)) is not None:
            return size
        function = (
            PREDICATES[op.name][op.predicate.value.data] if op.name in PREDICATES else SCALAR_OPS[op.name]
        )
        if op.name == "arith.cmpf" and doubles != [None, None]:
            return compared(function, operands, doubles)
        if is_scalar and doubles[0] is not None:
            operands = [doubles[0]]
        elif all(isinstance(x, int) for x in operands):
            operands = [
                np.asarray(x).astype(element_for(v.type).dtype) for x, v in zip(operands, op.operands)
            ]
        else:
            return converted(function(*self._tensors(op, operands)), element)
        with np.errstate(all="ignore"):
            number = converted(np.asarray(function(*operands)), element).item()
        return self.graph.literal(number, element, as_scalar=False) if element.is_float else number

    def _constant(self, op: arith.ConstantOp) -> Any:
        attribute: Any = op.value
        element = element_for(op.result.type)
        if isinstance(attribute, builtin.IntegerAttr):
            return converted(np.asarray(attribute.value.data), element).item()
        if isinstance(attribute, builtin.FloatAttr):
            return self.graph.literal(attribute.value.data, element, as_scalar=False)
        array: Any = np.frombuffer(attribute.data.data) if is_double(op.result) else constant_array(op.result)
        array = array.astype(element.dtype).reshape(attribute.type.get_shape())
        if array.size and array.tobytes() == array.flat[:1].tobytes() * array.size:
            return np.broadcast_to(self.graph.literal(array.flat[0], element, False), array.shape)
        return self.graph.tensor(self.graph.append(constant_op(array, element)).results[0], array.shape)


def _on_sizes(op: Any, operands: list[Any]) -> Any:
    """The result as a `Size`, so that it can still give a shape; None if it is no such thing."""
    if not any(isinstance(x, Size) for x in operands) or any(isinstance(x, Tensor) for x in operands):
        return None
    a, b = operands[0], operands[-1]
    if op.name == "arith.cmpi":
        # A reshape asks whether each size is -1. That is known if every possible order gives one answer.
        sizes, number = (a if isinstance(a, Size) else b).graph.sizes, op.predicate.value.data
        possible = {-1: sizes.at_least(b, a + 1), 0: sizes.is_equal(a, b), 1: sizes.at_least(a, b + 1)}
        orders = np.array([order for order, may_be in possible.items() if may_be is not False])
        answers = set(PREDICATES[op.name][number](orders, np.int64(0)).tolist())
        return answers.pop() if len(answers) == 1 and number < _FIRST_UNSIGNED_PREDICATE else None
    if op.name == "arith.maxui" and a == b:  # how a batched product broadcasts
        return a
    if op.name in ("arith.divsi", "arith.divui", "arith.floordivsi") and isinstance(b, int) and b > 0:
        return a // b if op.name == "arith.floordivsi" or a.graph.sizes.at_least(a, 0) else None
    if op.name == "arith.ceildivsi" and isinstance(b, int) and b > 0:
        return (a + (b - 1)) // b
    function = _ON_SIZES.get(op.name)
    return function(*operands) if function and element_for(op.result_types[0]).bits == 64 else None


def _converted(function: FuncOp) -> FuncOp:
    if len(function.body.blocks) > 1:
        raise error_at(function, "a function must have a single block")
    converter = _Converter(function)
    *body, end = function.body.block.ops
    for op in body:
        converter.run(op)
    if any(map(is_double, end.operands)):
        raise error_at(end, "type f64 is not supported as a result; floats are f32, f16 and bf16")
    results = [tensor_of(converter.graph, converter.values[value], value.type) for value in end.operands]
    result = converter.graph.function(function.sym_name.data, results)
    for value in result.args:
        if element_of(value) is I8:
            annotate_argument(result, value.index, SIGNLESS, True)
    return result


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
        CanonicalizeTensorsPass().apply(ctx, op)
