"""Between text and ids, and a model's chat template."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from numbers import Integral
from typing import Any, ClassVar, NamedTuple, NoReturn

import jinja2.ext
import tokenizers
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shapewise.dialects.errors import ShapewiseError, blaming

# Byte-level vocabularies spell a printable byte as itself, and the others as the letters from U+0100 on.
_LETTERS = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
_BYTES = dict(zip(_LETTERS, sorted(range(256), key=lambda byte: chr(byte) not in _LETTERS)))
_REASONING = ("reasoning_content", "thinking", "reasoning")


class Template(NamedTuple):
    text: str
    file: str = ""


@dataclass(frozen=True)
class Tokenizer:
    _coder: tokenizers.Tokenizer
    _templates: Mapping[str, Template]
    """By name. Most models have only "default"."""
    _special: Mapping[str, str]
    """The tokens that a template may name, such as `bos_token`."""
    _start: int | None = None
    """The id that starts every text of a GGUF model, even if its template leaves it out."""

    def __post_init__(self) -> None:
        # A tokenizer.json keeps whatever lengths it was last used with.
        self._coder.no_truncation()
        self._coder.no_padding()

    def encode(
        self, text: str | Sequence[Mapping[str, Any]], *, chat: bool = False, **variables: Any
    ) -> list[int]:
        """With `chat`, messages or a user's text go through the chat template, with the `variables`."""
        if not chat and (variables or not isinstance(text, str)):
            raise ShapewiseError("without chat=True, the prompt must be text, and takes no variables")
        is_framed = chat and bool(
            self._templates or variables.get("chat_template") or not isinstance(text, str)
        )
        prompt = self._rendered(text, variables) if is_framed else str(text)
        if prompt != prompt.encode(errors="ignore").decode():
            raise ShapewiseError("the prompt is not valid Unicode")
        ids = self._coder.encode(prompt, add_special_tokens=not is_framed).ids
        return ids if self._start is None or (is_framed and ids[:1] == [self._start]) else [self._start, *ids]

    def decode(self, ids: Iterable[int], *, after: Iterable[int] = ()) -> Iterator[str]:
        """Pieces of text, each as soon as its characters are whole. `after` are the ids that came before."""
        earlier, characters = list(after), codecs.getincrementaldecoder("utf-8")("replace")
        for at, spelled in enumerate(self._spelled(chain(earlier, ids))):
            if (piece := characters.decode(spelled)) and at >= len(earlier):
                yield piece
        if piece := characters.decode(b"", final=True):
            yield piece

    def _spelled(self, ids: Iterable[int]) -> Iterator[bytes]:
        """The bytes of each id. Special ones have none."""
        is_first = True
        for one in ids:
            if not isinstance(one, Integral) or not 0 <= one < 2**32:
                raise ShapewiseError(f"{one!r:.40} is no id, so it cannot be decoded")
            # The first word of a text may lose a space that it has after another.
            alone, twice = (self._coder.decode([int(one)] * count) for count in (1, 2))
            text, word = alone if is_first else twice[len(alone) :], self._coder.id_to_token(int(one)) or ""
            is_first = is_first and not twice
            if "\ufffd" in alone and re.fullmatch("<0x[0-9A-F]{2}>", word):
                yield bytes.fromhex(word[3:5])
            elif "\ufffd" in alone and _BYTES.keys() >= set(word):
                yield bytes(map(_BYTES.__getitem__, word))
            else:
                yield text.encode()

    def _rendered(self, given: Any, variables: Mapping[str, Any]) -> str:
        messages = _checked([{"role": "user", "content": given}] if isinstance(given, str) else given)
        template = self._template(variables.get("chat_template"), variables.get("tools") is not None)
        if variables.get("continue_final_message"):
            raise ShapewiseError("continue_final_message is not supported")
        # The settings and names are those that transformers gives a template.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        sandbox.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        names = {
            **self._special,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **variables,
        }
        with blaming("the chat template", location=template.file):
            return sandbox.from_string(template.text).render(names, messages=messages)

    def _template(self, asked: str | None, has_tools: bool) -> Template:
        """`asked` is a name, or a template's text."""
        if asked is not None:
            return self._templates.get(str(asked), Template(asked))
        if (
            name := "tool_use" if has_tools and "tool_use" in self._templates else "default"
        ) in self._templates:
            return self._templates[name]
        held = (
            f"no default; give chat_template= one of {sorted(self._templates)}" if self._templates else "none"
        )
        raise ShapewiseError(f"messages need a chat template, and the model has {held}")


class _GenerationTag(jinja2.ext.Extension):
    """It marks the assistant's text for training, and changes none."""

    tags: ClassVar = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


def _checked(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise ShapewiseError(f"a chat is text or a list of one or more messages, not {messages!r:.60}")
    for number, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise ShapewiseError(f"message {number} must be a dict of role and content, not {message!r:.60}")
        for key in ("role",) if message.get("tool_calls") else ("role", "content"):
            if not isinstance(message.get(key), str) or not message["role"]:
                raise ShapewiseError(
                    f"message {number} needs text as its {key}, not {message.get(key)!r:.60}"
                )
    return list(map(_normalized, messages))


def _normalized(message: Mapping[str, Any]) -> dict[str, Any]:
    """As in transformers, None is the same as no entry, and a template finds reasoning under either name."""
    given = {key: value for key, value in message.items() if value is not None}
    if reasoning := [given[key] for key in _REASONING if key in given]:
        return {"thinking": reasoning[0], **given, "reasoning_content": reasoning[0]}
    return given


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
