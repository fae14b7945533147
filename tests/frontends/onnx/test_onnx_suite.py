"""ONNX's own node tests for every op that we claim, from the installed package."""

import functools
import re
import warnings

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.backend.test.loader import load_model_tests  # noqa: E402

import shapewise as sw  # noqa: E402
from shapewise.onnx import Backend  # noqa: E402
from shapewise.onnx.graph import NBITS  # noqa: E402
from shapewise.onnx.rules import RULES  # noqa: E402

pytestmark = pytest.mark.slow

COUNTS = {"Attention": 93, "MatMul": 7, "Softmax": 7}
"""These all pass natively; the counts are those of onnx 1.24."""
REFUSED = re.compile(
    r"DOUBLE|float64|FLOAT[48]|to_U?INT[24]|_e5m2|float4e2m1|_string|^quantizelinear_(e4m3fn|u?int[24])"
    r"|^cumsum_(?!.*int32)|^identity_(sequence|opt)|^mod_.*float"
)
"""The cases that the documented limits rule out. Each must pass or be refused; all others must pass."""
# The expected values are rounded to the narrow type after each step; ours are rounded once.
RTOL = {"float16": 2**-9, "bfloat16": 2**-6}


@functools.cache
def cases():
    """Loaded when first needed, because building every node test takes seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = load_model_tests(kind="node")
    found = {op: [] for op in RULES}
    for case in sorted(everything, key=lambda case: case.name):
        nodes = case.model.graph.node
        if "_expanded" not in case.name and len(nodes) == 1 and nodes[0].op_type in found:
            found[nodes[0].op_type].append(case)
    return found


def arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def check(case, backend):
    for inputs, outputs in case.data_sets:
        results = Backend.prepare(case.model, backend=backend).run(arrays(inputs))
        for actual, expected in zip(results, arrays(outputs), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case.name
            rtol = RTOL.get(expected.dtype.name, case.rtol)
            np.testing.assert_allclose(
                actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol, err_msg=case.name
            )


@pytest.mark.parametrize(
    ("op", "index"), [(op, index) for op, count in COUNTS.items() for index in range(count)]
)
def test_node(op, index):
    assert len(cases()[op]) >= COUNTS[op]
    # The stride takes in the cases that later versions of onnx add.
    for case in cases()[op][index :: COUNTS[op]]:
        check(case, "native")


# All the cases of Einsum are in f64.
@pytest.mark.parametrize("op", sorted(RULES.keys() - {*COUNTS, NBITS, "Einsum"}))
def test_op(op):
    passed = 0
    for case in cases()[op]:
        try:
            # Compiling takes most of the time, and the cases of one op differ mostly in their translation.
            check(case, "reference" if passed % 3 else "native")
            passed += 1
        except sw.ShapewiseError:
            if not REFUSED.search(case.name.removeprefix("test_")):
                raise
    assert passed
