"""Allocation problems and their answers, as plain data. Every range is half-open."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Status = Literal["solved", "infeasible", "timeout"]


class Gap(NamedTuple):
    """A part of a lifetime in which a buffer needs no memory, or only the bytes of `window`."""

    lower: int
    upper: int
    window: tuple[int, int] | None = None


class Buffer(NamedTuple):
    """`size` bytes that are alive from `lower` until `upper`. `offset` and `bank` pin them."""

    lower: int
    upper: int
    size: int
    alignment: int = 1
    offset: int | None = None
    gaps: tuple[Gap, ...] = ()
    bank: int | None = None

    def pieces(self) -> Iterator[tuple[int, int, int, int]]:
        """The non-empty rectangles that it occupies: lower, upper, first byte, end byte."""
        time = self.lower
        for gap in sorted(self.gaps, key=lambda gap: gap[:2]):
            if time < gap.lower and self.size:
                yield time, gap.lower, 0, self.size
            if gap.window and gap.lower < gap.upper and gap.window[0] < gap.window[1]:
                yield gap.lower, gap.upper, *gap.window
            time = gap.upper
        if time < self.upper and self.size:
            yield time, self.upper, 0, self.size


@dataclass(frozen=True)
class Problem:
    """Buffers for one memory. Pairs hold indices into `buffers`."""

    buffers: Sequence[Buffer]
    capacity: int | None = None
    reserved: Sequence[tuple[int, int]] = ()
    """Address ranges that no buffer may touch."""
    bank_size: int | None = None
    """Bank k is the k-th run of this many bytes. A buffer that fits in one bank lies in one."""
    separations: Sequence[tuple[int, int]] = ()
    """Pairs that share no address, whatever their lifetimes."""
    bank_separations: Sequence[tuple[int, int]] = ()
    """Pairs that share no bank, whatever their lifetimes."""


class Conflict(NamedTuple):
    """Why a problem is infeasible: these buffers cannot all be placed."""

    reason: str
    buffers: tuple[int, ...] = ()
    moment: int | None = None


@dataclass(frozen=True)
class Allocation:
    """`offsets` and `peak` are set when solved, and `conflict` when infeasible."""

    status: Status
    offsets: tuple[int, ...] = ()
    peak: int = 0
    lower_bound: int = 0
    """No placement has a lower peak."""
    conflict: Conflict | None = None
    seconds: float = 0.0
