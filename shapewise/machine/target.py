"""The CPUs that code is generated for. A module names its own in the attribute `sw.target`."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

from xdsl.dialects.builtin import ModuleOp, StringAttr, UnitAttr

from shapewise.dialects.errors import ShapewiseError, location_of, unknown_name
from shapewise.machine import host
from shapewise.machine.instructions import Meaning, find_instruction
from shapewise.machine.profile import Profile, own_profile, shipped_profile

TARGET_ATTRIBUTE = "sw.target"
HOST_ATTRIBUTE = "sw.on_host"
"""The target was not named, so the passes after sw-plan may look at this machine too."""
NOMINAL_CORES = 4
SUMS_IN_FLIGHT = 8
"""Multiply-adds take four cycles and start two a cycle, so fewer sums than this leave a CPU idle."""


@dataclass(frozen=True)
class Target:
    name: str
    lanes: int
    """The vector width, in f32 values."""
    registers: int
    architecture: Literal["x86_64", "aarch64"]
    cpu: str
    features: tuple[str, ...] = field(repr=False)
    cores: int = 1
    """How many threads a plan may use."""
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 16 << 20
    profile: Profile = field(default=shipped_profile("avx2"), repr=False, compare=False)
    is_host: bool = field(default=False, repr=False, compare=False)
    """Whether the cores, the caches and the profile are this machine's, and not nominal."""

    def with_profile(self, profile: Profile) -> "Target":
        return replace(self, profile=profile)

    @property
    def vector_bits(self) -> int:
        return 32 * self.lanes

    @property
    def panel_width(self) -> int:
        """The output columns of one register tile, and so of one panel of packed weights."""
        return 2 * self.lanes

    def has(self, meaning: Meaning) -> bool:
        return find_instruction(meaning, self.vector_bits, self.features) is not None

    def tile_height(self, vectors: int) -> int:
        """The most rows whose accumulators, `vectors` wide, fit in registers beside their operands."""
        # Without a fused multiply-add, the product needs a register too.
        spare = 1 if "fma" in self.features or self.architecture == "aarch64" else 2
        return max(1, min(12, (self.registers - vectors - spare) // vectors))


_AVX2 = ("sse2", "avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_WIDE = shipped_profile("avx512")

# Best first within an architecture.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", 16, 32, "x86_64", "x86-64-v4", (*_AVX512, "avx512vnni"), profile=_WIDE),
        Target(
            "avx512-bf16",
            16,
            32,
            "x86_64",
            "x86-64-v4",
            (*_AVX512, "avx512vnni", "avx512bf16"),
            profile=_WIDE,
        ),
        Target("avx512-novnni", 16, 32, "x86_64", "x86-64-v4", _AVX512, profile=_WIDE),
        Target("avx-vnni", 8, 16, "x86_64", "x86-64-v3", (*_AVX2, "avxvnni")),
        Target("avx2", 8, 16, "x86_64", "x86-64-v3", _AVX2),
        Target("x86-64", 4, 16, "x86_64", "x86-64", ("sse2",)),
        Target("neon", 4, 32, "aarch64", "generic", ("neon", "dotprod")),
        Target("neon-nodot", 4, 32, "aarch64", "generic", ("neon",)),
    )
}
TARGET_NAMES = ("host", *TARGETS)


@cache
def runnable_targets() -> tuple[str, ...]:
    """The targets whose instructions this machine executes, best first."""
    machine, has = host.architecture(), host.cpu_features()
    names = [t.name for t in TARGETS.values() if t.architecture == machine and has.issuperset(t.features)]
    if not names:
        raise ShapewiseError(f"native code runs on x86-64 and AArch64, not on {machine}")
    return tuple(names)


@cache
def _with_slow_pairs(profile: Profile) -> Profile:
    """Only on AMD's CPUs is a bf16 dot product known to beat two multiply-adds. `calibrate` measures it."""
    if host.host_cpu_name().startswith("znver"):
        return profile
    return replace(
        profile, nanoseconds={**profile.nanoseconds, "pair_dot": 3 * profile.nanoseconds["multiply"]}
    )


def find_target(name: str = "host", cores: int | None = None) -> Target:
    """This machine; or a named target, which is the same on every machine."""
    if name not in TARGET_NAMES:
        raise ShapewiseError(unknown_name("target", name, TARGET_NAMES))
    if name != "host":
        return replace(TARGETS[name], cores=cores or NOMINAL_CORES)
    target = replace(TARGETS[runnable_targets()[0]], **host.cache_sizes())  # type: ignore[arg-type]
    if "avx512-bf16" in runnable_targets():
        # The name stays, so that tuning tables and profiles of this machine still suit it.
        target = replace(
            target, features=TARGETS["avx512-bf16"].features, profile=_with_slow_pairs(target.profile)
        )
    profile = own_profile(target.name, target.profile)
    return replace(target, cores=host.usable_threads(cores), profile=profile, is_host=True)


def target_of(module: ModuleOp, cores: int | None = None) -> Target:
    """The target that a module was planned for; this machine, if it names none."""
    attribute = module.attributes.get(TARGET_ATTRIBUTE, StringAttr("host"))
    name = attribute.data if isinstance(attribute, StringAttr) else str(attribute)
    try:
        is_host = HOST_ATTRIBUTE in module.attributes and name == runnable_targets()[0]
        return find_target("host" if is_host else name, cores)
    except ShapewiseError as error:
        raise ShapewiseError(error.message, location_of(module)) from None


def record_target(module: ModuleOp, target: Target) -> None:
    module.attributes[TARGET_ATTRIBUTE] = StringAttr(target.name)
    module.attributes.pop(HOST_ATTRIBUTE, None)
    if target.is_host:
        module.attributes[HOST_ATTRIBUTE] = UnitAttr()
