"""The compile cache on disk. It is disposable: whatever goes wrong with it costs a recompile."""

import hashlib
import os
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

from shapewise.machine.host import is_posix

MAX_BYTES = 256 << 20
_SUFFIX = ".swobj"
_DIGEST_BYTES = 32


def cached(key: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the cache if the same compiler built it for the same key."""
    if (data := load(key)) is None:
        store(key, data := build())
    return data


def load(key: Sequence[str]) -> bytes | None:
    if (path := _path_of(key)) is None:
        return None
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, data = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    with suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return data if checksum == _checksum(path, data) else None


def store(key: Sequence[str], data: bytes) -> None:
    if path := _path_of(key):
        with suppress(OSError):
            _write(path, _checksum(path, data) + data)
            # Listing a full cache is slow, so it is done about once for each sixteenth of it that is written.
            if int(path.stem, 16) % MAX_BYTES < 16 * len(data):
                _evict(path.parent)


def _path_of(key: Sequence[str]) -> Path | None:
    text = "\0".join([_compiler_version(), *key]).encode(errors="backslashreplace")
    return (folder := _private_folder()) and folder / (hashlib.sha256(text).hexdigest() + _SUFFIX)


@cache
def _compiler_version() -> str:
    """A digest of the passes and the code generators themselves, so that editing one leaves no stale code."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    root = Path(__file__).parent.parent
    for package in ("dialects", "machine", "passes", "lowering", "runtime"):
        for path in sorted(p for kind in ("*.py", "*.json") for p in (root / package).rglob(kind)):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _private_folder() -> Path | None:
    """The cache holds code to run, so a folder that others can write to is not used."""
    if not is_posix():
        return None
    if chosen := os.environ.get("SHAPEWISE_CACHE_DIR"):
        folder = Path(chosen)
    else:
        import platformdirs

        folder = platformdirs.user_cache_path("shapewise")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        warnings.warn(f"the compile cache is off, because other users can write to {folder}", stacklevel=1)
        return None
    return folder


def _checksum(path: Path, data: bytes) -> bytes:
    """A damaged object file would kill the process; with its name in it, so would a misplaced one."""
    return hashlib.sha256(path.stem.encode() + data).digest()


def _write(path: Path, content: bytes) -> None:
    handle, partial = tempfile.mkstemp(suffix=_SUFFIX, dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _evict(folder: Path) -> None:
    """Other processes may be adding and evicting entries meanwhile."""
    entries = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    excess = sum(size for _, size, _ in entries) - MAX_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with suppress(OSError):
            path.unlink()
        excess -= size
