"""sw-pipeline: the one list of passes, which `opt`, calls, the lab and `export` all run."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.machine.target import Target
from shapewise.passes.canonicalize import CanonicalizeTensorsPass
from shapewise.passes.decompose import DecomposePass
from shapewise.passes.fuse_kernels import FuseKernelsPass
from shapewise.passes.lower_to_loops import LowerToLoopsPass
from shapewise.passes.lower_to_tiles import LowerToTilesPass
from shapewise.passes.own_passes import OwnPassesPass, OwnTilePassesPass
from shapewise.passes.pack_weights import PackWeightsPass
from shapewise.passes.pad_heads import PadHeadsPass
from shapewise.passes.plan import PlanPass
from shapewise.passes.planning.policies import PolicySpec, load_policy
from shapewise.passes.raising import RaisePass
from shapewise.passes.widen_indices import WidenIndicesPass


def stages(policy: PolicySpec, threads: int | None, target: Target | str | None) -> list[ModulePass]:
    return [
        OwnPassesPass(policy),
        CanonicalizeTensorsPass(),
        RaisePass(),
        PlanPass(policy, threads, target),  # type: ignore[arg-type]
        DecomposePass(),
        PadHeadsPass(),
        PackWeightsPass(),
        FuseKernelsPass(policy, threads, replan=True),
        LowerToTilesPass(),
        OwnTilePassesPass(policy),
        LowerToLoopsPass(),
        WidenIndicesPass(),
    ]


def run_pipeline(
    module: ModuleOp,
    policy: PolicySpec = None,
    threads: int | None = None,
    target: Target | str | None = None,
    *,
    start: type[ModulePass] | None = None,
    stop: type[ModulePass] | None = None,
) -> None:
    """Compile the module in place, from the pass `start` on and up to, but not including, `stop`."""
    passes = stages(load_policy(policy, threads), threads, target)
    kinds = [type(stage) for stage in passes]
    for stage in passes[kinds.index(start) if start else 0 : kinds.index(stop) if stop else None]:
        stage.apply(Context(), module)


@dataclass(frozen=True)
class PipelinePass(PlanPass):
    name = "sw-pipeline"

    through: str | None = None
    """The name of the last pass to run, if not all."""

    def stages(self) -> list[ModulePass]:
        passes = stages(self.policy, self.threads, self.target)
        names = [stage.name for stage in passes]
        if self.through not in (None, *names):
            raise ShapewiseError(f"{self.name}: {unknown_name('pass', self.through, names)}")
        return passes[: names.index(self.through) + 1] if self.through else passes

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for stage in replace(self, policy=load_policy(self.policy, self.threads)).stages():  # type: ignore[arg-type]
            stage.apply(ctx, op)
