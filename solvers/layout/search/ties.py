"""Merges variables that impossible costs tie together, so that a local move changes them as one."""

from typing import NamedTuple

import numpy as np

from layline.solvers.layout.network import INF, Network
from layline.solvers.layout.ragged import Array, enumerated, ranges, starts_of

_ROUNDS = 3


class Tied(NamedTuple):
    """Original variable v takes `table[starts[v] + i]` when variable `leaders[v]` takes i."""

    network: Network
    leaders: Array
    starts: Array
    table: Array

    def expand(self, values: Array) -> Array:
        return self.table[self.starts + values[self.leaders]]

    def then(self, later: Tied) -> Tied:
        leaders = later.leaders[self.leaders]
        sizes = later.network.sizes[leaders]
        between = later.table[ranges(later.starts[self.leaders], sizes)]
        table = self.table[self.starts.repeat(sizes) + between]
        return Tied(later.network, leaders, starts_of(sizes), table)


class _Supports(NamedTuple):
    """The finite cells of all edges, seen from one end."""

    ends: Array
    values: Array
    """For each value of each end, its index among all values."""
    slots: Array
    """For each finite cell, its index in `values`."""


def _supports(network: Network) -> tuple[_Supports, _Supports]:
    """`network` must be compact."""
    sizes, starts = network.sizes, starts_of(network.sizes)
    heights, widths = sizes[network.heads], sizes[network.tails]
    lengths, cells = widths.repeat(heights), (network.pool != INF).nonzero()[0]
    rows = np.arange(len(lengths)).repeat(lengths)[cells]
    columns = (starts_of(widths).repeat(heights) - starts_of(lengths))[rows] + cells
    return (
        _Supports(network.heads, ranges(starts[network.heads], heights), rows),
        _Supports(network.tails, ranges(starts[network.tails], widths), columns),
    )


def _tie_once(network: Network) -> Tied | None:
    """None if some variable has no possible value."""
    sizes, starts = network.sizes, starts_of(network.sizes)
    sides = _supports(network)
    alive = network.unary != INF
    while True:  # Drop values that no live value of some neighbour goes with.
        live = alive[sides[0].values][sides[0].slots] & alive[sides[1].values][sides[1].slots]
        sides = [side._replace(slots=side.slots[live]) for side in sides]
        counts = [np.bincount(side.slots, minlength=len(side.values)) for side in sides]
        before = alive.sum()
        for side, count in zip(sides, counts, strict=True):
            alive[side.values[count == 0]] = False
        if alive.sum() == before:
            break
    live_counts = np.add.reduceat(alive, starts)
    if not live_counts.all():
        return None

    # A variable follows a neighbour if each value of that one leaves it a single choice.
    followers: list[list[tuple[int, Array]]] = [[] for _ in range(len(sizes))]
    for near, far, count in zip(sides, sides[::-1], counts, strict=True):
        choice = np.zeros(len(near.values), np.int64)
        choice[near.slots] = enumerated(sizes[far.ends])[1][far.slots]
        firsts = starts_of(sizes[near.ends])
        forced = (np.maximum.reduceat(count, firsts) == 1) if len(firsts) else firsts
        for edge in forced.nonzero()[0].tolist():
            followers[near.ends[edge]].append((int(far.ends[edge]), choice[firsts[edge] :]))

    leaders, maps, heads = [-1] * len(sizes), [starts] * len(sizes), []
    for head in np.argsort(-live_counts, kind="stable").tolist():
        if leaders[head] < 0:
            leaders[head], group = head, [head]
            maps[head] = alive[starts[head] : starts[head] + sizes[head]].nonzero()[0]
            heads.append(head)
            for member in group:
                for follower, choice in followers[member]:
                    if leaders[follower] < 0:
                        leaders[follower], maps[follower] = head, choice[maps[member]]
                        group.append(follower)

    heads, table = np.sort(heads), np.concatenate(maps)
    numbers = heads.searchsorted(leaders)
    apart = network.relabelled(live_counts[leaders], table)
    sizes = live_counts[heads]
    unary = np.zeros(sizes.sum())
    np.add.at(unary, ranges(starts_of(sizes)[numbers], apart.sizes), apart.unary)
    together = Network(sizes, unary, numbers[apart.heads], numbers[apart.tails], *apart[-2:])
    return Tied(together.merged().compacted(), numbers, starts_of(apart.sizes), table)


def tie(network: Network) -> Tied | None:
    """None if that shows the network to be infeasible."""
    tied = _tie_once(network.compacted())
    for _ in range(_ROUNDS - 1):
        if tied is None or len(tied.network.unary) == len(network.unary):
            break
        network = tied.network
        later = _tie_once(network)
        tied = later and tied.then(later)
    return tied
