"""sw-lower-to-loops: tensors become buffers, and each op the loops of the kernel that its plan names.

Address arithmetic is spelled out in i32; sw-widen-indices must follow before native code runs.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.transforms.dead_code_elimination import region_dce

from shapewise.dialects.attention import AttentionOp
from shapewise.dialects.calls import callee_of
from shapewise.dialects.glue import PadOp, SliceOp, WindowOp
from shapewise.dialects.options import to_attribute
from shapewise.dialects.signature import tensor_functions
from shapewise.dialects.sizes import shape_of
from shapewise.lowering.function import lower_function
from shapewise.machine.target import target_of
from shapewise.passes.plan import plan_leftovers


def _changes_only_the_head(op: WindowOp) -> bool:
    source, result = shape_of(op.source.type), shape_of(op.result.type)
    is_static = isinstance(source[-1], int) and isinstance(result[-1], int)
    return is_static and min(source[-1], result[-1]) > 0 and not any(op.corner) and source[:-1] == result[:-1]


def _unpadded(value: SSAValue) -> SSAValue:
    pad = value.owner
    return pad.source if isinstance(pad, PadOp) and _changes_only_the_head(pad) else value


def _head_size(value: SSAValue) -> int:
    return int(shape_of(value.type)[-1])


def _fold_padding(function: FuncOp) -> None:
    """The pads and slices around attention become its partial loads and stores."""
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


@dataclass(frozen=True)
class LowerToLoopsPass(ModulePass):
    name = "sw-lower-to-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        functions = tensor_functions(op)
        called = {callee_of(call) for f in functions for call in f.body.block.ops if isinstance(call, CallOp)}
        for function in functions:
            plan_leftovers(function, target)
            _fold_padding(function)
        # A function that is called becomes a routine of its callers.
        lowered = {
            function: lower_function(function, target) for function in functions if function not in called
        }
        for function in functions:
            Rewriter.replace_op(function, [lowered[function]] if function in lowered else [])
