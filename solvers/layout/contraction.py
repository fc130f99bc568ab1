"""Eliminates variables that have at most two neighbours, many at a time.

Chains, trees and series-parallel regions, which make up most of a model, vanish in a number of
rounds that is about logarithmic in their size.
"""

from typing import NamedTuple

import numpy as np

from layline.solvers.layout.budget import Budget
from layline.solvers.layout.network import Network, Outcome
from layline.solvers.layout.ragged import (
    Array,
    argminima,
    enumerated,
    matrix_cells,
    minima,
    ranges,
    starts_of,
)

_FEWEST = 8
"""A round costs as much as eliminating this many variables one by one."""

_MAX_SUMS = 1 << 22
"""Sums formed in one round, which bounds its memory."""


class _Round(NamedTuple):
    """What is needed to choose values for `variables` once their neighbours have theirs."""

    variables: Array
    neighbours: Array
    starts: Array
    tables: Array


class Contraction:
    """`core` has the same optimum as the network, less `constant`."""

    def __init__(self, network: Network, budget: Budget) -> None:
        # One more variable, with a single value, stands in for the missing neighbour of a leaf.
        self._ground = len(network.sizes)
        self._sizes = sizes = np.concatenate([network.sizes, [1]])
        self._starts = starts_of(sizes)
        self._rounds: list[_Round] = []
        areas = network.areas()
        self._free = int(sizes.max())  # The pool opens with the zero costs of edges to the ground.
        pool = np.zeros(2 * (self._free + int(areas.sum())), network.pool.dtype)
        unary = np.concatenate([network.unary, pool[:1]])
        self._network = Network(sizes, unary, *[areas[:0]] * 3, pool)
        cells = network.pool[ranges(network.offsets, areas)]
        self._add_edges(slice(0), network.heads, network.tails, cells)

        # Multiples of the golden ratio: no long run of neighbours waits for its end to go first.
        self._priorities = np.arange(len(sizes)) * 0.6180339887498949 % 1
        alive = np.ones(len(sizes), bool)
        while not budget.expired and self._eliminate_some():
            alive[self._rounds[-1].variables] = False
        budget.spend(50 * self._free + 200_000 * (1 + len(self._rounds)))

        network = self._network
        connected = network.degrees() > 0
        self._kept = connected.nonzero()[0]
        self._lone = (alive & ~connected).nonzero()[0]
        self.core = network.part(self._kept, np.arange(len(network.heads)))
        lone = unary[ranges(self._starts[self._lone], sizes[self._lone])]
        self._lone_values = argminima(lone, sizes[self._lone])
        self.constant = unary[self._starts[self._lone] + self._lone_values].sum()

    def _add_edges(self, keep: Array | slice, heads: Array, tails: Array, cells: Array) -> None:
        """Adds edges to those in `keep`. An edge to a variable with one value is a unary cost."""
        network, sizes = self._network, self._sizes
        pool, end = network.pool, self._free + len(cells)
        if end > len(pool):
            pool = np.concatenate([pool[: self._free], np.zeros(end, pool.dtype)])
        pool[self._free : end] = cells
        heights, widths = sizes[heads], sizes[tails]
        areas = heights * widths
        offsets = starts_of(areas) + self._free
        self._free = end
        flat = np.minimum(heights, widths) == 1
        if flat.any():
            starts = self._starts[np.where(widths == 1, heads, tails)[flat]]
            targets = ranges(starts, areas[flat])
            sources = targets + (offsets[flat] - starts).repeat(areas[flat])
            np.add.at(network.unary, targets, pool[sources])
            heads, tails, offsets = heads[~flat], tails[~flat], offsets[~flat]
        self._network = Network(
            sizes,
            network.unary,
            np.concatenate([network.heads[keep], heads]),
            np.concatenate([network.tails[keep], tails]),
            np.concatenate([network.offsets[keep], offsets]),
            pool,
        )

    def _choose(self) -> tuple[Array, Array, Array]:
        """Variables that share no edge, with their two neighbours and their two ends of edges."""
        network, sizes = self._network, self._sizes
        ends = np.concatenate([network.heads, network.tails])
        across = np.concatenate([network.tails, network.heads, [self._ground]])
        degrees = np.bincount(ends, minlength=len(sizes))
        variables = ((degrees > 0) & (degrees <= 2)).nonzero()[0]
        halves = np.empty((2, len(sizes)), np.int64)
        numbers = np.arange(len(ends))
        halves[0, ends] = numbers
        halves[1] = len(ends)
        other = halves[0][ends] != numbers
        halves[1, ends[other]] = numbers[other]
        halves = halves.take(variables, axis=1)
        neighbours = across[halves]

        size, (height, width) = sizes[variables], sizes[neighbours]
        area = height * width
        cheap = (area <= 2 * size * (height + width) + 64) & (area * size <= _MAX_SUMS)
        own = np.where(cheap, self._priorities[variables] + degrees[variables], 9)
        ranks = np.full(len(sizes), 9.0)
        chosen = np.zeros(len(variables), bool)
        for _ in range(2):
            ranks[variables] = own
            ranks[neighbours.compress(chosen, axis=1)] = 9
            own = ranks[variables]
            chosen |= own < ranks[neighbours].min(axis=0)
        picks = chosen.nonzero()[0]
        picks = picks[(area * size)[picks].cumsum() <= _MAX_SUMS]
        if chosen.sum() < _FEWEST + len(ends) // 400:
            picks = picks[:0]
        return variables[picks], neighbours.take(picks, axis=1), halves.take(picks, axis=1)

    def _eliminate_some(self) -> bool:
        variables, neighbours, halves = self._choose()
        if not len(variables):
            return False
        network, sizes, count = self._network, self._sizes, len(self._network.heads)
        size, reach = sizes[variables], sizes[neighbours]

        # Copy both edges of each variable, with a row for each value of the neighbour.
        lengths = np.concatenate([size, size])
        flipped = (halves < count).ravel()
        offsets = np.concatenate([network.offsets, network.offsets, [0]])[halves].ravel()
        tables = network.pool[matrix_cells(offsets, reach.ravel(), lengths, flipped)]
        starts = starts_of(reach.ravel() * lengths).reshape(2, -1)
        owner, row = enumerated(reach[0])
        length, width = size[owner], reach[1][owner]
        tables[: starts[1, 0]] += network.unary[ranges(self._starts[variables][owner], length)]
        self._rounds.append(_Round(variables, neighbours, starts, tables))

        # Add each row of the first table to all of the second, and minimise over the variable.
        sums = tables[ranges(starts[1][owner], length * width)]
        lengths = length.repeat(width)
        sums += tables[ranges((starts[0][owner] + row * length).repeat(width), lengths)]
        keep = np.ones(2 * count + 1, bool)
        keep[halves] = False
        keep = keep[:count] & keep[count:-1]
        self._add_edges(keep, neighbours[0], neighbours[1], minima(sums, starts_of(lengths)))
        self._network = self._network.merge_parallel()
        return True

    def expand(self, core: Outcome) -> Outcome:
        """The outcome for the whole network, given that of the core."""
        values = np.zeros(len(self._sizes), np.int64)
        values[self._kept] = core.values
        values[self._lone] = self._lone_values
        for variables, neighbours, starts, tables in reversed(self._rounds):
            size = self._sizes[variables]
            first, second = starts + values[neighbours] * size
            cells = ranges(first, size)
            totals = tables[cells] + tables[cells + (second - first).repeat(size)]
            values[variables] = argminima(totals, size)
        return Outcome(values[:-1], core.bound + self.constant, core.proved)
