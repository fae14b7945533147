"""Reading a model's file, with the data that it keeps in other files, and inlining its functions."""

import os
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

import onnx
import onnx.inliner
from onnx import external_data_helper
from shapewise.dialects.errors import ShapewiseError, printable


def load_model(path: Path) -> onnx.ModelProto:
    try:
        # Mapped, since reading a large file takes as long as parsing it.
        model = onnx.ModelProto.FromString(
            np.memmap(path, mode="r").data if path.stat().st_size else path.read_bytes()
        )
        for tensor in filter(external_data_helper.uses_external_data, _tensors(model)):
            _load_data(tensor, path)
    except OSError as error:
        raise ShapewiseError(f"cannot read the model: {error.strerror or error}", str(path)) from None
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise ShapewiseError(f"not a readable ONNX model: {printable(str(error))}", str(path)) from None
    if not model.HasField("graph"):
        raise ShapewiseError("not an ONNX model: it holds no graph", str(path))
    return model


def _tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """Those outside subgraphs, which we never read."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    return [*model.graph.initializer, *(attribute.t for node in nodes for attribute in node.attribute)]


def _load_data(tensor: onnx.TensorProto, model: Path) -> None:
    """`onnx` follows no link, lest a model read any file. We follow those that stay with the model."""
    for entry in tensor.external_data:
        if entry.key == "location":
            file = Path(os.path.realpath(model.parent / entry.value))
            climbs = os.path.isabs(entry.value) or os.path.normpath(entry.value).startswith(".." + os.sep)
            if climbs or not any(map(file.is_relative_to, _own_folders(model))):
                raise ValueError(f"its data file {entry.value!r} lies outside the model's folder")
            if not file.is_file():
                raise ValueError(f"its data file {entry.value!r} is missing")
            entry.value = file.name
            return external_data_helper.load_external_data_for_tensor(tensor, str(file.parent))
    raise ValueError(f"the tensor {tensor.name!r} does not name its data file")


def _own_folders(model: Path) -> list[Path]:
    """The Hugging Face cache links files into REPOSITORY/blobs, and large ones on into CACHE/blobs/XX."""
    linked = (model.parent / model.readlink() if model.is_symlink() else model).parent.resolve()
    folders = [model.parent.resolve(), linked, model.resolve().parent]
    if linked.name == "blobs":
        folders.append((linked.parent.parent / "blobs").resolve())
    elif linked.parent.name == "blobs":
        folders.append(linked.parent)
    return folders


def without_functions(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model whose local functions are inlined, and which imports the opsets that they did."""
    if not model.functions:
        return model
    whole = onnx.ModelProto()
    whole.CopyFrom(model)
    imports = [entry for function in model.functions for entry in function.opset_import]
    for entry in sorted(imports, key=lambda entry: -entry.version):
        if all(entry.domain != known.domain for known in whole.opset_import):
            whole.opset_import.append(entry)
    try:
        return onnx.inliner.inline_local_functions(whole, convert_version=True)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ShapewiseError(f"its functions cannot be inlined: {printable(str(error))}") from None
