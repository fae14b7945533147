"""Tokenizers and chat templates, from folders and from GGUF files."""

import json
import random

import pytest
from language_models import ODD, extra, letters_tokenizer, random_llama, save_folder, save_gguf

from shapewise import ShapewiseError
from shapewise.models import load

gguf, tokenizers = extra("gguf"), extra("tokenizers")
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


def test_messages_and_variables_reach_the_template(tmp_path):
    marked = "{% generation %}{{ m.content }}{% endgeneration %}"
    tokenizer = tokenizer_with(tmp_path, TEMPLATE.replace("{{ m.content }}", marked) + "{{ tail }}")
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    expected = [1, *tokenizer.encode("system auser bc")]
    assert tokenizer.encode(messages, chat=True, add_generation_prompt=False, tail="c") == expected


def test_a_template_sees_messages_as_transformers_gives_them(tmp_path):
    tokenizer = tokenizer_with(tmp_path, "{% for key in messages[0] %}{{ key[0] }}{% endfor %}")

    def initials(**message):
        return "".join(tokenizer.decode(tokenizer.encode([{"role": "user", **message}], chat=True)))

    assert initials(content="a", tool_calls=None, name=None) == "rc"
    assert initials(content=None, tool_calls=[{}]) == "rt"
    assert initials(content="a", reasoning="b") == "trcrr"  # as thinking and as reasoning_content too


@pytest.mark.parametrize("kept_in", ["a list", "a dict", "files", "GGUF"])
def test_tools_and_names_pick_among_templates(kept_in, tmp_path):
    texts = {"default": "a", "tool_use": "b", "rag": "c"}
    listed = [{"name": name, "template": text} for name, text in texts.items()]
    if kept_in == "files":
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "chat_template.jinja").write_text("a")
        for name in ("tool_use", "rag"):
            (tmp_path / f"additional_chat_templates/{name}.jinja").write_text(texts[name])
    if kept_in == "GGUF":
        entries = {"chat_template": listed, "token_scores": [0.0] * 5, "add_space_prefix": False}
        tokenizer = gguf_with(tmp_path / "m.gguf", "llama", [*"abcd?"], [], **entries).tokenizer
    else:
        tokenizer = tokenizer_with(tmp_path, {"a list": listed, "a dict": texts}.get(kept_in, "z"))
    asked = [{"tools": None}, {"tools": []}, {"chat_template": "rag", "tools": [{}]}, {"chat_template": "d"}]
    assert [tokenizer.encode("?", chat=True, **variables) for variables in asked] == [
        tokenizer.encode(text) for text in "abcd"
    ]


def test_templates_without_a_default_are_named(tmp_path):
    with pytest.raises(ShapewiseError, match=r"no default; give chat_template= one of \['rag'\]"):
        tokenizer_with(tmp_path, {"rag": "a"}).encode("a", chat=True)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ([], {}, "one or more messages"),
        ({"role": "user", "content": "a"}, {}, "a list of one or more"),
        (["a"], {}, "message 0 must be a dict"),
        ([{"role": "user"}], {}, "message 0 needs text as its content"),
        ([{"role": "user", "content": "a"}, {"content": "a"}], {}, "message 1 needs text as its role"),
        ([{"role": "user", "content": ["a"]}], {}, "needs text as its content"),
        ([{"role": "user", "content": "\ud800"}], {}, "not valid Unicode"),
        ([{"role": "user", "content": "a"}], {"chat": False}, "without chat=True"),
        ("a", {"continue_final_message": True}, "continue_final_message is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_chat_is_refused(given, options, message, tmp_path):
    with pytest.raises(ShapewiseError, match=message):
        tokenizer_with(tmp_path, TEMPLATE).encode(given, **{"chat": True} | options)


def bytes_tokenizer():
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, "Ġä", "\xb8Ń", "ï¿½"]  # a space and a first byte; the last two of 中; a real U+FFFD
    coder = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    coder.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    coder.decoder = tokenizers.decoders.ByteLevel()
    coder.add_special_tokens(["<s>"])
    return coder


def test_a_stream_of_any_ids_gives_the_text_of_a_whole_decode(tmp_path):
    (coder := bytes_tokenizer()).save(str(save_folder(tmp_path, random_llama()) / "tokenizer.json"))
    tokenizer, draw = load(tmp_path, None).tokenizer, random.Random(0)
    likely = [*coder.encode("中é\n a").ids, 256, 257, 258, 259, 300]
    for _ in range(300):
        ids = draw.choices(likely, k=6) + draw.choices(range(256), k=draw.randrange(3))
        assert "".join(tokenizer.decode(ids)) == coder.decode(ids)
    ids = coder.encode("say 中文").ids
    assert list(tokenizer.decode(ids[5:], after=ids[:5])) == ["中", "文"]  # the prompt ends inside the first
    for stray in (-1, 2**32, 1.0, None):
        with pytest.raises(ShapewiseError, match=f"{stray} is no id"):
            list(tokenizer.decode([stray]))


