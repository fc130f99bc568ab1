"""Depth-first search with backjumping and restarts.

A step places one buffer at its lowest free offset. When that leads to a dead end, the buffer is
banned from the offset instead, so a search that runs out of choices is a proof of infeasibility.
"""

import time

import numpy as np

from layline.solvers.allocation import native
from layline.solvers.allocation.choice import blame, choose, draw, phase_end, rank
from layline.solvers.allocation.geometry import Geometry, Ints
from layline.solvers.allocation.native import kernel
from layline.solvers.allocation.problem import Conflict, Status
from layline.solvers.allocation.propagator import ban, fail, place, propagate, retreat, undo
from layline.solvers.allocation.state import TRAIL_ENTRY, State, initial_state, table_size

_SOLVED, _INFEASIBLE, _PAUSED, _TRAIL_FULL = range(4)
_FAILURES_PER_ATTEMPT = 150
_INTERPRETED_COUNT = 32  # Phases up to this size start out interpreted,
_INTERPRETED_STEPS = 500  # and most of them finish in this many steps.
_WORK_PER_SLICE = 4_000_000  # A few milliseconds between looks at the clock.


@kernel
def _remember_completed(s: State) -> None:
    """Keeps the offsets of the phases before the current one, for the next attempt to repeat."""
    head = s.buffers[0]
    if s.following[head] != head:
        left, right = s.left[s.following[head]], phase_end(s)
        for b in range(head):
            if s.right[b] <= left:
                s.worked[b] = s.rest[b]
            elif s.left[b] < right:
                s.worked[b] = -1


@kernel
def _restart(s: State) -> None:
    _remember_completed(s)
    partial = s.attempts[0] > 0 and draw(s, 10) < 6
    retreat(s, 16 << draw(s, 5) if partial else s.buffers[0] + 1)
    rank(s)
    s.attempts[0] += 1
    # Half of all the effort goes to ever longer attempts, which a proof needs.
    failures, attempt = _FAILURES_PER_ATTEMPT, s.attempts[0]
    while attempt % 16 == 0:
        failures, attempt = failures * 8, attempt // 16
    s.failures_left[0] = failures


@kernel
def _search(s: State, steps: int) -> int:
    """Takes at most `steps` steps. Returns the outcome plus four times the steps that are left."""
    head = s.buffers[0]
    while steps > 0:
        if s.trail_size[0] + TRAIL_ENTRY * 4 * (head + s.most_edges[0]) > s.trail_limit[0]:
            return _TRAIL_FULL + 4 * steps
        if s.attempts[0] == 0 or s.failures_left[0] == 0:
            _restart(s)
        steps -= 1
        if propagate(s):
            if s.following[head] == head:
                return _SOLVED + 4 * steps
            b = choose(s)
            if b < 0:  # Every buffer waits to rest on another.
                fail(s, s.left[s.following[head]], phase_end(s), -1)
            elif place(s, b):
                continue
        blame(s)
        s.failures_left[0] -= 1
        s.rule[0] += s.telamalloc[0]
        while True:
            b = undo(s)
            if b < 0:
                return _INFEASIBLE + 4 * steps
            if ban(s, b):
                break
    return _PAUSED


class Budget:
    """The steps and the time that are left. Its clock stops while machine code is loaded."""

    def __init__(self, time_limit: float | None, steps: int | None) -> None:
        self.steps = float("inf") if steps is None else steps
        self._time_limit = float("inf") if time_limit is None else time_limit
        self._start = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start

    @property
    def late(self) -> bool:
        return self.seconds >= self._time_limit

    @property
    def spent(self) -> bool:
        return self.steps <= 0 or self.late

    def run_compiled(self, state: State, steps: int) -> int:
        before = time.perf_counter()
        search = native.load(_search, State)
        self._start += time.perf_counter() - before
        addresses = np.array([np.asarray(array).ctypes.data for array in state])
        return search(addresses.ctypes.data, steps)


def work_per_step(geometry: Geometry) -> int:
    """Roughly the nanoseconds that a step takes."""
    return 200 + 2 * geometry.count + 4 * table_size(geometry) // geometry.count


class Search:
    """The search for one phase. What it learns carries over from one capacity to the next."""

    def __init__(self, geometry: Geometry, telamalloc: bool, seed: int) -> None:
        self._geometry = geometry
        self._state = initial_state(geometry, telamalloc, seed)
        self._slice = _WORK_PER_SLICE // work_per_step(geometry) + 1
        self._interpreted_steps = _INTERPRETED_STEPS if geometry.count <= _INTERPRETED_COUNT else 0

    def run(self, capacity: int, budget: Budget, steps: float) -> Status:
        """Looks for a placement within `capacity`, which no buffer alone may exceed."""
        self._state.capacity[0] = capacity
        self._state.attempts[0] = 0
        while steps > 0 and not budget.spent:
            allowed = int(min(steps, budget.steps, self._interpreted_steps or self._slice))
            run = _search if self._interpreted_steps else budget.run_compiled
            unused, outcome = divmod(run(self._state, allowed), 4)
            used = allowed - unused
            steps, budget.steps = steps - used, budget.steps - used
            self._interpreted_steps = max(self._interpreted_steps - used, 0)
            if outcome == _TRAIL_FULL:
                self._state = self._state._replace(trail=np.tile(self._state.trail, 2).data)
                self._state.trail_limit[0] *= 2
            elif outcome != _PAUSED:
                return "solved" if outcome == _SOLVED else "infeasible"
        return "timeout"

    def offsets(self) -> Ints:
        return np.array(self._state.rest)

    def conflict(self) -> Conflict:
        """The buffers that the proof of infeasibility involved."""
        g, (begin, end) = self._geometry, self._state.conflict
        left, right = g.reach
        involved = (left < end) & (right > begin)
        start, stop = int(g.lower[involved].max()), int(g.upper[involved].min())
        reason = "no arrangement of these buffers fits"
        return Conflict(
            reason, tuple(involved.nonzero()[0].tolist()), start if start < stop else None
        )
