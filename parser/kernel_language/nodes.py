"""The syntax tree."""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, StringAttr

from layline.dialects.diagnostics import SourceFile
from layline.errors import LaylineError


@dataclass(frozen=True, eq=False)
class Node:
    kind: str
    """The name of its rule."""
    text: str
    children: tuple[Node, ...]
    file: SourceFile
    line: int
    column: int

    @property
    def location(self) -> FileLineColLoc:
        return FileLineColLoc(StringAttr(self.file), IntAttr(self.line), IntAttr(self.column))

    def error(self, message: str) -> LaylineError:
        return LaylineError(message, self.file.location(self.line, self.column))

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()
