"""`choose` sees the whole kernel, and may ask for tiles of its own."""

import dataclasses

import numpy as np
import pytest
from support import values
from test_partition import decided

import shapewise as sw
from shapewise.passes.plan import Decision

ARRAYS = [values((500, 24)), values((24, 300), seed=1)]


def best_score(x, w):
    return np.tanh(x @ w).max(-1)


def test_a_policy_reads_the_kernel_s_ops_and_sets_its_blocks():
    asked = {}

    def choose(problem, target, candidates):
        asked[problem.ops] = best = next(c for c in candidates if not c.streams)
        if len(problem.ops) == 1:
            return best
        small, large = (best.replace(block_rows=rows, threads=1) for rows in (5, np.int64(50)))
        assert best.replace() == best and small.estimate != large.estimate
        assert small.scratch_bytes == pytest.approx(5 * 300 * 4, rel=0.01)
        assert large.scratch_bytes == 10 * small.scratch_bytes
        return small.replace(tile_rows=3).because("mine")

    chosen = decided(best_score, ARRAYS, choose).of(Decision)[-1].chosen
    assert list(asked) == [("matmul",), ("tanh",), ("reduce_max",), ("matmul", "tanh", "reduce_max")]
    assert (chosen.tile_rows, chosen.block_rows, chosen.threads, chosen.reason) == (3, 5, 1, "mine")
    alone = asked["matmul",]
    assert alone.scratch_bytes == 4 * alone.block_rows * min(300, alone.block_columns)
    np.testing.assert_allclose(sw.jit(best_score, policy=choose)(*ARRAYS), best_score(*ARRAYS), atol=1e-5)


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("matmul", lambda c: c.replace(block_rows=0), r"block_rows must be an integer in 1\.\.1024, not 0"),
        ("matmul", lambda c: c.replace(tile_rows=2.5), "tile_rows must be an integer"),
        ("matmul", lambda c: c.replace(block_row=8), "did you mean 'block_rows'"),
        ("matmul", lambda c: c.replace(kernel="head"), "kernel cannot be replaced"),
        ("matmul", lambda c: c.replace(splits=2), "have splits"),
        ("matmul", lambda c: c.replace(threads=3), "asks for 3 threads for matmul, which may have 2"),
        ("tanh", lambda c: c.replace(block_rows=8), "sizes its own tasks"),
        ("matmul", lambda c: dataclasses.replace(c.replace(), block_rows=-1), "one of the candidates"),
    ],
)
def test_an_illegal_plan_is_an_error_that_says_why(op, change, message):
    def choose(problem, target, candidates):
        return change(candidates[0]) if problem.ops == (op,) else candidates[0]

    with pytest.raises(sw.ShapewiseError, match=message):
        decided(best_score, ARRAYS, choose)
