"""Finding the ops that could be one stream: all that work on the same scores, and what lies between them.

Joining them two at a time would pass through kernels that store the scores, so they are offered whole.
"""

from collections.abc import Iterator
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from shapewise.dialects.glue import GatherOp, IotaOp
from shapewise.dialects.panels import panels_of
from shapewise.dialects.pointwise import ArgsortOp, ElementwiseOp, ReduceOp, SoftmaxOp
from shapewise.dialects.products import MatmulOp, QMatmulOp
from shapewise.lowering.fusion.anatomy import MAX_OPS
from shapewise.lowering.fusion.nodes import nominal_size
from shapewise.lowering.streams.stream import LEAST_KEYS
from shapewise.passes.fusing.dataflow import Dataflow
from shapewise.passes.fusing.pricing import Pricing

_PRODUCTS = MatmulOp | QMatmulOp
_GIVERS = ElementwiseOp | SoftmaxOp | _PRODUCTS
"""The ops that can compute scores inside a stream."""


class Region(NamedTuple):
    ops: tuple[Operation, ...]
    masks: tuple[Operation, ...]
    """Those that compute from indices alone. It gets copies of them, since other ops may need them too."""


def regions(flow: Dataflow, pricing: Pricing) -> Iterator[Region]:
    taken: set[Operation] = set()
    for op in flow.ops:
        is_reducer = isinstance(op, ReduceOp | SoftmaxOp | MatmulOp) or (
            isinstance(op, ArgsortOp) and op.first
        )
        if not is_reducer or op in taken or not (shape := pricing.nodes[op.operands[0]].shape):
            continue
        if nominal_size(shape[-1:]) >= LEAST_KEYS or isinstance(op, ArgsortOp):
            region = _Growth(flow, pricing, op)
            taken |= region.ops
            if region.is_closed and 1 < len(region.ops) <= MAX_OPS:
                yield Region(flow.in_order(region.ops), flow.in_order(region.masks))


class _Growth:
    """Values are *wide* if they are as large as the scores that a reducer starts it from."""

    def __init__(self, flow: Dataflow, pricing: Pricing, reducer: Operation) -> None:
        self.flow, self.nodes = flow, pricing.nodes
        self.shape = [size for size in self.nodes[reducer.operands[0]].shape if size != 1]
        self.ops: set[Operation] = {reducer}
        self.masks: set[Operation] = set()
        self.is_closed = True
        """Whether no wide value is needed outside."""
        wide = flow.origins([*reducer.operands[:1], *reducer.results[: isinstance(reducer, SoftmaxOp)]])
        for value in wide:
            if self.is_closed and len(self.ops) <= MAX_OPS:
                wide += [more for more in self._take(value) if more not in wide]
        self._add_what_lies_between()
        self.masks -= self.ops

    def _is_wide(self, value: SSAValue) -> bool:
        own = [size for size in self.nodes[value].shape if size != 1]
        return len(own) >= min(2, len(self.shape)) and all(
            own.count(n) >= self.shape[-2:].count(n) for n in self.shape[-2:]
        )

    def _take(self, value: SSAValue) -> list[SSAValue]:
        """Adds the ops that give and that use a wide value. Returns their other wide values."""
        flow, op, more = self.flow, value.owner, list[SSAValue]()
        if (mask := self._of_indices(value)) is not None:
            self.masks |= mask
            return []
        if isinstance(op, _GIVERS):
            self.ops.add(op)
            more += [] if isinstance(op, _PRODUCTS) else flow.reads[op]
            self.is_closed &= value not in flow.returned
        for user in flow.users[value]:
            is_mix = isinstance(user, MatmulOp) and not panels_of(user.b.type)
            if is_mix or isinstance(
                user, ElementwiseOp | SoftmaxOp | ReduceOp | ArgsortOp | GatherOp | IotaOp
            ):
                self.ops.add(user)
                more += user.results if isinstance(user, ElementwiseOp | SoftmaxOp) else ()
                self.masks.update(*filter(None, map(self._of_indices, flow.reads[user])))
            else:
                self.is_closed &= not isinstance(op, _GIVERS)
        return list(filter(self._is_wide, more))

    def _of_indices(self, value: SSAValue) -> set[Operation] | None:
        """The ops that compute it, if they do so from iotas and constants alone."""
        ops, values = set[Operation](), [value]
        for own in values:
            if own.owner in self.flow.reads:
                if not isinstance(own.owner, ElementwiseOp | IotaOp):
                    return None
                ops.add(own.owner)
                values += (
                    []
                    if isinstance(own.owner, IotaOp)
                    else [x for x in self.flow.reads[own.owner] if x not in values]
                )
            elif self.nodes[own].kind != "constant":
                return None
        return ops

    def _add_what_lies_between(self) -> None:
        flow, numbers = self.flow, [self.flow.number[op] for op in self.ops]
        between = [op for op in flow.ops if min(numbers) <= flow.number[op] <= max(numbers)]
        after, before = set(self.ops), set[object](self.ops)
        for op in between:
            after.update([op] if any(value.owner in after for value in flow.reads[op]) else [])
        for op in reversed(between):
            before.update(value.owner for value in flow.reads[op] if op in before)
        self.ops = after & before
        for value in (value for op in self.ops for value in flow.reads[op]):
            self.masks |= self._of_indices(value) or set()
