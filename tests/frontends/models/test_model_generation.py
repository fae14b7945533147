"""Running small models against a plain implementation: the cache, batches, beams and sampling.

These need no extra, so `make test` always runs them.
"""

import subprocess
import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from language_models import EXPERTS, ODD, plain_logits, random_ids, random_llama, save_folder

from shapewise import ShapewiseError
from shapewise.models import load
from shapewise.models.sampling import Sampling, best_continuation

DENSE = ODD | {"rope_theta": 100.0, "eos_token_id": None}
SPARSE = DENSE | EXPERTS | {"model_type": "mixtral"}
TENSORS, PROMPT = random_llama(DENSE), random_ids(20)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_folder(tmp_path_factory.mktemp("model"), TENSORS, DENSE)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, None)


@pytest.fixture
def reads(model, monkeypatch):
    """The arguments of each call that the model makes."""
    calls, step = [], model._step
    monkeypatch.setattr(model, "_step", lambda *given: calls.append(given) or step(*given))
    return calls


def plain_greedy(prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(plain_logits(TENSORS, DENSE, ids)[-1].argmax()))
    return ids[len(prompt) :]


def test_logits_and_log_probs_are_those_of_a_plain_implementation(model):
    truth = plain_logits(TENSORS, DENSE, PROMPT)
    np.testing.assert_allclose(model.logits(PROMPT), truth, atol=1e-4)
    truth -= np.logaddexp.reduce(truth, 1, keepdims=True)
    np.testing.assert_allclose(model.log_probs(PROMPT), truth[range(19), PROMPT[1:]], atol=1e-4)
    assert model.log_probs([5]).shape == (0,) and model.log_probs([5]).dtype == np.float32


def test_so_are_those_of_experts(tmp_path):
    tensors = random_llama(SPARSE)
    logits = load(save_folder(tmp_path, tensors, SPARSE), None).logits(PROMPT)
    np.testing.assert_allclose(logits, plain_logits(tensors, SPARSE, PROMPT), atol=1e-4)


@pytest.mark.slow
def test_a_prompt_of_several_chunks(model):
    ids = random_ids(340)
    truth = plain_logits(TENSORS, DENSE, ids)
    truth -= np.logaddexp.reduce(truth, 1, keepdims=True)
    np.testing.assert_allclose(model.log_probs(ids), truth[range(339), ids[1:]], atol=1e-3)
    for length in (230, 340):  # the last token is in a chunk of each kind
        assert list(model.generate(ids[:length], 2)) == plain_greedy(ids[:length], 2)


def test_decoding_picks_what_a_plain_implementation_would(model):
    assert list(model.generate(PROMPT, 6)) == plain_greedy(PROMPT, 6)
    assert list(model.generate(PROMPT, 0)) == []


def test_a_batch_gives_each_prompt_its_own_answer_until_it_ends(model, monkeypatch):
    prompts = [PROMPT, PROMPT[:1], random_ids(37)]
    alone = [plain_greedy(prompt, 6) for prompt in prompts]
    assert list(model.generate_batch(prompts, 6)) == [list(step) for step in zip(*alone)]
    monkeypatch.setattr(model, "config", replace(model.config, end_ids=frozenset([end := alone[0][2]])))
    cut = [[None if end in ids[:at] else ids[at] for at in range(6)] for ids in alone]
    assert cut[0][3] is None and list(model.generate_batch(prompts, 6)) == [list(step) for step in zip(*cut)]


def test_a_seeded_sequence_draws_in_a_batch_what_it_draws_alone(model):
    options = {"temperature": 1, "seed": 1}
    first, other, again = zip(*model.generate_batch([PROMPT, PROMPT[:3], PROMPT], 12, **options))
    assert list(first) == list(model.generate(PROMPT, 12, **options)) != list(again)
    assert list(other) == list(model.generate(PROMPT[:3], 12, **options))
    assert list(first) != list(model.generate(PROMPT, 12, temperature=1, seed=2))


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["int4", None])
@pytest.mark.parametrize("sizes", [DENSE, SPARSE], ids=["dense", "experts"])
def test_invariant_logits_have_the_same_bits_in_any_chunk_batch_and_thread_count(sizes, weights, tmp_path):
    folder = save_folder(tmp_path, random_llama(sizes), sizes)
    prompts = [random_ids(60), random_ids(50), random_ids(55)]
    alone = list(map(load(folder, weights, context=200, policy="invariant").logits, prompts))
    model = load(folder, weights, context=200, policy="invariant", threads=1)
    assert np.array_equal(model.logits(prompts[0][:5]), alone[0][:5])
    step, (_, caches, _), _ = model.phase("decode", batch=3)
    for at in range(50):
        offsets = np.maximum(0, at - np.array([0, 7, 20]))  # the later rows repeat their first token
        logits = step(np.array([[ids[i]] for ids, i in zip(prompts, offsets)]), caches, offsets)
        assert np.array_equal(logits, [whole[i] for whole, i in zip(alone, offsets)])


