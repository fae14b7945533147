"""`shapewise run`"""

import argparse
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from shapewise.cli import options, subjects
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.pointwise import ReduceOp
from shapewise.dialects.signature import LOOPS, entry_function
from shapewise.dialects.tile.ops import has_tiles
from shapewise.graph.constants import element_named
from shapewise.lab import checking
from shapewise.lab.checking import Comparison
from shapewise.lab.compiled import Compiled, checker
from shapewise.lab.samples import make_inputs
from shapewise.lab.subjects import Subject
from shapewise.lab.terminal import say
from shapewise.passes.planning.policies import load_policy
from shapewise.passes.widen_indices import WidenIndicesPass
from shapewise.runtime.reference.blocks import tiles
from shapewise.storage.arrays import save_arrays
from shapewise.storage.files import write_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("subject", metavar="SUBJECT", help=subjects.HELP)
    backends = "machine code; the same loops with every access checked; or the tensor ops in float64"
    add("--backend", choices=("native", "numpy", "reference"), default="native", help=backends)
    options.add_policy(parser)
    options.add_threads(parser)
    options.add_target(parser)
    add("--check", action="store_true", help="compare with the reference of the subject before any pass")
    add("--profile", action="store_true", help="time each kernel, beside its floor and estimate")
    add("--trace", metavar="OUT.json", help="as --profile, and save it as a Chrome trace")
    add("-o", "--output", metavar="OUT.npz", help="save the results and the updated caches")
    subjects.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.output and args.output.endswith((".npy", ".safetensors", ".mlir")):
        raise argparse.ArgumentError(None, f"-o writes a .npz file, so {args.output!r} would be misnamed")
    if (args.profile or args.trace) and args.backend != "native":
        raise argparse.ArgumentError(None, f"--profile times native kernels, not the {args.backend} backend")
    saved, faults, profiles = dict[str, Array](), [], []
    policy = load_policy(args.policy, args.threads)  # first, since its file may define ops
    for subject in subjects.read_one(args, args.subject):
        compiled = Compiled(subject, policy, args.threads, args.target, args.backend)
        outputs, fault = _run(compiled, args.check)
        saved |= outputs
        faults += [fault] if fault else []
        if args.output:
            save_arrays(args.output, saved)
        if args.profile or args.trace:
            from shapewise.lab import profiling  # late, since these two bring all the passes
            from shapewise.lab.outline import Outline

            outline = Outline(compiled)
            rows = list(profiling.rows_of(outline, profiling.time_kernels(outline)))
            profiling.print_profile(outline, rows)
            profiles += rows
            if args.trace:
                write_atomically(args.trace, profiling.chrome_trace(profiles))
    for fault in faults:
        say(f"error: {fault}", file=sys.stderr)
    return int(bool(faults))


def _run(compiled: Compiled, is_checked: bool) -> tuple[dict[str, Array], str]:
    """The outputs, and what the check finds wrong with them."""
    subject, policy, function = compiled.subject, compiled.policy, entry_function(compiled.subject.module)
    is_loops = LOOPS in function.attributes
    is_changed = bool(
        subject.passes or (has_tiles(function) and policy.tile_passes if is_loops else policy.passes)
    )
    if is_loops and policy.name != "default" and not is_changed:
        warnings.warn("this IR is already loops, so --policy has nothing left to decide", stacklevel=1)
    if is_checked and compiled.backend == "reference" and not is_changed:
        warnings.warn("--check compares the reference with itself; use another backend", stacklevel=1)
    if made_up := [_describe(name, x) for name, x in subject.inputs.items() if name not in subject.given]:
        say(f"made up from seed {subject.seed}: {', '.join(made_up)}")

    # Loops are code: let the backend that checks each access meet them before the native one does.
    expected = _on_the_other_backend(compiled) if is_checked and is_loops else None
    outputs = compiled.outputs(subject.inputs)
    for name, array in outputs.items():
        say(_describe(name, array))
    if not is_checked:
        return outputs, ""
    if not subject.model and (before := _output_names(subject)) != list(outputs):
        raise ShapewiseError(f"the check failed: the passes turned the outputs {before} into {list(outputs)}")
    if is_loops:
        say("check: loops have no float64 reference, so the native and numpy backends are compared")
    comparisons: list[Comparison] = []
    for inputs in _samples(subject):
        check = checker(subject, inputs) if expected is None else partial(_against, expected)
        found = check(compiled, outputs if inputs is subject.inputs else compiled.outputs(inputs))
        comparisons = [old if new.passed else new for old, new in zip(comparisons or found, found)]
        if failed := [comparison for comparison in comparisons if not comparison.passed]:
            break
    if not failed and not any(map(_says_something, outputs.values())):
        message = "every output is empty, 0 or not finite, so the check shows little; give inputs"
        warnings.warn(message, stacklevel=1)
    for comparison in comparisons:
        say(f"check {comparison}")
    if not failed:
        return outputs, ""
    from shapewise.lab.blame import first_wrong_pass  # late, since it brings all the passes

    blamed = (is_changed or not is_loops) and first_wrong_pass(
        compiled, lambda c: check(c, c.outputs(inputs))
    )
    cause = f"first wrong after pass {blamed[0].name}: {blamed[1].fault}" if blamed else failed[0].fault
    return outputs, f"the check failed for {', '.join(comparison.name for comparison in failed)}: {cause}"


def _samples(subject: Subject) -> Iterator[Mapping[str, Array]]:
    yield subject.inputs
    makes_up_floats = any(a.element.is_float and a.name not in subject.given for a in subject.arguments)
    if makes_up_floats and any(isinstance(op, ReduceOp) for op in subject.module.walk()):
        # The usual sample is so nearly normalized already that a lost norm would pass.
        yield make_inputs(subject.module, subject.given, subject.shapes, subject.seed, off_centre=True)


def _against(expected: Mapping[str, Array], _: Compiled, outputs: Mapping[str, Array]) -> list[Comparison]:
    return checking.check_against(expected, outputs)


def _on_the_other_backend(compiled: Compiled) -> dict[str, Array]:
    subject, backend = replace(compiled.subject, passes=()), "numpy"
    if compiled.backend == "numpy" and not compiled.subject.passes:
        compiled.outputs(compiled.subject.inputs)
        is_tiles = has_tiles(entry_function(subject.module))
        subject, backend = replace(subject, passes=[] if is_tiles else [WidenIndicesPass()]), "native"
    other = Compiled(subject, "default", compiled.threads, compiled.target, backend)
    return other.outputs(compiled.subject.inputs)


def _says_something(array: Array) -> bool:
    return any((np.isfinite(array[index]) & (array[index] != 0)).any() for index in tiles(array.shape))


def _output_names(subject: Subject) -> list[str]:
    results = list(entry_function(subject.module).function_type.outputs)
    return list(checking.named_outputs(subject.arguments, subject.inputs, results))


def _describe(name: str, array: Array) -> str:
    if not array.ndim:
        return f"{name} = {array}"
    return f"{name}: {'x'.join(map(str, array.shape))}x{element_named(array.dtype)}"
