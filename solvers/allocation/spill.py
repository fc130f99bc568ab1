"""Choosing the buffers to leave out when they do not all fit."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from layline.errors import LaylineError
from layline.solvers.allocation.geometry import Geometry, Ints
from layline.solvers.allocation.problem import Allocation, Buffer, Problem
from layline.solvers.allocation.solve import allocate

_TRIALS = 48  # Calls of the solver that each of the two refinements may make,
_TRIAL_BUFFERS = 16_000  # and the buffers in all of those calls together.
_SETS = 20_000  # Sets that the exact refinement may queue.

Spills = frozenset[int]


class _Spiller:
    def __init__(
        self, problem: Problem, costs: Sequence[float], solve: Callable[[Problem], Allocation]
    ) -> None:
        self._problem, self._solve = problem, solve
        self._costs = np.array(costs, float)
        self._geometry = g = Geometry(problem)
        self._room = problem.ample_capacity() if problem.capacity is None else problem.capacity
        self._room -= int(np.diff(g.reserved[:-1].clip(max=self._room))[::2].sum())
        self._trials = min(_TRIALS, _TRIAL_BUFFERS // max(g.count, 1))
        self._results: dict[Spills, Allocation] = {}

    def cost(self, spills: Spills) -> float:
        return math.fsum(self._costs[list(spills)])

    def without(self, spills: Spills) -> Allocation:
        if spills not in self._results:
            buffers = [
                Buffer(0, 0, 0) if i in spills else buffer
                for i, buffer in enumerate(self._problem.buffers)
            ]
            self._results[spills] = self._solve(replace(self._problem, buffers=buffers))
        return self._results[spills]

    def _kept(self, spills: Spills) -> Ints:
        kept = np.ones(self._geometry.count, np.int64)
        kept[list(spills)] = 0
        return kept

    def _excess(self, spills: Spills) -> Ints:
        """The live bytes past the capacity in each section."""
        g = self._geometry
        return g.per_section((g.top - g.bottom) * self._kept(spills)[g.owner]) - self._room

    def _movable(self, indices: Ints, spills: Spills) -> Ints:
        return indices[(self._kept(spills)[indices] > 0) & (self._costs[indices] < math.inf)]

    def _live_at_worst(self, excess: Ints, spills: Spills) -> Ints:
        g = self._geometry
        return self._movable(g.owner[g.live_at(int(excess.argmax()))], spills)

    def _suspects(self, spills: Spills) -> Ints:
        """Buffers of which one more has to go, given that the solver has failed."""
        conflict = self.without(spills).conflict
        everything = np.arange(self._geometry.count)
        return self._movable(np.array(conflict.buffers) if conflict else everything, spills)

    def grow(self) -> Spills:
        """Adds the buffer that frees most per unit of cost, until the rest fit or none is left."""
        g, spills, failures = self._geometry, Spills(), 0
        while True:
            excess = self._excess(spills)
            suspects, count = self._live_at_worst(excess, spills), 1
            if excess.max() > 0:
                crowded = np.append(0, (excess > 0).cumsum())
                sections = crowded[g.last[suspects]] - crowded[g.first[suspects]]
                relief = np.minimum(g.size[suspects], excess.max()) * sections.astype(float)
            elif self.without(spills).status == "solved":
                return spills
            else:  # Fragmentation or a constraint is in the way. Trials are dear, so speed up.
                if self.without(spills).conflict or not len(suspects):
                    suspects = self._suspects(spills)
                relief, count = np.maximum(g.size[suspects], 1), 1 << failures // 3
                failures += 1
            if not len(suspects):
                return spills
            order = (self._costs[suspects] / relief).argsort(kind="stable")
            spills = spills.union(suspects[order[:count]].tolist())

    def prune(self, spills: Spills) -> Spills:
        """Takes back the buffers that fit after all, dearest first."""
        limit = len(self._results) + self._trials
        for index in sorted(spills, key=lambda i: (-self._costs[i], i)):
            fewer = spills - {index}
            if len(self._results) >= limit or self._excess(fewer).max() > 0:
                continue
            if self.without(fewer).status == "solved":
                spills = fewer
        return spills

    def cheapest(self, best: Spills) -> Spills:
        """Tries sets in order of cost, each extended by the buffers of its own conflict."""
        limit, bound = len(self._results) + self._trials, self.cost(best)
        queue: list[tuple[float, list[int]]] = [(0.0, [])]
        seen: set[Spills] = set()
        while queue and len(seen) < _SETS and len(self._results) < limit:
            cost, members = heapq.heappop(queue)
            spills = Spills(members)
            if (excess := self._excess(spills)).max() > 0:
                suspects = self._live_at_worst(excess, spills)
            elif self.without(spills).status == "solved":
                return spills
            else:
                suspects = self._suspects(spills)
            for index in suspects[cost + self._costs[suspects] < bound].tolist():
                if (more := spills | {index}) not in seen:
                    seen.add(more)
                    heapq.heappush(queue, (cost + float(self._costs[index]), sorted(more)))
        return best


def choose_spills(
    problem: Problem,
    costs: Sequence[float],
    strategy: str = "auto",
    *,
    steps: int | None = 20_000,
    seed: int = 0,
) -> tuple[tuple[int, ...], Allocation]:
    """Cheap buffers to leave out so that the rest fit, and the allocation of the rest.

    A buffer of infinite cost stays; if those cannot fit, the allocation says why. Offsets are
    indexed like the problem's buffers. `steps` limits each trial. The set is the cheapest there
    is when the problem is small enough to try all that are cheaper.
    """
    problem.verify()
    if len(costs) != len(problem.buffers) or not all(cost >= 0 for cost in costs):
        raise LaylineError("spilling needs one cost for each buffer, and none that is negative")
    spiller = _Spiller(
        problem, costs, lambda rest: allocate(rest, strategy, steps=steps, seed=seed)
    )
    spills = spiller.grow()
    if spills and spiller.without(spills).status == "solved":
        spills = spiller.cheapest(spiller.prune(spills))
    return tuple(sorted(spills)), spiller.without(spills)
