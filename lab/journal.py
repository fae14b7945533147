"""The finished measurements of a sweep, one JSON line each, so that an interrupted one resumes."""

import json
import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.plan import Plan

_HEADER = b'{"shapewise_journal": 1}\n'


class Journal:
    def __init__(self, path: Path | None) -> None:
        """Without a path, the measurements last only as long as the process."""
        self.path = path
        self._records: dict[str, dict[Plan | str, float]] = {}
        if path:
            self._open(path)

    def _open(self, path: Path) -> None:
        try:
            with path.open("a+b") as stream:
                stream.seek(0)
                if (header := stream.read(len(_HEADER))) not in (b"", _HEADER):
                    raise ShapewiseError(
                        f"{path} is not the journal of a sweep; remove it, or name another file"
                    )
                data = stream.read() if header else b""
                stream.write(_HEADER if not header else b"\n" if data and not data.endswith(b"\n") else b"")
        except OSError as error:
            raise ShapewiseError(f"cannot keep a journal in {path}: {error.strerror}") from None
        for line in data.splitlines():
            # A line that an interruption cut short costs only its own measurement.
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                record = json.loads(line)
                times = {
                    Plan(**timing["plan"]) if "plan" in timing else str(timing["fusing"]): float(
                        timing["seconds"]
                    )
                    for timing in record["timings"]
                }
                if all(0 < seconds < math.inf for seconds in times.values()):
                    self._records[record["key"]] = times

    def get(self, key: str) -> Mapping[Any, float]:
        """By plan, or by the key of a `Fusing`."""
        return self._records.get(key, {})

    def add(self, key: str, times: Mapping[Any, float]) -> None:
        self._records[key] = dict(times)
        timings = [
            ({"plan": choice.as_dict()} if isinstance(choice, Plan) else {"fusing": choice})
            | {"seconds": seconds}
            for choice, seconds in times.items()
        ]
        try:
            if self.path:
                with self.path.open("a") as stream:
                    stream.write(json.dumps({"key": key, "timings": timings}) + "\n")
        except OSError as error:
            warnings.warn(f"cannot add to the journal {self.path}: {error.strerror}", stacklevel=1)
