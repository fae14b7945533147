"""sw-pad-heads: round the head sizes of attention up to a multiple, so that they fill whole vectors.

Zeros add nothing to q.k, and the result's extra columns are sliced off. The default scale depends
on the head size, so it is written out first. The pads are copies, and the kernel then reads whole vectors.
Without them it counts the lanes of a head's last vector. `sw.cached_attention` is left alone, since its cache
is never copied; its owner may allocate that padded.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from shapewise.dialects.attention import MAX_HEAD_SIZE, AttentionOp
from shapewise.dialects.errors import ShapewiseError, error_at
from shapewise.dialects.glue import PadOp, SliceOp
from shapewise.dialects.panels import round_up
from shapewise.dialects.rewriting import Rewrite
from shapewise.dialects.signature import tensor_functions
from shapewise.dialects.sizes import shape_of

MAX_MULTIPLE = 1024


def _head_size(value: SSAValue) -> int:
    return shape_of(value.type)[3]


def _pad_heads(op: AttentionOp, multiple: int) -> None:
    sizes = {value: round_up(_head_size(value), multiple) for value in (op.q, op.k, op.v)}
    if max(sizes.values()) > MAX_HEAD_SIZE:
        raise error_at(op, f"padding to a multiple of {multiple} takes a head size past {MAX_HEAD_SIZE}")
    rewrite = Rewrite(op)
    padded = {
        value: rewrite.add(PadOp, value, shape=(*shape_of(value.type)[:3], size))
        for value, size in sizes.items()
        if size != _head_size(value)
    }
    if not padded:
        return
    *rows, value_size = shape_of(op.result.type)
    shape = (*rows, sizes[op.v] if op.v in padded else value_size)
    q, k, v = (padded.get(value, value) for value in (op.q, op.k, op.v))
    result = rewrite.copy(op, q=q, k=k, v=v, shape=shape, scale=op.explicit_scale(_head_size(op.q)))
    if op.v in padded:
        result = rewrite.add(SliceOp, result, shape=(*rows, _head_size(op.v)))
    rewrite.finish(result)


@dataclass(frozen=True)
class PadHeadsPass(ModulePass):
    name = "sw-pad-heads"

    multiple: int | None = None
    """Without it, each op's plan decides."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if self.multiple is not None and (self.multiple is True or not 1 <= self.multiple <= MAX_MULTIPLE):
            raise ShapewiseError(f"{self.name}: multiple must be in 1..{MAX_MULTIPLE}, not {self.multiple}")
        for function in tensor_functions(op):
            for attention in list(function.body.block.ops):
                if isinstance(attention, AttentionOp):
                    _pad_heads(attention, self.multiple or (attention.plan.pad if attention.plan else 1))
