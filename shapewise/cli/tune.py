"""`shapewise tune`"""

import argparse
from pathlib import Path

from shapewise.cli.sweep import add_sweeping, sweep
from shapewise.dialects.errors import ShapewiseError
from shapewise.lab.sweep_tables import print_tables
from shapewise.lab.terminal import say
from shapewise.machine.target import find_target
from shapewise.passes.planning.table import Table, read_table
from shapewise.storage.files import check_writable, write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sweeping(parser)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="TABLE.json", help="to make or add to"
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
        raise ShapewiseError(
            f"{path} was tuned on another CPU, {table.machine}; remove it, or name another file"
        )
    return table


def run(args: argparse.Namespace) -> int:
    if args.output.suffix != ".json":
        raise ShapewiseError(f"--policy knows a table by its suffix, so {args.output} must end in .json")
    check_writable(args.output)
    _table_so_far(args.output)  # fail before measuring
    contests, is_complete = sweep(args, [], for_table=True)
    if not is_complete:
        raise ShapewiseError(f"{args.output} was not written, because some problems could not be measured")
    table = _table_so_far(args.output)  # afresh, since another tune may have added to it meanwhile
    for contest in contests:
        table.plans |= {problem.key: (problem, plan) for problem, plan in contest.winner.plans}
        for fusion, fused in contest.winner.answers:
            table.add_answer(fusion, fused)
    write_atomically(args.output, table.text())
    print_tables(contests)
    beaten = sum(contest.winner != contest.choices[0] for contest in contests)
    say("", f"The default was clearly beaten in {beaten} of {len(contests)}, and is kept in the others.")
    say(f"Use the table with --policy {args.output}")
    return 0
