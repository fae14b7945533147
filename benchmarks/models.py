"""Whole language models on shapewise and its peers. Prints Markdown, and exits with 1 if a target is missed.

small: SmolLM2's quality, size and speed. large: decoding in the shape of Llama 3.2 1B, against llama.cpp.
start: from the command to the first token. docs/models.md says how to install the peers. Linux only.
The text in models.txt was written for this benchmark by a model.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from model_engines import VARIANTS, Runner, Tokens
from model_files import LARGE, SMALL, SMALL_WEIGHTS, small_folder
from race import Worker
from tokenizers import Tokenizer

from shapewise.machine.host import available_cores

PREFILL, PROMPT, DECODE = 512, 128, 64
OURS = ("shapewise", "accelerate")


class Figures(NamedTuple):
    prefill: float
    decode: float
    divergence: float
    bytes_a_weight: float
    peak_megabytes: float


# The speeds are least ratios to the fastest peer with weights of that width. The rest are upper bounds.
TARGETS = {"int8": Figures(1.0, 1.5, 0.005, 1.1, 350), "int4": Figures(1.25, 1.5, 0.19, 0.7, 300)}
LARGE_DEPTHS, LARGE_STEPS, LARGE_RATIO, LARGE_SPARE_MEGABYTES = (128, 4096), 24, 1.2, 300
START_SECONDS = {"empty cache": 15, "warm": 3}


def _serve(label: str, _: Any, threads: int, pipe: Connection) -> None:
    """Runs each task that arrives on the engine's model."""
    engine, weights = VARIANTS[label]
    runner = None
    while True:
        task, argument = pipe.recv()
        try:
            runner = runner or engine(weights, threads)
            pipe.send(task(runner, argument))
        except Exception as failure:  # one engine's absence must not end the comparison
            pipe.send(RuntimeError(f"{label}: {type(failure).__name__}: {failure}"))


@contextmanager
def serving(label: str, threads: int) -> Iterator[Callable[..., Any]]:
    worker = Worker(label, None, threads, _serve)

    def ask(task: Callable[[Runner, Any], Any], argument: Any = None) -> Any:
        if isinstance(reply := worker.ask((task, argument)), Exception):
            raise reply
        return reply

    try:
        yield ask
    finally:
        worker.process.kill()


def _peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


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
    return runner.stored / SMALL_WEIGHTS, _peak_megabytes()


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
        for label in (v for v in VARIANTS if v.startswith(tuple(args.engines)) and "large" not in v):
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


_under_way: list[Iterator[int]] = []


def _fill(runner: Runner, depth: int) -> tuple[float, float]:
    """Reads a prompt, and leaves the run open. Returns the weights' megabytes, and the process's peak."""
    prompt = np.random.default_rng(0).integers(LARGE["vocab_size"], size=depth).tolist()
    _under_way.clear()
    _under_way.append(iter(runner.generate(prompt, 2**20)))
    _steps(runner, 2)
    return runner.stored / 2**20, _peak_megabytes()


def _steps(runner: Runner, count: int) -> float:
    start = time.perf_counter()
    return len(list(islice(_under_way[0], count))) / (time.perf_counter() - start)


def large(args: argparse.Namespace) -> Iterator[str]:
    print("| After | shapewise, tokens/s | llama.cpp | Ratio | MB beyond weights and cache |")
    print("|--:|--:|--:|--:|--:|")
    keys = LARGE["hidden_size"] // LARGE["num_attention_heads"] * LARGE["num_key_value_heads"]
    with serving("shapewise/large", args.threads) as ours, serving("llamacpp/large", args.threads) as theirs:
        for depth in LARGE_DEPTHS:
            (weights, peak), _ = ours(_fill, depth), theirs(_fill, depth)
            spare = peak - weights - depth * LARGE["num_hidden_layers"] * 2 * keys * 2 / 2**20
            rounds = [(ours(_steps, LARGE_STEPS), theirs(_steps, LARGE_STEPS)) for _ in range(args.rounds)]
            (our, their), ratio = map(median, zip(*rounds)), median(a / b for a, b in rounds)
            print(f"| {depth:,} | {our:.1f} | {their:.1f} | {ratio:.2f} | {spare:.0f} |", flush=True)
            if ratio < LARGE_RATIO:
                yield f"decoding after {depth}"
            if spare > LARGE_SPARE_MEGABYTES:
                yield f"memory after {depth}"


def start(args: argparse.Namespace) -> Iterator[str]:
    from huggingface_hub import hf_hub_download

    hf_hub_download(SMALL, "model.safetensors")
    command = [
        sys.executable,
        "-m",
        "shapewise",
        "generate",
        SMALL,
        "What is a compiler?",
        "--max-tokens",
        "1",
    ]
    with tempfile.TemporaryDirectory() as cache:
        options = {"env": os.environ | {"SHAPEWISE_CACHE_DIR": cache}, "stderr": subprocess.DEVNULL}
        for state, most in START_SECONDS.items():
            began = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
                assert process.stdout.read(1)
                seconds = time.perf_counter() - began
                process.stdout.read()
            print(f"First token, {state}: {seconds:.1f} s; target {most}")
            if seconds > most:
                yield f"first token, {state}"


def main() -> int:
    parts = {part.__name__: part for part in (small, large, start)}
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
