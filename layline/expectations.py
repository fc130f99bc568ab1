"""MLIR's `// expected-error {{text}}` comments, and checking diagnostics against them."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from layline.errors import LaylineError, Location

_COMMENT = re.compile(
    r"expected-(?P<kind>error|remark|note|warning)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-]\d+|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


class Diagnostic(NamedTuple):
    kind: str
    location: Location | None
    message: str

    def __str__(self) -> str:
        prefix = f"{self.location}: " if self.location else ""
        return f"{prefix}{self.kind}: {self.message}"


class Expectation(NamedTuple):
    kind: str
    line: int | None
    """None accepts any place."""
    text: str
    pattern: re.Pattern[str]
    written_at: Location

    def accepts(self, diagnostic: Diagnostic) -> bool:
        line = diagnostic.location and diagnostic.location.line
        return (
            diagnostic.kind == self.kind
            and self.line in (None, line)
            and self.pattern.search(diagnostic.message) is not None
        )


def _pattern(text: str, is_regex: bool, written_at: Location) -> re.Pattern[str]:
    """In the `-re` form, what stands between inner `{{` and `}}` is a regular expression."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
    try:
        return re.compile(
            "".join(f"(?:{p})" if n % 2 else re.escape(p) for n, p in enumerate(parts))
        )
    except re.error as error:
        raise LaylineError(f"invalid regular expression: {error}", written_at) from None


def expectations_in(text: str, name: str, first_line: int) -> Iterator[Expectation]:
    lines = dict(enumerate(text.split("\n"), first_line))
    comments = {n: match for n, line in lines.items() if (match := _COMMENT.search(line))}
    for number, match in comments.items():
        where, line = match["where"] or "0", number
        if where in ("above", "below"):
            while line in comments:
                line += 1 if where == "below" else -1
        else:
            line = None if where == "unknown" else number + int(where)
        written_at = Location(name, number, match.start() + 1, lines[number])
        pattern = _pattern(match["text"], bool(match["regex"]), written_at)
        yield Expectation(match["kind"], line, match["text"], pattern, written_at)


def mismatches(
    expected: Iterable[Expectation], produced: Iterable[Diagnostic], all_remarks: bool
) -> Iterator[LaylineError]:
    """An error for each diagnostic that was not expected, and each that was not produced."""
    waiting = list(expected)
    for diagnostic in produced:
        if match := next((each for each in waiting if each.accepts(diagnostic)), None):
            waiting.remove(match)
        elif all_remarks or diagnostic.kind != "remark":
            message = f"unexpected {diagnostic.kind}: {diagnostic.message}"
            yield LaylineError(message, diagnostic.location)
    for each in waiting:
        yield LaylineError(f'expected {each.kind} "{each.text}" was not produced', each.written_at)
