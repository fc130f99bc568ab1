"""Elimination orders, each of which is a tree decomposition.

networkx has the same heuristic, but rescans the whole graph for every vertex: it takes over a
second on a graph of 2,000 operators.
"""

from collections.abc import Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from math import prod

_WIDEST = 24
"""Fill is not counted for more neighbours than this: no table over them would fit."""


def eliminate(
    sizes: Sequence[int], edges: Iterable[tuple[int, int]], by_fill: bool
) -> Iterator[tuple[int, set[int]]]:
    """Yields every variable with the neighbours that it has when its turn comes.

    Takes the variable that leaves the smallest table or, `by_fill`, that adds the fewest edges.
    """
    graph: list[set[int]] = [set() for _ in sizes]
    for a, b in edges:
        graph[a].add(b)
        graph[b].add(a)
    size_of = sizes.__getitem__

    def score(v: int) -> tuple[int, int, int]:
        around = graph[v]
        degree = len(around)
        if degree > _WIDEST:
            return degree * degree, 0, v
        fill = 0
        if by_fill and degree > 1:
            fill = degree * (degree - 1) - sum([len(around & graph[u]) for u in around])
        return fill, prod(map(size_of, around)), v

    scores: list[tuple[int, int, int] | None] = [score(v) for v in range(len(sizes))]
    heap = [entry for entry in scores if entry]
    heapify(heap)
    while heap:
        entry = heappop(heap)
        v = entry[2]
        if scores[v] is not entry:
            continue
        scores[v] = None
        around = graph[v]
        yield v, around
        stale = set(around)
        for u in around:
            others = graph[u]
            others.remove(v)
            if by_fill and entry[0]:
                for w in around - others:
                    if w > u:
                        stale |= others & graph[w]
            others |= around
            others.remove(u)
        stale.discard(v)
        for u in stale:
            if (fresh := score(u)) != scores[u]:
                scores[u] = fresh
                heappush(heap, fresh)
