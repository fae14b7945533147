"""`shapewise explain`"""

import argparse
import json
import shutil
import sys
import textwrap
from collections.abc import Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from shapewise.cli import options, passes
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Shape
from shapewise.lab.explanation import Explanation, explain, widening_text
from shapewise.lab.samples import solve_inputs
from shapewise.machine.profile import Profile
from shapewise.machine.target import TARGETS, find_target, target_of
from shapewise.mlir import new_context
from shapewise.mlir.compile import read_program
from shapewise.mlir.parser import parse_module
from shapewise.mlir.text import load_text, path_or_stdin

_INDENT = 14


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="an IR file, or - for standard input")
    options.add_policy(parser)
    options.add_threads(parser)
    options.add_target(parser)
    options.add_shapes(parser)
    passes.add_arguments(parser)
    parser.add_argument("--all", action="store_true", help="list every candidate and every widened index")
    parser.add_argument("--json", action="store_true", help="print a list with one object for each decision")


def _width() -> int:
    return max(60, shutil.get_terminal_size().columns) if sys.stdout.isatty() else 110


def _fusion_block(fusion: Mapping[str, Any]) -> str:
    first, *_, last = 2 * fusion["locations"]
    lines = [f"{fusion['kind']} of {', '.join(fusion['ops'])}", first + f" to {last}" * (first != last)]
    if "gain" in fusion:
        lines[0] += f" ({fusion['saved_bytes']:,} bytes saved, {fusion['extra_flops']:,} FLOPs repeated)"
    wrapped = [
        part for line in (*lines, fusion["reason"]) for part in textwrap.wrap(line, _width() - _INDENT)
    ]
    return f"  {fusion['status']}".ljust(_INDENT) + ("\n" + " " * _INDENT).join(wrapped)


def _block(explanation: Explanation, everything: bool) -> str:
    width = _width()
    lines = [f"{explanation.location}: sw.{explanation.decision.problem.op}"]
    for label, text in explanation.lines(everything):
        head = f"  {label}".ljust(_INDENT)
        if label == "source":
            # A comment may hold anything, such as the codes that steer a terminal.
            text = "".join(letter if letter.isprintable() else " " for letter in text)
            lines.append(
                head + (text if len(text) <= width - _INDENT else f"{text[: width - _INDENT - 3]}...")
            )
        else:
            lines += textwrap.wrap(text, width, initial_indent=head, subsequent_indent=" " * _INDENT)
    return "\n".join(lines)


def _profile_text(profile: Profile) -> str:
    is_shipped = profile is TARGETS[profile.target].profile
    return f"the shipped profile, measured on {profile.cpu}" if is_shipped else f"the profile {profile.name}"


def _sizes_of_a_run(module: ModuleOp, given: Mapping[str, tuple[int, ...]]) -> list[Shape] | None:
    """Those that `run`, `sweep` and `tune` make up. IR that cannot be run is still explained."""
    try:
        return solve_inputs(module, {}, given)
    except ShapewiseError:
        if given:
            raise
        return None


def run(args: argparse.Namespace) -> int:
    text, name = load_text(path_or_stdin(args.file))
    module = read_program(parse_module(new_context(), text, name))
    module = passes.transformed(module, passes.chosen_passes(args), **options.planning(args))
    shapes = _sizes_of_a_run(module, args.shapes)
    target = (
        target_of(module, args.threads) if args.target == "host" else find_target(args.target, args.threads)
    )
    explanations, other_widenings = explain(module, (text, name), args.policy, args.threads, target, shapes)
    if args.json:
        print(
            json.dumps(
                [explanation.as_json() | {"profile": target.profile.name} for explanation in explanations],
                indent=2,
            )
        )
    elif explanations:
        print("\n\n".join(_block(explanation, args.all) for explanation in explanations))
        if fusions := {order: f for explanation in explanations for order, f in explanation.fusions.items()}:
            print("\nFusions, in the order of their decisions:")
            print("\n".join(_fusion_block(fusions[order]) for order in sorted(fusions)))
        print(f"\nEstimates are for {target.name}, from {_profile_text(target.profile)}.")
    else:
        print(f"{name}: no op here needs a plan")
        for line in dict.fromkeys(f"{w.location}: {widening_text(w)}" for w in other_widenings):
            print(line)
    return 0
