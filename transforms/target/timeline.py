"""What a target says about one run: when each unit was busy, and on whose behalf."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import Operation


class Span(NamedTuple):
    track: str
    """An engine, a channel, or whatever else does one thing at a time."""
    op: Operation | None
    """Any op that has kept the location of the tensor op that the work is for."""
    start: float
    duration: float


class Placement(NamedTuple):
    """The addresses that a buffer holds from `start` until `end`."""

    space: str
    op: Operation | None
    offset: int
    size: int
    start: float
    end: float


class Timeline(NamedTuple):
    unit: str
    """`seconds` for measured times; else the unit of the target's layout costs, like `cycles`."""
    spans: Sequence[Span]
    placements: Sequence[Placement] = ()
    """In bytes. Not needed for buffers that are `memory.buffer` ops of the lowered module."""
