"""Stores a large constant once, where its users would each have it in a layout of their own.

The usual case is a tied embedding: the gather can read the panels that the last product needs.
"""

from collections import defaultdict
from collections.abc import Sequence

from xdsl.ir import SSAValue

from layline.dialects.layout import Layout
from layline.dialects.weights import constant_of
from layline.transforms.assign_layouts.nodes import Choice, Node

_LARGE_BYTES = 1 << 20
_WORTH = 0.02
"""Saving copies is worth this share of the function's time."""


def share_constants(nodes: Sequence[Node], choices: list[Choice]) -> None:
    """Revises `choices`, which holds one for each node."""
    uses = defaultdict[SSAValue, list[tuple[int, int]]](list)
    for number, node in enumerate(nodes):
        for position, value in enumerate(node.values):
            if (weight := constant_of(value)) is not None and weight.nbytes >= _LARGE_BYTES:
                uses[value].append((number, position))
    allowance = _WORTH * sum(choice.cost for choice in choices)
    for places in uses.values():
        layouts = list(dict.fromkeys(choices[n].layouts[position] for n, position in places))
        before = sum(choices[n].cost for n, _ in places)
        budget = before + allowance
        for layout in layouts if len(layouts) > 1 else ():
            revised = {n: _with(nodes[n], choices[n], position, layout) for n, position in places}
            found = {n: choice for n, choice in revised.items() if choice is not None}
            total = sum(choice.cost for choice in found.values())
            if len(found) == len(revised) and total <= budget:
                budget = total
                for number, choice in found.items():
                    choices[number] = choice
        allowance -= sum(choices[n].cost for n, _ in places) - before


def _with(node: Node, choice: Choice, position: int, layout: Layout) -> Choice | None:
    if choice.layouts[position] == layout:
        return choice
    layouts = (*choice.layouts[:position], layout, *choice.layouts[position + 1 :])
    cost = node.kind.cost(layouts)
    return None if cost is None else Choice(layouts, round(cost), choice.rank)
