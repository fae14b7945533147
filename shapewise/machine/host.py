"""What the system says about this machine, and about the share of it that this process may use."""

import ctypes
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

ROOT = Path("/")
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
_OPENMP_BINDINGS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def is_posix() -> bool:
    return hasattr(os, "register_at_fork")


LLVM_LOCK = threading.RLock()
"""Held while using llvmlite, and across a fork, so that a child never inherits a compile half done."""
if is_posix():
    os.register_at_fork(
        before=LLVM_LOCK.acquire, after_in_parent=LLVM_LOCK.release, after_in_child=LLVM_LOCK.release
    )


def architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@cache
def host_cpu_name() -> str:
    import llvmlite.binding as llvm

    with LLVM_LOCK:
        return str(llvm.get_host_cpu_name())


def cpu_features() -> set[str]:
    """Under LLVM's names. It never reports Arm's dotprod, so Linux is asked; Apple's chips all have it."""
    if architecture() == "aarch64":
        has_dot = sys.platform == "darwin" or _hardware_bits() & _HWCAP_ASIMDDP
        return {"neon", "dotprod"} if has_dot else {"neon"}
    import llvmlite.binding as llvm

    with LLVM_LOCK:
        return {name for name, present in llvm.get_host_cpu_features().items() if present}


def _hardware_bits() -> int:
    return int(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP))) if sys.platform == "linux" else 0


@cache
def cache_sizes() -> dict[str, int]:
    sizes = {}
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and level in "123":
                sizes[f"l{level}_bytes"] = int(size.removesuffix("K")) << 10
    return sizes


def cgroup_limits(controller: str, *names: str, root: Path = ROOT) -> Iterator[list[int]]:
    """The numbers in the named files, for each cgroup that has them, from this process's up to the top.

    `controller` is empty for cgroup v2. A container sees its own cgroup at the top, whatever its path.
    """
    path = "/"
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            path = place if controller in controllers.split(",") else path
    own = PurePosixPath(path.lstrip("/"))
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):  # absent, or "max"
            texts = [(root / "sys/fs/cgroup" / controller / group / name).read_text() for name in names]
            yield [int(word) for text in texts for word in text.split()]


@cache
def _quotas(root: Path) -> list[int]:
    v1 = cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us", root=root)
    limits = [*cgroup_limits("", "cpu.max", root=root), *v1]
    return [max(1, quota // period) for quota, period in limits if quota > 0]


def process_cpus() -> set[int]:
    """Affinity belongs to a thread, and OpenMP may have bound this one to one of the process's CPUs."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cpus = os.sched_getaffinity(0) | os.sched_getaffinity(os.getpid())
    if any(map(os.environ.get, _OPENMP_BINDINGS)) and hasattr(
        openmp := ctypes.CDLL(None), "omp_get_num_places"
    ):
        for place in range(openmp.omp_get_num_places()):
            openmp.omp_get_place_proc_ids(
                place, ids := (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            )
            cpus.update(ids)
    return cpus


def available_cores(root: Path = ROOT) -> int:
    """The cores that this process may use, by its affinity and its quotas."""
    return min([len(process_cpus()), *_quotas(root)])


def usable_threads(asked: int | None = None) -> int:
    """As many as were asked for, or else as OMP_NUM_THREADS allows, and never more than there are cores."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    cores = available_cores()
    return min(cores, asked or (outermost.isdecimal() and int(outermost)) or cores)
