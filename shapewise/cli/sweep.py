"""`shapewise sweep`"""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from shapewise.cli import measuring, options, passes, subjects
from shapewise.dialects.errors import ShapewiseError
from shapewise.lab import grids, plot, sweep_tables
from shapewise.lab.journal import Journal
from shapewise.lab.subjects import Subject
from shapewise.lab.sweep import Contest, Sweeper, other_uses
from shapewise.lab.terminal import say
from shapewise.storage.files import check_writable, write_atomically


def add_sweeping(parser: argparse.ArgumentParser) -> None:
    """The flags that `tune` has too."""
    add = parser.add_argument
    kinds = "; ".join(f"{kind} ({', '.join(grids.axes_of(kind))})" for kind in grids.KINDS)
    add("subjects", nargs="*", metavar="SUBJECT", help=f"{subjects.HELP}; a folder of IR files")
    add(
        "--grid",
        nargs="+",
        action="append",
        default=[],
        metavar=("KIND", "AXIS=A,B"),
        help=f"one of: {kinds}",
    )
    add("--limit", type=options.limit, default=12, metavar="N", help="choices to time (default: 12), or all")
    add("--only", choices=("plans", "fusions"), help="leave out the other kind of decision")
    add("--journal", type=Path, metavar="FILE", help="keep the times here, and reuse those that it holds")
    measuring.add_arguments(parser, None, "each problem (default: 1), or a subject's partitions (default: 3)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sweeping(parser)
    add = parser.add_argument
    add("--policy", action="append", metavar="P", help="judge it beside the default; repeatable")
    partitions = "instead, time the N most promising partitions into kernels, and judge cost models by them"
    add("--partitions", type=options.integer_in(1, 10_000), metavar="N", help=partitions)
    add("--plans", action="store_true", help="list every choice that was timed")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="write CSV to a .csv, JSON to a .json, else the table",
    )
    add(
        "--plot", type=Path, metavar="FILE", help="draw where fusing wins and policies err (.png, .svg, .pdf)"
    )
    formats = parser.add_mutually_exclusive_group()
    for name in ("csv", "json"):
        formats.add_argument(
            f"--{name}", dest="format", action="store_const", const=name, help=f"write {name}"
        )


def sweep(
    args: argparse.Namespace, policies: Sequence[str], for_table: bool = False
) -> tuple[list[Contest], bool]:
    """The contests, and whether all could be measured. A table needs each problem once, in every use."""
    if not args.subjects and not args.grid:
        message = "give IR files or other subjects, or a grid such as: --grid attention length=16,64"
        raise argparse.ArgumentError(None, message)
    loaded = options.policies_by_name(["default", *policies], args.threads)
    listed, all_read = (
        (subjects.read(args, args.subjects, True), True) if for_table else measuring.read_each(args)
    )
    short = measuring.short_names(subject.source for subject in listed)
    listed = [replace(subject, source=short[subject.source]) for subject in listed]
    if for_table:
        listed += [use for subject in listed for use in other_uses(subject)]
    chosen, seen = passes.chosen_passes(args), set[str]()
    for kind, *words in args.grid:
        listed += [replace(subject, passes=chosen) for subject in grids.grid_subjects(kind, words)]
    limit, seconds, only = args.limit, 1.0, args.only
    if getattr(args, "partitions", None):
        limit, seconds, only = args.partitions, 3.0, "partitions"
    seconds = seconds if args.seconds is None else args.seconds

    def measure(subject: Subject, journal: Journal) -> Iterator[Contest]:
        sweeper = Sweeper(loaded, journal, args.threads, limit, seconds, only)
        if not (contests := sweeper.contests(subject)):
            say(f"note: {subject.name} leaves a policy nothing to choose", file=sys.stderr)
        yield from sweeper.measured(subject, [c for c in contests if not (for_table and c.key in seen)])
        seen.update(contest.key for contest in contests)

    contests, is_complete = measuring.measure_each(args, listed, measure)
    if not contests:
        raise ShapewiseError("nothing was measured")
    return contests, all_read and is_complete


def run(args: argparse.Namespace) -> int:
    if args.output:
        check_writable(args.output)
    if args.plot:
        plot.check_plottable(args.plot)
    if args.partitions and args.only == "plans":
        raise argparse.ArgumentError(None, "--partitions times fusions, which --only plans leaves out")
    usual = ["fused", "unfused", os.environ.get("SHAPEWISE_POLICY") or "default"]
    record = measuring.record(args, ["default", *(args.policy or usual)])
    contests, is_complete = sweep(args, args.policy or usual)

    def text(form: str) -> str:
        if form == "json":
            found = (sweep_tables.partitions_json if args.partitions else sweep_tables.as_json)(contests)
            return json.dumps({"record": record} | found, indent=1) + "\n"
        if form == "csv":
            return sweep_tables.as_csv(contests)
        print_tables(file := io.StringIO())
        return file.getvalue()

    def print_tables(file: IO[str] | None = None) -> None:
        sweep_tables.print_tables(contests, args.plans, file)
        if args.partitions:
            sweep_tables.print_model_errors(contests, file)

    # Neither a closed pipe nor a full disk may lose what took minutes to measure.
    try:
        if args.output:
            write_atomically(args.output, text(args.format or args.output.suffix[1:].lower()))
        if args.plot:
            plot.draw(contests, args.plot, as_curves=not args.grid and any(c.axes for c in contests))
    finally:
        if args.format and not args.output:
            sys.stdout.write(text(args.format))
        else:
            print_tables()
    return 0 if is_complete else 1
