"""sw-lower-to-loops: tensors become buffers, and each op the loops of the kernel that its plan names.

Address arithmetic is spelled out in i32; sw-widen-indices must follow before native code runs.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from shapewise.dialects.signature import tensor_functions
from shapewise.lowering.function import lower_function
from shapewise.machine.target import target_of
from shapewise.passes.plan import plan_leftovers


@dataclass(frozen=True)
class LowerToLoopsPass(ModulePass):
    name = "sw-lower-to-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        for function in tensor_functions(op):
            plan_leftovers(function, target)
            Rewriter.replace_op(function, lower_function(function, target))
