"""A sweep's results as a table for people, or as CSV or JSON for programs."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import IO, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from shapewise.dialects.plan import Plan
from shapewise.lab.fusing import Fusing
from shapewise.lab.results import FusionResult, PlanResult, Result, regrets
from shapewise.lab.units import duration
from shapewise.machine.host import host_cpu_name
from shapewise.machine.target import Target

_NOTICEABLE, _BAD = 1.05, 1.25


def brief(plan: Plan | Fusing) -> str:
    """The choices that matter most, such as `fused x2` on two threads."""
    if isinstance(plan, Fusing):
        return str(plan)
    kind = f"align {plan.align_rows}" if plan.align_rows > 1 else "fused" if plan.fused else "unfused"
    return f"{kind} x{plan.threads}"


def plain_console(stream: IO[str] | None = None) -> Console:
    """Names are printed as they are, never as markup, and lines wrap only on a terminal."""
    console = Console(file=stream, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def new_table(*headers: str, words: Sequence[int]) -> Table:
    """On a narrow terminal, only the columns of `words` wrap. The others hold numbers."""
    columns = (
        Column(header, overflow="fold") if number in words else Column(header, justify="right", no_wrap=True)
        for number, header in enumerate(headers)
    )
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)


def _ratio(ratio: float) -> Text:
    return Text(f"{ratio:.2f}", "red" if ratio > _BAD else "yellow" if ratio > _NOTICEABLE else "")


def _timed(result: Result) -> list[tuple[Any, float | None]]:
    """Each choice with its estimate, fastest first."""
    if isinstance(result, PlanResult):
        return [(candidate.plan, candidate.estimate) for candidate in result.timed]
    return [(choice, None) for choice in sorted(result.seconds, key=result.seconds.__getitem__)]


def _spelled_out(fusing: Fusing) -> str:
    declined = [f"{fusion.kind} of {' '.join(fusion.ops)}" for fusion, fuse in fusing.answers if not fuse]
    return f"fuse all but: {'; '.join(declined)}" if declined and fusing.fused else str(fusing)


def print_tables(results: Sequence[Result], console: Console, every_plan: bool = False) -> None:
    for result in results if every_plan else ():
        plans = new_table(result.name, "time", "over best", "estimate", "chosen by", words=(0, 4))
        for choice, estimate in _timed(result):
            times = duration(result.seconds[choice]), _ratio(result.slowdown(choice))
            text = _spelled_out(choice) if isinstance(choice, Fusing) else str(choice)
            plans.add_row(
                text, *times, duration(estimate) if estimate else "-", ", ".join(result.chosen_by(choice))
            )
        console.print(plans, "")

    summary = regrets(results)
    problems = new_table("problem", "best plan", "time", "fusing", *summary, words=(0, 1))
    for result in results:
        gain = f"{result.fusion_gain:.2f}" if result.fusion_gain else "-"
        best = brief(result.best), duration(result.seconds[result.best])
        problems.add_row(result.name, *best, gain, *(_ratio(result.regret(policy)) for policy in summary))
    console.print(problems)
    legend = "x2: on two threads. fusing: the best unfused time over the best fused one.\n"
    console.print(f"\n{legend}Under each policy, its regret: its time over the best plan's.\n", style="dim")

    policies = new_table("regret of", "geometric mean", "worst", "at", words=(0, 3))
    for policy, regret in summary.items():
        policies.add_row(policy, _ratio(regret.geometric_mean), _ratio(regret.worst), regret.worst_at)
    console.print(policies)


def as_table(results: Sequence[Result], every_plan: bool) -> str:
    text = io.StringIO()
    print_tables(results, plain_console(text), every_plan)
    return text.getvalue()


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from taking a name for a formula."""
    return f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(tuple("\t\r\n")) else cell


def as_csv(results: Sequence[Result]) -> str:
    """One row for each plan that was timed."""
    text = io.StringIO()
    plan_fields = [field.name for field in fields(Plan)]
    columns = ["name", "op", "flops", "bytes", *plan_fields, "estimate", "seconds", "over_best", "chosen_by"]
    has_fusions = any(isinstance(result, FusionResult) for result in results)
    writer = csv.DictWriter(text, columns + ["fusions"] * has_fusions)
    writer.writeheader()
    for result in results:
        for choice, estimate in _timed(result):
            if isinstance(result, PlanResult):
                row = {"op": result.problem.op, "flops": result.problem.flops, "bytes": result.problem.bytes}
                row |= choice.as_dict() | {"estimate": f"{estimate:.6g}"}
            else:
                row = {"op": "fusions", "fused": choice.fused, "fusions": _spelled_out(choice)}
            row |= {"seconds": f"{result.seconds[choice]:.6g}", "over_best": f"{result.slowdown(choice):.6g}"}
            names = {"name": result.name, "chosen_by": ";".join(result.chosen_by(choice))}
            writer.writerow(row | {column: _as_text(name) for column, name in names.items()})
    return text.getvalue()


def _fusions_json(result: FusionResult) -> dict[str, Any]:
    choices = [
        {
            "choice": str(fusing),
            "answers": [asdict(fusion) | {"fuse": fuse} for fusion, fuse in fusing.answers],
            "seconds": result.seconds[fusing],
            "chosen_by": result.chosen_by(fusing),
        }
        for fusing, _ in _timed(result)
    ]
    policies = {
        name: {"choice": str(pick), "regret": result.regret(name)} for name, pick in result.picks.items()
    }
    return {"name": result.name, "gain": result.fusion_gain, "choices": choices, "policies": policies}


def as_json(results: Sequence[Result], target: Target) -> str:
    problems = [
        {
            "name": result.name,
            "problem": {
                **asdict(result.problem),
                "flops": result.problem.flops,
                "bytes": result.problem.bytes,
            },
            "legal_candidates": len(result.candidates),
            "candidates": [
                {"plan": c.plan.as_dict(), "estimate": c.estimate, "seconds": result.seconds[c.plan]}
                for c in result.timed
            ],
            "policies": {
                policy: {"plan": plan.as_dict(), "regret": result.regret(policy)}
                for policy, plan in result.picks.items()
            },
        }
        for result in results
        if isinstance(result, PlanResult)
    ]
    fusions = [_fusions_json(result) for result in results if isinstance(result, FusionResult)]
    summary = {policy: asdict(regret) for policy, regret in regrets(results).items()}
    machine = {"cpu": host_cpu_name(), "target": target.name, "cores": target.cores}
    return (
        json.dumps({**machine, "regret": summary, "results": problems, "fusions": fusions}, indent=1) + "\n"
    )
