"""What a pass, an op or a weight format of your own needs."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.irdl import operand_def
from xdsl.passes import ModulePass

from shapewise.dialects.attention import AttentionOp, CachedAttentionOp
from shapewise.dialects.constants import constant_array
from shapewise.dialects.elements import BF16, BOOL, ELEMENTS, F16, F32, I8, I32, I64, U8, element_of
from shapewise.dialects.glue import (
    BroadcastOp,
    ConcatOp,
    GatherOp,
    IotaOp,
    PadOp,
    ReshapeOp,
    SliceOp,
    TransposeOp,
)
from shapewise.dialects.options import finite_number, flag, integer_from, one_of, option
from shapewise.dialects.pointwise import ArgsortOp, ElementwiseOp, ReduceOp, SoftmaxOp
from shapewise.dialects.products import GatherRowsOp, GroupedMatmulOp, MatmulOp, QMatmulOp
from shapewise.dialects.rewriting import Rewrite, number_of, operands_of, producer
from shapewise.dialects.scan import ScanOp
from shapewise.dialects.sizes import UNKNOWN, shape_of
from shapewise.dialects.tile import formulas
from shapewise.dialects.tile import ops as tile
from shapewise.dialects.tile.builder import Tile, TileBuilder
from shapewise.dialects.tile.types import TileType, axes_of
from shapewise.lowering.formats.blocks import Blocks, Field, bits
from shapewise.lowering.formats.format import Factors
from shapewise.lowering.formats.own import register_format
from shapewise.mlir.own_ops import OwnOp, register_op
