"""`shapewise run`"""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Mapping

import numpy as np
from xdsl.dialects.builtin import ModuleOp

import shapewise as sw
from shapewise.cli import options, passes
from shapewise.dialects.elements import Array, element_for
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.signature import LOOPS, Argument, arguments_of, entry_function
from shapewise.lab import checking
from shapewise.lab.samples import make_inputs, with_own_caches
from shapewise.mlir import new_context
from shapewise.mlir.compile import read_program
from shapewise.mlir.text import path_or_stdin
from shapewise.runtime.reference.blocks import tiles
from shapewise.storage import arrays as array_files
from shapewise.storage.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="IR from any stage, or - for standard input")
    parser.add_argument(
        "--input",
        action=options.Assignments,
        metavar="NAME=PATH",
        help="an argument from a .npy, .npz or .safetensors file; for a scalar, also NAME=NUMBER",
    )
    parser.add_argument(
        "--inputs",
        action="append",
        default=[],
        metavar="PATH",
        help="arguments by name from a .npz or .safetensors file; those not given are made up",
    )
    options.add_shapes(parser)
    options.add_seed(parser)
    parser.add_argument(
        "--backend",
        choices=("native", "numpy", "reference"),
        default="native",
        help="machine code; the same loops with every access checked; or the tensor ops in float64",
    )
    options.add_policy(parser)
    options.add_threads(parser)
    options.add_target(parser)
    passes.add_arguments(parser)
    parser.add_argument("--check", action="store_true", help="compare with the float64 reference of FILE")
    parser.add_argument(
        "--profile", action="store_true", help="time each kernel, beside its floor and estimate"
    )
    parser.add_argument("--trace", metavar="OUT.json", help="as --profile, and save it as a Chrome trace")
    parser.add_argument("-o", "--output", metavar="OUT.npz", help="save the results and the updated caches")


def run(args: argparse.Namespace) -> int:
    if args.output and args.output.endswith((".npy", ".safetensors", ".mlir")):
        raise argparse.ArgumentError(None, f"-o writes a .npz file, so {args.output!r} would be misnamed")
    args.profile |= bool(args.trace)
    if args.profile and args.backend != "native":
        raise argparse.ArgumentError(None, f"--profile times native kernels, not the {args.backend} backend")
    original = read_program(path_or_stdin(args.file))
    module = passes.transformed(original, passes.chosen_passes(args), **options.planning(args))
    is_loops = LOOPS in entry_function(original).attributes
    if is_loops and args.policy not in (None, "default"):
        warnings.warn("this IR is already loops, so --policy has nothing left to decide", stacklevel=1)
    if args.check and args.backend == "reference" and module is original:
        warnings.warn("--check compares the reference with itself; use another backend", stacklevel=1)
    arguments = {argument.name: argument for argument in arguments_of(entry_function(original))}
    for argument in arguments_of(entry_function(module)):
        if argument.name not in arguments:
            raise ShapewiseError(f"the passes added the argument '{argument.name}', which has no input")
    given = _read_inputs(args, arguments)
    inputs = make_inputs(original, given, args.shapes, args.seed)
    if made_up := [_describe(name, array) for name, array in inputs.items() if name not in given]:
        print(f"made up from seed {args.seed}: {', '.join(made_up)}")

    # Loops are code: let the backend that checks each access meet them before the native one does.
    check_loops = args.check and is_loops
    first_checked = check_loops and (args.backend == "native" or module is not original)
    expected = _call(_compile(original, args, "numpy"), inputs) if first_checked else None
    program = _compile(module, args, args.backend)
    outputs = _call(program, inputs)
    for name, array in outputs.items():
        print(_describe(name, array))
    if args.output:
        array_files.save_arrays(args.output, outputs)

    comparisons = []
    if args.check and (before := _output_names(original)) != list(outputs):
        raise ShapewiseError(f"the check failed: the passes turned the outputs {before} into {list(outputs)}")
    if check_loops:
        print("check: loops have no float64 reference, so the native and numpy backends are compared")
        other = _call(_compile(_widened(module), args, "native"), inputs) if expected is None else expected
        comparisons = checking.check_against(other, outputs)
    elif args.check:
        comparisons = checking.check(original, inputs, outputs)
    if args.check and all(c.passed for c in comparisons) and not any(map(_says_something, outputs.values())):
        warnings.warn(
            "every output is empty, 0 or not finite, so the check shows little; give inputs", stacklevel=1
        )
    for comparison in comparisons:
        print(f"check {comparison}")
    if args.profile:
        _print_profile(module, args, inputs)
    if failed := [comparison.name for comparison in comparisons if not comparison.passed]:
        print(f"error: the check failed for {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


def _read_inputs(args: argparse.Namespace, arguments: Mapping[str, Argument]) -> dict[str, Array]:
    """`--input` wins over `--inputs`, and a later file over an earlier one."""
    given = {}
    for path in args.inputs:
        for name, array in array_files.load_arrays(path).items():
            if name in arguments:
                given[name] = array
            elif not re.fullmatch(r"result[0-9]+", name):  # so that one step's output can feed the next
                raise ShapewiseError(f"{path}: {unknown_name('argument', name, arguments)}")
    for name, text in args.input.items():
        if name not in arguments:
            raise ShapewiseError(unknown_name("argument", name, arguments))
        try:
            given[name] = _read_input(text, arguments[name])
        except ShapewiseError as error:
            raise ShapewiseError(f"argument '{name}': {error.message}") from None
    return {name: array_files.converted(array, arguments[name]) for name, array in given.items()}


def _read_input(text: str, argument: Argument) -> Array:
    if argument.shape or os.path.exists(text):
        return array_files.load_array(os.path.expanduser(text), argument.name)
    try:
        with np.errstate(over="raise"):
            return np.array(float(text) if argument.element.is_float else int(text), argument.element.dtype)
    except (ValueError, ArithmeticError):
        raise ShapewiseError(f"{text!r} is neither a file nor a value of {argument.element}") from None


def _says_something(array: Array) -> bool:
    return any((np.isfinite(block := array[index]) & (block != 0)).any() for index in tiles(array.shape))


def _output_names(module: ModuleOp) -> list[str]:
    function = entry_function(module)
    arguments = arguments_of(function)
    caches = {argument.name: argument for argument in arguments}
    return list(checking.named_outputs(arguments, caches, list(function.function_type.outputs)))


def _compile(module: ModuleOp, args: argparse.Namespace, backend: str) -> sw.Program:
    return sw.compile(module, backend=backend, policy=args.policy, threads=args.threads, target=args.target)


def _widened(module: ModuleOp) -> ModuleOp:
    from shapewise.passes.widen_indices import WidenIndicesPass

    WidenIndicesPass().apply(new_context(), copy := module.clone())
    return copy


def _call(program: sw.Program, inputs: Mapping[str, Array]) -> dict[str, Array]:
    arrays = with_own_caches(program.arguments, inputs)
    return checking.named_outputs(program.arguments, arrays, program(*arrays.values()))


def _describe(name: str, array: Array) -> str:
    if not array.ndim:
        return f"{name} = {array}"
    return f"{name}: {'x'.join(map(str, array.shape))}x{element_for(array, name)}"


def _print_profile(module: ModuleOp, args: argparse.Namespace, inputs: Mapping[str, Array]) -> None:
    from shapewise.lab import profiling

    kernels, target = profiling.profile(module, inputs, args.policy, args.threads, args.target)
    print("\n".join(profiling.table(kernels, target)))
    if args.trace:
        write_atomically(args.trace, profiling.chrome_trace(kernels))
