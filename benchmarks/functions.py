"""Whole functions whose speed hangs on fusion, against XLA and Inductor: functions.py [NAME_PREFIX ...]

They are those of examples/functions.py and examples/literature.py, at larger sizes. Each engine compiles the
same NumPy code, and its answer is checked against float64. The floor is the least time that the machine
allows. It needs jax, torch and a C++ compiler, and exits with status 1 if a target is missed.
"""

import argparse
import importlib.util
import math
import sys
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import Any, NamedTuple

import floor
import numpy as np
from engines import EXAMPLES, Variants
from race import Worker, flat, race, workers

from shapewise.machine.host import available_cores

FLOOR_TARGETS = {"functions": 0.75, "literature": 0.65}
"""The floor's time over ours, in geometric mean."""
LEVEL = 0.95
"""No row is slower than this share of its fastest rival, `never` included."""


class Work(NamedTuple):
    file: str
    name: str
    shapes: list[tuple[int, ...]]
    operations: float
    """A multiply-add or a cheap pointwise op is one, and an exponential 12. What a mask hides is none."""
    tolerance: float = 1e-4

    def function(self, numpy: Any = np) -> Callable[..., Any]:
        spec = importlib.util.spec_from_file_location(f"example_{self.file}", EXAMPLES / f"{self.file}.py")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.np = numpy
        return getattr(module, self.name)

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) / 3 for shape in self.shapes]

    def moved_bytes(self) -> int:
        """Those of its arguments and results."""
        return 4 * (sum(map(math.prod, self.shapes)) + flat(self.function()(*self.arrays())).size)

    def answer(self) -> np.ndarray:
        return flat(self.function()(*(array.astype(np.float64) for array in self.arrays())))


def suite(file: str, *rows: tuple[str, list[tuple[int, ...]], float]) -> list[Work]:
    return [Work(file, *row) for row in rows]


FUNCTIONS = suite(
    "functions",
    ("narrow_mlp", [(65536, 32), (32, 256), (256, 32)], 65536 * 256 * 65),
    ("sliced_gate", [(16384, 64), (64, 512), (256, 64)], 16384 * 256 * (3 * 64 + 18)),
    ("late_interaction", [(1000, 180, 64), (32, 64)], 1000 * 180 * 32 * 65),
    ("nearest_centre", [(16384, 16), (1024, 16)], 16384 * 1024 * 18),
    ("log_partition", [(512, 128), (32000, 128)], 512 * 32000 * (128 + 15)),
    ("capped_attention", [*[(8, 1024, 64)] * 3, (1024,)], 8 * 1024**2 * (128 + 30)),
    ("statistics", [(4096, 4096)], 4096**2 * 5),
    ("dual_softmax", [(3000, 3000)], 3000**2 * 44),
    ("kernel_density", [(2048, 3), (4096, 3)], 2048 * 4096 * 19),
    ("optimizer_step", [(2048, 2048)] * 4, 2048**2 * 12),
    ("tiny_encoder", [(16, 16, 16), (16, 48), (16, 16), (16, 64), (64, 16)], 4 * 256 * 7000),
)
_LONG, _LATENT, _CHUNK = (2, 4096, 64), [(2, 8192, 512), (2, 8192, 64)], [(8, 1, 256, 64)] * 2
LITERATURE = suite(
    "literature",
    ("attention_and_logsumexp", [_LONG] * 3, 4096**2 * (128 + 15)),
    ("differential_attention", [*[(1, 4096, 32)] * 4, (1, 4096, 64)], 4096**2 * (128 + 30)),
    ("sigmoid_attention", [_LONG] * 3, 4096**2 * (128 + 16)),
    ("sink_attention", [*[_LONG] * 3, (2, 1, 1)], 4096**2 * (128 + 15)),
    ("gated_attention", [*[(8, 512, 32)] * 3, (8, 512, 1), (256, 256)], 8 * 512**2 * 79 + 512 * 256**2),
    ("latent_decoding", [(2, 16, 512), (2, 16, 64), *_LATENT], 2 * 16 * 8192 * (576 + 512 + 15)),
    ("distillation_loss", [(256, 64), (256, 64), (32000, 64), (32000, 64)], 256 * 32000 * (128 + 34)),
    ("nearest_eight", [(64, 64), (20000, 64)], 64 * 20000 * 65),
    ("correlation", [(100000, 32)], 100000 * 32 * 37),
    ("normal_equations", [(8192, 2048), (2048,)], 8192 * 2048 * 2),
    ("state_space_chunk", [(8, 8, 256), *_CHUNK, (8, 8, 256, 64)], 8 * 256**2 / 2 * (8 * 78 + 64)),
    ("jacobi", [(2048, 2048)], 8 * 2048**2 * 5),
)
SUITES = {"functions": FUNCTIONS, "literature": LITERATURE}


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


