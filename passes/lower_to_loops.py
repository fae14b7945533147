"""sw-lower-to-loops: tensors become buffers, and each op the loops of the kernel that its plan names.

Address arithmetic is spelled out in i32; sw-widen-indices must follow before native code runs.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from shapewise.dialects.calls import callee_of
from shapewise.dialects.signature import tensor_functions
from shapewise.lowering.function import lower_function
from shapewise.lowering.kernels.attention.padding import fold_padding
from shapewise.machine.target import target_of
from shapewise.passes.plan import plan_leftovers


@dataclass(frozen=True)
class LowerToLoopsPass(ModulePass):
    name = "sw-lower-to-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        functions = tensor_functions(op)
        called = {callee_of(call) for f in functions for call in f.body.block.ops if isinstance(call, CallOp)}
        for function in functions:
            plan_leftovers(function, target)
            fold_padding(function)
        # A function that is called becomes a routine of its callers.
        lowered = {
            function: lower_function(function, target) for function in functions if function not in called
        }
        for function in functions:
            Rewriter.replace_op(function, [lowered[function]] if function in lowered else [])
