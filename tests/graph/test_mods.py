"""`score_mod` and `mask_mod`, against attention spelled out in NumPy."""

import random
from functools import partial

import numpy as np
import pytest
from counting import multiply_adds
from random_cases import AnyCandidate
from support import values

import shapewise as sw
from shapewise.dialects.errors import ShapewiseError

SLOPES = np.float32([0.5, 0.25, 0.125, 0.0625])
DOCUMENT = np.arange(64) // 11


def alibi(slopes):
    return lambda score, b, h, i, j: score * (b + 1) - slopes[h] * abs(i - j)


def near_in_document(document):
    return lambda b, h, i, j: (document[i] == document[j]) & (i - j < 5 + h)


def spelled_out(q, k, v, score_mod, mask_mod, first=0, shown=True, softcap=None):
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], 1).astype(np.float64) for x in (k, v))
    b, h, i, j = np.ix_(*map(range, (*q.shape[:3], k.shape[2])))
    scores = score_mod(q @ k.mT / np.sqrt(q.shape[3]), b, h, i + first, j)
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    scores = np.where(mask_mod(b, h, i + first, j) & shown, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def only(kernel):
    def choose(problem, target, candidates):
        return next(
            c
            for c in candidates
            if not problem.is_attention or (c.kernel if c.fused else "unfused") == kernel
        )

    return choose


@pytest.mark.parametrize("backend", ["native", pytest.param("numpy", marks=pytest.mark.slow), "reference"])
@pytest.mark.parametrize("kernel", ["queries", "head", "unfused"])
def test_mods_come_before_softcap_and_count_from_the_causal_position(kernel, backend):
    @sw.jit(backend=backend, policy=only(kernel), dynamic={"q": [2], "k": [2], "v": [2]})
    def attend(q, k, v, lengths, slopes, document):
        mods = {"score_mod": alibi(slopes), "mask_mod": near_in_document(document)}
        return sw.attention(q, k, v, causal="lower_right", kv_lengths=lengths, softcap=3, **mods)

    q, (k, v), lengths = values((2, 4, 11, 5)), values((2, 2, 2, 30, 5), seed=1), np.array([30, 17])
    first = lengths[:, None, None, None] - 11
    causal = np.arange(30) <= first + np.arange(11)[:, None]
    expected = spelled_out(q, k, v, alibi(SLOPES), near_in_document(DOCUMENT), first, causal, softcap=3)
    np.testing.assert_allclose(attend(q, k, v, lengths, SLOPES, DOCUMENT), expected, atol=2e-5)


@pytest.mark.slow
def test_a_cache_may_be_longer_than_the_tables_of_its_mods():
    q, (k, v) = values((2, 4, 40, 8)), values((2, 2, 2, 40, 8), seed=1)
    caches = np.full((2, 200, 2, 2, 8), np.nan, np.float32)
    mods = {"score_mod": alibi(SLOPES), "mask_mod": near_in_document(DOCUMENT[:40])}
    steps = [
        sw.cached_attention(*(x[:, :, start:stop] for x in (q, k, v)), *caches, start, **mods)
        for start, stop in ((0, 38), (38, 39), (39, 40))
    ]
    expected = spelled_out(q, k, v, *mods.values(), shown=np.tri(40, dtype=bool))
    np.testing.assert_allclose(np.concatenate(steps, 2), expected, atol=2e-5)


@pytest.mark.slow
def test_lookups_by_both_positions_and_constant_results():
    q, k, v = values((3, 1, 4, 20, 4))
    table = values((4, 39), seed=1)
    mods = {"score_mod": lambda score, b, h, i, j: score + table[h, i - j + 19], "mask_mod": lambda *_: True}
    np.testing.assert_allclose(sw.attention(q, k, v, **mods), spelled_out(q, k, v, *mods.values()), atol=2e-5)
    mean = sw.attention(q, k, v, score_mod=lambda *_: 0)
    np.testing.assert_allclose(mean, np.broadcast_to(v.mean(2, keepdims=True), v.shape), atol=1e-6)


def test_equal_ops_with_other_mods_are_other_kernels():
    def both(x):
        y = sw.attention(x, x, x, mask_mod=lambda b, h, i, j: i >= j)
        return sw.attention(y, y, y, mask_mod=lambda b, h, i, j: i <= j) * 2 + x

    x = values((1, 2, 9, 4))
    np.testing.assert_allclose(sw.jit(both)(x), sw.jit(both, backend="reference")(x), atol=1e-5)


def test_keys_that_a_mod_hides_cost_no_arithmetic_and_no_temporary():
    x, document = values((1, 1, 192, 2)), np.arange(192) // 24
    plain = sw.jit(lambda x: sw.attention(x, x, x)).ir(x)
    masked = sw.jit(lambda x, d: sw.attention(x, x, x, mask_mod=lambda b, h, i, j: d[i] == d[j])).ir(
        x, document
    )
    assert "192x192" not in masked
    plain, masked = (
        text.removeprefix("builtin.module {").rstrip().removesuffix("}") for text in (plain, masked)
    )
    assert multiply_adds(masked, x=x, d=document) < 0.25 * multiply_adds(plain, x=x)


@pytest.mark.parametrize(
    ("mods", "message"),
    [
        ({"mask_mod": lambda b, h, i, j: i - j}, "must return booleans, not i32"),
        ({"score_mod": lambda b, h, i, j: 0}, r"must be a function of \(score, b, h, i, j\)"),
        ({"mask_mod": 3}, "mask_mod must be a function"),
        ({"score_mod": lambda score, b, h, i, j: (score + j).max()}, "element by element"),
        ({"mask_mod": lambda b, h, i, j: i > 0 and j > 0}, "test_mods.py.*no truth value"),
        ({"score_mod": lambda score, b, h, i, j: SLOPES[j]}, "test_mods.py.*id 4 is out of range"),
    ],
)
def test_a_bad_mod_is_named(mods, message):
    x = values((1, 2, 9, 4))
    with pytest.raises(ShapewiseError, match=message):
        sw.attention(x, x, x, **mods)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_plans_and_masks(seed):
    draw = random.Random(seed)
    batch, group, size = draw.choice((1, 2)), draw.choice((1, 2, 4)), draw.randint(1, 20)
    window, keys = draw.choice((None, (9, 30), (70, -1))), draw.randint(1, 300)
    document = np.cumsum(values((2, 300), seed=seed) > 1.8, 1)
    mods = alibi(SLOPES), lambda b, h, i, j, d=document: (d[b, i] == d[b, j]) | (j < h)

    @sw.jit(policy=AnyCandidate(draw.random()), dynamic={"q": [2], "mask": [0]})
    def attend(q, k, v, mask, slopes, document):
        return sw.attention(
            q, k, v, mask, window=window, score_mod=alibi(slopes), mask_mod=partial(mods[1], d=document)
        )

    for queries in draw.randint(1, 7), draw.randint(8, 130):
        q, (k, v) = (
            values((batch, 4, queries, size)),
            values((2, batch, 4 // group, keys, size), "f16", seed=1),
        )
        ahead = np.arange(keys) - np.arange(queries)[:, None]
        mask = (ahead < draw.randint(0, keys)) & (np.arange(keys) // 40 % 3 != 1)
        before, after = window or (keys + queries, -1)
        shown = mask & (ahead >= -before) & ((ahead <= after) | (after < 0))
        expected = spelled_out(q, k, v, *mods, shown=shown)
        np.testing.assert_allclose(attend(q, k, v, mask, SLOPES, document), expected, atol=1e-4)
