"""Reads the JSON of the ASPLOS/EuroSys 2025 contest on intra-operator parallelism (IOPDDL)."""

from layline.parser.layout_problems.document import Document
from layline.solvers.layout import Operator, Problem, Tensor
from layline.solvers.layout.problem import Matrix

FORBIDDEN = 10**18

_NODES = ("problem", "nodes")
_EDGES = ("problem", "edges")


def read_iopddl(document: Document) -> Problem:
    """Node i becomes operator i. Variable i is its strategy, and each end of an edge a copy of it.

    An edge becomes a tensor with one use. Forbidden strategies get no row.
    """
    count = len(document.items((*_NODES, "costs")))
    costs = [document.numbers((*_NODES, "costs", i)) for i in range(count)]
    domains = [len(node) for node in costs]
    variables = [[i] for i in range(count)]

    tensors: list[Tensor] = []
    matrices: list[Matrix] = []
    known: dict[tuple[int, ...], int] = {}
    edges = len(document.items((*_EDGES, "nodes")))
    document.items((*_EDGES, "costs"), edges)
    for edge in range(edges):
        ends = document.numbers((*_EDGES, "nodes", edge), 2, count)
        height, width = domains[ends[0]], domains[ends[1]]
        cells = document.numbers((*_EDGES, "costs", edge), height * width)
        matrix = known.setdefault((width, *cells), len(matrices))
        if matrix == len(matrices):
            allowed = [None if cost >= FORBIDDEN else cost for cost in cells]
            matrices.append([allowed[i * width : (i + 1) * width] for i in range(height)])
        tensors.append(Tensor(f"edge {edge}", len(domains), [len(domains) + 1], matrix))
        for node in ends:
            variables[node].append(len(domains))
            domains.append(domains[node])

    document.items((*_NODES, "usages"), count)
    document.items((*_NODES, "intervals"), count)
    operators = []
    for node in range(count):
        usages = document.numbers((*_NODES, "usages", node), domains[node])
        start, end = document.numbers((*_NODES, "intervals", node), 2)
        rows = [r for r, cost in enumerate(costs[node]) if cost < FORBIDDEN]
        operators.append(
            Operator(
                f"node {node}",
                variables[node],
                [rows] * len(variables[node]),
                [costs[node][r] for r in rows],
                usages=[usages[r] for r in rows],
                interval=(start, end),
            )
        )
    document.refuse_misspelt(("problem",), "usage_limit")
    limited = document.get(("problem", "usage_limit"), default=None) is not None
    limit = document.number(("problem", "usage_limit")) if limited else None
    return Problem(domains, operators, tensors, matrices, limit)
