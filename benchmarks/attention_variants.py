"""Attention with ALiBi, document and sliding masks beside compiled `flex_attention`; the cost of invariance.

Exits with status 1 if a target is missed. `flex_attention` gets its block mask ready-made, outside its time.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from engines import Variants
from race import race, workers

import shapewise as sw
from shapewise.lab.timing import compare
from shapewise.machine.host import available_cores

HEADS, LENGTH, HEAD_SIZE, DOCUMENTS, WINDOW = 8, 2048, 64, 16, 256
MOST_OF_UNMASKED, LEAST_OVER_FLEX = 0.25, 1.3
SLOPES = np.exp2(-np.arange(1, HEADS + 1, dtype=np.float32))
DOCUMENT = np.arange(LENGTH) * DOCUMENTS // LENGTH


def normal(seed: int, *shape: int) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@dataclass(frozen=True)
class Variant:
    name: str
    tolerance = 2e-5

    def inputs(self) -> Any:
        return normal(0, 3, 1, HEADS, LENGTH, HEAD_SIZE)

    def mods(self, slopes: Any = SLOPES, document: Any = DOCUMENT) -> dict[str, Any]:
        """The same functions serve NumPy, shapewise and PyTorch."""
        variants: dict[str, dict[str, Any]] = {
            "alibi": {"score_mod": lambda score, b, h, i, j: score - slopes[h] * abs(i - j)},
            "document": {"mask_mod": lambda b, h, i, j: document[i] == document[j]},
            "sliding": {"mask_mod": lambda b, h, i, j: (i >= j) & (i - j < WINDOW)},
        }
        return variants[self.name]

    def answer(self) -> Any:
        mods, (i, j), heads = self.mods(), np.ogrid[:LENGTH, :LENGTH], []
        for h, (q, k, v) in enumerate(zip(*self.inputs()[:, 0].astype(np.float64))):
            scores = q @ k.T / np.sqrt(HEAD_SIZE)
            scores = mods["score_mod"](scores, 0, h, i, j) if "score_mod" in mods else scores
            weights = np.exp(scores) * (mods["mask_mod"](0, h, i, j) if "mask_mod" in mods else 1)
            heads.append(weights @ v / weights.sum(-1, keepdims=True))
        return np.stack(heads)[None]


def ours(work: Variant, threads: int) -> Variants:
    sw.set_num_threads(threads)
    yield "default", partial(sw.attention, *work.inputs(), **work.mods())


def flex(work: Variant, threads: int) -> Variants:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    options = work.mods(torch.from_numpy(SLOPES), torch.from_numpy(DOCUMENT))
    if mask_mod := options.pop("mask_mod", None):
        options["block_mask"] = create_block_mask(mask_mod, None, None, LENGTH, LENGTH, "cpu")
    inputs = (torch.from_numpy(x.copy()) for x in work.inputs())
    yield "compiled", partial(torch.compile(flex_attention, dynamic=False), *inputs, **options)


def ratios(*calls: Callable[[], Any]) -> list[float]:
    """The time of each later call over that of the first."""
    _, *later = compare(dict(enumerate(calls)), 0.15 * len(calls)).values()
    return [1 / timing.speedup.value for timing in later]


def skipping(threads: int) -> Iterator[tuple[str, bool]]:
    work, shown = Variant("document"), np.equal.outer(DOCUMENT, DOCUMENT)
    unmasked = partial(sw.attention, *work.inputs())
    masked = {
        "mask_mod": partial(unmasked, **work.mods()),
        "boolean array": partial(unmasked, shown),
        "float array": partial(unmasked, np.where(shown, 0, -np.inf).astype(np.float32)),
    }
    for name, share in zip(masked, ratios(unmasked, *masked.values())):
        yield (
            f"{name:14} {share:.3f} of the unmasked time (at most {MOST_OF_UNMASKED})",
            share <= MOST_OF_UNMASKED,
        )


def against_flex(threads: int) -> Iterator[tuple[str, bool]]:
    with workers(threads, {"shapewise": ours, "flex": flex}) as entrants:
        for name in ("alibi", "document", "sliding"):
            times = race(Variant(name), entrants)
            ratio = times["flex"] / times["shapewise"] if len(times) == len(entrants) else np.nan
            figures = ", ".join(f"{engine} {seconds * 1e3:.1f} ms" for engine, seconds in times.items())
            yield f"{name:14} {ratio:.2f}x (at least {LEAST_OVER_FLEX}): {figures}", ratio >= LEAST_OVER_FLEX


def invariance(threads: int) -> Iterator[tuple[str, bool]]:
    for heads, kv_heads, queries, keys in (
        (9, 3, 1, 160),
        (9, 3, 256, 512),
        (32, 8, 1, 4096),
        (32, 8, 256, 1024),
    ):
        q, (k, v) = normal(0, 1, heads, queries, HEAD_SIZE), normal(1, 2, 1, kv_heads, queries, HEAD_SIZE)
        caches = normal(2, 2, keys, 1, kv_heads, HEAD_SIZE).astype(np.float16)
        arguments = q, k, v, *caches, np.asarray(keys - queries)
        steps = (sw.jit(sw.cached_attention, policy=policy) for policy in ("default", "invariant"))
        (cost,) = ratios(*(partial(step, *arguments) for step in steps))
        yield (
            f"{heads}/{kv_heads} heads, {queries} queries, {keys} keys: {cost:.2f} of the default's time",
            True,
        )


def main() -> int:
    sections = {"skipping": skipping, "flex": against_flex, "invariance": invariance}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="|".join(sections))
    parser.add_argument("--threads", type=int, default=available_cores())
    args = parser.parse_args()
    if unknown := set(args.sections) - set(sections):
        parser.error(f"unknown section {unknown.pop()}")
    sw.set_num_threads(args.threads)
    is_met = True
    for name in args.sections or sections:
        print(name)
        for line, holds in sections[name](args.threads):
            print(f"  {line}{'' if holds else '  SHORT'}", flush=True)
            is_met &= bool(holds)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
