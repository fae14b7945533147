"""Listening to what the passes decide, in whatever compiles meanwhile."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Note(NamedTuple):
    """Something that a pass wants `explain` to say about an op, such as why an idiom was not raised."""

    location: str
    text: str


class Decisions(list[object]):
    def of(self, kind: type[T]) -> list[T]:
        return [decision for decision in self if isinstance(decision, kind)]


_LISTENERS: ContextVar[tuple[Decisions, ...]] = ContextVar("listeners", default=())


@contextmanager
def listening() -> Iterator[Decisions]:
    token = _LISTENERS.set((*_LISTENERS.get(), heard := Decisions()))
    try:
        yield heard
    finally:
        _LISTENERS.reset(token)


def is_heard() -> bool:
    return bool(_LISTENERS.get())


def report(*decisions: object) -> None:
    for heard in _LISTENERS.get():
        heard.extend(decisions)
