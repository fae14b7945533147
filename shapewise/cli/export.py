"""`shapewise export`"""

import argparse
from pathlib import Path

from shapewise.cli import options
from shapewise.dialects.errors import ShapewiseError, printable, unknown_name
from shapewise.dialects.signature import arguments_of, entry_function
from shapewise.lab.samples.inputs import solve_inputs
from shapewise.mlir.compile import read_program
from shapewise.mlir.text import path_or_stdin
from shapewise.runtime.export import export
from shapewise.storage.arrays import converted, load_arrays
from shapewise.storage.files import write_pair


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="IR from any stage, or - for standard input")
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="where to write N.o and N.h")
    parser.add_argument("--name", required=True, metavar="N", help="the name of the C function")
    parser.add_argument(
        "--inputs",
        action="append",
        default=[],
        metavar="PATH",
        help="arguments to build into the object file, by name, from a .npz or .safetensors file",
    )
    options.add_shapes(parser)
    options.add_policy(parser)
    options.add_threads(parser)
    options.add_target(parser)


def run(args: argparse.Namespace) -> int:
    function = entry_function(module := read_program(path_or_stdin(args.file)))
    arguments, bound = {argument.name: argument for argument in arguments_of(function)}, {}
    for path in args.inputs:
        for name, array in load_arrays(path).items():
            if name not in arguments:
                raise ShapewiseError(f"{path}: {unknown_name('argument', name, arguments)}")
            bound[name] = converted(array, arguments[name])
    shapes = solve_inputs(module, bound, args.shapes)
    code, header = export(module, args.name, bound, shapes, args.policy, args.threads, args.target)
    (folder := Path(args.output)).mkdir(parents=True, exist_ok=True)
    paths = folder / f"{args.name}.o", folder / f"{args.name}.h"
    write_pair(paths[0], code, paths[1], header.encode())
    for path in paths:
        print(printable(f"wrote {path}"))
    return 0
