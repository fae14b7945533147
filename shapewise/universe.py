"""The plug-in through which `xdsl-opt` finds our dialects and passes. Each is imported when first used."""

from functools import partial
from pkgutil import resolve_name

from xdsl.universe import Universe

DIALECTS = {
    "sw": "shapewise.dialects.sw:SW",
    "tile": "shapewise.dialects.tile.dialect:TILE",
    "simd": "shapewise.dialects.simd:SIMD",
}
FROM_LINALG = "sw-from-linalg"
PASSES = {
    FROM_LINALG: "shapewise.linalg.convert:FromLinalgPass",
    "sw-own-passes": "shapewise.passes.own_passes:OwnPassesPass",
    "sw-raise": "shapewise.passes.raising:RaisePass",
    "sw-plan": "shapewise.passes.plan:PlanPass",
    "sw-fuse": "shapewise.passes.raising:FuseAttentionPass",
    "sw-decompose": "shapewise.passes.decompose:DecomposePass",
    "sw-pad-heads": "shapewise.passes.pad_heads:PadHeadsPass",
    "sw-pack-weights": "shapewise.passes.pack_weights:PackWeightsPass",
    "sw-fuse-kernels": "shapewise.passes.fuse_kernels:FuseKernelsPass",
    "sw-lower-to-tiles": "shapewise.passes.lower_to_tiles:LowerToTilesPass",
    "sw-own-tile-passes": "shapewise.passes.own_passes:OwnTilePassesPass",
    "sw-lower-to-loops": "shapewise.passes.lower_to_loops:LowerToLoopsPass",
    "sw-widen-indices": "shapewise.passes.widen_indices:WidenIndicesPass",
    "sw-pipeline": "shapewise.passes.pipeline:PipelinePass",
}

UNIVERSE = Universe(
    all_dialects={name: partial(resolve_name, place) for name, place in DIALECTS.items()},
    all_passes={name: partial(resolve_name, place) for name, place in PASSES.items()},
)
