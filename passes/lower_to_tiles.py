"""sw-lower-to-tiles: tensors become buffers, and each kernel a `tile.grid` that follows its plan.

What is no arithmetic on tiles becomes loops at once: the checks of sizes and ids, sorts, and packing.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from shapewise.dialects.calls import callee_of
from shapewise.dialects.canonicalization import cumsum_as_scan
from shapewise.dialects.pointwise import CumsumOp
from shapewise.dialects.rewriting import Rewrite
from shapewise.dialects.signature import tensor_functions
from shapewise.lowering.function import lower_function
from shapewise.machine.target import target_of
from shapewise.passes.plan import plan_leftovers


@dataclass(frozen=True)
class LowerToTilesPass(ModulePass):
    name = "sw-lower-to-tiles"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        functions = tensor_functions(op)
        called = {callee_of(call) for f in functions for call in f.body.block.ops if isinstance(call, CallOp)}
        for function in functions:
            for cumsum in [inner for inner in function.walk() if isinstance(inner, CumsumOp)]:
                (rewrite := Rewrite(cumsum)).finish(cumsum_as_scan(cumsum, rewrite))
            plan_leftovers(function, target)
        # A function that is called becomes a routine of its callers.
        lowered = {
            function: lower_function(function, target) for function in functions if function not in called
        }
        for function in functions:
            Rewriter.replace_op(function, [lowered[function]] if function in lowered else [])
