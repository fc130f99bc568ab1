"""The limit on live bytes."""

from itertools import pairwise

import numpy as np

from layline.solvers.layout.network import INF, Network
from layline.solvers.layout.problem import InfeasibleError, Problem
from layline.solvers.layout.ragged import Array, minima, starts_of

_MAX_STATES = 400


class UsageLimit:
    """The moments at which a problem's limit can be exceeded, and who is alive at each.

    Usages count from each operator's least: `room[m]` is what is left at moment m when all take
    that, and row r takes `extra[r]` more, from moment `firsts[op]` to just before `lasts[op]`.
    """

    def __init__(self, problem: Problem, limit: int) -> None:
        self.row_starts, self._row_counts = problem.row_starts, problem.row_counts
        usages = problem.row_usages
        if usages.sum(dtype=float) + limit >= 2.0**62:
            usages = usages.astype(object)
        least = minima(usages, problem.row_starts)
        self.extra = usages - least.repeat(problem.row_counts)
        most = np.maximum.reduceat(self.extra, problem.row_starts)

        starts, ends = problem.intervals.T
        ends = np.maximum(starts, ends)
        times = np.array(sorted(set(starts.tolist())))  # Usage rises only when an interval starts.
        self.firsts, self.lasts = times.searchsorted(starts), times.searchsorted(ends)
        self.room = np.full(len(times), limit, least.dtype)
        self.room -= self._profile(least)
        if (self.room < 0).any():
            moment = int(self.room.argmin())
            alive = sorted(self.alive(moment).tolist(), key=lambda op: -least[op])
            need = limit - self.room[moment]
            cause = f"the usage limit is {limit}, but time {times[moment]} needs {need} for"
            raise InfeasibleError.among(problem, [op for op in alive if least[op]], cause)

        # A moment matters only if it can overflow and the next one does not hold all that it does.
        before_end = np.zeros(len(times) + 1, bool)
        before_end[self.lasts[self.firsts < self.lasts]] = True
        kept = (before_end[1:] & (self._profile(most) > self.room)).nonzero()[0]
        self.room = self.room[kept]
        self.firsts, self.lasts = kept.searchsorted(self.firsts), kept.searchsorted(self.lasts)
        self.lasts = np.where(most > 0, self.lasts, self.firsts)

    def _profile(self, amounts: Array) -> Array:
        steps = np.zeros(len(self.room) + 1, amounts.dtype)
        np.add.at(steps, self.firsts, amounts)
        np.subtract.at(steps, self.lasts, amounts)
        return steps[:-1].cumsum()

    def alive(self, moment: int) -> Array:
        return ((self.firsts <= moment) & (moment < self.lasts)).nonzero()[0]

    def worst_moment(self, rows: Array) -> int | None:
        """When `rows` exceed the limit by most, if they ever do."""
        excess = self._profile(self.extra[self.row_starts + rows]) - self.room
        return int(excess.argmax()) if (excess > 0).any() else None

    def enforced(self, network: Network, moment: int) -> Network | None:
        """Adds a chain of variables that keeps a running total, unless it has too many states.

        A state pairs a row of one live operator with the room that those before it have left.
        """
        dtype = network.pool.dtype
        alive = self.alive(moment).tolist()
        extras = [self.extra[self.row_starts[op] :][: self._row_counts[op]] for op in alive]
        needed = sum(int(extra.max()) for extra in extras)
        rooms = np.array([self.room[moment]], self.extra.dtype)
        links, edges = [], []
        for op, extra in zip(alive, extras, strict=True):
            before, row = (rooms[:, None] >= extra).nonzero()
            if len(row) > _MAX_STATES:
                return None
            needed -= int(extra.max())
            after = np.minimum(rooms[before] - extra[row], needed)  # More room is no different.
            variable = len(network.sizes) + len(links)
            links.append((variable, rooms[before], after))
            edges.append((op, variable, np.arange(len(extra))[:, None] == row))
            rooms = np.array(sorted(set(after.tolist())), extra.dtype)
        edges += [(a, b, left[:, None] == found) for (a, _, left), (b, found, _) in pairwise(links)]

        heads, tails, allowed = zip(*edges, strict=True)
        sizes = [len(after) for _, _, after in links]
        cells = np.zeros(sum(block.size for block in allowed), dtype)
        cells[~np.concatenate(allowed, axis=None)] = INF
        offsets = len(network.pool) + starts_of(np.array([block.size for block in allowed]))
        added = sizes, np.zeros(sum(sizes), dtype), heads, tails, offsets, cells
        return Network(*map(np.concatenate, zip(network, added, strict=True)))
