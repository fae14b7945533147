"""xDSL's lexer, made safe for any text."""

import re
from collections.abc import Iterator

from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input, Span
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRToken, MLIRTokenKind, StringLiteral

MAX_NESTING = 64
TOO_DEEP = f"nesting is over the limit of {MAX_NESTING} levels"

_BRACKETS = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|//.*|->|[<>]=|(?P<open>[(\[{<])|(?P<close>[)\]}>])')


def check_text(source: Input) -> None:
    """Refuse binary files, and nesting that would overflow the stack of the parser or of a pass."""
    if (position := source.content.find("\0")) >= 0:
        raise ParseError(Span(position, position, source), "a NUL byte: this is a binary file, not IR text")
    for position, depth in nesting(source.content):
        if depth > MAX_NESTING:
            raise ParseError(Span(position, position, source), TOO_DEEP)


def nesting(text: str) -> Iterator[tuple[int, int]]:
    """The position of each opening bracket, and its depth."""
    depth = 0
    for match in _BRACKETS.finditer(text):
        if match.lastgroup == "open":
            yield match.start(), (depth := depth + 1)
        elif match.lastgroup == "close":
            depth = max(0, depth - 1)


class Lexer(MLIRLexer):
    # Also the no-break and zero-width spaces that come with text copied from a web page.
    _whitespace_regex = re.compile(r"(?://.*|[\s\u200b\ufeff]++)*+")
    # Possessive, since xDSL's own takes exponential time on a string that never ends.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*+"')
    # Also 1e-5, which MLIR wants written as 1.0e-5.
    _fractional_suffix_regex = re.compile(r"\.[0-9]*([eE][+-]?[0-9]+)?|[eE][+-]?[0-9]+")

    def _lex_string_literal(self, start_pos: int) -> MLIRToken:
        if not (match := self._unescaped_characters_regex.match(self.input.content, start_pos)):
            message = "the string does not end on its line, or has an unknown escape"
            raise ParseError(Span(start_pos, self.pos, self.input), message)
        self.pos = match.end()
        # Always text: xDSL would take the escaped accents that its printer writes for raw bytes.
        return MLIRToken(MLIRTokenKind.STRING_LIT, StringLiteral(start_pos, self.pos, self.input))
