"""Padding is free: the pads and slices around attention fold into its partial loads and stores."""

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter
from xdsl.transforms.dead_code_elimination import region_dce

from shapewise.dialects.attention import AttentionOp
from shapewise.dialects.glue import PadOp, SliceOp, WindowOp
from shapewise.dialects.options import to_attribute
from shapewise.dialects.sizes import shape_of


def _changes_only_the_head(op: WindowOp) -> bool:
    source, result = shape_of(op.source.type), shape_of(op.result.type)
    is_static = isinstance(source[-1], int) and isinstance(result[-1], int)
    return is_static and min(source[-1], result[-1]) > 0 and not any(op.corner) and source[:-1] == result[:-1]


def _unpadded(value: SSAValue) -> SSAValue:
    pad = value.owner
    return pad.source if isinstance(pad, PadOp) and _changes_only_the_head(pad) else value


def _head_size(value: SSAValue) -> int:
    return int(shape_of(value.type)[-1])


def fold_padding(function: FuncOp) -> None:
    for op in list(function.body.block.ops):
        if not isinstance(op, AttentionOp):
            continue
        q, k, v = map(_unpadded, (op.q, op.k, op.v))
        if q is not op.q and _head_size(q) == _head_size(k):
            if (scale := op.explicit_scale(_head_size(op.q))) is not None:
                op.attributes["scale"] = to_attribute(scale)
            op.operands[0], op.operands[1] = q, k
        cut = op.result.get_user_of_unique_use()
        if (
            isinstance(cut, SliceOp)
            and not (cut.steps or cut.sizes)
            and _changes_only_the_head(cut)
            and _head_size(cut.result) == _head_size(v)
        ):
            op.operands[2] = v
            Rewriter.replace_value_with_new_type(op.result, cut.result.type)
            cut.result.replace_all_uses_with(op.result)
    region_dce(function.body)
