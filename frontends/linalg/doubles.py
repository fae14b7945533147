"""There is no f64. This finds the uses of it that f32 can stand in for, and refuses the others.

A constant is computed as an f64. A tensor is let through if f32 holds it exactly, if it is only rounded to a
narrower float, or if it is a step of the variance that torch-mlir spells in f64, which then takes f32.
"""

from typing import Any

import numpy as np
from xdsl.dialects import arith, builtin
from xdsl.ir import Block, Operation, SSAValue

from shapewise.dialects.errors import error_at
from shapewise.linalg.scalars import SCALAR_OPS, element_for

EXACT, ROUNDED = "exact", "rounded"
"""What is known of a value: these, a number, a "count" that came from a wide integer, or a step below."""
_VARIANCE: dict[Any, str] = {
    ("arith.addf", EXACT, "running"): "sum",
    **{("arith.divf", "sum", divisor): "mean" for divisor in (ROUNDED, "count")},
    ("arith.subf", EXACT, "mean"): "centred",
    ("arith.mulf", "centred", "centred"): "squares",
    ("arith.addf", "squares", "running"): "sum of squares",
    **{("arith.divf", "sum of squares", divisor): ROUNDED for divisor in (ROUNDED, "count")},
    ("arith.subf", "count", ROUNDED): "count",
    ("math.sqrt", ROUNDED): ROUNDED,
}
_NAMED = {f"linalg.{name}": f"arith.{name}f" for name in ("add", "sub", "mul", "div")} | {
    "linalg.sqrt": "math.sqrt"
}
_MOVES = ("linalg.fill", "linalg.transpose", "linalg.broadcast", "linalg.copy")
_REFUSAL = "f64 is supported only for constants, for values that f32 holds exactly, and for a variance"


def is_double(value: SSAValue) -> bool:
    return getattr(value.type, "element_type", value.type) == builtin.f64


def constant_doubles(block: Block) -> dict[SSAValue, np.float64]:
    """The f64 values that hold one known number. Any use of f64 that would lose digits is an error."""
    states: dict[SSAValue, Any] = {}
    _visit(block, states)
    return {value: state for value, state in states.items() if isinstance(state, np.float64)}


def _visit(block: Block, states: dict[SSAValue, Any]) -> None:
    for op in block.ops:
        if op.regions and op.dialect_name() == "linalg":
            body = op.regions[0].block
            inputs = op.operands[: len(op.operands) - len(op.results)]
            states |= dict.fromkeys(filter(is_double, body.args), "running")
            states |= {argument: states[x] for argument, x in zip(body.args, inputs) if x in states}
            _visit(body, states)
            assert body.last_op
            states |= {
                result: states[x] for result, x in zip(op.results, body.last_op.operands) if x in states
            }
        elif op.results and any(map(is_double, (*op.operands, *op.results))):
            if (state := _state_of(op, [states[x] for x in op.operands if x in states])) is None:
                raise error_at(op, _REFUSAL)
            if is_double(op.results[0]):
                states[op.results[0]] = state


def _state_of(op: Operation, given: list[Any]) -> Any:
    """Of its result, given those of its f64 operands; None if f32 cannot stand in."""
    if isinstance(op, arith.ConstantOp):
        attribute: Any = op.value
        is_dense = isinstance(attribute, builtin.DenseIntOrFPElementsAttr)
        numbers = np.frombuffer(attribute.data.data) if is_dense else np.array([attribute.value.data])
        return numbers[0] if len(set(numbers.view(np.int64))) == 1 else ROUNDED
    if op.name in ("tensor.dim", "tensor.empty"):
        return np.float64(0)
    name = _NAMED.get(op.name, op.name)
    if op.dialect_name() == "linalg" and is_double(op.results[0]):
        given = given[:-1]  # its output
    if not given:  # a cast to f64
        source = element_for(op.operands[0].type)
        return EXACT if source.is_float or source.bits <= 16 else "count"
    is_known = [isinstance(state, np.float64) for state in given]
    if is_double(op.results[0]) and (name in _MOVES or op.dialect_name() == "tensor"):
        return given[0] if len(given) == 1 and name != "tensor.pad" else None
    if name == "arith.truncf" or (name in _MOVES and element_for(op.result_types[0]).is_float):
        return EXACT if is_known[0] or given[0] in (EXACT, ROUNDED, "count") else None
    is_scalar = not isinstance(op.result_types[0], builtin.TensorType)
    if name in ("arith.cmpf", "arith.fptosi", "arith.fptoui"):
        return (
            EXACT
            if all(state == EXACT or (known and is_scalar) for known, state in zip(is_known, given))
            else None
        )
    if name in _NAMED.values() and all(is_known) and is_scalar:
        with np.errstate(all="ignore"):
            return np.float64(SCALAR_OPS[name](*given))
    steps = [ROUNDED if known else state for known, state in zip(is_known, given)]
    return _VARIANCE.get((name, *sorted(steps, key="running".__eq__)))


def compared(predicate: Any, operands: list[Any], known: list[np.float64 | None]) -> Any:
    """An f32 and the f32 nearest to an f64 constant compare as the two do, unless they are equal."""
    with np.errstate(over="ignore"):
        numbers = [number for number in known if number is not None]
        nearest = np.float64(np.float32(numbers[0]))
    on_a_tie = bool(predicate(*(nearest if number is None else number for number in known)))
    if len(numbers) == 2:
        return on_a_tie
    if nearest == numbers[0]:
        return predicate(*operands)
    return np.where(operands[0] == operands[1], on_a_tie, predicate(*operands))
