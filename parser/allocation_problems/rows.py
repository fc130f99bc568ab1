"""A problem together with what its file called the buffers."""

from typing import NamedTuple

from layline.solvers.allocation import Buffer, Problem


class Row(NamedTuple):
    """A buffer as the file states it."""

    id: str
    buffer: Buffer
    slot: int
    """Its index in the problem. Buffers that must have the same offset share one."""
    hint: int | None = None
    line: int = 0


class ProblemFile(NamedTuple):
    problem: Problem
    rows: list[Row]
