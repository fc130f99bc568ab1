"""Finds loops that are short alone, but can lie along the partitions together."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

from layline.targets.trainium.rules import PARTITIONS
from layline.targets.trainium.tiler.analysis import Analysis
from layline.targets.trainium.tiler.views import View
from layline.transforms.compute.expressions import Gather, Position
from layline.transforms.compute.indexing import Affine

Chain = tuple[int, ...]
"""Loops that walk every tensor as one loop would, from the outermost."""


def filled_share(extent: int) -> float:
    """Of the partitions, by a loop that lies along them."""
    return extent / (-(-extent // PARTITIONS) * PARTITIONS)


def chains_of(analysis: Analysis, stored: Mapping[Any, View], share: float) -> Iterator[Chain]:
    """The longest ones, if they fill at least this share of the partitions."""
    formula, extents = analysis.formula, analysis.extents
    if share > 1 or formula.ordered:
        return
    positions = (expr.index.loops for expr in formula.expressions if isinstance(expr, Position))
    apart, views = analysis.along_rows.union(*positions), list[View]()
    for access in (each for each in formula.accesses if not isinstance(each, Gather)):
        indices = [index if isinstance(index, Affine) else Affine() for index in access.indices]
        view = stored[access.tensor]
        apart |= set() if view.along is None else indices[view.along].loops
        views.append(view._replace(along=None).at(dict(enumerate(indices))))
    strides = {
        loop: tuple(view.strides.get(loop, 0) for view in views)
        for loop in formula.loops
        if extents[loop] > 1 and loop not in apart
    }
    # No two loops have the same stride in a result, so each continues at most one other.
    continued = {tuple(n * extents[loop] for n in own): loop for loop, own in strides.items()}
    inner = {loop: continued[own] for loop, own in strides.items() if any(own) and own in continued}
    for loop in (loop for loop in inner if loop not in inner.values()):
        chain = [loop]
        while chain[-1] in inner:
            chain.append(inner[chain[-1]])
        if filled_share(prod(extents[each] for each in chain)) >= share:
            yield tuple(chain)
