"""Weighted MaxSAT on PySAT's core-guided RC2."""

from collections.abc import Sequence

import numpy as np
from pysat.examples.rc2 import RC2Stratified
from pysat.formula import WCNF
from pysat.solvers import Solver

from layline.solvers.layout.budget import Budget, Expired
from layline.solvers.layout.network import INF, Network, Outcome
from layline.solvers.layout.ragged import Array, argminima, starts_of

_MAX_CLAUSES = 1 << 21
"""More would take gigabytes."""

_SLICE = 2000
"""Conflicts between two looks at the budget."""


def _work(oracle: Solver) -> int:
    """Its steps so far. A hard formula spends them on conflicts, with few propagations."""
    counts = oracle.accum_stats() or {}
    return 150 * counts["propagations"] + 50_000 * counts["conflicts"]


def decide(oracle: Solver, assumptions: Sequence[int], budget: Budget) -> bool:
    """Whether the clauses can be satisfied. Raises `Expired`."""
    while True:
        budget.check()
        before = _work(oracle)
        oracle.conf_budget(_SLICE)
        # Expecting an interrupt keeps PySAT from replacing our handler of Ctrl-C.
        status = oracle.solve_limited(list(assumptions), expect_interrupt=True)
        budget.spend(_work(oracle) - before + 150 * len(assumptions) + 50_000)
        if status is not None:
            return status


class _Solver(RC2Stratified):
    """Stops when the budget expires. `cost` is then a lower bound."""

    def __init__(self, formula: WCNF, budget: Budget) -> None:
        super().__init__(formula, solver="g3", exhaust=True, minz=True)
        self._budget = budget

    def _call_oracle(self, assumptions: Sequence[int] = (), expect_interrupt: bool = False) -> bool:
        assert self.oracle is not None
        return decide(self.oracle, assumptions, self._budget)


def _formula(network: Network, ceiling: float) -> WCNF:
    """Literal i + 1 says that value i is taken. Taking two values never helps, so it is allowed.

    Costs above `ceiling` count as impossible.
    """
    formula = WCNF()
    sizes, firsts = network.sizes.tolist(), (starts_of(network.sizes) + 1).tolist()
    formula.append([len(network.unary) + 1], weight=1)  # Stratification needs some weight.

    def charge(clause: list[int], cost: float) -> None:
        if cost:
            formula.append(clause, weight=None if cost > ceiling else int(cost))

    for first, size in zip(firsts, sizes, strict=True):
        formula.append(list(range(first, first + size)))
    for literal, cost in enumerate(network.unary.tolist(), 1):
        charge([-literal], cost)
    edges = network.heads.tolist(), network.tails.tolist(), network.offsets.tolist()
    for head, tail, offset in zip(*edges, strict=True):
        cells = network.pool[offset : offset + sizes[head] * sizes[tail]].tolist()
        for cell, cost in enumerate(cells):
            i, j = divmod(cell, sizes[tail])
            charge([-(firsts[head] + i), -(firsts[tail] + j)], cost)
    return formula


def _minimize_below(network: Network, ceiling: float, budget: Budget) -> tuple[Array | None, float]:
    """The best values with no single cost above `ceiling`, if any are found, and their bound."""
    network, restore = network.restricted(network.unary <= ceiling)
    clauses = network.areas().sum()
    if clauses > _MAX_CLAUSES or budget.expired:
        return None, 0
    budget.spend(5000 * clauses)
    with _Solver(_formula(network, ceiling), budget) as solver:
        try:
            model = solver.compute()
        except Expired:
            return None, solver.cost
        if model is None:
            return None, INF
        untaken = np.ones(len(network.unary), np.int64)
        untaken[[literal - 1 for literal in model if 0 < literal <= len(untaken)]] = 0
        return restore(argminima(untaken, network.sizes)), solver.cost


def minimize(network: Network, budget: Budget) -> Outcome:
    """`network` must be shifted, so that each variable has a free value and good ones cost little.

    RC2 gives no answer until it ends, and is slow with many weights. So it first gets only the
    cheapest values. An answer that costs no more than any value left out is optimal.
    """
    best = Outcome(argminima(network.unary, network.sizes), 0, False)
    costs = np.concatenate([network.unary, network.compacted().pool])
    costs = np.sort(costs[costs != INF])
    ceiling = 0
    while network.cost_of(best.values) > best.bound:
        kept = int(costs.searchsorted(ceiling, side="right"))
        values, bound = _minimize_below(network, ceiling, budget)
        if values is not None and bound < network.cost_of(best.values):
            best = best._replace(values=values)
        left_out = costs[kept] if kept < len(costs) else INF
        best = best._replace(bound=max(best.bound, min(bound, left_out)))
        if values is None and bound != INF:
            return best
        if bound <= left_out:
            break
        ceiling = min(network.cost_of(best.values), 4 * left_out)
    return best._replace(proved=True)
