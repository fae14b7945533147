"""The compile cache on disk. It is disposable: whatever goes wrong with it costs a recompile."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

MAX_BYTES = 256 << 20
_SUFFIX = ".swobj"
_DIGEST_BYTES = 32


def cached(key_parts: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from the cache if the same compiler built it for the same key."""
    key = hashlib.sha256(
        "\0".join([_compiler_version(), *key_parts]).encode(errors="backslashreplace")
    ).digest()
    folder = _private_folder()
    if folder is None:
        return build()
    path = folder / (key.hex() + _SUFFIX)
    if (data := _read(path, key)) is None:
        data = build()
        with suppress(OSError):
            _write(path, _checksum(key, data) + data)
            _evict(folder)
    return data


@cache
def _compiler_version() -> str:
    """A digest of the code generators themselves, so that editing one never leaves stale code."""
    digest = hashlib.sha256(llvmlite.__version__.encode())
    root = Path(__file__).parent.parent
    for package in ("dialects", "passes", "lowering", "runtime"):
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _private_folder() -> Path | None:
    """The cache holds code to run, so a folder that others can write to is not used."""
    if chosen := os.environ.get("SHAPEWISE_CACHE_DIR"):
        folder = Path(chosen)
    else:
        import platformdirs

        folder = platformdirs.user_cache_path("shapewise")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if _is_private(folder.stat()) else None
    except OSError:
        return None


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _checksum(key: bytes, data: bytes) -> bytes:
    """A damaged object file would kill the process; with the key in it, so would a misplaced one."""
    return hashlib.sha256(key + data).digest()


def _read(path: Path, key: bytes) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, data = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    with suppress(OSError):
        path.touch()  # eviction goes by last use
    return data if checksum == _checksum(key, data) else None


def _write(path: Path, content: bytes) -> None:
    handle, partial = tempfile.mkstemp(suffix=_SUFFIX, dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _evict(folder: Path) -> None:
    entries = [(entry.stat(), entry.path) for entry in os.scandir(folder) if entry.name.endswith(_SUFFIX)]
    excess = sum(status.st_size for status, _ in entries) - MAX_BYTES
    for status, path in sorted(entries, key=lambda entry: entry[0].st_mtime):
        if excess <= 0:
            break
        os.unlink(path)
        excess -= status.st_size
