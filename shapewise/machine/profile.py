"""What was measured on a CPU: the prices of the cost model, and how far ahead to prefetch."""

import json
import os
import warnings
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

import platformdirs

from shapewise.dialects.errors import unknown_name
from shapewise.machine.host import host_cpu_name

_LEVELS = ("l2", "l3", "memory")
_MAX_BYTES = 1 << 20

UNITS = {
    "multiply": "a vector multiply-add",
    "pointwise": "an addition or the like, which more of a core's units can do",
    "broadcast": "an element of the other operand, spread over a vector",
    "byte_dot": "a vector of byte products",
    "pair_dot": "a vector of bf16 products, two to a sum",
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

    def __post_init__(self) -> None:
        counts = {name: len(rates) for name, rates in self.per_second.items()}
        if not self.threads or counts != dict.fromkeys(("flops", "l1", *_LEVELS), len(self.threads)):
            raise ValueError("each rate needs a value for each number of threads")
        _check_numbers((name, rate) for name, rates in self.per_second.items() for rate in rates)
        _check_numbers([("threads", min(self.threads)), ("handoff_seconds", self.handoff_seconds)])

    def crowding(self, name: str, threads: int) -> float:
        """How many times slower each of that many threads is than one alone."""
        at = max(0, bisect_right(self.threads, threads) - 1)
        return max(1, self.threads[at] * self.per_second[name][0] / self.per_second[name][at])


@dataclass(frozen=True, eq=False)
class Profile:
    format: Literal[1]
    cpu: str
    target: str
    nanoseconds: Mapping[str, float]
    """For each of the `UNITS`."""
    nanoseconds_per_byte: Mapping[str, float]
    """By level, for one core. A byte pays for each level that it has to come through."""
    rates: Rates
    prefetch: Mapping[str, int] = field(default_factory=dict)
    """Always the shipped distances: they shape the code, where the rest only chooses plans."""
    name: str = "shipped"
    """Or its path."""

    def __post_init__(self) -> None:
        if unknown := self.nanoseconds.keys() - UNITS.keys():
            raise ValueError(unknown_name("price", min(unknown), UNITS))
        if self.nanoseconds_per_byte.keys() != set(_LEVELS):
            raise ValueError(f"nanoseconds_per_byte must price {', '.join(_LEVELS)}")
        _check_numbers([*self.nanoseconds.items(), *self.nanoseconds_per_byte.items()])

    def text(self) -> str:
        fields = {name: value for name, value in asdict(self).items() if name not in ("name", "prefetch")}
        rounded = json.loads(json.dumps(fields), parse_float=lambda number: float(f"{float(number):.3g}"))
        return json.dumps(rounded, indent=2) + "\n"


@cache
def shipped_profile(name: str) -> Profile:
    fields = json.loads((Path(__file__).parent / "profiles" / f"{name}.json").read_bytes())
    return Profile(**fields | {"rates": Rates(**fields["rates"])})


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
        saved = _validated(path.read_bytes())
        if (there := (saved.cpu, saved.target)) != (here := (host_cpu_name(), target_name)):
            raise ValueError("it was measured on {!r:.40} ({!r:.40}), not on {} ({})".format(*there, *here))
        # A price that is newer than the file is the shipped one.
        prices = {**shipped.nanoseconds, **saved.nanoseconds}
        return replace(saved, name=str(path), nanoseconds=prices, prefetch=shipped.prefetch)
    except (OSError, ValueError) as error:
        warnings.warn(
            f"the profile {path} is not used: {error}; run `shapewise calibrate` again", stacklevel=1
        )
        return shipped


def _validated(data: bytes) -> Profile:
    from pydantic import TypeAdapter, ValidationError  # late, since most users have no profile

    try:
        return TypeAdapter(Profile).validate_json(data.decode(json.detect_encoding(data)))
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(
            ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
        ) from None


def _check_numbers(numbers: Iterable[tuple[str, float]]) -> None:
    for name, number in numbers:
        if not 1e-15 < number < 1e18:
            raise ValueError(f"{name} must be a positive number of a likely size, not {number}")
