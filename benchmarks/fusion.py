"""Fused chains against eager PyTorch and Inductor, and what an epilogue, a call and a compile cost.

Prints Markdown, and exits with status 1 if a target is missed.
"""

import argparse
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from engines import Variants
from race import race, workers

import shapewise as sw
from shapewise.lab.timing import compare
from shapewise.machine.host import available_cores

WIDTH, HEAD = 4096, 128
TARGETS = {4096: 1.0, 1: 3.0}
"""By rows: the faster peer's time over ours."""


def rope(x: Any, cos: Any, sin: Any, concatenate: Callable[..., Any] = np.concatenate) -> Any:
    low, high = x[..., : HEAD // 2], x[..., HEAD // 2 :]
    return concatenate([low * cos - high * sin, high * cos + low * sin], -1)


OURS: dict[str, Callable[..., Any]] = {
    "add, RMS norm": lambda x, residual, gain: sw.rms_norm(x + residual, gain),
    "layer norm": sw.layer_norm,
    "softmax": sw.softmax,
    "RoPE": rope,
    "GELU": sw.gelu,
}


def theirs(name: str) -> Callable[..., Any]:
    import torch
    from torch.nn import functional

    return {
        "add, RMS norm": lambda x, residual, gain: functional.rms_norm(x + residual, [WIDTH], gain, 1e-5),
        "layer norm": lambda x, gain, bias: functional.layer_norm(x, [WIDTH], gain, bias),
        "softmax": lambda x: torch.softmax(x, -1),
        "RoPE": lambda x, cos, sin: rope(x, cos, sin, torch.cat),
        "GELU": lambda x: functional.gelu(x),
    }[name]


@dataclass(frozen=True)
class Chain:
    name: str
    rows: int
    tolerance = 1e-5

    def inputs(self) -> list[np.ndarray]:
        whole, angles = (self.rows, WIDTH), (self.rows, 1, HEAD // 2)
        shapes = {
            "add, RMS norm": [whole, whole, (WIDTH,)],
            "layer norm": [whole, (WIDTH,), (WIDTH,)],
            "RoPE": [(self.rows, WIDTH // HEAD, HEAD), angles, angles],
        }
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) for shape in shapes.get(self.name, [whole])]

    def answer(self) -> np.ndarray:
        import torch

        return theirs(self.name)(*(torch.from_numpy(x).double() for x in self.inputs())).numpy()


def shapewise(work: Chain, threads: int) -> Variants:
    function, arrays = sw.jit(OURS[work.name], threads=threads), work.inputs()
    yield "jit", lambda: function(*arrays)


def eager(work: Chain, threads: int, prepare: Callable[[Any], Any] = lambda function: function) -> Variants:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    function, tensors = prepare(theirs(work.name)), list(map(torch.from_numpy, work.inputs()))
    yield "", lambda: function(*tensors)


def inductor(work: Chain, threads: int) -> Variants:
    import torch

    return eager(work, threads, lambda function: torch.compile(function, dynamic=False))


def chains(threads: int) -> bool:
    print(
        "| Chain | Rows | shapewise, us | Eager | Inductor | Ratio | Target |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    holds = True
    with workers(threads, {"shapewise": shapewise, "eager": eager, "inductor": inductor}) as entrants:
        for work in (Chain(name, rows) for rows in TARGETS for name in OURS):
            times = race(work, entrants)
            ours, *peers = (times.get(name, math.nan) * 1e6 for name in ("shapewise", "eager", "inductor"))
            ratio, target = np.min(peers) / ours, TARGETS[work.rows]
            holds &= ratio >= target
            cells = " | ".join(f"{time:,.1f}" for time in (ours, *peers))
            print(f"| {work.name} | {work.rows} | {cells} | {ratio:.2f} | {target} |", flush=True)
    return holds


def overheads(threads: int) -> bool:
    rng = np.random.default_rng(0)
    x, residual = rng.standard_normal((2, 256, 1024), np.float32)
    weights, bias = sw.pack_weights(rng.standard_normal((1024, 1024), np.float32) / 32), x[0].copy()
    plain = sw.jit(lambda x: sw.qmatmul(x, weights), threads=threads)
    whole = sw.jit(lambda x, residual: residual + sw.gelu(sw.qmatmul(x, weights) + bias), threads=threads)
    timings = compare({"fused": lambda: whole(x, residual), "alone": lambda: plain(x)}, 2)
    tiny, a, b = sw.jit(lambda a, b: np.tanh(a * b + 1)), x[:2, :4].copy(), x[0, :4].copy()
    timings |= compare({"tiny": lambda: tiny(a, b)}, 0.3)
    findings = {
        "A bias, GELU and residual, over a 256 x 1024 x 1024 product": (
            timings["alone"].speedup.value,
            1.05,
        ),
        "A traced call on tiny arrays, us": (timings["tiny"].seconds * 1e6, 10),
    }
    print("| What | Measured | At most |\n|---|--:|--:|")
    for what, (value, limit) in findings.items():
        print(f"| {what} | {value:.3g} | {limit} |")
    return all(value <= limit for value, limit in findings.values())


if __name__ == "__main__":
    sections = {"chains": chains, "overheads": overheads}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=sections)
    parser.add_argument("--threads", type=int, default=available_cores())
    args = parser.parse_args()
    sys.exit(not all([run(args.threads) for name, run in sections.items() if args.only in (None, name)]))  # noqa: C419
