"""ONNX's Attention node. NumPy joins the past keys and builds what masks `sw.attention` lacks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from xdsl.dialects.builtin import ModuleOp

import shapewise as sw
from shapewise.dialects.attention import AttentionOp
from shapewise.dialects.elements import F32, Array, Element, element_for
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.pointwise import ElementwiseOp, SoftmaxOp
from shapewise.dialects.products import MatmulOp
from shapewise.dialects.sizes import UNKNOWN, Shape, Sizes
from shapewise.onnx.builder import FunctionBuilder
from shapewise.onnx.graph import Graph, Node

OPSETS = range(23, 26)
_SCALED, _CAPPED, _MASKED, _NORMALISED = range(4)
"""The stages of the scores that `qk_matmul_output_mode` chooses from."""

Types = tuple[tuple[str, Element, Shape], ...]


@dataclass(frozen=True)
class Scoring:
    """The node's attributes, in the terms of `sw.attention`."""

    scale: float | None
    softcap: float | None
    causal: bool
    window: tuple[int, int] | None

    @classmethod
    def of(cls, node: Node) -> "Scoring":
        get = node.attributes.get
        window = get("left_window_size", -1), get("right_window_size", -1)
        if min(window) < -1:
            raise ShapewiseError(f"a window size must be -1 or more, not {min(window)}")
        softcap = get("softcap") if get("softcap", 0) > 0 else None
        return cls(get("scale"), softcap, bool(get("is_causal")), window if max(window) >= 0 else None)

    def visible(self, queries: int, keys: int, offset: Array) -> Array:
        """Which keys causality and the window leave, when query i stands at `offset + i`."""
        ahead = np.arange(keys) - (np.arange(queries)[:, None] + offset.reshape(-1, 1, 1, 1))
        left, right = self.window or (-1, -1)
        right = 0 if self.causal else right
        return ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def split_shape(node: Node, operand: str, shape: Shape) -> Shape:
    """`[B, H, L, D]` for the node's Q, K or V, which may be given as `[B, L, H * D]`."""
    attribute = "q_num_heads" if operand == "Q" else "kv_num_heads"
    heads = node.attributes.get(attribute)
    if len(shape) == 4 and heads in (None, shape[1]):
        return shape
    if len(shape) == 3 and isinstance(shape[2], int) and heads and heads > 0 and shape[2] % heads == 0:
        return shape[0], heads, shape[1], shape[2] // heads
    raise ShapewiseError(f"{operand} has shape {list(shape)}, which does not fit {attribute} = {heads}")


