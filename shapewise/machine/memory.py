"""Refusing work that cannot fit in memory, before the system has to."""

import gc
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.machine.host import ROOT, cgroup_limits

_ALWAYS_FITS = 64 << 20  # not worth asking the system about
_ADDRESS_SPACE = 1 << 47


def available_memory(root: Path = ROOT) -> int:
    return max(0, min(_limits(root)))


def _limits(root: Path) -> Iterator[int]:
    """Each that this system can tell."""
    yield _ADDRESS_SPACE
    with suppress(AttributeError):
        yield os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    with suppress(OSError, KeyError):
        fields = dict(line.split()[:2] for line in (root / "proc/meminfo").read_text().splitlines())
        yield (int(fields["MemAvailable:"]) + int(fields["SwapFree:"])) << 10
    mapped = resident = of_files = data = 0
    with suppress(OSError):
        pages = map(int, (root / "proc/self/statm").read_text().split())
        mapped, resident, of_files, _, _, data, _ = (count * mmap.PAGESIZE for count in pages)
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        yield from (limit - (resident - of_files) for (limit,) in cgroup_limits(controller, name, root=root))
    with suppress(ImportError):
        import resource

        for limit, used in ((resource.RLIMIT_AS, mapped), (resource.RLIMIT_DATA, data)):
            if (allowed := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
                yield allowed - used


def _readable(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def require_memory(size_in_bytes: int, what: str) -> None:
    if size_in_bytes > _ALWAYS_FITS and size_in_bytes > (available := available_memory()):
        raise ShapewiseError(
            f"{what} needs {_readable(size_in_bytes)} of memory, but {_readable(available)} is available"
        )


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Importing and compiling make millions of objects that live on, which Python would scan many times."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 200_000))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def aligned_bytes(size: int, alignment: int = 64) -> Array:
    """Uninitialised memory that starts on a cache line, or on a larger boundary."""
    raw = np.empty(size + alignment, np.uint8)
    return raw[-raw.ctypes.data % alignment :][:size]
