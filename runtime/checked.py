"""The NumPy runtime: the same loops, translated once to Python, with every access and index checked.

It is the definition of the loop level. Each op becomes one line, so a trap's line number names its op.
Nothing from the user's IR enters the source as text: values are numbered, and the rest is looked up.
"""

import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from xdsl.dialects import arith, memref, scf
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from shapewise.dialects import simd
from shapewise.dialects.elements import Array, element_of
from shapewise.dialects.errors import ShapewiseError, error_at, fill_message, location_of
from shapewise.dialects.loops import constant_value
from shapewise.dialects.signature import arguments_of
from shapewise.dialects.sizes import UNKNOWN, shape_of
from shapewise.lowering.loops.ranges import truncated_division
from shapewise.machine.memory import require_memory
from shapewise.runtime.checked_buffer import CheckedBuffer, Trap
from shapewise.runtime.checked_lanes import LANE_HELPERS

# {0}, {1}, ... are the operands; {at} is an access's index; {op} is the op itself.
EXPRESSIONS: dict[type[Operation], str] = {
    arith.AddiOp: "{0} + {1}",
    arith.SubiOp: "{0} - {1}",
    arith.MuliOp: "{0} * {1}",
    arith.DivSIOp: "divide({0}, {1})",
    arith.RemSIOp: "{0} - divide({0}, {1}) * {1}",
    arith.MinSIOp: "min({0}, {1})",
    arith.MaxSIOp: "max({0}, {1})",
    arith.AndIOp: "{0} and {1}",
    arith.OrIOp: "{0} or {1}",
    arith.CmpiOp: "{0} {comparison} {1}",
    arith.SelectOp: "{1} if {0} else {2}",
    arith.ExtSIOp: "{0}",
    arith.IndexCastOp: "{0}",
    arith.ConstantOp: "{constant}",
    memref.AllocOp: "allocate({op}, [{all}])",
    memref.AllocaOp: "allocate({op}, [])",
    simd.LoadOp: "{0}.load({at}, {lanes})",
    simd.LoadSplatOp: "{0}.load_splat({at}, {lanes})",
    simd.GatherOp: "{0}.gather({at}, {2}, {3}, {lanes})",
    simd.StoreOp: "{0}.store({at}, {2})",
    simd.ScatterOp: "{0}.scatter({at}, {2}, {3}, {4})",
    simd.PrefetchOp: "pass",
    simd.AddOp: "{0} + {1}",
    simd.SubOp: "{0} - {1}",
    simd.MulOp: "{0} * {1}",
    simd.DivOp: "quotient({0}, {1})",
    simd.RemOp: "np.fmod({0}, {1})",
    simd.SqrtOp: "np.sqrt({0})",
    simd.FmaOp: "{0} * {1} + {2}",
    simd.MaxOp: "np.where({0} > {1}, {0}, {1})",
    simd.MinOp: "np.where({0} < {1}, {0}, {1})",
    simd.AndOp: "{0} & {1}",
    simd.OrOp: "{0} | {1}",
    simd.XorOp: "{0} ^ {1}",
    simd.ShlOp: "{0} << {1}",
    simd.ShrSignedOp: "{0} >> {1}",
    simd.ShrUnsignedOp: "shift_in_zeros({0}, {1})",
    simd.AnyOp: "{0}.any()",
    simd.CompareOp: "{0} {comparison} {1}",
    simd.SelectOp: "np.where({0}, {1}, {2})",
    simd.SplatOp: "np.full({lanes}, {0}).astype({dtype})",
    simd.IotaOp: "np.arange({lanes}, dtype={dtype})",
    simd.ConvertOp: "convert({0}, {dtype})",
    simd.BitcastOp: "{0}.view({dtype})",
    simd.ShuffleOp: "np.concatenate(({0}, {1}))[{picks}]",
    simd.LookUpOp: "look_up({op}.table, {0})",
    simd.DotOp: "dot({0}, {1}, {2})",
    simd.DimOp: "{0}.array.shape[{op}.axis]",
    simd.StrideOp: "{0}.array.strides[{op}.axis] // {0}.array.itemsize",
    simd.DataOp: "data({op})",
    simd.CheckOp: "check({op}, {all})",
    simd.CallOp: "call({all})",
    ReturnOp: "return [buffer.array for buffer in [{all}]]",
}
_SCALAR_ACCESSES: dict[type[Operation], str] = {
    simd.LoadOp: "{0}.load_index({at})",
    simd.StoreOp: "{0}.store_index({at}, {2})",
}
_FILE = "<loops>"


