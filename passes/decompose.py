"""sw-decompose: where the plan says so, split an op into separate kernels.

Attention becomes two products around a softmax, with the scores in memory. A quantized product
becomes a dequantization of all its weights and a float product. Each part keeps the whole's plan.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from shapewise.dialects.attention import AttentionOp, HeadMatmulOp, MaskedSoftmaxOp
from shapewise.dialects.elements import F32
from shapewise.dialects.panels import weight_panels
from shapewise.dialects.products import DequantizeOp, MatmulOp, QMatmulOp
from shapewise.dialects.signature import tensor_functions
from shapewise.dialects.sizes import shape_of
from shapewise.machine.target import target_of
from shapewise.passes.pack_weights import packed_width
from shapewise.passes.rewriting import Rewrite, apply_once, tensor


class SplitAttention(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: AttentionOp, rewriter: PatternRewriter) -> None:
        if not op.plan or op.plan.fused:
            return
        rewrite = Rewrite(op, rewriter)
        add, lengths = rewrite.add_planned, op.kv_lengths
        *rows, head_size = shape_of(op.q.type)
        scores_type = tensor((*rows, shape_of(op.k.type)[2]), F32)
        scoring = {
            name: op.attributes.get(name) for name in ("causal", "window", "softcap")
        } | op.clause_values

        scores = add(HeadMatmulOp, scores_type, op.q, op.k, kv_lengths=lengths, transpose_b=True)
        weights = add(
            MaskedSoftmaxOp,
            scores_type,
            scores,
            *op.mod_inputs,
            mods=op.mods,
            scale=op.explicit_scale(head_size),
            **scoring,
        )
        scores.name_hint, weights.name_hint = "scores", "weights"
        rewrite.finish(add(HeadMatmulOp, op.result.type, weights, op.v, kv_lengths=lengths))


@dataclass
class SplitQMatmul(RewritePattern):
    panel_width: int

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: QMatmulOp, rewriter: PatternRewriter) -> None:
        if not op.plan or op.plan.fused:
            return
        rewrite = Rewrite(op, rewriter)
        add, width = rewrite.add_planned, packed_width(op) or self.panel_width
        columns, depth = op.weight_shape
        floats = tensor((columns, depth), F32, weight_panels(width, F32, columns, depth, None))

        weights = add(
            DequantizeOp,
            floats,
            op.w,
            *filter(None, [op.scales]),
            zero_points=op.zero_points,
            group_size=op.group_size,
        )
        weights.name_hint = "dequantized"
        rewrite.finish(add(MatmulOp, op.result.type, op.x, weights, bias=op.bias, transpose_b=True))


@dataclass(frozen=True)
class DecomposePass(ModulePass):
    name = "sw-decompose"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in tensor_functions(op):
            apply_once(function, SplitAttention(), SplitQMatmul(target_of(op).panel_width))
