"""`shapewise explain`"""

import argparse
import json

from shapewise.cli import options, subjects
from shapewise.lab import explanation
from shapewise.lab.compiled import Compiled
from shapewise.lab.outline import Outline
from shapewise.lab.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subjects", nargs="+", metavar="SUBJECT", help=subjects.HELP)
    add("--policy", action="append", metavar="P", help="repeat it to see only where the policies differ")
    options.add_threads(parser)
    options.add_target(parser)
    add("--all", action="store_true", help="list every plan, every candidate and every widened index")
    add("--json", action="store_true", help="print a list with one object for each plan")
    subjects.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    policies, entries = options.policies_by_name(args.policy, args.threads), []
    for subject in subjects.read(args, args.subjects):
        outlines = {
            name: Outline(Compiled(subject, p, args.threads, args.target)) for name, p in policies.items()
        }
        (first, outline), *others = outlines.items()
        if args.json:
            found = (
                explanation.differences(outlines) if others else {first: explanation.explanations(outline)}
            )
            entries += [each.as_json(policy) for policy in found for each in found[policy]]
            continue
        for policy in outlines:
            explanation.print_summary(policy, outlines[policy])
        if others:
            explanation.print_differences(outlines)
        else:
            explanation.print_explanation(outline, args.all)
        say("")
    if args.json:
        print(json.dumps(entries, indent=2))
        return 0
    profile = outline.target.profile
    prices = (
        f"the shipped profile, measured on {profile.cpu}"
        if profile.name == "shipped"
        else f"the profile {profile.name}"
    )
    say(f"Estimates are for {outline.target.name}, from {prices}.")
    return 0