def _overflow(value: int, bits: int) -> None:
    raise Trap(f"index overflow: {value} does not fit in i{bits}" + "; run sw-widen-indices" * (bits == 32))


def _divide(a: int, b: int) -> int:
    if b == 0:
        raise Trap("division by zero")
    return truncated_division(a, b)


def _allocate(op: Operation, dynamic: list[int]) -> CheckedBuffer:
    """Fresh memory is all ones, so NaN, and reading it before writing it shows in the answer."""
    value, element = op.results[0], element_of(op.results[0])
    shape = [dynamic.pop(0) if size is UNKNOWN else size for size in shape_of(value.type)]
    if min(shape, default=0) < 0:
        raise Trap(f"a buffer would have the shape {shape}")
    require_memory(size := math.prod(shape) * element.size, "this call")
    return CheckedBuffer(
        np.full(size, 255, np.uint8).view(element.dtype).reshape(shape), value.name_hint or "a buffer"
    )


def _data(op: simd.DataOp) -> CheckedBuffer:
    return CheckedBuffer(
        np.frombuffer(bytes.fromhex(op.hex), element_of(op.results[0]).dtype), "a constant", False
    )


def _check(op: simd.CheckOp, holds: bool, *values: int) -> None:
    if not holds:
        raise Trap(fill_message(op.message, values))


def _call(routine: Callable[..., None], *buffers: CheckedBuffer) -> None:
    routine(*buffers)


