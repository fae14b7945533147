"""One decoder layer of a model as IR, with its weights as arguments."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

import shapewise as sw
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.models.decoder import Decoder
from shapewise.models.model import CHUNKS, new_caches, read_checkpoint
from shapewise.models.weights import pack_checkpoint

_CONTEXT = 1024
_LATER_LAYER = re.compile(r"model\.layers\.[1-9]")


def layer_ir(source: str | os.PathLike[str], weights: str | None, sizes: Mapping[str, int]) -> dict[str, str]:
    """The first layer for "prefill" and for "decode". `sizes` may give its `tokens` and its `context`."""
    for name in sizes.keys() - {"tokens", "context"}:
        raise ShapewiseError(unknown_name("size", name, ("tokens", "context")))
    whole = read_checkpoint(source)
    config = replace(whole.config, windows=whole.config.windows[:1])
    context = sizes.get("context", max(sizes.get("tokens", 0), min(_CONTEXT, config.context)))
    if not 1 <= (tokens := sizes.get("tokens", min(CHUNKS[0], context))) <= context:
        raise ShapewiseError(f"tokens must be from 1 to the context, {context}, not {tokens}")
    tensors = {name: tensor for name, tensor in whole.tensors.items() if not _LATER_LAYER.match(name)}
    packed = pack_checkpoint(whole._replace(config=config, tensors=tensors), weights)
    decoder = Decoder(config, packed, "int8" if weights else "float")
    (cache,), (window,) = new_caches(decoder, context), config.windows

    def text(rows: int) -> str:
        x, turns = (np.empty((rows, size), np.float32) for size in (config.width, config.head_size // 2))
        return sw.jit(decoder.layer).ir(x, packed.layers[0], turns, turns, cache, np.int64(0), window)

    return {"prefill": text(tokens), "decode": text(1)}
