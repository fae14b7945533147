"""The CPUs that code is generated for. A module names its own in the attribute `sw.target`."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

from xdsl.dialects.builtin import ModuleOp, StringAttr

from shapewise.dialects.errors import ShapewiseError, location_of, unknown_name
from shapewise.machine import host
from shapewise.machine.host import available_cores, host_cpu_name  # noqa: F401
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
    machine, has = host.architecture(), host.cpu_features()
    names = [t.name for t in TARGETS.values() if t.architecture == machine and has.issuperset(t.features)]
    if not names:
        raise ShapewiseError(f"native code runs on x86-64 and AArch64, not on {machine}")
    return tuple(names)


def find_target(name: str = "host", cores: int | None = None) -> Target:
    """The named target, with this machine's caches if it can run here."""
    if name not in TARGET_NAMES:
        raise ShapewiseError(unknown_name("target", name, TARGET_NAMES))
    target = TARGETS[runnable_targets()[0] if name == "host" else _ALIASES.get(name, name)]
    caches = host.cache_sizes() if target.name in runnable_targets() else {}
    return replace(target, cores=cores or host.usable_threads(), **caches)  # type: ignore[arg-type]


def target_of(module: ModuleOp, cores: int | None = None) -> Target:
    """The target that a module was planned for; this machine, if it names none."""
    name = module.attributes.get(TARGET_ATTRIBUTE, StringAttr("host"))
    try:
        return find_target(name.data if isinstance(name, StringAttr) else str(name), cores)
    except ShapewiseError as error:
        raise ShapewiseError(error.message, location_of(module)) from None
