"""sw-raise: spelled-out idioms become whole ops, whichever front end they came from."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shapewise.dialects.glue import SliceOp
from shapewise.dialects.pointwise import ElementwiseOp, SoftmaxOp
from shapewise.dialects.products import MatmulOp
from shapewise.passes.raising.attention import raise_attention
from shapewise.passes.raising.dequantization import raise_dequantization
from shapewise.passes.raising.matching import sweep
from shapewise.passes.raising.softmax import raise_softmax
from shapewise.passes.raising.top_k import raise_top_k


@dataclass(frozen=True)
class FuseAttentionPass(ModulePass):
    """The step that sw-raise ends with: it finds each softmax, and then the attention around it."""

    name = "sw-fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sweep(op, (ElementwiseOp, raise_softmax), (SoftmaxOp, raise_attention))


@dataclass(frozen=True)
class RaisePass(ModulePass):
    name = "sw-raise"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sweep(op, (MatmulOp, raise_dequantization), (SliceOp, raise_top_k))
        FuseAttentionPass().apply(ctx, op)
