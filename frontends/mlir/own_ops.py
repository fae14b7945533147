"""Ops that users define in files of their own. examples/own_op.py is one."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import irdl_op_definition, result_def, traits_def
from xdsl.traits import Pure

from shapewise.dialects.base import OWN_OPS, SwOp
from shapewise.dialects.elements import BOOL, Array, element_of
from shapewise.dialects.errors import ShapewiseError, blaming, location_of
from shapewise.dialects.plan import Plan
from shapewise.dialects.pointwise import NUMBERS
from shapewise.dialects.sizes import Shape, Sizes
from shapewise.dialects.tile import ops
from shapewise.dialects.tile.builder import TileBuilder
from shapewise.dialects.tile.formulas import Formula, Index
from shapewise.dialects.tile.verifier import verify_tiles
from shapewise.lowering.kernels.families import RULES
from shapewise.lowering.kernels.family import OpRules, ValueShapes, types_of
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.tiles.kernels import Kernels, formulas
from shapewise.mlir import new_context
from shapewise.runtime.reference.blocks import Piece
from shapewise.runtime.reference.evaluator import MEANINGS

_METHODS = ("infer_shape", "meaning", "tiles")


class Buffer(NamedTuple):
    """An operand or the result, for `tiles` to subscript. A dynamic size is a formula."""

    memory: Formula
    shape: tuple[Index, ...]

    def __getitem__(self, indices: Any) -> Formula:  # type: ignore[override]
        return self.memory[indices]


class OwnOp(SwOp):
    """A subclass has a `name`, an `operand_def()` for each operand, and three methods."""

    OPERATIONS: ClassVar[int] = 64
    """For each element of its largest tensor, roughly. The cost model gives it threads by that."""

    result = result_def()
    traits = traits_def(Pure())

    def meaning(self, **operands: Array) -> Array:
        """The result, in NumPy. Floats come as float64."""
        raise NotImplementedError

    def tiles(self, t: TileBuilder, **buffers: Buffer) -> None:
        """Builds the grids that fill `result` from the operands."""
        raise NotImplementedError

    def check_types(self) -> None:
        for name in (*self.named_operands, "result"):
            self.expect(name, (*NUMBERS, BOOL))

    def result_shape(self, sizes: Sizes, shape_for: Callable[[SSAValue], Shape]) -> Shape:
        with self.running("infer_shape"):
            return super().result_shape(sizes, shape_for)

    def running(self, method: str) -> AbstractContextManager[None]:
        return blaming(f"{self.name}: {method}", getattr(type(self), method), _line_of(self, method))


Own = TypeVar("Own", bound=OwnOp)


def register_op(kind: type[Own]) -> type[Own]:
    """Registers a subclass of `OwnOp` under its name, in place of any earlier one of the user's."""
    dialect, _, rest = getattr(kind, "name", "").partition(".")
    if not issubclass(kind, OwnOp) or not rest or dialect in new_context().registered_dialect_names:
        raise TypeError(f'{kind.__name__} must be an OwnOp, named in a dialect of your own, as "my.op" is')
    if missing := [name for name in _METHODS if getattr(kind, name) is getattr(OwnOp, name)]:
        raise TypeError(f"{kind.__name__} needs the method {missing[0]}")
    OWN_OPS[kind.name] = kind = irdl_op_definition(kind)
    RULES[kind], MEANINGS[kind] = OpRules(_describe, _emit), _meaning
    return kind


def _line_of(op: OwnOp, method: str) -> str:
    code = inspect.unwrap(getattr(type(op), method)).__code__
    return f"{code.co_filename}:{code.co_firstlineno}:1"


def _describe(op: OwnOp, shapes: ValueShapes) -> Problem:
    *rows, columns = (1, *max((shapes[value] for value in (op.result, *op.operands)), key=math.prod))
    sizes = {"rows": math.prod(rows), "columns": columns}
    return Problem(Kind.ELEMENTWISE, sizes, types_of(op), {"operations": op.OPERATIONS, "op": op.name})


def _meaning(op: OwnOp, shape: Shape, /, **arrays: Array) -> Iterator[Piece]:
    floats = [name for name, value in op.named_operands.items() if element_of(value).is_float]
    copies = {name: np.array(x, np.float64 if name in floats else None) for name, x in arrays.items()}
    with op.running("meaning"):
        if (result := np.asarray(op.meaning(**copies))).shape != shape:
            raise ValueError(f"it gave the shape {result.shape}, but infer_shape gives {shape}")
        yield Piece(..., result, np.abs(result.astype(np.float64)))


class _OwnKernels(Kernels):
    """Each op within a grid stands at the line of the user's file that built it."""

    def __init__(self, b: Builder, file: str) -> None:
        super().__init__(b)
        self.file, self.built = file, list[Operation]()

    def insert(self, op: Operation, name: str | None = None) -> Operation:
        self.built.append(super().insert(op, name))
        frame = inspect.currentframe()
        while frame and frame.f_code.co_filename != self.file:
            frame = frame.f_back
        if frame and not isinstance(op, ops.GridOp):  # a profile finds a kernel by its op's line
            op.location = FileLineColLoc(StringAttr(self.file), IntAttr(frame.f_lineno), IntAttr(1))
        return op


def _emit(values: Values, op: OwnOp, plan: Plan) -> None:
    t = _OwnKernels(values.b, inspect.getfile(inspect.unwrap(op.tiles)))
    views = {name: values[x] for name, x in op.named_operands.items()} | {"result": values.define(op.result)}
    buffers = {name: Buffer(t.memory(view), formulas(view.shape)) for name, view in views.items()}
    with op.running("tiles"):
        op.tiles(t, **buffers)
    verify_tiles(t.built)
    _check_stores(op, t.built, buffers["result"].memory.atom)


def _check_stores(op: OwnOp, built: Sequence[Operation], result: SSAValue) -> None:
    stores = [
        x for x in built if isinstance(x, ops.StoreOp) and not isinstance(x.source.owner, ops.ScratchOp)
    ]
    stray = [location_of(store) for store in stores if store.source is not result]
    if stray or not stores:
        message = f"{op.name}: tiles must store to the result, and to no operand"
        raise ShapewiseError(message, stray[0] if stray else _line_of(op, "tiles"))
