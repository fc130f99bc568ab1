"""Greedy passes first, then a search in each phase for which they were not enough."""

from functools import cached_property

import numpy as np

from layline.errors import LaylineError
from layline.solvers.allocation.check import find_violation
from layline.solvers.allocation.geometry import Geometry, Ints
from layline.solvers.allocation.greedy import greedy_placements
from layline.solvers.allocation.problem import LIMIT, Allocation, Conflict, Problem, Status
from layline.solvers.allocation.search import Budget, Search, work_per_step
from layline.solvers.allocation.state import table_size

STRATEGIES = ("auto", "telamalloc", "greedy")

_GREEDY_BUFFERS = 120_000  # Passes that only lower the peak stop after placing this many.
_GREEDY_REACH = 1.12  # Further passes rarely make up for missing the capacity by more than this.
_TABLE_LIMIT = 16_000_000  # Entries; a phase that needs more is not searched.
_MINIMIZING_WORK = 2_000_000_000  # The default effort for lowering the peak; see work_per_step.


class Interrupted(KeyboardInterrupt):
    """Ctrl-C came when there was already a placement within the capacity."""

    def __init__(self, best: Allocation) -> None:
        super().__init__()
        self.best = best


class _Phase:
    """Buffers that are placed independently of all others."""

    def __init__(self, problem: Problem, indices: Ints, telamalloc: bool, seed: int) -> None:
        self.geometry = Geometry(problem.subset(indices.tolist()))
        self._telamalloc, self._seed = telamalloc, seed

    @cached_property
    def search(self) -> Search | None:
        if table_size(self.geometry) > _TABLE_LIMIT:
            return None
        return Search(self.geometry, self._telamalloc, self._seed)


