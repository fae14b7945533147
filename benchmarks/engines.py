"""Each engine's best way to do a workload. Set-up happens here; the returned call is timed.

A builder yields nothing for work that its engine cannot do.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from workloads import (
    Array,
    Attention,
    Bf16Matmul,
    CachedAttention,
    Grouped,
    HalfGemv,
    QMatmul,
    TinyMha,
    Workload,
)

Variants = Iterator[tuple[str, Callable[[], Any]]]
EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def shapewise(work: Workload, threads: int) -> Variants:
    import shapewise as sw

    sw.set_num_threads(threads)
    x, *rest = work.inputs()
    if isinstance(work, CachedAttention):
        caches = [np.ascontiguousarray(a.transpose(2, 0, 1, 3)) for a in rest]
        new = [a[:, :, -1:].copy() for a in rest]
        yield "default", lambda: sw.cached_attention(x, *new, *caches, work.keys - 1)
    elif isinstance(work, Attention):
        causal = "upper_left" if work.causal else None
        yield "default", lambda: sw.attention(x, *rest, causal=causal)
    elif isinstance(work, TinyMha):
        program = sw.compile(EXAMPLES / "tiny_mha.mlir")
        yield "default", lambda: program(x, *rest)
    elif isinstance(work, QMatmul):
        packed = sw.pack_weights(*rest, bits=work.bits, group_size=work.group_size)
        yield "default", lambda: sw.qmatmul(x, packed, activations=work.activations)
    elif isinstance(work, HalfGemv):
        yield "default", lambda: sw.matmul(x, rest[0])
    elif isinstance(work, Bf16Matmul):
        narrow, weights = x.astype(bfloat16), sw.pack_weights(rest[0].astype(bfloat16))
        yield "default", lambda: sw.qmatmul(narrow, weights)
    else:
        experts = sw.pack_weights(rest[0])
        yield "default", lambda: sw.grouped_matmul(x, experts, rest[1])


def torch(work: Workload, threads: int) -> Variants:
    import torch as pt

    pt.set_num_threads(threads)
    pt.set_grad_enabled(False)
    x, *rest = map(pt.from_numpy, work.inputs())
    if isinstance(work, Attention):
        sdpa = pt.nn.functional.scaled_dot_product_attention
        yield "sdpa", lambda: sdpa(x, *rest, is_causal=work.causal, enable_gqa=True)
    elif isinstance(work, TinyMha):
        mha = pt.nn.MultiheadAttention(16, 8, batch_first=True).eval()
        mha.load_state_dict(dict(zip(mha.state_dict(), rest)))
        yield "mha", lambda: mha(x, x, x, need_weights=False)[0]
    elif isinstance(work, QMatmul):
        dense, wide = pt.from_numpy(work.dense()), x.float()
        yield "dense-f32", lambda: wide @ dense.T
    elif isinstance(work, HalfGemv):
        yield "mv", lambda: x @ rest[0]
    elif isinstance(work, Bf16Matmul):
        narrow, weights = x.bfloat16(), rest[0].bfloat16()
        yield "bf16", lambda: (narrow @ weights.T).float()
        yield "dense-f32", lambda: x @ rest[0].T
    else:
        parts = [(p, w.T) for p, w in zip(x.split(work.rows), rest[0]) if len(p)]
        yield "mm-loop", lambda: pt.cat([p @ w for p, w in parts])


def _unsigned_codes(values: Array, bits: int) -> Array:
    codes = (values.astype(np.int16) + 2 ** (bits - 1)).astype(np.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4 if bits == 4 else codes


def _model(nodes: list[Any], feeds: dict[str, Array], constants: dict[str, Array]) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    def value(name: str, shape: Any) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    graph = helper.make_graph(
        nodes,
        "work",
        [value(name, array.shape) for name, array in feeds.items()],
        [value("y", None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def _onnx_forms(work: Workload) -> Iterator[tuple[str, bytes, dict[str, Array]]]:
    """The ONNX graphs that express a workload, each with its feeds."""
    from onnx.helper import make_node as node

    x, *rest = work.inputs()
    if isinstance(work, Attention):
        feeds = dict(zip("qkv", (x, *rest)))
        nodes = [node("Attention", list("qkv"), ["y"], is_causal=int(work.causal))]
        yield "attention", _model(nodes, feeds, {}), feeds
        if not work.causal:
            # The query heads that share a KV head become extra query rows.
            feeds = feeds | {"q": x.reshape(work.batch, work.kv_heads, -1, work.head_size)}
            nodes = [
                node("Mul", ["q", "scale"], ["qs"]),
                node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
                node("MatMul", ["qs", "kt"], ["s"]),
                node("Softmax", ["s"], ["p"], axis=-1),
                node("MatMul", ["p", "v"], ["y"]),
            ]
            scale = np.array(work.head_size**-0.5, np.float32)
            yield "unfused", _model(nodes, feeds, {"scale": scale}), feeds
    elif isinstance(work, TinyMha):
        constants = dict(zip(("wi", "bi", "wo", "bo"), (a.T.copy() for a in rest)))
        constants |= {"split": np.array([16, 16, 8, 2]), "merge": np.array([16, 16, 16])}
        constants["scale"] = np.array(2**-0.5, np.float32)
        nodes = [node("MatMul", ["x", "wi"], ["a"]), node("Add", ["a", "bi"], ["b"])]
        nodes.append(node("Split", ["b"], ["q0", "k0", "v0"], axis=2, num_outputs=3))
        for name, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
            nodes.append(node("Reshape", [name + "0", "split"], [name + "1"]))
            nodes.append(node("Transpose", [name + "1"], [name], perm=perm))
        nodes += [
            node("MatMul", ["q", "k"], ["s0"]),
            node("Mul", ["s0", "scale"], ["s"]),
            node("Softmax", ["s"], ["p"], axis=-1),
            node("MatMul", ["p", "v"], ["o0"]),
            node("Transpose", ["o0"], ["o1"], perm=[0, 2, 1, 3]),
            node("Reshape", ["o1", "merge"], ["o"]),
            node("MatMul", ["o", "wo"], ["c"]),
            node("Add", ["c", "bo"], ["y"]),
        ]
        yield "graph", _model(nodes, {"x": x}, constants), {"x": x}
    elif isinstance(work, QMatmul):
        codes = _unsigned_codes(rest[0], work.bits)
        constants = {"w": codes.reshape(work.n, work.k // work.group_size, -1), "s": rest[1]}
        shape = {"K": work.k, "N": work.n, "bits": work.bits, "block_size": work.group_size}
        level = 4 if work.activations == "int8" else 1
        nodes = [
            node("MatMulNBits", list("xws"), ["y"], domain="com.microsoft", accuracy_level=level, **shape)
        ]
        feeds = {"x": x.astype(np.float32)}
        yield "nbits", _model(nodes, feeds, constants), feeds


def onnxruntime(work: Workload, threads: int) -> Variants:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    for name, model, feeds in _onnx_forms(work):
        session = ort.InferenceSession(model, options)
        yield name, lambda s=session, f=feeds: s.run(None, f)[0]


def openvino(work: Workload, threads: int) -> Variants:
    import openvino as ov
    import openvino.opset13 as ops

    core = ov.Core()
    base = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}

    def request(model: Any, feeds: list[Array], **config: Any) -> Callable[[], Array]:
        infer = core.compile_model(model, "CPU", base | config).create_infer_request()
        for index, array in enumerate(feeds):
            infer.set_input_tensor(index, ov.Tensor(array))
        return lambda: infer.infer(share_outputs=True)[0]

    if isinstance(work, QMatmul):
        x, values, scales = work.inputs()
        codes = _unsigned_codes(values, work.bits)
        shape = ov.Shape([work.n, work.k // work.group_size, work.group_size])
        stored = ov.Tensor(ov.Type.u4 if work.bits == 4 else ov.Type.u8, shape)
        stored.data.view(np.uint8).reshape(-1)[:] = codes.reshape(-1)
        w = ops.convert(ov.op.Constant(stored), "f32")
        w = ops.multiply(ops.subtract(w, np.float32(2 ** (work.bits - 1))), scales[..., None])
        source = ops.parameter(x.shape, np.float32)
        y = ops.matmul(source, ops.reshape(w, [work.n, work.k], False), False, True)
        group = 32 if work.activations == "int8" else 0
        model, feeds = ov.Model([y], [source]), [x.astype(np.float32)]
        yield "compressed", request(model, feeds, DYNAMIC_QUANTIZATION_GROUP_SIZE=group)
        return
    for name, data, named in _onnx_forms(work):
        feeds = list(named.values())
        yield name, request(core.read_model(data), feeds)
        yield name + "-no-snippets", request(core.read_model(data), feeds, SNIPPETS_MODE="DISABLE")


def numpy(work: Workload, threads: int) -> Variants:
    from threadpoolctl import threadpool_limits

    threadpool_limits(threads)
    if isinstance(work, QMatmul):
        x, dense = work.inputs()[0].astype(np.float32), work.dense()
        yield "dense-f32", lambda: x @ dense.T
    elif isinstance(work, Grouped):
        x, weights, ids = work.inputs()
        parts = [(x[ids == g], w.T) for g, w in enumerate(weights) if work.rows[g]]
        yield "mm-loop", lambda: np.concatenate([p @ w for p, w in parts])


ENGINES = {f.__name__: f for f in (shapewise, torch, onnxruntime, openvino, numpy)}
