"""Finished measurements, one JSON line each, so that an interrupted run resumes."""

import hashlib
import json
import sys
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from shapewise.dialects.errors import ShapewiseError
from shapewise.lab.subjects import Subject
from shapewise.lab.terminal import say
from shapewise.lab.timing import BUSY, Timing
from shapewise.machine.host import host_cpu_name
from shapewise.machine.target import find_target

_HEADER = b'{"shapewise_journal": 1}\n'
_TIMING = TypeAdapter(Timing)


class _Line(BaseModel):
    key: str
    timings: list[dict[str, object]]
    """Each has the fields of a `Timing`, and names its rival as `name`, `plan` or `fusing`."""


class Journal:
    def __init__(self, path: Path | None) -> None:
        """Without a path, the measurements last only as long as the process."""
        self.path = path
        self.records: dict[str, dict[str, Timing]] = {}
        for text in _opened(path).splitlines() if path else []:
            with suppress(ValidationError):  # a line that was cut short costs only its own measurement
                line = _Line.model_validate_json(text)
                self.records[line.key] = {
                    str(t.get("name") or t.get("plan") or t.get("fusing")): _TIMING.validate_python(t)
                    for t in line.timings
                }
        self._earlier = set(self.records)

    def timings(
        self, key: str, names: Collection[str], measure: Callable[[], Mapping[str, Timing]]
    ) -> dict[str, Timing]:
        """The saved ones if they cover all the names; and else new ones, which are saved."""
        if self.records.get(key, {}).keys() >= set(names):
            if key in self._earlier:
                self._earlier.clear()
                say(
                    f"note: resuming, with the times that an earlier run left in {self.path}", file=sys.stderr
                )
        else:
            self.records[key] = dict(measure())
            timings = [{"name": name, **asdict(timing)} for name, timing in self.records[key].items()]
            try:
                if self.path:
                    with self.path.open("a") as stream:
                        stream.write(json.dumps({"key": key, "timings": timings}) + "\n")
            except OSError as error:
                warnings.warn(f"cannot add to the journal {self.path}: {error.strerror}", stacklevel=1)
        if any(timing.waiting > BUSY for timing in self.records[key].values()):
            message = "the machine was too busy to tell: other work kept the timed threads waiting for a core"
            warnings.warn(message, stacklevel=1)
        return {name: self.records[key][name] for name in names}


def _opened(path: Path) -> bytes:
    """Its lines. The file is made, or its last line ended, so that more can be added."""
    try:
        with path.open("a+b") as stream:
            stream.seek(0)
            if (header := stream.read(len(_HEADER))) not in (b"", _HEADER):
                raise ShapewiseError(f"{path} is not the journal of a sweep; remove it, or name another file")
            lines = stream.read()
            if not header:
                stream.write(_HEADER)
            elif lines and not lines.endswith(b"\n"):
                stream.write(b"\n")
            return lines
    except OSError as error:
        raise ShapewiseError(f"cannot keep a journal in {path}: {error.strerror}") from None


def key_for(subject: Subject, *more: object) -> str:
    """Of all that a time depends on, but the code, whose digest goes in `more` or in each rival's name."""
    facts = subject.fingerprint, version("shapewise"), host_cpu_name(), find_target(), more
    return hashlib.sha256(ascii(facts).encode()).hexdigest()
