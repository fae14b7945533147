"""Pictures of where fusing wins and where each policy errs: a heat map of a grid, or curves over sizes."""

import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shapewise.dialects.errors import ShapewiseError, printable
from shapewise.lab.sweep import Contest
from shapewise.lab.sweep_tables import regrets
from shapewise.lab.timing import Ratio
from shapewise.storage.files import check_writable, write_atomically

_SUFFIXES = (".png", ".svg", ".pdf")
_CELL_WIDTH, _CELL_HEIGHT = 0.95, 0.42  # inches
_MAX_PIXELS = 30_000
_LEGEND = "gain: best unfused time / best fused time.  regret: chosen / best time.  x2: on two threads"
_UNCLEAR = "~: no difference found"

Cells = dict[tuple[str, str], Contest]


class Point(NamedTuple):
    subject: str
    sizes: Mapping[str, str]
    """By argument, such as {"x": "64x256"}. They stand in the subject's name too."""
    curve: str
    ratio: Ratio


def check_plottable(path: Path) -> None:
    """Fail before the sweep rather than after it."""
    check_writable(path)
    if path.suffix.lower() not in _SUFFIXES:
        raise ShapewiseError(f"cannot draw {path}: the name must end in {', '.join(_SUFFIXES)}")
    if not find_spec("matplotlib"):
        raise ShapewiseError("--plot needs matplotlib: pip install 'shapewise[plot]'")


def _arrange(contests: Sequence[Contest]) -> tuple[Cells, str]:
    """Each contest by row and column, and the columns' title. One grid's last varying axis runs across."""
    varying = [axis for axis in contests[0].axes if len({contest.axes.get(axis) for contest in contests}) > 1]
    places = {tuple(contest.axes.items()) for contest in contests}
    if varying and len({tuple(contest.axes) for contest in contests}) == 1 and len(places) == len(contests):
        *down, across = varying
        cells = {(" ".join(f"{a}={c.axes[a]}" for a in down), c.axes[across]): c for c in contests}
        return cells, across
    return {(contest.name, ""): contest for contest in contests}, ""


def _panel(
    axes: Any, cells: Cells, cell: Callable[[Contest], tuple[Ratio | None, str]], colours: str, low: float
) -> None:
    """A heat map of ratios, whose colours span `low` to 2 on a log scale."""
    rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*cells))
    shades = np.full((len(rows), len(columns)), np.nan)
    for (row, column), contest in cells.items():
        ratio, text = cell(contest)
        y, x = rows.index(row), columns.index(column)
        shades[y, x] = np.log2(ratio.value) if ratio and ratio.is_clear else 0
        if ratio:
            text = f"{'~' if ratio.low < 1 < ratio.high else ''}{ratio.value:.2f}\n{text}"
        ink = "white" if abs(shades[y, x]) > 0.65 else "black"
        axes.text(x, y, text, ha="center", va="center", fontsize=8, color=ink)
    edges = (np.arange(len(labels) + 1) - 0.5 for labels in (columns, rows))
    axes.pcolormesh(*edges, shades, cmap=colours, vmin=np.log2(low), vmax=1, edgecolors="white", linewidth=1)
    axes.set_xticks(range(len(columns)), columns)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(length=0, labelsize=9)
    axes.spines[:].set_visible(False)


def _gain_cell(contest: Contest) -> tuple[Ratio | None, str]:
    return contest.fusion_gain, contest.front[0] if len(contest.front) == 1 else "~"


def _regret_cell(policy: str, contest: Contest) -> tuple[Ratio | None, str]:
    return contest.regret(policy), contest.picks[policy].brief


@contextmanager
def _figure(width: float, height: float, path: Path) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    # Names are text, even with a $ in them.
    with matplotlib.rc_context({"text.parse_math": False}):
        yield (figure := Figure(figsize=(width, height), layout="constrained"))
        picture, dpi = io.BytesIO(), min(110, _MAX_PIXELS / max(width, height))
        figure.savefig(picture, format=path.suffix[1:].lower(), dpi=dpi)
    write_atomically(path, picture.getvalue())


def draw_curves(points: Sequence[Point], measure: str, path: Path) -> None:
    """A panel for each subject, with its sizes from the smallest on, and each interval as a bar."""
    panels: dict[str, dict[str, dict[str, Ratio]]] = {}
    for subject, sizes, curve, ratio in sorted(points, key=_elements):
        title = subject.replace("".join(f" {name}={shape}" for name, shape in sizes.items()), "")
        label = "\n".join(map("=".join, sizes.items()))
        panels.setdefault(printable(title), {}).setdefault(printable(curve), {})[printable(label)] = ratio
    across, down = min(3, len(panels)), -(-len(panels) // 3)
    with _figure(5 * across, 3.6 * down, path) as figure:
        for number, (title, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(down, across, number, title=title, ylabel=measure)
            bars = []
            for ratios in curves.values():
                value, low, high = np.array([*ratios.values()]).T
                bars.append(
                    axes.errorbar([*ratios], value, (value - low, high - value), marker="o", capsize=3)
                )
            axes.legend(bars, [*curves], fontsize=8)
            axes.tick_params(labelsize=8)


def _elements(point: Point) -> int:
    return sum(math.prod(map(int, shape.split("x"))) for shape in point.sizes.values())


def draw(contests: Sequence[Contest], path: Path, as_curves: bool = False) -> None:
    if as_curves:
        points = [Point(c.name, c.axes, policy, c.regret(policy)) for c in contests for policy in c.picks]
        return draw_curves(points, "regret", path)
    cells, across = _arrange(contests)
    panels = [
        ("Gain from fusing, and the best plan\nblue: fused wins; red: unfused wins", _gain_cell, "RdBu", 0.5)
    ]
    for policy, regret in regrets(contests).items():
        summary = f"geometric mean {regret.geometric_mean.value:.2f}, worst {regret.worst.value:.2f}"
        title = f"Regret of {policy}, and its choice\n{summary}"
        panels.append((title, partial(_regret_cell, policy), "Oranges", 1.0))
    rows, columns = (set(labels) for labels in zip(*cells))
    # Side by side while that stays readable, and else two to a line.
    per_line = len(panels) if len(columns) == 1 or len(panels) * len(columns) <= 12 else 2
    lines = -(-len(panels) // per_line)
    width = per_line * max(3.2, _CELL_WIDTH * len(columns)) + 0.08 * max(map(len, rows)) + 0.4
    height = lines * (_CELL_HEIGHT * len(rows) + 1.1)

    with _figure(width, height, path) as figure:
        for number, (title, cell, colours, low) in enumerate(panels):
            axes = figure.add_subplot(lines, per_line, number + 1)
            _panel(axes, cells, cell, colours, low)
            axes.set_title(title, fontsize=10)
            axes.set_xlabel(across)
            axes.tick_params(labelleft=number % per_line == 0)
        figure.supxlabel(f"{_LEGEND}.  {_UNCLEAR}", fontsize=8, color="dimgray")
