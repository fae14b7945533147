"""Is the default policy within 5% of the better of `fused` and `unfused`, on layers of 1 to 2,048 rows?"""

import argparse
from pathlib import Path
from statistics import geometric_mean

from shapewise.lab.compiled import Compiled
from shapewise.lab.grids import grid_subjects
from shapewise.lab.subjects import Subject
from shapewise.lab.terminal import duration
from shapewise.lab.timing import compare

LAYERS = ("norm f32", "qkv f32", "gated_mlp f32", "gelu_mlp f32", "gated_mlp i4")
ROWS = (1, 8, 64, 512, 2048)
POLICIES = ("default", "fused", "unfused")
TARGET = 1.05

Times = dict[str, float]


def measure(subject: Subject, seconds: float) -> Times:
    """Each policy's time. The ratios to the default's are medians of paired rounds."""
    timings = compare({name: Compiled(subject, name).call() for name in POLICIES}, seconds)
    return {name: timings["default"].seconds / timing.speedup.value for name, timing in timings.items()}


def regret(times: Times) -> float:
    return times["default"] / min(times["fused"], times["unfused"])


def draw(results: dict[str, dict[int, Times]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    gains, regrets = figure.subplots(1, 2)
    for layer, by_rows in results.items():
        gains.plot(list(by_rows), [t["unfused"] / t["fused"] for t in by_rows.values()], "o-", label=layer)
        regrets.plot(list(by_rows), [regret(t) for t in by_rows.values()], "o-")
    gains.set(title="unfused time / fused time: above 1, fusing everything wins", yscale="log")
    low, high = gains.get_ylim()
    gains.set_yticks(
        ticks := [t for t in (0.5, 0.7, 0.9, 1, 1.2, 1.5, 2, 3, 5, 10) if low <= t <= high], map(str, ticks)
    )
    regrets.set(title="default's time / the better of the two")
    regrets.axhline(TARGET, color="gray", linestyle=":")
    for axes in (gains, regrets):
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlabel="rows")
        axes.set_xticks(ROWS, map(str, ROWS))
        axes.minorticks_off()
        axes.title.set_fontsize(10)
    figure.legend(loc="outside lower center", ncols=len(results), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=1, help="for each layer and size")
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    args = parser.parse_args()
    results: dict[str, dict[int, Times]] = {}
    print(f"{'layer':15}{'rows':>5}", *(f"{name:>9}" for name in POLICIES), "  regret")
    for layer in LAYERS:
        kind, weights = layer.split()
        for rows in ROWS:
            (subject,) = grid_subjects(
                "layer", f"kind={kind} weights={weights} rows={rows} width={args.width}".split()
            )
            times = results.setdefault(layer, {})[rows] = measure(subject, args.seconds)
            verdict = f"{regret(times):8.2f}" + "  MISSED" * (regret(times) > TARGET)
            print(f"{layer:15}{rows:5}", *(f"{duration(t):>9}" for t in times.values()), verdict, flush=True)
    each = [regret(times) for by_rows in results.values() for times in by_rows.values()]
    print(f"regret: {geometric_mean(each):.2f} in geometric mean, {max(each):.2f} at worst; target {TARGET}")
    if args.plot:
        draw(results, args.plot)
    return int(max(each) > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