_WIDE, _LIBRARY = "--xla_cpu_prefer_vector_width=512", "--xla_cpu_experimental_ynn_fusion_type="
XLA_SETTINGS = {
    "xla": {"XLA_FLAGS": _WIDE},
    "xla-ynn": {"XLA_FLAGS": f"{_WIDE} {_LIBRARY}dot,eltwise,reduce,individual_dot"},
    "xla-loops": {"XLA_FLAGS": f"{_WIDE} {_LIBRARY}"},
}
"""Its own choice of what YNNPACK runs; all that YNNPACK can; none. A row gets the fastest."""
ENGINES = {
    "default": partial(shapewise, "default"),
    "never": partial(shapewise, "never"),
    **dict.fromkeys(XLA_SETTINGS, xla),
    "inductor": inductor,
}


def compare(name: str, works: list[Work], entrants: list[Worker]) -> bool:
    print(f"| In {name}.py | Ours, ms | `never` | XLA | Inductor | Ratio | Of floor |\n|---{'|--:' * 6}|")
    ratios, shares, short = [], [], []
    for work in works:
        least = partial(floor.least_seconds, work.operations, work.moved_bytes(), available_cores())
        seconds = race(work, entrants, least)
        if "default" not in seconds or not seconds.keys() & {*XLA_SETTINGS, "inductor"}:
            sys.exit(f"{work.name}: shapewise, or every peer, gave no right answer")
        best = [
            min(seconds.get(engine, math.inf) for engine in engines)
            for engines in (["default"], ["never"], XLA_SETTINGS, ["inductor"])
        ]
        ratios.append(min(best[2:]) / best[0])
        shares.append(seconds["floor"] / best[0])
        if min(best[1:]) / best[0] < LEVEL:
            short.append(work.name)
        cells = " | ".join(f"{time * 1e3:.2f}" if time < math.inf else "-" for time in best)
        print(f"| `{work.name}` | {cells} | {ratios[-1]:.2f} | {shares[-1]:.0%} |", flush=True)
    print(f"| Geometric mean | | | | | {geometric_mean(ratios):.2f} | {geometric_mean(shares):.0%} |")
    if works == SUITES[name] and geometric_mean(shares) < FLOOR_TARGETS[name]:
        short.append(f"the mean, against {FLOOR_TARGETS[name]:.0%} of the floor")
    print(f"\nShort of the target: {', '.join(short) or 'none'}\n")
    return not short


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="of a function's name, or of its file's")
    prefixes = tuple(parser.parse_args().prefixes)
    chosen = {
        name: [work for work in works if work.name.startswith(prefixes) or name.startswith(prefixes)]
        for name, works in SUITES.items()
    }
    if not any(chosen.values()):
        parser.error("no function has such a name")
    with workers(0, ENGINES, XLA_SETTINGS) as entrants:  # each takes every core that the process has
        verdicts = [compare(name, works, entrants) for name, works in chosen.items() if works]
    return int(not all(verdicts))


if __name__ == "__main__":
    raise SystemExit(main())
