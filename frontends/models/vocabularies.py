"""A model's vocabulary as a tokenizer: that which transformers makes of a folder, or llama.cpp of a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from shapewise.dialects.errors import ShapewiseError
from shapewise.models.checkpoint import Entries, reading, unsupported
from shapewise.models.text import Template, Tokenizer

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # GGUF's types of token
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

# The file only names how text is split into words. These are the patterns of each family's tokenizer.json.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_GPT4O = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_ENDING}|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITS = {
    **dict.fromkeys(("gpt-2", "olmo"), (_GPT2,)),
    **dict.fromkeys(("smollm", "refact"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("llama-bpe", "smaug-bpe", "dbrx"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_QWEN2,)),
    "qwen35": (_QWEN35,),
    "tekken": (_TEKKEN,),
    "gpt-4o": (_GPT4O,),
}
_WHOLE_WORDS_FIRST = ("llama-bpe", "tekken")  # these also start a text with BOS, unless the file says not
# A file has room for one id of each kind, so llama.cpp knows other ends of a turn by their text.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|end_of_text|>", "<|endoftext|>"),
    *("<end_of_turn>", "<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<eos>", "<turn|>"),
    *("<|return|>", "<|call|>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    *("</s>", f"<\uff5cend{_SPACE}of{_SPACE}sentence\uff5c>"),
}


def folder_tokenizer(
    folder: Path, family: str, config: dict[str, Any], special_map: dict[str, Any], added_ids: dict[str, int]
) -> Tokenizer:
    """The last three are tokenizer_config.json, special_tokens_map.json and added_tokens.json."""
    if not (path := folder / "tokenizer.json").exists():
        raise ShapewiseError("text needs a tokenizer, and there is no tokenizer.json", str(folder))
    with reading(path):
        coder = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    place = folder / "tokenizer_config.json"
    with reading(place if config else path):
        if "added_tokens_decoder" not in config:  # the two older files count only then
            config = config | special_map
        if family == "llama" and config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
            config = {"bos_token": "<s>", "eos_token": "</s>"} | config
            _mark_spaces(coder, config)
        special = _add_tokens(coder, config, added_ids)
        coder.encode_special_tokens = bool(config.get("split_special_tokens"))
        texts = config.get("chat_template") or {}
        if isinstance(texts, list):
            texts = {entry["name"]: entry["template"] for entry in texts}
        texts = texts if isinstance(texts, dict) else {"default": texts}
    templates = _template_files(folder) or {name: Template(text, str(place)) for name, text in texts.items()}
    return Tokenizer(coder, templates, special)


def _template_files(folder: Path) -> dict[str, Template]:
    templates = {}
    for path in (*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")):
        with reading(path):
            name = "default" if path.parent == folder else path.stem
            templates[name] = Template(path.read_text(encoding="utf-8-sig"), str(path))
    return templates


def _mark_spaces(coder: tokenizers.Tokenizer, config: Mapping[str, Any]) -> None:
    """For Llama's sentence pieces, the config says where a space is added, whatever tokenizer.json does."""
    if getattr(coder.model, "byte_fallback", False):
        where = "always" if config.get("legacy") else "first"
        where = "never" if config.get("add_prefix_space") is False else where
        coder.normalizer, coder.pre_tokenizer = None, pre_tokenizers.Metaspace(_SPACE, where, split=False)


def _add_tokens(coder: tokenizers.Tokenizer, config: Mapping[str, Any], added_ids: Mapping[str, int]) -> Any:
    """Those that tokenizer.json lacks. Gives the special ones that have a name, such as `bos_token`."""

    def token(entry: Any, **flags: bool) -> AddedToken:
        fields: dict[str, Any] = (
            {**entry, **flags} if isinstance(entry, dict) else {"content": entry, **flags}
        )
        fields.pop("__type", None)
        return AddedToken(**fields)

    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    named = {name: entry for name, entry in config.items() if name.endswith("_token")}
    named |= extra if isinstance(extra, dict) else {}
    named = {
        name: token(entry, special=True) for name, entry in named.items() if isinstance(entry, str | dict)
    }
    special = [*named.values(), *(token(entry, special=True) for entry in extra if isinstance(extra, list))]
    if (listed := config.get("added_tokens_decoder")) is None:
        texts, known = set(map(str, special)), coder.get_added_tokens_decoder()
        listed = {
            i: {"content": text, "special": text in texts} for text, i in added_ids.items() if i not in known
        }
    coder.add_tokens([token(listed[number]) for number in sorted(listed, key=int)])
    added = set(map(str, coder.get_added_tokens_decoder().values()))
    coder.add_special_tokens([one for one in special if str(one) not in added])
    return {name: str(one) for name, one in named.items()}


