"""A GGUF file's vocabulary, rebuilt as a tokenizer of the `tokenizers` package."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from shapewise.dialects.errors import ShapewiseError
from shapewise.models.checkpoint import Settings, unsupported
from shapewise.models.text import Tokenizer

_PREFIX = "tokenizer.ggml."
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

# The file only names how text is split into words. These are the patterns of each family's tokenizer.json.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITS = {
    "gpt-2": [_GPT2],
    "smollm": [r"\p{N}", _GPT2],
    "llama-bpe": [_LLAMA3],
    "qwen2": [_QWEN2],
    "deepseek-r1-qwen": [_QWEN2],
    "tekken": [_TEKKEN],
}
_WHOLE_WORDS_FIRST = ("llama-bpe", "tekken")  # these also start a text with BOS, unless the file says not
# A file has room for one id of each kind, so other ends of a turn are known by their text.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")


def end_ids(entries: Mapping[str, Any]) -> frozenset[int]:
    settings = Settings(entries, _PREFIX)
    by_text = frozenset(i for i, word in enumerate(settings.get("tokens", ())) if word in _ENDS)
    return by_text.union(*(settings.ids(f"{kind}_token_id") for kind in ("eos", "eot", "eom")))


def read_tokenizer(entries: Mapping[str, Any], place: str) -> Tokenizer:
    settings = Settings(entries, _PREFIX)
    if not (words := settings.get("tokens")):
        raise ShapewiseError("text needs a tokenizer, and the file holds none")
    ids = {word: i for i, word in enumerate(words)}
    is_bytes = settings.only("model", "the tokenizer", "gpt2", "llama") == "gpt2"
    coder = _byte_pairs(ids, settings) if is_bytes else _sentence_pieces(ids, settings)

    kinds = list(zip(words, settings.get("token_type", ())))
    coder.add_special_tokens([word for word, kind in kinds if kind in (TokenType.CONTROL, TokenType.UNKNOWN)])
    coder.add_tokens([AddedToken(w, normalized=False) for w, kind in kinds if kind == TokenType.USER_DEFINED])
    special = {f"{kind}_token": words[i] for kind in ("bos", "eos") for i in settings.ids(f"{kind}_token_id")}
    starts = settings.get("add_bos_token", not is_bytes or settings.get("pre") in _WHOLE_WORDS_FIRST)
    if starts and "bos_token" in special:
        start = {"id": "BOS", "ids": [settings.get("bos_token_id")], "tokens": [special["bos_token"]]}
        coder.post_processor = processors.TemplateProcessing(single="BOS $A", special_tokens=[start])
    return Tokenizer(coder, entries.get("tokenizer.chat_template"), special, place)


def _byte_pairs(ids: dict[str, int], settings: Settings) -> tokenizers.Tokenizer:
    if (name := settings.get("pre")) not in _SPLITS:
        raise unsupported("the pre-tokenizer", name, *_SPLITS)
    merges = [tuple(pair.split(" ")) for pair in settings.get("merges")]
    coder = tokenizers.Tokenizer(BPE(ids, merges, ignore_merges=name in _WHOLE_WORDS_FIRST))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[name]]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    coder.pre_tokenizer, coder.decoder = pre_tokenizers.Sequence([*splits, as_bytes]), decoders.ByteLevel()
    return coder


def _sentence_pieces(ids: dict[str, int], settings: Settings) -> tokenizers.Tokenizer:
    """SentencePiece lists no merges: any two pieces that spell a third merge, in the order of its score."""
    scores = settings.get("scores")
    merges = [
        (word[:cut], word[cut:])
        for word in sorted(ids, key=lambda word: -scores[ids[word]])
        for cut in range(1, len(word))
        if word[:cut] in ids and word[cut:] in ids
    ]
    coder = tokenizers.Tokenizer(BPE(ids, merges, byte_fallback=True))
    lead = int(settings.get("add_space_prefix", True))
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
