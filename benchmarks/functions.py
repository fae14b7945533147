"""Whole functions whose speed hangs on fusion, against XLA and Inductor: functions.py [NAME_PREFIX ...]

They are those of examples/functions.py, at larger sizes. Each engine compiles the same NumPy code, and its
answer is checked against float64. It needs jax, torch and a C++ compiler.
"""

import argparse
import importlib.util
import math
import sys
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
from engines import EXAMPLES, Variants
from race import flat, race, workers

MEAN_TARGET = 3.0


class Work(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    target: float
    """The least ratio of the faster peer's time to ours."""
    tolerance: float = 1e-4

    def function(self, numpy: Any = np) -> Callable[..., Any]:
        spec = importlib.util.spec_from_file_location("example_functions", EXAMPLES / "functions.py")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.np = numpy
        return getattr(module, self.name)

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) / 3 for shape in self.shapes]

    def answer(self) -> np.ndarray:
        return flat(self.function()(*(array.astype(np.float64) for array in self.arrays())))


SUITE = [
    Work("narrow_mlp", [(65536, 32), (32, 256), (256, 32)], 5.0),
    Work("sliced_gate", [(16384, 64), (64, 512), (256, 64)], 4.0),
    Work("late_interaction", [(1000, 180, 64), (32, 64)], 1.5),
    Work("nearest_centre", [(16384, 16), (1024, 16)], 1.5),
    Work("log_partition", [(512, 128), (32000, 128)], 3.0),
    Work("capped_attention", [(8, 1024, 64), (8, 1024, 64), (8, 1024, 64), (1024,)], 3.0),
    Work("statistics", [(4096, 4096)], 1.1),
    Work("dual_softmax", [(3000, 3000)], 4.0),
    Work("kernel_density", [(2048, 3), (4096, 3)], 5.0),
    Work("optimizer_step", [(2048, 2048)] * 4, 1.1),
    Work("tiny_encoder", [(16, 16, 16), (16, 48), (16, 16), (16, 64), (64, 16)], 4.0),
]


def shapewise(policy: str, work: Work, threads: int) -> Variants:
    import shapewise as sw

    yield policy, partial(sw.jit(work.function(), policy=policy), *work.arrays())


def xla(work: Work, threads: int) -> Variants:
    import jax

    compiled, placed = jax.jit(work.function(jax.numpy)), jax.device_put(work.arrays())
    yield "jit", lambda: jax.block_until_ready(compiled(*placed))


def inductor(work: Work, threads: int) -> Variants:
    import torch

    torch._dynamo.reset()
    function = work.function()
    compiled = torch.compile(
        lambda *given: function(*(t.numpy() for t in given)), fullgraph=True, dynamic=False
    )
    yield "compile", partial(compiled, *map(torch.from_numpy, work.arrays()))


ENGINES = {
    "default": partial(shapewise, "default"),
    "never": partial(shapewise, "never"),
    "xla": xla,
    "inductor": inductor,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""])
    prefixes = tuple(parser.parse_args().prefixes)
    suite, ratios = [work for work in SUITE if work.name.startswith(prefixes)], []
    print(
        "| Function | Ours, ms | `never` | XLA | Inductor | Ratio | Target |\n|---|--:|--:|--:|--:|--:|--:|"
    )
    with workers(0, ENGINES) as entrants:  # each takes every core that the process has
        for work in suite:
            seconds = race(work, entrants)
            times = [seconds.get(engine, math.nan) * 1e3 for engine in ENGINES]
            ratios.append(float(np.nanmin(times[2:])) / times[0])
            cells = " | ".join(f"{time:.2f}" for time in times)
            print(f"| {work.name} | {cells} | {ratios[-1]:.2f} | {work.target} |", flush=True)
    short = [work.name for work, ratio in zip(suite, ratios) if not ratio >= work.target]
    if suite == SUITE and not geometric_mean(ratios) >= MEAN_TARGET:
        short.append("the mean")
    print(f"\nGeometric mean {geometric_mean(ratios):.2f}; short of the target: {', '.join(short) or 'none'}")
    return int(bool(short))


if __name__ == "__main__":
    raise SystemExit(main())
