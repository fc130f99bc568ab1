"""Sequential tree-reweighted message passing (Kolmogorov's TRW-S), compiled."""

from typing import Any

from numba import njit, uint64

from layline.solvers.layout.search.graph import Graph, Vector

_OPTIONS: dict[str, Any] = {"cache": True, "fastmath": True, "error_model": "numpy", "_nrt": False}
compiled = njit(**_OPTIONS)
"""These loops allocate nothing, so they need not count references to their arrays."""

HUGE = 1e300


@compiled
def add_into(target: Vector, start: int, source: Vector, offset: int, count: int) -> None:
    for i in range(count):  # Unsigned indices need no check for wrapping, so this vectorises.
        target[uint64(start + i)] += source[uint64(offset + i)]


@compiled
def least_of(costs: Vector, start: int, count: int) -> int:
    best = 0
    for i in range(1, count):
        if costs[uint64(start + i)] < costs[uint64(start + best)]:
            best = i
    return best


@compiled
def carry(
    graph: Graph, arc: int, costs: Vector, start: int, count: int, out: Vector, at: int
) -> None:
    """For each value at the far end of `arc`, the least that the near end and the edge cost."""
    target, pool = graph.targets[arc], graph.pool
    width = graph.starts[target + 1] - graph.starts[target]
    for j in range(width):
        out[uint64(at + j)] = HUGE
    for i in range(count):
        cost, row = costs[uint64(start + i)], graph.matrices[arc] + i * width
        for j in range(width):
            out[uint64(at + j)] = min(out[uint64(at + j)], cost + pool[uint64(row + j)])


@compiled
def _send(
    graph: Graph, unary: Vector, messages: Vector, v: int, onward: bool, work: Vector
) -> float:
    """Shares v's belief among later neighbours, or earlier ones. Returns its part of the bound."""
    start, size = graph.starts[v], graph.starts[v + 1] - graph.starts[v]
    for i in range(size):
        work[i] = unary[start + i]
    earlier = later = 0
    for arc in range(graph.arcs[v], graph.arcs[v + 1]):
        add_into(work, 0, messages, graph.slots[arc], size)
        later += graph.targets[arc] > v
        earlier += graph.first_core <= graph.targets[arc] < v
    share = 1.0 / max(1, earlier, later)
    bound = (1 - share * later) * work[least_of(work, 0, size)]
    for arc in range(graph.arcs[v], graph.arcs[v + 1]):
        target = graph.targets[arc]
        if target > v if onward else graph.first_core <= target < v:
            for i in range(size):
                work[uint64(size + i)] = share * work[i] - messages[uint64(graph.slots[arc] + i)]
            slot = graph.slots[graph.reverses[arc]]
            width = graph.starts[target + 1] - graph.starts[target]
            carry(graph, arc, work, size, size, messages, slot)
            least = messages[slot + least_of(messages, slot, width)]
            for j in range(width):
                messages[uint64(slot + j)] -= least
            bound += least
    return bound


@compiled
def _decide(
    graph: Graph, unary: Vector, messages: Vector, values: Vector, v: int, work: Vector
) -> None:
    """The best value for v, given those of later variables and the messages of earlier ones."""
    start, size = graph.starts[v], graph.starts[v + 1] - graph.starts[v]
    for i in range(size):
        work[i] = unary[start + i]
    for arc in range(graph.arcs[v], graph.arcs[v + 1]):
        target = graph.targets[arc]
        if target > v:
            row = graph.matrices[graph.reverses[arc]] + values[target] * size
            add_into(work, 0, graph.pool, row, size)
        else:
            add_into(work, 0, messages, graph.slots[arc], size)
    values[v] = least_of(work, 0, size)


@compiled
def pass_messages(
    graph: Graph, unary: Vector, messages: Vector, values: Vector, sweeps: int, work: Vector
) -> float:
    """Sweeps forth and back, fills `values`, and returns a lower bound."""
    count, hanging, bound = len(values), 0.0, 0.0
    for v in range(graph.first_core):
        hanging += _send(graph, unary, messages, v, True, work)
    for sweep in range(sweeps):
        bound = hanging
        for v in range(graph.first_core, count):
            bound += _send(graph, unary, messages, v, True, work)
        for v in range(count - 1, graph.first_core - 1, -1):
            if sweep == sweeps - 1:
                _decide(graph, unary, messages, values, v, work)
            _send(graph, unary, messages, v, False, work)
    for v in range(graph.first_core - 1, -1, -1):
        _decide(graph, unary, messages, values, v, work)
    return bound
