"""`shapewise tune`"""

import argparse
import warnings
from pathlib import Path

from shapewise.cli import measuring
from shapewise.dialects.errors import ShapewiseError
from shapewise.lab import report
from shapewise.lab.results import PlanResult
from shapewise.machine.target import find_target
from shapewise.passes.planning.table import Table, read_table
from shapewise.storage.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    measuring.add_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="TABLE.json",
        help="the table to write, or to add to",
    )


def _table_so_far(path: Path) -> Table:
    fresh = Table.for_this_machine(find_target())
    if not path.is_file() or not path.stat().st_size:
        return fresh
    try:
        table = read_table(str(path))
    except ShapewiseError as error:
        raise ShapewiseError(f"{error.message}; remove it, or name another file", error.location) from None
    if table.machine != fresh.machine:
        warnings.warn(f"{path} was tuned on another CPU, {table.machine}, so it is replaced", stacklevel=1)
        return fresh
    return table


def run(args: argparse.Namespace) -> int:
    if args.output.suffix != ".json":
        raise ShapewiseError(f"--policy knows a table by its suffix, so {args.output} must end in .json")
    measuring.check_writable(args.output)
    _table_so_far(args.output)  # fail before measuring
    results, complete = measuring.measure(args, {"default": "default"}, every_use=True)
    if not complete:
        raise ShapewiseError(f"{args.output} was not written, because some problems could not be measured")
    table = _table_so_far(args.output)  # afresh, since another tune may have added to it meanwhile
    for result in results:
        if isinstance(result, PlanResult):
            table.plans[result.problem.key] = result.problem, result.best
        else:
            table.answers |= {fusion.key: (fusion, fuse) for fusion, fuse in result.best.answers}
    write_atomically(args.output, table.text())
    report.print_tables(results, report.plain_console())
    print(f"\nSaved the best choices. Use them with --policy {args.output}")
    return 0
