"""Finds the layouts worth considering for each tensor, by spreading wishes through the graph."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from xdsl.ir import SSAValue

from layline.dialects.layout import Layout
from layline.transforms.assign_layouts.nodes import Domain, Node, is_free, row_major, unchanged

MAX_SPREAD = 8
"""A tensor with this many layouts takes no more from its neighbours. The nearest come first."""


def find_domains(
    arguments: Iterable[SSAValue], nodes: Sequence[Node], ties: Iterable[tuple[SSAValue, SSAValue]]
) -> dict[SSAValue, Domain]:
    """`ties` are pairs of tensors that must end up in one layout."""
    values = {*arguments, *(value for node in nodes for value in node.values)}
    domains = {value: {row_major(value): None} for value in values if not is_free(value)}
    links = defaultdict[SSAValue, list[tuple[SSAValue, Callable[[Layout], Layout | None]]]](list)
    pending = deque[tuple[SSAValue, Layout]]()
    for node in nodes:
        for source, target, carry in node.kind.links:
            if node.values[target] in domains:
                links[node.values[source]].append((node.values[target], carry))
        for position, layout in node.kind.wishes:
            if (value := node.values[position]) in domains and layout not in domains[value]:
                domains[value][layout] = None
                pending.append((value, layout))
    for first, second in ties:
        if second in domains:
            links[first].append((second, unchanged))
            links[second].append((first, unchanged))
    # Row-major order matters to a neighbour only if the link between them reorders it.
    pending += ((value, row_major(value)) for value in links if value in domains)
    carried: dict[tuple[object, Layout], Layout | None] = {}
    while pending:
        value, layout = pending.popleft()
        for neighbour, carry in links[value]:
            if (carry, layout) not in carried:
                carried[carry, layout] = carry(layout)
            suggested, domain = carried[carry, layout], domains[neighbour]
            if suggested is not None and suggested not in domain and len(domain) < MAX_SPREAD:
                domain[suggested] = None
                pending.append((neighbour, suggested))
    return {value: tuple(domain) for value, domain in domains.items()}
