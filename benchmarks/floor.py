"""What this machine can do at best, measured by loops that do nothing else."""

from collections.abc import Callable
from functools import cache

import numpy as np
from race import burst

import shapewise as sw
from shapewise.machine.target import find_target

_SUMS = 12
_STREAMS = 8
_TASKS = 16


def _loop(steps: int, sums: int, threads: int, step: Callable[[int], str]) -> sw.Program:
    """Loop-level IR that carries `sums` vectors; `step(i)` defines %next{i} from %sum{i}."""
    vector, each = f"vector<{find_target().lanes}xf32>", range(sums)
    body = "\n".join(step(i).replace("VECTOR", vector) for i in each)
    stores = "\n".join(f"simd.store %out[%own + {16 * i}], %done#{i}" for i in each)
    text = f"""
    func.func @main(%data: memref<?xf32>) -> memref<{_TASKS * 256}xf32> attributes {{sw.loops}} {{
      %zero = arith.constant 0 : i64
      %one = arith.constant 1 : i64
      %lanes = arith.constant {find_target().lanes} : i64
      %tasks = arith.constant {_TASKS} : i64
      %steps = arith.constant {steps} : i64
      %task_size = arith.constant {steps * sums * find_target().lanes} : i64
      %room = arith.constant 256 : i64
      %out = memref.alloc() : memref<{_TASKS * 256}xf32>
      simd.parallel %task in %tasks by %one attributes {{threads = {threads}}} {{
        %own = arith.muli %task, %room : i64
        %base = arith.muli %task, %task_size : i64
        {" ".join(f"%first{i} = simd.load %data[%zero + {i}] : {vector}" for i in each)}
        %done:{sums} = scf.for %i = %zero to %steps step %one
            iter_args({", ".join(f"%sum{i} = %first{i}" for i in each)})
            -> ({", ".join([vector] * sums)}) : i64 {{
          %along = arith.muli %i, %lanes : i64
          %at = arith.addi %base, %along : i64
          {body}
          scf.yield {", ".join(f"%next{i}" for i in each)} : {", ".join([vector] * sums)}
        }}
        {stores}
      }}
      func.return %out : memref<{_TASKS * 256}xf32>
    }}"""
    return sw.compile(text, threads=threads)


@cache
def _arithmetic(steps: int, threads: int) -> sw.Program:
    return _loop(steps, _SUMS, threads, lambda i: f"%next{i} = simd.fma %sum{i}, %sum{i}, %sum{i} : VECTOR")


def peak_flops(threads: int) -> float:
    steps, zeros = 100_000, np.zeros(64, np.float32)
    seconds = min(burst(lambda: _arithmetic(steps, threads)(zeros), 0.03) for _ in range(3))
    return 2 * _TASKS * steps * _SUMS * find_target().lanes / seconds


def least_seconds(operations: float, moved_bytes: int, threads: int) -> float:
    """At the peak of multiply-adds, or at the rate of a plain read from memory, whichever takes longer."""
    return max(2 * operations / peak_flops(threads), moved_bytes / bandwidth(threads << 26, threads))


def bandwidth(size_in_bytes: float, threads: int) -> float:
    """Bytes a second, when this many are read again and again."""
    lanes = find_target().lanes
    steps = int(size_in_bytes) // (4 * lanes * _STREAMS * _TASKS) + 1

    def read(i: int) -> str:
        load = f"%value{i} = simd.load %data[%at + {i * steps * lanes}] : VECTOR"
        return f"{load}\n%next{i} = simd.add %sum{i}, %value{i} : VECTOR"

    program, data = (
        _loop(steps, _STREAMS, threads, read),
        np.ones(_TASKS * _STREAMS * steps * lanes, np.float32),
    )
    return data.nbytes / min(burst(lambda: program(data), 0.03) for _ in range(3))
