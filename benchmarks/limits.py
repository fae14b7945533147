"""The promises other than throughput: no cliffs, small overheads, and linear growth."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import engines
import numpy as np
from fresh import first_call, in_fresh_process
from workloads import Attention, QMatmul

import shapewise as sw
from shapewise.dialects.panels import round_up
from shapewise.lab.timing import compare


class Finding(NamedTuple):
    what: str
    value: float
    limit: float
    is_ceiling: bool = True

    @property
    def holds(self) -> bool:
        return self.value <= self.limit if self.is_ceiling else self.value >= self.limit


def _ratio(first: Callable[[], Any], second: Callable[[], Any], count: int = 9) -> float:
    """The first's time over the second's, round by round, so that drift cancels."""
    return compare({1: first, 2: second}, 0.008 * count)[2].speedup.value


def head_sizes(threads: int) -> Iterator[Finding]:
    for kind, shape in (("256 queries", (1, 4, 4, 256, 256)), ("decode", (1, 16, 4, 1, 1024))):
        rates = {}
        for size in (size for size in range(17, 256) if size % 16):
            sizes = (size, round_up(size, 16))
            odd, even = (next(engines.shapewise(Attention(*shape, d), threads))[1] for d in sizes)
            rates[size] = sizes[0] / sizes[1] / _ratio(odd, even, 5)
            if rates[size] < 0.8:  # of 200 noisy ratios, the least is low by chance, so look again
                rates[size] = sizes[0] / sizes[1] / _ratio(odd, even, 31)
        worst, *others = sorted(rates, key=rates.__getitem__)
        named = ", ".join(map(str, [worst, *(size for size in others if rates[size] < 0.75)]))
        what = f"FLOP rate over the next multiple of 16, {kind}, worst head sizes ({named})"
        yield Finding(what, rates[worst], 0.75, is_ceiling=False)


def row_counts(threads: int) -> Iterator[Finding]:
    sw.set_num_threads(threads)
    for bits, group, activations in ((8, 64, "float"), (4, 32, "float"), (4, 32, "int8")):
        x, *weights = QMatmul(64, 2048, 2048, bits, group).inputs()
        packed = sw.pack_weights(*weights, bits=bits, group_size=group)
        calls = [partial(sw.qmatmul, x[:m], packed, activations=activations) for m in range(1, 65)]
        times = [timing.seconds for timing in compare(dict(enumerate(calls)), 1).values()]
        rivals = {m: min(range(m + 1, 64), key=times.__getitem__) for m in range(63)}
        suspects = sorted(rivals, key=lambda m: times[rivals[m]] / times[m])[:8]
        ratio, m = max((_ratio(calls[m], calls[rivals[m]], 31), m) for m in suspects)
        yield Finding(
            f"int{bits} weights, {activations} x: worst time over a larger M's ({m + 1}, {rivals[m] + 1})",
            ratio,
            1.1,
        )


def _decode(steps: int) -> tuple[float, int]:
    q, k, v = Attention(1, 2, 2, 1, steps, 64).inputs()
    start = time.perf_counter()
    for length in range(1, steps + 1):
        sw.attention(q, k[:, :, :length], v[:, :, :length])
    # One entry of the cache is the thread pool.
    seconds, entries = time.perf_counter() - start, Path(os.environ["SHAPEWISE_CACHE_DIR"]).iterdir()
    return seconds, sum(b"\x7fELF" in entry.read_bytes() for entry in entries) - 1  # one is the thread pool


def overheads(threads: int) -> Iterator[Finding]:
    q, x = np.ones((1, 2, 1, 4), np.float32), np.ones((2, 8), np.float32)
    keys, values = np.zeros((2, 4, 1, 2, 4), np.float32)
    packed, experts = (
        sw.pack_weights(np.ones((8, 8), np.int8)),
        sw.pack_weights(np.ones((2, 8, 8), np.float32)),
    )
    calls: dict[str, Callable[[], Any]] = {
        "attention": partial(sw.attention, q, q, q),
        "cached_attention": partial(sw.cached_attention, q, q, q, keys, values, 2),
        "matmul": partial(sw.matmul, x, x.T),
        "qmatmul": partial(sw.qmatmul, x, packed),
        "grouped_matmul": partial(sw.grouped_matmul, x, experts, np.arange(2)),
    }
    for name, timing in compare(calls, 2 * len(calls)).items():
        yield Finding(f"microseconds of a tiny {name} call", timing.seconds * 1e6, 10)

    def run(cache: str) -> float:
        command = [sys.executable, "-m", "shapewise", "run", str(engines.EXAMPLES / "tiny_mha.mlir")]
        start = time.perf_counter()
        subprocess.run(
            command, check=True, capture_output=True, env=os.environ | {"SHAPEWISE_CACHE_DIR": cache}
        )
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as root:
        for kind, limit in (("cold", 3), ("warm", 1)):
            yield Finding(
                f"seconds of `shapewise run tiny_mha.mlir`, {kind}",
                median(run(f"{root}/{i}") for i in range(5)),
                limit,
            )
    seconds, compiles = in_fresh_process(_decode, 1000)
    yield Finding("seconds of 1,000 growing decode steps, cold", seconds, 6)
    yield Finding("compiles in those steps", compiles, 4)

    next(engines.shapewise(Attention(1, 8, 8, 256, 256, 64), threads))[1]()
    time.sleep(0.05)
    start = time.process_time()
    time.sleep(1)
    yield Finding("CPU seconds in an idle second", time.process_time() - start, 0.005)


def _compile_chain(ops: int) -> float:
    """Each product has its own size, so that no two share a kernel. Any chain spans the same sizes."""
    sw.matmul(np.ones((2, 2), np.float32), np.ones((2, 2), np.float32))
    sizes = [32 + 110 * i // ops for i in range(ops + 1)]
    rows = [f"tensor<24x{size}xf32>" for size in sizes]
    weights = [f"tensor<{k}x{n}xf32>" for k, n in pairwise(sizes)]
    arguments = ", ".join([f"%x0: {rows[0]}", *(f"%w{i}: {weights[i]}" for i in range(ops))])
    body = [
        f"%x{i + 1} = sw.matmul %x{i}, %w{i} : ({rows[i]}, {weights[i]}) -> {rows[i + 1]}" for i in range(ops)
    ]
    text = "\n".join(
        [f"func.func @main({arguments}) -> {rows[-1]} {{", *body, f"func.return %x{ops} : {rows[-1]}", "}"]
    )
    start = time.perf_counter()
    sw.compile(text)(
        np.zeros((24, 32), np.float32), *(np.zeros(shape, np.float32) for shape in pairwise(sizes))
    )
    return time.perf_counter() - start


def growth(threads: int) -> Iterator[Finding]:
    short, long = (Attention(1, 4, 4, length, length, 64) for length in (1024, 10240))
    memory = [in_fresh_process(first_call, work, threads)[1] for work in (short, long)]
    yield Finding("attention at 10 times the length: times the memory", memory[1] / memory[0], 10)
    calls = [next(engines.shapewise(work, threads))[1] for work in (long, short)]
    yield Finding(
        "attention at 10 times the length: times the time (its arithmetic: 100)", _ratio(*calls, 5), 105
    )
    ratios = [in_fresh_process(_compile_chain, 100) / in_fresh_process(_compile_chain, 10) for _ in range(5)]
    yield Finding("compile time of 100 ops over that of 10", median(ratios), 12)


SECTIONS = {"heads": head_sizes, "rows": row_counts, "overheads": overheads, "growth": growth}
