"""Eliminates variables that have at most two neighbours, many at a time.

Chains, trees and series-parallel regions, which make up most of a model, vanish in a number of
rounds that is about logarithmic in their size.
"""

from typing import NamedTuple

import numpy as np

from layline.solvers.layout.budget import Budget
from layline.solvers.layout.network import Network, Outcome
from layline.solvers.layout.ragged import CHUNK, Array, argminima, gather, ranges, starts_of

_FEWEST = 10
"""A round costs as much as eliminating this many variables one by one."""

_MAX_SUMS = 1 << 22
"""Sums formed for one variable, which bounds the memory."""


class _Batch(NamedTuple):
    """What is needed to choose values for `variables` once their neighbours have theirs."""

    variables: Array
    neighbours: Array
    starts: Array
    tables: Array
    """A row for each value of the variable, and a column for each value of each neighbour."""


class Contraction:
    """`core` has the same optimum as the network, less `constant`."""

    def __init__(self, network: Network, budget: Budget) -> None:
        # One more variable, with a single value, stands in for the missing neighbour of a leaf.
        self._ground = len(network.sizes)
        self._sizes = sizes = np.concatenate([network.sizes, [1]])
        self._starts = starts_of(sizes)
        self._batches: list[_Batch] = []
        areas = network.areas()
        first = int(sizes.max())  # The pool opens with the zero costs of edges to the ground.
        self._free = first + int(areas.sum())
        pool = np.empty(3 * self._free, network.pool.dtype)
        pool[:first] = 0
        gather(network.pool, network.offsets, areas, pool[first:])
        unary = np.concatenate([network.unary, pool[:1]])
        self._network = Network(sizes, unary, areas[:0], areas[:0], areas[:0], pool)
        self._add_edges(slice(0), network.heads, network.tails, first)

        # Multiples of the golden ratio: no long run of neighbours waits for its end to go first.
        self._priorities = np.arange(len(sizes)) * 0.6180339887498949 % 1
        while not budget.expired and self._eliminate_some():
            pass
        budget.spend(50 * self._free + 200_000 * (1 + len(self._batches)))
        alive = np.ones(len(sizes), bool)
        for done in self._batches:
            alive[done.variables] = False

        network = self._network
        connected = network.degrees() > 0
        self._kept = connected.nonzero()[0]
        self._lone = (alive & ~connected).nonzero()[0]
        self.core = network.part(self._kept, np.arange(len(network.heads)))
        lone = unary[ranges(self._starts[self._lone], sizes[self._lone])]
        self._lone_values = argminima(lone, sizes[self._lone])
        self.constant = unary[self._starts[self._lone] + self._lone_values].sum()

    def _store(self, cells: Array) -> None:
        pool, end = self._network.pool, self._free + len(cells)
        if end > len(pool):
            pool = np.concatenate([pool[: self._free], np.empty(end, pool.dtype)])
            self._network = self._network._replace(pool=pool)
        pool[self._free : end] = cells
        self._free = end

    def _add_edges(self, keep: Array | slice, heads: Array, tails: Array, first: int) -> None:
        """Adds edges, whose costs are in the pool from `first` on, to those in `keep`.

        An edge to a variable with one value becomes a unary cost.
        """
        network, sizes, pool = self._network, self._sizes, self._network.pool
        heights, widths = sizes[heads], sizes[tails]
        areas = heights * widths
        offsets = starts_of(areas) + first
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
        """Variables that share no edge, smallest first; their two neighbours and ends of edges."""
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
        own = np.where(cheap, self._priorities[variables] + np.log2(area * size) / 3, 99)
        ranks = np.full(len(sizes), 99.0)
        chosen = np.zeros(len(variables), bool)
        for _ in range(2):
            ranks[variables] = own
            ranks[neighbours.compress(chosen, axis=1)] = 99
            own = ranks[variables]
            chosen |= own < ranks[neighbours].min(axis=0)
        picks = chosen.nonzero()[0]
        picks = picks[size[picks].argsort(kind="stable")]
        return variables[picks], neighbours.take(picks, axis=1), halves.take(picks, axis=1)

    def _eliminate_some(self) -> bool:
        variables, neighbours, halves = self._choose()
        network, sizes, first = self._network, self._sizes, self._free
        count = len(network.heads)
        if len(variables) < _FEWEST + count // 200:
            return False
        size, reach, is_head = sizes[variables], sizes[neighbours], halves < count
        offsets = np.concatenate([network.offsets, network.offsets, [0]])[halves]
        strides = np.where(is_head, reach, 1), np.where(is_head, 1, size)
        areas, start = reach[0] * reach[1], 0
        while start < len(variables):
            ahead = slice(start, start + CHUNK // 16)
            padded = areas[ahead].cumsum() * size[ahead]
            batch = slice(start, start + max(1, padded.searchsorted(CHUNK)))
            ends = (x[:, batch].ravel() for x in (neighbours, offsets, *strides))
            self._eliminate(variables[batch], *ends)
            start = batch.stop
        keep = np.ones(2 * count + 1, bool)
        keep[halves] = False
        self._add_edges(keep[:count] & keep[count:-1], neighbours[0], neighbours[1], first)
        self._network = self._network.merge_parallel()
        return True

    def _eliminate(
        self, variables: Array, neighbours: Array, offsets: Array, near: Array, far: Array
    ) -> None:
        """Stores, for each variable, the costs of an edge between its two neighbours.

        The other arguments describe all first edges, then all second ones; `near` and `far` are
        their strides. Each variable is padded to the size of the last by repeating a value.
        """
        network, count = self._network, len(variables)
        size, reach = self._sizes[variables], self._sizes[neighbours]
        values = np.minimum(np.arange(size[-1])[:, None], size - 1)
        starts = starts_of(reach)
        end = np.arange(2 * count).repeat(reach)
        cells = (np.concatenate([values, values], axis=1) * near).take(end, axis=1)
        cells += (offsets - starts * far)[end] + np.arange(len(end)) * far[end]
        tables = network.pool.take(cells)
        owner = end[: starts[count]]
        tables[:, : len(owner)] += network.unary[values + self._starts[variables]].take(owner, 1)
        self._batches.append(_Batch(variables, neighbours, starts, tables))

        widths = reach[count:][owner]
        sums = tables.take(ranges(starts[count:][owner], widths), axis=1)
        sums += tables.take(np.arange(len(owner)).repeat(widths), axis=1)
        self._store(np.minimum.reduce(sums))

    def expand(self, core: Outcome) -> Outcome:
        """The outcome for the whole network, given that of the core."""
        values = np.zeros(len(self._sizes), np.int64)
        values[self._kept] = core.values
        values[self._lone] = self._lone_values
        for variables, neighbours, starts, tables in reversed(self._batches):
            costs = tables.take(starts + values[neighbours], axis=1)
            values[variables] = (costs[:, : len(variables)] + costs[:, len(variables) :]).argmin(0)
        return Outcome(values[:-1], core.bound + self.constant, core.proved)
