"""What a call may and may not depend on, and what it holds."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from front_door import one_op
from support import held_arrays, values

import shapewise as sw
from shapewise.dialects.base import SwOp
from shapewise.graph import Graph
from shapewise.runtime.calls.program import Program, dispatcher_of

BACKENDS = ("native", "numpy", "reference")


@pytest.mark.parametrize("rows", [(20, 17), (17, 20)])
def test_no_result_depends_on_earlier_calls(rows):
    program = sw.compile("""
    func.func @main(%x: tensor<?x8xf32>, %w: tensor<8x8xf32>, %b: tensor<4x8xf32>) -> tensor<4x8xf32> {
      %rest = sw.slice %x {offsets = array<i64: 16, 0>} : (tensor<?x8xf32>) -> tensor<?x8xf32>
      %y = sw.matmul %rest, %w : (tensor<?x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32>
      %z = sw.elementwise %y, %b {kind = "add"} : (tensor<?x8xf32>, tensor<4x8xf32>) -> tensor<4x8xf32>
      func.return %z : tensor<4x8xf32>
    }""")
    w, b = values((8, 8), seed=1), values((4, 8), seed=2)
    for x in map(values, [(count, 8) for count in rows]):
        np.testing.assert_allclose(program(x, w, b), x[16:] @ w + b, atol=1e-5)


@pytest.mark.parametrize("backend", ["function", *BACKENDS])
def test_inputs_that_lie_in_a_cache_are_read_before_it_is_written(backend):
    new, cache = "1x1x6x1xf32", "memref<8x1x1x1xf32>"
    text = one_op("cached_attention", new, q=new, k=new, v=new, keys=cache, values=cache, offset="index")
    step = sw.cached_attention if backend == "function" else sw.compile(text, backend)
    for is_aliased in (False, True, True):  # the later calls find the launch of the first
        keys, cached, other = (np.arange(8, dtype=np.float32).reshape(8, 1, 1, 1) for _ in range(3))
        k = (keys if is_aliased else other)[:6].transpose(1, 2, 0, 3)
        expected = sw.cached_attention(k.copy(), k.copy(), k.copy(), keys.copy(), cached.copy(), 2)
        np.testing.assert_allclose(step(k, k, k, keys, cached, 2), expected, rtol=1e-5)
        assert keys.ravel().tolist() == cached.ravel().tolist() == [0, 1, 0, 1, 2, 3, 4, 5]


def test_constants_are_held_only_in_packed_form():
    text = one_op("qmatmul", "?x1024xf32", x="?x2048xf32", w="1024x2048xi4", scales="1024x1xf32")
    constants = {"w": values((1024, 2048), "i4"), "scales": np.ones((1024, 1), np.float32)}
    x = values((40, 2048), "i4").astype(np.float32)
    with held_arrays() as held:
        program = sw.compile(text, constants=constants)
        for rows in (1, 40):
            assert np.array_equal(program(x[:rows]), x[:rows] @ constants["w"].T)
        assert 2**20 <= held() < 2**21  # the unpacked values alone would be 2**21


def test_the_ambient_policy_steers_the_next_call(monkeypatch, tmp_path):
    asked, a = [], values((3, 3))

    def choose(problem, target, candidates):
        asked.append(problem.op)
        return candidates[0]

    text = one_op("softmax", "3x3xf32", source="3x3xf32")
    free, pinned = sw.compile(text), sw.compile(text, policy="default")
    calls = (lambda: sw.matmul(a, a), lambda: free(a), lambda: pinned(a))
    try:
        for policy in (None, choose, None):
            sw.set_policy(policy)
            for call in calls:
                call()
    finally:
        sw.set_policy(None)
    assert asked == ["matmul", "softmax"]

    (tmp_path / "refuse.py").write_text("def choose(*_): raise KeyError('mine')")
    monkeypatch.setenv("SHAPEWISE_POLICY", str(tmp_path / "refuse.py"))
    with pytest.raises(sw.ShapewiseError, match="mine"):
        sw.matmul(a, a)


def test_a_new_length_in_a_known_bucket_runs_no_shape_rule(monkeypatch):
    program = sw.compile(
        one_op("elementwise", "?x?xf32", 'kind = "add"', a="?x?xf32", b="?x?xf32"), threads=1
    )
    x = values((32, 3))
    program(x, x[:1])
    monkeypatch.setattr(SwOp, "result_shape", None)
    for rows in (25, 31):
        assert np.array_equal(program(x[:rows], x[:1]), x[:rows] + x[:1])


def test_of_six_threads_one_compiles():
    asked, together = [], threading.Barrier(6)

    def choose(problem, target, candidates):
        asked.append(problem)
        return candidates[0]

    def call(_):
        together.wait()
        return function(x)

    x, function = values((3, 5)), sw.jit(lambda x: np.tanh(x), policy=choose)
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_allclose(list(pool.map(call, range(6))), [np.tanh(x)] * 6, atol=1e-6)
    assert len(asked) == 1


def test_programs_share_a_constant_that_they_pack():
    w = values((256, 512))
    programs = []
    with held_arrays() as held:
        for rows, policy in ((1, "default"), (2, "default"), (2, "never")):
            graph = Graph()
            product = graph.argument("x", (rows, 256), "f4") @ graph.constant(w, copy=False)
            programs.append(Program(dispatcher_of(graph.finish([product]), policy=policy, threads=1)))
            np.testing.assert_allclose(programs[-1](w[:rows, :256]), w[:rows, :256] @ w, atol=1e-3)
        assert w.nbytes <= held() < 1.5 * w.nbytes


def test_a_policy_file_is_read_again_after_an_edit(tmp_path):
    (file := tmp_path / "mine.py").write_text("def choose(problem, target, candidates): return candidates[0]")
    function = sw.jit(lambda x: -x)
    sw.set_policy(file)
    try:
        function(values(3))
        file.write_text("def choose(*_): raise KeyError('edited')")
        with pytest.raises(sw.ShapewiseError, match="edited"):
            function(values(4))
    finally:
        sw.set_policy(None)
