"""What a kernel does, in the units that the cost model has prices for."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from shapewise.dialects.panels import ceil_div
from shapewise.machine.target import SUMS_IN_FLIGHT, Target


@dataclass
class Work:
    tasks: int
    task_size: float
    """What the kernel tells the thread pool of one task: its multiply-adds, roughly."""
    footprint: float
    """The distinct bytes that it touches."""
    rereads: float = 0
    """The bytes that it reads again after they have left the L2 cache."""
    useful: float = 0
    computed: float = 0
    """Multiply-adds without and with padding."""
    fill: float = 1
    """The average task's size over a whole one's."""
    overlaps: bool = True
    """Whether it computes while memory is on its way."""
    only_sweeps: bool = False
    """Whether it has no product, so that its bytes come at the rate of a plain read."""
    bytes_apart: float = 0
    """The part of its footprint that it moves between products, with no arithmetic to hide the wait."""
    weights: float = 0
    """The part of its footprint that comes from as far away as all the program's weights must."""
    working_set: float = math.inf
    """If this is less than its footprint, it decides which cache the footprint comes from."""
    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts_apart: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """What it does while nothing is on its way from memory."""

    def add(self, **counts: float) -> "Work":
        for name, count in counts.items():
            self.counts[name] += count
        return self

    def add_apart(self, **counts: float) -> None:
        for name, count in counts.items():
            self.counts_apart[name] += count


def slots(rows: float, vectors: float) -> float:
    """The multiply-adds that one step of a tile costs: a small tile waits on loads, or on latency."""
    return max(rows * vectors, rows + vectors, SUMS_IN_FLIGHT)


def softmax_work(rows: int, columns: int, target: Target) -> Work:
    vectors = rows * ceil_div(columns, target.lanes)
    return Work(rows, 32 * columns, 8 * rows * columns).add(
        score=vectors, move=2 * vectors, row_block=4 * rows
    )
