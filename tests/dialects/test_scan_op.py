"""A faulty `sw.scan` gets a located error."""

from pathlib import Path

import pytest

import shapewise as sw

TEXT = (Path(__file__).parents[1] / "passes/filecheck/scan.mlir").read_text()


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (
            "%next, %sum : !state, tensor<4x1xf32>",
            "%sum, %sum : tensor<4x1xf32>, tensor<4x1xf32>",
            "next states",
        ),
        ("%next, %sum : !state, tensor<4x1xf32>", "%next : !state", "the results must be"),
        ("elementwise %s, %d", "elementwise %s, %decay", "value defined out of"),
        ("{states = 1,", "{states = 3,", "fewer operands"),
        ("{states = 1,", "{states = 0,", "the step's arguments must be"),
        ("inputs = 1}", "inputs = 0}", "inputs must be an integer of at least 1"),
        ("inputs = 1}", "input = 1}", "unknown attribute"),
        ("%sum = ", "%o = sw.argsort %x : (!state) -> tensor<4x8xi64>\n%sum = ", "cannot stand in the step"),
        ("sw.yield %next, %sum : !state, tensor<4x1xf32>", "", "yield|terminator"),
    ],
)
def test_fault(right, wrong, message):
    with pytest.raises(sw.ShapewiseError, match=rf"<text>:\d+:\d+: error: .*({message})"):
        sw.compile(TEXT.replace(right, wrong), backend="reference")
