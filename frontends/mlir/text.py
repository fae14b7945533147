"""From a file, however an editor saved it, to plain text."""

import json
import os
import re
import sys
from pathlib import Path
from typing import BinaryIO

from shapewise.dialects.errors import ShapewiseError

MAX_FILE_BYTES = 64 << 20

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")  # as --syntax-highlight writes
_ESCAPED_BYTES_AS_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


class _StandardInput:
    def __fspath__(self) -> str:
        return "<stdin>"


def path_or_stdin(argument: str) -> os.PathLike[str]:
    """A file named on the command line, where it is never IR text, and - means standard input."""
    return _StandardInput() if argument == "-" else Path(argument)


def load_text(source: str | os.PathLike[str]) -> tuple[str, str]:
    """The text that a path or a string stands for, and the name that messages give it."""
    if not isinstance(source, str | os.PathLike):
        raise ShapewiseError(f"the source must be a path or IR text, not {type(source).__name__}")
    if isinstance(source, str) and re.search(r"[\n{%]|^\s*$", source) and not os.path.exists(source):
        return _normalized(source), "<text>"
    name = os.fsencode(source).decode(errors="replace")
    try:
        if isinstance(source, _StandardInput):
            return _read_text(sys.stdin.buffer, name), name
        with open(source, "rb") as stream:
            return _read_text(stream, name), name
    except (OSError, ValueError) as error:
        raise ShapewiseError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None


def _read_text(stream: BinaryIO, name: str) -> str:
    data = stream.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        message = f"the file is over the limit of {MAX_FILE_BYTES >> 20} MiB; pass weights as arguments"
        raise ShapewiseError(message, f"{name}:1:1")
    # JSON, like IR, starts with ASCII, so its rule tells the UTF encodings apart even without a mark.
    encoding = json.detect_encoding(data)
    return _normalized(data.decode(encoding, "surrogateescape" if "utf-8" in encoding else "replace"))


def _normalized(text: str) -> str:
    text = text.translate(_ESCAPED_BYTES_AS_LATIN_1).removeprefix("\ufeff").removesuffix("\x1a")
    return _COLOUR_CODE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
