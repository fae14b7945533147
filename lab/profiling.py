"""Where a program's time goes: each kernel beside its work, its floor and the cost model's estimate."""

import json
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import mean, median
from typing import NamedTuple

from shapewise.lab.compiled import Compiled
from shapewise.lab.outline import Outline, Step, short_place
from shapewise.lab.terminal import counted, duration, print_table, say
from shapewise.machine.target import Target
from shapewise.passes.fusing.pricing import Price
from shapewise.runtime.native import KernelTime

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 5, 200, 0.3
_FIGURES = ("GFLOP/s", "GB/s", "of floor", "estimate")
_LARGEST_SHOWN = 3


class Timed(NamedTuple):
    """One run of one kernel, with the median of its times."""

    step: Step
    name: str
    seconds: float


class Row(NamedTuple):
    """One kernel, with all its runs and those of its equals added up."""

    kernel: str
    ops: str
    """Those that it fuses."""
    place: str
    runs: int
    seconds: float
    price: Price | None
    """Of one run. A step's helpers, such as the kernel that packs its weights, have none."""
    floor: float
    """The seconds that its arithmetic or its bytes need at the machine's peak, whichever is more."""

    @property
    def name(self) -> str:
        return f"{self.kernel}: {self.ops}" if self.ops else self.kernel

    def figures(self) -> dict[str, str]:
        if not self.price:
            return {}
        each = self.seconds / self.runs
        rates = (f"{amount / each / 1e9:.1f}" for amount in (self.price.flops, self.price.bytes))
        return dict(
            zip(_FIGURES, (*rates, f"{self.floor / each:.0%}", duration(self.runs * self.price.seconds)))
        )


def time_kernels(outline: Outline) -> list[Timed]:
    """In the order in which they run."""
    threads, target = outline.compiled.threads, outline.compiled.target
    launches = Compiled(outline.subject, "default", threads, target, loops=outline.loops).launches()
    runs, end = list[list[KernelTime]](), time.perf_counter() + _SECONDS
    while len(runs) <= _LEAST_RUNS or (len(runs) <= _MOST_RUNS and time.perf_counter() < end):
        launch, arrays = launches[len(runs) % len(launches)]
        runs.append(launch.profile(arrays))
    return [
        Timed(outline.step_at(same[0].location), same[0].name, median(run.seconds for run in same))
        for same in zip(*runs[1:])  # the first finds the caches cold
    ]


def rows_of(outline: Outline, timed: Sequence[Timed], alike: Sequence[Sequence[Step]] = ()) -> Iterator[Row]:
    """`alike` are the steps to add up, if not those of `alike_steps`."""
    footprint = max(outline.subject.model_bytes, sum(x.nbytes for x in outline.subject.inputs.values()))
    for steps in alike or outline.alike_steps():
        own = [kernel for kernel in timed if kernel.step in steps]
        runs = Counter(kernel.name for kernel in own)
        seconds = {name: sum(kernel.seconds for kernel in own if kernel.name == name) for name in runs}
        for name in runs:
            price = _mean_price(steps) if seconds[name] == max(seconds.values()) else None
            floor = _floor(price, footprint, outline.target) if price else 0
            ops = steps[0].ops if price and len(steps[0].members) > 1 else ""
            yield Row(name, ops, short_place(steps[0].place), runs[name], seconds[name], price, floor)


def _mean_price(steps: Sequence[Step]) -> Price | None:
    prices = [step.price[:3] for step in steps if step.price for _ in range(step.runs)]
    return Price(*map(mean, zip(*prices))) if prices else None


def _floor(price: Price, footprint: float, target: Target) -> float:
    """Bytes come from the nearest level that holds all the program's arguments."""
    rates = target.profile.rates
    at = max(0, bisect_right(rates.threads, target.cores) - 1)
    sizes = {
        "l1": target.l1_bytes * target.cores,
        "l2": target.l2_bytes * target.cores,
        "l3": target.l3_bytes,
    }
    level = next((name for name, size in sizes.items() if max(footprint, price.bytes) <= size), "memory")
    return max(price.flops / rates.per_second["flops"][at], price.bytes / rates.per_second[level][at])


def print_profile(outline: Outline, rows: Sequence[Row]) -> None:
    total, profile = sum(row.seconds for row in rows), outline.target.profile
    if len(rows) > _LARGEST_SHOWN:
        say("", f"{outline.subject.name} takes {duration(total)}. Most of it goes to:")
        for row in sorted(rows, key=lambda row: -row.seconds)[:_LARGEST_SHOWN]:
            say(f"{row.seconds / total:6.0%}  {row.name}, at {row.place}")
    say("", f"floors and estimates: profile {profile.name}, measured on {profile.cpu}")
    cells = [
        [
            *(duration(row.seconds), f"{row.seconds / total:.0%}", str(row.runs)),
            *(row.figures().get(figure, "-") for figure in _FIGURES),
            *(row.name, row.place),
        ]
        for row in rows
    ]
    print_table(["time", "share", "runs", *_FIGURES, "kernel", "place"], cells, words=(7, 8))
    say(f"{duration(total)} in {counted(sum(row.runs for row in rows), 'kernel')}")


def chrome_trace(rows: Sequence[Row]) -> str:
    """The rows end to end, in the Trace Event Format, which counts microseconds."""
    events, now = [], 0.0
    for row in rows:
        length, details = row.seconds * 1e6, {"place": row.place, **row.figures()}
        events.append(
            {"name": row.name, "ph": "X", "ts": now, "dur": length, "pid": 0, "tid": 0, "args": details}
        )
        now += length
    return json.dumps({"traceEvents": events}, indent=1) + "\n"
