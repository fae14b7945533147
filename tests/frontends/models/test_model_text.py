"""Tokenizers and chat templates, from folders and from GGUF files."""

import json

import pytest
from language_models import ODD, gguf, letters_tokenizer, random_llama, save_folder, save_gguf

from shapewise import ShapewiseError
from shapewise.models import load

TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }} {{ m.content }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}{{ eos_token }}{% endif %}"


def tokenizer_with(folder, template):
    save_folder(folder, random_llama())
    letters_tokenizer().save(str(folder / "tokenizer.json"))
    entries = {"chat_template": template, "bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(entries))
    return load(folder, None).tokenizer


@pytest.mark.parametrize("template", [TEMPLATE, [{"name": "default", "template": TEMPLATE}]], ids=str)
def test_the_chat_template_frames_the_prompt(template, tmp_path):
    tokenizer = tokenizer_with(tmp_path, template)
    assert tokenizer.encode("ab") == [3, 4]
    assert tokenizer.encode("ab", chat=True) == [1, *tokenizer.encode("user ab"), 2]
    assert tokenizer.encode("{{ 1 }}", chat=True) == [1, *tokenizer.encode("user {{ 1 }}"), 2]


def test_a_template_in_its_own_file_wins_and_none_is_needed(tmp_path):
    assert tokenizer_with(tmp_path, None).encode("ab", chat=True) == [3, 4]
    (tmp_path / "chat_template.jinja").write_text("c{{ messages[0].content }}")
    assert tokenizer_with(tmp_path, TEMPLATE).encode("ab", chat=True) == [5, 3, 4]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception.__globals__.keys() }}", "SecurityError"),
        ("{{ raise_exception('needs a system turn') }}", "needs a system turn"),
        ("{% for %}", "TemplateSyntaxError"),
    ],
)
def test_a_template_reaches_nothing_of_python(template, message, tmp_path):
    with pytest.raises(ShapewiseError, match=f"tokenizer_config.json: .*chat template failed.*{message}"):
        tokenizer_with(tmp_path, template).encode("ab", chat=True)


def test_only_text_needs_a_tokenizer(tmp_path):
    save_gguf(tmp_path / "m.gguf", random_llama(), ODD)
    for model in (load(tmp_path / "m.gguf", None), load(save_folder(tmp_path, random_llama()), None)):
        with pytest.raises(ShapewiseError, match="text needs a tokenizer"):
            model.tokenizer.encode("a")


def gguf_with(path, kind, words, special, **entries):
    def add(writer):
        writer.add_tokenizer_model(kind)
        writer.add_token_list(words)
        writer.add_token_types(
            [gguf.TokenType.CONTROL if w in special else gguf.TokenType.NORMAL for w in words]
        )
        for name, value in entries.items():
            getattr(writer, f"add_{name}")(value)

    save_gguf(path, random_llama(), ODD, edit=add)
    return load(path, None)


def test_sentence_pieces_merge_by_score_and_fall_back_on_bytes(tmp_path):
    words = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    scores = [0.0] * 9 + [-3.0, -1.0, -2.0]
    entries = {"token_scores": scores, "bos_token_id": 1, "eos_token_id": 2}
    model = gguf_with(tmp_path / "m.gguf", "llama", words, words[:3], **entries)
    ids = model.tokenizer.encode("abc é")
    assert [words[i] for i in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert list(model.tokenizer.decode(ids)) == ["a", "bc", " ", "é"]
    assert model.config.end_ids == {2}


def test_a_pre_tokenizer_that_we_lack_is_refused_by_name(tmp_path):
    model = gguf_with(tmp_path / "m.gguf", "gpt2", ["a"], [], tokenizer_pre="falcon")
    with pytest.raises(ShapewiseError, match="the pre-tokenizer 'falcon'"):
        model.tokenizer.encode("a")


@pytest.mark.slow
def test_a_real_vocabulary_in_a_gguf_file_splits_text_as_its_own_tokenizer_does(tmp_path):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    stock = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    spec = json.loads(stock.to_str())
    words = sorted(spec["model"]["vocab"], key=spec["model"]["vocab"].get)
    special = {token["content"] for token in spec["added_tokens"]}
    entries = {
        "tokenizer_pre": "smollm",
        "token_merges": [" ".join(pair) for pair in spec["model"]["merges"]],
    }
    entries |= {"chat_template": TEMPLATE, "bos_token_id": 1, "eos_token_id": 2}
    tokenizer = gguf_with(tmp_path / "m.gguf", "gpt2", words, special, **entries).tokenizer
    text = "It's  12345 café\n\n\tnaïve 日本語 🙂, x2y;  "
    assert tokenizer.encode(text) == stock.encode(text).ids
    assert "".join(tokenizer.decode(tokenizer.encode(text))) == text
    assert tokenizer.encode("Hi", chat=True) == stock.encode("<|im_start|>user Hi<|im_end|>").ids
