"""Writing a file whole or not at all."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from shapewise.dialects.errors import ShapewiseError


@contextmanager
def open_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A stream whose contents replace the file once the block ends well."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            # A device or a pipe, such as /dev/stdout, can be neither replaced nor rewound.
            with open(path, "wb") as device:
                yield (buffer := io.BytesIO())
                device.write(buffer.getbuffer())
        else:
            with _replacing(Path(os.path.realpath(path))) as stream:
                yield stream
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ShapewiseError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".shapewise-{os.urandom(8).hex()}.tmp")
    try:
        with open(draft, "xb") as stream:
            if path.exists():
                shutil.copymode(path, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: str | os.PathLike[str], data: bytes | str) -> None:
    """Text is written as UTF-8."""
    with open_atomically(path) as stream:
        stream.write(data.encode() if isinstance(data, str) else data)


def write_pair(first: Path, first_data: bytes, last: Path, last_data: bytes) -> None:
    """Two files that only work together. A kill may leave the `last` missing, but never an old one."""
    with open_atomically(last) as last_stream, open_atomically(first) as first_stream:
        for stream, data in ((first_stream, first_data), (last_stream, last_data)):
            stream.write(data)
            stream.flush()
        if last.is_file():
            last.resolve().unlink()


def check_writable(path: Path) -> None:
    """To fail before long work rather than after it."""
    if path.is_dir() or not path.parent.is_dir():
        raise ShapewiseError(
            f"cannot write {path}: {'it is a folder' if path.is_dir() else 'no such folder'}"
        )