def _ggml(given: Mapping[str, Any]) -> Entries:
    return Entries({key.removeprefix("tokenizer.ggml."): value for key, value in given.items()})


def gguf_end_ids(given: Mapping[str, Any]) -> frozenset[int]:
    entries = _ggml(given)
    found = {word: i for i, word in enumerate(entries.get("tokens", ())) if word in _ENDS}
    named = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
    ends = frozenset(found.values()).union(*(entries.ids(f"{kind}_token_id") for kind in named))
    # For gpt-oss, <|end|> closes only one of a turn's messages, such as its reasoning.
    return ends - {found.get("<|end|>")} if {"<|return|>", "<|call|>"} <= found.keys() else ends


def gguf_tokenizer(given: Mapping[str, Any], place: str) -> Tokenizer:
    entries = _ggml(given)
    if not (words := entries.get("tokens")):
        raise ShapewiseError("text needs a tokenizer, and the file holds none")
    ids = {word: i for i, word in enumerate(words)}
    is_bytes = entries.only("model", "gpt2", "llama", what="the tokenizer") == "gpt2"
    coder = _byte_pairs(ids, entries) if is_bytes else _sentence_pieces(ids, entries)

    is_phi3 = any(name in entries.get("general.name", "").lower() for name in ("phi-3", "phi3"))
    added = []
    for word, kind in zip(words, entries.get("token_type", ())):
        is_special = kind in (_CONTROL, _UNKNOWN) or word in _ENDS
        if is_special or kind == _USER_DEFINED:
            eats_spaces = is_phi3 and word not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(word, normalized=False, special=is_special, rstrip=eats_spaces))
    coder.add_tokens(added)
    special = {f"{kind}_token": words[i] for kind in ("bos", "eos") for i in entries.ids(f"{kind}_token_id")}
    starts = entries.get("add_bos_token", not is_bytes or entries.get("pre") in _WHOLE_WORDS_FIRST)
    start = entries.get("bos_token_id") if starts else None
    keys = {name: f"tokenizer.chat_template.{name}" for name in given.get("tokenizer.chat_templates", ())}
    keys["default"] = "tokenizer.chat_template"
    templates = {name: Template(given[key], place) for name, key in keys.items() if given.get(key)}
    return Tokenizer(coder, templates, special, start)


def _byte_pairs(ids: dict[str, int], entries: Entries) -> tokenizers.Tokenizer:
    if (name := entries.get("pre")) not in _SPLITS:
        raise unsupported("the pre-tokenizer", name, *_SPLITS)
    merges = [tuple(pair.split(" ")) for pair in entries.get("merges")]
    coder = tokenizers.Tokenizer(BPE(ids, merges, ignore_merges=name in _WHOLE_WORDS_FIRST))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    coder.pre_tokenizer, coder.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    return coder


def _sentence_pieces(ids: dict[str, int], entries: Entries) -> tokenizers.Tokenizer:
    """SentencePiece lists no merges: any two pieces that spell a third merge, in the order of its score."""
    scores = entries.get("scores")
    merges = [
        (word[:cut], word[cut:])
        for word in sorted(ids, key=lambda word: -scores[ids[word]])
        for cut in range(1, len(word))
        if word[:cut] in ids and word[cut:] in ids
    ]
    coder = tokenizers.Tokenizer(BPE(ids, merges, byte_fallback=True))
    lead = int(entries.get("add_space_prefix", True))
    coder.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * lead, normalizers.Replace(" ", _SPACE)]
    )
    coder.decoder = decoders.Sequence(
        [
            decoders.Replace(_SPACE, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", lead, 0),
        ]
    )
    return coder
