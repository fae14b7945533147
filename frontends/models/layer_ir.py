"""One decoder layer of a model as IR, with its weights as arguments."""

import os
from collections.abc import Mapping

from xdsl.dialects.builtin import IntegerAttr, ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp

from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.signature import MODEL_BYTES
from shapewise.mlir import read_module
from shapewise.models.model import CHUNKS, Phase, load
from shapewise.runtime.calls.recording import located_text

_CONTEXT = 1024


def layer_ir(source: str | os.PathLike[str], weights: str | None, sizes: Mapping[str, int]) -> dict[str, str]:
    """The first layer for "prefill" and for "decode". `sizes` may give its `tokens` and its `context`."""
    for name in sizes.keys() - {"tokens", "context"}:
        raise ShapewiseError(unknown_name("size", name, ("tokens", "context")))
    context = sizes.get("context", max(sizes.get("tokens", 0), _CONTEXT))
    tokens = sizes.get("tokens", min(CHUNKS[0], context))
    if not 1 <= tokens <= context:
        raise ShapewiseError(f"tokens must be from 1 to the context, {context}, not {tokens}")
    model = load(source, weights)
    model.context = context
    return {
        name: _layer(model.phase(name, prompt_tokens=1, chunk=tokens), model.nbytes)
        for name in ("prefill", "decode")
    }


def _layer(phase: Phase, model_bytes: int) -> str:
    """A step's program starts with the function of its first layer."""
    layer = read_module(phase.function.ir(*phase.arguments)).body.block.first_op
    assert isinstance(layer, FuncOp)
    layer.detach()
    layer.sym_name = StringAttr("main")
    return located_text(ModuleOp([layer], {MODEL_BYTES: IntegerAttr(model_bytes, 64)}))
