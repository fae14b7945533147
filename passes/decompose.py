"""sw-decompose: where the plan says so, split an op into separate kernels.

Attention becomes two products around a softmax, with the scores in memory. A quantized product
becomes a dequantization of all its weights and a float product. Each part keeps the whole's plan.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shapewise.dialects.attention import AttentionOp, HeadMatmulOp, MaskedSoftmaxOp
from shapewise.dialects.elements import F32, element_of
from shapewise.dialects.panels import weight_panels
from shapewise.dialects.products import DequantizeOp, MatmulOp, QMatmulOp
from shapewise.dialects.rewriting import Rewrite
from shapewise.dialects.signature import tensor_functions
from shapewise.dialects.sizes import shape_of
from shapewise.machine.target import target_of
from shapewise.passes.pack_weights import packed_width


def _split_attention(op: AttentionOp) -> None:
    rewrite, planned = Rewrite(op), {"plan": op.pinned, "reason": op.reason or None}
    scoring: dict[str, object] = {"scale": op.explicit_scale(shape_of(op.q.type)[3]), "mods": op.mods}
    scoring |= {name: op.attributes.get(name) for name in ("causal", "window", "softcap", "spelled")}
    scoring |= op.clause_values
    product = planned | {"kv_lengths": op.kv_lengths}

    scores = rewrite.add(HeadMatmulOp, op.q, op.k, element=F32, transpose_b=True, **product)
    weights = rewrite.add(MaskedSoftmaxOp, scores, *op.mod_inputs, **scoring, **planned)
    scores.name_hint, weights.name_hint = "scores", "weights"
    rewrite.finish(rewrite.add(HeadMatmulOp, weights, op.v, element=element_of(op.result), **product))


def _split_qmatmul(op: QMatmulOp, panel_width: int) -> None:
    rewrite, planned = Rewrite(op), {"plan": op.pinned, "reason": op.reason or None}
    columns, depth = op.weight_shape
    panels = weight_panels(packed_width(op) or panel_width, F32, columns, depth, None)
    factors = {"zero_points": op.zero_points, "group_size": op.group_size}
    operands = filter(None, [op.w, op.scales])

    weights = rewrite.add(DequantizeOp, *operands, element=F32, panels=panels, **factors, **planned)
    weights.name_hint = "dequantized"
    rewrite.finish(rewrite.add(MatmulOp, op.x, weights, bias=op.bias, transpose_b=True, **planned))


@dataclass(frozen=True)
class DecomposePass(ModulePass):
    name = "sw-decompose"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in tensor_functions(op):
            for whole in list(function.body.block.ops):
                if not isinstance(whole, AttentionOp | QMatmulOp) or not whole.plan or whole.plan.fused:
                    continue
                if isinstance(whole, AttentionOp):
                    _split_attention(whole)
                else:
                    _split_qmatmul(whole, target_of(op).panel_width)
