"""A sink is one more score in the softmax, for a value of zeros."""

import numpy as np
import pytest

import shapewise as sw

BACKENDS = ("reference", "numpy", "native")
SINKS = np.float32([0.5, -2, 3, 90, -np.inf, -90])
Q, K, V = (
    np.random.default_rng(i).standard_normal((2, h, 37, 10), np.float32) for i, h in enumerate((6, 2, 2))
)


def plain(visible, softcap=None):
    scores = Q @ K.repeat(3, 1).mT.astype(np.float64) * 0.7
    weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores) * visible
    total = weights.sum(-1, keepdims=True) + np.exp(SINKS.astype(np.float64))[:, None, None]
    return weights / np.where(total == 0, 1, total) @ V.repeat(3, 1)


@pytest.mark.parametrize("policy", ["fused", "unfused"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sink_is_neither_scaled_nor_capped_nor_hidden(backend, policy):
    mask = np.tri(37, k=-1, dtype=bool)  # the first query sees no key

    @sw.jit(backend=backend, policy=policy)
    def attend(q, k, v, mask, sinks):
        return sw.attention(q, k, v, mask, scale=0.7, softcap=2.0, sinks=sinks)

    np.testing.assert_allclose(attend(Q, K, V, mask, SINKS), plain(mask, 2), atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_prompt_and_a_decoding_step_with_a_cache(backend):
    keys, values = np.zeros((2, 40, 2, 2, 10), np.float32)
    truth = plain(np.tri(37) - np.tri(37, k=-20))

    @sw.jit(backend=backend)
    def attend(q, k, v, keys, values, offset, sinks):
        return sw.cached_attention(q, k, v, keys, values, offset, scale=0.7, window=(19, 0), sinks=sinks)

    for part in (np.s_[0:36], np.s_[36:]):
        mixed = attend(Q[:, :, part], K[:, :, part], V[:, :, part], keys, values, np.int64(part.start), SINKS)
        np.testing.assert_allclose(mixed, truth[:, :, part], atol=1e-5)


@pytest.mark.parametrize(
    ("sinks", "message"),
    [(SINKS[:2], "head counts"), (SINKS[None], "rank 1"), (SINKS.astype(np.float16), "sinks must hold f32")],
)
def test_sinks_of_another_shape_or_type_are_refused(sinks, message):
    with pytest.raises(sw.ShapewiseError, match=message):
        sw.attention(Q, K, V, sinks=sinks)


def test_generic_ir_that_was_stored_without_a_count_of_sinks_is_read():
    heads = "tensor<2x2x37x10xf32>"
    text = f"""func.func @main(%k: {heads}) -> {heads} {{
      %out = "sw.attention"(%k, %k, %k) <{{operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0, 0, 0, 0>}}>
        : ({heads}, {heads}, {heads}) -> {heads}
      func.return %out : {heads}
    }}"""
    expected = sw.jit(lambda k: sw.attention(k, k, k), backend="reference")(K)
    assert np.array_equal(sw.compile(text, "reference")(K), expected)
