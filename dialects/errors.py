"""The errors that bad input raises."""

from __future__ import annotations

import difflib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xdsl.ir import Operation


class ShapewiseError(Exception):
    """Bad input. Prints as `file:line:column: error: ...` where the place is known."""

    def __init__(self, message: str, location: str = "") -> None:
        super().__init__(message, location)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        return f"{self.location}: error: {self.message}" if self.location else self.message


def location_of(op: Operation) -> str:
    """`file:line:column` of the op or of the nearest op around it that has one, or nothing."""
    from xdsl.dialects.builtin import FileLineColLoc

    if isinstance(place := op.location, FileLineColLoc):
        return f"{place.filename.data}:{place.line.data}:{place.column.data}"
    parent = op.parent_op()
    return location_of(parent) if parent else ""


def error_at(op: Operation, message: str) -> ShapewiseError:
    return ShapewiseError(f"{op.name}: {message}", location_of(op))


@contextmanager
def blaming(what: str, code: object = None, location: str = "", about: str = "") -> Iterator[None]:
    """Code that is not ours fails with any exception. This makes it one line, which names `what`.

    `code` is a user's file or function. The error stands at its last line that ran, or else at `location`.
    """
    try:
        yield
    except ShapewiseError:
        raise
    except (Exception, SystemExit) as error:
        file = (
            code if isinstance(code, str) else getattr(getattr(code, "__code__", None), "co_filename", None)
        )
        frames = traceback.extract_tb(error.__traceback__)
        places = [(frame.lineno, (frame.colno or 0) + 1) for frame in frames if frame.filename == file]
        reason = str(error).strip().partition("\n")[0]
        if isinstance(error, SyntaxError) and error.filename == file:
            places, reason = [(error.lineno, error.offset or 1)], error.msg
        raise ShapewiseError(
            f"{what} raised {type(error).__name__}{about and f' for {about}'}: {reason}".removesuffix(": "),
            "{}:{}:{}".format(file, *places[-1]) if places else location,
        ) from error


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a misspelt name, with the likeliest right one."""
    names = sorted(known)
    if close := difflib.get_close_matches(str(name), names, n=1):
        return f"unknown {kind} {name!r}; did you mean {close[0]!r}?"
    return f"unknown {kind} {name!r}; " + (
        f"expected one of: {', '.join(names)}" if names else "none is taken"
    )


def printable(text: str) -> str:
    """With escapes for the codes that would steer a terminal, or break a line. A name may hold any."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def fill_message(message: str, values: Iterable[int]) -> str:
    """Put values in place of each `{}`. A message may come from a user's IR, so it is no format string."""
    for value in values:
        message = message.replace("{}", str(value), 1)
    return message
