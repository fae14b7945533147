"""From a command to its first results, with an empty compile cache and with a warm one.

    python benchmarks/starting.py [--against PYTHON] [--rounds N] [--only ROW ...]

PYTHON is that of an environment with another release, which takes turns with this one.
Needs the extra `bench`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from huggingface_hub import hf_hub_download

SMOLLM2 = ["-m", "shapewise", "generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "What is a compiler?"]
MINILM = """
import sys, numpy as np
from shapewise.onnx import Backend

ids = np.arange(1000, 1016)[None]
Backend.prepare(sys.argv[1]).run({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
print("first result", flush=True)
"""


def seconds_until(mark: str, command: list[str], cache: str) -> float:
    """Until it prints the mark. It runs in the cache's folder, where it finds no checkout to import."""
    variables, began = os.environ | {"SHAPEWISE_CACHE_DIR": cache}, time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cache, env=variables, **pipes) as process:
        lines = [(time.perf_counter() - began, line) for line in process.stdout]
    if process.returncode:
        sys.exit("".join(line for _, line in lines))
    return next(seconds for seconds, line in lines if mark in line)


def main() -> None:
    onnx_file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    rows = {
        "smollm2": ("SmolLM2's third token", "3 new tokens", [*SMOLLM2, "--max-tokens", "3"]),
        "minilm": ("MiniLM's first result, from ONNX", "first result", ["-c", MINILM, onnx_file]),
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--against", metavar="PYTHON", type=os.path.abspath)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows))
    args = parser.parse_args()
    pythons = [sys.executable, *filter(None, [args.against])]

    print("| To | Cache | Seconds | The other's | Ratio |\n|---|---|--:|--:|--:|")
    for title, mark, arguments in map(rows.get, args.only):
        times = {state: [[] for _ in pythons] for state in ("empty", "warm")}
        for _ in range(args.rounds):
            for number, python in enumerate(pythons):
                with tempfile.TemporaryDirectory() as cache:
                    for samples in times.values():
                        samples[number].append(seconds_until(mark, [python, *arguments], cache))
        for state, samples in times.items():
            ours, theirs = median(samples[0]), median(samples[-1])
            other = f"{theirs:.2f} | {ours / theirs:.2f}" if args.against else " | "
            print(f"| {title} | {state} | {ours:.2f} | {other} |", flush=True)


if __name__ == "__main__":
    main()