def test_beams_follow_their_parents_through_the_cache(model):
    texts = [PROMPT]

    def afresh(parents, ids):
        texts[:] = [[*texts[parent], token] for parent, token in zip(parents, ids)]
        return np.array([plain_logits(TENSORS, DENSE, text)[-1] for text in texts])

    expected = best_continuation(plain_logits(TENSORS, DENSE, PROMPT)[-1:], afresh, 9, 3, frozenset())
    assert model.beam_search(PROMPT, 9, beams=3) == expected != plain_greedy(PROMPT, 9)
    # The rows that the beams wrote to are of no use to the next run.
    prompts = [[*PROMPT, 1], [*PROMPT, 2], [*PROMPT, 3]]
    assert next(model.generate_batch(prompts, 1)) == [plain_greedy(prompt, 1)[0] for prompt in prompts]


def test_a_second_turn_reads_only_its_new_tokens(model, reads):
    def first_offset(prompt):
        reads.clear()
        assert list(model.generate(prompt, 3)) == plain_greedy(prompt, 3)
        return reads[0][2][0]

    turn = [*PROMPT, *model.generate(PROMPT, 4), 7, 8, 9]
    assert first_offset(turn) == len(PROMPT) + 3
    assert first_offset([*turn[:18], 1, 2, 3]) == 18
    assert first_offset([*turn[:18], 1, 2, 3]) == 0  # a call that is repeated gives the same bits
    assert first_offset([*turn[:2], *random_ids(9)]) == 0


def test_runs_that_overlap_or_are_abandoned_never_see_each_others_cache(model):
    prompts = PROMPT, [*PROMPT[:15], 1, 2]
    alone = [plain_greedy(prompt, 8) for prompt in prompts]
    assert list(zip(*(model.generate(prompt, 8) for prompt in prompts))) == list(zip(*alone))
    waiting, dropped = model.generate(PROMPT, 8), model.generate(prompts[1], 8)
    assert [next(waiting), next(dropped), next(dropped)] == [alone[0][0], *alone[1][:2]]
    del dropped
    assert list(model.generate(prompts[1] + alone[1][:4], 4)) == alone[1][4:]
    assert list(waiting) == alone[0][1:]


def test_a_run_that_is_interrupted_leaves_no_false_prefix(model, monkeypatch):
    step, other = model._step, [*PROMPT[:16], *random_ids(14)]
    list(model.generate(PROMPT, 4))

    def interrupted(*given):
        step(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model, "_step", interrupted)
        list(model.generate(other, 4))
    assert list(model.generate([*PROMPT, 5], 4)) == plain_greedy([*PROMPT, 5], 4)


def test_the_phases_are_the_calls_that_generating_makes(model, reads):
    def layout(arguments):
        ids, caches, *rest = arguments
        return [(array.shape, array.strides, array.dtype) for array in (ids, *caches[0], *rest)]

    prefill, decode = (model.phase(name, prompt_tokens=len(PROMPT)) for name in ("prefill", "decode"))
    list(model.generate(PROMPT[::-1], 2))
    assert list(map(layout, reads)) == [layout(prefill.arguments)] * 2 + [layout(decode.arguments)]
    for function, arguments, _ in (prefill, decode):
        assert function is model._step and np.array_equal(function(*arguments), function(*arguments))
    assert (prefill.tokens, decode.tokens) == (16, 1)


