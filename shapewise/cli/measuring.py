"""What the commands that time things share: going through subjects with a progress bar, and resuming."""

import argparse
import hashlib
import json
import math
import os
import platform
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import platformdirs

from shapewise.cli import options, subjects
from shapewise.dialects.errors import ShapewiseError
from shapewise.lab.journal import Journal
from shapewise.lab.subjects import Subject
from shapewise.lab.terminal import counted, finish_step, progress, say, status
from shapewise.machine.host import host_cpu_name, usable_threads
from shapewise.machine.target import find_target

T = TypeVar("T")
_OUTPUT_FLAGS = ("json", "format", "output", "plot", "plans", "command_line")


def add_arguments(parser: argparse.ArgumentParser, seconds: float | None, timed: str) -> None:
    add = parser.add_argument
    options.add_threads(parser)
    add("--seconds", type=options.seconds, default=seconds, metavar="S", help=f"how long to time {timed}")
    cold = "whether weights come from memory, not a cache (default: for a model's layer, as in the model)"
    add("--cold", action=argparse.BooleanOptionalAction, help=cold)
    subjects.add_arguments(parser)


def machine(args: argparse.Namespace) -> str:
    return f"{counted(usable_threads(args.threads), 'thread')} on {host_cpu_name()}"


def record(args: argparse.Namespace, policies: Sequence[str] | None) -> dict[str, object]:
    """What is needed to repeat the run. A built-in policy's digest is that of its name and our version."""
    digests = {}
    for name in policies or [os.environ.get("SHAPEWISE_POLICY") or "default"]:
        text = (
            Path(name).read_bytes() if os.path.isfile(name) else ascii((name, version("shapewise"))).encode()
        )
        digests[name] = hashlib.sha256(text).hexdigest()
    target = find_target()
    return {
        "version": version("shapewise"),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": shlex.join(["shapewise", *args.command_line]),
        "policies": digests,
        **{"cpu": host_cpu_name(), "target": target.name, "threads": usable_threads(args.threads)},
        "profile": json.loads(target.profile.text()),
        **{"system": platform.platform(), "python": platform.python_version()},
        "packages": {name: version(name) for name in ("numpy", "xdsl", "llvmlite")},
    }


def short_names(names: Iterable[str]) -> dict[str, str]:
    """A file or a function goes by its own name, unless that would be ambiguous."""
    short = {name: re.sub(r"^.*/|\.mlir\b", "", name).rpartition(".py:")[2] for name in names}
    return short if len(set(short.values())) == len(short) else {name: name for name in short}


def _temporary_journal(args: argparse.Namespace) -> Journal:
    """It lies in the compile cache, where the same command finds it again."""
    folder = Path(os.environ.get("SHAPEWISE_CACHE_DIR") or platformdirs.user_cache_dir("shapewise"))
    command = {name: value for name, value in vars(args).items() if name not in _OUTPUT_FLAGS}
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return Journal(folder / f"journal-{hashlib.sha256(ascii(command).encode()).hexdigest()[:16]}.jsonl")
    except (OSError, ShapewiseError) as error:
        warnings.warn(f"this run cannot be resumed: {error}", stacklevel=1)
        return Journal(None)


def _say_left_out(name: str, error: ShapewiseError) -> None:
    place = f"{error.location}: " if error.location not in ("", name) else ""
    say(f"{place}error: {name}: {error.message}", file=sys.stderr)


def read_each(args: argparse.Namespace) -> tuple[list[Subject], bool]:
    """The subjects, and whether they are complete. One that cannot be read does not stop the others."""
    failures = dict[str, ShapewiseError]()
    listed = subjects.read(args, args.subjects, timed=True, left_out=failures.__setitem__)
    if len(failures) == 1 and not listed:
        raise failures.popitem()[1]
    for name, error in failures.items():
        _say_left_out(name, error)
    if failures and not listed:
        raise ShapewiseError("nothing was measured")
    return listed, not failures


def measure_each(
    args: argparse.Namespace, listed: Sequence[Subject], measure: Callable[[Subject, Journal], Iterable[T]]
) -> tuple[list[T], bool]:
    """The results, and whether they are complete. A subject that fails does not stop the others."""
    kept = getattr(args, "journal", None)
    journal, results, is_complete = Journal(kept) if kept else _temporary_journal(args), list[T](), True
    try:
        with progress(len(listed)):
            for number, subject in enumerate(listed, 1):
                status(f"[{number}/{len(listed)}] {subject.name}", logged=len(listed) > 1)
                if args.cold is not None and not subject.model:
                    subject = replace(subject, model_bytes=math.inf if args.cold else 0)
                try:
                    results += measure(subject.afresh(), journal)
                except ShapewiseError as error:
                    if len(listed) == 1:
                        raise
                    _say_left_out(subject.name, error)
                    is_complete = False
                finish_step()
    except KeyboardInterrupt:
        if journal.path:
            say(f"Run the same command again to resume, from {journal.path}", file=sys.stderr)
        raise
    finally:
        is_finished = is_complete and sys.exception() is None
        if journal.path and not kept and (is_finished or not journal.records):
            journal.path.unlink(missing_ok=True)
    if not results and not is_complete:
        raise ShapewiseError("nothing was measured")
    return results, is_complete