class CheckedCode:
    def __init__(self, function: FuncOp) -> None:
        self._arguments = arguments_of(function)
        self._names: dict[SSAValue, str] = {}
        helpers = {"overflow": _overflow, "divide": _divide, "allocate": _allocate, "call": _call}
        self._scope: dict[str, Any] = {"np": np, "data": _data, "check": _check, **helpers, **LANE_HELPERS}
        self._lines: list[tuple[str, Operation]] = [(f"def main({self._list(function.args)}):", function)]
        self._block(function.body.block, 1, ())
        try:
            exec(compile("\n".join(line for line, _ in self._lines), _FILE, "exec"), self._scope)
        except SyntaxError:
            raise error_at(function, "the numpy backend runs loops nested up to 20 deep") from None

    def bind(self, arrays: Sequence[Array], threads: int) -> Callable[[tuple[Array, ...]], list[Array]]:
        return self._run

    def _run(self, arrays: tuple[Array, ...]) -> list[Array]:
        buffers = [
            CheckedBuffer(a, f"'{given.name}'", given.is_updated) for a, given in zip(arrays, self._arguments)
        ]
        try:
            with np.errstate(all="ignore"):
                return list(self._scope["main"](*buffers))
        except Trap as trap:
            raise self._error(trap) from None

    def _error(self, trap: Trap) -> ShapewiseError:
        frames = traceback.walk_tb(trap.__traceback__)
        running = [self._lines[line - 1][1] for frame, line in frames if frame.f_code.co_filename == _FILE]
        op, location = running[-1], location_of(running[-1])
        for call in reversed(running):
            location = call.relocate(location) if isinstance(call, simd.CallOp) else location
        is_check = isinstance(op, simd.CheckOp)
        return ShapewiseError(str(trap) if is_check else f"{op.name}: {trap}{_kernel_note(op)}", location)

    def _name(self, value: SSAValue) -> str:
        return self._names.setdefault(value, f"v{len(self._names)}")

    def _list(self, values: Sequence[SSAValue]) -> str:
        return "".join(f"{self._name(value)}, " for value in values)

    def _lookup(self, anything: object) -> str:
        self._scope[name := f"k{len(self._scope)}"] = anything
        return name

    def _block(self, block: Block, depth: int, yields_to: Sequence[SSAValue]) -> None:
        for op in block.ops:
            self._op(op, depth, yields_to)

    def _op(self, op: Operation, depth: int, yields_to: Sequence[SSAValue]) -> None:
        def line(text: str, extra: int = 0) -> None:
            self._lines.append((" " * (depth + extra) + text, op))

        def assign(targets: Sequence[SSAValue], values: Sequence[SSAValue]) -> None:
            line(f"({self._list(targets)}) = ({self._list(values)})")

        def check_fits(expression: str, value: SSAValue, extra: int = 0) -> None:
            bits = element_of(value).bits
            limit = 2 ** (bits - 1)
            line(f"if not {-limit} <= {expression} < {limit}: overflow({expression}, {bits})", extra)

        match op:
            case scf.YieldOp():
                assign(yields_to, op.operands)
            case scf.ForOp():
                counter, *carried = op.body.block.args
                assign(carried, op.iter_args)
                line(f"for {self._name(counter)} in range({self._list(op.operands[:3])}):")
                check_fits(f"{self._name(counter)} + {self._name(op.step)}", counter, 1)
                self._block(op.body.block, depth + 1, carried)
                assign(op.results, carried)
            case scf.IfOp():
                for header, region in zip((f"if {self._name(op.cond)}:", "else:"), op.regions):
                    if region.blocks:
                        line(header)
                        self._block(region.block, depth + 1, op.results)
            case simd.ParallelOp():
                line(f"for {self._name(op.body.block.args[0])} in range({self._name(op.operands[0])}):")
                line("pass", 1)
                self._block(op.body.block, depth + 1, ())
            case simd.RoutineOp():
                line(f"def {self._name(op.results[0])}({self._list(op.body.block.args)}):")
                line("pass", 1)
                self._block(op.body.block, depth + 1, ())
            case _:
                line("".join(f"{self._name(result)} = " for result in op.results) + self._expression(op))
                if op.results and op.results[0].type in simd.INDEX_TYPES:
                    check_fits(self._name(op.results[0]), op.results[0])

    def _expression(self, op: Operation) -> str:
        template, operands = EXPRESSIONS[type(op)], [self._name(value) for value in op.operands]
        if type(op) in _SCALAR_ACCESSES and not simd.lanes_of((op.results or op.operands)[-1]):
            template = _SCALAR_ACCESSES[type(op)]
        fields: dict[str, Callable[[Any], object]] = {
            "op": self._lookup,
            "all": lambda op: self._list(op.operands),
            "at": lambda op: f"{operands[1]} + {op.offset}",
            "lanes": lambda op: simd.lanes_of(op.results[0]),
            "dtype": lambda op: self._lookup(element_of(op.results[0]).dtype),
            "picks": lambda op: self._lookup(np.array(op.lanes)),
            "constant": lambda op: self._lookup(constant_value(op.result)),
            "comparison": _comparison,
        }
        return template.format(
            *operands, **{name: get(op) for name, get in fields.items() if f"{{{name}}}" in template}
        )


def _comparison(op: arith.CmpiOp | simd.CompareOp) -> str:
    if isinstance(op, arith.CmpiOp):
        return ("==", "!=", "<", "<=", ">", ">=")[op.predicate.value.data]
    return {"eq": "==", "lt": "<", "le": "<="}[op.predicate]


def _kernel_note(op: Operation | None) -> str:
    while op and not isinstance(op, simd.ParallelOp):
        op = op.parent_op()
    return f" (in the {op.kernel} kernel)" if isinstance(op, simd.ParallelOp) else ""
