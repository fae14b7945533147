"""Run ONNX models through shapewise. Needs the extra `onnx`."""

from importlib.util import find_spec

from shapewise.machine.memory import collecting_seldom

if find_spec("onnx") is None:
    raise ModuleNotFoundError(
        "reading ONNX models needs an extra: pip install 'shapewise[onnx]'", name="onnx"
    )

with collecting_seldom():
    from shapewise.onnx.backend import Backend

__all__ = ["Backend"]
