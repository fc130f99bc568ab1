"""Placements in one pass, without backtracking."""

import heapq
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from layline.solvers.allocation.geometry import Geometry, Ints
from layline.solvers.allocation.problem import LIMIT
from layline.solvers.allocation.waiting import Waiting

_FIRST_FIT_LIMIT = 20_000  # Buffers; its time is quadratic.
_FIRST_FIT_PAIRS = 20_000_000  # Of buffers that are alive together, which it has to sort.


class _Placement:
    """Offsets so far, and the pieces that later buffers have to avoid."""

    def __init__(self, geometry: Geometry) -> None:
        g = self.geometry = geometry
        self.offsets = [-1] * g.count
        self.failed = False
        self._lowest, self._highest = (bound.tolist() for bound in g.bounds)
        self._pieces = np.array([g.begin, g.end, g.bottom, g.top]).T.tolist()
        self._piece_start = g.piece_start.tolist()
        self._begin, self._end, self._bottom, self._top = np.empty((4, len(g.owner)), np.int64)
        self._obstacles = 0
        self._partners: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for a, b, grain in g.pairs:
            self._partners[a].append((b, grain))
            self._partners[b].append((a, grain))

    def _pieces_of(self, index: int) -> list[list[int]]:
        return self._pieces[self._piece_start[index] : self._piece_start[index + 1]]

    def _free_ranges(self, index: int) -> list[tuple[int, int]]:
        """Ascending, inclusive ranges of offsets at which the buffer meets no obstacle."""
        buffers, count = self.geometry.problem.buffers, self._obstacles
        starts, ends = [-LIMIT, LIMIT], [0, 2 * LIMIT]
        for other, grain in self._partners.get(index, ()):
            if (at := self.offsets[other]) >= 0:
                end = at + buffers[other].size
                starts.append(at - at % grain - buffers[index].size)
                ends.append(end + -end % grain)
        below, above = [np.array(starts)], [np.array(ends)]
        for begin, end, bottom, top in self._pieces_of(index):
            near = ((self._begin[:count] < end) & (self._end[:count] > begin)).nonzero()[0]
            below.append(self._bottom[near] - top)
            above.append(self._top[near] - bottom)
        # An offset is free where as many forbidden ranges have ended as have started.
        until, since = np.concatenate(below), np.concatenate(above)
        until.sort()
        since.sort()
        free = (since[:-1] <= until[1:]).nonzero()[0]
        return list(zip(since[free].tolist(), until[free + 1].tolist(), strict=True))

    def put(self, index: int, floor: int = 0) -> int:
        """Gives the buffer the lowest offset from `floor` on that breaks no rule."""
        at = max(floor, self._lowest[index])
        crowded = self._obstacles or index in self._partners
        for since, until in self._free_ranges(index) if crowded else [(0, LIMIT)]:
            at = self.geometry.legal(index, max(at, since))
            if at <= until:
                break
        self.failed |= at > self._highest[index]
        self.offsets[index] = at
        return at

    def fit(self, indices: list[int]) -> None:
        """Puts each buffer in the first hole that takes it, where it becomes an obstacle."""
        for index in indices:
            at = self.put(index)
            for begin, end, bottom, top in self._pieces_of(index):
                n = self._obstacles
                self._begin[n], self._end[n] = begin, end
                self._bottom[n], self._top[n] = at + bottom, at + top
                self._obstacles += 1


def _skyline(placement: _Placement, order: Ints) -> None:
    """Gives the lowest stretch of the skyline the first buffer in `order` that lies within it."""
    g, count = placement.geometry, len(order)
    indices, firsts, lasts = order.tolist(), g.first[order].tolist(), g.last[order].tolist()
    sizes = (g.size + -g.size % g.grid)[order].tolist()
    unconstrained = not (g.pinned or g.banked or g.pairs or g.bank_size or len(g.reserved) > 1)
    unconstrained &= bool((g.alignment == g.grid).all())
    waiting = Waiting(g.first[order], g.last[order], g.sections)

    # A stretch runs from `x` to `end_of[x]`, at `height[x]`. Walls stand at both ends.
    end_of, start_of, height = {0: g.sections}, {g.sections: 0, 0: -1}, {0: 0}
    height[-1] = height[g.sections] = 4 * LIMIT
    heap, left = [(0, 0)], count
    while left:
        level, x = heapq.heappop(heap)
        if x not in end_of or height[x] != level:
            continue
        y = end_of[x]
        while height[y] == level:
            y = end_of.pop(y)
        while height[start_of[x]] == level:
            del end_of[x]
            x = start_of[x]
        rank = waiting.first_within(x, y)
        if rank == waiting.none:
            stretches = ((x, y, min(height[start_of[x]], height[y])),)
        else:
            waiting.remove(rank)
            left -= 1
            index, first, last = indices[rank], firsts[rank], lasts[rank]
            at = placement.offsets[index] = level if unconstrained else placement.put(index, level)
            stretches = ((x, first, level), (first, last, at + sizes[rank]), (last, y, level))
        for start, end, level in stretches:
            if start < end:
                end_of[start], start_of[end], height[start] = end, start, level
                heapq.heappush(heap, (level, start))


def _pairs_alive(g: Geometry) -> int:
    apart = int(np.sort(g.last).searchsorted(g.first, "right").sum())
    return g.count * (g.count - 1) // 2 - apart


def greedy_placements(g: Geometry) -> Iterator[Ints]:
    """One placement for each pass that gets by the pins, most promising first."""
    lifetime = g.upper - g.lower
    area = lifetime * g.size.astype(float)
    # Pinned buffers go first, and so do those that take no room in the skyline.
    early = np.where(g.alive, 0, 1)
    early[g.banked], early[g.pinned] = 2, 3
    for skyline, keys in (
        (True, lambda: (area,)),
        (False, lambda: (lifetime, g.size)),
        (True, lambda: (g.size, lifetime, g.busiest)),
        (True, lambda: (lifetime, g.size)),
        (True, lambda: (-g.lower, g.last)),
        (False, lambda: (area,)),
    ):
        if not skyline and (g.count > _FIRST_FIT_LIMIT or _pairs_alive(g) > _FIRST_FIT_PAIRS):
            continue
        order = np.lexsort([-key for key in (*keys(), early)])
        fitted = np.count_nonzero(early) if skyline else g.count
        placement = _Placement(g)
        placement.fit(order[:fitted].tolist())
        if skyline:
            _skyline(placement, order[fitted:])
        if not placement.failed:
            yield np.array(placement.offsets, np.int64)
