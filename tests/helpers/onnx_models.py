"""Small ONNX models for the adapter's tests."""

import numpy as np
from onnx import helper, numpy_helper

rng = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def node(op, inputs, outputs="y", **attributes):
    """Inputs and outputs are names between spaces; "-" leaves one out."""
    names = ([name.strip("-") for name in text.split()] for text in (inputs, outputs))
    domain = "com.microsoft" if op == "MatMulNBits" else None
    return helper.make_node(op, *names, domain=domain, **attributes)


def model(nodes, inputs, constants=None, outputs="y", opset=24):
    """Each input is an array, or the shape of an f32 tensor."""

    def described(name, given):
        dtype, shape = (
            (given.dtype, given.shape) if isinstance(given, np.ndarray) else (np.dtype("f4"), given)
        )
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [described(*pair) for pair in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def nbits(columns, depth, block, bits, zero_points=None, bias=False, dtype=np.float32, **attributes):
    """A MatMulNBits node that reads x, and its constants."""
    groups = -(-depth // block)
    constants = {
        "w": rng.integers(0, 256, (columns, groups, block * bits // 8), np.uint8),
        "scales": floats(columns, groups, dtype=dtype) / 2**bits,
    }
    if zero_points == "packed":
        constants["zero"] = rng.integers(0, 256, (columns, -(-groups * bits // 8)), np.uint8)
    elif zero_points == "float":
        constants["zero"] = rng.integers(0, 2**bits, (columns, groups)).astype(dtype)
    if bias:
        constants["bias"] = floats(columns, dtype=dtype)
    inputs = f"x w scales {'zero' if zero_points else '-'} - {'bias' if bias else '-'}"
    return node(
        "MatMulNBits", inputs, N=columns, K=depth, block_size=block, bits=bits, **attributes
    ), constants
