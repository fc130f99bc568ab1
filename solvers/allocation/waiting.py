"""The buffers that a greedy pass has yet to place, searchable by the time that they span."""

from functools import cached_property

import numpy as np

from layline.solvers.allocation.geometry import Ints

_SHORT_SCAN = 48  # A Python loop beats NumPy's overhead on fewer items than this.
_STRIP = 1024
_LONG_SCAN = 16  # Strips; NumPy scans fewer as quickly as they can be searched.


class Waiting:
    """Buffers are known by rank. Their slots are in order of first section, so that those which
    start in a stretch of time are a slice. A long slice is searched a strip of slots at a time."""

    def __init__(self, firsts: Ints, lasts: Ints, sections: int) -> None:
        self.none = len(firsts)
        """A rank beyond all others."""
        self._ranks = firsts.argsort(kind="stable").astype(np.int32)
        self._ends = lasts[self._ranks].astype(np.int32)
        self._slot_of = self._ranks.argsort().tolist()
        self._slot_start = firsts[self._ranks].searchsorted(np.arange(sections + 1)).tolist()
        self._listed, self._lasts = self._ranks.tolist(), [*lasts.tolist(), sections + 1]
        self._never = sections + 1
        self._leaders = np.full((self.none // _STRIP, 1 + _STRIP), self.none, np.int32)
        """For each strip and each k, the lowest rank among the k buffers that end soonest."""
        self._stale = set(range(len(self._leaders)))

    def remove(self, rank: int) -> None:
        slot = self._slot_of[rank]
        self._listed[slot] = self._ranks[slot] = self.none
        self._ends[slot] = self._never
        self._stale.add(slot // _STRIP)

    def first_within(self, begin: int, end: int) -> int:
        """The lowest rank among the buffers that lie within these sections."""
        low, high = self._slot_start[begin], self._slot_start[end]
        if high - low < _LONG_SCAN * _STRIP:
            return self._scan(low, high, end)
        first, last = -(-low // _STRIP), high // _STRIP
        sides = self._scan(low, first * _STRIP, end), self._scan(last * _STRIP, high, end)
        return min(*sides, self._search_strips(np.arange(first, last), end))

    def _scan(self, low: int, high: int, end: int) -> int:
        rank, lasts = self.none, self._lasts
        if high - low < _SHORT_SCAN:
            for other in self._listed[low:high]:
                if other < rank and lasts[other] <= end:
                    rank = other
        elif len(fitting := self._ranks[low:high][self._ends[low:high] <= end]):
            rank = int(fitting[fitting.argmin()])
        return rank

    @cached_property
    def _by_end(self) -> tuple[Ints, Ints]:
        """The slots in order of strip and then of end, and the keys that sort them so."""
        keys = np.arange(self.none) // _STRIP * (self._never + 1) + self._ends
        return (slots := keys.argsort()), keys[slots]

    def _search_strips(self, strips: Ints, end: int) -> int:
        slots, keys = self._by_end
        while self._stale:
            if (strip := self._stale.pop()) < len(self._leaders):
                ranks = self._ranks.take(slots[strip * _STRIP : (strip + 1) * _STRIP])
                np.minimum.accumulate(ranks, out=self._leaders[strip, 1:])
        ended = keys.searchsorted(strips * (self._never + 1) + end, "right") - strips * _STRIP
        return int(self._leaders[strips, ended].min())
