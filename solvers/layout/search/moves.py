"""Large moves, compiled: the best values for a random tree of variables, the rest held still."""

from typing import NamedTuple

import numpy as np

from layline.solvers.layout.search.graph import Graph, Loads, Vector
from layline.solvers.layout.search.messages import add_into, carry, compiled, least_of


class State(NamedTuple):
    values: Vector
    peaks: Vector
    """A segment tree of the usage above the limit: each node's largest, less its parent's."""


class Scratch(NamedTuple):
    """Arrays with an entry for each variable, but the last two: for each value."""

    members: Vector
    parents: Vector
    """The arc by which each member joined."""
    touching: Vector
    """How many members are next to each variable; negative for a member."""
    frontier: Vector
    proposal: Vector
    costs: Vector
    work: Vector


@compiled
def _settle(peaks: Vector, node: int) -> None:
    while node > 1:
        node >>= 1
        top = max(peaks[2 * node], peaks[2 * node + 1])
        peaks[2 * node] -= top
        peaks[2 * node + 1] -= top
        peaks[node] += top


@compiled
def _raise(peaks: Vector, first: int, last: int, amount: float) -> None:
    leaves = len(peaks) // 2
    low, high = first + leaves, last + leaves
    while low < high:
        if low & 1:
            peaks[low] += amount
        if high & 1:
            peaks[high - 1] += amount
        low, high = (low + 1) >> 1, high >> 1
    _settle(peaks, first + leaves)
    _settle(peaks, last - 1 + leaves)


@compiled
def _change(loads: Loads, peaks: Vector, v: int, old: int, new: int) -> None:
    for k in range(loads.starts[v], loads.starts[v + 1]):
        amount = loads.amounts[loads.offsets[k] + new] - loads.amounts[loads.offsets[k] + old]
        if amount:
            _raise(peaks, loads.firsts[k], loads.lasts[k], amount)


@compiled
def _try(
    graph: Graph,
    loads: Loads,
    unary: Vector,
    state: State,
    scratch: Scratch,
    count: int,
    fine: float,
) -> bool:
    """Takes the proposal for the first `count` members if it lowers the total, with a `fine` for
    each unit of the worst excess. Everywhere else, the proposal must equal the state."""
    values, proposal, gain = state.values, scratch.proposal, 0.0
    for v in scratch.members[:count]:
        old, new = values[v], proposal[v]
        if old == new:
            continue
        gain += unary[graph.starts[v] + old] - unary[graph.starts[v] + new]
        for arc in range(graph.arcs[v], graph.arcs[v + 1]):
            u = graph.targets[arc]
            if u > v or values[u] == proposal[u]:
                matrix, width = graph.matrices[arc], graph.starts[u + 1] - graph.starts[u]
                before = graph.pool[matrix + old * width + values[u]]
                gain += before - graph.pool[matrix + new * width + proposal[u]]
    gain += fine * max(0.0, state.peaks[1])
    taken = gain >= 0
    if taken:
        for v in scratch.members[:count]:
            _change(loads, state.peaks, v, values[v], proposal[v])
        taken = gain >= fine * max(0.0, state.peaks[1])
        if not taken:
            for v in scratch.members[:count]:
                _change(loads, state.peaks, v, proposal[v], values[v])
    for v in scratch.members[:count]:
        values[v] = proposal[v] = proposal[v] if taken else values[v]
    return taken


@compiled
def _grow(graph: Graph, scratch: Scratch, root: int, arcs: int) -> int:
    """Picks members with no cycle among them and about `arcs` arcs. Returns how many."""
    touching, frontier = scratch.touching, scratch.frontier
    count, seen, done = 0, 1, 0
    frontier[0] = root
    while done < seen:
        pick = done + int(np.random.random() * (seen - done))
        v = frontier[pick]
        frontier[pick], frontier[done] = frontier[done], v
        done += 1
        degree = graph.arcs[v + 1] - graph.arcs[v]
        if count and (touching[v] > 1 or (degree > arcs and v >= graph.first_core)):
            continue
        arcs -= degree * (v >= graph.first_core)
        touching[v] = -1
        scratch.members[count] = v
        count += 1
        for arc in range(graph.arcs[v], graph.arcs[v + 1]):
            u = graph.targets[arc]
            if touching[u] == 0:
                scratch.parents[u] = graph.reverses[arc]
                frontier[seen] = u
                seen += 1
            touching[u] += touching[u] >= 0
    for v in frontier[:seen]:
        touching[v] = min(0, touching[v])
    return count


