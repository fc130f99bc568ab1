"""Turns a problem into a pairwise network.

Operators become the first variables, with their rows as values. A tensor with one use becomes an
edge. A shared tensor gets a variable whose value is the set of layouts that it is converted to:
the producer pays for the set, and each use must find its layout there. Conversion costs add up
over layouts, so a tensor with many is split into groups of layouts, each with its own variable.
"""

from functools import cache
from itertools import combinations

import numpy as np

from layline.errors import LaylineError
from layline.solvers.layout.network import INF, Network
from layline.solvers.layout.problem import IMPOSSIBLE, Problem
from layline.solvers.layout.ragged import Array, enumerated, ranges, starts_of

SCALE = 64
"""Networks count in fractions of a cost, so that bounds can share one out and stay exact."""

MAX_CELLS = 1 << 27

_GROUP = 6
"""The most layouts in a group. Smaller groups weaken the bounds; larger ones have too many sets."""


@cache
def _sets(layouts: int, uses: int, whole: bool) -> Array:
    """A row of flags for each set of layouts that uses can ask of a group."""
    sets = [s for n in range(whole, uses + 1) for s in combinations(range(layouts), n)]
    return np.array([[layout in s for layout in range(layouts)] for s in sets])


def _checked(cells: int) -> int:
    if cells > MAX_CELLS:
        raise LaylineError(f"the problem is too large: it joins over {MAX_CELLS:,} pairs of rows")
    return cells


def _scaled(costs: Array, dtype: type) -> Array:
    scaled = costs.astype(dtype) * SCALE
    scaled[costs == IMPOSSIBLE] = INF
    return scaled


def encode(problem: Problem, dtype: type = float) -> Network:
    """`dtype` is `float`, or `object` for unbounded integers. Every operator needs a row."""
    costs = _scaled(problem.matrix_costs, dtype)
    counts, owners = problem.row_counts, problem.owners

    def matrix_rows(tensors: Array) -> Array:
        """For each row of each tensor's producer, where its conversions start in `costs`."""
        sources = problem.sources[tensors]
        each = tensors.repeat(counts[owners[sources]])
        produced = problem.column_of(sources)
        return problem.matrix_starts[each] + produced * problem.matrix_widths[each]

    # Between long tables with few layouts, a variable for the layout is smaller than an edge.
    heights = counts[owners[problem.sources]][problem.use_tensors]
    widths, layouts = counts[owners[problem.uses]], problem.matrix_widths[problem.use_tensors]
    is_single = problem.use_counts[problem.use_tensors] == 1
    is_single &= heights * widths <= 16 * (heights + widths) * layouts
    cells = _checked((heights * widths)[is_single].sum())
    tensors, uses = problem.use_tensors[is_single], problem.uses[is_single]
    heads, tails = [owners[problem.sources[tensors]]], [owners[uses]]
    each = uses.repeat(counts[heads[0]])
    lengths = counts[owners[each]]
    wanted = problem.columns[ranges(problem.column_starts[each], lengths)]
    blocks = [costs[matrix_rows(tensors).repeat(lengths) + wanted]]
    sizes = [counts]

    # Number the layouts that each shared tensor is ever asked for.
    tensors, uses = problem.use_tensors[~is_single], problem.uses[~is_single]
    slot_starts = starts_of(problem.matrix_widths)
    is_asked = np.zeros(problem.matrix_widths.sum(), bool)
    is_asked[slot_starts[tensors].repeat(counts[owners[uses]]) + problem.column_of(uses)] = True
    asked = is_asked.nonzero()[0]
    asked_before = is_asked.cumsum() - is_asked

    shared = np.bincount(tensors).nonzero()[0]
    first = asked_before[slot_starts[shared]]
    total = asked.searchsorted(slot_starts[shared] + problem.matrix_widths[shared]) - first
    parent, position = enumerated(-(-total // _GROUP))
    skipped = position * _GROUP
    group_tensors, group_firsts = shared[parent], first[parent] + skipped
    group_sizes = np.minimum(_GROUP, total[parent] - skipped)
    group_uses = np.minimum(problem.use_counts[group_tensors], group_sizes)
    kinds = (group_sizes * 32 + group_uses) * 2 + (group_sizes == total[parent])
    use_starts = starts_of(problem.use_counts)

    for kind in sorted(set(kinds.tolist())):
        sets = _sets(kind // 64, kind // 2 % 32, bool(kind % 2))
        size = sets.shape[1]
        tensors, firsts = group_tensors[kinds == kind], group_firsts[kinds == kind]
        variables = sum(map(len, sizes)) + np.arange(len(tensors))
        sizes.append(np.full(len(tensors), len(sets)))

        producers, use_counts = owners[problem.sources[tensors]], problem.use_counts[tensors]
        uses = problem.uses[ranges(use_starts[tensors], use_counts)]
        cells = _checked(cells + len(sets) * (counts[producers].sum() + counts[owners[uses]].sum()))
        layouts = asked[firsts[:, None] + np.arange(size)] - slot_starts[tensors, None]
        prices = costs[matrix_rows(tensors)[:, None] + layouts.repeat(counts[producers], axis=0)]
        impossible = prices == INF
        paid = np.where(impossible, 0, prices) @ sets.T.astype(dtype)
        paid[impossible.astype(np.float32) @ sets.T.astype(np.float32) > 0] = INF

        group = np.arange(len(tensors)).repeat(use_counts).repeat(counts[owners[uses]])
        member = asked_before[slot_starts[tensors][group] + problem.column_of(uses)] - firsts[group]
        member[(member < 0) | (member >= size)] = size  # Another group serves this row.
        demands = np.zeros((size + 1, len(sets)), dtype)
        demands[:size][~sets.T] = INF

        heads += [producers, owners[uses]]
        tails += [variables, variables.repeat(use_counts)]
        blocks += [paid.ravel(), demands[member].ravel()]

    sizes, heads, tails = np.concatenate(sizes), np.concatenate(heads), np.concatenate(tails)
    unary = np.zeros(sizes.sum(), dtype)
    unary[: len(problem.row_costs)] = _scaled(problem.row_costs, dtype)
    offsets = starts_of(sizes[heads] * sizes[tails])
    return Network(sizes, unary, heads, tails, offsets, np.concatenate(blocks)).merged()
