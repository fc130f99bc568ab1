"""A network of variables with unary and pairwise costs: the form that exact methods work on.

Costs are whole numbers that are never negative, with infinity for what is impossible. They are
held as float64, which is exact for every selection whose total is below 2^53, or else as Python
integers in arrays of objects.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from layline.solvers.layout.ragged import Array, enumerated, gather, matrix_cells, ranges, starts_of

INF = float("inf")


class Outcome(NamedTuple):
    values: Array
    """The best found, which may be infeasible."""
    bound: float
    """No values cost less."""
    proved: bool
    """Whether no values are better than these."""


class Network(NamedTuple):
    """Edge e costs `pool[offsets[e] + i * sizes[tails[e]] + j]` when its ends take i and j.

    Once `merged`, no edge is a loop and no two edges join the same variables.
    """

    sizes: Array
    unary: Array
    heads: Array
    tails: Array
    offsets: Array
    pool: Array

    def edge_costs(self, values: Array) -> Array:
        rows = values[self.heads] * self.sizes[self.tails]
        return self.pool[self.offsets + rows + values[self.tails]]

    def table(self, edge: int) -> Array:
        """An edge's costs, with a row for each value of its head."""
        height, width = self.sizes[self.heads[edge]], self.sizes[self.tails[edge]]
        return self.pool[self.offsets[edge] :][: height * width].reshape(height, width)

    def cost_of(self, values: Array) -> float:
        return self.unary[starts_of(self.sizes) + values].sum() + self.edge_costs(values).sum()

    def degrees(self) -> Array:
        return np.bincount(np.concatenate([self.heads, self.tails]), minlength=len(self.sizes))

    def part(self, variables: Array, edges: Array) -> Network:
        """Only `variables`, numbered in that order, and `edges`, which must lie among them."""
        numbers = np.zeros(len(self.sizes), np.int64)
        numbers[variables] = np.arange(len(variables))
        sizes = self.sizes[variables]
        unary = self.unary[ranges(starts_of(self.sizes)[variables], sizes)]
        heads, tails = numbers[self.heads[edges]], numbers[self.tails[edges]]
        return Network(sizes, unary, heads, tails, self.offsets[edges], self.pool)

    def merge_parallel(self) -> Network:
        """Sums edges that join the same two variables. Writes to the pool."""
        heads, tails = self.heads, self.tails
        keys = np.minimum(heads, tails) * len(self.sizes) + np.maximum(heads, tails)
        order = keys.argsort(kind="stable")
        keys = keys[order]
        repeats = (keys[1:] == keys[:-1]).nonzero()[0] + 1
        if not len(repeats):
            return self
        extra, first = order[repeats], order[keys.searchsorted(keys[repeats])]
        heights, widths = self.sizes[heads[first]], self.sizes[tails[first]]
        cells = matrix_cells(self.offsets[extra], heights, widths, heads[extra] != heads[first])
        np.add.at(self.pool, ranges(self.offsets[first], heights * widths), self.pool[cells])
        keep = np.ones(len(heads), bool)
        keep[extra] = False
        return self._replace(heads=heads[keep], tails=tails[keep], offsets=self.offsets[keep])

    def merged(self) -> Network:
        """Also folds loops into unary costs. Writes to both arrays of costs."""
        loops = self.heads == self.tails
        if not loops.any():
            return self.merge_parallel()
        variables = self.heads[loops]
        loop, value = enumerated(self.sizes[variables])
        diagonal = self.offsets[loops][loop] + value * (self.sizes[variables][loop] + 1)
        np.add.at(self.unary, starts_of(self.sizes)[variables][loop] + value, self.pool[diagonal])
        return self.part(np.arange(len(self.sizes)), ~loops).merge_parallel()

    def compacted(self) -> Network:
        """A copy whose pool holds its own edges, in order, and nothing else."""
        areas = self.areas()
        pool = gather(self.pool, self.offsets, areas, np.empty(areas.sum(), self.pool.dtype))
        return self._replace(unary=self.unary.copy(), offsets=starts_of(areas), pool=pool)

    def areas(self) -> Array:
        return self.sizes[self.heads] * self.sizes[self.tails]

    def relabelled(self, sizes: Array, originals: Array) -> Network:
        """Gives each variable `sizes` values, which stand for the old ones in `originals`."""
        starts, heights, widths = starts_of(sizes), sizes[self.heads], sizes[self.tails]
        edge = np.arange(len(heights)).repeat(heights)
        rows = originals[ranges(starts[self.heads], heights)] * self.sizes[self.tails][edge]
        cells = (self.offsets[edge] + rows).repeat(widths[edge])
        cells += originals[ranges(starts[self.tails][edge], widths[edge])]
        unary = self.unary[starts_of(self.sizes).repeat(sizes) + originals]
        offsets = starts_of(heights * widths)
        return Network(sizes, unary, self.heads, self.tails, offsets, self.pool[cells])

    def restricted(self, keep: Array) -> tuple[Network, Callable[[Array], Array]]:
        """Only the values flagged in `keep`, at least one a variable; and the way back."""
        owners, originals = enumerated(self.sizes)
        sizes = np.bincount(owners[keep], minlength=len(self.sizes))
        kept = originals[keep]
        return self.relabelled(sizes, kept), lambda values: kept[starts_of(sizes) + values]

    def components(self) -> Array:
        """For each variable, the first variable of its connected component."""
        labels = np.arange(len(self.sizes))
        a, b = self.heads, self.tails
        while len(a):
            np.minimum.at(labels, np.maximum(a, b), np.minimum(a, b))
            while ((parents := labels[labels]) != labels).any():
                labels = parents
            a, b = labels[a], labels[b]
            a, b = a[a != b], b[a != b]
        return labels
