"""Minimises a network: reductions and bounds first, then exact search where they leave doubt.

After contraction and dual ascent, most variables have a best value that their edges agree with.
Only the regions around the edges that disagree are solved exactly. Leaving the other edges out
gives a lower bound, since no cost is negative; if they all cost nothing in the answer, it is
optimal. Otherwise the regions grow.
"""

from typing import NamedTuple

import numpy as np

from layline.solvers.layout import dp, splitting
from layline.solvers.layout.ascent import Ascent
from layline.solvers.layout.budget import Budget
from layline.solvers.layout.contraction import Contraction
from layline.solvers.layout.network import INF, Network, Outcome
from layline.solvers.layout.ragged import argminima

_SWEEPS = (10, 24, 100, 400)
"""Sweeps of dual ascent before each attempt at a proof."""

_MAX_ASCENT = 2e8
"""An attempt whose sweeps visit more costs than this is the last."""

_FEW_VARIABLES = 80
"""Up to here, DP is tried before any bound."""

_HUB_DEGREE = 8
"""A region does not spread through a variable with more edges: it would swallow the graph."""

_QUICK_WORK = 1_000_000
"""Cells of DP that cost less than setting up a bound."""


class Minimizer(NamedTuple):
    budget: Budget
    tries_wide: bool = True
    """Whether parts that resist DP go on to splitting, search and MaxSAT, or are left unproved."""

    def minimize(self, network: Network, step: int = 1) -> Outcome:
        """`step` is the least difference between the totals of two selections."""
        contraction = Contraction(network, self.budget)
        core = contraction.core
        if len(core.sizes) and contraction.constant != INF:
            return contraction.expand(self._minimize_core(core, step))
        return contraction.expand(Outcome(np.zeros_like(core.sizes), 0, True))

    def _minimize_core(self, core: Network, step: int) -> Outcome:
        few = len(core.sizes) <= _FEW_VARIABLES
        if few and (outcome := dp.minimize(core, _QUICK_WORK, self.budget)):
            return outcome
        ascent = Ascent(core)
        outcome = Outcome(np.zeros_like(core.sizes), INF, True)
        for sweeps in _SWEEPS:
            ascent.sweep(sweeps, self.budget)
            shifted, constant = ascent.shifted()
            if constant == INF:
                return Outcome(outcome.values, INF, True)
            if few and (pruned := self._prune(shifted)):
                return pruned._replace(bound=pruned.bound + constant)
            outcome, final = self._mend(shifted, step)
            last = sweeps == _SWEEPS[-1] or sweeps * ascent.work > _MAX_ASCENT
            if not final:
                # DP may take about as long as the next round of sweeps would.
                limit = dp.MAX_WORK if last else 16 * sweeps * ascent.work
                rest = dp.minimize(shifted, limit, self.budget)
                if rest is None and last and self.tries_wide and not self.budget.expired:
                    del ascent  # Its indices take more memory than the network.
                    rest = self._minimize_wide(shifted, step)
                if rest:
                    outcome, final = rest._replace(bound=max(rest.bound, outcome.bound)), True
            outcome = outcome._replace(bound=outcome.bound + constant)
            if final or last or self.budget.expired:
                break
        return outcome

    def _minimize_wide(self, network: Network, step: int) -> Outcome | None:
        split = splitting.minimize(network, self.budget)
        if (split and split.proved) or self.budget.expired:
            return split
        with self.budget.clock.paused():
            from layline.solvers.layout import wide
        found = wide.minimize(network, self.budget, step)
        if split is None or found.proved:
            return found
        values = min(found.values, split.values, key=network.cost_of)
        return Outcome(values, max(found.bound, split.bound), False)

    def _prune(self, network: Network) -> Outcome | None:
        """DP on the cheapest values gives a total. No value that alone costs more can be needed."""
        ceiling = np.sort(network.unary)[min(len(network.unary) - 1, 3 * len(network.sizes))]
        while True:
            keep = network.unary <= ceiling
            restricted, restore = network.restricted(keep)
            outcome = dp.minimize(restricted, _QUICK_WORK, self.budget)
            if outcome is None:
                return None
            if outcome.bound <= network.unary[~keep].min(initial=INF):
                return outcome._replace(values=restore(outcome.values))
            ceiling = outcome.bound

    def _mend(self, network: Network, step: int) -> tuple[Outcome, bool]:
        """Solves growing regions. The flag is false if they outgrew half of the network."""
        heads, tails, count = network.heads, network.tails, len(network.sizes)
        values, bound = argminima(network.unary, network.sizes), 0
        active = np.zeros(len(heads), bool)
        spreads = network.degrees() <= _HUB_DEGREE
        for attempt in range(len(heads) + 1):
            costs = np.where(active, 0, network.edge_costs(values))
            if costs.sum() < step:
                return Outcome(values, bound, True), True
            if self.budget.expired:
                break
            fresh = costs > 0
            for _ in range(1 + attempt * attempt // 4):
                reached = np.zeros(count, bool)
                reached[heads[fresh]] = reached[tails[fresh]] = True
                reached &= spreads
                fresh |= reached[heads] | reached[tails]
            active |= fresh
            if 2 * active.sum() > len(active):
                break

            regions = network._replace(heads=heads[active], tails=tails[active]).components()
            changed = np.zeros(count, bool)
            changed[regions[heads[fresh]]] = True
            changed = changed[regions]
            variables, edges = changed.nonzero()[0], (active & changed[heads]).nonzero()[0]
            part = network.part(variables, edges)
            outcome = self.minimize(part)
            if outcome.proved or part.cost_of(outcome.values) < part.cost_of(values[variables]):
                values[variables] = outcome.values
            settled = network.part((~changed).nonzero()[0], active & ~changed[heads])
            bound = max(bound, outcome.bound + settled.cost_of(values[~changed]))
            if bound == INF or not outcome.proved:
                return Outcome(values, bound, outcome.proved), True
        return Outcome(values, bound, False), False
