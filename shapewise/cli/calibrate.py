"""`shapewise calibrate`"""

import argparse
import sys
import time
from contextlib import suppress
from pathlib import Path

from shapewise.cli import options
from shapewise.cli.measuring import check_writable
from shapewise.lab import report
from shapewise.lab.calibration import calibrate, regret
from shapewise.lab.units import duration
from shapewise.machine.profile import Profile, own_profile_path
from shapewise.machine.target import TARGETS, find_target
from shapewise.storage.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--seconds", type=options.seconds, default=40.0, metavar="S", help="how long to measure (default: 40)"
    )
    add("-o", "--output", type=Path, metavar="FILE", help="save it here; SHAPEWISE_PROFILE=FILE then uses it")


def run(args: argparse.Namespace) -> int:
    path, target, started = args.output or own_profile_path(), find_target(), time.monotonic()
    if not args.output:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
    check_writable(path)

    def show(text: str) -> None:
        line = f"[{time.monotonic() - started:3.0f} of {args.seconds:.0f} s] {text}"
        print(
            f"{line:.78}\x1b[K\r" if sys.stderr.isatty() else f"{line}\n", end="", file=sys.stderr, flush=True
        )

    profile, races = calibrate(target, args.seconds, show)
    write_atomically(path, profile.text())
    print("\x1b[K" * sys.stderr.isatty(), end="", file=sys.stderr, flush=True)
    _print_rates(profile)
    if races:
        print(f"Regret on {len(races)} fitted shapes, with {sum(len(r.seconds) for r in races)} plans timed:")
        for name, prices in (("shipped", TARGETS[target.name].profile), ("new", profile)):
            mean, worst = regret(races, target.with_profile(prices))
            print(f"  {name:8}{mean:.2f} in geometric mean, {worst:.2f} at worst")
    print(f"Saved the profile as {path}")
    return 0


def _print_rates(profile: Profile) -> None:
    rates = profile.rates
    table = report.new_table("threads", *map(str, rates.threads), words=(0,))
    for name, values in rates.per_second.items():
        label = "GFLOP/s" if name == "flops" else f"GB/s from {name}"
        table.add_row(label, *(f"{value / 1e9:,.1f}" for value in values))
    report.plain_console().print(table, "")
    if len(rates.threads) > 1:
        print(f"Sharing a kernel between threads costs {duration(rates.handoff_seconds)}.")
