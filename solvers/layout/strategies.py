"""The strategies, from a problem to a checked solution."""

from collections.abc import Callable, Sequence
from math import ceil, inf

import numpy as np

from layline.errors import LaylineError
from layline.solvers.layout import dp
from layline.solvers.layout.ascent import Ascent
from layline.solvers.layout.budget import Budget, Expired
from layline.solvers.layout.contraction import Contraction
from layline.solvers.layout.encoding import SCALE, encode
from layline.solvers.layout.exact import Minimizer
from layline.solvers.layout.heuristics import HEURISTICS, improved
from layline.solvers.layout.network import INF, Network, Outcome
from layline.solvers.layout.problem import MAX_COST, InfeasibleError, Problem, Solution
from layline.solvers.layout.ragged import Array, minima
from layline.solvers.layout.usage import UsageLimit

STRATEGIES = ("optimal", "dp", "maxsat", "greedy", "local", "rule")

_STEPS = 2.5e10
"""The budget without a time limit."""

_STEPS_PER_OPERATOR = 4e5
"""The budget of a problem so large that this is more."""

_QUICK_STEPS = 4e9
"""For work on the side, such as the bound that a heuristic is measured against."""

_EXACT_FLOATS = 2.0**50
"""Totals below this are exact in a network of floats, with room for their intermediate sums."""

_MAX_CHAINS = 24
"""Moments of a usage limit that an exact method takes on."""

_SMALL_CELLS = 100_000

_FEW_OPERATORS = 5000
"""On more, running all the heuristics would overrun a time limit by seconds."""


def _by_dp(network: Network, budget: Budget) -> Outcome:
    contraction = Contraction(network, budget)
    core = dp.minimize(contraction.core, inf, budget)
    if core is None and budget.expired:
        core = Outcome(np.zeros_like(contraction.core.sizes), 0, False)
    if core is None:
        raise LaylineError("the graph is too wide for dp's memory guard; use the strategy optimal")
    return contraction.expand(core)


def _by_maxsat(network: Network, budget: Budget) -> Outcome:
    with budget.clock.paused():
        from layline.solvers.layout import maxsat
    contraction = Contraction(network, budget)
    core = Outcome(np.zeros_like(contraction.core.sizes), 0, True)
    if len(core.values):
        ascent = Ascent(contraction.core)
        ascent.sweep(500, budget.part(0.25))
        shifted, constant = ascent.shifted()
        if constant != INF:
            core = maxsat.minimize(shifted, budget)
        core = core._replace(bound=core.bound + constant)
    return contraction.expand(core)


