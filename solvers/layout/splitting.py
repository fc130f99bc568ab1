"""Bucket elimination that splits each table which turns out to be a sum of smaller ones.

Along a long, narrow stretch of a graph, the best choices soon stop depending on how the stretch
began. Its table is then exactly a cost for one end plus a cost for the other, and it no longer
joins them. So a graph whose long cycles make it too wide for `dp` may fall apart on the way.
The order cannot be planned: each step takes the variable that now leaves the smallest table.
"""

from collections.abc import Iterator
from functools import reduce
from heapq import heapify, heappop, heappush
from math import prod

import numpy as np

from layline.solvers.layout import dp, hubs
from layline.solvers.layout.budget import Budget
from layline.solvers.layout.network import INF, Network, Outcome
from layline.solvers.layout.ragged import CHUNK, Array, starts_of

_WORK_PER_VARIABLE = 200_000
"""Cells, on average. A graph that needs more is wide everywhere, and will not fall apart."""

_MAX_AXES = 10
"""A table with more has too many ways to split."""

_COPIES = 4
"""Of a new table, while it is being made."""

_STEPS_PER_VARIABLE = 50_000

_Scope = tuple[int, ...]
_Table = tuple[_Scope, Array]


def _halves(table: Array, is_first: list[bool]) -> tuple[Array, Array] | None:
    """A table over the flagged axes and one over the others, if `table` is the sum of such."""
    least = np.unravel_index(table.argmin(), table.shape)
    if table[least] == INF:
        return None
    axes = [(flag, slice(n, n + 1)) for flag, n in zip(is_first, least, strict=True)]
    first = table[*(slice(None) if flag else fixed for flag, fixed in axes)]
    second = table[*(fixed if flag else slice(None) for flag, fixed in axes)] - table[least]
    return (first.squeeze().copy(), second.squeeze()) if (first + second == table).all() else None


