"""Decoding attention with its head padded to whole vectors, against counting the last vector's lanes.

    python benchmarks/padding.py [--target NAME] [--seconds S] [HEAD_SIZE ...]

A cell is the speedup from padding. The two sides differ in nothing else.
"""

import argparse
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

import shapewise as sw
from shapewise.lab.timing import compare
from shapewise.machine.target import find_target

HEADS, KEYS = 16, (64, 4096)


def padding(is_padded: bool) -> SimpleNamespace:
    def choose(problem: Any, target: Any, candidates: Any) -> Any:
        return next(c for c in candidates if c.kernel == "head" and (c.pad > 1) == is_padded)

    return SimpleNamespace(choose=choose)


def normal(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def by_the_pass(size: int, keys: int, target: str) -> list[Any]:
    """`sw-pad-heads` copies q, k and v at each call."""
    arrays = normal(1, HEADS, 1, size), *normal(2, 1, HEADS, keys, size)
    return [partial(sw.jit(sw.attention, policy=padding(x), target=target), *arrays) for x in (False, True)]


def in_the_cache(size: int, keys: int, target: str) -> list[Any]:
    """The cache's owner has allocated it padded, so nothing is copied."""
    lanes, step = find_target(target).lanes, sw.jit(sw.cached_attention, target=target)
    return [
        partial(step, *normal(3, 1, HEADS, 1, own), *normal(2, keys, 1, HEADS, own), np.asarray(keys - 1))
        for own in (size, size + -size % lanes)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sizes", nargs="*", type=int, default=[7, 17, 31, 60, 100, 127])
    parser.add_argument("--target", default="host")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each cell")
    args = parser.parse_args()
    cases = [(calls, keys) for calls in (by_the_pass, in_the_cache) for keys in KEYS]
    print("head", *(f"{calls.__name__} at {keys} keys" for calls, keys in cases), sep=" | ")
    for size in args.sizes:
        races = (
            compare(dict(enumerate(calls(size, keys, args.target))), args.seconds) for calls, keys in cases
        )
        print(size, *(race[1].speedup for race in races), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
