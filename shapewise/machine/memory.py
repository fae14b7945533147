"""Refusing work that cannot fit in memory, before the system has to."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shapewise.dialects.errors import ShapewiseError

_ALWAYS_FITS = 64 << 20  # not worth asking the system about


def _limits() -> Iterator[int]:
    page = os.sysconf("SC_PAGE_SIZE")
    yield os.sysconf("SC_PHYS_PAGES") * page
    with suppress(OSError, KeyError):
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        yield (int(fields["MemAvailable:"]) + int(fields["SwapFree:"])) << 10
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            yield int(Path("/sys/fs/cgroup", name).read_text())
    for limit, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (allowed := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            with suppress(OSError):
                allowed -= int(Path("/proc/self/statm").read_text().split()[field]) * page
            yield allowed


def _readable(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def require_memory(size_in_bytes: int, what: str) -> None:
    if size_in_bytes > _ALWAYS_FITS and size_in_bytes > (available := max(0, min(_limits()))):
        raise ShapewiseError(
            f"{what} needs {_readable(size_in_bytes)} of memory, but {_readable(available)} is available"
        )