class Attention:
    def __init__(self, graph: Graph, node: Node, options: Mapping[str, Any]) -> None:
        self.constants, self.node, self.options = graph.constants, node, options
        self.programs: dict[tuple[Any, ...], sw.Program] = {}
        with node.blamed():
            self.scoring = Scoring.of(node)
            self.stage = node.attributes.get("qk_matmul_output_mode", _SCALED)
            if (version := _schema_version(node)) not in OPSETS:
                raise ShapewiseError(f"version {version} is not supported, only {OPSETS[0]} to {OPSETS[-1]}")
            if self.stage not in range(4):
                raise ShapewiseError(f"qk_matmul_output_mode must be in 0..3, not {self.stage}")
            if bool(node.input(4)) != bool(node.input(5)) or (node.input(4) and node.input(6)):
                raise ShapewiseError("past_key and past_value come together, and never with nonpad_kv_seqlen")

    def __call__(self, values: dict[str, Array]) -> None:
        names = map(self.node.input, range(7))
        with self.node.blamed():
            results = self._compute(*(values.get(name, self.constants.get(name)) for name in names))
        values.update((name, result) for name, result in zip(self.node.outputs, results) if name)

    def _compute(self, *inputs: Any) -> list[Array]:
        q, k, v, mask, past_keys, past_values, lengths = inputs
        flat = q.ndim == 3
        q, k, v = map(self._split_heads, "QKV", (q, k, v))
        past = 0
        if past_keys is not None:
            k, v = _join("past_key", past_keys, k), _join("past_value", past_values, v)
            past = past_keys.shape[2]
        (batch, heads, queries, _), keys = q.shape, k.shape[2]
        if mask is not None:
            mask = _full_length(mask, keys if self.node.opset >= 24 else 0)
            Sizes().broadcasts_to("attn_mask", mask.shape, (batch, heads, queries, keys))
        if lengths is not None and (lengths.shape != (batch,) or lengths.dtype.kind != "i"):
            raise ShapewiseError(f"nonpad_kv_seqlen must hold one integer for each of the {batch} batch rows")
        offset = np.array(past) if lengths is None else lengths - queries

        y = self._attend(q, k, v, mask, lengths, offset)
        results = [y.transpose(0, 2, 1, 3).reshape(batch, queries, heads * y.shape[3]) if flat else y, k, v]
        if any(self.node.outputs[3:]):
            visible = self.scoring.visible(queries, keys, offset)
            if lengths is not None:
                visible = visible & (np.arange(keys) < lengths.reshape(-1, 1, 1, 1))
            results.append(self._scores(q, k, _restrict(mask, visible)).astype(q.dtype))
        return results

    def _split_heads(self, operand: str, array: Array) -> Array:
        batch, heads, length, size = split_shape(self.node, operand, array.shape)
        return array if array.ndim == 4 else array.reshape(batch, length, heads, size).transpose(0, 2, 1, 3)

    def _attend(
        self, q: Array, k: Array, v: Array, mask: Array | None, lengths: Array | None, offset: Array
    ) -> Array:
        scoring, dtype = self.scoring, q.dtype
        causal, window = None, scoring.window
        if scoring.causal and (lengths is not None or offset == k.shape[2] - q.shape[2]):
            causal = "lower_right"
        elif lengths is None and offset == 0:
            causal = "upper_left" if scoring.causal else None
        elif scoring.causal or window:
            # The queries stand at neither corner.
            mask, window = _restrict(mask, scoring.visible(q.shape[2], k.shape[2], offset)), None
        if v.dtype != dtype and all(element_for(array, "V").is_float for array in (q, k, v)):
            q, k, v = (array.astype(np.float32) for array in (q, k, v))

        arrays = {"q": q, "k": k, "v": v, "mask": mask, "kv_lengths": lengths}
        given = {name: array for name, array in arrays.items() if array is not None}
        types = tuple(
            (name, element_for(array, name), _open(name, array.shape)) for name, array in given.items()
        )
        y = self._run(_attention, (types, scoring.scale, scoring.softcap, causal, window), *given.values())
        return y.astype(dtype, copy=False)

    def _scores(self, q: Array, k: Array, mask: Array) -> Array:
        """The optional fourth output, which the fused kernel never stores, so it is computed apart."""
        (batch, heads, queries, size), (_, kv_heads, keys, _) = q.shape, k.shape
        grouped = q.astype(np.float32).reshape(batch, kv_heads, heads // kv_heads * queries, size)
        scale = 1 / math.sqrt(size) if self.scoring.scale is None else self.scoring.scale
        scores = self._run(_scaled_dots, (size, scale), grouped, k.astype(np.float32))
        scores = scores.reshape(batch, heads, queries, keys)
        if self.stage >= _CAPPED and (softcap := self.scoring.softcap):
            scores = softcap * np.tanh(scores / softcap)
        if self.stage >= _MASKED:
            bias = (
                _restrict(np.zeros((), np.float32), mask) if mask.dtype == bool else mask.astype(np.float32)
            )
            scores = np.where(np.isneginf(bias), np.float32(0), scores) + bias
        return self._run(_softmax, (), scores) if self.stage == _NORMALISED else scores

    def _run(self, build: Any, details: tuple[Any, ...], *arrays: Array) -> Any:
        if (build, details) not in self.programs:
            self.programs[build, details] = sw.compile(build(*details), **self.options)
        return self.programs[build, details](*arrays)


def _attention(
    types: Types, scale: float | None, softcap: float | None, causal: str | None, window: Shape | None
) -> ModuleOp:
    builder = FunctionBuilder()
    given = {name: builder.argument(name, element, shape) for name, element, shape in types}
    operands = [given.pop(name) for name in "qkv"]
    options: dict[str, Any] = {"scale": scale, "softcap": softcap, "causal": causal, "window": window}
    options |= given
    return builder.finish(builder.add(AttentionOp, *operands, **options))


def _scaled_dots(size: int, scale: float) -> ModuleOp:
    builder = FunctionBuilder()
    q, k = (builder.argument(name, F32, (UNKNOWN, UNKNOWN, UNKNOWN, size)) for name in "qk")
    dots = builder.add(MatmulOp, q, k, transpose_b=True)
    return builder.finish(builder.add(ElementwiseOp, dots, builder.scalar(scale, F32), kind="mul"))


def _softmax() -> ModuleOp:
    builder = FunctionBuilder()
    return builder.finish(builder.add(SoftmaxOp, builder.argument("scores", F32, (UNKNOWN,) * 4)))


def _schema_version(node: Node) -> int:
    return onnx.defs.get_schema(node.op, node.opset).since_version


def _open(name: str, shape: Shape) -> Shape:
    """The shape with `?` for batches and lengths, so that decoding does not compile at every step."""
    if name in "qkv":
        return UNKNOWN, shape[1], UNKNOWN, shape[3]
    return tuple(1 if size == 1 and name == "mask" else UNKNOWN for size in shape)


def _join(name: str, past: Array, new: Array) -> Array:
    if past.dtype != new.dtype or past.ndim != 4 or past[:, :, :0].shape != new[:, :, :0].shape:
        described = [f"{array.dtype}{list(array.shape)}" for array in (past, new)]
        raise ShapewiseError(f"{name} is {described[0]}, which cannot be joined to {described[1]}")
    return np.concatenate((past, new), axis=2)


def _hidden(mask: Array) -> Array:
    return np.array(False if mask.dtype == bool else -np.inf).astype(mask.dtype)


def _full_length(mask: Array, keys: int) -> Array:
    """From opset 24 on, a mask that is shorter than the keys hides the rest."""
    mask = mask.astype(np.float32) if mask.dtype.kind in "iu" else mask
    if not mask.ndim or mask.shape[-1] >= keys:
        return mask
    return np.concatenate(
        (mask, np.broadcast_to(_hidden(mask), (*mask.shape[:-1], keys - mask.shape[-1]))), -1
    )


def _restrict(mask: Array | None, visible: Array) -> Array:
    return visible if mask is None else np.where(visible, mask, _hidden(mask))
