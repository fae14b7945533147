"""The profile's report. Its times are real, so only what follows from them is checked."""

import json
from itertools import pairwise

import numpy as np
import pytest
from front_door import example, one_op, shapewise

import shapewise as sw
from shapewise.lab import profiling
from shapewise.lab.compiled import Compiled
from shapewise.lab.outline import Outline
from shapewise.lab.subjects import Subject
from shapewise.machine.target import find_target
from shapewise.mlir import read_module

SQUARE = "tensor<8x8xf32>"


def rows_of(text, shapes=None, policy=None):
    """Those with figures."""
    outline = Outline(Compiled(Subject("test", read_module(text), shapes=shapes or {}), policy, threads=1))
    return [row for row in profiling.rows_of(outline, profiling.time_kernels(outline)) if row.price]


@pytest.mark.parametrize(("rows", "bound"), [(1, "bytes"), (301, "flops")])
def test_work_is_counted_at_the_calls_sizes_and_the_floor_is_the_slower_resource(rows, bound):
    (row,) = rows_of(one_op("matmul", "?x512xf32", a="?x512xf32", b="512x512xf32"), {"a": (rows, 512)})
    assert row.price[:2] == (4 * (512 * 512 + 2 * rows * 512), 2 * rows * 512 * 512)
    arithmetic = row.price.flops / find_target().profile.rates.per_second["flops"][0]
    assert row.floor == arithmetic if bound == "flops" else row.floor > arithmetic
    assert float(row.figures()["GFLOP/s"]) == pytest.approx(row.price.flops / row.seconds / 1e9, abs=0.06)


def test_ops_that_share_a_place_keep_their_own_work():
    text = f"""func.func @main(%a: {SQUARE}, %b: tensor<8x3xf32>) -> tensor<8x3xf32> {{
      %c = sw.matmul %a, %a : ({SQUARE}, {SQUARE}) -> {SQUARE} loc("f.py":7:1)
      %d = sw.matmul %c, %b : ({SQUARE}, tensor<8x3xf32>) -> tensor<8x3xf32> loc("f.py":7:1)
      func.return %d : tensor<8x3xf32>
    }}"""
    found = [(row.place, row.price.flops) for row in rows_of(text, policy="never")]
    assert found == [("f.py:7:1", 1024), ("f.py:7:1", 384)]


def test_equal_layers_add_up_and_a_fusion_counts_only_the_bytes_at_its_border():
    layer = sw.jit(lambda x, w: np.tanh(x @ w) + x, inline=False)
    x = np.ones((32, 32), np.float32)
    (row,) = rows_of(sw.jit(lambda x, w: layer(layer(x, w), w)).ir(x, x), policy="fused")
    assert row.runs == 2 and row.price.flops > 2 * 32**3 and row.price.bytes == 3 * x.nbytes


def test_a_product_with_an_epilogue_counts_its_weights():
    weights = sw.pack_weights(np.ones((512, 512), np.float32), quantize="int8")
    text = sw.jit(lambda x: np.tanh(sw.qmatmul(x, weights) + x)).ir(np.ones((1, 512), np.float32))
    (row,) = rows_of(text, policy="fused")
    assert "tanh" in row.name and row.price.bytes == pytest.approx(weights.nbytes, rel=0.05)


def test_the_kernels_of_a_helper_are_told_apart_by_its_callers(tmp_path):
    lines = [
        "def helper(x): return x @ x",
        "def middle(x): return helper(x)",
        "def f(x):",
        "    y = middle(x)",
    ]
    (tmp_path / "f.py").write_text("\n".join([*lines, "    return middle(y)"]))
    out = shapewise("run", f"{tmp_path}/f.py:f", "--shape", "x=8x8", "--policy", "never", "--profile").out
    assert "f.py:1:23 from f.py:4:9" in out and "f.py:1:23 from f.py:5:12" in out


def test_the_chrome_trace_has_the_kernels_of_the_table(tmp_path):
    status, out, _ = shapewise("run", example("tiny_mha"), "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert status == 0 and out.endswith(f" in {len(events)} kernels\n")
    for event, line in zip(events, out.splitlines()[-1 - len(events) :]):
        assert event["ph"] == "X" and all(text in line for text in (event["name"], *event["args"].values()))
    assert all(a["ts"] + a["dur"] == b["ts"] and a["dur"] > 0 for a, b in pairwise(events))
    assert {"GFLOP/s", "GB/s", "of floor", "estimate"} <= {key for event in events for key in event["args"]}
