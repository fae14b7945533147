"""Run ONNX models through shapewise. Needs the extra `onnx`."""

from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ModuleNotFoundError(
        "reading ONNX models needs an extra: pip install 'shapewise[onnx]'", name="onnx"
    )

from shapewise.onnx.backend import Backend

__all__ = ["Backend"]
