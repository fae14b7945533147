"""A sweep's results as a table for people, or as CSV or JSON for programs."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import IO, Any, NamedTuple

import numpy as np
from rich.text import Text

from shapewise.dialects.errors import printable
from shapewise.dialects.plan import Plan
from shapewise.lab.sweep import Contest
from shapewise.lab.terminal import Cell, duration, print_table, say
from shapewise.lab.timing import EQUAL, Ratio
from shapewise.machine.host import host_cpu_name
from shapewise.machine.target import find_target

_NOTICEABLE, _BAD = 1.05, 1.25
_LEAST_SECONDS = 1e-9  # what an estimate of 0 or less counts as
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


class ModelError(NamedTuple):
    """How far a cost model is from the times of partitions. Each subject counts alike."""

    error: float
    """The geometric mean of the factors by which it is off."""
    error_in_ratios: float
    """The same once it is scaled to each subject, which changes none of its decisions."""
    regret: float
    """Of the partition that it estimates lowest, in geometric mean."""


def model_errors(contests: Sequence[Contest]) -> dict[str, ModelError]:
    """Of the built-in cost model, and of each policy that has its own."""
    found = defaultdict(list)
    for contest in contests:
        estimates = [{"default": c.fields["estimate"]} | c.fields["estimates"] for c in contest.choices]
        for name in estimates[0]:
            own = np.array([each[name] for each in estimates])
            logs = np.log(np.maximum(own, _LEAST_SECONDS) / [*map(contest.seconds, contest.choices)])
            regret = contest.slowdown(contest.choices[int(own.argmin())]).value
            found[name].append((abs(logs).mean(), abs(logs - np.median(logs)).mean(), np.log(regret)))
    return {name: ModelError(*np.exp(np.mean(logs, axis=0)).tolist()) for name, logs in found.items()}


def print_model_errors(contests: Sequence[Contest], file: IO[str] | None = None) -> None:
    timed, seen = sum(len(c.choices) for c in contests), sum(c.legal_choices for c in contests)
    say(
        "",
        f"The factors by which estimates are off, on {timed:,} partitions timed of {seen:,} seen",
        "",
        file=file,
    )
    rows = [[name, *(f"{x:.2f}" for x in errors)] for name, errors in model_errors(contests).items()]
    print_table(["cost model of", "error", "error in ratios", "regret of its lowest"], rows, (0,), file)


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
            estimate = duration(choice.fields["estimate"])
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
                row = {"op": problem.op, "flops": problem.flops, "bytes": problem.bytes} | choice.fields[
                    "plan"
                ]
            else:
                row |= {count: choice.fields[count] for count in ("flops", "bytes")}
            times = choice.fields["estimate"], contest.seconds(choice), *contest.slowdown(choice)
            row |= zip(
                ("estimate", "seconds", "over_best", "over_best_low", "over_best_high"),
                (f"{t:.6g}" for t in times),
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
        | {"times": contest.timings[choice].times}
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


def as_json(contests: Sequence[Contest]) -> dict[str, Any]:
    summary = {
        name: _with_interval("geometric_mean", mean) | _with_interval("worst", worst) | {"worst_at": at}
        for name, (mean, worst, at) in regrets(contests).items()
    }
    target = find_target()
    found = {"cpu": host_cpu_name(), "target": target.name, "cores": target.cores, "regret": summary}
    found["results"] = [_contest_json(contest) for contest in contests if contest.problem]
    found["fusions"] = [_contest_json(contest) for contest in contests if not contest.problem]
    return found


def partitions_json(contests: Sequence[Contest]) -> dict[str, Any]:
    summary, partitions, subjects = regrets(contests), [], []
    for contest in contests:
        for choice in _contest_json(contest)["choices"]:
            partitions.append({"subject": contest.name} | {k: v for k, v in choice.items() if k != "answers"})
        each = {name: contest.regret(name) for name in summary}
        subjects.append({"subject": contest.name, "seen": contest.legal_choices, **_regrets_json(each)})
    return {
        **_regrets_json({name: regret.geometric_mean for name, regret in summary.items()}),
        "worst_regret": {name: regret.worst.value for name, regret in summary.items()},
        "cost_models": {name: errors._asdict() for name, errors in model_errors(contests).items()},
        "subjects": subjects,
        "partitions": partitions,
    }


def _regrets_json(ratios: dict[str, Ratio]) -> dict[str, Any]:
    return {
        "regret": {name: ratio.value for name, ratio in ratios.items()},
        "regret_interval": {name: ratio[1:] for name, ratio in ratios.items()},
    }
