"""A network of variables with unary and pairwise costs: the form that exact methods work on.

Costs are whole numbers that are never negative, with infinity for what is impossible. They are
held as float64, which is exact for every selection whose total is below 2^53, or else as Python
integers in arrays of objects.
"""

from typing import NamedTuple

import numpy as np

from layline.solvers.layout.ragged import Array, enumerated, ranges, starts_of

INF = float("inf")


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

    def cost_of(self, values: Array) -> float:
        return self.unary[starts_of(self.sizes) + values].sum() + self.edge_costs(values).sum()

    def degrees(self) -> Array:
        return np.bincount(np.concatenate([self.heads, self.tails]), minlength=len(self.sizes))

    def part(self, variables: Array, edges: Array) -> "Network":
        """Only `variables`, numbered in that order, and `edges`, which must lie among them."""
        numbers = np.zeros(len(self.sizes), np.int64)
        numbers[variables] = np.arange(len(variables))
        sizes = self.sizes[variables]
        unary = self.unary[ranges(starts_of(self.sizes)[variables], sizes)]
        heads, tails = numbers[self.heads[edges]], numbers[self.tails[edges]]
        return Network(sizes, unary, heads, tails, self.offsets[edges], self.pool)

    def cells(self, edges: Array, flipped: Array) -> Array:
        """Where the matrices of `edges` lie in the pool, row by row; transposed if `flipped`."""
        heights, widths = self.sizes[self.heads[edges]], self.sizes[self.tails[edges]]
        owner, row = enumerated(np.where(flipped, widths, heights))
        row_starts = self.offsets[edges][owner] + row * np.where(flipped, 1, widths)[owner]
        lengths = np.where(flipped, heights, widths)[owner]
        steps = np.where(flipped, widths, 1)[owner]
        cells = np.arange(lengths.sum())
        cells *= steps.repeat(lengths)
        cells += (row_starts - starts_of(lengths) * steps).repeat(lengths)
        return cells

    def merge_parallel(self) -> "Network":
        """Sums edges that join the same two variables. Writes to the pool."""
        heads, tails = self.heads, self.tails
        keys = np.minimum(heads, tails) * len(self.sizes) + np.maximum(heads, tails)
        order = keys.argsort(kind="stable")
        keys = keys[order]
        repeats = (keys[1:] == keys[:-1]).nonzero()[0] + 1
        if not len(repeats):
            return self
        extra, first = order[repeats], order[keys.searchsorted(keys[repeats])]
        target = ranges(self.offsets[first], self.sizes[heads[first]] * self.sizes[tails[first]])
        np.add.at(self.pool, target, self.pool[self.cells(extra, heads[extra] != heads[first])])
        keep = np.ones(len(heads), bool)
        keep[extra] = False
        return self._replace(heads=heads[keep], tails=tails[keep], offsets=self.offsets[keep])

    def merged(self) -> "Network":
        """Also folds loops into unary costs. Writes to both arrays of costs."""
        loops = self.heads == self.tails
        if not loops.any():
            return self.merge_parallel()
        variables = self.heads[loops]
        loop, value = enumerated(self.sizes[variables])
        diagonal = self.offsets[loops][loop] + value * (self.sizes[variables][loop] + 1)
        np.add.at(self.unary, starts_of(self.sizes)[variables][loop] + value, self.pool[diagonal])
        return self.part(np.arange(len(self.sizes)), ~loops).merge_parallel()
