"""How small a difference the lab resolves, and whether its intervals can be trusted, on a model's decoding.

Both rivals are the default policy, compiled and loaded apart, and are timed as `shapewise bench` times them.
It exits with 1 if a target is missed.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from shapewise.lab.compiled import Compiled
from shapewise.lab.subjects import ModelOptions, read_subjects
from shapewise.lab.timing import Call, Ratio, compare

SLOWDOWN = 0.05


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def slowed(call: Call) -> Call:
    def slower() -> None:
        start = time.perf_counter()
        call()
        end = start + (1 + SLOWDOWN) * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass

    return slower


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", choices=("width", "coverage", "slowdown"))
    args = parser.parse_args()
    (step,) = read_subjects([args.model], {}, options=ModelOptions("decode"))
    first, second = (Compiled(step, "default").call() for _ in range(2))

    def speedup(rival: Call, seconds: float, is_busy: bool = False) -> Ratio:
        with busy_process() if is_busy else nullcontext():
            return compare({"first": first, "rival": rival}, seconds)["rival"].speedup

    holds = []
    if args.only in (None, "width"):
        found = speedup(second, 10)
        print(f"Against itself for 10 s: {found}; the target is within 0.98 to 1.02")
        holds.append(found.low >= 0.98 and found.high <= 1.02)
    if args.only in (None, "coverage"):
        covers = [not speedup(second, 1, is_busy=race % 4 == 0).is_clear for race in range(40)]
        beside = f"{sum(covers[::4])} of the 10 beside a busy process"
        print(f"The interval covers 1 in {sum(covers)} of 40 races of 1 s, and {beside}; the target is 35")
        holds.append(sum(covers) >= 35)
    if args.only in (None, "slowdown"):
        finds = [speedup(slowed(second), 3).verdict for _ in range(10)].count("slower")
        print(f"A slowdown of {SLOWDOWN:.0%} is found in {finds} of 10 races of 3 s; the target is 9")
        holds.append(finds >= 9)
    return int(not all(holds))


if __name__ == "__main__":
    raise SystemExit(main())
