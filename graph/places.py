"""Finding the line of the user's Python that is being traced."""

import contextlib
import os
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import NamedTuple, TypeAlias

import numpy as np

Place: TypeAlias = tuple[str, int, int]
"""A file, a line and a column."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_FOLDERS = (os.path.join(_PACKAGE, "graph"), os.path.join(_PACKAGE, "tracing"), os.path.dirname(np.__file__))
_NOT_THE_USERS = (*(folder + os.sep for folder in _FOLDERS), contextlib.__file__)


class CallChain(NamedTuple):
    """For whoever is listening: how the ops that share this very location object were reached."""

    location: object
    places: tuple[Place, ...]


def _users_places() -> Iterator[Place]:
    """Where each frame outside the builder, the API and NumPy stands, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            yield frame.f_code.co_filename, frame.f_lineno, _column(frame.f_code, frame.f_lasti)
        frame = frame.f_back


def users_place() -> Place | None:
    return next(_users_places(), None)


def users_callers() -> tuple[Place, ...]:
    return tuple(_users_places())[1:]


@lru_cache(4096)
def _column(code: CodeType, offset: int) -> int:
    _, _, column, _ = next(islice(code.co_positions(), offset // 2, None))
    return (column or 0) + 1