class _Solver:
    """The best placement so far, improved phase by phase."""

    def __init__(self, problem: Problem, strategy: str, budget: Budget, seed: int) -> None:
        self.geometry = g = Geometry(problem)
        self.strategy, self.budget, self.seed = strategy, budget, seed
        self.lower_bound = g.lower_bound
        self.conflict: Conflict | None = None
        self.offsets = np.zeros(g.count, np.int64)
        self.order, self.phase_start = g.phases()
        self.peaks = np.full(len(self.phase_start) - 1, LIMIT)
        self._phases: dict[int, _Phase] = {}

    @property
    def peak(self) -> int:
        return int(self.peaks.max())

    def placement(self) -> Allocation:
        # Ctrl-C may have come between new offsets and the note of their peak.
        peak = int((self.offsets + self.geometry.size).max())
        offsets = tuple(self.offsets.tolist())
        return Allocation("solved", offsets, peak, self.lower_bound, None, self.budget.seconds)

    def _indices(self, number: int) -> Ints:
        return self.order[self.phase_start[number] : self.phase_start[number + 1]]

    def _phase(self, number: int) -> _Phase:
        if number not in self._phases:
            problem, telamalloc = self.geometry.problem, self.strategy == "telamalloc"
            self._phases[number] = _Phase(problem, self._indices(number), telamalloc, self.seed)
        return self._phases[number]

    def run_greedy(self, capacity: int, wanted: int) -> None:
        """Keeps the best pass for each phase. Makes `wanted` passes, or more if they do not fit."""
        g = self.geometry
        wanted = min(wanted, _GREEDY_BUFFERS // g.count)
        for passes, offsets in enumerate(greedy_placements(g), 1):
            peaks = np.maximum.reduceat((offsets + g.size)[self.order], self.phase_start[:-1])
            improved = self.order[np.repeat(peaks < self.peaks, np.diff(self.phase_start))]
            self.offsets[improved] = offsets[improved]
            self.peaks = np.minimum(self.peaks, peaks)
            if self.peak <= capacity:
                done = passes >= wanted or self.peak == self.lower_bound
            else:
                done = passes > 1 and self.peak > capacity * _GREEDY_REACH and self.budget.steps > 0
            if done or self.budget.late:
                break

    def fit(self, capacity: int, steps: float) -> Status:
        """Brings each phase within `capacity`, in at most `steps` steps for each."""
        status: Status = "solved"
        waiting = (self.peaks > capacity).nonzero()[0]
        # Small phases go first: their proofs are quick, and make the others moot.
        for number in waiting[np.diff(self.phase_start)[waiting].argsort(kind="stable")].tolist():
            if self.budget.spent or (search := self._phase(number).search) is None:
                return "timeout"
            indices = self._indices(number)
            outcome = search.run(capacity, self.budget, steps)
            if outcome == "infeasible":
                self.conflict = _renumbered(search.conflict(), indices.tolist())
                return outcome
            if outcome == "timeout":
                status = outcome
                continue
            self.offsets[indices] = search.offsets()
            self.peaks[number] = (self.offsets + self.geometry.size)[indices].max()
        return status

    def minimize(self, limited: bool) -> None:
        """Bisects between the bound and the peak, again and again with twice the patience."""
        if self.peak <= self.lower_bound or self.budget.spent:
            return
        highest, unit = self._phase(int(self.peaks.argmax())), self.geometry.unit
        if highest.search is None:
            return
        if not limited:
            self.budget.steps = _MINIMIZING_WORK // work_per_step(highest.geometry)
        steps = 8 * highest.geometry.count
        while self.lower_bound < self.peak and not self.budget.spent:
            target = low = self.lower_bound
            while low < self.peak and not self.budget.spent:
                status = self.fit(target, steps)
                if status != "solved":
                    low = target // unit * unit + unit
                if status == "infeasible":
                    self.lower_bound = low
                target = low + (self.peak - low) // (2 * unit) * unit
            steps *= 2
            if self._phase(int(self.peaks.argmax())).search is None:
                return


def _renumbered(conflict: Conflict, indices: list[int]) -> Conflict:
    return conflict._replace(buffers=tuple(sorted(indices[i] for i in conflict.buffers)))


def _pin_conflict(g: Geometry) -> Conflict | None:
    pins = g.problem.subset(g.pinned)
    conflict = find_violation(pins, [buffer.offset or 0 for buffer in pins.buffers])
    if conflict is None:
        return None
    return _renumbered(conflict._replace(reason=f"as pinned, {conflict.reason}"), g.pinned)


def allocate(
    problem: Problem,
    strategy: str = "auto",
    *,
    minimize: bool = False,
    time_limit: float | None = None,
    steps: int | None = None,
    seed: int = 0,
) -> Allocation:
    """Gives each buffer an offset, or proves that there is no way to.

    The search stops after `steps` steps or `time_limit` seconds. With neither, it goes on until
    it has an answer, and then spends a fixed number of steps if asked to `minimize` the peak.
    The "greedy" strategy never searches; its status is "timeout" if no pass fits.
    Ctrl-C raises `Interrupted`, with the best placement so far, if there is one.
    """
    if strategy not in STRATEGIES:
        raise LaylineError(f"unknown strategy '{strategy}'; choose from {', '.join(STRATEGIES)}")
    budget = Budget(time_limit, 0 if strategy == "greedy" else steps)
    problem.verify()
    if not problem.buffers:
        return Allocation("solved")
    solver = _Solver(problem, strategy, budget, seed)
    ample = problem.ample_capacity()
    capacity = ample if problem.capacity is None else min(problem.capacity, ample)

    solver.conflict = _pin_conflict(solver.geometry) or solver.geometry.plain_conflict(capacity)
    status: Status = "infeasible"
    try:
        if solver.conflict is None:
            if strategy != "telamalloc":
                passes = LIMIT if minimize else 3 if problem.capacity is None else 1
                solver.run_greedy(capacity, passes)
            # Patience grows in rounds, so that a hard phase cannot hide an infeasible one.
            patience, status = 1 << 18, "timeout"
            while status == "timeout" and patience < LIMIT:
                status, patience = solver.fit(capacity, patience), patience * 8
        if status == "solved" and minimize:
            solver.minimize(limited=time_limit is not None or steps is not None)
    except KeyboardInterrupt:
        if solver.peak > capacity:
            raise
        raise Interrupted(solver.placement()) from None
    if status != "solved":
        return Allocation(status, (), 0, solver.lower_bound, solver.conflict, budget.seconds)
    return solver.placement()
