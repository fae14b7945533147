"""A picture of a sweep: where fusing wins, and where each policy errs."""

import io
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from shapewise.dialects.errors import ShapewiseError
from shapewise.lab.report import brief
from shapewise.lab.results import Result, regrets
from shapewise.storage.files import write_atomically

_SUFFIXES = (".png", ".svg", ".pdf")
_CELL_WIDTH, _CELL_HEIGHT = 0.95, 0.42  # inches
_MAX_PIXELS = 30_000
_LEGEND = "gain: best unfused time / best fused time.  regret: chosen / best time.  x2: on two threads"

Cells = dict[tuple[str, str], Result]


def check_plottable(path: Path) -> None:
    """Fail before the sweep rather than after it."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ShapewiseError(f"cannot draw {path}: the name must end in {', '.join(_SUFFIXES)}")
    if not find_spec("matplotlib"):
        raise ShapewiseError("--plot needs matplotlib: pip install 'shapewise[plot]'")


def _arrange(results: Sequence[Result]) -> tuple[Cells, str]:
    """Each result by row and column, and the columns' title. One grid's last varying axis runs across."""
    varying = [axis for axis in results[0].axes if len({result.axes.get(axis) for result in results}) > 1]
    places = {tuple(result.axes.items()) for result in results}
    if varying and len({tuple(result.axes) for result in results}) == 1 and len(places) == len(results):
        *down, across = varying
        cells = {(" ".join(f"{a}={r.axes[a]}" for a in down), r.axes[across]): r for r in results}
        return cells, across
    return {(result.name, ""): result for result in results}, ""


def _panel(
    axes: Any, cells: Cells, cell: Callable[[Result], tuple[float, str]], colours: str, low: float
) -> None:
    """A heat map of ratios, whose colours span `low` to 2 on a log scale."""
    rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*cells))
    shades = np.full((len(rows), len(columns)), np.nan)
    for (row, column), result in cells.items():
        ratio, text = cell(result)
        y, x = rows.index(row), columns.index(column)
        shades[y, x] = np.log2(ratio)
        ink = "white" if abs(shades[y, x]) > 0.65 else "black"
        axes.text(x, y, text, ha="center", va="center", fontsize=8, color=ink)
    edges = (np.arange(len(labels) + 1) - 0.5 for labels in (columns, rows))
    axes.pcolormesh(*edges, shades, cmap=colours, vmin=np.log2(low), vmax=1, edgecolors="white", linewidth=1)
    axes.set_xticks(range(len(columns)), columns)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.tick_params(length=0, labelsize=9)
    axes.spines[:].set_visible(False)


def _gain_cell(result: Result) -> tuple[float, str]:
    gain = result.fusion_gain
    return gain or 1.0, (f"{gain:.2f}\n" if gain else "") + brief(result.best)


def _regret_cell(policy: str) -> Callable[[Result], tuple[float, str]]:
    return lambda result: (
        result.regret(policy),
        f"{result.regret(policy):.2f}\n{brief(result.picks[policy])}",
    )


def draw(results: Sequence[Result], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    cells, across = _arrange(results)
    panels = [
        ("Gain from fusing, and the best plan\nblue: fused wins; red: unfused wins", _gain_cell, "RdBu", 0.5)
    ]
    for policy, regret in regrets(results).items():
        summary = f"geometric mean {regret.geometric_mean:.2f}, worst {regret.worst:.2f}"
        title = f"Regret of {policy}, and its choice\n{summary}"
        panels.append((title, _regret_cell(policy), "Oranges", 1.0))  # type: ignore[arg-type]
    rows, columns = (set(labels) for labels in zip(*cells))
    # Side by side while that stays readable, and else two to a line.
    per_line = len(panels) if len(columns) == 1 or len(panels) * len(columns) <= 12 else 2
    lines = -(-len(panels) // per_line)
    width = per_line * max(3.2, _CELL_WIDTH * len(columns)) + 0.08 * max(map(len, rows)) + 0.4
    height = lines * (_CELL_HEIGHT * len(rows) + 1.1)

    # Names are text, even with a $ in them.
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(width, height), layout="constrained")
        for number, (title, cell, colours, low) in enumerate(panels):
            axes = figure.add_subplot(lines, per_line, number + 1)
            _panel(axes, cells, cell, colours, low)
            axes.set_title(title, fontsize=10)
            axes.set_xlabel(across)
            axes.tick_params(labelleft=number % per_line == 0)
        figure.supxlabel(_LEGEND, fontsize=8, color="dimgray")
        picture = io.BytesIO()
        figure.savefig(
            picture, format=path.suffix[1:].lower(), dpi=min(110, _MAX_PIXELS / max(width, height))
        )
    write_atomically(path, picture.getvalue())
