"""Whole language models on shapewise and its peers. Prints Markdown, and exits with 1 if a target is missed.

small: SmolLM2's quality, size and speed.
experts: what padding each expert to 128 rows costs Granite. turns: what a second turn costs.
scores: the memory of log_probs. docs/models.md says how to install the peers. Linux only.
The text in models.txt was written for this benchmark by a model.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from model_engines import VARIANTS, Runner, Tokens, peak_megabytes, serving
from model_files import SMALL_WEIGHTS, small_folder
from tokenizers import Tokenizer

from shapewise.lab.timing import compare
from shapewise.machine.host import available_cores
from shapewise.models import load

PREFILL, PROMPT, DECODE = 512, 128, 64
OURS = ("shapewise", "accelerate")


class Figures(NamedTuple):
    prefill: float
    decode: float
    divergence: float
    bytes_a_weight: float
    peak_megabytes: float


# The speeds are least ratios to the fastest peer with weights of that width. The rest are upper bounds.
TARGETS = {"int8": Figures(1.5, 1.6, 0.005, 1.1, 350), "int4": Figures(1.5, 1.8, 0.19, 0.7, 300)}
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"
FIRST_TURN, SECOND_TURN, MOST_TURN_RATIO = 1024, 64, 1.25
SCORED, MOST_SCORING_MEGABYTES = 8000, 200


def _speeds(runner: Runner, text: Tokens) -> tuple[float, float]:
    """Tokens a second in prefill, and in the decoding steps that follow the first new token."""
    marks = [time.perf_counter()]
    for length, count in ((PREFILL, 1), (PROMPT, 1), (PROMPT, 1 + DECODE)):
        assert len(list(runner.generate(text[:length], count))) == count
        marks.append(time.perf_counter())
    prefill, first, whole = np.diff(marks)
    return PREFILL / prefill, DECODE / (whole - first)


def _sizes(runner: Runner, text: Tokens) -> tuple[float, float]:
    """Bytes a weight, and peak memory while generating, not while loading."""
    list(runner.generate(text[:PREFILL], 1))
    Path("/proc/self/clear_refs").write_text("5")
    _speeds(runner, text)
    return runner.stored / SMALL_WEIGHTS, peak_megabytes()


def _log_odds(runner: Runner, text: Tokens) -> Any:
    logits = np.array(runner.logits(text), np.float32)[:-1]
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def small(args: argparse.Namespace) -> Iterator[str]:
    tokenizer = Tokenizer.from_file(str(small_folder() / "tokenizer.json"))
    text = tokenizer.encode(Path(__file__).with_name("models.txt").read_text(encoding="utf-8")).ids
    with serving("torch/f32", args.threads) as stock:
        truth = stock(_log_odds, text)
    entrants, quality, perplexity, figures = {}, {}, {}, {}
    with ExitStack() as running:
        for label in (v for v in VARIANTS if v.startswith(tuple(args.engines))):
            ask = running.enter_context(serving(label, args.threads))
            try:
                sizes, odds = ask(_sizes, text), ask(_log_odds, text)
            except RuntimeError as failure:
                print("  note:", failure, file=sys.stderr)
                continue
            entrants[label], quality[label] = ask, ((np.exp(truth) * (truth - odds)).sum(1).mean(), *sizes)
            perplexity[label] = np.exp(-odds[np.arange(len(odds)), text[1:]].mean())
        rounds = [{label: ask(_speeds, text) for label, ask in entrants.items()} for _ in range(args.rounds)]
    print("| Engine | Prefill, tokens/s | Decode | KL from f32 | Perplexity | Bytes a weight | Peak MB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for label in entrants:
        figures[label] = f = Figures(*map(median, zip(*(r[label] for r in rounds))), *quality[label])
        print(
            f"| {label} | {f.prefill:.0f} | {f.decode:.0f} | {f.divergence:.4f} | {perplexity[label]:.2f} "
            f"| {f.bytes_a_weight:.2f} | {f.peak_megabytes:.0f} |"
        )
    return _judge(figures)


def _judge(figures: dict[str, Figures]) -> Iterator[str]:
    for width, target in TARGETS.items():
        peers = [f for label, f in figures.items() if f"/{width}" in label and not label.startswith(OURS)]
        if not (ours := figures.get(f"shapewise/{width}")) or not peers:
            yield f"{width} was not compared"
            continue
        for name in Figures._fields[:2]:
            ratio = getattr(ours, name) / max(getattr(peer, name) for peer in peers)
            print(f"{width} {name}: {ratio:.2f} times the fastest peer; target {getattr(target, name)}")
            if ratio < getattr(target, name):
                yield f"{width} {name}"
        yield from (f"{width} {n}" for n in Figures._fields[2:] if getattr(ours, n) > getattr(target, n))


def _padded(problem: Any, target: Any, candidates: Any) -> Any:
    return next((plan for plan in candidates if plan.align_rows == 128), candidates[0])


def experts(args: argparse.Namespace) -> Iterator[str]:
    model = load(EXPERTS, threads=args.threads)
    models = {"default": model, "padded": model.with_policy(SimpleNamespace(choose=_padded))}
    print("| Phase | Default, tokens/s | Padded to 128 rows | Its share of the speed (95% interval) |")
    print("|---|--:|--:|--:|")
    for phase, batch in (("prefill", 1), ("decode", 1), ("decode", 8)):
        calls = {name: each.phase(phase, batch=batch, prompt_tokens=256) for name, each in models.items()}
        timings = compare(
            {name: partial(c.function, *c.arguments) for name, c in calls.items()}, 3 * args.rounds
        )
        default, padded = (calls[name].tokens / timings[name].seconds for name in models)
        share = timings["padded"].speedup
        label = f"{phase}, {batch} sequences" if batch > 1 else phase
        print(f"| {label} | {default:.1f} | {padded:.1f} | {share} |")
        if share.high >= 1:
            yield f"padding showed no loss in {label}"


def turns(args: argparse.Namespace) -> Iterator[str]:
    """A second turn, against reading everything again, and against reading only its own tokens."""
    model, random = load(small_folder(), threads=args.threads), np.random.default_rng(0)

    def seconds(ids: Tokens) -> float:
        began = time.perf_counter()
        list(model.generate(ids, 1))
        return time.perf_counter() - began

    step, (chunk, caches, _, last), _ = model.phase("prefill", prompt_tokens=SECOND_TURN)
    for offset in range(0, FIRST_TURN, SECOND_TURN):
        step(chunk, caches, np.array([offset]), last)
    samples = []
    for _ in range(1 + 3 * args.rounds):
        ids = random.integers(model.config.vocabulary, size=FIRST_TURN + SECOND_TURN).tolist()
        whole, _ = seconds(ids), seconds(ids[:FIRST_TURN])
        second, began = seconds(ids), time.perf_counter()
        step(chunk, caches, np.array([FIRST_TURN]), last)
        samples.append((second / whole, second / (time.perf_counter() - began)))
    share, ratio = map(median, zip(*samples[1:]))
    print(
        f"A turn of {SECOND_TURN} tokens after {FIRST_TURN:,} takes {share:.2f} of the time to read them all,"
    )
    print(f"and {ratio:.2f} of the one call that reads those {SECOND_TURN}; target {MOST_TURN_RATIO}")
    if ratio > MOST_TURN_RATIO:
        yield "second turn"


def scores(args: argparse.Namespace) -> Iterator[str]:
    model = load(small_folder(), threads=args.threads)
    ids = np.random.default_rng(0).integers(model.config.vocabulary, size=SCORED)
    Path("/proc/self/clear_refs").write_text("5")
    list(model.generate(ids, 8, stop_at_eos=False))
    generating = peak_megabytes()
    model.log_probs(ids)
    more, logits = peak_megabytes() - generating, SCORED * model.config.vocabulary * 4 / 2**20
    print(f"log_probs of {SCORED:,} tokens, whose logits would take {logits:,.0f} MB,")
    print(f"peaks {more:.0f} MB above generating; target {MOST_SCORING_MEGABYTES}")
    if more > MOST_SCORING_MEGABYTES:
        yield "the memory of log_probs"


def main() -> int:
    parts = {part.__name__: part for part in (small, experts, turns, scores)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; by default, all")
    parser.add_argument(
        "--engines", nargs="+", default=[""], help="for small: such as llamacpp or openvino/int8"
    )
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"unknown part {min(unknown)!r}")
    short = [miss for name in args.parts or parts for miss in parts[name](args)]
    print("\nShort of the target:", ", ".join(short) or "none")
    return bool(short)


if __name__ == "__main__":
    sys.exit(main())
