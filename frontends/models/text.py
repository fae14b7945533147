"""Between text and ids, and a model's chat template."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import NoReturn

import tokenizers
from tokenizers.decoders import DecodeStream

from shapewise.dialects.errors import ShapewiseError


@contextmanager
def blaming(path: str | os.PathLike[str], what: str = "it is truncated or damaged") -> Iterator[None]:
    """Whatever goes wrong names the file. On bad bytes, the readers raise a dozen unrelated exceptions."""
    try:
        yield
    except ShapewiseError as error:
        raise ShapewiseError(error.message, error.location or os.fspath(path)) from None
    except OSError as error:
        raise ShapewiseError(f"cannot read it: {error.strerror or error}", os.fspath(path)) from None
    except Exception as error:
        reason = " ".join(str(error).split())[:200]
        raise ShapewiseError(f"{what} ({type(error).__name__}: {reason})", os.fspath(path)) from None


@dataclass(frozen=True)
class Tokenizer:
    _coder: tokenizers.Tokenizer
    _template: str | None
    _special: Mapping[str, str]
    """The tokens that a template may name, such as `bos_token`."""
    _place: str

    def __post_init__(self) -> None:
        # A tokenizer.json keeps whatever lengths it was last used with.
        self._coder.no_truncation()
        self._coder.no_padding()

    def encode(self, text: str, *, chat: bool = False) -> list[int]:
        """With `chat`, the text is a user's turn in the model's chat template, if it has one."""
        if not isinstance(text, str):
            raise ShapewiseError(f"the prompt must be text, not {type(text).__name__}")
        if text != text.encode(errors="ignore").decode():
            raise ShapewiseError("the prompt is not valid Unicode")
        if chat and self._template:
            return self._coder.encode(self._rendered(self._template, text), add_special_tokens=False).ids
        return self._coder.encode(text).ids

    def decode(self, ids: Iterable[int], *, after: Iterable[int] = ()) -> Iterator[str]:
        """Pieces of text, each as soon as its characters are whole. `after` are the ids that came before."""
        stream = DecodeStream(list(after), skip_special_tokens=True)
        return filter(None, (stream.step(self._coder, one) for one in ids))

    def _rendered(self, template: str, text: str) -> str:
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # The settings and names are those that transformers gives a template.
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False, **options}
        )
        sandbox.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        turns = [{"role": "user", "content": text}]
        with blaming(self._place, "the chat template failed"):
            return sandbox.from_string(template).render(
                self._special, messages=turns, add_generation_prompt=True, tools=None, documents=None
            )


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
