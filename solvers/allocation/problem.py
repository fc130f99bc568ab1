"""Allocation problems and their answers, as plain data. Every range is half-open."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from layline.errors import LaylineError

Status = Literal["solved", "infeasible", "timeout"]

LIMIT = 1 << 60
"""Times and addresses stay below this, so that sums of a few of them fit in 64 bits."""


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

    def fault(self) -> str | None:
        """What is malformed about the buffer, if anything."""
        lower, upper, size, alignment, offset, gaps, bank = self
        if upper < lower:
            return f"its lifetime ends at {upper}, before it starts at {lower}"
        if alignment < 1:
            return f"its alignment is {alignment}, and must be at least 1"
        if size < 0 or (offset or 0) < 0 or (bank or 0) < 0:
            return "its size, offset or bank is negative"
        if max(-lower, upper, size, alignment, offset or 0, bank or 0) >= LIMIT:
            return "it has a number past the limit of 2^60"
        for start, end, window in sorted(gaps, key=lambda gap: gap[:2]) if gaps else ():
            if not lower <= start <= end <= upper:
                return f"its gap {start}-{end} is reversed, overlaps another or leaves its lifetime"
            if window and not 0 <= window[0] <= window[1] <= size:
                return f"the window {window[0]}:{window[1]} is not a range of its {size} bytes"
            lower = end
        return None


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

    def verify(self) -> None:
        """Raises a LaylineError if the problem is malformed, as opposed to infeasible."""
        bank_size = self.bank_size or 0
        if self.capacity is not None and self.capacity < 0:
            raise LaylineError(f"the capacity is negative: {self.capacity}")
        if self.bank_size is not None and bank_size < 1:
            raise LaylineError(f"the bank size is {bank_size}, and must be at least 1")
        if self.bank_separations and not bank_size:
            raise LaylineError("pairs can be kept in different banks only if there is a bank size")
        for begin, end in self.reserved:
            if not 0 <= begin <= end:
                raise LaylineError(f"the reserved range {begin}:{end} is negative or reversed")
        for first, second in (*self.separations, *self.bank_separations):
            if first == second or min(first, second) < 0 or max(first, second) >= len(self.buffers):
                raise LaylineError(f"({first}, {second}) is not a pair of two different buffers")
        for index, buffer in enumerate(self.buffers):
            if fault := buffer.fault():
                raise LaylineError(f"buffer {index}: {fault}")
            if buffer.bank is not None and not bank_size:
                raise LaylineError(f"buffer {index} is pinned to a bank, but there is no bank size")
        if self.ample_capacity() >= LIMIT:
            what = "the buffers, with their pins, banks and reserved ranges,"
            raise LaylineError(f"{what} add up to more than the limit of 2^60 bytes")

    def ample_capacity(self) -> int:
        """Room to stack every buffer above all pins and reserved ranges. More is of no use."""
        bank_size = self.bank_size or 0
        pins = (b.offset or (b.bank or 0) * bank_size for b in self.buffers)
        start = max([0, *pins, *(end for _, end in self.reserved)]) + bank_size
        return start + sum(
            b.size + math.lcm(b.alignment, bank_size or 1) + bank_size for b in self.buffers
        )

    def subset(self, indices: Sequence[int]) -> Problem:
        """The problem of placing only these buffers, numbered in this order."""
        number = {index: n for n, index in enumerate(indices)}

        def inside(pairs: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
            return [(number[a], number[b]) for a, b in pairs if a in number and b in number]

        return replace(
            self,
            buffers=[self.buffers[index] for index in indices],
            separations=inside(self.separations),
            bank_separations=inside(self.bank_separations),
        )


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
