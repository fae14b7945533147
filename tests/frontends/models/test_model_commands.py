"""`shapewise generate` and `shapewise import`, on one small model."""

import io
import json
import signal
import subprocess
from functools import partial

import pytest
from front_door import command_line, shapewise
from language_models import letters_tokenizer, random_llama, save_folder

from shapewise.models import load

TEMPLATE = "{% for m in messages %}{{ m.role[0] }} {{ m.content }} {% endfor %}a "


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_folder(tmp_path_factory.mktemp("model"), random_llama(), eos_token_id=None)
    letters_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


def answer(folder, text, count, **options):
    model = load(folder, None)
    return "".join(model.tokenizer.decode(model.generate(model.tokenizer.encode(text), count, **options)))


def test_the_command_streams_the_answer_to_the_templated_prompt(folder):
    sampling = ["--temperature", 2, "--top-k", 5, "--min-p", 0.1, "--repetition-penalty", 1.5, "--seed", 3]
    done = shapewise("generate", folder, "--weights", "none", "some text", "--max-tokens", 9, *sampling)
    options = {"temperature": 2, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.5, "seed": 3}
    assert (done.status, done.out) == (0, answer(folder, "u some text a ", 9, **options) + "\n")
    assert "14 prompt tokens" in done.err and "9 new tokens" in done.err and "tokens/s" in done.err
    assert shapewise("generate", folder, "") == (1, "", "error: the prompt is empty\n")
    assert "min_p must be" in shapewise("generate", "absent", "a", "--min-p", 2).err


def test_a_conversation_remembers_its_turns(folder, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffhello\r\n\nagain"))
    done = shapewise("generate", folder, "--weights", "none", "--max-tokens", 3, "--system", "be brief")
    first = answer(folder, "s be brief u hello a ", 3)
    second = answer(folder, f"s be brief u hello a {first} u again a ", 3)
    assert (done.status, done.out) == (0, f"{first}\n{second}\n")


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