@compiled
def _propose(
    graph: Graph, unary: Vector, prices: Vector, weight: float, scratch: Scratch, count: int
) -> int:
    """Dynamic programming from the leaves of the tree of members. Returns the work that it took."""
    costs, proposal, work = scratch.costs, scratch.proposal, 0
    for v in scratch.members[:count]:
        start, size = graph.starts[v], graph.starts[v + 1] - graph.starts[v]
        for i in range(start, start + size):
            costs[i] = unary[i] + weight * prices[i]
        for arc in range(graph.arcs[v], graph.arcs[v + 1]):
            u = graph.targets[arc]
            if scratch.touching[u] == 0:
                row = graph.matrices[graph.reverses[arc]] + proposal[u] * size
                add_into(costs, start, graph.pool, row, size)
        work += 100 + (size + 20) * (graph.arcs[v + 1] - graph.arcs[v])
    for k in range(count - 1, 0, -1):
        v = scratch.members[k]
        parent = graph.targets[scratch.parents[v]]
        start, size = graph.starts[v], graph.starts[v + 1] - graph.starts[v]
        width = graph.starts[parent + 1] - graph.starts[parent]
        carry(graph, scratch.parents[v], costs, start, size, scratch.work, 0)
        add_into(costs, graph.starts[parent], scratch.work, 0, width)
        work += size * width
    for k in range(count):
        v = scratch.members[k]
        start, size = graph.starts[v], graph.starts[v + 1] - graph.starts[v]
        if k:
            arc = scratch.parents[v]
            row = graph.matrices[graph.reverses[arc]] + proposal[graph.targets[arc]] * size
            add_into(costs, start, graph.pool, row, size)
        proposal[v] = least_of(costs, start, size)
        scratch.touching[v] = 0
    return work


@compiled
def move_trees(
    graph: Graph,
    loads: Loads,
    unary: Vector,
    prices: Vector,
    state: State,
    scratch: Scratch,
    roots: Vector,
    most_arcs: int,
    spread: float,
    fine: float,
    seed: int,
) -> int:
    """Tries a tree at each of `roots`. A proposal sees `prices`, times up to `spread` either way,
    on top of `unary`. Returns the work that it took."""
    np.random.seed(seed)
    work = 0
    for v in range(len(state.values)):
        scratch.proposal[v] = state.values[v]
    for root in roots:
        count = _grow(graph, scratch, root, int(most_arcs ** np.random.random()))
        weight = spread * (2 * np.random.random() - 1)
        work += _propose(graph, unary, prices, weight, scratch, count)
        _try(graph, loads, unary, state, scratch, count, fine)
    return work


@compiled
def recombine(
    graph: Graph,
    loads: Loads,
    unary: Vector,
    state: State,
    other: Vector,
    scratch: Scratch,
    roots: Vector,
    fine: float,
) -> None:
    """Tries the values of `other` on each connected region in which they differ."""
    values, proposal = state.values, scratch.proposal
    for v in range(len(values)):
        proposal[v] = values[v]
    for root in roots:
        if values[root] == other[root] or scratch.touching[root]:
            continue
        scratch.members[0], scratch.touching[root] = root, 1
        count, done = 1, 0
        while done < count:
            v = scratch.members[done]
            proposal[v] = other[v]
            done += 1
            for u in graph.targets[graph.arcs[v] : graph.arcs[v + 1]]:
                if values[u] != other[u] and not scratch.touching[u]:
                    scratch.members[count], scratch.touching[u] = u, 1
                    count += 1
        _try(graph, loads, unary, state, scratch, count, fine)
    for v in range(len(values)):
        scratch.touching[v] = 0
