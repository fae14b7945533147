"""The flags that several commands share."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from shapewise.dialects.base import BUILT_IN_POLICIES
from shapewise.dialects.plan import MAX_THREADS
from shapewise.machine.target import TARGET_NAMES
from shapewise.passes.planning.policies import load_policy
from shapewise.passes.planning.policy import Policy


def add_policy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--policy",
        help=f"{', '.join(BUILT_IN_POLICIES)}, a .py file, or a .json from tune (default: $SHAPEWISE_POLICY)",
    )


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=integer_in(1, MAX_THREADS),
        metavar="N",
        help="the most threads to use; the policies fused and unfused use exactly N",
    )


def add_target(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target",
        default="host",
        choices=TARGET_NAMES,
        metavar="CPU",
        help=f"the CPU to generate code for: {', '.join(TARGET_NAMES)}",
    )


def add_weights(parser: argparse.ArgumentParser) -> None:
    """`args.weights` is what `models.load` takes."""
    choices = {"int8": "int8", "int4": "int4", "none": None}

    def convert(text: str) -> str | None:
        if text.lower() not in choices:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(choices)}, not {text!r}")
        return choices[text.lower()]

    parser.add_argument(
        "--weights",
        type=convert,
        default="int8",
        metavar="W",
        help="round a language model's float weights to int8 (the default) or int4; none keeps them",
    )


def policies_by_name(specs: Sequence[str] | None, threads: int | None) -> dict[str, Policy]:
    """A file goes by its stem, unless that would be ambiguous. With none, it is the ambient one."""
    if not specs:
        return {Path((ambient := load_policy(None, threads)).name).stem: ambient}
    stems = {Path(spec).stem: spec for spec in specs}
    named = stems if len(stems) == len(set(specs)) else {spec: spec for spec in specs}
    return {name: load_policy(spec, threads) for name, spec in named.items()}


def limit(word: str) -> int | None:
    return None if word == "all" else integer_in(1, 10_000)(word)


def seconds(word: str) -> float:
    with suppress(ValueError):
        if 0 <= float(word) < math.inf:
            return float(word)
    raise argparse.ArgumentTypeError(f"expected a number of seconds, not {word!r}")


def integer_in(low: int, high: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not re.fullmatch(r"-?[0-9]+", text) or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"expected a whole number in {low}..{high}, not {text!r}")
        return int(text)

    return convert
