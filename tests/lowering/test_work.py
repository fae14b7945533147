"""Work that must be skipped is counted, not timed: the NumPy runtime runs the loops that native code does."""

import numpy as np
import pytest
from counting import decision_for, multiply_adds
from front_door import one_op
from support import plan, values


@pytest.mark.parametrize("kernel", ["queries", "head"])
def test_hidden_key_blocks_are_skipped(kernel):
    heads, tiles = "1x1x192x2xf32", plan(kernel, tile_rows=4, block_rows=16, block_columns=16)
    inputs = dict(zip("qkv", values((3, 1, 1, 192, 2))))

    def work(attributes, length=192):
        text = one_op("attention", heads, attributes + tiles, q=heads, k=heads, v=heads, kv_lengths="1xi64")
        return multiply_adds(text, **inputs, kv_lengths=np.array([length]))

    everything = work("")
    assert work('causal = "upper_left", ') < 0.62 * everything
    assert work("window = array<i64: 7, 0>, ") < 0.22 * everything
    assert work("", length=16) < 0.12 * everything


def experts(attributes):
    return one_op("grouped_matmul", "?x32xf32", attributes, x="?x16xf32", w="4x32x16xf32", group_ids="?xi64")


def rows_for(ids):
    return {"x": values((len(ids), 16)), "w": values((4, 32, 16)), "group_ids": np.array(ids, np.int64)}


ADAPTIVE = plan("adaptive", tile_rows=6, block_rows=48, block_columns=64)


def test_padding_rows_and_empty_groups_cost_no_arithmetic():
    ids = [0, 0, 0, 2]
    assert multiply_adds(experts(ADAPTIVE), **rows_for([-1] * 50)) == 0
    aligned = [0, 0, 0, *[-1] * 125, 2, *[-1] * 127]
    assert multiply_adds(experts(ADAPTIVE), **rows_for(aligned)) == multiply_adds(
        experts(ADAPTIVE), **rows_for(ids)
    )


def test_rows_past_the_counts_cost_no_arithmetic():
    text = one_op(
        "grouped_matmul", "4x?x32xf32", ADAPTIVE, x="4x?x16xf32", w="4x32x16xf32", row_counts="4xi64"
    )
    few, many = (
        multiply_adds(text, x=values((4, rows, 16)), w=values((4, 32, 16)), row_counts=np.array([3, 0, 1, 0]))
        for rows in (3, 128)
    )
    assert few == many > 0


def test_the_row_tile_follows_the_rows():
    """deepseek-ai/DeepGEMM #85"""
    decision = decision_for(experts(""))
    fixed = next(candidate for candidate in decision.candidates if candidate.align_rows == 128)
    assert decision.chosen.align_rows == 1

    def work(candidate, rows):
        fields = {name: value for name, value in candidate.as_dict().items() if name != "kernel"}
        return multiply_adds(experts(plan(candidate.kernel, **fields)), **rows_for([1] * rows))

    per_row = work(fixed, 128) / 128
    assert work(fixed, 1) == work(fixed, 128)
    for rows in (1, 2, 7, 30):
        assert work(decision.chosen, rows) <= (rows + 3) * per_row
