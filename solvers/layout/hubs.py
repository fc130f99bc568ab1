"""Cuts the edges of variables that have very many, such as a mask that every layer reads.

Such a hub nearly always takes the value that dual ascent favours. A cut table becomes one without
the hub and a unary cost for the hub, which together equal it at that value and never exceed it
elsewhere. So cutting gives a lower bound, which is the optimum if the hub still takes that value.
"""

import numpy as np

from layline.solvers.layout.network import INF, Network
from layline.solvers.layout.ragged import Array, argminima, starts_of

KEPT_EDGES = 64
"""A variable with more is a hub. These are left to speak for its favoured value."""


def favoured_values(network: Network) -> dict[int, int]:
    """Of the hubs of a shifted network."""
    hubs = (network.degrees() > KEPT_EDGES).nonzero()[0]
    values = argminima(network.unary, network.sizes)[hubs]
    return dict(zip(hubs.tolist(), values.tolist(), strict=True))


def cut(table: Array, axis: int, favoured: int) -> tuple[Array, Array] | None:
    """The table without the hub's axis, and the hub's costs, which may be negative.

    None if the favoured value rules out what another allows.
    """
    rows = np.moveaxis(table, axis, 0)
    with np.errstate(invalid="ignore"):  # Where both are impossible, the difference is NaN.
        shifts = np.fmin.reduce((rows - rows[favoured]).reshape(len(rows), -1), 1, initial=INF)
    return None if shifts.min() == -INF else (rows[favoured].copy(), shifts)


def _least_telling(costs: Array, shifts: Array, favoured: int) -> Array:
    """All edges but those that most oppose the rivals. Cutting e adds `shifts[e]` to `costs`."""
    is_cut = np.ones(len(shifts), bool)
    for _ in range(KEPT_EDGES):
        totals = costs + shifts[is_cut].sum(axis=0)
        totals[favoured] = INF
        is_cut[np.where(is_cut, shifts[:, totals.argmin()], INF).argmin()] = False
    return is_cut.nonzero()[0]


def thinned(network: Network, favoured: dict[int, int]) -> Network:
    """Cuts all but `KEPT_EDGES` of each hub's edges."""
    unary, keep = network.unary.copy(), np.ones(len(network.heads), bool)
    unaries = np.split(unary, starts_of(network.sizes)[1:])
    for hub, value in favoured.items():
        found: list[tuple[int, int, Array, Array]] = []
        for edge in (keep & ((network.heads == hub) | (network.tails == hub))).nonzero()[0]:
            ends = [network.heads[edge], network.tails[edge]]
            if parts := cut(network.table(edge), ends.index(hub), value):
                found.append((edge, sum(ends) - hub, *parts))
        if len(found) > KEPT_EDGES:
            for number in _least_telling(unaries[hub], np.array([f[3] for f in found]), value):
                edge, other, costs, shifts = found[number]
                keep[edge] = False
                unaries[other] += costs
                unaries[hub] += shifts
    return network._replace(unary=unary).part(np.arange(len(network.sizes)), keep)
