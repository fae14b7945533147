"""Where a program's time goes: each kernel beside its work, its floor and the cost model's estimate."""

import json
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import NamedTuple

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr
from xdsl.ir import Operation

import shapewise as sw
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import location_of
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.signature import entry_function, infer_shapes, tensor_functions
from shapewise.lab.compiled import Compiled
from shapewise.lab.terminal import duration, say
from shapewise.lowering.kernels.families import RULES
from shapewise.machine.target import Target, target_of
from shapewise.passes.fusing.pricing import Pricing
from shapewise.runtime.calls.variants import lowered

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 3, 200, 0.2


class Demand(NamedTuple):
    """Of an op or a fusion, by its shapes."""

    flops: int
    bytes: float
    estimate: float


@dataclass(frozen=True)
class Kernel:
    name: str
    location: str
    seconds: float
    demand: Demand | None = None
    floor: float = 0
    """The seconds that its arithmetic or its bytes need at the machine's peak, whichever is more."""

    def figures(self) -> dict[str, str]:
        if not self.demand:
            return {}
        return {
            "GFLOP/s": f"{self.demand.flops / self.seconds / 1e9:.1f}",
            "GB/s": f"{self.demand.bytes / self.seconds / 1e9:.1f}",
            "of floor": f"{self.floor / self.seconds:.0%}",
            "estimate": duration(self.demand.estimate),
        }


def profile(compiled: Compiled) -> tuple[list[Kernel], Target]:
    """Each kernel that runs, in order, with the median of its times."""
    planned, threads, layouts = compiled.specialize()[0], compiled.threads, compiled.layouts
    machine, places, demands = target_of(planned, threads), dict[str, str](), dict[str, Demand | None]()
    if functions := tensor_functions(planned):
        shapes = infer_shapes(entry_function(planned), [layout.shape for layout in layouts])
        for function in functions:
            pricing = Pricing(function, shapes, machine, None)
            for op in function.body.block.ops:
                place = location_of(op)
                places[label := _label(op, len(places))] = place
                demands[label] = _demand(op, pricing)
        lowered(planned)
    labelled = replace(compiled.subject, module=planned, passes=())
    timed = _median_times(
        *Compiled(labelled, "default", threads, compiled.target).program(compiled.subject.inputs)
    )
    arrays = compiled.subject.inputs.values()

    # An op's helpers, such as the kernel that packs its weights, show only their time.
    longest = {kernel.location: kernel.name for kernel in sorted(timed, key=lambda kernel: kernel.seconds)}
    footprint = sum(array.nbytes for array in arrays)
    kernels = []
    for kernel in timed:
        demand = demands.get(kernel.location) if longest[kernel.location] == kernel.name else None
        floor = _floor(demand, footprint, machine) if demand else 0
        location = places.get(kernel.location, kernel.location)
        kernels.append(replace(kernel, location=location, demand=demand, floor=floor))
    return kernels, machine


def _label(op: Operation, number: int) -> str:
    """Ops may share a line, so each gets a location of its own, by which its kernels are known."""
    for inner in op.walk():
        inner.location = FileLineColLoc(StringAttr("op"), IntAttr(number), IntAttr(0))
    return location_of(op)


def _demand(op: Operation, pricing: Pricing) -> Demand | None:
    if not (type(op) in RULES or isinstance(op, FusionOp)) or op.results[0] not in pricing.sizes:
        return None
    price = pricing.price([op], op.results)
    return Demand(price.flops, price.bytes, price.seconds)


def _floor(demand: Demand, footprint: float, target: Target) -> float:
    """Bytes come from the nearest level that holds all the program's arguments."""
    rates = target.profile.rates
    at = max(0, bisect_right(rates.threads, target.cores) - 1)
    sizes = {
        "l1": target.l1_bytes * target.cores,
        "l2": target.l2_bytes * target.cores,
        "l3": target.l3_bytes,
    }
    level = next((name for name, size in sizes.items() if max(footprint, demand.bytes) <= size), "memory")
    return max(demand.flops / rates.per_second["flops"][at], demand.bytes / rates.per_second[level][at])


def _median_times(program: sw.Program, arrays: Sequence[Array]) -> list[Kernel]:
    program.profile(*arrays)  # this one pays for compiling, and for cold caches
    runs, end = [program.profile(*arrays)], time.perf_counter() + _SECONDS
    while len(runs) < _LEAST_RUNS or (len(runs) < _MOST_RUNS and time.perf_counter() < end):
        runs.append(program.profile(*arrays))
    return [
        Kernel(same[0].name, same[0].location, median(entry.seconds for entry in same)) for same in zip(*runs)
    ]


def table(kernels: Sequence[Kernel], target: Target) -> Iterator[str]:
    total, headings = sum(kernel.seconds for kernel in kernels), ("GFLOP/s", "GB/s", "of floor", "estimate")
    width = max(len(name) for name in ("kernel", *(kernel.name for kernel in kernels)))
    if any(kernel.demand for kernel in kernels):
        measured = target.profile
        yield f"floors and estimates: profile {measured.name}, measured on {measured.cpu}"
    yield f"{'time':>13} share{''.join(f'{heading:>10}' for heading in headings)}  {'kernel':{width}}  place"
    for kernel in kernels:
        figures = "".join(f"{kernel.figures().get(heading, '-'):>10}" for heading in headings)
        times = f"{kernel.seconds * 1e3:10.4f} ms {kernel.seconds / total:5.0%}"
        yield f"{times}{figures}  {kernel.name:{width}}  {kernel.location}"
    yield f"{total * 1e3:10.4f} ms in {len(kernels)} kernel{'s' * (len(kernels) != 1)}"


def print_profile(found: tuple[list[Kernel], Target]) -> None:
    say(*table(*found))


def chrome_trace(profiles: Sequence[tuple[list[Kernel], Target]]) -> str:
    """The kernels end to end, in the Trace Event Format, which counts microseconds."""
    events, now = [], 0.0
    for kernel in (kernel for kernels, _ in profiles for kernel in kernels):
        length, details = kernel.seconds * 1e6, {"place": kernel.location, **kernel.figures()}
        events.append(
            {"name": kernel.name, "ph": "X", "ts": now, "dur": length, "pid": 0, "tid": 0, "args": details}
        )
        now += length
    return json.dumps({"traceEvents": events}, indent=1) + "\n"
