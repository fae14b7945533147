"""`shapewise bench`"""

import argparse
import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from rich.filesize import decimal
from rich.text import Text

from shapewise.cli import measuring, options, subjects
from shapewise.dialects.errors import printable
from shapewise.lab import plot
from shapewise.lab.bench import Bench, Result, Worth, by_estimate, league
from shapewise.lab.compiled import Compiled
from shapewise.lab.journal import Journal
from shapewise.lab.outline import Outline, short_place
from shapewise.lab.subjects import Subject
from shapewise.lab.terminal import Cell, counted, duration, print_table, say
from shapewise.lab.timing import Ratio
from shapewise.machine.host import host_cpu_name, usable_threads

_SECONDS, _ABLATION_SECONDS = 3, 1
_COLOURS = {"faster": "green", "slower": "red", "no difference found": "dim"}
_INPUTS_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subjects", nargs="+", metavar="SUBJECT", help=f"{subjects.HELP}; a folder of IR files")
    add("--policy", action="append", metavar="P", help="repeat it to compare each with the first")
    add("--ablate", action="store_true", help="time each fusion decision with that one answer changed")
    add("--limit", type=options.limit, metavar="N", help="ablate only the N with the most at stake")
    add("--plot", type=Path, metavar="FILE", help="draw the speedups as curves over sizes (.png, .svg, .pdf)")
    add("--json", action="store_true", help="print JSON")
    measuring.add_arguments(parser, None, "each subject (default: 3), and each decision (default: 1)")


def run(args: argparse.Namespace) -> int:
    if args.plot:
        plot.check_plottable(args.plot)
    policies = options.policies_by_name(args.policy, args.threads)
    seconds = args.seconds if args.seconds is not None else _ABLATION_SECONDS if args.ablate else _SECONDS
    sizes, worths, points = dict[str, str](), list[Worth](), list[plot.Point]()

    def measure(subject: Subject, journal: Journal) -> list[Result]:
        sizes[subject.source] = _sizes(subject, args)
        bench = Bench(journal, args.threads, seconds, subjects.model_options(args))
        for name in policies if args.ablate else []:
            outline = Outline(Compiled(subject, policies[name], args.threads))
            worths.extend(bench.worth(name, outline, each) for each in by_estimate(outline)[: args.limit])
        results = bench.results(subject, policies)
        points.extend(plot.Point(subject.name, subject.axes, r.policy, r.timing.speedup) for r in results)
        return results

    record = measuring.record(args, args.policy)
    listed, all_read = measuring.read_each(args)
    results, all_measured = measuring.measure_each(args, listed, measure)
    if args.json:
        found = {
            **{"source": " ".join(args.subjects), "inputs": "; ".join(sizes.values())},
            **{"cpu": host_cpu_name(), "threads": usable_threads(args.threads)},
            "record": record,
            "results": [result.as_json() for result in results],
            "league": [standing.as_json() for standing in league(results)],
            "decisions": [worth.as_json() for worth in worths],
        }
        print(json.dumps(found, indent=1))
    else:
        _print_tables(args, results, worths, sizes)
    if args.plot:
        plot.draw_curves(points, f"speedup over {results[0].policy}", args.plot)
    return 0 if all_read and all_measured else 1


def _print_tables(
    args: argparse.Namespace, results: Sequence[Result], worths: Sequence[Worth], sizes: dict[str, str]
) -> None:
    policies = {result.policy for result in results}
    what = "{}: {}".format(*next(iter(sizes.items()))) if len(sizes) == 1 else counted(len(sizes), "subject")
    say(f"{what}; {measuring.machine(args)}", "")
    _print_results(results)
    if len(policies) > 1:
        say("", f"speedup: over {results[0].policy}, round by round, with its 95% interval.")
    if args.ablate:
        _print_worths(worths)
    if len(policies) > 1 and len(sizes) > 1:
        _print_league(results)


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
    short, rows = measuring.short_names(result.source for result in results), list[list[Cell]]()
    for source, phase, policy, kernels, tokens, timing, peak_bytes, _ in results:
        is_first, title = (
            policy == results[0].policy,
            f"{short[source] if len(short) > 1 else ''} {phase}".strip(),
        )
        if title and is_first:
            rows.append([Text(printable(title), "bold")])
        speed = f"{tokens / timing.seconds:,.1f} tokens/s" if tokens else duration(timing.seconds)
        rows.append(
            [
                f"  {policy}" if title else policy,
                f"{kernels:,}",
                decimal(peak_bytes),
                speed,
                f"{timing.spread:.0%}",
            ]
        )
        rows[-1] += [] if is_first else _speedup(timing.speedup)
    print_table(["policy", "kernels", "temporaries", "median", "spread", "speedup", ""], rows, words=(0, 6))


def _print_worths(worths: Sequence[Worth]) -> None:
    for (subject, policy), own in groupby(worths, lambda worth: (worth.subject, worth.policy)):
        rows = []
        for _, _, decision, place, _, timing in sorted(
            own, key=lambda worth: worth.timing.speedup, reverse=True
        ):
            fusion = f"{decision.kind} of {', '.join(decision.ops)}"
            rows.append([*_speedup(timing.speedup), decision.status, fusion, short_place(place)])
        say("", f"The decisions of {policy} in {subject}", "")
        print_table(["worth", "", "answer", "fusion", "place"], rows, words=range(1, 5))
    legend = "worth: the time with that one answer changed, over the time as it is."
    say("", legend if worths else "There is no legal fusion to decide.")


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
