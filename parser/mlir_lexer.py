"""A lexer for xDSL's parser that takes one regular-expression match for each token."""

import re
from typing import cast

from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input, Span
from xdsl.utils.mlir_lexer import (
    KIND_BY_PUNCTUATION_SPELLING,
    MLIRLexer,
    MLIRToken,
    MLIRTokenKind,
)

_SUFFIX = r"(?:[0-9]+|[a-zA-Z$._-][a-zA-Z0-9$._-]*)"
_PATTERNS = {
    None: r"->|\{-\#|\#-\}|[-:,()\[\]{}<>=+/*?|]",
    MLIRTokenKind.PERCENT_IDENT: "%" + _SUFFIX,
    MLIRTokenKind.BARE_IDENT: r"[a-zA-Z_][a-zA-Z0-9_$.]*",
    MLIRTokenKind.FLOAT_LIT: r"[0-9]+\.[0-9]*(?:[eE][+-]?[0-9]+)?",
    MLIRTokenKind.INTEGER_LIT: r"0x[0-9a-fA-F]+|[0-9]+",
    MLIRTokenKind.HASH_IDENT: r"\#" + _SUFFIX,
    MLIRTokenKind.CARET_IDENT: r"\^" + _SUFFIX,
    MLIRTokenKind.STRING_LIT: r'"(?:[^"\\\n\v\f]++|\\["nt\\]|\\[0-9A-Fa-f]{2})*+"',
}
_KINDS = (None, *_PATTERNS)
_TOKEN = re.compile(
    r"(?:\s++|//[^\n]*+)*+(?:" + "|".join(f"({p})" for p in _PATTERNS.values()) + ")?", re.ASCII
)


class Token:
    """Acts as xDSL's token, but makes its span only when asked."""

    __slots__ = ("end", "input", "kind", "start", "text")

    def __init__(self, kind: MLIRTokenKind, text: str, start: int, end: int, input: Input) -> None:
        self.kind = kind
        self.text = text
        self.start = start
        self.end = end
        self.input = input

    @property
    def span(self) -> Span:
        span = object.__new__(Span)  # Three times quicker than a frozen dataclass's __init__.
        span.__dict__.update(start=self.start, end=self.end, input=self.input)
        return span


class Lexer(MLIRLexer):
    def lex(self) -> MLIRToken:
        match = cast(re.Match[str], _TOKEN.match(self.input.content, self.pos))
        group = match.lastindex
        if group is None:
            return self._lex_rare(match.end())
        text = match[group]
        start, self.pos = match.span(group)
        kind = _KINDS[group] or KIND_BY_PUNCTUATION_SPELLING[text]
        if kind is MLIRTokenKind.STRING_LIT and "\\" in text:
            return self._lex_rare(start)
        return Token(kind, text, start, self.pos, self.input)  # pyright: ignore[reportReturnType]

    def _lex_rare(self, start: int) -> MLIRToken:
        content, self.pos = self.input.content, start
        quote = start + content.startswith("@", start)
        # xDSL's pattern takes exponential time to give up on an open string.
        if (
            content.startswith('"', quote)
            and not cast(re.Match[str], _TOKEN.match(content, quote))[0]
        ):
            message = "string is not closed on this line, or has an unknown escape"
            raise ParseError(Span(quote, quote + 1, self.input), message)
        token = super().lex()
        rare = Token(token.kind, token.text, token.span.start, token.span.end, self.input)
        return cast(MLIRToken, rare)
