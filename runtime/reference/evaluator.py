"""Running a function op by op."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from shapewise.dialects.attention import AttentionOp, CachedAttentionOp, HeadMatmulOp, MaskedSoftmaxOp
from shapewise.dialects.base import SwOp
from shapewise.dialects.calls import flattened
from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import Array, element_of
from shapewise.dialects.errors import error_at, location_of
from shapewise.dialects.glue import ConcatOp, GatherOp, IotaOp, LayoutOp, PadOp
from shapewise.dialects.pointwise import ArgsortOp, CumsumOp, ElementwiseOp, ReduceOp, SoftmaxOp
from shapewise.dialects.products import DequantizeOp, GatherRowsOp, GroupedMatmulOp, MatmulOp, QMatmulOp
from shapewise.dialects.scan import ScanOp
from shapewise.dialects.signature import LOOPS, infer_shapes
from shapewise.dialects.sizes import Shape
from shapewise.machine.memory import require_memory
from shapewise.runtime.reference import attention, glue, products
from shapewise.runtime.reference.blocks import Piece, largest
from shapewise.runtime.reference.ranges import check_ranges
from shapewise.runtime.reference.rounding import Rounding

# Every other op only moves elements.
MEANINGS: dict[type[SwOp], Callable[..., Iterator[Piece]]] = {
    AttentionOp: attention.attention,
    CachedAttentionOp: attention.cached_attention,
    HeadMatmulOp: attention.head_matmul,
    MaskedSoftmaxOp: attention.masked_softmax,
    MatmulOp: products.matmul,
    QMatmulOp: products.qmatmul,
    DequantizeOp: products.dequantize,
    GatherRowsOp: products.gather_rows,
    GroupedMatmulOp: products.grouped_matmul,
    SoftmaxOp: glue.softmax,
    ElementwiseOp: glue.elementwise,
    ReduceOp: glue.reduce,
    CumsumOp: glue.cumsum,
    ArgsortOp: glue.argsort,
}


@dataclass(frozen=True)
class Computed:
    array: Array
    largest_sum: float = 0.0
    """The largest sum of absolute terms in the op that computed it; 0 if none did."""


def evaluate(function: FuncOp, arrays: Sequence[Array]) -> list[Array]:
    """The function's results, as new arrays. Caches are updated in place."""
    results, _ = trace(function, arrays, Rounding())
    return [np.array(result.array, order="C") for result in results]


def trace(
    function: FuncOp, arrays: Sequence[Array], rounding: Rounding
) -> tuple[list[Computed], list[Computed]]:
    """The results, and the arguments as they are afterwards."""
    if LOOPS in function.attributes:
        raise error_at(function, "the reference runs tensor ops, but this IR is already loops")
    function, arrays = flattened(function), [np.asarray(array) for array in arrays]
    shapes = infer_shapes(function, [array.shape for array in arrays])
    values: dict[SSAValue, Computed] = dict(zip(function.args, map(Computed, arrays)))
    *body, end = function.body.ops
    for op in body:
        if (constant := constant_array(op.results[0])) is not None:
            values[op.results[0]] = Computed(constant)
    ops = [op for op in body if isinstance(op, SwOp)]
    checked = _check_integers(ops, shapes, dict(values))

    uses_left = Counter([*function.args, *end.operands, *(value for op in ops for value in op.operands)])
    with np.errstate(all="ignore"):
        for op in ops:
            if op not in checked:
                _check_ranges(op, shapes, values)
            _run_any(op, shapes, values, rounding)
            for operand in op.operands:
                uses_left[operand] -= 1
                if not uses_left[operand]:
                    del values[operand]
    return [values[result] for result in end.operands], [values[argument] for argument in function.args]


