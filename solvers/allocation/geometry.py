"""A problem as arrays, with time cut into sections."""

import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from layline.solvers.allocation.native import kernel
from layline.solvers.allocation.problem import LIMIT, Conflict, Problem

Ints = NDArray[np.int64]


@kernel
def lowest_legal(at: int, size: int, alignment: int, bank_size: int, reserved: memoryview) -> int:
    """The first offset from `at` that is aligned, straddles no bank and is not reserved.

    `reserved` holds ascending, disjoint ranges, two numbers each, and ends with LIMIT.
    """
    next_range = 0
    while at < LIMIT:
        at += -at % alignment
        if size == 0:
            break
        if size <= bank_size and at % bank_size + size > bank_size:
            at += -at % bank_size
        elif reserved[next_range] < min(at + size, LIMIT):
            at = max(at, reserved[next_range + 1])
            next_range += 2
        else:
            break
    return min(at, LIMIT)


def _columns(rows: object, count: int) -> Ints:
    return np.array(rows, np.int64).reshape(-1, count).T.copy()


class Geometry:
    """Buffers as rectangles, called pieces: one a buffer, unless it is empty or has gaps.

    A section is a moment at which the set of live pieces is maximal. Two pieces are alive
    together exactly if they share a section, so no other moment matters.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        buffers = problem.buffers
        self.count = len(buffers)
        self.lower, self.upper, self.size, self.alignment = _columns([b[:4] for b in buffers], 4)
        self.bank_size = problem.bank_size or 0
        self.pinned = [i for i, b in enumerate(buffers) if b.offset is not None]
        self.banked = [i for i, b in enumerate(buffers) if b.bank is not None]
        self.gapped = [i for i, b in enumerate(buffers) if b.gaps]
        self.reserved = self._merged_reserved()
        self.pairs = [
            (a, b, grain)
            for pairs, grain in (
                (problem.separations, 1),
                (problem.bank_separations, self.bank_size),
            )
            for a, b in pairs
            if buffers[a].size and buffers[b].size
        ]
        """Separated buffers, and the size of the blocks of addresses that they may not share."""

        whole = (self.lower < self.upper) & (self.size > 0)
        whole[self.gapped] = False
        pieces = np.array([np.arange(self.count), self.lower, self.upper, 0 * self.size, self.size])
        split = _columns([(i, *piece) for i in self.gapped for piece in buffers[i].pieces()], 5)
        pieces = np.hstack([pieces[:, whole], split])
        self.owner, starts, ends, self.bottom, self.top = pieces[
            :, pieces[0].argsort(kind="stable")
        ]
        self.piece_start = self.owner.searchsorted(np.arange(self.count + 1))

        moments, deaths = np.sort(starts), np.sort(ends)
        next_death = deaths[deaths.searchsorted(moments, "right")]
        self.moments = moments[next_death <= np.append(moments[1:], LIMIT)]
        self.sections = max(len(self.moments), 1)
        self.begin, self.end = self.moments.searchsorted(starts), self.moments.searchsorted(ends)

        # The sections that a buffer spans, gaps included. One that is never alive gets section 0.
        self.alive = self.piece_start[:-1] < self.piece_start[1:]
        self.first, self.last = np.zeros(self.count, np.int64), np.ones(self.count, np.int64)
        self.first[self.alive] = self.begin[self.piece_start[:-1][self.alive]]
        self.last[self.alive] = self.end[self.piece_start[1:][self.alive] - 1]

        # Where every piece starts on one grid, all but the topmost waste the rest of a cell.
        self.grid = max(int(np.gcd.reduce(np.append(self.alignment[self.owner], self.bottom))), 1)
        padding = -self.top % self.grid
        self.bulk = self.top - self.bottom + padding
        self.load = self.per_section(self.bulk)
        if padding.any():
            self.load -= self._most_per_section(padding)

    def _merged_reserved(self) -> Ints:
        bounds: list[int] = []
        for begin, end in sorted(self.problem.reserved):
            if bounds and begin <= bounds[-1]:
                bounds[-1] = max(bounds[-1], end)
            elif begin < end:
                bounds += begin, end
        return np.array([*bounds, LIMIT], np.int64)

    def per_section(self, amounts: Ints | int) -> Ints:
        """The sum in each section of its pieces' amounts."""
        changes = np.zeros(self.sections + 1, np.int64)
        np.add.at(changes, self.begin, amounts)
        np.subtract.at(changes, self.end, amounts)
        return changes[:-1].cumsum()

    def _most_per_section(self, amounts: Ints) -> Ints:
        """The maximum in each section. Each piece is two runs of 2^k sections, halved in turn."""
        levels = np.frexp(self.end - self.begin)[1] - 1
        most = np.zeros(self.sections, np.int64)
        for level in range(int(levels.max()), -1, -1):
            run, chosen = 1 << level, levels == level
            most[run:] = np.maximum(most[run:], most[:-run])
            np.maximum.at(most, self.begin[chosen], amounts[chosen])
            np.maximum.at(most, self.end[chosen] - run, amounts[chosen])
        return most

    @cached_property
    def busiest(self) -> Ints:
        """For each buffer, the highest load during its life."""
        levels = np.frexp(self.last - self.first)[1] - 1
        most, result = self.load.copy(), np.zeros(self.count, np.int64)
        for level in range(int(levels.max()) + 1):
            run, chosen = 1 << level, levels == level
            result[chosen] = np.maximum(most[self.first[chosen]], most[self.last[chosen] - run])
            most[:-run] = np.maximum(most[:-run], most[run:])
        return result

    @cached_property
    def unit(self) -> int:
        """If there is a placement, there is one as low whose offsets are multiples of this."""
        pins = [self.problem.buffers[i].offset or 0 for i in self.pinned]
        lengths = np.concatenate([self.size, self.bottom, self.top, self.reserved[:-1]])
        unit = math.gcd(int(np.gcd.reduce(lengths)), self.bank_size, *pins) or 1
        alignments = set(self.alignment.tolist())
        while awkward := [a for a in alignments if unit % a and a % unit]:
            unit = math.gcd(unit, *awkward)
        return unit

    @cached_property
    def reach(self) -> tuple[Ints, Ints]:
        """For each buffer, a range of sections that also holds those it is separated from."""
        left, right = self.first.copy(), self.last.copy()
        a, b, _ = _columns(self.pairs, 3)
        for one, other in ((a, b), (b, a)):
            np.minimum.at(left, one, self.first[other])
            np.maximum.at(right, one, self.last[other])
        return left, right

    def phases(self) -> tuple[Ints, Ints]:
        """The buffers in order of time, and the bounds in it of groups that are independent."""
        left, right = self.reach
        order = left.argsort(kind="stable")
        ended = np.maximum.accumulate(right[order])[:-1] <= left[order][1:]
        return order, np.concatenate([[0], ended.nonzero()[0] + 1, [self.count]])

    @cached_property
    def bounds(self) -> tuple[Ints, Ints]:
        """The lowest and highest offset of each buffer, were it alone in an endless memory."""
        lowest, highest = np.zeros(self.count, np.int64), np.full(self.count, LIMIT - 1)
        for i in self.banked:
            lowest[i] = (self.problem.buffers[i].bank or 0) * self.bank_size
            highest[i] = lowest[i] + self.bank_size - 1
        for i in self.pinned:
            offset = self.problem.buffers[i].offset or 0
            lowest[i], highest[i] = max(lowest[i], offset), min(highest[i], offset)
        for i in range(self.count) if len(self.reserved) > 1 else (*self.banked, *self.pinned):
            lowest[i] = self.legal(i, int(lowest[i]))
        return lowest, highest

    def legal(self, index: int, at: int) -> int:
        buffer = self.problem.buffers[index]
        return lowest_legal(at, buffer.size, buffer.alignment, self.bank_size, self.reserved.data)

    def _room_for(self, load: int) -> int:
        """The lowest peak that leaves `load` bytes outside the reserved ranges."""
        for begin, end in self.reserved[:-1].reshape(-1, 2).tolist():
            if (begin := begin + -begin % self.grid) < load:
                load += max(end - begin, 0)
        return load

    @cached_property
    def lower_bound(self) -> int:
        alone = (self.bounds[0] + self.size).max(initial=0)
        return max(int(alone), self._room_for(int(self.load.max())))

    def live_at(self, section: int) -> Ints:
        """The pieces of a section."""
        return ((self.begin <= section) & (section < self.end)).nonzero()[0]

    def plain_conflict(self, capacity: int) -> Conflict | None:
        """A reason for infeasibility that takes no search to see."""
        lowest, highest = self.bounds
        for i in (lowest > highest).nonzero()[0][:1].tolist():
            reason = "a buffer has no legal offset in the bank that it is pinned to"
            return Conflict(reason, (i,), int(self.lower[i]))
        section = int(self.load.argmax())
        if (needed := self._room_for(int(self.load[section]))) > capacity:
            pieces = self.live_at(section)
            live = int((self.top - self.bottom)[pieces].sum())
            extra = f" ({needed} with padding and reserved ranges)" if needed > live else ""
            reason = f"{live} bytes are alive at once{extra}, but the capacity is {capacity}"
            return Conflict(reason, tuple(self.owner[pieces].tolist()), int(self.moments[section]))
        for i in (lowest + self.size > capacity).nonzero()[0][:1].tolist():
            end = lowest[i] + self.size[i]
            reason = f"a buffer cannot end below {end}, but the capacity is {capacity}"
            return Conflict(reason, (i,), int(self.lower[i]))
        return None
