"""Equal kernels, and all the calls of one function, are lowered once: as a routine over their buffers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from xdsl.dialects.func import CallOp
from xdsl.ir import Operation, OpResult, SSAValue

from shapewise.dialects.constants import is_constant
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import size_key
from shapewise.lowering.loops.views import View


def inputs_of(op: Operation) -> list[SSAValue]:
    """What it reads from outside itself. Constants do not count: they are a part of its structure."""
    if isinstance(op, CallOp):
        return list(op.operands)
    inside = {
        v for inner in op.walk() for v in (*inner.results, *(a for r in inner.regions for a in r.block.args))
    }
    used = dict.fromkeys(value for inner in op.walk() for value in inner.operands)
    return [v for v in used if v not in inside and not (isinstance(v, OpResult) and is_constant(v.op))]


def structure(op: Operation) -> Hashable:
    """Equal for ops that compute the same thing from their inputs."""
    names: dict[SSAValue, Hashable] = {value: (n, value.type) for n, value in enumerate(inputs_of(op))}
    parts: list[Hashable] = []
    for inner in op.walk():
        for value in (
            *inner.results,
            *(argument for region in inner.regions for argument in region.block.args),
        ):
            names[value] = (len(names), value.type)
        operands = [names.get(v) or v.owner.properties["value"] for v in inner.operands]  # type: ignore[union-attr]
        attributes = [item for item in (inner.attributes | inner.properties).items() if item[0] != "reason"]
        parts.append((type(inner), *operands, *attributes, *inner.result_types))
    return tuple(parts)


class Routines:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._made: dict[Hashable, SSAValue] = {}

    def run(self, what: Hashable, views: Sequence[View], lower: Callable[[list[View]], None]) -> None:
        """`lower` is called only if nothing like this, on views like these, has been lowered yet."""
        key = (what, *map(_layout, views))
        buffers = [view.buffer for view in views]
        if key not in self._made:
            with self._b.routine([buffer.type for buffer in buffers]) as (self._made[key], parameters):
                lower([replace(view, buffer=parameter) for view, parameter in zip(views, parameters)])
        self._b.call(self._made[key], buffers)


def same_view(a: View, b: View) -> bool:
    return a.buffer is b.buffer and _layout(a) == _layout(b)


def _layout(view: View) -> Hashable:
    return view.element, len(view.shape), *map(size_key, (*view.shape, *view.strides, view.offset))