def _check_integers(
    ops: list[SwOp], shapes: Mapping[SSAValue, Shape], values: dict[SSAValue, Computed]
) -> set[SwOp]:
    """Integers that are given, or only moved, are checked before a cache is written. Returns their users."""
    checked = set()
    for op in ops:
        if all(value in values or element_of(value).is_float for value in op.operands):
            _check_ranges(op, shapes, values)
            checked.add(op)
        if (
            isinstance(op, LayoutOp)
            and not element_of(op.output).is_float
            and values.keys() >= set(op.operands)
        ):
            values[op.output] = _run(op, shapes[op.output], values, Rounding())
    return checked


def _check_ranges(op: SwOp, shapes: Mapping[SSAValue, Shape], values: Mapping[SSAValue, Computed]) -> None:
    operands = op.named_operands.items()
    integers = {name: values[value].array for name, value in operands if not element_of(value).is_float}
    check_ranges(op, {name: shapes[value] for name, value in operands}, integers)


def _run(op: SwOp, shape: Shape, values: dict[SSAValue, Computed], rounding: Rounding) -> Computed:
    operands = {name: values[value] for name, value in op.named_operands.items()}
    arrays = {name: operand.array for name, operand in operands.items()}
    element = element_of(op.output)
    if type(op) in MEANINGS or isinstance(op, PadOp | ConcatOp | GatherOp | IotaOp):
        require_memory(math.prod(shape) * element.size, f"the result of {op.name} at {location_of(op)}")
    if type(op) not in MEANINGS:
        return reduce(_with_errors_of, operands.values(), Computed(glue.moved(op, shape, *arrays.values())))

    result, largest_sum = np.zeros(shape, rounding.dtype(op)), 0.0
    for block in MEANINGS[type(op)](op, shape, **rounding.operands(op, arrays)):
        result[block.where] = rounding.result(op, block)
        largest_sum = max(largest_sum, largest(np.asarray(block.sums)))
    if isinstance(op, CachedAttentionOp):
        for cache, new in ((op.keys, op.k), (op.values, op.v)):
            values[cache] = _with_errors_of(values[cache], values[new])
    return Computed(result, largest_sum if element.is_float else 0)


def _run_any(
    op: SwOp, shapes: Mapping[SSAValue, Shape], values: dict[SSAValue, Computed], rounding: Rounding
) -> None:
    if not isinstance(op, ScanOp):
        values[op.output] = _run(op, shapes[op.output], values, rounding)
        return
    given = [values[value] for value in op.given]
    states, outputs = given[: op.states], []
    for result in op.results[op.states :]:
        require_memory(math.prod(shapes[result]) * element_of(result).size, f"the scan at {location_of(op)}")
        outputs.append(Computed(np.zeros(shapes[result], element_of(result).dtype)))
    if (
        len(given) == 2 == op.states + 1
        and (totals := glue.accumulated(op, *(x.array for x in given))) is not None
    ):
        outputs[0].array[...] = totals[1:]
        size = largest(totals) if element_of(op.output).is_float else 0
        values.update(zip(op.results, (Computed(totals[-1, ...], size), Computed(outputs[0].array, size))))
        return
    constants = {
        x: Computed(array)
        for inner in op.body.ops
        for x in inner.results
        if (array := constant_array(x)) is not None
    }
    for at in range(len(given[op.states].array)):
        own = [
            Computed(x.array[at, ...], x.largest_sum) if op.is_input(n) else x for n, x in enumerate(given)
        ]
        known = constants | dict(zip(op.body.block.args, [*states, *own[op.states :]]))
        for inner in op.step:
            _check_ranges(inner, shapes, known)
            _run_any(inner, shapes, known, rounding)
        states = [known[value] for value in op.yielded[: op.states]]
        for number, value in enumerate(op.yielded[op.states :]):
            outputs[number].array[at] = known[value].array
            outputs[number] = _with_errors_of(outputs[number], known[value])
    values.update(zip(op.results, states + outputs))


def _with_errors_of(value: Computed, other: Computed) -> Computed:
    return Computed(value.array, max(value.largest_sum, other.largest_sum))
