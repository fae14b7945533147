"""`shapewise export`"""

import argparse
from pathlib import Path

from shapewise.cli import options, subjects
from shapewise.lab.compiled import Compiled
from shapewise.lab.subjects import kind_of
from shapewise.lab.terminal import say
from shapewise.passes.planning.policies import load_policy
from shapewise.runtime.export import export
from shapewise.runtime.export.interface import check_name
from shapewise.storage.arrays import load_arrays
from shapewise.storage.files import write_pair


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subject", metavar="SUBJECT", help="an IR file or -, FILE.py:NAME, or a .onnx file")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="where to write N.o and N.h")
    add("--name", required=True, metavar="N", help="the name of the C function")
    options.add_policy(parser)
    options.add_threads(parser)
    options.add_target(parser)
    subjects.add_arguments(parser, takes_models=False)
    parser.epilog = (
        "The subject's weights and the arrays of --inputs are built in. --input only gives a size."
    )


def run(args: argparse.Namespace) -> int:
    if kind_of(args.subject) == "model":
        raise argparse.ArgumentError(
            None, "a language model cannot be exported; `import` writes a layer's IR"
        )
    check_name(args.name)
    policy = load_policy(args.policy, args.threads)  # first, since its file may define ops
    (subject,) = subjects.read_one(args, args.subject)
    named = {name for path in args.inputs for name in load_arrays(path)}
    weights = {argument.name for argument in subject.arguments if argument.constant}
    bound = {name: array for name, array in subject.given.items() if name in named | weights}
    compiled = Compiled(subject, policy, args.threads, args.target)
    shapes = [layout.shape for layout in compiled.layouts]
    code, header = export(
        compiled.module, args.name, bound, shapes, subject.guards, compiled.policy, args.threads, args.target
    )
    args.output.mkdir(parents=True, exist_ok=True)
    paths = args.output / f"{args.name}.o", args.output / f"{args.name}.h"
    write_pair(paths[0], code, paths[1], header.encode())
    say(*(f"wrote {path}" for path in paths))
    return 0
