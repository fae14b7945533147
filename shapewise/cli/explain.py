"""`shapewise explain`"""

import argparse
import json
import shutil
import sys
import textwrap
from collections.abc import Mapping
from typing import Any

from shapewise.cli import options, subjects
from shapewise.lab.compiled import Compiled
from shapewise.lab.explanation import Explanation, explain, widening_text
from shapewise.machine.profile import Profile
from shapewise.machine.target import TARGETS, find_target, target_of

_INDENT = 14


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subject", metavar="SUBJECT", help=subjects.HELP)
    options.add_policy(parser)
    options.add_threads(parser)
    options.add_target(parser)
    subjects.add_arguments(parser)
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


def run(args: argparse.Namespace) -> int:
    subject = subjects.read_one(args, args.subject)[-1]
    compiled = Compiled(subject, args.policy, args.threads, args.target)
    module, name = compiled.module, subject.name
    target = (
        target_of(module, args.threads) if args.target == "host" else find_target(args.target, args.threads)
    )
    explanations, other_widenings = explain(compiled)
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
