"""sw-lower-to-loops: each `tile.grid` becomes loops over vectors. Tensor ops are first lowered to tiles.

Address arithmetic is spelled out in i32; sw-widen-indices must follow before native code runs.
"""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shapewise.dialects.signature import functions
from shapewise.dialects.tile.ops import has_tiles
from shapewise.lowering.tiles.grids import lower_tiles
from shapewise.machine.target import target_of
from shapewise.passes.lower_to_tiles import LowerToTilesPass


@dataclass(frozen=True)
class LowerToLoopsPass(ModulePass):
    name = "sw-lower-to-loops"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        LowerToTilesPass().apply(ctx, op)
        for function in filter(has_tiles, functions(op)):
            lower_tiles(function, target_of(op))
