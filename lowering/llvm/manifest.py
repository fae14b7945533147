"""The contract between generated code and the runtime. It is cached beside the object code.

    i64 measure(i64* frame, i64* report)            checks the sizes, and works out those of the buffers
    i64 run(i64* frame, void** pointers, parallel)  pointers: the arguments, the results, then the arena

Both return 0, or one plus the number of the check that failed. Its values are then in `report`, which
for `run` is the head of the arena. `parallel` is the thread pool's entry; see runtime/pool.ll.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

ALIGNMENT = 64
# The fixed slots of a frame.
ENTRY, THREAD_LIMIT, TIMES, SCRATCH = range(4)


@dataclass
class Buffer:
    element: str
    size_slots: list[int]
    """Where `measure` leaves its shape."""
    offset_slot: int
    """Where `run` finds its place in the arena, unless it is a result."""
    first_use: int
    last_use: int
    result: int | None


@dataclass
class Manifest:
    slots: int = SCRATCH + 1
    extents: list[tuple[int, str, int, int]] = field(default_factory=list)
    """(argument, "dim" or "stride", axis, slot) for each that the code reads."""
    buffers: list[Buffer] = field(default_factory=list)
    checks: list[tuple[str, str]] = field(default_factory=list)
    """(message, location)"""
    kernels: list[tuple[str, str]] = field(default_factory=list)
    """(name, location)"""
    scratch_bytes: int = 0
    """For each thread."""
    threads: int = 1

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"buffers": [Buffer(**buffer) for buffer in fields["buffers"]]})
