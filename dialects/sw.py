"""The `sw` dialect: attention, products and their glue, on tensors."""

from xdsl.ir import Dialect

from shapewise.dialects.attention import AttentionOp, CachedAttentionOp, HeadMatmulOp, MaskedSoftmaxOp
from shapewise.dialects.glue import ElementwiseOp, PadOp, ReshapeOp, SliceOp, SoftmaxOp, TransposeOp
from shapewise.dialects.panels import PanelsAttr
from shapewise.dialects.plan import PlanAttr
from shapewise.dialects.products import DequantizeOp, GroupedMatmulOp, MatmulOp, PackOp, QMatmulOp

SW = Dialect(
    "sw",
    [
        AttentionOp,
        CachedAttentionOp,
        MatmulOp,
        QMatmulOp,
        GroupedMatmulOp,
        SoftmaxOp,
        ElementwiseOp,
        ReshapeOp,
        TransposeOp,
        SliceOp,
        PadOp,
        HeadMatmulOp,
        MaskedSoftmaxOp,
        DequantizeOp,
        PackOp,
    ],
    [PlanAttr, PanelsAttr],
)
