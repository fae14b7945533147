"""What the commands show on a terminal: tables, durations and progress. Names in them stay text."""

import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from shapewise.dialects.errors import printable

Cell = str | Text


def duration(seconds: float) -> str:
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.2f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def say(*lines: str, file: IO[str] | None = None) -> None:
    print("\n".join(map(printable, lines)), file=file, flush=True)


def _console(file: IO[str] | None) -> Console:
    """Lines wrap only on a terminal."""
    console = Console(file=file, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[Cell]],
    words: Collection[int],
    file: IO[str] | None = None,
) -> None:
    """The columns of `words` may wrap. The others hold numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for number, header in enumerate(map(printable, headers)):
        is_words = number in words
        table.add_column(
            header, justify="left" if is_words else "right", no_wrap=not is_words, overflow="fold"
        )
    for row in rows:
        table.add_row(*(printable(cell) if isinstance(cell, str) else cell for cell in row))
    console = _console(file)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), file=file, flush=True)


_BARS: list[Progress] = []


@contextmanager
def progress(steps: int | None = None) -> Iterator[None]:
    """Shows `status` and `finish_step` as a bar on standard error, if that is a terminal."""
    console = _console(sys.stderr)
    counts = [BarColumn(20), MofNCompleteColumn()] if steps else []
    # No thread redraws the bar: it would take a core from the kernel that is being timed.
    bar = Progress(
        *counts,
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_terminal,
    )
    bar.add_task("", total=steps)
    _BARS.append(bar)
    try:
        with bar:
            yield
    finally:
        _BARS.pop()


def status(text: str, logged: bool = False) -> None:
    """What is being done now. If it is `logged`, it gets a line where there is no terminal."""
    if _BARS and not _BARS[-1].disable:
        _BARS[-1].update(_BARS[-1].task_ids[0], description=printable(text), refresh=True)
    elif _BARS and logged:
        say(text, file=sys.stderr)


def finish_step() -> None:
    if _BARS:
        _BARS[-1].advance(_BARS[-1].task_ids[0])
