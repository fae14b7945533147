"""Decoders of real size, from one GGUF file each. Prints Markdown, and exits with 1 if a target is missed.

The weights are random, so this measures speed and memory only. The peers are llama.cpp, if its Python package
is installed, and with --fork ik_llama.cpp, which gets the best of several forms for each job. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from model_engines import LARGE_CONTEXT, PEER_SETTINGS, Runner, Tokens, peak_megabytes, serving
from model_files import RANDOM_MODELS, random_gguf

from shapewise.machine.host import available_cores

STEPS, SPARE_MEGABYTES = 24, 300


class Job(NamedTuple):
    sequences: int
    prompt: int
    decodes: bool


JOBS = {
    "prefill": Job(1, 512, False),
    "decode": Job(1, 128, True),
    "batch-8": Job(8, 32, True),
    "long-prefill": Job(1, 4096, False),
    "long-decode": Job(1, 4096, True),
}
# For each job, the least ratio to the fastest peer.
TARGETS = {
    "dense-q4_0": dict(zip(JOBS, (1.8, 1.15, 2.5, 2.1, 1.6))),
    "dense-q4_k": {"prefill": 2.1, "decode": 1.35, "batch-8": 2.5},
    "dense-q8_0": {"prefill": 1.9, "decode": 1.15},
    "experts-q4_k": {"prefill": 1.8, "decode": 1.15, "batch-8": 1.5},
    "recurrent-q4_k": {"prefill": 1.3, "decode": 1.1},
    "sinks-mxfp4": {"prefill": 1.3, "decode": 1.1},
}
# The fork's forms, as its two programs spell them: in huge pages; repacked too; without flash attention; and
# with the matrices that read one input merged.
FORK_FORMS = {
    "-mmp 0": "--no-mmap",
    "-rtr 1": "-rtr",
    "-rtr 1 -fa 0": "-rtr -no-fa",
    "-rtr 1 -mqkv 1 -muge 1": "-rtr -mqkv -muge",
}
HAS_LLAMA_CPP = find_spec("llama_cpp") is not None


def _speeds(runner: Runner, prompts: list[Tokens]) -> tuple[float, float]:
    """Tokens a second over all the sequences, in prefill and in decoding."""
    start = time.perf_counter()
    marks = [time.perf_counter() for _ in runner.generate_batch(prompts, 1 + STEPS)]
    return np.size(prompts) / (marks[0] - start), len(prompts) * STEPS / (marks[STEPS] - marks[0])


def _beyond_weights(runner: Runner, _: None) -> float:
    return peak_megabytes() - runner.stored / 2**20


def _fork_speed(programs: Path, path: Path, threads: int, job: Job, form: str) -> float:
    if job.sequences > 1:
        command = ["llama-batched-bench", "-c", LARGE_CONTEXT, "-npp", job.prompt, "-ntg", STEPS]
        command += ["-npl", job.sequences, "-tb", threads, *FORK_FORMS[form].split()]
    else:
        sizes = ["-p", 0, "-gp", f"{job.prompt},{STEPS}"] if job.decodes else ["-p", job.prompt]
        command = ["llama-bench", *sizes, "-n", 0, "-r", 1, *form.split(), "-o", "json"]
    words = [str(word) for word in (programs.resolve() / command[0], *command[1:], "-m", path, "-t", threads)]
    where = {"cwd": path.parent, "env": os.environ | PEER_SETTINGS}  # it leaves a log
    done = subprocess.run(words, capture_output=True, text=True, check=True, **where)
    if job.sequences > 1:
        rows = [row for row in (done.stdout + done.stderr).splitlines() if row.startswith("|")]
        return float(rows[-1].split("|")[8])
    return float(json.loads(done.stdout[done.stdout.index("[") :])[0]["avg_ts"])


def compare(name: str, args: argparse.Namespace) -> Iterator[str]:
    """Prints a row for each job, and yields those that fall short."""
    sizes, path, random = RANDOM_MODELS[name][0], random_gguf(name), np.random.default_rng(1)
    jobs = {label: JOBS[label] for label in TARGETS[name] if label in args.jobs}
    if not jobs:
        return
    with (
        serving(f"shapewise/{name}", args.threads) as ours,
        serving(f"llamacpp/{name}", args.threads) as stock,
    ):
        for label, job in jobs.items():
            samples = defaultdict(list)
            engines = {"ours": ours, "llama.cpp": stock} if HAS_LLAMA_CPP else {"ours": ours}
            warming = random.integers(sizes.vocabulary, size=(job.sequences, min(512, job.prompt))).tolist()
            for engine in engines.values():
                engine(_speeds, warming)
            fork = partial(_fork_speed, args.fork, path, args.threads, job)
            # Its batched benchmark feeds every sequence the same token, and so the same experts.
            form = args.fork and not (sizes.experts and job.sequences > 1) and max(FORK_FORMS, key=fork)
            for _ in range(args.rounds):
                # New prompts each time, so that no engine finds them in its cache.
                prompts = random.integers(sizes.vocabulary, size=job[:2]).tolist()
                for who, engine in engines.items():
                    samples[who].append(engine(_speeds, prompts)[job.decodes])
                if form:
                    samples["fork"].append(fork(form))
            peers = (speeds for who, speeds in samples.items() if who != "ours")
            fastest = max(peers, key=median, default=np.nan)
            ratio, target = median(np.divide(samples["ours"], fastest)), TARGETS[name][label]
            speeds = [
                f"{median(samples[e]):.1f}" if e in samples else "" for e in ("ours", "llama.cpp", "fork")
            ]
            print(
                f"| {name} | {label} | {' | '.join(speeds)} | {ratio:.2f} | {target} | {form or ''} |",
                flush=True,
            )
            if ratio < target:
                yield f"{name} {label}"
        positions = max(job.sequences * (job.prompt + STEPS) for job in jobs.values())
        attending = sizes.layers // 4 if sizes.recurrent_heads else sizes.layers
        cache = positions * attending * 2 * sizes.kv_heads * sizes.head_size * 2 / 2**20
        spare = ours(_beyond_weights) - cache
        print(f"| {name} | MB beyond weights and cache | {spare:.0f} | | | | at most {SPARE_MEGABYTES} | |")
        if spare > SPARE_MEGABYTES:
            yield f"{name} memory"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], metavar="MODEL", help=", ".join(TARGETS))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--fork", type=Path, metavar="BIN", help="holds llama-bench and llama-batched-bench")
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if not (names := [name for name in TARGETS if name.startswith(tuple(args.names))]):
        parser.error(f"unknown model {args.names[0]!r}")
    print(
        "| Model | Job | shapewise, tokens/s | llama.cpp | ik_llama.cpp | Ratio | Target | The fork's form |"
    )
    print("|---|---|--:|--:|--:|--:|--:|---|")
    short = [miss for name in names for miss in compare(name, args)]
    if not HAS_LLAMA_CPP:
        short.append("llama.cpp was not measured")
    if not args.fork:
        short.append("ik_llama.cpp was not measured")
    print("\nShort of the target:", ", ".join(short) or "none")
    return bool(short)


if __name__ == "__main__":
    sys.exit(main())
