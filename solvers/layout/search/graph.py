"""A network and its usage limit, laid out for the compiled loops."""

from typing import Any, NamedTuple

import numpy as np

from layline.solvers.layout.network import INF, Network
from layline.solvers.layout.ragged import Array, ranges, starts_of
from layline.solvers.layout.search.ties import Tied
from layline.solvers.layout.usage import UsageLimit

Vector = Any
"""An array that compiled loops index. NumPy's stubs cannot tell that this gives a number."""


class Graph(NamedTuple):
    """Variable v has the values `starts[v]:starts[v + 1]` and the arcs `arcs[v]:arcs[v + 1]`.

    An arc is an edge seen from one end: its matrix has a row for each value of that end. The
    variables before `first_core` form trees that hang from later variables.
    """

    starts: Vector
    arcs: Vector
    targets: Vector
    reverses: Vector
    matrices: Vector
    slots: Vector
    """Where each arc's incoming message starts."""
    pool: Vector
    first_core: int
    forbidden: float
    """Stands for infinity, so that a search can count the impossible costs that it has left."""


class Loads(NamedTuple):
    """Variable v has the loads `starts[v]:starts[v + 1]`.

    Load k takes `amounts[offsets[k] + value]` from moment `firsts[k]` to before `lasts[k]`.
    """

    starts: Vector
    firsts: Vector
    lasts: Vector
    offsets: Vector
    amounts: Vector


def leaves_first(tied: Tied) -> tuple[Tied, int]:
    """Renumbers the variables as `Graph` wants them, and counts those that hang in trees."""
    network = tied.network
    edges = np.arange(len(network.heads))
    degrees = network.degrees().tolist()
    others = np.zeros(len(degrees), np.int64)  # The sum of a leaf's neighbours is its neighbour.
    np.add.at(others, network.heads, network.tails)
    np.add.at(others, network.tails, network.heads)
    others = others.tolist()
    order = [v for v, degree in enumerate(degrees) if degree <= 1]
    for leaf in order:
        if degrees[leaf] == 1:
            parent = others[leaf]
            others[parent] -= leaf
            degrees[parent] -= 1
            if degrees[parent] == 1:
                order.append(parent)
    variables = np.array(order + [v for v, degree in enumerate(degrees) if degree > 1], np.int64)
    leaders = variables.argsort()[tied.leaders]
    return tied._replace(network=network.part(variables, edges), leaders=leaders), len(order)


def _fences(lengths: Array) -> Array:
    return np.concatenate([[0], lengths.cumsum()])


def graph_of(network: Network, first_core: int) -> Graph:
    sizes, count = network.sizes, len(network.heads)
    blocks, places, matrices, used = [np.zeros(0)], {}, [], 0
    edges = network.offsets.tolist(), sizes[network.heads].tolist(), sizes[network.tails].tolist()
    total = network.unary[network.unary != INF].sum() + 1
    for offset, height, width in zip(*edges, strict=True):  # Equal matrices share cache lines.
        block = network.pool[offset : offset + height * width]
        key = width, block.tobytes()
        if key not in places:
            places[key] = used, used + len(block), block.max(where=block != INF, initial=0)
            blocks += [block, block.reshape(height, width).T.ravel()]
            used += 2 * len(block)
        matrices.append(places[key][:2])
        total += places[key][2]

    ends = np.concatenate([network.heads, network.tails])
    targets = np.concatenate([network.tails, network.heads])
    order = np.lexsort([targets, ends])
    forbidden = 16 * float(total)
    return Graph(
        _fences(sizes),
        _fences(network.degrees()),
        targets[order],
        order.argsort()[(order + count) % max(1, 2 * count)],
        np.array(matrices, np.int64).T.ravel()[order],
        _fences(sizes[ends[order]]),
        np.minimum(np.concatenate(blocks), forbidden),
        first_core,
        forbidden,
    )


def loads_of(tied: Tied, usage: UsageLimit | None) -> Loads:
    count = len(tied.network.sizes)
    if usage is None:
        none = np.zeros(0, np.int64)
        return Loads(np.zeros(count + 1, np.int64), none, none, none, np.zeros(0))
    ops = (usage.firsts < usage.lasts).nonzero()[0]
    ops = ops[tied.leaders[ops].argsort(kind="stable")]
    sizes = tied.network.sizes[tied.leaders[ops]]
    rows = usage.row_starts[ops].repeat(sizes) + tied.table[ranges(tied.starts[ops], sizes)]
    starts = _fences(np.bincount(tied.leaders[ops], minlength=count))
    amounts = usage.extra[rows].astype(float)
    return Loads(starts, usage.firsts[ops], usage.lasts[ops], starts_of(sizes), amounts)
