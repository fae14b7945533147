"""Attention's kernels: narrow keys, caches, extreme values and the work that they skip."""

import numpy as np
import pytest
from front_door import one_op
from support import BF16, plan, run_both, values

import shapewise as sw

PLANS = {
    "queries": plan("queries", tile_rows=8, block_rows=16, block_columns=16),
    "head": plan("head", tile_rows=4, block_rows=8, block_columns=16),
    "unfused": plan("blocked", fused=False, tile_rows=4, block_rows=16, block_columns=16),
}


@pytest.mark.parametrize(("kernel", "element"), [("queries", "f16"), ("head", "bf16"), ("unfused", "f16")])
def test_narrow_keys_beside_f32_queries(kernel, element):
    q, kv = "1x4x3x12xf32", f"1x2x21x12x{element}"
    k, v = values((2, 1, 2, 21, 12), element)
    run_both(one_op("attention", q, PLANS[kernel], q=q, k=kv, v=kv), q=values((1, 4, 3, 12)), k=k, v=v)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_new_keys_are_rounded_into_a_narrow_cache(dtype):
    q, k, v = values((3, 2, 2, 5, 12))
    keys, cached_values = np.zeros((2, 9, 2, 2, 12), dtype)
    result = sw.cached_attention(q, k, v, keys, cached_values, 0)
    assert np.array_equal(keys[:5], k.astype(dtype).transpose(2, 0, 1, 3))
    rounded = (x.astype(dtype).astype(np.float32) for x in (k, v))
    np.testing.assert_allclose(result, sw.attention(q, *rounded, causal="lower_right"), atol=1e-5)