def pieces_tokenizer():
    """As the older files of Llama have it: a space is added after every special token."""
    words = ["<unk>", "<s>", "</s>", *"▁abc<|>gosuer"]
    coder = tokenizers.Tokenizer(
        tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [], byte_fallback=True)
    )
    steps = tokenizers.normalizers
    coder.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    coder.add_special_tokens(words[:3])
    return coder


GO = {"content": "<|go|>", "lstrip": False, "rstrip": True, "normalized": False, "single_word": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "files"),
    [
        (bytes_tokenizer, {"tokenizer_config": {"added_tokens_decoder": {"260": GO | {"special": True}}}}),
        (bytes_tokenizer, {"special_tokens_map": {"bos_token": "<s>", "eos_token": GO}}),
        (
            bytes_tokenizer,
            {"special_tokens_map": {"bos_token": "<s>"}, "tokenizer_config": {"added_tokens_decoder": {}}},
        ),
        (bytes_tokenizer, {"added_tokens": {"<|go|>": 260}}),
        (bytes_tokenizer, {"tokenizer_config": {"additional_special_tokens": ["<|go|>"]}}),
        (bytes_tokenizer, {"tokenizer_config": {"bos_token": "<s>", "split_special_tokens": True}}),
        (pieces_tokenizer, {"tokenizer_config": {"tokenizer_class": "LlamaTokenizer"}}),
        (pieces_tokenizer, {"tokenizer_config": {"tokenizer_class": "LlamaTokenizer", "legacy": True}}),
    ],
    ids=lambda value: "",
)
def test_every_file_of_a_tokenizer_counts_as_in_transformers(make, files, tmp_path):
    transformers = pytest.importorskip("transformers")
    make().save(str(save_folder(tmp_path, random_llama()) / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    for name, entries in (files | {"tokenizer_config": config | files.get("tokenizer_config", {})}).items():
        (tmp_path / f"{name}.json").write_text(json.dumps(entries))
    stock, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), load(tmp_path, None).tokenizer
    text = "a<|go|> b<s>c"
    assert ours.encode(text) == stock.encode(text)
    turns = [{"role": "user", "content": text}]
    assert (
        ours.encode(turns, chat=True)
        == stock.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    )


def test_a_template_in_its_own_file_wins_and_none_is_needed(tmp_path):
    assert tokenizer_with(tmp_path, None).encode("ab", chat=True) == [3, 4]
    with pytest.raises(ShapewiseError, match="the model has none"):
        tokenizer_with(tmp_path, None).encode([{"role": "user", "content": "ab"}], chat=True)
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
    with pytest.raises(ShapewiseError, match=f"tokenizer_config.json: .*chat template raised.*{message}"):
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
    assert "".join(model.tokenizer.decode([11, 3, 3, 4, 3, 11])) == "a\ufffdé\ufffd a"


@pytest.mark.parametrize(
    "template", ["{{ messages[0].content }}", "{{ bos_token }}{{ messages[0].content }}"]
)
def test_a_gguf_chat_starts_with_one_bos_and_ends_where_llama_cpp_ends_it(template, tmp_path):
    words = ["<unk>", "<s>", "</s>", "<|end|>", "<end_of_turn>", "<|user|>", "▁", "a"]
    entries = {"token_scores": [0.0] * 8, "bos_token_id": 1, "chat_template": template}
    model = gguf_with(tmp_path / "m.gguf", "llama", words, words[:4] + words[5:6], **entries)
    assert model.tokenizer.encode("a<end_of_turn>", chat=True) == [1, 6, 7, 4]
    assert model.config.end_ids == {2, 3, 4}


def test_a_turn_of_gpt_oss_goes_on_past_the_end_of_its_reasoning(tmp_path):
    words = ["a", "<|end|>", "<|return|>", "<|call|>"]
    assert gguf_with(tmp_path / "m.gguf", "gpt2", words, words[1:]).config.end_ids == {2, 3}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("qwen35", ["It", "'s", " camelCase", " ", "1", "2", "3", "4", " e\u0301e", "!\n", "/", " x"]),
        ("gpt-4o", ["It's", " camel", "Case", " ", "123", "4", " e\u0301e", "!\n/", " x"]),
    ],
)
def test_how_a_gguf_file_splits_text_into_words(name, words, tmp_path):
    model = gguf_with(
        tmp_path / "m.gguf", "gpt2", [*"ab", "ab"], [], tokenizer_pre=name, token_merges=["a b"]
    )
    text = "".join(words)
    found = model.tokenizer._coder.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in found] == words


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
