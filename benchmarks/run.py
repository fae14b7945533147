"""Measure shapewise against its peers, its machine and its promises.

Prints Markdown, and exits with status 1 if a target is missed.
"""

import argparse
import sys
from collections import defaultdict
from statistics import geometric_mean, median

import floor
import limits
from fresh import first_call, in_fresh_process
from race import race, workers
from workloads import MEAN_TARGET, NEIGHBOURS, SUITE, Workload

from shapewise.machine.host import available_cores

SUITES = {"suite": SUITE, "neighbours": NEIGHBOURS}
_COLUMNS = "Workload | Ratio | Target | Fastest peer | ms | Of floor | Over 1 thread | Peak MB | Compile, s"


def _share_of_floor(work: Workload, seconds: float, threads: int) -> tuple[float, str]:
    flops, size = work.work()
    least, bound = max(
        (flops / floor.peak_flops(threads), "FMA"), (size / floor.bandwidth(size, threads), "memory")
    )
    return least / seconds, bound


def compare(suite: dict[str, tuple[Workload, float]], threads: int, runs: int) -> dict[str, float]:
    """Prints a row for each workload, from its median run, and returns the ratios."""
    rows = defaultdict(list)
    with workers(threads) as entrants:
        for name, (work, _) in list(suite.items()) * runs:
            times = race(work, entrants)
            if "shapewise" not in times or len(times) < 3:
                sys.exit(f"{name}: shapewise, or every peer, gave no right answer")
            ours, alone = times.pop("shapewise"), times.pop("alone")
            peer = min(times, key=times.__getitem__)
            rows[name].append(
                (times[peer] / ours, peer, ours, alone / ours, *_share_of_floor(work, ours, threads))
            )
            print(f"{name} {rows[name][-1][0]:.2f}", file=sys.stderr)
    print(f"| {_COLUMNS} |\n|{'---|' * (_COLUMNS.count('|') + 1)}")
    ratios = {}
    for name, (work, target) in suite.items():
        _, peer, ours, scaling, share, bound = sorted(rows[name])[runs // 2]
        ratios[name] = ratio = median(row[0] for row in rows[name])
        compile_seconds, peak = in_fresh_process(first_call, work, threads)
        print(
            f"| {name} | {ratio:.2f}{' (short)' * (ratio < target)} | {target} | {peer} | {ours * 1e3:.3g} "
            f"| {share:.0%} of {bound} | {scaling:.2f} | {peak / 1e6:.2f} | {compile_seconds:.2f} |"
        )
    print(f"\nGeometric mean: {geometric_mean(ratios.values()):.2f}\n", flush=True)
    return ratios


def main() -> int:
    names = [*SUITES, *limits.SECTIONS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"of {', '.join(names)} (default: all)"
    )
    parser.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="workloads to time")
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--chart", metavar="PNG", help="draw the suite's ratios")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(names):
        parser.error(f"unknown section {unknown.pop()!r}")

    print(f"FMA peak: {floor.peak_flops(args.threads) / 1e9:.0f} GFLOP/s on {args.threads} threads\n")
    all_hold = True
    for section in args.sections or names:
        if section in limits.SECTIONS:
            for finding in limits.SECTIONS[section](args.threads):
                bound = f"at {'most' if finding.is_ceiling else 'least'} {finding.limit:g}"
                print(
                    f"| {finding.what} | {finding.value:.3g}{' (short)' * (not finding.holds)} | {bound} |",
                    flush=True,
                )
                all_hold &= finding.holds
        elif suite := {
            name: row for name, row in SUITES[section].items() if name.startswith(tuple(args.only))
        }:
            ratios, targets = (
                compare(suite, args.threads, args.runs),
                {name: row[1] for name, row in suite.items()},
            )
            all_hold &= all(ratios[name] >= targets[name] for name in suite)
            if suite == SUITE:
                all_hold &= geometric_mean(ratios.values()) >= MEAN_TARGET
            if args.chart and section == "suite":
                import chart

                chart.draw(ratios, args.chart)
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
