"""What `optimal` does with a part that is too wide for DP. Loads numba and PySAT."""

import numpy as np

from layline.solvers.layout import dp, maxsat
from layline.solvers.layout.budget import Budget
from layline.solvers.layout.network import Network, Outcome
from layline.solvers.layout.search.engine import search


def minimize(network: Network, budget: Budget, step: int) -> Outcome:
    """Search finds a good answer; values that alone cost more are dropped; DP or MaxSAT ends it.

    `network` must be shifted, or next to nothing is dropped.
    """
    found = search(network, None, budget.part(0.25, 1000 * network.areas().sum() + 2e8), step)
    if network.unary.dtype == object:  # Search rounds such costs, and so proves nothing.
        found = Outcome(found.values, 0, False)
    if found.proved or budget.expired:
        return found
    cost = network.cost_of(found.values)
    pruned, restore = network.restricted(network.unary <= cost)
    rest = dp.minimize(pruned, dp.MAX_WORK, budget) or maxsat.minimize(pruned, budget.part(0.5))
    values = restore(rest.values)
    better = network.cost_of(values) < cost
    return Outcome(
        np.where(better, values, found.values), max(found.bound, rest.bound), rest.proved
    )
