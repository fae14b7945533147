"""Recurrences at 2,048 steps, against `jax.lax.scan` on its best setting: scans.py [NAME_PREFIX ...]

Both compile the same step, and their answers are checked against float64. It needs jax, and exits with
status 1 if a target is missed.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from engines import Variants
from functions import XLA_SETTINGS
from race import flat, race, workers

import shapewise as sw

STEPS, TARGET = 2048, 2


def selective_scan(xp: Any, scan: Any, state: Any, rates: Any, *inputs: Any) -> Any:
    """Mamba's, with a state of [channels, 16]."""

    def step(state: Any, x: Any) -> Any:
        u, dt, b, c = x
        state = xp.exp(dt[:, None] * rates) * state + (dt * u)[:, None] * b
        return state, (state * c).sum(-1)

    return scan(step, state, inputs)


def gated_delta_rule(xp: Any, scan: Any, state: Any, *inputs: Any) -> Any:
    """Qwen3.5's, with a state of [heads, keys, values]."""

    def step(state: Any, x: Any) -> Any:
        q, k, v, g, beta = x
        state = state * xp.exp(g)[:, None, None]
        error = v - (state * k[:, :, None]).sum(1)
        state = state + k[:, :, None] * (beta[:, None] * error)[:, None, :]
        return state, (state * q[:, :, None]).sum(1)

    return scan(step, state, inputs)


def looped(step: Any, state: Any, inputs: Any) -> Any:
    outputs = []
    for x in zip(*inputs):
        state, output = step(state, x)
        outputs.append(output)
    return state, np.stack(outputs)


class Work(NamedTuple):
    function: Callable[..., Any]
    arguments: list[tuple[tuple[int, ...], float, float]]
    """The shape of each, and the bounds of its values."""
    tolerance: float = 1e-4

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.uniform(low, high, shape).astype(np.float32) for shape, low, high in self.arguments]

    def answer(self) -> np.ndarray:
        return flat(self.function(np, looped, *(array.astype(np.float64) for array in self.arrays())))


def selective(channels: int, size: int) -> Work:
    state, wide, narrow = (channels, size), (STEPS, channels), (STEPS, size)
    given = [
        (state, -1, 1),
        (state, -4, -0.1),
        (wide, -1, 1),
        (wide, 0, 0.1),
        (narrow, -1, 1),
        (narrow, -1, 1),
    ]
    return Work(selective_scan, given)


def delta(heads: int, size: int) -> Work:
    vectors, gates = ((STEPS, heads, size), -(size**-0.5), size**-0.5), (STEPS, heads)
    return Work(
        gated_delta_rule, [((heads, size, size), -1, 1), *[vectors] * 3, (gates, -0.2, 0), (gates, 0, 1)]
    )


WORKS = {
    "selective-1536x16": selective(1536, 16),
    "selective-200x12": selective(200, 12),
    "delta-16x128": delta(16, 128),
    "delta-4x64": delta(4, 64),
}


def ours(work: Work, threads: int) -> Variants:
    yield "jit", partial(sw.jit(lambda *given: work.function(np, sw.scan, *given)), *work.arrays())


def xla(work: Work, threads: int) -> Variants:
    import jax

    placed = jax.device_put(work.arrays())
    for unroll in (1, 4):
        compiled = jax.jit(partial(work.function, jax.numpy, partial(jax.lax.scan, unroll=unroll)))
        yield f"unroll {unroll}", lambda compiled=compiled: jax.block_until_ready(compiled(*placed))


def main() -> int:
    speedups = []
    with workers(0, {"shapewise": ours} | dict.fromkeys(XLA_SETTINGS, xla), XLA_SETTINGS) as entrants:
        for name in (name for name in WORKS if name.startswith(tuple(sys.argv[1:] or [""]))):
            seconds = race(WORKS[name], entrants)
            own, best = seconds.pop("shapewise"), min(seconds.values())
            speedups.append(best / own)
            print(
                f"{name:20} shapewise {own * 1e3:7.2f} ms   jax {best * 1e3:7.2f} ms   {best / own:5.2f}x",
                flush=True,
            )
    return int(min(speedups, default=0) < TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
