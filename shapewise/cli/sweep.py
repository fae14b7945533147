"""`shapewise sweep`"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from shapewise.cli import measuring, options
from shapewise.lab import plot, report
from shapewise.lab.results import Result
from shapewise.machine.target import find_target
from shapewise.storage.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measuring.add_arguments(parser)
    add = parser.add_argument
    add(
        "--policy",
        action="append",
        metavar="P",
        help="judge it beside the default; repeatable (default: fused, unfused, $SHAPEWISE_POLICY)",
    )
    add("--plans", action="store_true", help="list every plan that was timed")
    formats = parser.add_mutually_exclusive_group()
    for name in ("csv", "json"):
        formats.add_argument(
            f"--{name}", dest="format", action="store_const", const=name, help=f"write {name.upper()}"
        )
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="write to a file: CSV for .csv, JSON for .json, else the table",
    )
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw where fusing wins and each policy errs (.png, .svg, .pdf)",
    )


def _text(results: Sequence[Result], form: str | None, every_plan: bool) -> str:
    if form == "csv":
        return report.as_csv(results)
    if form == "json":
        return report.as_json(results, find_target())
    return report.as_table(results, every_plan)


def run(args: argparse.Namespace) -> int:
    for path in filter(None, (args.output, args.plot)):
        measuring.check_writable(path)
    if args.plot:
        plot.check_plottable(args.plot)
    ambient = filter(None, [os.environ.get("SHAPEWISE_POLICY")])
    policies = ["default", *(args.policy or ["fused", "unfused", *ambient])]
    results, complete = measuring.measure(args, options.policies_by_name(policies))

    # Neither a closed pipe nor a full disk may lose what took minutes to measure.
    try:
        if args.output:
            write_atomically(
                args.output, _text(results, args.format or args.output.suffix[1:].lower(), args.plans)
            )
        if args.plot:
            plot.draw(results, args.plot)
    finally:
        if args.format and not args.output:
            sys.stdout.write(_text(results, args.format, args.plans))
        else:
            report.print_tables(results, report.plain_console(), args.plans)
    return 0 if complete else 1
