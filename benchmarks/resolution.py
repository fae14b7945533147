"""Whether the lab's intervals hold across runs, and whether it still finds a small difference.

It exits with 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from shapewise.lab.compiled import Compiled, arranged_afresh
from shapewise.lab.subjects import read_subjects
from shapewise.lab.timing import Call, compare

FUNCTIONS = Path(__file__).parents[1] / "examples" / "functions.py"
RUNS, HELD, SLOWDOWN = 24, 21, 0.05


def race_in_a_new_process(subject: str) -> dict:
    line = [
        sys.executable,
        "-m",
        "shapewise",
        "bench",
        subject,
        "--policy=never",
        "--policy=default",
        "--json",
    ]
    return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)["results"][1]


def intervals_hold(subject: str) -> bool:
    runs = [race_in_a_new_process(subject) for _ in range(RUNS)]
    speedups, intervals = sorted(run["speedup"] for run in runs), [run["speedup_interval"] for run in runs]
    median, width = statistics.median(speedups), statistics.median(high / low for low, high in intervals)
    held = sum(low <= median <= high for low, high in intervals)
    print(f"{RUNS} runs gave {speedups[0]:.2f} to {speedups[-1]:.2f}, typically ±{width**0.5 - 1:.1%}")
    print(f"{held} of their intervals hold their median, {median:.2f}; the target is {HELD}")
    return held >= HELD


def slowed(call: Call) -> None:
    start = time.perf_counter()
    call()
    end = start + (1 + SLOWDOWN) * (time.perf_counter() - start)
    while time.perf_counter() < end:
        pass


def with_a_slower_one(rivals: dict[str, Compiled]) -> dict[str, Call]:
    calls = arranged_afresh(rivals)
    return calls | {"slower": partial(slowed, calls["slower"])}


def slowdown_is_found(subjects: str, seconds: float) -> bool:
    """The rivals are the default policy, compiled and loaded three times."""
    found = []
    for subject in read_subjects([subjects], {}):
        rivals = {name: Compiled(subject, "default") for name in ("first", "same", "slower")}
        _, same, slower = (t.speedup for t in compare(partial(with_a_slower_one, rivals), seconds).values())
        print(f"{subject.name.rpartition(':')[2]}: against itself {same}; slowed {slower}")
        found.append((same.is_clear, slower.verdict == "slower"))
    false_alarms, finds = map(sum, zip(*found))
    print(f"In {seconds:g} s, a slowdown of {SLOWDOWN:.0%} is found on {finds} of {len(found)} subjects")
    print(f"A difference where there is none is found on {false_alarms}")
    return finds == len(found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "subject", nargs="?", help="default: tiny_encoder for the runs, then all the functions"
    )
    parser.add_argument("--only", choices=("runs", "slowdown"))
    parser.add_argument("--seconds", type=float, default=3, help="of each race with a slowdown (default: 3)")
    args = parser.parse_args()
    holds = args.only == "slowdown" or intervals_hold(args.subject or f"{FUNCTIONS}:tiny_encoder")
    holds &= args.only == "runs" or slowdown_is_found(args.subject or str(FUNCTIONS), args.seconds)
    return int(not holds)


if __name__ == "__main__":
    raise SystemExit(main())
