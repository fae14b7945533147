"""The layers of docs/tracing.md, and how many programs the plain functions compile."""

import inspect
import runpy

import numpy as np
import pytest
from front_door import EXAMPLES, ROOT
from support import values

import shapewise as sw
from shapewise.runtime.calls.variants import Variants
from shapewise.tracing import functions

LLAMA, BERT = (runpy.run_path(str(EXAMPLES / f"{name}_layer.py")) for name in ("llama", "bert"))


def attend(q, k, v, visible):
    """On [..., tokens, heads, size]."""
    scores = np.where(visible, np.einsum("...ihd,...jhd->...hij", q, k) / q.shape[-1] ** 0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("...hij,...jhd->...ihd", weights / weights.sum(-1, keepdims=True), v)


def normalized(x, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def test_the_llama_layer_in_steps_is_the_whole_sequence_in_numpy():
    w, gains = LLAMA["random_weights"](24, 12, 40)
    x = values((7, 24))
    q, k, v = (normalized(x.astype(float), 1e-5) * gains["attention_norm"] @ w[n].T for n in "qkv")
    turns = np.exp(1j * np.arange(7)[:, None, None] * 10000 ** (-np.arange(3) / 3))
    q, k = ((y[..., :3] + 1j * y[..., 3:]) * turns for y in (q.reshape(7, 4, 6), k.reshape(7, 2, 6)))
    k, v = k.view(float).repeat(2, 1), v.reshape(7, 2, 6).repeat(2, 1)
    y = x + attend(q.view(float), k, v, np.tri(7)).reshape(7, 24) @ w["o"].T
    h = normalized(y, 1e-5) * gains["mlp_norm"]
    expected = y + (h @ w["gate"].T / (1 + np.exp(-h @ w["gate"].T)) * (h @ w["up"].T)) @ w["down"].T

    weights, caches = {name: sw.pack_weights(w[name]) for name in w} | gains, np.zeros((2, 9, 1, 2, 6), "f4")
    steps = [LLAMA["llama_layer"](x[a:b], weights, *caches, np.int64(a)) for a, b in ((0, 5), (5, 6), (6, 7))]
    np.testing.assert_allclose(np.concatenate(steps), expected, atol=2e-5)


def test_the_bert_layer_on_a_padded_batch():
    from math import erf

    linears, norms = BERT["random_weights"](12, 20)
    x, lengths = values((2, 5, 12)), np.array([5, 3])

    def linear(y, name):
        return y @ linears[name][0].T.astype(float) + linears[name][1]

    def norm(y, name):
        return normalized(y - y.mean(-1, keepdims=True), 1e-12) * norms[name][0] + norms[name][1]

    heads = (linear(x, name).reshape(2, 5, 3, 4) for name in "qkv")
    mixed = attend(*heads, np.arange(5) < lengths.reshape(2, 1, 1, 1)).reshape(x.shape)
    up = linear(y := norm(x + linear(mixed, "o"), "attention_norm"), "up")
    expected = norm(y + linear(up * (1 + np.vectorize(erf)(up / 2**0.5)) / 2, "down"), "mlp_norm")
    weights = {name: (sw.pack_weights(w), bias) for name, (w, bias) in linears.items()} | norms
    np.testing.assert_allclose(BERT["bert_layer"](x, lengths, weights, heads=3), expected, atol=2e-5)


def test_the_docs_show_those_layers():
    page = (ROOT / "docs" / "tracing.md").read_text()
    assert all(inspect.getsource(f.__wrapped__) in page for f in (LLAMA["llama_layer"], BERT["bert_layer"]))


@pytest.fixture
def compiles(monkeypatch):
    """The programs that are built from now on, as in a new process."""
    built, build = [], Variants._build
    for function in (functions._attention, functions._matmul):
        for name in ("_contexts", "_states", "_variants"):
            monkeypatch.setattr(function, name, {})
    monkeypatch.setattr(Variants, "_build", lambda *given: built.append(given) or build(*given))
    return built


@pytest.mark.slow
def test_a_growing_matrix_costs_a_handful_of_compiles(compiles):
    q, k = values((1, 64)), values((300, 64), seed=1)
    for length in range(1, 300):
        np.testing.assert_allclose(scores := sw.matmul(q, k[:length].T), q @ k[:length].T, atol=1e-4)
    first = len(compiles)
    for length in range(1, 300):
        np.testing.assert_allclose(
            sw.matmul(scores[:, :length], k[:length]), scores[:, :length] @ k[:length], atol=1e-3
        )
    assert first <= 8 and len(compiles) - first <= 8, (first, len(compiles))


@pytest.mark.slow
@pytest.mark.parametrize("option", ["scale", "softcap", "window"])
def test_each_new_option_of_attention_needs_no_compile(compiles, option):
    q, k, v = values((3, 1, 1, 12, 4))
    for number in range(1, 12):
        options = {option: (number, 0) if option == "window" else number / 4}
        expected = sw.jit(lambda *x, given=options: sw.attention(*x, **given), backend="reference")(q, k, v)
        for _ in range(2):
            np.testing.assert_allclose(sw.attention(q, k, v, **options), expected, atol=1e-5)
    assert len(compiles) == 1
    with pytest.raises(sw.ShapewiseError, match=option):
        sw.attention(q, k, v, **{option: (-2, 0) if option == "window" else np.nan})


def test_a_fresh_lambda_needs_no_compile_and_sees_its_arrays_change(compiles):
    (q, k, v), slopes, (i, j) = values((3, 1, 2, 5, 4)), np.ones(2, np.float32), np.ogrid[:5, :5]

    def biased(slopes):
        return sw.attention(q, k, v, score_mod=lambda score, b, h, i, j: score + slopes[h] * (j - i))

    results = []
    for slopes[:] in ([1, 2], [0.5, 0], [3, 1]):
        results += [
            (biased(given), (given[:, None, None] * (j - i)).astype("f4")) for given in (slopes, -slopes)
        ]
    assert len(compiles) == 1
    for result, bias in results:
        np.testing.assert_allclose(result, sw.attention(q, k, v, bias), atol=1e-5)
