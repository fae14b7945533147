"""What was measured on a CPU: the prices of the cost model, and how far ahead to prefetch."""

import json
import os
import warnings
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import platformdirs

from shapewise.machine.host import host_cpu_name

FORMAT = 1
_MAX_BYTES = 1 << 20

UNITS = {
    "multiply": "a vector multiply-add",
    "broadcast": "an element of the other operand, spread over a vector",
    "byte_dot": "a vector of byte products",
    "load": "a vector of weights or keys, read in place",
    "fetch": "the same, brought into L1 for a block of rows",
    "decode": "a vector of weights, widened from integers or narrow floats",
    "stage": "a vector of an operand, widened into scratch",
    "move": "a vector copied, or added to a sum in memory",
    "transpose": "a vector through a transposition",
    "score": "a vector of scores through the softmax",
    "lane_sum": "the sum of a vector's lanes",
    "row_block": "the running maximum and total of one row, once",
    "tile": "starting and storing a register tile",
    "row": "finding a row of a product, and storing it",
    "task": "starting a task",
    "kernel": "starting a kernel",
    "handoff": "sharing a kernel with other threads, and waiting for the last",
}
"""What kernels count their work in."""


@dataclass(frozen=True)
class Rates:
    """What loops that do nothing else reach."""

    threads: Sequence[int]
    per_second: Mapping[str, Sequence[float]]
    """`flops`, and bytes read from `l1`, `l2`, `l3` and `memory`, for each number of threads."""
    handoff_seconds: float

    def crowding(self, name: str, threads: int) -> float:
        """How many times slower each of that many threads is than one alone."""
        at = max(0, bisect_right(self.threads, threads) - 1)
        return max(1, self.threads[at] * self.per_second[name][0] / self.per_second[name][at])


@dataclass(frozen=True, eq=False)
class Profile:
    name: str
    """Its path, or `shipped`."""
    format: int
    cpu: str
    target: str
    nanoseconds: Mapping[str, float]
    """For each of the `UNITS`."""
    nanoseconds_per_byte: Mapping[str, float]
    """By level, for one core. A byte pays for each level that it has to come through."""
    rates: Rates
    prefetch: Mapping[str, int]
    """Always the shipped distances: they shape the code, where the rest only chooses plans."""

    def text(self) -> str:
        fields = {name: value for name, value in asdict(self).items() if name not in ("name", "prefetch")}
        rounded = json.loads(json.dumps(fields), parse_float=lambda number: float(f"{float(number):.3g}"))
        return json.dumps(rounded, indent=2) + "\n"


@cache
def shipped_profile(name: str) -> Profile:
    fields = json.loads((Path(__file__).parent / "profiles" / f"{name}.json").read_bytes())
    return Profile("shipped", **fields | {"rates": Rates(**fields["rates"])})


def own_profile_path() -> Path:
    return Path(
        os.environ.get("SHAPEWISE_PROFILE") or platformdirs.user_config_path("shapewise") / "profile.json"
    )


def own_profile(target_name: str, shipped: Profile) -> Profile:
    """The one that `shapewise calibrate` saved, if it suits this machine, or else the shipped one."""
    try:
        status = (path := own_profile_path()).stat()
    except OSError:
        return shipped
    return _read(path, target_name, shipped, status.st_mtime_ns, status.st_size)


@lru_cache(4)
def _read(path: Path, target_name: str, shipped: Profile, modified: int, size: int) -> Profile:
    try:
        if size > _MAX_BYTES or not path.is_file():
            raise ValueError("it is no profile")
        fields = json.loads(path.read_bytes())
        if isinstance(fields, dict) and fields.get("format", FORMAT) != FORMAT:
            raise ValueError(f"it has format {fields['format']!r:.20}, not {FORMAT}")
        _check_like(json.loads(shipped.text()), fields, "the file")
        if (there := (fields["cpu"], fields["target"])) != (here := (host_cpu_name(), target_name)):
            raise ValueError("it was measured on {!r:.40} ({!r:.40}), not on {} ({})".format(*there, *here))
        rates = Rates(**fields["rates"])
        if {len(values) for values in rates.per_second.values()} != {len(rates.threads)}:
            raise ValueError("each rate needs a value for each number of threads")
        return Profile(str(path), **fields | {"rates": rates}, prefetch=shipped.prefetch)
    except (OSError, ValueError, RecursionError) as error:
        reason = f"it is not valid JSON: {error}" if isinstance(error, json.JSONDecodeError) else error
        message = f"the profile {path} is not used: {reason}; run `shapewise calibrate` again"
        warnings.warn(message, stacklevel=1)
        return shipped


def _check_like(model: object, value: Any, name: str) -> None:
    """A profile has just the fields of the shipped one, so a new unit needs no schema."""
    if isinstance(model, dict) and isinstance(value, dict):
        for key in sorted(model.keys() ^ value.keys()):
            raise ValueError(f"{name} {'lacks' if key in model else 'has the unknown field'} {key!r:.40}")
        for key in model:
            _check_like(model[key], value[key], key)
    elif isinstance(model, list) and isinstance(value, list) and value:
        for item in value:
            _check_like(model[0], item, name)
    elif isinstance(model, int | float):
        if type(value) not in (int, float) or not 1e-15 < value < 1e18:
            raise ValueError(f"{name} must be a positive number of a likely size, not {value!r:.40}")
    elif not (isinstance(model, str) and isinstance(value, str)):
        raise ValueError(f"{name} cannot be {value!r:.40}")
