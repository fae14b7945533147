"""What `sweep` and `tune` share: their options, and measuring with a progress bar."""

import argparse
import hashlib
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import platformdirs
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from shapewise.cli import options, passes
from shapewise.dialects.errors import ShapewiseError
from shapewise.lab import grids
from shapewise.lab.cases import Case, file_cases, grid_cases, other_uses
from shapewise.lab.journal import Journal
from shapewise.lab.report import plain_console
from shapewise.lab.results import PlanResult, Result
from shapewise.lab.sweep import Sweep
from shapewise.lab.trial import Trial, TrialFailed
from shapewise.passes.planning.policies import load_policy


def _limit(word: str) -> int | None:
    return None if word == "all" else options.integer_in(1, 10_000)(word)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = "; ".join(f"{kind} ({', '.join(grids.axes_of(kind))})" for kind in grids.KINDS)
    add = parser.add_argument
    add("paths", nargs="*", type=Path, metavar="PATH", help="IR files, or folders of them")
    add(
        "--grid",
        nargs="+",
        action="append",
        default=[],
        metavar=("KIND", "AXIS=A,B"),
        help=f"one of: {kinds}",
    )
    options.add_shape_lists(parser)
    options.add_threads(parser)
    passes.add_arguments(parser)
    add(
        "--limit",
        type=_limit,
        default=12,
        metavar="N",
        help="candidates to time a problem, or 'all' (default: 12)",
    )
    add(
        "--seconds",
        type=options.seconds,
        default=1.0,
        metavar="S",
        help="how long to time each problem (default: 1)",
    )
    add("--only", choices=("plans", "fusions"), help="leave out the other kind of decision")
    add("--journal", type=Path, metavar="FILE", help="keep the times here, and reuse those that it holds")


def check_writable(path: Path) -> None:
    """Fail before the sweep rather than after it."""
    if path.is_dir() or not path.parent.is_dir():
        raise ShapewiseError(
            f"cannot write {path}: {'it is a folder' if path.is_dir() else 'no such folder'}"
        )


def _temporary_journal(cases: Sequence[Case]) -> Journal:
    """It lies in the compile cache, under a name that the same command will find again."""
    folder = Path(os.environ.get("SHAPEWISE_CACHE_DIR") or platformdirs.user_cache_dir("shapewise"))
    name = hashlib.sha256(ascii([case.name for case in cases]).encode()).hexdigest()[:16]
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return Journal(folder / f"sweep-{name}.jsonl")
    except (OSError, ShapewiseError) as error:
        warnings.warn(f"without --journal, this sweep cannot be resumed: {error}", stacklevel=1)
        return Journal(None)


def measure(
    args: argparse.Namespace, policies: Mapping[str, str | None], every_use: bool = False
) -> tuple[list[Result], bool]:
    """The results, and whether every problem could be measured."""
    if not args.paths and not args.grid:
        raise argparse.ArgumentError(
            None, "give IR files, a folder of them, or a grid such as: --grid attention length=16,64"
        )
    loaded = {name: load_policy(policy, args.threads) for name, policy in policies.items()}
    cases = file_cases(args.paths, options.shape_sets(args.shapes))
    cases += [use for case in cases if every_use for use in other_uses(case)]
    cases += [case for kind, *words in args.grid for case in grid_cases(kind, words)]
    stages = passes.chosen_passes(args)
    cases = [replace(c, module=passes.transformed(c.module, stages, threads=args.threads)) for c in cases]
    journal = Journal(args.journal) if args.journal else _temporary_journal(cases)
    console = plain_console(sys.stderr)
    try:
        results, complete = _measure(
            Sweep(loaded, journal, args.limit, args.seconds, args.only),
            cases,
            args.threads,
            console,
            every_use,
        )
    except KeyboardInterrupt:
        if journal.path:
            console.print(
                f"Run the same command again to resume: finished problems are kept in {journal.path}"
            )
        raise
    if complete and journal.path and not args.journal:
        journal.path.unlink(missing_ok=True)
    if not results:
        raise ShapewiseError("nothing was measured")
    return results, complete


def _subject(result: Result) -> object:
    return result.problem.key if isinstance(result, PlanResult) else result.picks


def _measure(
    sweep: Sweep, cases: Sequence[Case], threads: int | None, console: Console, each_once: bool
) -> tuple[list[Result], bool]:
    results: list[Result] = []
    complete = True
    columns = (
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # No thread redraws the bar: it would take a core from the kernel that is being timed.
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("", total=len(cases))
        for number, case in enumerate(cases, 1):
            if not console.is_terminal:
                console.print(f"[{number}/{len(cases)}] {case.name}")
            try:
                trial = Trial(case, threads)
                if not (problems := sweep.survey(trial)):
                    console.print(f"note: {case.name} leaves a policy nothing to choose")
                for problem in problems:
                    if each_once and _subject(problem) in map(_subject, results):
                        continue
                    results.append(
                        sweep.measure(
                            trial, problem, lambda text: bar.update(task, description=text, refresh=True)
                        )
                    )
            except TrialFailed as error:
                console.print(f"error: {case.name}: {error.message}")
                complete = False
            bar.advance(task)
    return results, complete