@pytest.mark.slow
def test_a_policys_passes_reach_the_model_that_shares_its_weights(model, tmp_path):
    (policy := tmp_path / "swap.py").write_text("""
from xdsl.passes import ModulePass

class Swap(ModulePass):
    name = "swap-keys-and-values"

    def apply(self, ctx, module):
        for op in module.walk():
            if op.name == "sw.cached_attention":
                op.operands = [op.q, op.v, op.k, *op.operands[3:]]

passes = [Swap()]
""")
    swapped = model.with_policy(policy)
    assert swapped._decoder.weights is model._decoder.weights
    assert np.abs(swapped.logits(PROMPT) - model.logits(PROMPT)).max() > 0.1
    assert list(model.generate(PROMPT, 6)) == plain_greedy(PROMPT, 6) != list(swapped.generate(PROMPT, 6))


@pytest.mark.slow
@pytest.mark.parametrize(
    "factors",
    [
        {"self_attn.v_proj": 2.0**17},
        {"self_attn.k_proj": 2.0**17, "self_attn.q_proj": 0},
        {"input_layernorm": 2.0**-24, "self_attn.o_proj": 2.0**22},
    ],
    ids=["large values", "large keys", "small values"],
)
def test_keys_and_values_that_f16_cannot_hold(factors, tmp_path):
    factors = {f"model.layers.1.{name}.weight": np.float32(factor) for name, factor in factors.items()}
    tensors = {name: array * factors.get(name, 1) for name, array in TENSORS.items()}
    model, truth = load(save_folder(tmp_path, tensors, DENSE)), plain_logits(tensors, DENSE, PROMPT)
    assert np.abs(model.logits(PROMPT) - truth).max() < 0.1 * np.abs(truth).max()
    caches = model.phase("decode").arguments[1]
    assert [keys.dtype for keys, _ in caches] == [np.float16, np.float32, np.float16]


def test_generation_stops_after_an_end_id(model, monkeypatch):
    new = list(model.generate(PROMPT, 12))
    monkeypatch.setattr(model, "config", replace(model.config, end_ids=frozenset([new[3]])))
    assert list(model.generate(PROMPT, 12)) == new[: new.index(new[3]) + 1]
    assert list(model.generate(PROMPT, 12, stop_at_eos=False)) == new


def test_a_full_context_is_an_error_after_the_last_token_that_fits(model):
    tokens, room = model.generate(PROMPT, 10**9), ODD["max_position_embeddings"] - len(PROMPT) + 1
    assert len(list(islice(tokens, room))) == room
    with pytest.raises(ShapewiseError, match="the context of 640 tokens is full"):
        next(tokens)
    with pytest.raises(ShapewiseError, match="the context of 640 tokens is full"):
        model.beam_search(PROMPT, 10**9, beams=3)


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({}, [1, 6, 0, 3]),
        ({"temperature": 0.5}, [1, 36, 0, 9]),
        ({"top_p": 0.8}, [0, 6, 0, 3]),
        ({"top_k": 2}, [0, 6, 0, 3]),
        ({"top_k": 2, "top_p": 0.65}, [0, 6, 0, 0]),
        ({"min_p": 0.2}, [0, 6, 0, 3]),
        ({"repetition_penalty": 2}, [0.2**2, 1.2**0.5, 0, 0.6]),
    ],
    ids=str,
)
def test_samples_follow_the_odds(options, odds):
    sampling, random = Sampling(**{"temperature": 1} | options), np.random.default_rng(0)
    logits = np.log(np.float32([0.2, 1.2, 1e-30, 0.6]))
    counts = np.bincount([sampling.choose(logits, [0, 1, 1], random) for _ in range(2000)], minlength=4)
    np.testing.assert_allclose(counts / 2000, np.divide(odds, sum(odds)), atol=0.03)
    assert not counts[np.equal(odds, 0)].any()


def test_logits_that_are_no_numbers_are_never_sampled():
    with pytest.raises(ShapewiseError, match="a logit of nan"):
        Sampling().choose(np.float32([1, np.nan, 2]), [], None)


@pytest.mark.slow
def test_ids_need_no_other_package_and_text_names_the_extra(folder):
    code = f"""
import sys
for name in ("torch", "transformers", "gguf", "tokenizers", "jinja2", "huggingface_hub"):
    sys.modules[name] = None
from shapewise.models import load
model = load({str(folder)!r}, None)
print(list(model.generate({PROMPT}, 2)))
model.tokenizer
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == f"{plain_greedy(PROMPT, 2)}\n" and "pip install 'shapewise[models]'" in done.stderr
