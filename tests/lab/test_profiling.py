"""The profile's report. Its times are real, so only what follows from them is checked."""

import json
from itertools import pairwise

import numpy as np
import pytest
from front_door import example, one_op, shapewise

import shapewise as sw
from shapewise.lab.compiled import Compiled
from shapewise.lab.profiling import profile
from shapewise.lab.subjects import Subject
from shapewise.mlir import read_module

SQUARE = "tensor<8x8xf32>"


def kernels_of(text, shapes=None, policy=None):
    return profile(Compiled(Subject("test", read_module(text), shapes=shapes or {}), policy, threads=1))


@pytest.mark.parametrize(("rows", "bound"), [(1, "bytes"), (301, "flops")])
def test_work_is_counted_at_the_calls_sizes_and_the_floor_is_the_slower_resource(rows, bound):
    text = one_op("matmul", "?x512xf32", a="?x512xf32", b="512x512xf32")
    kernels, target = kernels_of(text, {"a": (rows, 512)})
    (kernel,) = (kernel for kernel in kernels if kernel.demand)
    assert kernel.demand[:2] == (2 * rows * 512 * 512, 4 * (512 * 512 + 2 * rows * 512))
    arithmetic = kernel.demand.flops / target.profile.rates.per_second["flops"][0]
    assert kernel.floor == arithmetic if bound == "flops" else kernel.floor > arithmetic
    assert float(kernel.figures()["GFLOP/s"]) == pytest.approx(
        kernel.demand.flops / kernel.seconds / 1e9, abs=0.06
    )


def test_ops_that_share_a_place_keep_their_own_work():
    kernels, _ = kernels_of(
        f"""func.func @main(%a: {SQUARE}, %b: tensor<8x3xf32>) -> tensor<8x3xf32> {{
          %c = sw.matmul %a, %a : ({SQUARE}, {SQUARE}) -> {SQUARE} loc("f.py":7:1)
          %d = sw.matmul %c, %b {{policy = "never"}} : ({SQUARE}, tensor<8x3xf32>) -> tensor<8x3xf32> loc("f.py":7:1)
          func.return %d : tensor<8x3xf32>
        }}"""
    )
    assert [(k.location, k.demand.flops) for k in kernels if k.demand] == [
        ("f.py:7:1", 1024),
        ("f.py:7:1", 384),
    ]


def test_a_fusion_counts_all_its_arithmetic_and_only_the_bytes_at_its_border_at_each_call():
    layer = sw.jit(lambda x, w: np.tanh(x @ w) + x, inline=False)
    x = np.ones((32, 32), np.float32)
    kernels, _ = kernels_of(sw.jit(lambda x, w: layer(layer(x, w), w)).ir(x, x), policy="fused")
    first, second = (kernel.demand for kernel in kernels if kernel.demand)
    assert first == second and first.flops > 2 * 32**3 and first.bytes == 3 * x.nbytes and first.estimate > 0


def test_the_chrome_trace_has_the_kernels_of_the_table(tmp_path):
    status, out, _ = shapewise("run", example("tiny_mha"), "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert status == 0 and out.endswith(f" in {len(events)} kernels\n")
    for event, line in zip(events, out.splitlines()[-1 - len(events) :]):
        assert event["ph"] == "X" and all(text in line for text in (event["name"], *event["args"].values()))
    assert all(a["ts"] + a["dur"] == b["ts"] and a["dur"] > 0 for a, b in pairwise(events))
    assert {"GFLOP/s", "GB/s", "of floor", "estimate"} <= {key for event in events for key in event["args"]}
