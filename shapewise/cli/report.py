"""`shapewise report`"""

import argparse
import time
from importlib.util import find_spec
from itertools import count
from pathlib import Path

from shapewise.cli import measuring, options, subjects
from shapewise.dialects.errors import ShapewiseError
from shapewise.lab import report
from shapewise.lab.bench import Bench
from shapewise.lab.journal import Journal
from shapewise.lab.subjects import Subject
from shapewise.lab.terminal import say
from shapewise.storage.files import check_writable, write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subjects", nargs="+", metavar="SUBJECT", help=subjects.HELP)
    add("--policy", action="append", metavar="P", help="repeat it to see policies side by side")
    add("-o", "--output", type=Path, required=True, metavar="FILE.html", help="the page to write")
    budget = "measure no more decisions after so many seconds (default: 90)"
    add("--budget", type=options.seconds, default=90, metavar="S", help=budget)
    measuring.add_arguments(parser, 1, "each decision (default: 1)")


def run(args: argparse.Namespace) -> int:
    if not (find_spec("pygraphviz") and find_spec("jinja2")):
        raise ShapewiseError("report needs pygraphviz and jinja2: pip install 'shapewise[report]'")
    check_writable(args.output)
    policies = options.policies_by_name(args.policy, args.threads)
    start, (listed, is_read) = time.monotonic(), measuring.read_each(args)
    deadlines = (start + args.budget * number / len(listed) for number in count(1))

    def measure(subject: Subject, journal: Journal) -> list[report.Section]:
        bench = Bench(journal, args.threads, args.seconds, subjects.model_options(args))
        return [report.section(subject, policies, bench, next(deadlines))]

    sections, is_complete = measuring.measure_each(args, listed, measure)
    write_atomically(args.output, report.page(sections, measuring.machine(args)))
    say(f"wrote {args.output}")
    return 0 if is_read and is_complete else 1
