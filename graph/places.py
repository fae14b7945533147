"""Finding the line of the user's Python that is being traced."""

import contextlib
import os
import sys
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType
from typing import TypeAlias

import numpy as np

Place: TypeAlias = tuple[str, int, int]
"""A file, a line and a column."""

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_FOLDERS = (os.path.join(_PACKAGE, "graph"), os.path.join(_PACKAGE, "tracing"), os.path.dirname(np.__file__))
_NOT_THE_USERS = (*(folder + os.sep for folder in _FOLDERS), contextlib.__file__)


def users_place() -> Place | None:
    """Where the innermost frame outside the builder, the API and NumPy stands."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno, _column(frame.f_code, frame.f_lasti)) if frame else None


@lru_cache(4096)
def _column(code: CodeType, offset: int) -> int:
    _, _, column, _ = next(islice(code.co_positions(), offset // 2, None))
    return (column or 0) + 1