def _parts(scope: _Scope, table: Array) -> Iterator[_Table]:
    """Tables over disjoint parts of the scope, whose sum is `table`."""
    if 2 <= len(scope) <= _MAX_AXES:
        # Most ways to split already fail on the corners. A corner's bits say which axes go first.
        corners = table[*[slice(None, None, size - 1) for size in table.shape]].ravel().tolist()
        for corner in range(1, len(corners) // 2):
            if corners[corner] + corners[~corner] != corners[0] + corners[-1]:
                continue
            is_first = [bit == "1" for bit in f"{corner:0{len(scope)}b}"]
            if halves := _halves(table, is_first):
                for half, side in zip(halves, (True, False), strict=True):
                    axes = zip(scope, is_first, strict=True)
                    yield from _parts(tuple(v for v, flag in axes if flag == side), half)
                return
    yield scope, table


def _least_sum(terms: list[Array], cells: int) -> Array:
    """Over the first axis. Terms come smallest first, and their sum has `cells`."""
    if cells <= CHUNK:
        return np.minimum.reduce(reduce(np.add, terms))
    if len(terms) > 1:
        terms = [terms[0] + terms[1], *terms[2:]]
    # One value at a time needs less memory, and stays in the cache.
    sums = (reduce(np.add, rows) for rows in zip(*terms, strict=True))
    least = np.array(next(sums))
    for total in sums:
        np.minimum(least, total, out=least)
    return least


class _Elimination:
    def __init__(self, network: Network) -> None:
        self.favoured = hubs.favoured_values(network)
        network = hubs.thinned(network, self.favoured)
        self.bound = 0.0
        self.sizes: list[int] = network.sizes.tolist()
        self.starts: list[int] = starts_of(network.sizes).tolist()
        self.tables: list[dict[_Scope, Array]] = [{} for _ in self.sizes]
        """For each variable, the tables that have an axis for it."""
        self.choices: list[tuple[int, _Scope, Array]] = []
        """The best value of each eliminated variable, for all values of its neighbours."""
        # Each value's number rides in the fraction of its cost, since argmin is slow.
        self.unit = 1 << int(network.sizes.max()).bit_length()
        numbers = np.arange(len(network.unary)) - np.repeat(self.starts, self.sizes)
        self.unary = network.unary + numbers / self.unit
        for edge, ends in enumerate(
            zip(network.heads.tolist(), network.tails.tolist(), strict=True)
        ):
            self._add(ends, network.table(edge))

    def _unary_of(self, variable: int) -> Array:
        return self.unary[self.starts[variable] : self.starts[variable] + self.sizes[variable]]

    def _add(self, scope: _Scope, table: Array) -> None:
        if len(scope) == 1:
            self._unary_of(scope[0])[:] += table
        elif not scope:
            self.bound += float(table)
        else:
            if (earlier := self.tables[scope[0]].get(scope)) is not None:
                table = table + earlier
            for variable in scope:
                self.tables[variable][scope] = table

    def cells(self, variable: int) -> int:
        """Of the table that eliminating it would leave."""
        around = set[int]().union(*self.tables[variable])
        return prod([self.sizes[v] for v in around if v != variable])

    def eliminate(self, variable: int) -> tuple[_Scope, int]:
        """Returns its neighbours, and the bytes that are kept to choose its value."""
        bucket = sorted(self.tables[variable].items(), key=lambda table: table[1].size)
        self.tables[variable] = {}
        holders: dict[int, int] = {}
        for number, (axes, _) in enumerate(bucket):
            for v in axes:
                if v != variable:
                    holders[v] = holders.get(v, 0) | 1 << number
                    del self.tables[v][axes]
        # NumPy runs over adjacent axes of the same tables as one. The longest run goes last.
        runs: dict[int, int] = {}
        for v, tables in holders.items():
            runs[tables] = runs.get(tables, 1) * self.sizes[v]
        scope = tuple(sorted(holders, key=lambda v: (runs[holders[v]], holders[v])))
        order = variable, *scope
        terms = [self._unary_of(variable).reshape(-1, *[1] * len(scope))]
        for axes, table in bucket:
            turned = table.transpose([axes.index(v) for v in order if v in axes])
            shape = [self.sizes[v] if v in axes else 1 for v in order]
            terms.append(np.ascontiguousarray(turned).reshape(shape))
        marked = _least_sum(terms, prod([self.sizes[v] for v in order]))
        least = np.floor(marked)
        fractions = np.fmax(marked - least, 0)  # NaN where every value is impossible.
        best = np.asarray(fractions * self.unit).astype(np.min_scalar_type(self.unit - 1))
        self.choices.append((variable, scope, best))
        self._pass_on(scope, least)
        return scope, best.nbytes

    def _pass_on(self, scope: _Scope, table: Array) -> None:
        """A hub's edge is cut here, when the table has taken in the edge's surroundings."""
        for hub in sorted(self.favoured.keys() & scope):
            if parts := hubs.cut(table, scope.index(hub), self.favoured[hub]):
                table, scope = parts[0], tuple(v for v in scope if v != hub)
                self._add((hub,), parts[1])
        for part in _parts(scope, table):
            self._add(*part)

    def values(self) -> Array:
        values = [0] * len(self.sizes)
        for variable, scope, best in reversed(self.choices):
            values[variable] = int(best[*[values[v] for v in scope]])
        return np.array(values, np.int64)


def _has_exact_fractions(network: Network) -> bool:
    if network.unary.dtype != float:
        return False
    largest = max(abs(x).max(where=x != INF, initial=0) for x in (network.unary, network.pool))
    return largest * (len(network.sizes) + len(network.heads)) * network.sizes.max() < 2.0**50


@np.errstate(invalid="ignore")
def minimize(network: Network, budget: Budget) -> Outcome | None:
    """None if it stays too wide, or if the budget expires. Only hubs can leave it unproved.

    `network` must be contracted and shifted.
    """
    if not _has_exact_fractions(network):
        return None
    elimination = _Elimination(network)
    sizes = elimination.sizes
    scores = [elimination.cells(variable) for variable in range(len(sizes))]
    heap = [(score, variable) for variable, score in enumerate(scores)]
    heapify(heap)
    work_left, bytes_left = _WORK_PER_VARIABLE * len(sizes), 8 * dp.MAX_KEPT
    while heap:
        score, variable = heappop(heap)
        if score != scores[variable]:
            continue
        scores[variable], cells = 0, score * sizes[variable]
        work_left -= cells
        if _COPIES * score > dp.MAX_TABLE or work_left < 0 or bytes_left < 0 or budget.expired:
            return None
        budget.spend(2 * cells + _STEPS_PER_VARIABLE)
        scope, kept = elimination.eliminate(variable)
        bytes_left -= kept
        for neighbour in scope:
            if (score := elimination.cells(neighbour)) != scores[neighbour]:
                scores[neighbour] = score
                heappush(heap, (score, neighbour))
    values = elimination.values()
    return Outcome(values, elimination.bound, network.cost_of(values) <= elimination.bound)
