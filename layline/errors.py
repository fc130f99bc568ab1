"""The one exception that a user's mistake raises."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

_EXCERPT_WIDTH = 160


class Location(NamedTuple):
    """A place in a user's file. Lines and columns count from 1; 0 means unknown."""

    file: str
    line: int = 0
    column: int = 0
    source_line: str = ""

    def __str__(self) -> str:
        return ":".join([self.file, *(str(n) for n in (self.line, self.column) if n)])

    def excerpt(self) -> list[str]:
        """The source line, cut to a readable width, above a caret at the column."""
        if not self.source_line:
            return []
        start = max(0, self.column - _EXCERPT_WIDTH // 2)
        text = self.source_line[start : start + _EXCERPT_WIDTH].rstrip().replace("\t", " ")
        return [text, " " * (self.column - 1 - start) + "^"] if self.column else [text]


class LaylineError(Exception):
    """A mistake in what the user supplied. Prints as `file:line:col: error: cause`."""

    def __init__(
        self, message: str, location: Location | None = None, notes: Sequence[str] = ()
    ) -> None:
        super().__init__(message, location, tuple(notes))
        self.message = message
        self.location = location
        self.notes = tuple(notes)

    def __str__(self) -> str:
        if self.location is None:
            return "\n".join([f"error: {self.message}", *self.notes])
        head = f"{self.location}: error: {self.message}"
        return "\n".join([head, *self.location.excerpt(), *self.notes])


@contextmanager
def located_at(location: Location) -> Iterator[None]:
    """Gives `location` to an error that has none."""
    try:
        yield
    except LaylineError as error:
        if error.location is not None:
            raise
        raise LaylineError(error.message, location, error.notes) from None
