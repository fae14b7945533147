"""ONNX's own node tests for Attention, MatMul and Softmax, from the installed package."""

import functools
import warnings
from collections import Counter

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.backend.test.loader import load_model_tests  # noqa: E402

from shapewise.onnx import Backend  # noqa: E402

pytestmark = pytest.mark.slow

COUNTS = {"Attention": 93, "MatMul": 7, "Softmax": 7}
"""In onnx 1.24."""
# The expected values are rounded to the narrow type after each step; ours are rounded once.
RTOL = {"float16": 2**-9, "bfloat16": 2**-6}


@functools.cache
def cases():
    """Loaded when first needed, because building every node test takes seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = load_model_tests(kind="node")
    found = {op: [] for op in COUNTS}
    for case in sorted(everything, key=lambda case: case.name):
        nodes = case.model.graph.node
        if "_expanded" not in case.name and len(nodes) == 1 and nodes[0].op_type in found:
            found[nodes[0].op_type].append(case)
    return found


def test_no_case_is_missing():
    assert Counter({op: len(found) for op, found in cases().items()}) >= Counter(COUNTS)


@pytest.mark.parametrize(
    ("op", "index"), [(op, index) for op, count in COUNTS.items() for index in range(count)]
)
def test_node(op, index):
    # The stride takes in the cases that later versions of onnx add.
    for case in cases()[op][index :: COUNTS[op]]:
        prepared = Backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            for actual, expected in zip(prepared.run(inputs), outputs, strict=True):
                assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), case.name
                rtol = RTOL.get(expected.dtype.name, case.rtol)
                np.testing.assert_allclose(
                    actual.astype(np.float64), expected.astype(np.float64), rtol, case.atol, err_msg=case.name
                )
