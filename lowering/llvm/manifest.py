"""The contract between generated code and whoever calls it. It is cached beside the object code.

    i64 measure(i64* frame, i64* report)            checks the sizes, and lays out the results and the arena
    i64 run(i64* frame, void** pointers, parallel)  pointers: the arguments, the results, then the arena

The caller fills in the frame's THREAD_LIMIT, TIMES and extents. Both return 0, or one plus the number of the
check that failed. Its values are then in `report`, which for `run` is the head of the arena. `parallel` is
the thread pool's entry; see runtime/pool.ll.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

ALIGNMENT = 64
# The fixed slots of a frame. SCRATCH is where the threads' scratch starts in the arena.
ENTRY, THREAD_LIMIT, TIMES, SCRATCH, ARENA_BYTES = range(5)


@dataclass
class Manifest:
    slots: int = ARENA_BYTES + 1
    extents: list[tuple[int, bool, int, int]] = field(default_factory=list)
    """(argument, whether it is a stride and not a size, axis, slot) for each that the code reads."""
    results: list[tuple[str, list[int]]] = field(default_factory=list)
    """(element, the slots in which `measure` leaves its shape)"""
    checks: list[tuple[str, str]] = field(default_factory=list)
    """(message, location)"""
    kernels: list[tuple[str, str]] = field(default_factory=list)
    """(name, location), in running order. A routine's stand once for each call, as its checks do."""
    symbols: list[str] = field(default_factory=list)
    """The kernels' functions. The array `addresses` holds where each starts, and where the last ends."""
    threads: int = 1

    def new_slot(self) -> int:
        self.slots += 1
        return self.slots - 1

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        return cls(**json.loads(text))
