"""The CPUs that code is generated for. A module names its own in the attribute `sw.target`."""

import os
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal

from xdsl.dialects.builtin import ModuleOp, StringAttr

from shapewise.dialects.errors import ShapewiseError, location_of, unknown_name
from shapewise.machine.profile import Profile, profile_for

TARGET_ATTRIBUTE = "sw.target"
SUMS_IN_FLIGHT = 8
"""Multiply-adds take four cycles and start two a cycle, so fewer sums than this leave a CPU idle."""


@dataclass(frozen=True)
class Target:
    name: str
    lanes: int
    """The vector width, in f32 values."""
    registers: int
    byte_dot: Literal["none", "pairs", "vnni", "sdot"]
    """How the CPU multiplies bytes: not at all, into 16-bit pair sums, or four at a time."""
    architecture: Literal["x86_64", "aarch64"]
    cpu: str
    features: tuple[str, ...] = field(repr=False)
    cores: int = 1
    """How many threads a plan may use."""
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 16 << 20

    @property
    def profile(self) -> Profile:
        return profile_for(self.name)

    @property
    def vector_bits(self) -> int:
        return 32 * self.lanes

    @property
    def panel_width(self) -> int:
        """The output columns of one register tile, and so of one panel of packed weights."""
        return 2 * self.lanes

    def tile_height(self, vectors: int) -> int:
        """The most rows whose accumulators, `vectors` wide, fit in registers beside their operands."""
        # Without a fused multiply-add, the product needs a register too.
        spare = 1 if "fma" in self.features or self.architecture == "aarch64" else 2
        return max(1, min(12, (self.registers - vectors - spare) // vectors))


_AVX2 = ("sse2", "avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Best first within an architecture.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", 16, 32, "vnni", "x86_64", "x86-64-v4", (*_AVX512, "avx512vnni")),
        Target("avx512-novnni", 16, 32, "pairs", "x86_64", "x86-64-v4", _AVX512),
        Target("avx2", 8, 16, "pairs", "x86_64", "x86-64-v3", _AVX2),
        Target("x86-64", 4, 16, "none", "x86_64", "x86-64", ("sse2",)),
        Target("neon", 4, 32, "sdot", "aarch64", "generic", ("neon", "dotprod")),
        Target("neon-nodot", 4, 32, "none", "aarch64", "generic", ("neon",)),
    )
}
_ALIASES = {"avx512-vnni": "avx512", "aarch64": "neon", "baseline": "x86-64"}
TARGET_NAMES = ("host", *TARGETS, *_ALIASES)


@cache
def runnable_targets() -> tuple[str, ...]:
    """The targets whose instructions this machine executes, best first."""
    import llvmlite.binding as llvm

    machine = llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")
    has = {name for name, present in llvm.get_host_cpu_features().items() if present} | {"sse2", "neon"}
    names = [t.name for t in TARGETS.values() if t.architecture == machine and has.issuperset(t.features)]
    if not names:
        raise ShapewiseError(f"native code runs on x86-64 and AArch64, not on {machine}")
    return tuple(names)


@cache
def host_cpu_name() -> str:
    import llvmlite.binding as llvm

    return str(llvm.get_host_cpu_name())


@cache
def _host_caches() -> dict[str, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and level in "123":
                sizes[f"l{level}_bytes"] = int(size.removesuffix("K")) << 10
        except (OSError, ValueError):
            continue  # the defaults serve
    return sizes


def _quota_cores(root: Path) -> int | None:
    """The CPU quota of a container, from cgroup v2 or v1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
        except (OSError, ValueError):
            continue  # absent, or "max"
        if quota > 0:
            return max(1, quota // period)
    return None


def available_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may use, by its affinity and its quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _quota_cores(cgroup) or cores)


def find_target(name: str = "host", cores: int | None = None) -> Target:
    """The named target, with this machine's caches if it can run here."""
    if name not in TARGET_NAMES:
        raise ShapewiseError(unknown_name("target", name, TARGET_NAMES))
    target = TARGETS[runnable_targets()[0] if name == "host" else _ALIASES.get(name, name)]
    caches = _host_caches() if target.name in runnable_targets() else {}
    return replace(target, cores=cores or available_cores(), **caches)  # type: ignore[arg-type]


def target_of(module: ModuleOp, cores: int | None = None) -> Target:
    """The target that a module was planned for; this machine, if it names none."""
    name = module.attributes.get(TARGET_ATTRIBUTE, StringAttr("host"))
    try:
        return find_target(name.data if isinstance(name, StringAttr) else str(name), cores)
    except ShapewiseError as error:
        raise ShapewiseError(error.message, location_of(module)) from None
