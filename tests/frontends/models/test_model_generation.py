"""Generating with one small model: the cache, sampling, and the commands."""

import json
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pytest
from front_door import command_line, shapewise
from language_models import ODD, letters_tokenizer, random_ids, random_llama, save_folder

from shapewise import ShapewiseError
from shapewise.models import load
from shapewise.models.sampling import Sampling

PROMPT = random_ids(20)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_folder(tmp_path_factory.mktemp("model"), random_llama(), eos_token_id=None)
    letters_tokenizer().save(str(folder / "tokenizer.json"))
    template = "say {{ messages[0].content }} please"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, None)


def test_decoding_picks_what_a_prefill_would(model):
    new = list(model.generate(PROMPT, 4))
    assert model.logits(PROMPT + new)[len(PROMPT) - 1 : -1].argmax(1).tolist() == new
    assert list(model.generate(PROMPT, 0)) == []


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["int4", None])
def test_invariant_logits_have_the_same_bits_at_any_chunk_size_and_thread_count(folder, weights):
    long = load(folder, weights, context=200, policy="invariant").logits(ids := random_ids(60))
    model = load(folder, weights, context=200, policy="invariant", threads=1)
    assert np.array_equal(model.logits(ids[:5]), long[:5])
    step, (_, caches, _), _ = model.phase("decode")
    steps = [step(np.array([[token]]), caches, np.array([at])) for at, token in enumerate(ids)]
    assert np.array_equal(np.concatenate(steps), long)


def test_the_phases_are_the_calls_that_generating_makes(model, monkeypatch):
    def layout(arguments):
        ids, caches, *rest = arguments
        return [(array.shape, array.strides, array.dtype) for array in (ids, *caches[0], *rest)]

    phases = [model.phase(name, prompt_tokens=len(PROMPT)) for name in ("prefill", "decode")]
    for function, arguments, _ in phases:
        assert function is model._step and np.array_equal(function(*arguments), function(*arguments))
    calls = []
    monkeypatch.setattr(model, "_step", lambda *given: calls.append(layout(given)) or function(*given))
    list(model.generate(PROMPT[::-1], 2))
    assert calls == [layout(phases[0].arguments)] * 2 + [layout(phases[1].arguments)]
    assert [phase.tokens for phase in phases] == [16, 1]


def test_runs_that_overlap_do_not_share_a_cache(model):
    prompts = PROMPT, PROMPT[::-1]
    alone = [list(model.generate(prompt, 12)) for prompt in prompts]
    assert list(zip(*(model.generate(prompt, 12) for prompt in prompts))) == list(zip(*alone))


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


def test_a_seed_repeats_its_sample(model):
    first, again, other = (
        list(model.generate(PROMPT, 30, temperature=1, top_p=0.9, seed=s)) for s in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("temperature", "top_p", "shares"),
    [(1, 1, [0.1, 0.6, 0, 0.3]), (0.5, 1, [1 / 46, 36 / 46, 0, 9 / 46]), (1, 0.8, [0, 2 / 3, 0, 1 / 3])],
)
def test_samples_follow_the_odds(temperature, top_p, shares):
    sampling, random = Sampling(temperature=temperature, top_p=top_p), np.random.default_rng(0)
    logits = np.log(np.float32([0.1, 0.6, 1e-30, 0.3])) + 500
    counts = np.bincount([sampling.choose(logits, [], random) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(counts / 4000, shares, atol=0.02)
    assert not counts[np.equal(shares, 0)].any()


def test_logits_that_are_no_numbers_are_never_sampled():
    with pytest.raises(ShapewiseError, match="a logit of nan"):
        Sampling().choose(np.float32([1, np.nan, 2]), [], None)


def test_the_command_streams_the_answer_to_the_templated_prompt(folder, model):
    done = shapewise("generate", folder, "some text", "--weights", "none", "--max-tokens", 9)
    expected = model.tokenizer.decode(model.generate(model.tokenizer.encode("say some text please"), 9))
    assert (done.status, done.out) == (0, "".join(expected) + "\n")
    assert "20 prompt tokens" in done.err and "9 new tokens" in done.err and "tokens/s" in done.err
    assert shapewise("generate", folder, "") == (1, "", "error: the prompt is empty\n")


def test_import_writes_a_layer_that_runs(folder, tmp_path):
    assert shapewise("import", folder, "-o", tmp_path, "--weights", "none", "--dim", "tokens=7").status == 0
    assert "%x: tensor<7x42xf32>" in (tmp_path / "prefill.mlir").read_text()
    assert "%x: tensor<1x42xf32>" in (tmp_path / "decode.mlir").read_text()
    done = shapewise("run", tmp_path / "decode.mlir", "--check")
    assert done.status == 0, done.err


@pytest.mark.slow
def test_ctrl_c_stops_the_command(folder):
    arguments = command_line("generate", folder, "a", "--weights", "none", "--max-tokens", 10**6)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN
    with subprocess.Popen([*arguments, "--context", "1000000"], preexec_fn=listen, **pipes) as process:
        assert process.stdout.read(20)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1].endswith(b"interrupted\n")
    assert process.returncode == 130


@pytest.mark.slow
def test_pytorch_is_never_imported(folder):
    code = f"""
import sys
from shapewise.models import load
assert len(list(load({str(folder)!r}, None).generate({PROMPT}, 2))) == 2
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
