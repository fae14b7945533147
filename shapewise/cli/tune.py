"""`shapewise tune`"""

import argparse
from pathlib import Path

from shapewise.cli import measuring
from shapewise.dialects.errors import ShapewiseError
from shapewise.lab import report
from shapewise.machine.target import find_target
from shapewise.passes.planning.table import table_text
from shapewise.storage.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measuring.add_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="TABLE.json", help="the table to write"
    )


def run(args: argparse.Namespace) -> int:
    if args.output.suffix != ".json":
        raise ShapewiseError(f"--policy knows a table by its suffix, so {args.output} must end in .json")
    measuring.check_writable(args.output)
    results, complete = measuring.measure(args, {"default": "default"})
    if not complete:
        raise ShapewiseError(f"{args.output} was not written, because some problems could not be measured")
    write_atomically(
        args.output, table_text(((result.problem, result.best) for result in results), find_target())
    )
    report.print_tables(results, report.plain_console())
    print(f"\nSaved the best plans. Use them with --policy {args.output}")
    return 0
