"""`opt --verify-diagnostics`: holding an error to the `// expected-error` comments, as mlir-opt does."""

import re
from typing import NamedTuple

from shapewise.dialects.errors import ShapewiseError

_COMMENT = re.compile(
    r"expected-(?P<kind>error|warning|note|remark)(?P<is_regex>-re)? *"
    r"(@(?P<where>[+-][0-9]+|above|below|unknown))? *\{\{(?P<text>.*)\}\}"
)


class Expectation(NamedTuple):
    comment: re.Match[str]
    line: int
    """The comment's own."""
    error_line: int | None

    def is_met_by(self, error: ShapewiseError, name: str) -> bool:
        text = self.comment["text"]
        # In a regex, only what stands in a second {{ }} is special.
        parts = re.split(r"\{\{(.*?)\}\}", text) if self.comment["is_regex"] else [text]
        pattern = "".join(f"(?:{part})" if at % 2 else re.escape(part) for at, part in enumerate(parts))
        try:
            is_said = re.search(pattern, error.message) is not None
        except re.error as mistake:
            raise ShapewiseError(f"invalid regex: {mistake.msg}", self.location(name)) from None
        is_there = self.error_line is None or error.location.rsplit(":", 2)[1:2] == [str(self.error_line)]
        return self.comment["kind"] == "error" and is_said and is_there

    def location(self, name: str) -> str:
        return f"{name}:{self.line}:{self.comment.start() + 1}"


def expectations(text: str) -> list[Expectation]:
    comments = dict(enumerate(map(_COMMENT.search, text.split("\n")), 1))

    def error_line(line: int, where: str) -> int | None:
        if where not in ("above", "below"):
            return None if where == "unknown" else line + int(where)
        while comments.get(line):
            line += 1 if where == "below" else -1
        return line

    return [Expectation(c, line, error_line(line, c["where"] or "0")) for line, c in comments.items() if c]


def verify_diagnostics(text: str, name: str, error: ShapewiseError | None) -> None:
    unmet = expectations(text)
    if error:
        met = [expectation for expectation in unmet if expectation.is_met_by(error, name)]
        if not met:
            raise ShapewiseError(f"unexpected error: {error.message}", error.location) from error.__cause__
        unmet.remove(met[0])
    if unmet:
        kind, said = unmet[0].comment.group("kind", "text")
        raise ShapewiseError(f'expected {kind} "{said}" was not produced', unmet[0].location(name))
