"""Lowering the ops of a function in turn: the guards first, then a view, a kernel or a call for each."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache, partial

from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue

from shapewise.dialects.attention import HeadsOp
from shapewise.dialects.base import SwOp
from shapewise.dialects.calls import callee_of
from shapewise.dialects.constants import is_constant
from shapewise.dialects.elements import element_of
from shapewise.dialects.errors import error_at
from shapewise.dialects.fusion import FusionOp, plan_for
from shapewise.dialects.glue import BroadcastOp, LayoutOp, PadOp, SliceOp, TransposeOp
from shapewise.dialects.plan import HALO, STREAM
from shapewise.dialects.products import GroupedMatmulOp
from shapewise.dialects.scan import ScanOp
from shapewise.dialects.signature import infer_shapes, returned
from shapewise.dialects.sizes import shape_of
from shapewise.lowering.checked_sizes import CheckedSizes
from shapewise.lowering.fusion.anatomy import anatomy_of
from shapewise.lowering.fusion.halos import stencil_of, tile_stencil
from shapewise.lowering.fusion.kernel import epilogue, tile_kernel
from shapewise.lowering.fusion.nodes import TILED_OPS, Nodes
from shapewise.lowering.fusion.scans import tile_scan
from shapewise.lowering.fusion.steps import Illegal, Untileable
from shapewise.lowering.kernels.attention.heads import Epilogue
from shapewise.lowering.kernels.families import RULES
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.views import View, row_major
from shapewise.lowering.reuse import Routines, inputs_of, same_view, structure
from shapewise.lowering.streams.kernel import StreamKernel
from shapewise.lowering.streams.stream import Stream
from shapewise.lowering.tiles.kernels import Kernels


def _lower_layout(values: Values, op: LayoutOp) -> View:
    """A view, wherever strides can express it."""
    b, source, shape = values.b, values[op.source], values.shapes[op.result]
    match op:
        case PadOp():
            out = values.define(op.result)
            Kernels(b).copy(None, out)
            Kernels(b).copy(source, out.window(op.corner, source.shape))
            return out
        case SliceOp():
            strides = tuple(stride * step for stride, step in zip(source.strides, op.spacing))
            return replace(source.window(op.start(source.shape), shape), strides=strides)
        case TransposeOp():
            return source.permuted(*op.permutation)
        case BroadcastOp():
            return source.broadcast(shape)
    if view := values.already_written(op.result) or source.reshaped(shape):
        return view
    dense = temporary(b, source.shape, element_of(op.result))
    Kernels(b).copy(source, dense)
    return replace(dense, shape=shape, strides=row_major(shape))


class OpLowering:
    def __init__(self, b: Builder) -> None:
        self.b, self._routines, self._nodes = b, Routines(b), cache(Nodes)

    def lower_body(self, function: FuncOp, values: Values) -> None:
        """`values` has all the function's shapes, and the views of its arguments."""
        *body, _ = function.body.block.ops
        ops = [op for op in body if not is_constant(op)]
        guarded = [
            inner
            for op in ops
            if not plan_for(op, STREAM)  # it gathers only at the positions that it has found itself
            for inner in _members(op)
            if type(inner) in RULES and RULES[type(inner)].guard
        ]
        # Integers that are given, or only moved, are checked before any kernel, so an error writes nothing.
        for op in ops:
            if (
                isinstance(op, LayoutOp)
                and not element_of(op.output).is_float
                and _is_ready(op.source, values)
            ):
                self._lower(op, values, function)
        for op in list(guarded):
            if all(element_of(value).is_float or _is_ready(value, values) for value in op.operands):
                self._guard(op, values)
                guarded.remove(op)

        structures = {op: structure(op) for op in ops if isinstance(op, FusionOp) or type(op) in RULES}
        repeats = Counter(structures.values())
        for op in ops:
            for inner in (inner for inner in _members(op) if inner in guarded):
                self._guard(inner, values)
            if isinstance(op, CallOp):
                self._call(op, values)
            elif repeats[structures.get(op)] > 1 and _stands_alone(op, values):
                self._reuse(op, structures[op], values, function)
            elif op.results[0] not in values.views:
                self._lower(op, values, function)

    def _guard(self, op: SwOp, values: Values) -> None:
        self.b.scopes.location = op.location
        if guard := RULES[type(op)].guard:
            guard(values, op)

    def _lower(self, op: Operation, values: Values, function: FuncOp) -> None:
        self.b.scopes.location = op.location
        if isinstance(op, LayoutOp):
            values.views[op.result] = _lower_layout(values, op)
        elif isinstance(op, FusionOp) or type(op) in RULES:  # not sw.pack: its users pack, with their threads
            self._kernel(op, values, function)

    def _kernel(self, op: Operation, values: Values, function: FuncOp) -> None:
        nodes, members = self._nodes(function), _members(op)
        yielded = op.end.operands if isinstance(op, FusionOp) else op.results
        if (plan := plan_for(op, HALO)) and (
            stencil := stencil_of(nodes.of(members), [nodes[v] for v in yielded])
        ):
            tile_stencil(values, stencil, plan, dict(zip(stencil.outputs, map(values.define, op.results))))
            return
        if plan := plan_for(op, STREAM):
            outputs = {nodes[value]: values.define(result) for value, result in zip(yielded, op.results)}
            try:
                stream = Stream(nodes.of(members), list(outputs))
            except Illegal as why:
                raise error_at(op, f"these ops cannot be one stream: {why}") from None
            StreamKernel(values, stream, plan).emit(outputs)
            return
        try:
            anatomy = anatomy_of(nodes.of(members), [nodes[value] for value in yielded], self.b.lanes)
        except Untileable:
            self._one_by_one(op, values, function)
            return
        except Illegal as why:
            raise error_at(op, f"these ops cannot be one kernel: {why}") from None
        if scan := next((member for member in members if isinstance(member, ScanOp)), None):
            views = zip(yielded, op.results, list(map(values.define, op.results)))
            used = {nodes[value]: view for value, result, view in views if result.uses}
            tile_scan(values, nodes, scan, nodes.of(members), used)
            return
        if anatomy is None and len(members) == 1:
            self._one_by_one(op, values, function)
            return
        outputs = {nodes[value]: values.define(result) for value, result in zip(yielded, op.results)}
        if anatomy is None:
            (anchor,) = [member for member in members if isinstance(member, HeadsOp)]
            _emit(values, anchor, partial(epilogue, values, nodes.of(members), outputs))
            return
        threads = max((member.plan.threads for member in members if member.plan), default=1)
        name = op.name.removeprefix("sw.") if len(members) == 1 else "chain"
        tile_kernel(values, name, anatomy, {}, outputs, {n: n.op.plan for n in anatomy.products}, threads)

    def _one_by_one(self, op: Operation, values: Values, function: FuncOp) -> None:
        if isinstance(op, FusionOp):
            for member in op.members:
                self._lower(member, values, function)
            values.views |= zip(op.results, map(values.__getitem__, op.end.operands))
        elif isinstance(op, TILED_OPS):  # alone, only an empty result has no tasks
            assert 0 in shape_of(op.results[0].type)
            values.define(op.results[0])
        elif isinstance(op, SwOp):
            _emit(values, op)

    def _reuse(self, op: Operation, what: Hashable, values: Values, function: FuncOp) -> None:
        def lower(inner: Values) -> None:
            inner.shapes = values.shapes
            self._lower(op, inner, function)

        self._as_routine(op, what, values, inputs_of(op), op.results, lower)

    def _call(self, op: CallOp, values: Values) -> None:
        callee = callee_of(op)

        def lower(inner: Values) -> None:
            inner.shapes = infer_shapes(callee, [values.shapes[v] for v in op.operands], CheckedSizes(self.b))
            self.lower_body(callee, inner)

        self._as_routine(op, callee, values, callee.args, returned(callee), lower)

    def _as_routine(
        self,
        op: Operation,
        what: Hashable,
        values: Values,
        parameters: Sequence[SSAValue],
        results: Sequence[SSAValue],
        lower: Callable[[Values], None],
    ) -> None:
        """Inside, `parameters` stand for the op's inputs, and `results` for its own."""

        def build(views: list[View]) -> None:
            inner, outputs = Values(self.b), views[len(parameters) :]
            inner.views |= zip(parameters, views)
            inner.destinations |= zip(results, outputs)
            lower(inner)
            for value, out in zip(results, outputs):
                if not same_view(inner[value], out):
                    Kernels(self.b).copy(inner[value], out)

        self.b.scopes.location = op.location
        views = [*map(values.__getitem__, inputs_of(op)), *map(values.define, op.results)]
        self._routines.run(what, views, build)


def _emit(values: Values, op: SwOp, *epilogue: Epilogue) -> None:
    emit = RULES[type(op)].emit
    assert emit and op.plan
    emit(values, op, op.plan, *epilogue)


def _members(op: Operation) -> list[SwOp]:
    return op.members if isinstance(op, FusionOp) else [op] if isinstance(op, SwOp) else []


def _is_ready(value: SSAValue, values: Values) -> bool:
    return value in values.views or (isinstance(value.owner, Operation) and is_constant(value.owner))


def _stands_alone(op: Operation, values: Values) -> bool:
    """Whether it shares no packing with other kernels, and no sorting of its rows."""
    if any(isinstance(inner, GroupedMatmulOp) for inner in _members(op)):
        return False
    return all(value in values.views for value in inputs_of(op))
