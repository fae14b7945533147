"""`shapewise import`: write an ONNX model's attention and products, or a language model's layer, as IR."""

from __future__ import annotations

import argparse
import io
import json
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from shapewise.cli import options
from shapewise.dialects.errors import ShapewiseError
from shapewise.storage.files import write_atomically

if TYPE_CHECKING:
    from shapewise.onnx.extract import ImportedPiece

_NAME_LENGTH = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file, or a language model as for generate")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write to"
    )
    parser.add_argument(
        "--dim",
        type=_dimension,
        action="append",
        default=[],
        metavar="NAME=SIZE",
        help="fix a size that the model leaves open, such as batch_size=1; the others become ?. "
        "A language model has tokens and context",
    )
    parser.add_argument(
        "--all", action="store_true", help="also write those that differ only in their weights"
    )
    options.add_weights(parser)


def run(args: argparse.Namespace) -> int:
    path = Path(args.model)
    is_onnx = path.suffix == ".onnx" or (path.is_file() and path.suffix != ".gguf")
    return _import_onnx(args) if is_onnx else _import_layer(args)


def _import_layer(args: argparse.Namespace) -> int:
    try:
        from shapewise.models.layer_ir import layer_ir
    except ModuleNotFoundError as error:
        raise ShapewiseError(str(error)) from None

    for stage, text in layer_ir(args.model, args.weights, dict(args.dim)).items():
        _make_folder(args.output)
        write_atomically(path := args.output / f"{stage}.mlir", text)
        print(path)
    return 0


def _import_onnx(args: argparse.Namespace) -> int:
    try:
        from shapewise.onnx.extract import extract
        from shapewise.onnx.files import load_model
        from shapewise.onnx.graph import OnnxGraph
    except ModuleNotFoundError as error:
        raise ShapewiseError(str(error)) from None

    try:
        found, left_out = extract(OnnxGraph(load_model(Path(args.model))), dict(args.dim))
    except ShapewiseError as error:
        raise ShapewiseError(error.message, str(args.model)) from None
    alike: dict[object, list[ImportedPiece]] = {}
    for piece in found:
        alike.setdefault(piece.function if args.all else str(piece.function), []).append(piece)
    for number, pieces in enumerate(alike.values(), start=1):
        stem = f"{number:0{max(len(str(len(alike))), 2)}}_{pieces[0].kind}_{_file_safe(pieces[0].node.name)}"
        _write(pieces, args.output / f"{stem.rstrip('_')}.mlir")
    _list_left_out(left_out)
    if not alike:
        raise ShapewiseError("found no attention or matmul to write", str(args.model))
    return 0


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not re.fullmatch("[0-9]{1,9}", size):
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, such as batch_size=1, not {text!r}")
    return name, int(size)


def _file_safe(name: str) -> str:
    """A node's name may be anything, even a path. Its end tells the most."""
    return re.sub("[^a-z0-9]+", "_", name.lower())[-_NAME_LENGTH:].strip("_")


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ShapewiseError(f"cannot make the folder {folder}: {error.strerror}") from None


def _write(pieces: list[ImportedPiece], path: Path) -> None:
    import safetensors.numpy
    from xdsl.printer import Printer

    _make_folder(path.parent)
    first, text = pieces[0], io.StringIO()
    others = f", and {len(pieces) - 1} more with the same shapes" if len(pieces) > 1 else ""
    text.write(f"// From the ONNX node {json.dumps(first.node.name[-200:])}{others}.\n")
    if first.weights:
        weights = path.with_suffix(".safetensors")
        write_atomically(
            weights, safetensors.numpy.save({name: a.copy("C") for name, a in first.weights.items()})
        )
        text.write(f"// With its weights: shapewise run {path.name} --inputs {weights.name}\n")
    Printer(text).print_op(first.function)
    write_atomically(path, text.getvalue() + "\n")
    print(f"{path}  ({len(pieces)} in the model)")


def _list_left_out(left_out: Counter[tuple[str, str]]) -> None:
    counts = left_out.most_common()
    for (op, reason), count in counts:
        if reason:
            print(f"left out {count} {op}: {reason}")
    if others := [f"{count} {op}" for (op, reason), count in counts if not reason]:
        print(f"left out, as no sw op is taken from them: {', '.join(others)}")
