"""A sweep's results as a table for people, or as CSV or JSON for programs."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import IO, Any, NamedTuple

from rich.text import Text

from shapewise.dialects.errors import printable
from shapewise.dialects.plan import Plan
from shapewise.lab.sweep import Contest
from shapewise.lab.terminal import Cell, duration, print_table, say
from shapewise.lab.timing import EQUAL, Ratio
from shapewise.machine.host import host_cpu_name
from shapewise.machine.target import find_target

_NOTICEABLE, _BAD = 1.05, 1.25
_LEGEND = (
    "x2: on two threads. fusing: the best unfused time over the best fused one.",
    "Under each policy, its regret: its time over the best plan's.",
    "±: the wider side of the 95% interval.",
)


class Regret(NamedTuple):
    """A policy's time over the best choice's, across a sweep."""

    geometric_mean: Ratio
    worst: Ratio
    worst_at: str


def regrets(contests: Sequence[Contest]) -> dict[str, Regret]:
    summary = {}
    for policy in contests[0].picks:
        each = [contest.regret(policy) for contest in contests]
        worst_at = contests[each.index(max(each))].name
        summary[policy] = Regret(Ratio.mean_of(each), max(each), worst_at)
    return summary


def _regret_cell(ratio: Ratio) -> Text:
    colour = "red" if ratio.value > _BAD else "yellow" if ratio.value > _NOTICEABLE else ""
    return Text("1.00") if ratio == EQUAL else Text(ratio.brief, colour if ratio.is_clear else "dim")


def print_tables(
    contests: Sequence[Contest], every_choice: bool = False, file: IO[str] | None = None
) -> None:
    rows: list[list[Cell]]
    for contest in contests if every_choice else []:
        rows = []
        for choice in contest.ranking:
            estimate = duration(choice.fields["estimate"]) if "estimate" in choice.fields else "-"
            times = duration(contest.seconds(choice)), _regret_cell(contest.slowdown(choice)), estimate
            rows.append([choice.text, *times, ", ".join(contest.chosen_by(choice))])
        print_table([contest.name, "time", "over best", "estimate", "chosen by"], rows, (0, 4), file)
        say("", file=file)

    summary, rows = regrets(contests), []
    for contest in contests:
        best = (
            contest.front[0]
            if len(contest.front) == 1
            else f"no difference found: {'; '.join(contest.front)}"
        )
        time, gain = duration(contest.seconds(contest.ranking[0])), contest.fusion_gain
        rows.append(
            [
                contest.name,
                best,
                time,
                gain.brief if gain else "-",
                *(_regret_cell(contest.regret(name)) for name in summary),
            ]
        )
    print_table(["problem", "best plan", "time", "fusing", *summary], rows, (0, 1), file)
    say("", *_LEGEND, "", file=file)
    rows = [
        [name, _regret_cell(mean), _regret_cell(worst), at] for name, (mean, worst, at) in summary.items()
    ]
    print_table(["regret of", "geometric mean", "worst", "at"], rows, (0, 3), file)


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from taking a name for a formula."""
    return f"'{printable(cell)}" if cell.lstrip().startswith(tuple("=+-@")) else printable(cell)


def as_csv(contests: Sequence[Contest]) -> str:
    """One row for each choice that was timed."""
    columns = ["name", "op", "flops", "bytes", *(field.name for field in fields(Plan)), "estimate"]
    columns += ["seconds", "over_best", "chosen_by", "fusions", "over_best_low", "over_best_high"]
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    for contest in contests:
        for choice in contest.ranking:
            row: dict[str, Any] = {"op": "fusions", "fused": choice.fused, "fusions": choice.text}
            if problem := contest.problem:
                row = {"op": problem.op, "flops": problem.flops, "bytes": problem.bytes}
                row |= choice.fields["plan"] | {"estimate": f"{choice.fields['estimate']:.6g}"}
            times = contest.seconds(choice), *contest.slowdown(choice)
            row |= zip(
                ("seconds", "over_best", "over_best_low", "over_best_high"), (f"{t:.6g}" for t in times)
            )
            chosen_by = ";".join(contest.chosen_by(choice))
            writer.writerow(row | {"name": _as_text(contest.name), "chosen_by": _as_text(chosen_by)})
    return text.getvalue()


def _with_interval(name: str, ratio: Ratio | None) -> dict[str, Any]:
    return {name: ratio and ratio.value, f"{name}_interval": ratio and ratio[1:]}


def _contest_json(contest: Contest) -> dict[str, Any]:
    choices = [
        {**choice.fields, "seconds": contest.seconds(choice), "chosen_by": contest.chosen_by(choice)}
        | _with_interval("speedup", contest.timings[choice].speedup)
        for choice in contest.ranking
    ]
    policies = {
        name: dict([next(iter(pick.fields.items()))]) | _with_interval("regret", contest.regret(name))
        for name, pick in contest.picks.items()
    }
    found = {"name": contest.name, **_with_interval("gain", contest.fusion_gain), "policies": policies}
    if not (problem := contest.problem):
        return found | {"choices": choices}
    described = {**asdict(problem), "flops": problem.flops, "bytes": problem.bytes}
    return found | {"problem": described, "legal_candidates": contest.legal_choices, "candidates": choices}


def as_json(contests: Sequence[Contest]) -> str:
    summary = {
        name: _with_interval("geometric_mean", mean) | _with_interval("worst", worst) | {"worst_at": at}
        for name, (mean, worst, at) in regrets(contests).items()
    }
    target = find_target()
    found = {"cpu": host_cpu_name(), "target": target.name, "cores": target.cores, "regret": summary}
    found["results"] = [_contest_json(contest) for contest in contests if contest.problem]
    found["fusions"] = [_contest_json(contest) for contest in contests if not contest.problem]
    return json.dumps(found, indent=1) + "\n"
