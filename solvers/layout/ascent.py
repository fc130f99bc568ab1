"""Lower bounds by shifting costs between variables and their edges (dual block ascent).

A shift changes no selection's total. It gathers a constant that every selection must pay, and
leaves most variables with one value that is plainly the best.
"""

from typing import NamedTuple

import numpy as np

from layline.solvers.layout.budget import Budget
from layline.solvers.layout.network import INF, Network
from layline.solvers.layout.ragged import Array, enumerated, minima, ranges, starts_of


class _Colour(NamedTuple):
    """Variables that share no edge, and so are updated together.

    A *slot* is one value of one end of an edge; an *entry* is a finite cost of an edge.
    """

    slots: slice
    values: Array
    shares: Array
    costs: Array
    near: Array
    far: Array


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
        self._network = network = network.compacted()
        sizes, count = network.sizes, len(network.heads)
        self._starts = starts_of(sizes)
        ends = np.concatenate([network.heads, network.tails])
        colours = _colours(network)[ends]
        order = colours.argsort(kind="stable")
        lengths = sizes[ends[order]]
        slot_starts = np.empty(2 * count, np.int64)
        slot_starts[order] = starts_of(lengths)
        self._values = ranges(self._starts[ends[order]], lengths)
        shares = (1 / network.degrees()[ends[order]]).repeat(lengths)

        edge, row = enumerated(sizes[network.heads])
        widths = sizes[network.tails][edge]
        self._entries = (network.pool != INF).nonzero()[0]
        rows = np.arange(len(edge)).repeat(widths)[self._entries]
        self._head_slots = (slot_starts[edge] + row)[rows]
        self._tail_slots = (slot_starts[count + edge] - starts_of(widths))[rows] + self._entries
        self._costs = network.pool[self._entries]
        self._unary = network.unary.astype(float)

        costs = self._costs.astype(float, copy=False)
        stops = np.bincount(colours, sizes[ends]).cumsum().astype(np.int64).tolist()
        bounds = np.concatenate([self._entries.searchsorted(network.offsets), [len(costs)]])
        firsts, counts = bounds[:-1], bounds[1:] - bounds[:-1]
        self._colours: list[_Colour] = []
        for colour, (start, stop) in enumerate(zip([0, *stops], stops, strict=False)):
            a, b = (colours == colour).reshape(2, count)
            a, b = ranges(firsts[a], counts[a]), ranges(firsts[b], counts[b])
            near = np.concatenate([self._head_slots[a], self._tail_slots[b]])
            far = np.concatenate([self._tail_slots[a], self._head_slots[b]])
            slots = slice(start, stop)
            both = np.concatenate([costs[a], costs[b]])
            self._colours.append(
                _Colour(slots, self._values[slots], shares[slots], both, near, far)
            )
        self._messages = np.zeros(len(self._values))
        """What each slot's value has handed to its edge; infinite if the value is impossible."""

    @property
    def work(self) -> int:
        """Of one sweep."""
        return 2 * len(self._entries) + 4000 * len(self._colours)

    def sweep(self, times: int, budget: Budget) -> None:
        """Each variable in turn collects the least that its edges cost, and shares it out again."""
        messages = self._messages
        with np.errstate(invalid="ignore"):
            for _ in range(times):
                if budget.expired:
                    return
                budget.spend(4 * self.work)
                least = np.full(len(messages), INF)
                beliefs = self._unary.copy()
                for slots, values, shares, costs, near, far in self._colours:
                    sums = messages.take(far)
                    sums += costs
                    np.minimum.at(least, near, sums)
                    np.add.at(beliefs, values, least[slots])
                    handed = beliefs.take(values)
                    handed *= shares
                    handed -= least[slots]
                    np.fmin(handed, INF, out=messages[slots])  # Infinity less infinity is NaN.

    def shifted(self) -> tuple[Network, float]:
        """An equivalent network, in exact whole numbers, and the constant taken out of it."""
        network = self._network
        messages = _whole(self._messages, network.pool.dtype)
        unary = network.unary.copy()
        unary[self._values[self._messages == INF]] = INF
        dead = (unary == INF)[self._values]
        costs = self._costs + messages[self._head_slots] + messages[self._tail_slots]
        costs[dead[self._head_slots] | dead[self._tail_slots]] = INF
        for slots in self._head_slots, self._tail_slots:
            least = np.full(len(messages), INF, messages.dtype)
            np.minimum.at(least, slots, costs)
            least[least == INF] = 0
            costs -= least[slots]
            messages -= least
        np.subtract.at(unary, self._values, messages)
        least = minima(unary, self._starts)
        constant = least.sum()
        if constant != INF:
            unary -= least.repeat(network.sizes)
        pool = np.full(len(network.pool), INF, network.pool.dtype)
        pool[self._entries] = costs
        return network._replace(unary=unary, pool=pool), constant
