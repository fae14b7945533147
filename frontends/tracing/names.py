"""The names that Python code uses, the lines of it that run, and which libraries need not be looked into."""

import dis
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

Line = tuple[str, int | None]
_PURE = re.compile(
    r"_?(abc|argparse|builtins|cmath|collections|contextlib|copy|dataclasses|enum|functools|itertools|logging"
    r"|math|ml_dtypes|numbers|operator|re|string|types|typing|warnings"
    r"|numpy(?!\.random)|shapewise(?!\.models\.))(\.|$)"
)


class Name(NamedTuple):
    text: str
    kind: str
    """The last word of its instruction: GLOBAL, DEREF for a closure's variable, ATTR, and so on."""
    line: Line
    is_appended_to: bool


@lru_cache(4096)
def names_in(code: CodeType, file: str) -> list[Name]:
    """Those that it reads or assigns, in the functions inside it too. Equal code may be in another file."""
    names: list[Name] = []
    for step, following in pairwise(dis.get_instructions(code)):
        line = (file, step.positions and step.positions.lineno)
        if isinstance(step.argval, CodeType):
            names += names_in(step.argval, file)
        elif step.opname == "MATCH_CLASS":
            names.append(Name("__dict__", "ATTR", line, False))
        elif step.opcode in dis.hasname or step.opname.endswith("_DEREF"):
            kind = "MODULE" if step.opname == "IMPORT_NAME" else step.opname.rpartition("_")[2]
            is_appended_to = following.opcode in dis.hasname and following.argval == "append"
            names.append(Name(step.argval, kind, line, is_appended_to and step.opname.startswith("LOAD")))
    return names


@lru_cache(4096)
def is_pure(module: str | None) -> bool:
    """Whether what its functions return depends on their arguments alone."""
    return bool(_PURE.match(str(module)))


@contextmanager
def noting_lines(lines: set[Line]) -> Iterator[None]:
    def note(frame: FrameType, event: str, argument: Any) -> Any:
        if is_pure(frame.f_globals.get("__name__")):
            return None
        code = frame.f_code
        lines.update([(code.co_filename, frame.f_lineno), (code.co_filename, code.co_firstlineno)])
        return note

    before = sys.gettrace()
    sys.settrace(note)
    try:
        yield
    finally:
        sys.settrace(before)
