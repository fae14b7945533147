"""Refusing, for every command, to write over a file that the command was given."""

import argparse
import os
import re
from collections.abc import Iterator
from pathlib import Path

from shapewise.dialects.errors import ShapewiseError

_WRITTEN = ("output", "output_file", "plot", "trace", "journal")
_IN_A_FOLDER = ("*.mlir", "*.gguf", "*.safetensors", "*.npz", "*config.json", "tokenizer*")


def _given(args: argparse.Namespace, *flags: str) -> Iterator[str]:
    for value in (getattr(args, flag, None) or [] for flag in flags):
        yield from map(str, value if isinstance(value, list) else [value])


def _files_read(args: argparse.Namespace) -> Iterator[Path]:
    from shapewise.storage.arrays import load_arrays  # late, since it brings NumPy

    for word in _given(args, "subject", "subjects", "input_file", "model"):
        yield (path := Path(re.sub(r"(?i)(?<=\.py):[^/]*$", "", word)))
        if path.is_dir():
            yield from (file for pattern in _IN_A_FOLDER for file in path.glob(pattern))
    yield from map(Path, _given(args, "policy", "load"))
    if "policy" in args or "output_file" in args:
        yield Path(os.environ.get("SHAPEWISE_POLICY", ""))
    yield from map(Path, re.findall(r'policy="?([^\s"{}]+)', " ".join(_given(args, "passes"))))
    yield from (Path(os.path.expanduser(path)) for _, path in getattr(args, "input", []))
    for name in _given(args, "inputs"):
        # One step of `run` may replace the outputs of the step before, which it reads.
        if not ("check" in args and name == args.output and "result0" in load_arrays(name)):
            yield Path(name)


def refuse_overwriting(args: argparse.Namespace) -> None:
    written = [name for name in _given(args, *_WRITTEN) if os.path.isfile(name) or not os.path.exists(name)]
    for number, name in enumerate(written):
        if os.path.realpath(name) in map(os.path.realpath, written[:number]):
            raise ShapewiseError(f"{name} is named for two outputs; give each a file of its own")
        for path in _files_read(args) if os.path.exists(name) else ():
            if os.path.exists(path) and path.samefile(name):
                raise ShapewiseError(f"writing {name} would replace the input {path}; name another file")
