"""What fusion is worth, and how well the default decides it. Prints Markdown, and exits with 1 on a miss.

functions, literature, models: the default against the best published heuristic, at small and large sizes.
kinds: a size at which each kind of fusion wins, and one at which it loses.
bounds: the memory of a product that feeds a reduction, and the time that fusing takes.
"""

import argparse
import time
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import geometric_mean, median
from types import SimpleNamespace

import numpy as np
from engines import EXAMPLES
from functions import FUNCTIONS, LITERATURE, Work
from model_files import SMALL

import shapewise as sw
from shapewise.lab.compiled import Compiled
from shapewise.lab.subjects import ModelOptions, Subject, read_subjects
from shapewise.lab.timing import compare
from shapewise.mlir import read_module
from shapewise.passes.fuse_kernels import fuse_module

PUBLISHED = ("xla", "priority", "inductor", "tvm", "tinygrad")
POLICIES = {"default": "default", "never": "never"} | {
    name: EXAMPLES / "policies" / f"{name}.py" for name in PUBLISHED
}
MEAN_REGRET, WORST_REGRET = 1.03, 1.10


def functions(suite: list[Work]) -> Iterator[tuple[str, Subject]]:
    for work in suite:
        word, code = f"{EXAMPLES}/{work.file}.py:{work.name}", work.function().__code__
        yield work.name, read_subjects([word], {})[0]
        if work.shapes != [array.shape for array in work.function().example]:
            yield f"{work.name}, large", read_subjects([word], dict(zip(code.co_varnames, work.arrays())))[0]


def models() -> Iterator[tuple[str, Subject]]:
    from huggingface_hub import hf_hub_download

    for label, options in {
        "decoding": ModelOptions("decode"),
        "prefill of 256": ModelOptions("prefill", prompt_tokens=256),
    }.items():
        yield f"SmolLM2, {label}", read_subjects([SMALL], {}, options=options)[0]
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    for batch, tokens in ((1, 16), (16, 128)):
        yield f"MiniLM, {batch} x {tokens}", read_subjects([path], {}, [{"input_ids": (batch, tokens)}])[0]


def league(subjects: Iterator[tuple[str, Subject]], seconds: float) -> bool:
    print("| Time over the default's |", " | ".join(list(POLICIES)[1:]), "| Regret |")
    print("|---" + "|--:" * len(POLICIES) + "|")
    rows = []
    for label, subject in subjects:
        timings = compare({name: Compiled(subject, p).call() for name, p in POLICIES.items()}, seconds)
        times = [1 / timing.speedup.value for timing in timings.values()][1:]
        rows.append([*times, max(1, 1 / min(times[1:]))])
        print(f"| {label} |", " | ".join(f"{number:.2f}" for number in rows[-1]), "|", flush=True)
    means = list(map(geometric_mean, zip(*rows)))
    print("| Geometric mean |", " | ".join(f"{mean:.2f}" for mean in means), "|")
    return means[-1] <= MEAN_REGRET and max(row[-1] for row in rows) <= WORST_REGRET


def turned(x, angles):
    return x * np.cos(angles) + x


def best_score(x, w):
    return sw.softmax(x @ w).max(-1)


def activated(x, w):
    return np.sin(x) @ w


def mlp(x, up, down):
    return np.maximum(x @ up, 0) @ down


def moments(x):
    return x.sum(-1), x.max(-1)


def sinkhorn(a, b):
    near = np.exp(-np.abs(a[:, None] - b))
    v = 1 / near.sum(0)
    for _ in range(2):
        u = 1 / (near * v).sum(1, keepdims=True)
        v = 1 / (near * u).sum(0)
    return v


KINDS = [
    ("chain", turned, [(4096, 1024), (4096, 1024)], [(32, 128, 64), (128, 64)]),
    ("epilogue", best_score, [(16384, 16), (16, 1024)], [(1, 8192), (8192, 1024)]),
    ("prologue", activated, [(65536, 128), (128, 32)], [(48, 4096), (4096, 64)]),
    ("products", mlp, [(65536, 32), (32, 256), (256, 32)], [(1, 1024), (1024, 4096), (4096, 1024)]),
    ("siblings", moments, [(4096, 4096)], [(64, 64)]),
    ("recompute", sinkhorn, [(4096,), (4096,)], [(2048,), (48,)]),
]


def kinds(seconds: float) -> bool:
    """The two policies differ only in their answer to this kind."""

    def fuse(kind, answer, fusion, target):
        return answer if fusion.kind == kind else fusion.gain > 0

    print("| Kind | Function | Shapes | Speedup from this kind | The default |\n|---|---|---|--:|--:|")
    for kind, function, *sizes in KINDS:
        for shapes in sizes:
            arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
            policies = [SimpleNamespace(fuse=partial(fuse, kind, answer)) for answer in (False, True)]
            calls = [partial(sw.jit(function, policy=policy), *arrays) for policy in (*policies, "default")]
            _, fused, default = compare(dict(enumerate(calls)), seconds).values()
            named = ", ".join("x".join(map(str, shape)) for shape in shapes)
            speedups = f"{fused.speedup} | {default.speedup.value:.2f}"
            print(f"| `{kind}` | `{function.__name__}` | {named} | {speedups} |")
    return True


def _fusing_seconds(ops: int) -> float:
    def layers(x, w):
        for _ in range(ops // 10):
            h = x / np.sqrt((x * x).sum(-1, keepdims=True) + 1)
            x = x + np.tanh(h @ w) * 2 * h
        return x

    module = read_module(sw.jit(layers).ir(*np.ones((2, 64, 64), np.float32)))
    start = time.perf_counter()
    fuse_module(module, "default")
    return time.perf_counter() - start


def bounds(seconds: float) -> bool:
    shares = []
    for work in FUNCTIONS:
        if work.name in ("late_interaction", "nearest_centre", "log_partition"):
            x, w = arrays = work.arrays()
            (function := sw.jit(work.function()))(*arrays)
            tracemalloc.start()
            with ThreadPoolExecutor(1) as fresh:  # a new thread has no arena yet
                fresh.submit(function, *arrays).result()
            shares.append(tracemalloc.get_traced_memory()[1] / (4 * x[..., 0].size * len(w)))
            tracemalloc.stop()
            print(f"| {work.name}: peak memory over its product's size | {shares[-1]:.3f} | at most 0.1 |")
    growth = median(_fusing_seconds(2000) / _fusing_seconds(200) for _ in range(3))
    print(f"| Time to fuse 2,000 ops over that for 200 | {growth:.1f} | at most 12 |")
    return max(shares) <= 0.1 and growth <= 12


SECTIONS = {
    "functions": lambda seconds: league(functions(FUNCTIONS), seconds),
    "literature": lambda seconds: league(functions(LITERATURE), seconds),
    "models": lambda seconds: league(models(), 6 * seconds),
    "kinds": kinds,
    "bounds": bounds,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each row")
    args = parser.parse_args()
    verdicts = [SECTIONS[section](args.seconds) for section in args.sections]
    return int(not all(verdicts))


if __name__ == "__main__":
    raise SystemExit(main())
