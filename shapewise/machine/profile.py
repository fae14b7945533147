"""What was measured on a CPU: the prices of the cost model, and how far ahead to prefetch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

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


@dataclass(frozen=True, eq=False)
class Profile:
    name: str
    format: int
    cpu: str
    nanoseconds: Mapping[str, float]
    """For each of the `UNITS`."""
    nanoseconds_per_byte: Mapping[str, float]
    """By level, for one core. A byte pays for each level that it has to come through."""
    prefetch: Mapping[str, int]


@cache
def profile_for(target_name: str) -> Profile:
    path = Path(__file__).parent / "profiles" / "default.json"
    return Profile("shipped", **json.loads(path.read_bytes()))
