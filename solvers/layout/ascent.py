"""Lower bounds by shifting costs between variables and their edges (dual block ascent).

A shift changes no selection's total. It gathers a constant that every selection must pay, and
leaves most variables with one value that is plainly the best.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from layline.solvers.layout.budget import Budget
from layline.solvers.layout.network import INF, Network
from layline.solvers.layout.ragged import Array, chunks, enumerated, minima, ranges, starts_of

_OVERSHOOT = 0.5
"""Each update but the last goes this much further, which saves about half of the sweeps."""


class _Block(NamedTuple):
    """The finite costs of some edges. A *slot* is one value of one end of an edge."""

    cells: Array
    costs: Array
    head_slots: Array
    tail_slots: Array


class _Colour(NamedTuple):
    """Variables that share no edge, and so are updated together."""

    slots: slice
    edges: list[tuple[Array, Array, Array]]
    """Costs, with the slots at their near and their far ends."""


def _colours(network: Network) -> Array:
    earlier: list[list[int]] = [[] for _ in range(len(network.sizes))]
    ends = np.sort([network.heads, network.tails], axis=0).tolist()
    for a, b in zip(*ends, strict=True):
        earlier[b].append(a)
    bits: list[int] = []
    for neighbours in earlier:
        taken = 0
        for neighbour in neighbours:
            taken |= bits[neighbour]
        bits.append(~taken & (taken + 1))
    return np.array([bit.bit_length() - 1 for bit in bits])


def _whole(messages: Array, dtype: np.dtype) -> Array:
    whole = np.where(messages == INF, 0, np.floor(messages))
    return whole if dtype.kind == "f" else np.array([int(x) for x in whole], object)


class Ascent:
    def __init__(self, network: Network) -> None:
        sizes, count = network.sizes, len(network.heads)
        colours = _colours(network)
        palette = int(colours.max()) + 1
        pairs = colours[network.heads] * palette + colours[network.tails]
        order = pairs.argsort(kind="stable")
        self._network = network = network.part(np.arange(len(sizes)), order).compacted()
        self._unary = network.unary.astype(float)

        ends = np.concatenate([network.heads, network.tails])
        by_colour = colours[ends].argsort(kind="stable")
        lengths = sizes[ends[by_colour]]
        slot_starts = np.empty(2 * count, np.int64)
        slot_starts[by_colour] = starts_of(lengths)
        self._values = ranges(starts_of(sizes)[ends[by_colour]], lengths)
        self._shares = (1 / network.degrees()[ends[by_colour]]).repeat(lengths)
        self._messages = np.zeros(len(self._values))
        """What each slot's value has handed to its edge; infinite if the value is impossible."""

        stops = np.bincount(colours[ends], sizes[ends]).cumsum().astype(np.int64).tolist()
        self._colours = [_Colour(slice(a, b), []) for a, b in pairwise([0, *stops])]
        self._blocks: list[_Block] = []
        pairs = pairs[order]
        for edges in chunks(network.areas()):
            block = self._block(edges, slot_starts[:count][edges], slot_starts[count:][edges])
            self._blocks.append(block)
            keys, offsets = pairs[edges], network.offsets[edges]
            for kinds, near, far in [
                (keys // palette, block.head_slots, block.tail_slots),
                (keys, block.tail_slots, block.head_slots),
            ]:
                firsts = np.concatenate([[0], (kinds[1:] != kinds[:-1]).nonzero()[0] + 1])
                cuts = [*block.cells.searchsorted(offsets[firsts]).tolist(), len(block.cells)]
                for kind, (a, b) in zip(kinds[firsts].tolist(), pairwise(cuts), strict=True):
                    run = block.costs[a:b].astype(float, copy=False), near[a:b], far[a:b]
                    self._colours[kind % palette].edges.append(run)
        self.work = sum(len(run[0]) + 1500 for colour in self._colours for run in colour.edges)
        """The costs that one sweep visits, with an allowance for each call of NumPy."""

    def _block(self, edges: slice, head_starts: Array, tail_starts: Array) -> _Block:
        network = self._network
        edge, row = enumerated(network.sizes[network.heads[edges]])
        widths, first = network.sizes[network.tails[edges]][edge], network.offsets[edges.start]
        costs = network.pool[first : first + widths.sum()]
        cells = (costs != INF).nonzero()[0]
        rows = np.arange(len(edge)).repeat(widths).take(cells)
        head_slots = (head_starts[edge] + row).take(rows)
        tail_slots = (tail_starts[edge] - starts_of(widths)).take(rows) + cells
        return _Block(cells + first, costs.take(cells), head_slots, tail_slots)

    def sweep(self, times: int, budget: Budget) -> None:
        """Each variable in turn collects the least that its edges cost, and shares it out again."""
        messages = self._messages
        least, beliefs = np.empty(len(messages)), np.empty(len(self._unary))
        with np.errstate(invalid="ignore"):
            for left in reversed(range(times)):
                if budget.expired:
                    return
                budget.spend(4 * self.work)
                least.fill(INF)
                beliefs[:] = self._unary
                for slots, edges in self._colours:
                    for costs, near, far in edges:
                        sums = messages.take(far)
                        sums += costs
                        np.minimum.at(least, near, sums)
                    np.add.at(beliefs, self._values[slots], least[slots])
                    handed = beliefs.take(self._values[slots])
                    handed *= self._shares[slots]
                    handed -= least[slots]
                    if left:
                        handed += _OVERSHOOT * (handed - messages[slots])
                    np.fmin(handed, INF, out=messages[slots])  # Infinity less infinity is NaN.

    def shifted(self) -> tuple[Network, float]:
        """An equivalent network, in exact whole numbers, and the constant taken out of it.

        The next call overwrites that network.
        """
        network = self._network
        messages = _whole(self._messages, network.pool.dtype)
        unary = network.unary.copy()
        unary[self._values[self._messages == INF]] = INF
        handed = np.where((unary == INF)[self._values], INF, messages)
        least = np.full(len(messages), INF, messages.dtype)
        for cells, costs, head_slots, tail_slots in self._blocks:
            costs = costs + handed.take(head_slots) + handed.take(tail_slots)
            for slots in tail_slots, head_slots:  # Tails first: the sets of layouts are there.
                np.minimum.at(least, slots, costs)
                taken = least.take(slots)
                taken[taken == INF] = 0
                costs -= taken
            network.pool[cells] = costs
        np.add.at(unary, self._values, least - messages)
        least = minima(unary, starts_of(network.sizes))
        constant = least.sum()
        if constant != INF:
            unary -= least.repeat(network.sizes)
        return network._replace(unary=unary), constant
