"""What this machine can do at best, measured by generated loops that do nothing else."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

import shapewise as sw
from shapewise.lab.terminal import status
from shapewise.lab.timing import BUSY, Call, compare
from shapewise.machine.profile import Rates
from shapewise.machine.target import Target

_SUMS = 12  # enough multiply-adds in flight for any CPU
_STREAMS = 8
_FMA_STEPS = 50_000
_SECONDS = 0.12  # for each figure
_MOST_BYTES = 512 << 20


def _loop(lanes: int, threads: int, sums: int, step: str) -> sw.Program:
    """Each task carries `sums` vectors through `passes` x `steps` steps, with data of its own.

    `step` makes %next# from %sum#. At %at#, each sum has a stream of its own.
    """
    vector, each = f"vector<{lanes}xf32>", range(sums)

    def for_each(line: str, separator: str = "\n") -> str:
        return separator.join(line.replace("#", str(i)).replace("VECTOR", vector) for i in each)

    types, results = for_each("VECTOR", ", "), f"memref<{threads * 1024}xf32>"
    text = f"""
    func.func @main(%data: memref<?xf32>, %sizes: memref<2xi64>) -> {results} attributes {{sw.loops}} {{
      {" ".join(f"%c{n} = arith.constant {n} : i64" for n in {*each, 1, sums, lanes, threads, 1024})}
      %passes = simd.load %sizes[%c0] : i64
      %steps = simd.load %sizes[%c1] : i64
      %stream = arith.muli %steps, %c{lanes} : i64
      %share = arith.muli %stream, %c{sums} : i64
      %out = memref.alloc() : {results}
      simd.parallel %task in %c{threads} by %c1 attributes {{threads = {threads}}} {{
        %own = arith.muli %task, %c1024 : i64
        %base = arith.muli %task, %share : i64
        {for_each("%skip# = arith.muli %stream, %c# : i64  %from# = arith.addi %base, %skip# : i64")}
        {for_each("%first# = simd.load %data[%c#] : VECTOR")}
        {for_each("%all#", ", ")} = scf.for %pass = %c0 to %passes step %c1
            iter_args({for_each("%kept# = %first#", ", ")}) -> ({types}) : i64 {{
          {for_each("%done#", ", ")} = scf.for %i = %c0 to %stream step %c{lanes}
              iter_args({for_each("%sum# = %kept#", ", ")}) -> ({types}) : i64 {{
            {for_each("%at# = arith.addi %from#, %i : i64")}
            {for_each(step)}
            scf.yield {for_each("%next#", ", ")} : {types}
          }}
          scf.yield {for_each("%done#", ", ")} : {types}
        }}
        {" ".join(f"simd.store %out[%own + {lanes * i}], %all{i}" for i in each)}
      }}
      func.return %out : {results}
    }}"""
    return sw.compile(text, threads=threads)


def _fastest(calls: Mapping[int, Call]) -> dict[int, float]:
    """The lower quartile, since a busy neighbour only ever slows a loop down."""
    timings = compare(calls, _SECONDS * len(calls))
    return {threads: timing.quartiles[0] for threads, timing in timings.items()}


def measure_rates(target: Target) -> Rates:
    lanes, counts = target.lanes, sorted({1, min(4, target.cores), max(1, target.cores // 2), target.cores})
    status("arithmetic", logged=True)
    zeros, fma = np.zeros(64, np.float32), "%next# = simd.fma %sum#, %sum#, %sum# : VECTOR"
    loops = {n: _loop(lanes, n, _SUMS, fma) for n in counts}
    seconds = _fastest({n: partial(loops[n], zeros, np.array([1, _FMA_STEPS])) for n in counts})
    per_second = {"flops": [2 * n * _FMA_STEPS * _SUMS * lanes / seconds[n] for n in counts]}

    on_all_cores = partial(loops[target.cores], zeros, np.array([10, _FMA_STEPS]))
    if compare({0: on_all_cores}, 2 * _SECONDS)[0].waiting > BUSY:
        warnings.warn(
            "other work kept the cores busy; calibrate again when the machine is idle", stacklevel=1
        )

    status("the cost of a thread", logged=True)
    steps = 1_000  # long enough that the other threads take their tasks
    seconds = _fastest({n: partial(loops[n], zeros, np.array([1, steps])) for n in counts[:2]})
    work = [2 * n * steps * _SUMS * lanes / rate for n, rate in zip(counts[:2], per_second["flops"])]
    waits = [seconds[n] - busy for n, busy in zip(counts, work)]

    read = "%value# = simd.load %data[%at#] : VECTOR  %next# = simd.add %sum#, %value# : VECTOR"
    loops = {n: _loop(lanes, n, _STREAMS, read) for n in counts}
    data = np.ones(
        min(_MOST_BYTES, 4 * target.l3_bytes + 2 * target.cores * target.l2_bytes) // 4, np.float32
    )
    data = data[-data.ctypes.data % 64 // 4 :]  # so that no load straddles two cache lines
    shares: dict[str, Callable[[int], int]] = {
        "l1": lambda n: target.l1_bytes // 2,
        "l2": lambda n: target.l2_bytes // 2,
        "l3": lambda n: max(2 * target.l2_bytes, target.l3_bytes // 4 // n),
        "memory": lambda n: data.nbytes // n,
    }
    for level, share in shares.items():
        status(f"bandwidth of {level}", logged=True)
        sizes, step_bytes = {}, 4 * lanes * _STREAMS
        for n in counts:
            # An odd number of cache lines keeps the streams out of each other's cache sets.
            steps = (min(share(n), data.nbytes // n) // (64 * _STREAMS) - 1 | 1) * 16 // lanes
            sizes[n] = np.array([max(1, (32 << 20) // (steps * step_bytes)), steps])
        seconds = _fastest({n: partial(loops[n], data, sizes[n]) for n in counts})
        per_second[level] = [n * int(sizes[n].prod()) * step_bytes / seconds[n] for n in counts]
    return Rates(counts, per_second, max(1e-7, waits[-1] - waits[0]))
