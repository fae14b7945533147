"""`shapewise bench`"""

import argparse
import json
from collections.abc import Iterator, Sequence

from rich.text import Text

from shapewise.cli import measuring, options, subjects
from shapewise.lab.bench import Bench, Result, league
from shapewise.lab.journal import Journal
from shapewise.lab.subjects import Subject
from shapewise.lab.terminal import Cell, counted, duration, print_table, say
from shapewise.lab.timing import Ratio
from shapewise.machine.host import host_cpu_name, usable_threads

_SECONDS = 3
_COLOURS = {"faster": "green", "slower": "red", "no difference found": "dim"}
_INPUTS_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subjects", nargs="+", metavar="SUBJECT", help=f"{subjects.HELP}; a folder of IR files")
    add("--policy", action="append", metavar="P", help="repeat it to compare each with the first")
    add("--json", action="store_true", help="print JSON")
    measuring.add_arguments(parser, None, "each subject (default: 3)")


def run(args: argparse.Namespace) -> int:
    policies = options.policies_by_name(args.policy, args.threads)
    seconds = _SECONDS if args.seconds is None else args.seconds
    sizes: dict[str, str] = {}

    def measure(subject: Subject, journal: Journal) -> list[Result]:
        sizes[subject.source] = _sizes(subject, args)
        return Bench(journal, args.threads, seconds, subjects.model_options(args)).results(subject, policies)

    results, is_complete = measuring.measure_each(
        args, subjects.read(args, args.subjects, timed=True), measure
    )
    threads = usable_threads(args.threads)
    if args.json:
        facts = {"source": " ".join(args.subjects), "inputs": "; ".join(sizes.values())}
        found = {"cpu": host_cpu_name(), "threads": threads, "results": [r.as_json() for r in results]}
        standings = [
            {"policy": s.policy, "speedup": s.speedup.value, "speedup_interval": s.speedup[1:]}
            for s in league(results)
        ]
        print(json.dumps(facts | found | {"league": standings}, indent=1))
        return 0 if is_complete else 1
    what = "{}: {}".format(*sizes.popitem()) if len(sizes) == 1 else counted(len(sizes), "subject")
    say(f"{what}; {counted(threads, 'thread')} on {host_cpu_name()}", "")
    _print_results(results)
    if len(policies) > 1:
        say("", f"speedup: over {results[0].policy}, round by round, with its 95% interval.")
    if len(policies) > 1 and len(sizes) > 1:
        _print_league(results)
    return 0 if is_complete else 1


def _sizes(subject: Subject, args: argparse.Namespace) -> str:
    if subject.model:
        tokens = f"{args.prompt_tokens:,} prompt tokens, {args.new_tokens:,} new ones"
        return f"{subject.model.nbytes / 1e6:,.0f} MB of weights, {tokens}, {counted(args.batch, 'sequence')}"
    arrays = {a.name: subject.inputs[a.name] for a in subject.arguments if a.shape and not a.constant}
    shown = [f"{name} {'x'.join(map(str, array.shape))}" for name, array in arrays.items()]
    shown[_INPUTS_SHOWN:] = ["..."] if shown[_INPUTS_SHOWN:] else []
    return ", ".join([*shown, "cold weights"] if subject.model_bytes else shown)


def _speedup(ratio: Ratio) -> list[Cell]:
    return [Text(text, _COLOURS[ratio.verdict]) for text in (str(ratio), ratio.verdict)]


def _print_results(results: Sequence[Result]) -> None:
    short = measuring.short_names(result.source for result in results)

    def rows() -> Iterator[list[Cell]]:
        for result in results:
            timing, is_first = result.timing, result.policy == results[0].policy
            name = f"{short[result.source] if len(short) > 1 else ''} {result.phase}".strip()
            speed = (
                f"{result.tokens / timing.seconds:,.1f} tokens/s"
                if result.tokens
                else duration(timing.seconds)
            )
            figures = [f"{result.kernels:,}", speed, f"{timing.spread:.0%}", f"{timing.rounds:,}"]
            yield [
                name if is_first else "",
                result.policy,
                *figures,
                *([] if is_first else _speedup(timing.speedup)),
            ]

    start = 0 if len(short) > 1 or results[0].phase else 1
    headers = ["subject", "policy", "kernels", "median", "spread", "rounds", "speedup", ""]
    print_table(headers[start:], (row[start:] for row in rows()), words=(0, 1 - start, 7 - start))


def _print_league(results: Sequence[Result]) -> None:
    short, rows = measuring.short_names(result.source for result in results), []
    for standing in league(results):
        worst, where = standing.worst.timing.speedup.value, short[standing.worst.source]
        counts = [str(standing.verdicts.count(verdict)) for verdict in _COLOURS]
        figures = (
            ["1"]
            if standing.policy == results[0].policy
            else [_speedup(standing.speedup)[0], *counts, f"{worst:.2f} on {where} {standing.worst.phase}"]
        )
        rows.append([standing.policy, f"{standing.kernels:,}", *figures])
    say("", f"League table: the geometric mean of the speedups over {results[0].policy}", "")
    print_table(["policy", "kernels", "speedup", "faster", "slower", "unclear", "worst"], rows, words=(0, 6))
