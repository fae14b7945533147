"""The flags that name a subject and size it, which every command of the lab shares."""

import argparse
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace

from shapewise.cli import options, passes
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.lab.subjects import PHASES, Given, LeftOut, ModelOptions, Subject, kind_of, read_subjects
from shapewise.lab.terminal import progress
from shapewise.storage.arrays import load_array, load_arrays

HELP = (
    "an IR file or -; FILE.py:NAME, a function or a PyTorch module; FILE.py, for all that have an example "
    "or for KernelBench's Model; a .onnx file; a language model"
)


def add_arguments(parser: argparse.ArgumentParser, takes_models: bool = True) -> None:
    passes.add_arguments(parser)
    add, count = parser.add_argument_group("sizing a subject").add_argument, options.integer_in(1, 2**24)
    add("--shape", type=_named_shape, action="append", default=[], metavar="NAME=4x256", help="an argument's")
    add("--input", type=_named_path, action="append", default=[], metavar="NAME=PATH", help="or NAME=NUMBER")
    add("--inputs", action="append", default=[], metavar="PATH", help="by name, from .npz or .safetensors")
    add("--seed", type=options.integer_in(0, 2**64 - 1), default=0, metavar="N", help="of made-up inputs")
    if takes_models:
        add = parser.add_argument_group("sizing a language model").add_argument
        add("--phase", choices=PHASES, help="default: both")
        add("--prompt-tokens", type=count, default=128, metavar="N", help="default: 128")
        add("--new-tokens", type=count, default=32, metavar="N", help="default: 32")
        add("--batch", type=count, default=1, metavar="N", help="sequences that decode together (default: 1)")
        add("--context", type=count, metavar="N", help="default: the model's own, as for generate")
        options.add_weights(parser)


def _named_path(text: str) -> tuple[str, str]:
    name, _, path = text.removeprefix("%").partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"expected NAME=PATH, not {text!r}")
    return name, path


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (match := re.fullmatch(r"(?s)%?(.+)=([0-9]+(?:[x,][0-9]+)*)", text)):
        raise argparse.ArgumentTypeError(f"expected NAME=4x256, not {text!r}")
    return match[1], tuple(map(int, re.split("[x,]", match[2])))


def model_options(args: argparse.Namespace) -> ModelOptions:
    given = {field.name: getattr(args, field.name) for field in fields(ModelOptions) if field.name in args}
    return ModelOptions(**given)


def read(
    args: argparse.Namespace, words: Sequence[str], timed: bool = False, left_out: LeftOut | None = None
) -> list[Subject]:
    """IR that is `timed` has its weights bound, and takes the arrays that lie beside its file."""
    if (args.shape or args.input or args.inputs) and {kind_of(word) for word in words} == {"model"}:
        raise argparse.ArgumentError(None, "a language model takes --prompt-tokens, not --shape or --inputs")
    chosen = passes.chosen_passes(args)
    with progress():
        subjects = read_subjects(
            words, _given(args), _shape_sets(args.shape), model_options(args), timed, left_out
        )
    subjects = [replace(subject, passes=chosen, seed=args.seed) for subject in subjects]
    return [subject.with_weights_bound() for subject in subjects] if timed else subjects


def read_one(args: argparse.Namespace, word: str) -> list[Subject]:
    """One subject, or the phases of one model."""
    subjects = read(args, [word])
    if len(subjects) > 1 and not subjects[0].model:
        names = ", ".join(subject.name for subject in subjects)
        raise argparse.ArgumentError(None, f"this command takes one subject at one size, not all of {names}")
    return subjects


def _shape_sets(shapes: Sequence[tuple[str, tuple[int, ...]]]) -> list[dict[str, tuple[int, ...]]]:
    """The first shapes of all names go together, then the second. One that is given once always holds."""
    lists = {name: [shape for other, shape in shapes if other == name] for name, _ in shapes}
    count = max(map(len, lists.values()), default=1)
    for name, own in lists.items():
        if len(own) not in (1, count):
            message = f"--shape gives {name!r} {len(own)} shapes and another {count}; give each 1 or {count}"
            raise argparse.ArgumentError(None, message)
    return [{name: own[i % len(own)] for name, own in lists.items()} for i in range(count)]


def _given(args: argparse.Namespace) -> Given:
    """`--input` wins over `--inputs`, and a later file over an earlier one."""
    given: dict[str, Array | int | float] = {}
    for path in args.inputs:
        given |= load_arrays(path)
    for name, text in args.input:
        if [other for other, _ in args.input].count(name) > 1:
            raise argparse.ArgumentError(None, f"--input: {name!r} is given twice")
        try:
            given[name] = _value(name, text)
        except ShapewiseError as error:
            raise ShapewiseError(f"argument '{name}': {error.message}") from None
    return given


def _value(name: str, text: str) -> Array | int | float:
    for number in (int, float):
        with suppress(ValueError):
            if not os.path.exists(text):
                return number(text)
    return load_array(os.path.expanduser(text), name)
