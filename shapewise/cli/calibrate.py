"""`shapewise calibrate`"""

import argparse
from contextlib import suppress
from pathlib import Path

from shapewise.cli import options
from shapewise.lab.calibration import calibrate
from shapewise.lab.calibration.fitting import regret
from shapewise.lab.terminal import duration, print_table, progress, say
from shapewise.machine.profile import own_profile_path
from shapewise.machine.target import TARGETS, find_target
from shapewise.storage.files import check_writable, write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seconds", type=options.seconds, default=40, metavar="S", help="how long to measure (default: 40)")
    add("-o", "--output", type=Path, metavar="FILE", help="save it here; SHAPEWISE_PROFILE=FILE then uses it")


def run(args: argparse.Namespace) -> int:
    path, target = args.output or own_profile_path(), find_target()
    if not args.output:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
    check_writable(path)
    with progress():
        profile, races = calibrate(target, args.seconds)
    write_atomically(path, profile.text())

    rows = [
        ["GFLOP/s" if name == "flops" else f"GB/s from {name}", *(f"{rate / 1e9:,.1f}" for rate in rates)]
        for name, rates in profile.rates.per_second.items()
    ]
    print_table(["threads", *map(str, profile.rates.threads)], rows, words=(0,))
    if len(profile.rates.threads) > 1:
        say("", f"Sharing a kernel between threads costs {duration(profile.rates.handoff_seconds)}.")
    if races:
        say(f"Regret on {len(races)} fitted shapes, with {sum(len(r.seconds) for r in races)} plans timed:")
        for name, prices in (("shipped", TARGETS[target.name].profile), ("new", profile)):
            mean, worst = regret(races, target.with_profile(prices))
            say(f"  {name:8}{mean:.2f} in geometric mean, {worst:.2f} at worst")
    say(f"Saved the profile as {path}")
    return 0
