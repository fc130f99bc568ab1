"""Dynamic programming over a tree decomposition, also known as bucket elimination."""

from math import prod

import numpy as np

from layline.solvers.layout.budget import Budget, Expired
from layline.solvers.layout.network import Network, Outcome
from layline.solvers.layout.ordering import eliminate
from layline.solvers.layout.ragged import Array

MAX_TABLE = 1 << 25
"""Cells in one table: 256 MiB."""

MAX_KEPT = 1 << 26
"""Cells in all the tables that are kept for the backward pass: 512 MiB."""

MAX_WORK = 1 << 31
"""Cells in all tables, a few seconds' worth, above which `optimal` turns to other methods."""

_MAX_AXES = 60

_STEPS_PER_VARIABLE = 20_000

_Bags = list[tuple[int, set[int]]]


def _plan(
    network: Network, max_work: float, budget: Budget, by_fill: bool
) -> tuple[int, _Bags] | None:
    """An elimination order within `max_work` and the memory guard, if one is found."""
    sizes = network.sizes.tolist()
    edges = zip(network.heads.tolist(), network.tails.tolist(), strict=True)
    weight = 1 if network.unary.dtype == float else 8  # A Python integer is larger and slower.
    bags, work, kept = [], 0, 0
    for variable, around in eliminate(sizes, edges, by_fill):
        cells = prod([sizes[v] for v in around], start=weight)
        kept += cells
        cells *= sizes[variable]
        work += cells
        if work > max_work or cells > MAX_TABLE or kept > MAX_KEPT or len(around) > _MAX_AXES:
            return None
        budget.spend(_STEPS_PER_VARIABLE)
        budget.check()
        bags.append((variable, around))
    return work, bags


def _run(network: Network, bags: _Bags, budget: Budget) -> Array:
    """The best value of every variable."""
    order = [variable for variable, _ in bags]
    turns = np.empty(len(order), np.int64)
    turns[order] = np.arange(len(order))
    sizes = network.sizes[order].tolist()
    ends = network.sizes.cumsum()[order].tolist()
    turn_of = turns.tolist()

    # From here on a variable is known by its turn. The axes of every table are in that order.
    buckets: list[list[tuple[list[int], Array]]] = [[] for _ in order]
    pool = network.pool
    heads, tails = turns[network.heads].tolist(), turns[network.tails].tolist()
    for a, b, offset in zip(heads, tails, network.offsets.tolist(), strict=True):
        table = pool[offset : offset + sizes[a] * sizes[b]].reshape(sizes[a], sizes[b])
        if a < b:
            buckets[a].append(([b], table))
        else:
            buckets[b].append(([a], table.T))

    unaries = [network.unary[end - size : end] for end, size in zip(ends, sizes, strict=True)]
    for turn, (_, around) in enumerate(bags):
        if not around:
            continue
        budget.check()
        scope = sorted([turn_of[v] for v in around])
        size, bucket = sizes[turn], buckets[turn]
        if len(bucket) > 2:
            bucket.sort(key=lambda entry: entry[1].size)
        total = unaries[turn].reshape(size, *[1] * len(scope))
        for axes, table in bucket:
            if len(axes) < len(scope):
                table = table.reshape(size, *[sizes[v] if v in axes else 1 for v in scope])
            total = total + table
        budget.spend(2 * total.size + _STEPS_PER_VARIABLE)
        message = np.minimum.reduce(total)
        if len(scope) == 1:
            unaries[scope[0]] = unaries[scope[0]] + message
        else:
            buckets[scope[0]].append((scope[1:], message))

    values = [0] * len(order)
    everything = slice(None)
    for turn in reversed(range(len(order))):
        total = unaries[turn]
        for axes, table in buckets[turn]:
            total = total + table[everything, *[values[v] for v in axes]]
        values[turn] = int(total.argmin())
    return np.array(values, np.int64)[turns]


def minimize(network: Network, max_work: float, budget: Budget) -> Outcome | None:
    """None if the network is too wide, or if the budget expires."""
    try:
        plan = _plan(network, max_work, budget, by_fill=False)
        work = plan[0] if plan else max_work
        if work > 5 * _STEPS_PER_VARIABLE * len(network.sizes) + 10**7:  # The slower order may pay.
            plan = _plan(network, work, budget, by_fill=True) or plan
        if plan is None:
            return None
        values = _run(network, plan[1], budget)
    except Expired:
        return None
    return Outcome(values, network.cost_of(values), True)
