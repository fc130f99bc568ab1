"""Errors and remarks that point at an op's place in the user's file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property

from xdsl.dialects.builtin import CallSiteLoc, FileLineColLoc, FusedLoc, NameLoc
from xdsl.ir import Attribute, BlockArgument, Operation, OpResult, SSAValue

from layline.errors import LaylineError, Location


class SourceFile(str):
    """A file name that carries the file's text, so that locations can quote it."""

    text: str = ""

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def location(self, line: int, column: int) -> Location:
        quoted = self.lines[line - 1] if 0 < line <= len(self.lines) else ""
        return Location(str(self), line, column, quoted)


def written_location(location: Attribute) -> Attribute:
    """The `loc(...)` that the text gave an op, if any; else the op's place in that text."""
    if isinstance(location, FusedLoc):
        match tuple(_parts(location)):
            case (FileLineColLoc() as place, own) if isinstance(place.filename.data, SourceFile):
                return own
    return location


def _parts(location: Attribute) -> tuple[Attribute, ...]:
    match location:
        case FusedLoc():
            return location.locations.data  # pyright: ignore[reportAttributeAccessIssue]
        case CallSiteLoc():
            return location.callee, location.caller
        case NameLoc():
            return (location.location,)
    return ()


def _places(location: Attribute) -> Iterator[Location]:
    """The file positions in a location, innermost first."""
    pending, seen = [location], set[int]()
    while pending:
        part = pending.pop()
        if id(part) in seen:  # Aliases can share one location exponentially often.
            continue
        seen.add(id(part))
        pending.extend(reversed(_parts(part)))
        if isinstance(part, FileLineColLoc):
            file, line, column = part.filename.data, part.line.data, part.column.data
            if isinstance(file, SourceFile):
                yield file.location(line, column)
            else:
                yield Location(file, line, column)


def _places_of(subject: Operation | SSAValue) -> list[Location]:
    """Where `subject` came from, or failing that the nearest op around it."""
    op: Operation | None = None
    if isinstance(subject, BlockArgument):
        if places := list(_places(subject.location)):
            return places
        op = subject.block.parent_op()
    elif isinstance(subject, OpResult):
        op = subject.op
    elif isinstance(subject, Operation):
        op = subject
    while op is not None:
        if places := list(_places(op.location)):
            return places
        op = op.parent_op()
    return []


def location_of(subject: Operation | SSAValue) -> Location | None:
    return next(iter(_places_of(subject)), None)


def error_at(subject: Operation | SSAValue, message: str) -> LaylineError:
    """An error at an op or value. The places that its own `loc(...)` names become notes."""
    first, *origins = _places_of(subject) or [None]
    return LaylineError(message, first, [f"{place}: note: from here" for place in origins[:4]])


RemarkHandler = Callable[[Location | None, str], None]
_remark_handler: ContextVar[RemarkHandler | None] = ContextVar("remark_handler", default=None)


@contextmanager
def handling_remarks(handler: RemarkHandler | None) -> Iterator[None]:
    """Sends the remarks made inside the block to `handler`."""
    token = _remark_handler.set(handler)
    try:
        yield
    finally:
        _remark_handler.reset(token)


def remark(subject: Operation | SSAValue, message: str) -> None:
    """Explains a decision to a user who asked for remarks."""
    if (handler := _remark_handler.get()) is not None:
        handler(location_of(subject), message)
