"""The flags that several commands share."""

import argparse
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shapewise.dialects.base import BUILT_IN_POLICIES
from shapewise.dialects.plan import MAX_THREADS
from shapewise.machine.target import TARGET_NAMES


def add_policy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--policy",
        help=f"{', '.join(BUILT_IN_POLICIES)}, a .json from tune, or a .py file that defines choose() or "
        "fuse() (default: $SHAPEWISE_POLICY)",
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


def planning(args: argparse.Namespace) -> dict[str, Any]:
    """What `--policy`, `--threads` and `--target` say, as the options of sw-plan."""
    return {
        "policy": args.policy,
        "threads": args.threads,
        "target": None if args.target == "host" else args.target,
    }


def add_shapes(parser: argparse.ArgumentParser) -> None:
    """`args.shapes` maps an argument's name to its shape."""
    parser.add_argument(
        "--shape",
        dest="shapes",
        action=Assignments,
        convert=_shape,
        metavar="NAME=4x256",
        help="the shape of an argument whose type has a ?",
    )


def add_shape_lists(parser: argparse.ArgumentParser) -> None:
    """`shape_sets` reads them."""
    parser.add_argument(
        "--shape",
        dest="shapes",
        action=Assignments,
        convert=_shape,
        repeats=True,
        metavar="NAME=4x256",
        help="the shape of an argument whose type has a ?; repeat a name for several sizes",
    )


def shape_sets(lists: Mapping[str, list[tuple[int, ...]]]) -> list[dict[str, tuple[int, ...]]]:
    """The first shapes of all names go together, then the second. One that is given once always holds."""
    count = max(map(len, lists.values()), default=1)
    for name, shapes in lists.items():
        if len(shapes) not in (1, count):
            message = (
                f"--shape gives {name!r} {len(shapes)} shapes and another {count}; give each 1 or {count}"
            )
            raise argparse.ArgumentError(None, message)
    return [{name: shapes[i % len(shapes)] for name, shapes in lists.items()} for i in range(count)]


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seed", type=integer_in(0, 2**64 - 1), default=0, metavar="N", help="the seed of made-up inputs"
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


def policies_by_name(policies: Sequence[str]) -> dict[str, str | None]:
    """A file goes by its stem, unless that would be ambiguous."""
    stems: dict[str, str | None] = {Path(policy).stem: policy for policy in policies}
    return stems if len(stems) == len(set(policies)) else {policy: policy for policy in policies}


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


class Assignments(argparse.Action):
    """A repeatable `--flag NAME=VALUE`, gathered in a dict; of lists, if a name `repeats`."""

    def __init__(
        self, *arguments: Any, convert: Callable[[str], Any] = str, repeats: bool = False, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self.default = {}
        self.convert, self.repeats = convert, repeats

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, text: Any, option: str | None = None
    ) -> None:
        name, _, value = text.removeprefix("%").partition("=")
        earlier = getattr(namespace, self.dest)
        if name in earlier and not self.repeats:
            raise argparse.ArgumentError(self, f"{name!r} is given twice")
        try:
            if not name or not value:
                raise ValueError
            value = [*earlier.get(name, ()), self.convert(value)] if self.repeats else self.convert(value)
            setattr(namespace, self.dest, earlier | {name: value})
        except ValueError:
            raise argparse.ArgumentError(self, f"expected {self.metavar}, not {text!r}") from None


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]+([x,][0-9]+)*", text):
        raise ValueError
    return tuple(map(int, re.split("[x,]", text)))