class _Attempt:
    """The best selection and the best bound so far."""

    def __init__(self, problem: Problem, budget: Budget) -> None:
        self.problem = problem
        self.budget = budget
        self.rows: list[int] | None = None
        self.latest = [0] * len(problem.operators)
        """The last rows that a method gave, feasible or not."""
        self.cost: float = inf
        self.bound: float = sum(minima(problem.row_costs, problem.row_starts).tolist())
        self.usage = None
        if problem.usage_limit is not None:
            usage = UsageLimit(problem, problem.usage_limit)
            self.usage = usage if len(usage.room) else None
        self.crowded: list[int] = []
        """The moments of the usage limit that an exact method had to enforce."""

    @property
    def settled(self) -> bool:
        return self.bound >= self.cost

    def overflow(self, rows: Sequence[int] | Array) -> int | None:
        return self.usage and self.usage.worst_moment(np.asarray(rows))

    def offer(self, rows: list[int]) -> None:
        cost = self.problem.cost_of(rows)
        if cost is not None and cost < self.cost and self.overflow(rows) is None:
            self.rows, self.cost = rows, cost

    def record(self, outcome: Outcome, rounded: bool) -> Array:
        """`rounded` says that the outcome comes from floats. Returns its rows."""
        rows, bound = outcome.values[: len(self.problem.operators)], outcome.bound
        self.latest = rows.tolist()
        self.offer(self.latest)
        if rounded and bound >= _EXACT_FLOATS:
            bound *= 1 - 1e-9
        self.bound = max(self.bound, inf if bound == INF else -(-ceil(bound) // SCALE))
        return rows

    def run_exact(self, method: Callable[[Network], Outcome], network: Network) -> bool:
        """Enforces each moment that overflows, and solves again. False if there are too many."""
        rounded = network.unary.dtype != object
        for _ in range(_MAX_CHAINS):
            outcome = method(network)
            rows = self.record(outcome, rounded)
            if self.settled or not outcome.proved:
                return True
            if rounded and outcome.bound >= _EXACT_FLOATS:
                return self.run_exact(method, encode(self.problem, object))
            moment = self.overflow(rows)
            if self.usage is None or moment is None:
                return True
            self.crowded.append(moment)
            if (longer := self.usage.enforced(network, moment)) is None:
                break
            network = longer
        return False

    def run_heuristics(self) -> None:
        """Makes sure that an answer which is not proved is no worse than theirs."""
        hurried = self.budget.seconds != inf or self.budget.clock.interrupted
        if hurried and len(self.problem.operators) > _FEW_OPERATORS:
            heuristics = [self.mend] if self.rows is None else []
        else:
            heuristics = [self.mend, *HEURISTICS.values()]
        for heuristic in heuristics:
            if not self.settled:
                self.offer(heuristic(self.problem))

    def mend(self, problem: Problem) -> list[int]:
        return improved(problem, self.rows or self.latest)

    def run_optimal(self) -> None:
        problem, budget = self.problem, self.budget
        network = encode(problem)
        # Where even the cheapest rows overflow, exact methods suit only small problems.
        tight = self.usage is not None and self.overflow(HEURISTICS["local"](problem)) is not None
        if not tight or len(network.pool) <= _SMALL_CELLS:
            part = budget.part(0.25, _QUICK_STEPS) if self.usage else budget.part(0.8)
            minimizer = Minimizer(part, tries_wide=self.usage is None)
            self.run_exact(lambda network: minimizer.minimize(network, SCALE), network)
        if not tight:
            self.run_heuristics()
        if not self.settled and not (budget.expired and self.rows):
            with budget.clock.paused():
                from layline.solvers.layout.search.engine import search
            self.record(search(network, self.usage, budget, SCALE), rounded=True)
        if tight and len(network.pool) <= _SMALL_CELLS:
            self.run_heuristics()

    def run_heuristic(self, name: str) -> None:
        """A choice that is not feasible is mended by changing as few operators as possible."""
        problem = self.problem
        rows = HEURISTICS[name](problem)
        self.offer(rows)
        reference = _Attempt(problem, self.budget.part(1 if self.rows else 0.5, _QUICK_STEPS))
        reference.run_optimal()
        self.bound, self.crowded = reference.bound, reference.crowded
        if self.rows is None and self.bound != inf:
            fine = 16 * (
                int(problem.row_costs.max()) + int(problem.matrix_costs.max(initial=0)) + 1
            )
            operators = [
                op._replace(
                    costs=[min(MAX_COST, c + fine * (r != row)) for r, c in enumerate(op.costs)]
                )
                for op, row in zip(problem.operators, rows, strict=True)
            ]
            mended = _Attempt(problem.with_operators(operators), self.budget.part(1, _QUICK_STEPS))
            mended.run_optimal()
            if found := mended.rows or reference.rows:
                self.offer(found)

    def run(self, strategy: str) -> None:
        if strategy == "optimal":
            self.run_optimal()
        elif strategy in HEURISTICS:
            self.run_heuristic(strategy)
        else:
            method = _by_dp if strategy == "dp" else _by_maxsat
            if not self.run_exact(lambda net: method(net, self.budget), encode(self.problem)):
                raise LaylineError(
                    f"the usage limit has too many states for {strategy}; use the strategy optimal"
                )
            self.run_heuristics()

    def finish(self) -> list[int]:
        """The best rows, or an error that says why there are none."""
        if self.rows is None:
            with self.budget.clock.paused():
                from layline.solvers.layout.conflict import feasible_rows
            try:  # An answer that comes late is worth more than none.
                self.offer(feasible_rows(self.problem, Budget(steps=_QUICK_STEPS)))
            except Expired:
                raise LaylineError("no selection was found in time; one may still exist") from None
        if self.rows is not None:
            return self.rows
        assert self.usage is not None
        limit = self.problem.usage_limit
        if self.bound != inf:
            raise LaylineError(f"no selection within the usage limit of {limit} was found in time")
        moments = self.crowded or range(len(self.usage.room))
        operators = sorted({op for moment in moments for op in self.usage.alive(moment).tolist()})
        cause = f"the usage limit of {limit} is exceeded by all layouts that can be given to"
        raise InfeasibleError.among(self.problem, operators, cause)


def _prepare_heap() -> None:
    """Spares most page faults, which take a third of the time on small problems.

    Once a large block has been freed, glibc serves the next from its heap and stops trimming that;
    NumPy asks for huge pages there. Neither block is touched, and other allocators lose nothing.
    """
    for _ in range(2):
        np.empty(24 << 20, np.uint8)


def solve(problem: Problem, strategy: str = "optimal", time_limit: float | None = None) -> Solution:
    """Selects a row for every operator.

    Without a `time_limit`, in seconds, work is counted in steps and the answer is always the same.
    Ctrl-C ends the search with the best answer so far. Raises `InfeasibleError`.
    """
    if strategy not in STRATEGIES:
        raise LaylineError(f"unknown layout strategy '{strategy}'; use {', '.join(STRATEGIES)}")
    if not problem.row_counts.all():
        empty = (problem.row_counts == 0).nonzero()[0].tolist()
        raise InfeasibleError.among(problem, empty, "no layout is possible for")
    if not problem.operators:
        return Solution([], 0, 0, 0.0)
    _prepare_heap()
    steps = max(_STEPS, _STEPS_PER_OPERATOR * len(problem.operators))
    budget = Budget(steps=steps) if time_limit is None else Budget(seconds=time_limit)
    with budget.clock.catching_interrupt():
        attempt = _Attempt(problem, budget)
        attempt.run(strategy)
        rows = attempt.finish()
    clock = budget.clock
    return Solution(rows, int(attempt.cost), int(attempt.bound), clock.seconds, clock.interrupted)
