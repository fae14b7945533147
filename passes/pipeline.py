"""sw-pipeline: all the passes, in order."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shapewise.passes.decompose import DecomposePass
from shapewise.passes.fuse import FusePass
from shapewise.passes.fuse_kernels import FuseKernelsPass
from shapewise.passes.pack_weights import PackWeightsPass
from shapewise.passes.pad_heads import PadHeadsPass
from shapewise.passes.plan import PlanPass


def tensor_passes() -> list[ModulePass]:
    """What applies a plan while the program is still tensors."""
    return [FusePass(), DecomposePass(), PadHeadsPass(), PackWeightsPass()]


def loop_passes() -> list[ModulePass]:
    # Imported late: a run that finds its code in the cache never needs the loop level.
    from shapewise.passes.lower_to_loops import LowerToLoopsPass
    from shapewise.passes.widen_indices import WidenIndicesPass

    return [LowerToLoopsPass(), WidenIndicesPass()]


@dataclass(frozen=True)
class PipelinePass(PlanPass):
    name = "sw-pipeline"

    def stages(self) -> list[ModulePass]:
        return [
            PlanPass(self.policy, self.threads, self.target),
            *tensor_passes(),
            FuseKernelsPass(self.policy, self.threads),
            *loop_passes(),
        ]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in self.stages():
            stage.apply(ctx, op)
